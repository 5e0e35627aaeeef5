"""How far an array of a padded run is from the same array for the sample alone.

Nothing is known about the model, so the real part of a padded array has to be found. Usually it is the first corner.
Where the model has flattened an image into tokens, the real ones lie in runs with padding between them:

    >>> alone = np.array([1.0, 2, 3, 4])  # 2 by 2
    >>> padded = np.array([1.0, 2, 0, 3, 4, 0])  # 2 by 3
    >>> real_part(alone, padded).tolist()
    [1.0, 2.0, 3.0, 4.0]
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from anybatch._backends import backend_of
from anybatch._core import Array, Children, Path, Tree, TreeWalker, decode_raw, dtype_kind, storage_dtype

_ROUNDING = 1e-6
"""A corner with a smaller error than this is the real part."""
_COMPARED_FEATURES = 64
"""The search for a flattened image's width compares only so many values of each token."""
_FAR_BETTER = 10


class ArraySnapshot(NamedTuple):
    """A copy of an array on the host."""

    values: Array
    is_half: bool
    """Whether it was in half precision, or less."""

    @classmethod
    def of(cls, array: Any) -> "ArraySnapshot":
        backend = backend_of(array)
        assert backend is not None
        dtype = backend.dtype_name(array)
        # A copy, since the next layer may work in place.
        values = np.array(decode_raw(backend.to_numpy(array), dtype))
        return cls(values, dtype_kind(dtype) == "f" and storage_dtype(dtype).itemsize < 4)


class _ArrayWalker(TreeWalker):
    limits_depth = False

    def children(self, node: Tree) -> Children | None:
        if backend_of(node):
            return None
        return super().children(node)


def arrays_in(tree: Tree) -> Iterator[tuple[Path, Any]]:
    """Every array of any framework in a model's output, with its path."""
    for path, leaf in _ArrayWalker().leaves_with_paths(tree):
        if backend_of(leaf):
            yield path, leaf


def row_of(batch: ArraySnapshot, alone: ArraySnapshot | None, row: int, count: int) -> ArraySnapshot | None:
    """One sample's part of an array, if it has an axis of `count` samples where the sample alone has 1."""
    if alone is None or alone.values.ndim != batch.values.ndim:
        return None
    for axis, lengths in enumerate(zip(alone.values.shape, batch.values.shape)):
        if lengths == (1, count):
            return ArraySnapshot(batch.values.take([row], axis), batch.is_half)
    return None


def real_part(alone: Array, padded: Array) -> Array:
    """The part of `padded` that stands for `alone`: its first corner, or that of two axes flattened into one."""
    if alone.ndim != padded.ndim:
        return padded
    corner = padded[tuple(map(slice, alone.shape))]
    longer = [axis for axis in range(alone.ndim) if alone.shape[axis] != padded.shape[axis]]
    if len(longer) != 1 or corner.shape != alone.shape or not alone.size:
        return corner
    corner_error = relative_error(alone, corner)
    if corner_error < _ROUNDING:
        return corner

    (axis,) = longer
    alone_tokens = _tokens(alone, axis)
    padded_tokens = _tokens(padded, axis)
    best = min(
        _flattened_corners(alone.shape[axis], padded.shape[axis]),
        key=lambda index: relative_error(alone_tokens, padded_tokens[index]),
        default=None,
    )
    if best is None:
        return corner
    # Another order is believed only if it fits far better, so that a real difference is not made to look smaller.
    reordered: Array = padded.take(best, axis)
    if relative_error(alone, reordered) < corner_error / _FAR_BETTER:
        return reordered
    return corner


def relative_error(alone: Array, other: Array) -> float:
    """The largest difference, as a share of the largest magnitude in `alone`."""
    if alone.shape != other.shape:
        return math.inf
    alone = _as_floats(alone)
    other = _as_floats(other)
    finite = np.isfinite(alone)
    if not np.array_equal(alone[~finite], other[~finite], equal_nan=True):
        return math.inf
    with np.errstate(invalid="ignore"):
        difference = float(np.abs(alone - other).max(initial=0, where=finite))
    if math.isnan(difference):
        return math.inf
    scale = float(np.abs(alone).max(initial=0, where=finite))
    return difference / (scale or 1)


def _as_floats(array: Array) -> Array:
    return array.astype(np.result_type(array, np.float32), copy=False)


def _tokens(array: Array, axis: int) -> Array:
    """A row for each position along the axis."""
    return np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)[:, :_COMPARED_FEATURES]


def _flattened_corners(real: int, full: int) -> Iterator[Array]:
    """For each way that `real` elements can be the corner of a wider image of `full`, their flat indices."""
    for width in _divisors(real):
        height = real // width
        for full_width in _divisors(full):
            if width < full_width and height <= full // full_width:
                yield (np.arange(height)[:, None] * full_width + np.arange(width)).reshape(-1)


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    large = [number // divisor for divisor in small]
    return sorted({*small, *large})
