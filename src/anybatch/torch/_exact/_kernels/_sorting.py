"""Sorting along fixed and ragged axes. Each kernel gives the values and their indices."""

from collections.abc import Sequence

import torch
from torch import Tensor

from anybatch._exact import HostFrame
from anybatch.torch._exact._kernels._gathering import gather
from anybatch.torch._exact._kernels._padding import SampleSize, column, fit, positions, take
from anybatch.torch._exact._kernels._registry import kernel


@kernel
def sort(x: Tensor, axis: int, descending: bool, stable: bool) -> Sequence[Tensor]:
    return torch.sort(x, dim=axis, descending=descending, stable=stable)


@kernel
def top(x: Tensor, axis: int, count: int, largest: bool, ordered: bool) -> Sequence[Tensor]:
    return torch.topk(x, count, axis, largest, ordered)


@kernel
def ragged_sort(x: Tensor, axis: int, size: SampleSize, descending: bool) -> Sequence[Tensor]:
    order = _order(x.detach(), axis, size, descending)
    return gather(x, axis, order), order


def _order(x: Tensor, axis: int, size: SampleSize, descending: bool) -> Tensor:
    """The stable order of each sample's real elements."""
    size, position = column(size, x), positions(x, axis, x.shape[axis])
    order = x.masked_fill(position >= size, 0).argsort(dim=axis, descending=descending, stable=True)
    # The padding is all equal, so a stable sort leaves it in one run, which is skipped here.
    from_the_run = (order >= size).cumsum(axis) > 0
    return take(order, axis, position + from_the_run * (x.shape[axis] - size))


@kernel
def ragged_top(
    x: Tensor,
    axis: int,
    size: SampleSize,
    count: int,
    frame: HostFrame,
    keys: Sequence[int | None],
    largest: bool,
    ordered: bool,
) -> Sequence[Tensor]:
    if not x.is_cpu or torch.compiler.is_compiling():
        order = fit(_order(x.detach(), axis, size, largest), axis, count)
        return gather(x, axis, order), order
    # On a CPU, which of several equal elements topk picks depends on the length of the axis.
    size_key, count_key = keys
    sizes = [x.shape[axis]] * len(x) if size_key is None else frame.lengths(size_key)
    counts = [count] * len(x) if count_key is None else frame.lengths(count_key)
    orders = []
    for sample, own_size, own_count in zip(x.detach(), sizes, counts):
        best = sample.narrow(axis - 1, 0, own_size).topk(own_count, axis - 1, largest, ordered)
        orders.append(fit(best.indices, axis - 1, count))
    order = torch.stack(orders)
    return gather(x, axis, order), order
