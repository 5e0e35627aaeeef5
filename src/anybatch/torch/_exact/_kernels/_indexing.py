"""Reading and writing at places that differ between samples."""

from collections.abc import Sequence

import torch
from torch import Tensor

from anybatch.torch._exact._kernels._padding import SampleSize, column, positions, take
from anybatch.torch._exact._kernels._registry import KERNELS, kernel

KERNELS.update(flip=torch.flip, gather=torch.gather)


@kernel
def window(x: Tensor, axis: int, start: SampleSize, step: int, count: int) -> Tensor:
    return take(x, axis, column(start, x) + positions(x, axis, count) * step)


@kernel
def roll(x: Tensor, axis: int, shift: SampleSize, size: SampleSize) -> Tensor:
    if not isinstance(shift, Tensor) and not isinstance(size, Tensor):
        return x.roll(shift, axis)
    return take(x, axis, (positions(x, axis, x.shape[axis]) - column(shift, x)) % column(size, x))


@kernel
def write_slice(
    x: Tensor,
    offset: int,
    views: tuple[slice, ...],
    windows: Sequence[tuple[int, SampleSize, SampleSize, int]],
    source: Tensor | float,
) -> Tensor:
    """Overwrite `x[views]`, but along the axes of `windows` only from each sample's (start, count, step)."""
    target = (x if offset else x.unsqueeze(1))[views]
    if isinstance(source, Tensor):
        source = source.to(x.device, x.dtype)
    if not windows:
        target[...] = source
        return x
    chosen = torch.ones((), dtype=torch.bool, device=x.device)
    for axis, start, count, step in windows:
        distance = positions(target, axis, target.shape[axis]) - column(start, target)
        chosen = chosen & (distance >= 0) & (distance < column(count, target) * step) & (distance % step == 0)
        if isinstance(source, Tensor) and source.shape[axis] > 1:
            source = take(source, axis, distance // step)
    if isinstance(source, Tensor):
        target.copy_(torch.where(chosen, source, target))
    else:
        target.masked_fill_(chosen, source)
    return x


@kernel
def indices_within(index: Tensor, size: SampleSize, length: int, wraps: bool) -> Tensor:
    """Move an index that is outside its sample outside the padding too, so that it raises as it would alone."""
    index = index.long()
    limit = column(size, index)
    if wraps:
        index = torch.where(index < 0, index + limit, index)
    return torch.where((index < 0) | (index >= limit), length, index)


@kernel
def lookup(x: Tensor, shared: bool, axes: Sequence[int], indices: Sequence[Tensor], place: int) -> Tensor:
    """Index logical `axes`, and put the axes of the indices at logical `place`. A shared `x` has no batch axis."""
    rank = indices[0].ndim - 1
    if shared:
        picked = x.movedim(tuple(axes), tuple(range(len(axes))))[tuple(indices)]
    else:
        rows = torch.arange(x.shape[0], device=x.device).view([-1] + [1] * rank)
        moved = x.movedim(tuple(axis + 1 for axis in axes), tuple(range(1, 1 + len(axes))))
        picked = moved[(rows, *indices)]
    return picked.movedim(tuple(range(1, 1 + rank)), tuple(range(1 + place, 1 + place + rank)))
