"""The TFRecord container, read without TensorFlow.

A file is a row of records, and may be compressed as a whole with gzip or zlib:

    length (8 bytes) | checksum of the length (4) | data | checksum of the data (4)

Nothing marks where a record begins, so all that follows a damaged length is lost.
"""

from __future__ import annotations

import os
import re
import struct
import zlib
from collections.abc import Iterator
from functools import cache

import numpy as np

from anybatch._core import Array

_HEAD = struct.Struct("<QI")
_TAIL = 4
_NAME = re.compile(r"\.(tfrecords?|tfrec|records?)(?![a-z])|-\d+-of-\d+(\.gz)?$", re.IGNORECASE)
_GZIP_OR_ZLIB = zlib.MAX_WBITS + 32
_CHUNK = 1 << 20

_POLYNOMIAL = 0x82F63B78
_MASK_DELTA = 0xA282EAD8
_BLOCK = 1024
_TO_ALL_ONES = bytes.fromhex("54641f64")
"""These bytes take the CRC's register from 0 to its starting value. Zeros before them change nothing."""


class DamagedRecord(OSError):
    """A record that TensorFlow answers with DataLossError."""


def is_named_as_records(file: str) -> bool:
    name = os.path.basename(file)
    return bool(_NAME.search(name)) and not name.lower().endswith((".json", ".txt", ".idx", ".index"))


def begins_as_records(file: str) -> bool:
    try:
        return _is_head(RecordFile(file).read(0, _HEAD.size))
    except OSError:
        return False


class RecordFile:
    """Positions count the bytes after decompression. A compressed file is quick to read only forwards."""

    def __init__(self, path: str) -> None:
        self.path = path
        with open(path, "rb") as file:
            start = file.read(_HEAD.size)
        self.compression = ""
        if not _is_head(start):
            self.compression = {b"\x1f": "GZIP", b"\x78": "ZLIB"}.get(start[:1], "")
        self.rewind()

    def rewind(self) -> None:
        self._inflater: zlib._Decompress | None = None
        self._consumed = self._position = 0
        self._buffer = bytearray()

    def __reduce__(self) -> tuple[type[RecordFile], tuple[str]]:
        return RecordFile, (self.path,)

    def positions(self) -> Iterator[int]:
        """Where each record begins. The last may be one that `record` refuses."""
        position = 0
        while True:
            try:
                head = self.read(position, _HEAD.size)
            except DamagedRecord:
                yield position
                return
            if not head:
                return
            yield position
            if not _is_head(head):
                return
            position += _HEAD.size + _HEAD.unpack(head)[0] + _TAIL

    def record(self, position: int) -> bytes:
        head = self.read(position, _HEAD.size)
        if len(head) < _HEAD.size:
            raise DamagedRecord("the file ends inside this record")
        if not _is_head(head):
            raise DamagedRecord("its length is damaged, so the rest of the file is lost")
        length = _HEAD.unpack(head)[0]
        data = self.read(position + _HEAD.size, length + _TAIL)
        if len(data) < length + _TAIL:
            raise DamagedRecord(f"the file ends after {min(len(data), length):,} of its {length:,} bytes")
        data, stated = data[:length], int.from_bytes(data[length:], "little")
        if _checksum(data) != stated:
            raise DamagedRecord("its checksum is wrong")
        return data

    def read(self, position: int, count: int) -> bytes:
        """Fewer bytes where the file ends."""
        with open(self.path, "rb") as file:
            if not self.compression:
                file.seek(position)
                return file.read(count)
            if position < self._position:
                self.rewind()
            file.seek(self._consumed)
            while True:
                passed = min(position - self._position, len(self._buffer))
                del self._buffer[:passed]
                self._position += passed
                if len(self._buffer) >= count:
                    break
                chunk = file.read(_CHUNK)
                if not chunk:
                    break
                self._inflate(chunk)
        if not self._buffer and self._position == position and self._inflater is not None:
            raise DamagedRecord("the compressed file is cut short")
        return bytes(self._buffer[:count])

    def _inflate(self, chunk: bytes) -> None:
        self._consumed += len(chunk)
        # Compressed files that were joined with `cat` hold several streams.
        while chunk:
            self._inflater = self._inflater or zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                self._buffer += self._inflater.decompress(chunk)
            except zlib.error as error:
                self.rewind()
                raise DamagedRecord(f"the compressed file is damaged here or soon after: {error}") from error
            chunk = self._inflater.unused_data
            if self._inflater.eof:
                self._inflater = None


def _is_head(head: bytes) -> bool:
    return len(head) == _HEAD.size and _HEAD.unpack(head)[1] == _checksum(head[:8])


def _checksum(data: bytes) -> int:
    """CRC-32C, masked as TensorFlow stores it.

    A CRC is linear: that of a block is the XOR of one table entry for each byte, chosen by its value and its
    place. NumPy looks those up, and Python only carries the register from block to block.
    """
    table, carry = _tables()
    padding = bytes(-(len(data) + len(_TO_ALL_ONES)) % _BLOCK)
    blocks = np.frombuffer(padding + _TO_ALL_ONES + data, np.uint8).reshape(-1, _BLOCK)
    places = np.arange(_BLOCK) * 256
    register = 0
    for start in range(0, len(blocks), _BLOCK):
        entries = table.take(blocks[start : start + _BLOCK] + places)
        for own in np.bitwise_xor.reduce(entries, axis=1).tolist():
            for row, byte in zip(carry, register.to_bytes(4, "little")):
                own ^= row[byte]
            register = own
    crc = register ^ 0xFFFFFFFF
    rotated = crc >> 15 | crc << 17
    return (rotated + _MASK_DELTA) & 0xFFFFFFFF


@cache
def _tables() -> tuple[Array, list[list[int]]]:
    """What each byte at each place of a block adds to the register, and the first four places as lists."""
    last = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        last = (last >> 1) ^ (last & 1) * np.uint32(_POLYNOMIAL)
    rows = [last]
    for _ in range(_BLOCK - 1):
        rows.append((rows[-1] >> 8) ^ last[rows[-1] & 0xFF])
    table = np.stack(rows[::-1])
    return table, table[:4].tolist()
