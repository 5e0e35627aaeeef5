"""Filling the padding, which is most of what `exact` adds to a model's work.

On a CPU, Paddle takes several times as long to apply a mask that broadcasts as to copy the tensor. So NumPy writes
into the tensor's memory, and touches nothing but the padding:

    sample 0, 3 x 4    a a a a        sample 1, 2 x 3    b b b .      x[1, :, 2:] = 0
                       a a a a                           b b b .      x[1, :, :2, 3:] = 0
                       a a a a                           . . . .

Autograd does not see that write. A hook does the same to the gradient.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial, reduce
from itertools import groupby
from typing import Any

import numpy as np
import paddle

from anybatch._backends import create_paddle_tensor
from anybatch._core import Array
from anybatch._exact import traced
from anybatch.paddle._exact._pir import kernels

Tensor = traced.Tensor

_IN_NUMPY = {
    getattr(paddle, name): np.dtype(name).str for name in ("float32", "float64", "int32", "int64", "bool")
}


class HostRegion:
    """The real elements of tensors that are ragged along `axes`. Each form is made when it is first needed."""

    def __init__(self, rank: int, axes: Sequence[int], sizes: list[list[int]], padded: Sequence[int]) -> None:
        self.rank = rank
        self.axes = axes
        self.sizes = sizes
        """For each axis, every sample's length."""
        self.padded = padded
        self.cache: dict[Hashable, Any] = {}
        """What a kernel has computed from this region, for the next kernel that needs the same."""

    @cached_property
    def mask(self) -> Array:
        masks = []
        for axis, sizes, length in zip(self.axes, self.sizes, self.padded):
            shape = [len(sizes)] + [1] * (self.rank - 1)
            shape[axis] = length
            masks.append((np.arange(length) < np.array(sizes)[:, None]).reshape(shape))
        return reduce(np.logical_and, masks)

    @cached_property
    def real(self) -> Tensor:
        return paddle.to_tensor(self.mask)

    @cached_property
    def padding(self) -> list[tuple[slice, ...]]:
        """Indices that cover the padding together. Neighbours of one length share an index."""
        indices = []
        for axis, sizes, length in zip(self.axes, self.sizes, self.padded):
            first = 0
            for size, equal in groupby(sizes):
                end = first + len(list(equal))
                if size < length:
                    between = [slice(None)] * (axis - 1)
                    indices.append((slice(first, end), *between, slice(size, None)))
                first = end
        return indices


def numpy_can_view(x: Tensor) -> bool:
    """Whether NumPy can work on this tensor's memory."""
    return x.dtype in _IN_NUMPY and x.place.is_cpu_place() and 0 not in x.shape


class _ArrayInterface:
    """DLPack would give a view that cannot be written to, before Paddle 3.3 or NumPy 2.1."""

    def __init__(self, x: Tensor) -> None:
        self._owner = x
        is_read_only = False
        address = x.data_ptr(), is_read_only
        self.__array_interface__ = {"shape": tuple(x.shape), "typestr": _IN_NUMPY[x.dtype], "data": address}
        if not x.is_contiguous():
            self.__array_interface__["strides"] = tuple(step * x.element_size() for step in x.get_strides())


def numpy_view(x: Tensor) -> Array:
    """A writable array on the tensor's own memory."""
    return np.asarray(_ArrayInterface(x))


class PaddlePaddingKernels(traced.Kernels):
    def region(
        self,
        rank: int,
        axes: tuple[int, ...],
        sizes: Sequence[Tensor],
        lengths: Sequence[int],
        frame: traced.RunFrame,
        keys: tuple[int, ...],
        device: object,
    ) -> Any:
        return HostRegion(rank, axes, [frame.lengths(key) for key in keys], lengths)

    def fill(self, x: Tensor, where: Any, value: float, spare: bool) -> Tensor:
        if not where.padding:
            return x
        if not numpy_can_view(x):
            return super().fill(x, where, value, spare)
        # The step that made a spare tensor may have kept it for its backward pass.
        if not (spare and x.stop_gradient and x.is_contiguous()):
            x = self.copy(x)
        return self._overwrite_padding(x, where, value)

    def zero_in_place(self, x: Tensor, where: Any) -> Tensor:
        if where.padding and numpy_can_view(x) and x.is_contiguous():
            return self._overwrite_padding(x, where, 0)
        return self.fill(x, where, 0, spare=False)

    def _overwrite_padding(self, x: Tensor, where: HostRegion, value: float) -> Tensor:
        memory = numpy_view(x)
        for index in where.padding:
            memory[index] = value
        if not x.stop_gradient:
            x.register_hook(partial(self._zero_gradient_padding, where))
        return x

    def _zero_gradient_padding(self, where: HostRegion, gradient: Tensor) -> Tensor:
        """Other tensors may share this gradient's memory, but then they too need no gradient in this padding."""
        if gradient is None:
            return None
        return self.fill(gradient, where, 0, spare=True)

    def copy(self, x: Tensor) -> Tensor:
        """A tensor with its own memory, and its own memory for its gradient."""
        if x.is_contiguous() or not (x.stop_gradient and numpy_can_view(x)):
            return kernels.assign(x)
        # NumPy copies a transposed tensor several times faster.
        result = create_paddle_tensor(paddle.empty, x.shape, dtype=x.dtype, like=x)
        numpy_view(result)[...] = numpy_view(x)
        return result

    def writable(self, x: Tensor, spare: bool) -> Tensor:
        """Outputs pass through here. The copy keeps the caller's gradient from the hooks that write to gradients."""
        return x if spare and x.stop_gradient else self.copy(x)

    def convert(
        self, x: Tensor, device: object, dtype: traced.DType, copies: bool = False, layout: object = None
    ) -> Tensor:
        if copies and x.dtype == dtype:
            return self.copy(x)
        return self.cast(x, dtype)

    def flip(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return self.arrays.flip(x, axes) if axes else self.copy(x)

    def diagonal(self, x: Tensor, offset: int, first: int, second: int) -> Tensor:
        return paddle.diagonal(x, offset, first, second)

    def uniform(self, shape: Sequence[int], dtype: traced.DType, device: object, generator: None) -> Tensor:
        return paddle.rand(shape, dtype)

    def normal(self, shape: Sequence[int], dtype: traced.DType, device: object, generator: None) -> Tensor:
        return paddle.randn(shape, dtype)

    def random_integers(
        self, shape: Sequence[int], dtype: traced.DType, device: object, low: int, high: int, generator: None
    ) -> Tensor:
        return paddle.randint(low, high, shape, dtype)

    def lines(
        self,
        function: Callable[..., Tensor],
        arguments: Sequence[Any],
        varies: Sequence[bool],
        frame: traced.RunFrame,
        rows: int,
        length: int,
        dtype: traced.DType,
        device: object,
    ) -> Tensor:
        """Call a function such as `linspace` for each distinct sample. An argument that varies is a key."""
        columns = []
        for argument, is_key in zip(arguments, varies):
            columns.append(frame.lengths(argument) if is_key else [argument] * rows)
        samples = list(zip(*columns))
        found = {}
        for numbers in dict.fromkeys(samples):
            found[numbers] = self.fit(function(*numbers, dtype=dtype), 0, length)
        return paddle.stack([found[numbers] for numbers in samples])
