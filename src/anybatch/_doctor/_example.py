"""`tf.train.Example`, read from protobuf's wire format without TensorFlow.

Example  { 1: Features }
Features { 1: repeated { 1: key, 2: Feature } }
Feature  { 1: bytes list | 2: float list | 3: int64 list }, each { 1: repeated value, perhaps packed }
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

_KINDS = {1: "bytes_list", 2: "float_list", 3: "int64_list"}
_VARINT, _LENGTH_FIRST = 0, 2
_FIXED_LENGTHS = {1: 8, 5: 4}


class Feature(NamedTuple):
    kind: str
    values: list[Any]


class NotAnExample(OSError):
    """A record that holds something else."""


def parse_example(record: bytes) -> dict[str, Feature]:
    features = {}
    try:
        for message in _numbered(memoryview(record), 1):
            for entry in _numbered(message, 1):
                parts = dict(_fields(entry))
                key = bytes(parts.get(1, b"")).decode(errors="replace")
                for number, values in _fields(parts.get(2, memoryview(b""))):
                    features[key] = Feature(_KINDS[number], _values(_KINDS[number], values))
    except (LookupError, struct.error) as error:
        raise NotAnExample("it is not a tf.train.Example") from error
    return features


def _values(kind: str, message: memoryview) -> list[Any]:
    if kind == "bytes_list":
        return [bytes(value) for value in _numbered(message, 1)]
    # Packed or one by one, the numbers have the same bytes.
    packed = memoryview(b"".join(_numbered(message, 1)))
    if kind == "float_list":
        return list(struct.unpack(f"<{len(packed) // 4}f", packed))
    numbers, at = [], 0
    while at < len(packed):
        number, at = _varint(packed, at)
        numbers.append(number - 2**64 if number >= 2**63 else number)
    return numbers


def _numbered(message: memoryview, wanted: int) -> Iterator[memoryview]:
    return (value for number, value in _fields(message) if number == wanted)


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The number and the bytes of each field. What is no message raises LookupError."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == _LENGTH_FIRST:
            length, at = _varint(message, at)
        elif wire_type == _VARINT:
            length = _varint(message, at)[1] - at
        else:
            length = _FIXED_LENGTHS[wire_type]
        if at + length > len(message):
            raise IndexError(at + length)
        yield number, message[at : at + length]
        at += length


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    """The number that begins here, and where it ends."""
    number = 0
    for shift in range(0, 70, 7):
        byte = message[at]
        number |= (byte & 0x7F) << shift
        at += 1
        if byte < 0x80:
            return number, at
    raise IndexError(at)
