"""Which fields are padded with 0 when the user has given no fill.

Zeros in an image are a black margin. Zeros in rows of `[class, x, y, w, h]` are objects of class 0, and nothing
tells them from real ones. So only the model's main input has a default:

    its type says image                                        0
    floats or booleans, and the largest field of each sample   0
    other floats or booleans                                   0 with a layout or with sizes, and else an error
    integers                                                   an error
"""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from anybatch._backends import backend_of
from anybatch._collate._arithmetic import NUMPY, Arithmetic, Table
from anybatch._collate._column import Column
from anybatch._collate._field import Field
from anybatch._collate._kinds import kind_of
from anybatch._collate._layouts import Drop, Pack, Pad
from anybatch._collate._names import named
from anybatch._core import dtype_kind

_TIE_ORDER = {"image": 0, "label": 2, "boxes": 2}


def needs_fill(column: Column) -> bool:
    """Whether 0 could be a class or a token here."""
    return dtype_kind(column.dtype) in "iu" and column.role != "image"


def must_be_largest(column: Column) -> bool:
    """Whether this field of floats or booleans has a default only as the largest of every sample."""
    field = column.field
    chosen = isinstance(field.written, (Pad, Pack)) or field.options.get("with_sizes")
    return column.role != "image" and not chosen


def is_largest(
    ops: Arithmetic, own: Field, fields: Sequence[Field], elements: Callable[[Field], Table]
) -> Table:
    """Whether a field is the one largest of every sample, given the `[B]` numbers of elements of each.

    Of two equal fields, the one that comes first is, unless their names say which is the image. A target is not
    the largest beside any other array: a stack of masks can outweigh its image.
    """
    size = elements(own)
    largest = size >= 0
    is_target = _is_target(own, fields)
    comes_first = False
    for other in fields:
        if other.path == own.path:
            comes_first = True
            continue
        ours, theirs = (_TIE_ORDER.get(named(field.path), 1) for field in (own, other))
        if is_target and theirs < 2:
            largest = largest & (elements(other) == 0)
        elif ours < theirs or (ours == theirs and comes_first):
            largest = largest & (size >= elements(other))
        else:
            largest = largest & ((size > elements(other)) | (elements(other) == 0))
    return ops.all(largest, 0)


def _is_target(own: Field, fields: Sequence[Field]) -> bool:
    """Whether a field is named or typed as one, or is a stack of planes beside a typed image."""
    example = own.values[0]
    if named(own.path) in ("label", "boxes") or _role(example) in ("mask", "boxes"):
        return True
    is_stack = kind_of(example) == "array" and len(example.shape) > 2
    return is_stack and any(_role(other.values[0]) == "image" for other in fields)


def has_default(column: Column, columns: Sequence[Column]) -> bool:
    """Whether a field with no fill may be padded with 0. `columns` are those of the sample that have been read."""
    if needs_fill(column):
        return False
    if not must_be_largest(column):
        return True
    if column.field.walk is None:
        return not column.field.path  # It stands alone in a fix, and may not be the largest of its sample.
    by_path = {other.field.path: other for other in (*columns, column)}
    fields = []
    for field in column.field.neighbours():
        is_number = field.path in by_path and not by_path[field.path].rank
        if not is_number and not isinstance(field.layout, Drop):
            fields.append(field)
    if len(fields) < 2:
        return True

    def elements(field: Field) -> Table:
        if field.path in by_path:
            return np.array(list(map(_count, by_path[field.path].shapes)))
        return np.array(list(map(_elements, field.values)))

    return bool(is_largest(NUMPY, column.field, fields, elements))


def _count(shape: Sequence[int | None]) -> int:
    """The elements of an array. A graph's unknown lengths count as long, which only words its fixes."""
    return prod([256 if length is None else length for length in shape])


def _elements(value: Any, depth: int = 0) -> int:
    """The size of the largest array in a value that is kept. A list of frames counts as one array."""
    sort = kind_of(value)
    if sort == "array":
        backend = backend_of(value)
        assert backend is not None
        if (
            backend.unnest(value)
            or dtype_kind(backend.dtype_name(value)) not in "biufc"
            or not len(value.shape)
        ):
            return 0
        return _count(tuple(value.shape))
    if sort == "picture":
        return int(value.height * value.width * len(value.getbands()))
    if sort == "list" and value and kind_of(value[0]) in ("array", "picture"):
        return len(value) * _elements(value[0])
    if sort == "list" and value and kind_of(value[0]) == "number":
        return len(value)
    if sort in ("mapping", "tuple") and depth < 2:
        inside = value.values() if isinstance(value, Mapping) else value
        return max((_elements(entry, depth + 1) for entry in inside), default=0)
    return 0


def _role(value: Any) -> str | None:
    if backend := backend_of(value):
        return backend.role(value)
    return "image" if kind_of(value) == "picture" else None
