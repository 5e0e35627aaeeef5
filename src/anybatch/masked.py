"""Reductions that leave the padding out, in any supported framework.

Each takes a batch, a boolean mask that is True where data is real, and the batch's `axis` or axes to
reduce (by default all but the first). The mask has the rank of the batch, or covers only the batch
axis and the reduced axes, as the one from `Pad(mask=...)` does. NaN in the padding reaches neither the
result nor the gradient, and a sample with no real element gives 0.

Examples:
    >>> import numpy as np, anybatch as ab
    >>> batch = ab.Collate({"x": ab.Pad(mask="mask")})([{"x": [1.0, 3.0]}, {"x": [5.0]}, {"x": []}])
    >>> ab.masked.mean(batch["x"], batch["mask"]).tolist()
    [2.0, 5.0, 0.0]
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from anybatch._backends import backend_of
from anybatch._core import dtype_kind, storage_dtype

__all__ = ["max", "mean", "softmax", "sum", "var"]

_Axis = int | Sequence[int] | None


def sum(array: Any, mask: Any, *, axis: _Axis = None, keepdims: bool = False) -> Any:
    """The sum of the real elements."""
    real = _Real(array, mask, axis, floats=False)
    return real.restore(real.total(real.array, keepdims))


def mean(array: Any, mask: Any, *, axis: _Axis = None, keepdims: bool = False) -> Any:
    """The mean of the real elements."""
    real = _Real(array, mask, axis)
    return real.restore(real.average(real.array, keepdims))


def var(array: Any, mask: Any, *, axis: _Axis = None, keepdims: bool = False, correction: float = 0) -> Any:
    """The variance of the real elements, divided by their count less `correction`; 0 if that is not positive."""
    real = _Real(array, mask, axis)
    if real.empty:
        return real.restore(real.total(real.array, keepdims))
    deviation = real.array - real.average(real.array, True)
    return real.restore(real.average(deviation * deviation, keepdims, correction))


def max(array: Any, mask: Any, *, axis: _Axis = None, keepdims: bool = False) -> Any:
    """The largest real element."""
    real = _Real(array, mask, axis, floats=False)
    return real.restore(real.largest(keepdims))


def softmax(array: Any, mask: Any, *, axis: _Axis = None) -> Any:
    """Weights that add up to 1 over the real elements, and are 0 in the padding."""
    real = _Real(array, mask, axis)
    if real.empty:
        return real.restore(real.array)
    backend, top = real.backend, real.largest(True)
    shifted = real.array - backend.where(top > -np.inf, top, 0)
    weights = backend.exp(backend.where(real.mask, shifted, -np.inf))
    total = backend.sum(weights, real.axes, True)
    return real.restore(weights / backend.where(total != 0, total, 1))


class _Real:
    """An array with zeros in its padding, and a mask of the same rank."""

    def __init__(self, array: Any, mask: Any, axis: _Axis, *, floats: bool = True) -> None:
        backend = backend_of(array)
        if backend is None:
            raise TypeError(f"Expected an array or a tensor; got {type(array).__name__}.")
        self.backend, rank = backend, len(array.shape)
        axes = range(1, rank) if axis is None else [axis] if isinstance(axis, int) else axis
        if not axes or not all(-rank <= a < rank for a in axes):
            raise ValueError(f"axis={axis} names no axes to reduce in an array {tuple(array.shape)}.")
        self.axes = tuple(sorted({a % rank for a in axes}))
        self.mask = self._align(
            backend.beside(mask, array) != 0 if _is_numeric(mask) else backend.beside(mask, array), array
        )
        # Some libraries have no arithmetic for an array with no elements.
        self.empty = 0 in tuple(array.shape)
        self.dtype = backend.dtype_name(array)
        if floats and dtype_kind(self.dtype) not in "fc":
            self.dtype = "float32"
        # Half-precision sums overflow or stall after a few thousand elements.
        self.wide = (
            "float32"
            if dtype_kind(self.dtype) == "f" and storage_dtype(self.dtype).itemsize < 4
            else self.dtype
        )
        same = self.wide == backend.dtype_name(array)
        self.array = backend.where(self.mask, array if same else backend.cast(array, self.wide), 0)

    def _align(self, mask: Any, array: Any) -> Any:
        rank, given, covered = len(array.shape), tuple(mask.shape), sorted({0, *self.axes})
        if len(given) == len(covered) < rank:
            mask = mask[tuple(slice(None) if axis in covered else None for axis in range(rank))]
        pairs = zip(mask.shape, array.shape)
        if len(mask.shape) != rank or any(None not in pair and pair[0] not in (1, pair[1]) for pair in pairs):
            raise ValueError(
                f"The mask {given} fits neither the array {tuple(array.shape)} nor its axes {tuple(covered)}. "
                "Pass the axes that it covers as `axis`, or give it length 1 on the others."
            )
        return mask

    def restore(self, result: Any) -> Any:
        return result if self.wide == self.dtype else self.backend.cast(result, self.dtype)

    def count(self, keepdims: bool) -> Any:
        whole = all(self.mask.shape[axis] == self.array.shape[axis] for axis in self.axes)
        mask = self.mask if whole else self.backend.broadcast(self.mask, self.array)
        return self.backend.sum(self.backend.cast(mask, "int32"), self.axes, keepdims)

    def total(self, values: Any, keepdims: bool) -> Any:
        return self.backend.sum(values, self.axes, keepdims)

    def average(self, values: Any, keepdims: bool, correction: float = 0) -> Any:
        backend = self.backend
        total = self.total(values if values is self.array else backend.where(self.mask, values, 0), keepdims)
        if self.empty:
            return total
        count = backend.cast(self.count(keepdims), self.wide) - correction
        return backend.where(count > 0, total / backend.where(count > 0, count, 1), 0)

    def largest(self, keepdims: bool) -> Any:
        if self.empty:
            return self.backend.cast(self.total(self.array, keepdims), self.wide)
        lowest = {"f": -np.inf, "b": False}.get(dtype_kind(self.wide))
        lowest = np.iinfo(self.wide).min if lowest is None else lowest
        top = self.backend.max(self.backend.where(self.mask, self.array, lowest), self.axes, keepdims)
        return self.backend.where(self.count(keepdims) > 0, top, 0)


def _is_numeric(mask: Any) -> bool:
    """Whether a mask holds 0 and 1, as attention masks do."""
    backend = backend_of(mask)
    return backend is None or backend.dtype_name(mask) != "bool"
