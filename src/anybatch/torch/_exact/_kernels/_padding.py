"""What most kernels do with padded tensors. Axes here are physical: axis 0 holds the samples.

>>> x = torch.tensor([[1, 2, 3], [4, 5, 0]])
>>> sizes = torch.tensor([3, 2])
>>> take(x, 1, column(sizes, x) - 1 - positions(x, 1, 3))  # each sample reversed, with anything in the padding
tensor([[3, 2, 1],
        [5, 4, 4]])
"""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch._core import Array, Tree
from anybatch._exact import HostFrame
from anybatch.torch._exact._kernels._bit_masks import bits_for, can_use_bits, filled, has_tangent, is_traced
from anybatch.torch._exact._kernels._gathering import gather
from anybatch.torch._exact._kernels._registry import KERNELS, kernel

KERNELS.update(getitem=operator.getitem, unsqueeze=torch.unsqueeze, squeeze=torch.squeeze)

# Up to this many elements, a mask is made on the host: one copy then does the work of five kernels.
_MASKS_ON_THE_HOST = 1 << 20

SampleSize = Tensor | int
"""One number for each sample, or one for all."""


class RealRegion(NamedTuple):
    """The real elements of tensors that are ragged along `axes`."""

    real: Tensor
    """True where elements are real. It broadcasts against the tensors."""
    axes: tuple[int, ...]
    frame: HostFrame
    keys: tuple[int, ...]
    """For each axis, the key under which `frame` has its lengths."""
    cache: dict[Hashable, Any]
    """What kernels have derived from the region, for the next kernel that needs the same."""

    def lengths(self) -> list[list[int]]:
        """For each axis, every sample's length, on the host. Compiled code must not call this."""
        return [self.frame.lengths(key) for key in self.keys]

    def on_host(self) -> Array:
        """`real`, without waiting for the device."""
        if "real" not in self.cache:
            padded = [self.real.shape[axis] for axis in self.axes]
            self.cache["real"] = _mask(self.real.ndim, self.axes, self.lengths(), padded)
        real: Array = self.cache["real"]
        return real

    def padded_rows(self) -> range:
        """From the first sample that has padding to the last. After a few strides, similar sizes often leave none."""
        if "rows" not in self.cache:
            full = tuple(self.real.shape[axis] for axis in self.axes)
            rows = [row for row, own in enumerate(zip(*self.lengths())) if own != full]
            self.cache["rows"] = range(rows[0], rows[-1] + 1) if rows else range(0)
        found: range = self.cache["rows"]
        return found


@kernel
def region(
    rank: int,
    axes: tuple[int, ...],
    sizes: Sequence[Tensor],
    lengths: Sequence[int],
    frame: HostFrame,
    keys: tuple[int, ...],
    device: torch.device,
) -> RealRegion:
    if not is_traced() and frame.rows * math.prod(lengths) <= _MASKS_ON_THE_HOST:
        mask = _mask(rank, axes, [frame.lengths(key) for key in keys], lengths)
        return RealRegion(on_device(mask, device), axes, frame, keys, {"real": mask})
    masks = []
    for axis, size, length in zip(axes, sizes, lengths):
        position = torch.arange(length, device=device).view(shape_along(rank, axis, length))
        masks.append(position < column(size, position))
    real = masks[0]
    for other in masks[1:]:
        real = real & other
    return RealRegion(real, axes, frame, keys, {})


@kernel
def mask_of(where: RealRegion) -> Tensor:
    return where.real


def _mask(rank: int, axes: Sequence[int], sizes: Sequence[Sequence[int]], lengths: Sequence[int]) -> Array:
    masks = []
    for axis, size, length in zip(axes, sizes, lengths):
        is_real = np.arange(length) < np.array(size)[:, None]
        shape = shape_along(rank, axis, length)
        shape[0] = len(size)
        masks.append(is_real.reshape(shape))
    return reduce(np.logical_and, masks)


def shape_along(rank: int, axis: int, length: int) -> list[int]:
    """A shape with this length on one axis, and 1 on the others."""
    shape = [1] * rank
    shape[axis] = length
    return shape


