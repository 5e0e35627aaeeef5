"""Fills: which fields may be padded with 0 when the user gave no fill, and a fill in a field's dtype.

Zeros in an image are a black margin. Zeros in rows of `[class, x, y, w, h]` are objects of class 0, and nothing
tells them from real ones. So only the model's main input has a default:

    its type says image                                        0
    floats or booleans, and the largest field of each sample   0
    other floats or booleans                                   0 with a layout or with sizes, and else an error
    integers                                                   an error

Kept fields count in finding the largest, and dropped ones do not. `resolve_fill` in `_pad.py` applies all this.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from math import prod

import numpy as np

from anybatch._backends import NativeArray, backend_of
from anybatch._collate._field import Column, Field
from anybatch._collate._layouts import Drop, Pack, Pad
from anybatch._collate._names import role_from_key
from anybatch._collate._shape_rules import NUMPY_SIZE_OPS, SizeOps
from anybatch._collate._values import NUMERIC_KINDS, kind_of, numbers_to_array
from anybatch._core import Array, Tree, cast_exactly, dtype_kind, holds_every, storage_dtype

# Between fields of equal size, the one whose key has the lowest rank counts as the largest.
_IMAGE_RANK, _UNNAMED_RANK, _TARGET_RANK = range(3)
_RANK_BY_KEY = {"image": _IMAGE_RANK, "label": _TARGET_RANK, "boxes": _TARGET_RANK}
# A graph's unknown lengths count as long. That only words its fixes: the graph finds the largest field as it runs.
_UNKNOWN_LENGTH = 256
_MAX_DEPTH_SEARCHED = 2


def needs_fill(column: Column) -> bool:
    """Whether 0 could be a class or a token here."""
    return dtype_kind(column.dtype) in "iu" and column.role != "image"


def must_be_largest(column: Column) -> bool:
    """Whether this field of floats or booleans has a default only if it is the largest of every sample."""
    field = column.field
    user_chose_padding = isinstance(field.written, (Pad, Pack)) or field.options.get("with_sizes")
    return column.role != "image" and not user_chose_padding


def has_default_fill(column: Column, columns: Sequence[Column]) -> bool:
    """Whether a field with no fill may be padded with 0. `columns` are the fields that have been read."""
    if needs_fill(column):
        return False
    if not must_be_largest(column):
        return True
    if column.field.walk is None:
        # The field was built only to word a fix. Unless it is the whole sample, another may be larger.
        return not column.field.path
    column_by_path = {other.field.path: other for other in (*columns, column)}
    rivals = []
    for field in column.field.all_fields():
        is_number = field.path in column_by_path and not column_by_path[field.path].rank
        if not is_number and not isinstance(field.layout, Drop):
            rivals.append(field)
    if len(rivals) < 2:
        return True

    def element_counts(field: Field) -> Array:
        if field.path in column_by_path:
            return np.array(list(map(_element_count, column_by_path[field.path].shapes)))
        return np.array(list(map(_largest_array_size, field.values)))

    return bool(is_largest_in_sample(NUMPY_SIZE_OPS, column.field, rivals, element_counts))


def is_largest_in_sample(
    ops: SizeOps, field: Field, fields: Sequence[Field], element_counts: Callable[[Field], NativeArray]
) -> NativeArray:
    """Whether a field is the one largest of every sample. `element_counts` gives a field's `[B]` sizes.

    Of two equal fields, the one that comes first is, unless their names say which is the image. A target is not
    the largest beside any other array: a stack of masks can outweigh its image.
    """
    size = element_counts(field)
    largest = size >= 0
    is_target = _is_target(field, fields)
    rank = _RANK_BY_KEY.get(role_from_key(field.path), _UNNAMED_RANK)
    comes_first = False
    for other in fields:
        if other.path == field.path:
            comes_first = True
            continue
        other_rank = _RANK_BY_KEY.get(role_from_key(other.path), _UNNAMED_RANK)
        if is_target and other_rank != _TARGET_RANK:
            largest = largest & (element_counts(other) == 0)
        elif rank < other_rank or (rank == other_rank and comes_first):
            largest = largest & (size >= element_counts(other))
        else:
            largest = largest & ((size > element_counts(other)) | (element_counts(other) == 0))
    return ops.all(largest, 0)


def _is_target(field: Field, fields: Sequence[Field]) -> bool:
    """Whether a field is named or typed as a target, or is a stack of planes beside a typed image."""
    example = field.values[0]
    if role_from_key(field.path) in ("label", "boxes") or _role_of(example) in ("mask", "boxes"):
        return True
    is_stack = kind_of(example) == "array" and len(example.shape) > 2
    return is_stack and any(_role_of(other.values[0]) == "image" for other in fields)


def _role_of(value: object) -> str | None:
    if backend := backend_of(value):
        return backend.role(value)
    if kind_of(value) == "picture":
        return "image"
    return None


def _element_count(shape: Sequence[int | None]) -> int:
    return prod([_UNKNOWN_LENGTH if length is None else length for length in shape])


def _largest_array_size(value: Tree, depth: int = 0) -> int:
    """The elements of the largest array in a value that is kept. A list of frames counts as one array."""
    if backend := backend_of(value):
        if backend.unnest(value) or dtype_kind(backend.dtype_name(value)) not in NUMERIC_KINDS:
            return 0
        return _element_count(tuple(value.shape)) if len(value.shape) else 0
    kind = kind_of(value)
    if kind == "picture":
        return int(value.height * value.width * len(value.getbands()))
    if kind == "list" and value and kind_of(value[0]) in ("array", "picture"):
        return len(value) * _largest_array_size(value[0])
    if kind == "list" and value and kind_of(value[0]) == "number":
        return len(value)
    if kind in ("mapping", "tuple") and depth < _MAX_DEPTH_SEARCHED:
        entries = value.values() if isinstance(value, Mapping) else value
        return max((_largest_array_size(entry, depth + 1) for entry in entries), default=0)
    return 0


@lru_cache(maxsize=256, typed=True)
def encode_fill(fill: complex | tuple[complex, ...], dtype: str) -> Array:
    """A number as a scalar array in the storage of `dtype`, or a tuple as a vector. Raises ValueError if it changes."""
    numbers = list(fill) if isinstance(fill, tuple) else [fill]
    if dtype_kind(dtype) == "f":
        # In floats, -10000 means what -10000.0 does, and may round as that would.
        numbers = [float(number) if isinstance(number, int) else number for number in numbers]
    array = np.array(numbers) if dtype == "uint64" else numbers_to_array(numbers)
    encoded = cast_exactly(array, dtype)
    if isinstance(fill, tuple):
        return encoded
    return encoded.reshape(())


def align_with_channels(column: Column, fill: Array, padded_axes: tuple[int, ...]) -> Array:
    """Reshape a fill of one number per channel, so that it broadcasts over a sample."""
    rank = column.rank
    candidates = []
    for axis in range(rank):
        if axis not in padded_axes and all(shape[axis] == len(fill) for shape in column.shapes):
            candidates.append(axis)
    if column.channel_axis is not None and column.channel_axis % rank in candidates:
        candidates = [column.channel_axis % rank]
    if len(candidates) != 1:
        problem = (
            f"the fill has {len(fill)} channels, and {len(candidates)} of the fixed axes have that length"
        )
        advice = "Give one number for each channel, and name the padded axes with `axes`."
        raise column.field.error(problem, column.descriptions(), advice, verb="pad")
    shape = [1] * rank
    shape[candidates[0]] = len(fill)
    return fill.reshape(shape)


def wider_dtype_for(fill: complex | tuple[complex, ...], dtype: str) -> str | None:
    """A usual dtype that holds this fill and every value of `dtype`, if there is one."""
    for wider in ("int64", "float32", "float64"):
        if dtype_kind(dtype) == "f":
            holds = dtype_kind(wider) == "f" and storage_dtype(wider).itemsize > storage_dtype(dtype).itemsize
        elif dtype_kind(dtype) in "iu" and dtype_kind(wider) == "f":
            holds = holds_every(wider, dtype)
        else:
            holds = np.can_cast(dtype, wider)
        if not holds:
            continue
        try:
            encode_fill(fill, wider)
        except ValueError:
            continue
        return wider
    return None
