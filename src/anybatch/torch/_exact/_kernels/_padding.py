"""What every kernel does with padded tensors. Axes here are physical: axis 0 holds the samples."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch.torch._exact._kernels._bit_masks import Filled, bits_for, can_use_bits, filled
from anybatch.torch._exact._kernels._gathering import gather
from anybatch.torch._exact._kernels._registry import KERNELS, kernel

KERNELS.update(getitem=operator.getitem, unsqueeze=torch.unsqueeze, squeeze=torch.squeeze)

# Below this many elements a sample, one masked write beats one slice write a sample and axis.
_SLICES_PAY_FROM = 20_000


class Region(NamedTuple):
    """The real elements of tensors that are ragged along `axes`."""

    real: Tensor
    axes: tuple[int, ...]
    frame: Any
    keys: tuple[int, ...]
    bits: dict[Any, Tensor]
    """The masks that `_bit_masks` has made of it."""

    def lengths(self) -> list[list[int]]:
        """For each axis, every sample's length, on the host. Compiled code must not call this."""
        return [self.frame.lengths(key) for key in self.keys]


@kernel
def region(
    rank: int,
    axes: tuple[int, ...],
    sizes: Sequence[Tensor],
    lengths: Sequence[int],
    frame: Any,
    keys: tuple[int, ...],
    device: torch.device,
) -> Region:
    masks = []
    for axis, size, length in zip(axes, sizes, lengths):
        place = torch.arange(length, device=device).view([length if a == axis else 1 for a in range(rank)])
        masks.append(place < column(size, place))
    real = masks[0]
    for mask in masks[1:]:
        real = real & mask
    return Region(real, axes, frame, keys, {})


def column(size: Any, like: Tensor) -> Any:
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
    return torch.arange(length, device=like.device).view(
        [length if a == axis else 1 for a in range(like.ndim)]
    )


@kernel
def fill(x: Tensor, where: Region, value: Any, spare: bool) -> Tensor:
    """`x` with `value` in its padding, which passes no gradient. A `spare` tensor may be overwritten."""
    if isinstance(value, float) and not (x.is_floating_point() or x.is_complex()):
        value = int(value)
    if spare and not x.requires_grad and not torch.compiler.is_compiling():
        return overwrite(x, where, value)
    if can_use_bits(x) and not isinstance(value, Tensor):
        result: Tensor = Filled.apply(x, bits_for(x, where.real, where.bits), value)
        return result
    return torch.where(where.real, x, value)


@kernel
def writable(x: Tensor, spare: bool) -> Tensor:
    return x if spare else x.clone()


@kernel
def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def fill_in_place(x: Tensor, where: Region, value: Any) -> Tensor:
    return x.masked_fill_(~where.real, value)


def slices_pay(x: Tensor) -> bool:
    """Whether a kernel call on each sample's slice costs less than masked passes over the batch."""
    return x.is_cpu and not torch.compiler.is_compiling() and x.numel() >= _SLICES_PAY_FROM * len(x)


def overwrite(x: Tensor, where: Region, value: Any) -> Tensor:
    """Write a number, or a tensor of one number a channel, into the padding. Not for autograd."""
    if not slices_pay(x):
        if isinstance(value, Tensor):
            return torch.where(where.real, x, value, out=x)
        if can_use_bits(x):
            return filled(x, bits_for(x, where.real, where.bits), value, in_place=True)
        return fill_in_place(x, where, value)
    for axis, lengths in zip(where.axes, where.lengths()):
        before, full = (slice(None),) * (axis - 1), x.shape[axis]
        for row, length in enumerate(lengths):
            if length < full:
                x[row][(*before, slice(length, None))] = value
    return x


@kernel
def fit(x: Tensor, axis: int, length: int, value: Any = 0) -> Tensor:
    """Add or remove padding until an axis has this length."""
    if x.shape[axis] >= length:
        return x if x.shape[axis] == length else x.narrow(axis, 0, length)
    return pad_with(x, [0, 0] * (x.ndim - 1 - axis) + [0, length - x.shape[axis]], value)


def pad_with(x: Tensor, amounts: list[int], value: Any) -> Tensor:
    """`F.pad` with a constant. PyTorch 2.6 refuses an axis that stays empty: test_an_empty_sample_is_padded."""
    if x.numel():
        return F.pad(x, amounts, value=value)
    shape = list(x.shape)
    for place, amount in enumerate(amounts):
        shape[-1 - place // 2] += amount
    # The sum of nothing keeps the result in the graph. Flattening gives its gradient the strides that views need.
    return x.new_full(shape, value) + x.flatten().sum().to(x.dtype)


def take(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """Gather along one axis, with each sample's own indices. Those of the padding may be anything."""
    shape = [index.shape[a] if a == axis else x.shape[a] for a in range(x.ndim)]
    return gather(x, axis, index.clamp(0, x.shape[axis] - 1).expand(shape))


@kernel
def spread(x: Tensor, rows: int, lead: int) -> Tensor:
    """A tensor that all samples share, seen once for each."""
    return x.expand(rows, *x.shape[1 - lead :])


@kernel
def folded(function: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Call a function that takes one batch axis on a tensor that has two."""
    result: Tensor = function(x.flatten(0, 1), *args, **kwargs)
    return torch.unflatten(result, 0, (x.shape[0], x.shape[1]))


def widened(x: Tensor) -> Tensor:
    """`x` in a type that is precise enough for statistics."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def stack_padded(tensors: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """Stack tensors of one rank, padded with zeros to `shape`."""
    return torch.stack([pad_to(tensor, shape) for tensor in tensors])


def pad_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    amounts = [n for have, want in zip(x.shape[::-1], shape[::-1]) for n in (0, want - have)]
    return pad_with(x, amounts, 0) if any(amounts) else x


def crop(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x[tuple(slice(length) for length in shape)]