def on_device(array: Array, device: torch.device) -> Tensor:
    """A copy from memory that is not pinned would wait for all that the device has queued."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def column(size: Tensor | float, like: Tensor) -> Any:
    """One number a sample, shaped to broadcast against `like`. A plain number stays one."""
    if not isinstance(size, Tensor):
        return size
    return size.to(like.device).view([-1] + [1] * (like.ndim - 1))


@kernel
def numbers(size: Tensor, rank: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """One number a sample, as an operand of this rank."""
    return size.to(device, dtype).view([-1] + [1] * (rank - 1))


def positions(like: Tensor, axis: int, length: int) -> Tensor:
    """0, 1, 2 ... along one axis, shaped to broadcast against `like`."""
    return torch.arange(length, device=like.device).view(shape_along(like.ndim, axis, length))


@kernel
def fill(x: Tensor, where: RealRegion, value: Tensor | float, spare: bool) -> Tensor:
    """`x` with `value` in its padding, which passes no gradient. A `spare` tensor may be overwritten."""
    if isinstance(value, float) and not (x.is_floating_point() or x.is_complex()):
        value = int(value)
    if spare and not x.requires_grad and not is_traced():
        return overwrite(x, where, value)
    if can_use_bits(x) and not isinstance(value, Tensor):
        if not (x.requires_grad and torch.is_grad_enabled()):
            return filled(x.detach(), _bits(x, where), value, in_place=False)
        result: Tensor = _FillPadding.apply(x, where, value, False)
        return result
    return torch.where(where.real, x, value)


@kernel
def zero_in_place(x: Tensor, where: RealRegion) -> Tensor:
    """`fill` with zeros that goes behind autograd's back, so that a backward pass need not keep `x` and a copy."""
    if not x.requires_grad or is_traced() or has_tangent(x):
        return fill(x, where, 0, spare=True)
    result: Tensor = _FillPadding.apply(x, where, 0, True)
    return result


class _FillPadding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, where: RealRegion, value: float, in_place: bool) -> Tensor:
        ctx.where = where
        if not in_place:
            return fill(x, where, value, spare=False)
        overwrite(x.data, where, value)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        if ctx.where.padded_rows():
            gradient = fill(gradient, ctx.where, 0, spare=False)
        return gradient, None, None, None


@kernel
def writable(x: Tensor, spare: bool) -> Tensor:
    if not spare:
        return x.clone()
    if x.requires_grad or not torch.is_grad_enabled() or is_traced():
        return x
    # A kernel may have made it as a view under `no_grad`, and autograd lets nothing be written to such a one.
    return x.clone() if has_tangent(x) else x.detach()


@kernel
def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def overwrite(x: Tensor, where: RealRegion, value: Any) -> Tensor:
    """Write a number into the padding. Not for autograd."""
    rows = where.padded_rows()
    if not rows:
        return x
    if can_use_bits(x):
        part, bits = x, _bits(x, where)
        if len(rows) < len(bits):
            part, bits = x[rows.start : rows.stop], bits[rows.start : rows.stop]
        filled(part, bits, value, in_place=True)
        return x
    if "padding" not in where.cache:
        where.cache["padding"] = torch.from_numpy(~where.on_host()) if where.real.is_cpu else ~where.real
    return x.masked_fill_(where.cache["padding"], value)


def _bits(x: Tensor, where: RealRegion) -> Tensor:
    return bits_for(x, where.on_host(), where.cache)


@kernel
def fit(x: Tensor, axis: int, length: int, value: float = 0) -> Tensor:
    """Add or remove padding until an axis has this length."""
    if x.shape[axis] == length:
        return x
    if x.shape[axis] > length:
        return x.narrow(axis, 0, length)
    later_axes = [0, 0] * (x.ndim - 1 - axis)
    return pad_with(x, [*later_axes, 0, length - x.shape[axis]], value)


def pad_with(x: Tensor, amounts: list[int], value: float) -> Tensor:
    """`F.pad` with a constant. PyTorch 2.6 refuses an axis that stays empty: test_an_empty_sample_is_padded."""
    if x.numel():
        return F.pad(x, amounts, value=value)
    shape = list(x.shape)
    for position, amount in enumerate(amounts):
        shape[-1 - position // 2] += amount
    # The sum of nothing keeps the result in the graph. Flattening gives its gradient the strides that views need.
    return x.new_full(shape, value) + x.flatten().sum().to(x.dtype)


def take(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """Gather along one axis, with each sample's own indices. Those of the padding may be anything."""
    shape = list(x.shape)
    shape[axis] = index.shape[axis]
    return gather(x, axis, index.clamp(0, x.shape[axis] - 1).expand(shape))


@kernel
def spread(x: Tensor, rows: int, offset: int) -> Tensor:
    """A tensor that all samples share, seen once for each."""
    return x.expand(rows, *x.shape[1 - offset :])


@kernel
def folded(function: Callable[..., Tensor], x: Tensor, *args: Tree, **kwargs: Tree) -> Tensor:
    """Call a function that takes one batch axis on a tensor that has two."""
    result = function(x.flatten(0, 1), *args, **kwargs)
    return torch.unflatten(result, 0, (x.shape[0], x.shape[1]))


def widened(x: Tensor) -> Tensor:
    """`x` in a type that is precise enough for statistics."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def stack_padded(tensors: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """Stack tensors of one rank, padded with zeros to `shape`."""
    return torch.stack([pad_to(tensor, shape) for tensor in tensors])


def pad_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x` with zeros at the end of its axes, up to `shape`."""
    amounts = []
    for length, wanted in zip(x.shape[::-1], shape[::-1]):
        amounts += [0, wanted - length]
    return pad_with(x, amounts, 0) if any(amounts) else x


def crop(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x[tuple(slice(length) for length in shape)]
