"""Paddle tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import paddle
from numpy.typing import ArrayLike

from anybatch._backends._base import Backend, Shape
from anybatch._backends._paddle_versions import (
    HAS_FLOAT8,
    create_paddle_tensor,
    host_array,
    refuses_empty,
    same_place,
)
from anybatch._core import Array, dtype_name, is_raw_dtype, storage_dtype

_CPU = paddle.CPUPlace()
# Paddle has few kernels for these, so they are computed as int32.
_NARROW = {"bool", "uint8", "int8", "int16"}
_FLOATS = {"bfloat16", "float16", "float32", "float64"}
_FLOAT8 = {"float8_e4m3fn", "float8_e5m2"} if HAS_FLOAT8 else set()
_DTYPES = frozenset({*_NARROW, "int32", "int64", *_FLOATS, *_FLOAT8, "complex64", "complex128"})


_name = cache(dtype_name)


def check_paddle_dtype(name: str) -> None:
    """Raise ValueError for a dtype that Paddle cannot compute with, or would misread."""
    if name not in _DTYPES:
        misread = ", and would read its bits as bfloat16" if name == "uint16" else ""
        raise ValueError(f"paddle has no {name}{misread}")


class PaddleBackend(Backend):
    name = "paddle"
    module = paddle

    def owns(self, value: object) -> bool:
        return isinstance(value, paddle.Tensor)

    def dtype_name(self, array: paddle.Tensor) -> str:
        return _name(array.dtype)

    def to_numpy(self, array: paddle.Tensor) -> Array:
        name = _name(array.dtype)
        if not is_raw_dtype(name) and array.place.is_cpu_place() and array.size:
            return host_array(array)
        copy: Array = array.numpy()
        if is_raw_dtype(name):
            return copy.view(storage_dtype(name))
        return copy

    def from_numpy(self, array: Array, dtype: str | None = None) -> paddle.Tensor:
        name = dtype or array.dtype.name
        check_paddle_dtype(name)
        if not array.size:
            return paddle.Tensor(np.zeros(array.shape, "float32"), place=_CPU).astype(name)
        if not (array.flags.carray and array.dtype.isnative):
            # Paddle 3.3 takes strides in, but its loader and some kernels then ignore them.
            array = np.array(array, array.dtype.newbyteorder("="), order="C")
        if name in _FLOAT8:
            bits = paddle.Tensor(array.view(np.int8).reshape(-1), place=_CPU, zero_copy=True)
            return bits.view(name).reshape(array.shape)
        if is_raw_dtype(name):
            array = array.view(np.uint16)  # To Paddle, uint16 is bfloat16.
        return paddle.Tensor(array, place=_CPU, zero_copy=True)

    def check(self, arrays: Sequence[paddle.Tensor]) -> tuple[str, list[str]] | None:
        if not all(array.is_dense() for array in arrays):
            descriptions = ["" if array.is_dense() else "not dense" for array in arrays]
            return "only dense tensors can be batched", descriptions
        if not all(array.place.is_cpu_place() for array in arrays):
            places = [str(array.place) for array in arrays]
            if len(set(places)) > 1:
                return "its tensors are on different devices", places
        return None

    def is_native(self, arrays: Sequence[paddle.Tensor]) -> bool:
        if not arrays[0].place.is_cpu_place():
            return True
        return not all(array.stop_gradient or refuses_empty(array) for array in arrays)

    def has_gradient(self, array: paddle.Tensor) -> bool:
        return not array.stop_gradient

    def native_empty(self, shape: Shape, dtype: str, like: paddle.Tensor) -> paddle.Tensor:
        return create_paddle_tensor(paddle.empty, shape, dtype=dtype, like=like)

    def to_device_of(self, value: ArrayLike, like: paddle.Tensor) -> paddle.Tensor:
        if not isinstance(value, paddle.Tensor):
            return paddle.to_tensor(np.array(value), place=like.place)
        if same_place(value, like):
            return value
        return paddle.to_tensor(value, place=like.place)

    def arange(self, length: int, like: paddle.Tensor) -> paddle.Tensor:
        return create_paddle_tensor(paddle.arange, length, dtype="int64", like=like)

    def where(self, condition: paddle.Tensor, array: paddle.Tensor, other: float) -> paddle.Tensor:
        name = _name(array.dtype)
        if refuses_empty(array):
            return array
        if name in _NARROW:
            return self.where(condition, array.astype("int32"), int(other)).astype(name)
        filler = create_paddle_tensor(paddle.full, [], other, dtype=name, like=array)
        return paddle.where(condition, array, filler)

    def exp(self, array: paddle.Tensor) -> paddle.Tensor:
        # On the CPU, Paddle 3.3 gives 3e-39 for exp(-inf).
        return self.where(array != -np.inf, paddle.exp(array), 0)

    def sum(self, array: paddle.Tensor, axes: tuple[int, ...], keepdims: bool) -> paddle.Tensor:
        if _name(array.dtype) in {*_NARROW, "int32"}:
            array = array.astype("int64")
        return self._reduce(paddle.sum, array, axes, keepdims)

    def max(self, array: paddle.Tensor, axes: tuple[int, ...], keepdims: bool) -> paddle.Tensor:
        name = _name(array.dtype)
        if name in _NARROW:
            return self.max(array.astype("int32"), axes, keepdims).astype(name)
        return self._reduce(paddle.amax, array, axes, keepdims)

    def _reduce(
        self,
        function: Callable[..., paddle.Tensor],
        array: paddle.Tensor,
        axes: tuple[int, ...],
        keepdims: bool,
    ) -> paddle.Tensor:
        if not refuses_empty(array):
            return function(array, axis=axes, keepdim=keepdims)
        name = _name(array.dtype)
        shape = np.zeros(array.shape).sum(axes, keepdims=keepdims).shape
        zeros = self.from_numpy(np.zeros(shape, storage_dtype(name)), name)
        return self.to_device_of(zeros, array)


backend = PaddleBackend()
