"""Paddle's array functions, for the kernels that all frameworks share."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import paddle

from anybatch._backends import get_backend
from anybatch._core import Array, decode_raw, dtype_kind, dtype_name
from anybatch._exact import Category, traced
from anybatch.paddle._exact._pir import Value, kernels

Tensor = traced.Tensor
DType = traced.DType

_CATEGORIES: dict[str, Category] = {"b": "bool", "i": "int", "u": "int", "f": "float", "c": "complex"}
_RENAMED = {
    "power": "elementwise_pow",
    "absolute": "abs",
    "less": "less_than",
    "greater": "greater_than",
}
# Paddle has few kernels for these, so their elements are moved as int32.
_NARROW = (paddle.bool, paddle.uint8, paddle.int8, paddle.int16)
# With more axes, Paddle 3.3 refuses `logsumexp` and gives `max` a wrong gradient: test_on_images[max over None].
_MOST_REDUCED_RANK = 4
_EXACT_IN_FLOAT64 = 2**53
"""`paddle.full` passes its number as a float64, which would round a larger integer."""
_HALF = (paddle.float16, paddle.bfloat16)


@cache
def category_of(dtype: DType) -> Category:
    return _CATEGORIES[dtype_kind(dtype_name(dtype))]


class PaddleArrays(traced.Arrays):
    index_dtype = paddle.int64
    real_dtype = paddle.float32

    def is_array(self, value: object) -> bool:
        return isinstance(value, (paddle.Tensor, Value))

    def asarray(self, value: Any, dtype: DType | None = None) -> Tensor:
        if isinstance(value, paddle.Tensor):
            if dtype is None or value.dtype == dtype:
                return value
            return self.cast(value, dtype)
        if (
            dtype is not None
            and type(value) in (bool, int, float)
            and not _EXACT_IN_FLOAT64 < abs(value) < np.inf
        ):
            return paddle.full([], value, dtype)
        return paddle.to_tensor(value, dtype)

    def on_host(self, x: Tensor) -> Array:
        backend = get_backend("paddle")
        return decode_raw(backend.to_numpy(x), backend.dtype_name(x))

    def category(self, dtype: DType) -> Category:
        return category_of(dtype)

    def widened(self, dtype: DType) -> DType:
        return paddle.float32 if dtype in _HALF else dtype

    def integer_limits(self, dtype: DType) -> tuple[int, int]:
        limits = np.iinfo(dtype_name(dtype))
        return int(limits.min), int(limits.max)

    def upload(self, table: Array, dtype: DType) -> Sequence[Tensor]:
        """All rows cross to the device in one copy."""
        return list(kernels.unstack(paddle.to_tensor(table.astype(dtype_name(dtype))), 0, len(table)))

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return kernels.cast(x, dtype)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return kernels.reshape(x, list(shape))

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        return kernels.transpose(x, list(order))

    def broadcast_to(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        if x.dtype == paddle.bool:
            return kernels.expand(x, list(shape))
        return self._move_elements(kernels.expand, x, list(shape))

    def concatenate(self, pieces: Sequence[Tensor], axis: int) -> Tensor:
        return kernels.concat(list(pieces), axis)

    def narrow(self, x: Tensor, axis: int, start: int, length: int) -> Tensor:
        return kernels.slice(x, [axis], [start], [start + length], [1], [])

    def pad(self, x: Tensor, sides: Sequence[tuple[int, int]], value: float) -> Tensor:
        amounts = []
        for before, after in sides:
            amounts += [before, after]
        return self._move_elements(kernels.pad, x, amounts, value)

    def flip(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return self._move_elements(kernels.flip, x, list(axes))

    def arange(self, length: int) -> Tensor:
        return paddle.to_tensor(np.arange(length))

    def take(self, x: Tensor, index: Tensor, axis: int) -> Tensor:
        return self._move_elements(kernels.index_select, x, index, axis)

    def take_along_axis(self, x: Tensor, index: Tensor, axis: int) -> Tensor:
        shape = list(x.shape)
        shape[axis] = index.shape[axis]
        return self._move_elements(kernels.take_along_axis, x, self._broadcast_if_needed(index, shape), axis)

    def lookup(self, x: Tensor, indices: Sequence[Tensor]) -> Tensor:
        return self._move_elements(kernels.gather_nd, x, kernels.stack(list(indices), -1))

    def where(self, condition: Tensor, chosen: Tensor | float, other: Tensor | float) -> Tensor:
        tensor: Tensor = chosen if isinstance(chosen, paddle.Tensor) else other
        dtype = tensor.dtype
        working = paddle.int32 if dtype in _NARROW else dtype
        operands = [condition, self.asarray(chosen, working), self.asarray(other, working)]
        shape = list(np.broadcast_shapes(*[tuple(x.shape) for x in operands]))
        result = kernels.where(*[self._broadcast_if_needed(x, shape) for x in operands])
        return self.asarray(result, dtype)

    def elementwise(self, name: str, *operands: Tensor) -> Tensor:
        if name == "negative":
            return -operands[0]
        if name == "rint":
            return paddle.round(operands[0])
        return getattr(kernels, _RENAMED.get(name, name))(*operands)

    def reduce(self, x: Tensor, how: str, axes: Sequence[int], keepdim: bool = False) -> Tensor:
        function = getattr(paddle, how)
        if x.ndim <= _MOST_REDUCED_RANK or how in ("sum", "mean"):
            return self.asarray(function(x, axis=list(axes), keepdim=keepdim), x.dtype)
        # The reduced axes become one, and so do the others.
        shape = list(x.shape)
        kept = [axis for axis in range(x.ndim) if axis not in axes]
        lengths = [math.prod(shape[axis] for axis in kept), math.prod(shape[axis] for axis in axes)]
        result = function(self.reshape(self.transpose(x, [*kept, *axes]), lengths), axis=[1])
        if keepdim:
            return self.reshape(result, [1 if axis in axes else length for axis, length in enumerate(shape)])
        return self.reshape(result, [shape[axis] for axis in kept])

    def argmax(self, x: Tensor, axis: int, largest: bool) -> Tensor:
        if largest:
            return paddle.argmax(x, axis)
        return paddle.argmin(x, axis)

    def argsort(self, x: Tensor, axis: int, descending: bool) -> Tensor:
        return paddle.argsort(x, axis, descending, stable=True)

    def softmax(self, x: Tensor, axis: int, log: bool) -> Tensor:
        if log:
            return kernels.log_softmax(x, axis)
        return kernels.softmax(x, axis)

    def einsum(self, equation: str, factors: Sequence[Tensor]) -> Tensor:
        return paddle.einsum(equation, *factors)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return kernels.matmul(a, b, False, False)

    def stop_gradient(self, x: Tensor) -> Tensor:
        return x.detach()

    def _broadcast_if_needed(self, x: Tensor, shape: list[int]) -> Tensor:
        return x if list(x.shape) == shape else self.broadcast_to(x, shape)

    def _move_elements(self, function: Callable[..., Tensor], x: Tensor, *arguments: object) -> Tensor:
        """Call a function that only moves the elements of `x`."""
        if x.dtype in _NARROW:
            return self.cast(function(self.cast(x, paddle.int32), *arguments), x.dtype)
        return function(x, *arguments)
