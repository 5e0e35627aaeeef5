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

    In packed rows, `segments` give each sample a mask of its own, and so its own mean:

    >>> rows, segments = ab.Collate({"": ab.Pack(length=4, rows=1, segments="segments")})([[1.0, 3.0], [5.0]])
    >>> masks = segments == np.arange(2)[:, None, None]
    >>> ab.masked.mean(np.broadcast_to(rows, masks.shape), masks).tolist()
    [2.0, 5.0]
"""

from collections.abc import Sequence

import numpy as np

from anybatch._backends import NativeArray, backend_of
from anybatch._core import dtype_kind, storage_dtype

__all__ = ["max", "mean", "softmax", "sum", "var"]

_Axis = int | Sequence[int] | None


def sum(array: NativeArray, mask: NativeArray, *, axis: _Axis = None, keepdims: bool = False) -> NativeArray:
    """The sum of the real elements.

    Args:
        array: The padded batch.
        mask: True, or not 0, where data is real. It has the rank of `array`, or only the batch axis and `axis`.
        axis: The axes of the batch to reduce. By default all but the first.
        keepdims: Keep the reduced axes, with length 1.

    Returns:
        The shape of `array` without the reduced axes.
    """
    masked = _MaskedArray(array, mask, axis, as_float=False)
    return masked.to_result_dtype(masked.sum(masked.array, keepdims))


def mean(array: NativeArray, mask: NativeArray, *, axis: _Axis = None, keepdims: bool = False) -> NativeArray:
    """The mean of the real elements.

    Args:
        array: The padded batch.
        mask: True, or not 0, where data is real. It has the rank of `array`, or only the batch axis and `axis`.
        axis: The axes of the batch to reduce. By default all but the first.
        keepdims: Keep the reduced axes, with length 1.

    Returns:
        The shape of `array` without the reduced axes. Integers and booleans give float32.
    """
    masked = _MaskedArray(array, mask, axis)
    return masked.to_result_dtype(masked.mean(masked.array, keepdims))


def var(
    array: NativeArray,
    mask: NativeArray,
    *,
    axis: _Axis = None,
    keepdims: bool = False,
    correction: float = 0,
) -> NativeArray:
    """The variance of the real elements.

    Args:
        array: The padded batch.
        mask: True, or not 0, where data is real. It has the rank of `array`, or only the batch axis and `axis`.
        axis: The axes of the batch to reduce. By default all but the first.
        keepdims: Keep the reduced axes, with length 1.
        correction: Divide by their count less this. Where that is not positive, the result is 0.

    Returns:
        The shape of `array` without the reduced axes. Integers and booleans give float32.
    """
    masked = _MaskedArray(array, mask, axis)
    if masked.is_empty:
        return masked.to_result_dtype(masked.sum(masked.array, keepdims))
    deviation = masked.array - masked.mean(masked.array, keepdims=True)
    return masked.to_result_dtype(masked.mean(deviation * deviation, keepdims, correction))


def max(array: NativeArray, mask: NativeArray, *, axis: _Axis = None, keepdims: bool = False) -> NativeArray:
    """The largest real element.

    Args:
        array: The padded batch.
        mask: True, or not 0, where data is real. It has the rank of `array`, or only the batch axis and `axis`.
        axis: The axes of the batch to reduce. By default all but the first.
        keepdims: Keep the reduced axes, with length 1.

    Returns:
        The shape of `array` without the reduced axes.
    """
    masked = _MaskedArray(array, mask, axis, as_float=False)
    return masked.to_result_dtype(masked.max(keepdims))


def softmax(array: NativeArray, mask: NativeArray, *, axis: _Axis = None) -> NativeArray:
    """Weights that add up to 1 over the real elements, and are 0 in the padding.

    Args:
        array: The padded batch.
        mask: True, or not 0, where data is real. It has the rank of `array`, or only the batch axis and `axis`.
        axis: The axes of the batch to reduce. By default all but the first.

    Returns:
        The shape of `array`. Integers and booleans give float32.
    """
    masked = _MaskedArray(array, mask, axis)
    if masked.is_empty:
        return masked.to_result_dtype(masked.array)
    backend = masked.backend
    largest = masked.max(keepdims=True)
    shifted = masked.array - backend.where(largest > -np.inf, largest, 0)
    weights = backend.exp(backend.where(masked.mask, shifted, -np.inf))
    total = masked.sum(weights, keepdims=True)
    return masked.to_result_dtype(weights / backend.where(total != 0, total, 1))


class _MaskedArray:
    """An array with zeros in its padding, and a boolean mask of the same rank.

    Padding is replaced with `where` and never multiplied by 0, which would keep a NaN. For the same reason a
    divisor is made safe before the division, since a `where` after it would still let NaN into the gradient.
    """

    def __init__(self, array: NativeArray, mask: NativeArray, axis: _Axis, *, as_float: bool = True) -> None:
        backend = backend_of(array)
        if backend is None:
            raise TypeError(f"Expected an array or a tensor; got {type(array).__name__}.")
        self.backend = backend
        self.axes = _absolute_axes(axis, tuple(array.shape))
        is_boolean = _is_boolean(mask)
        mask = backend.to_device_of(mask, array)
        if not is_boolean:
            mask = mask != 0
        self.mask = _align_mask(mask, tuple(array.shape), self.axes)
        # Some libraries have no arithmetic for an array with no elements.
        self.is_empty = 0 in tuple(array.shape)

        dtype = backend.dtype_name(array)
        self.result_dtype = dtype
        if as_float and dtype_kind(dtype) not in "fc":
            self.result_dtype = "float32"
        self.compute_dtype = self.result_dtype
        # Half-precision sums overflow or stall after a few thousand elements.
        if dtype_kind(dtype) == "f" and storage_dtype(dtype).itemsize < 4:
            self.compute_dtype = "float32"
        if self.compute_dtype != dtype:
            array = backend.cast(array, self.compute_dtype)
        self.array = backend.where(self.mask, array, 0)

    def to_result_dtype(self, result: NativeArray) -> NativeArray:
        if self.compute_dtype == self.result_dtype:
            return result
        return self.backend.cast(result, self.result_dtype)

    def count(self, keepdims: bool) -> NativeArray:
        """The number of real elements."""
        mask = self.mask
        if any(mask.shape[axis] != self.array.shape[axis] for axis in self.axes):
            mask = self.backend.broadcast(mask, self.array)
        return self.sum(self.backend.cast(mask, "int32"), keepdims)

    def sum(self, values: NativeArray, keepdims: bool) -> NativeArray:
        """`values` must have zeros in their padding."""
        return self.backend.sum(values, self.axes, keepdims)

    def mean(self, values: NativeArray, keepdims: bool, correction: float = 0) -> NativeArray:
        backend = self.backend
        if values is not self.array:
            values = backend.where(self.mask, values, 0)
        total = self.sum(values, keepdims)
        if self.is_empty:
            return total
        count = backend.cast(self.count(keepdims), self.compute_dtype) - correction
        return backend.where(count > 0, total / backend.where(count > 0, count, 1), 0)

    def max(self, keepdims: bool) -> NativeArray:
        backend = self.backend
        if self.is_empty:
            return backend.cast(self.sum(self.array, keepdims), self.compute_dtype)
        values = backend.where(self.mask, self.array, _lowest_value(self.compute_dtype))
        largest = backend.max(values, self.axes, keepdims)
        return backend.where(self.count(keepdims) > 0, largest, 0)


def _absolute_axes(axis: _Axis, shape: tuple[int, ...]) -> tuple[int, ...]:
    rank = len(shape)
    axes: Sequence[int]
    if axis is None:
        axes = range(1, rank)
    elif isinstance(axis, int):
        axes = [axis]
    else:
        axes = axis
    if not axes or not all(-rank <= each < rank for each in axes):
        raise ValueError(f"axis={axis} names no axes to reduce in an array {shape}.")
    return tuple(sorted({each % rank for each in axes}))


def _align_mask(mask: NativeArray, shape: tuple[int, ...], axes: tuple[int, ...]) -> NativeArray:
    """The mask with the rank of an array of this shape."""
    rank = len(shape)
    given_shape = tuple(mask.shape)
    covered = sorted({0, *axes})
    if len(given_shape) == len(covered) < rank:
        mask = mask[tuple(slice(None) if axis in covered else None for axis in range(rank))]
    if len(mask.shape) != rank or not all(map(_broadcasts_to, mask.shape, shape)):
        raise ValueError(
            f"The mask {given_shape} fits neither the array {shape} nor its axes {tuple(covered)}. "
            "Pass the axes that it covers as `axis`, or give it length 1 on the others."
        )
    return mask


def _broadcasts_to(length: int | None, full: int | None) -> bool:
    """A length is None in a graph that does not know it yet."""
    return length is None or full is None or length in (1, full)


def _is_boolean(mask: object) -> bool:
    backend = backend_of(mask)
    return backend is not None and backend.dtype_name(mask) == "bool"


def _lowest_value(dtype: str) -> float:
    if dtype_kind(dtype) == "f":
        return -np.inf
    if dtype_kind(dtype) == "b":
        return False
    return int(np.iinfo(dtype).min)
