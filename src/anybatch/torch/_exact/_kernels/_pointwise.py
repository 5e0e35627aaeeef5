"""Conversions, and functions of single elements for which PyTorch takes only one number for the whole batch."""

import torch
from torch import Tensor

from anybatch.torch._exact._kernels._padding import column, positions
from anybatch.torch._exact._kernels._registry import kernel

_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


@kernel
def convert(
    x: Tensor,
    device: torch.device,
    dtype: torch.dtype,
    copies: bool = False,
    layout: torch.memory_format | None = None,
) -> Tensor:
    if layout is None or layout == torch.preserve_format or _RANKS.get(layout, x.ndim) != x.ndim:
        return x.to(device, dtype, copy=copies)
    if copies:
        return x.to(device, dtype, copy=True, memory_format=layout)
    return x.to(device, dtype).contiguous(memory_format=layout)


@kernel
def triangle(x: Tensor, diagonal: Tensor | int, upper: bool) -> Tensor:
    if not isinstance(diagonal, Tensor):
        return x.triu(diagonal) if upper else x.tril(diagonal)
    above = positions(x, x.ndim - 1, x.shape[-1]) - positions(x, x.ndim - 2, x.shape[-2])
    if upper:
        return x.masked_fill(above < column(diagonal, x), 0)
    return x.masked_fill(above > column(diagonal, x), 0)


def masked_fill_each(input: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    """`masked_fill` with a value for each sample."""
    return torch.where(mask, value.to(input.dtype), input)


def fill_each(input: Tensor, value: Tensor) -> Tensor:
    """`fill` with a value for each sample."""
    return input.clone().copy_(value)
