"""Writing through indices and masks.

Indices in the padding must write nowhere. So the target gets one spare element at its end, those indices point to it,
and it is cut off afterwards. An index that is outside its own sample points past the spare element, so that PyTorch
raises as it would for that sample alone.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anybatch.torch._exact._kernels._gathering import gather
from anybatch.torch._exact._kernels._padding import RealRegion, SampleSize, column, fit
from anybatch.torch._exact._kernels._registry import kernel


def _as_tensor(number: Tensor | float, like: Tensor) -> Tensor:
    """A number, one number a sample, or a tensor already, with the elements of `like`."""
    if not isinstance(number, Tensor):
        return like.new_full((), number)
    if number.ndim == 1:
        number = column(number, like)
    converted: Tensor = number.to(like.device, like.dtype)
    return converted


@kernel
def scatter(
    x: Tensor,
    axis: int,
    size: SampleSize,
    index: Tensor,
    where: RealRegion | None,
    source: Tensor | float,
    reduction: str | None,
    include_self: bool,
) -> Tensor:
    spare = x.shape[axis]
    index = index.long()
    index = torch.where(index < column(size, index), index, spare + 1)
    if where is not None:
        index = torch.where(where.real, index, spare)
    # A sample's index fits into its target and its source, but may be padded further than they are.
    for other in range(1, x.ndim):
        if other != axis and index.shape[other] > x.shape[other]:
            index = index.narrow(other, 0, x.shape[other])
    if isinstance(source, Tensor) and source.ndim == x.ndim:
        for other in range(1, x.ndim):
            source = fit(source, other, index.shape[other])
    else:
        source = _as_tensor(source, x).expand(index.shape)
    target = fit(x, axis, spare + 1)
    if reduction is None:
        target.scatter_(axis, index, source)
    elif reduction == "sum" and include_self:
        target.scatter_add_(axis, index, source)
    else:
        target = target.scatter_reduce(axis, index, source, reduction, include_self=include_self)
    return target.narrow(axis, 0, spare)


@kernel
def put(
    x: Tensor,
    axis: int,
    indices: Sequence[Tensor],
    sizes: Sequence[SampleSize],
    picks: Sequence[int],
    where: RealRegion | None,
    wraps: bool,
    values: Any,
    writing: str,
) -> Tensor:
    """Write into `x` as into a table with one row for each sample and each position along the indexed axes."""
    indexed = tuple(range(axis, axis + len(indices)))
    front = tuple(range(1, 1 + len(indices)))
    before = x.shape[1:axis]
    after = x.shape[axis + len(indices) :]
    moved = x.movedim(indexed, front)
    outer = moved.shape[: 1 + len(indices)]
    spare = math.prod(outer)
    rows = _rows(outer, indices, sizes, picks, where, wraps, x.device)
    if writing == "fill":
        # The gradient of the number counts each element once, however often the index names it.
        hit = torch.zeros(spare + 1, dtype=torch.bool, device=x.device).index_fill(0, rows, True)
        hit = hit[:spare].view(*outer, *[1] * (x.ndim - len(outer)))
        return torch.where(hit.movedim(front, indexed), _as_tensor(values, x), x)
    values = values.to(x.device).expand(x.shape[0], *before, *picks, *after)
    values = values.movedim(tuple(range(axis, axis + len(picks))), tuple(range(1, 1 + len(picks))))
    values = values.reshape(rows.shape[0], *before, *after)
    table = fit(moved.reshape(spare, *before, *after), 0, spare + 1)
    if writing == "add":
        table.index_add_(0, rows, values)
    else:
        table.index_put_((rows,), values)
    return table[:spare].view(moved.shape).movedim(front, indexed)


def _rows(
    outer: Sequence[int],
    indices: Sequence[Tensor],
    sizes: Sequence[SampleSize],
    picks: Sequence[int],
    where: RealRegion | None,
    wraps: bool,
    device: torch.device,
) -> Tensor:
    """The row of the table that each element of the indices names."""
    spare = math.prod(outer)
    rows = torch.arange(outer[0], device=device).view([-1] + [1] * len(picks))
    outside = torch.zeros_like(rows, dtype=torch.bool)
    for index, size, length in zip(indices, sizes, outer[1:]):
        index = index.to(device, torch.int64)
        size = column(size, rows)
        if wraps:
            index = torch.where(index < 0, index + size, index)
        outside = outside | (index < 0) | (index >= size)
        rows = rows * length + index
    rows = torch.where(outside, spare + 1, rows)
    if where is not None:
        rows = torch.where(where.real, rows, spare)
    return rows.expand(outer[0], *picks).flatten()


@kernel
def masked_scatter(
    x: Tensor,
    mask: Tensor,
    lengths: Sequence[int],
    where: RealRegion | None,
    source: Tensor,
    size: SampleSize,
) -> Tensor:
    shape = (source.shape[0], *lengths)
    if where is not None:
        mask = mask & where.real
    chosen = mask.expand(shape).reshape(shape[0], math.prod(lengths))
    source = fit(source, 1, max(source.shape[1], 1))
    position = chosen.cumsum(1) - 1
    # A source that is too short raises, as it would alone.
    position = torch.where(position < column(size, position), position, source.shape[1])
    picked = gather(source, 1, torch.where(chosen, position, 0))
    return torch.where(mask, picked.view(shape), x)
