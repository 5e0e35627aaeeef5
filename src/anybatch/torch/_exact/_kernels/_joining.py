"""Concatenating and padding along axes whose real length differs between samples."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch.torch._exact._kernels._padding import column, pad_with, positions, take
from anybatch.torch._exact._kernels._registry import KERNELS, kernel

KERNELS.update(concatenate=torch.cat, split=torch.split_with_sizes, unbind=torch.unbind)


@kernel
def close_gaps(x: Tensor, axis: int, pieces: Sequence[tuple[Tensor | int, int]], length: int) -> Tensor:
    """Remove the padding between concatenated pieces. All but the last are listed as (sizes, padded length)."""
    position = index = positions(x, axis, length)
    end = 0
    for size, padded_length in pieces:
        end = end + column(size, x)
        index = index + (position >= end) * (padded_length - column(size, x))
    return take(x, axis, index)


@kernel
def extend(x: Tensor, extents: Sequence[tuple[int, int, int]], number: float) -> Tensor:
    """Pad with a number. Each extent is an axis, the amount in front, and the length to reach."""
    amounts = [0] * (2 * x.ndim)
    for axis, before, length in extents:
        position = 2 * (x.ndim - 1 - axis)
        amounts[position] = before
        amounts[position + 1] = length - x.shape[axis] - before
    return pad_with(x, amounts, number)


@kernel
def pad_alike(x: Tensor, sides: Sequence[tuple[int, int]], mode: str) -> Tensor:
    """PyTorch's own padding of the last axes, which takes one or two axes in front of those."""
    amounts = []
    for before, after in sides[::-1]:
        amounts += [before, after]
    if not x.numel():
        return pad_with(x, amounts, 0)
    front = x.shape[: -len(sides)]
    if len(front) == 2:
        return F.pad(x, amounts, mode)
    y = F.pad(x.flatten(0, len(front) - 1)[None], amounts, mode)
    return y.view(*front, *y.shape[2:])


@kernel
def pad_each(
    x: Tensor, axis: int, before: Tensor | int, size: Tensor | int, length: int, mode: str, number: float
) -> Tensor:
    index = positions(x, axis, length) - column(before, x)
    end = column(size, x)
    if mode == "constant":
        return take(x, axis, index).masked_fill((index < 0) | (index >= end), number)
    if mode == "reflect":
        return take(x, axis, end - 1 - (end - 1 - index.abs()).abs())
    return take(x, axis, index % end if mode == "circular" else index.clamp(max=end - 1))
