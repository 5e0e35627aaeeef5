r"""Reads a `tf.train.Example` from protobuf's wire format, so that the doctor needs no TensorFlow.

Example  { 1: Features }
Features { 1: repeated { 1: key, 2: Feature } }
Feature  { 1: bytes list | 2: float list | 3: int64 list }, each { 1: repeated value, perhaps packed }

>>> parse_example(b"\n\x0c\n\n\n\x01n\x12\x05\x1a\x03\n\x01\x07")
{'n': ExampleFeature(kind='int64_list', values=[7])}
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

_KINDS = {1: "bytes_list", 2: "float_list", 3: "int64_list"}
_VARINT, _LENGTH_FIRST = 0, 2
_FIXED_LENGTHS = {1: 8, 5: 4}


class ExampleFeature(NamedTuple):
    kind: str
    values: list[Any]


class NotAnExample(OSError):
    """A record that holds something else."""


def parse_example(record: bytes) -> dict[str, ExampleFeature]:
    features = {}
    try:
        for message in _numbered(memoryview(record), 1):
            for entry in _numbered(message, 1):
                parts = dict(_fields(entry))
                key = bytes(parts.get(1, b"")).decode(errors="replace")
                for number, values in _fields(parts.get(2, memoryview(b""))):
                    features[key] = ExampleFeature(_KINDS[number], _values(_KINDS[number], values))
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
    numbers, offset = [], 0
    while offset < len(packed):
        number, offset = _varint(packed, offset)
        numbers.append(number - 2**64 if number >= 2**63 else number)
    return numbers


def _numbered(message: memoryview, wanted: int) -> Iterator[memoryview]:
    return (value for number, value in _fields(message) if number == wanted)


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The number and the bytes of each field. What is no message raises LookupError."""
    offset = 0
    while offset < len(message):
        tag, offset = _varint(message, offset)
        number, wire_type = divmod(tag, 8)
        if wire_type == _LENGTH_FIRST:
            length, offset = _varint(message, offset)
        elif wire_type == _VARINT:
            length = _varint(message, offset)[1] - offset
        else:
            length = _FIXED_LENGTHS[wire_type]
        if offset + length > len(message):
            raise IndexError(offset + length)
        yield number, message[offset : offset + length]
        offset += length


def _varint(message: memoryview, offset: int) -> tuple[int, int]:
    """The number that begins here, and where it ends."""
    number = 0
    for shift in range(0, 70, 7):
        byte = message[offset]
        number |= (byte & 0x7F) << shift
        offset += 1
        if byte < 0x80:
            return number, offset
    raise IndexError(offset)
