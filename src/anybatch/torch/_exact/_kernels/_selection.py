"""Finding and counting elements, with results of a known shape, so that the host need not wait."""

import math
from typing import Any

import torch
from torch import Tensor

from anybatch.torch._exact._kernels._padding import RealRegion
from anybatch.torch._exact._kernels._registry import kernel


@kernel
def nonzero(x: Tensor, count: int, fill: int) -> Tensor:
    found = (x != 0).flatten(1)
    # The n-th element found is where the running total first reaches n.
    wanted = torch.arange(1, count + 1, device=x.device).repeat(x.shape[0], 1)
    position = torch.searchsorted(found.cumsum(1), wanted)
    missing = position == found.shape[1]
    coordinates: list[Tensor] = []
    for length in x.shape[:0:-1]:
        coordinates.insert(0, position % max(length, 1))
        position = position // max(length, 1)
    return torch.stack(coordinates, 2).masked_fill(missing[:, :, None], fill)


@kernel
def histogram(x: Tensor, where: RealRegion | None, bins: int, low: Any, high: Any) -> Tensor:
    dtype = x.dtype
    rows = x.shape[0]
    real = torch.ones_like(x, dtype=torch.bool) if where is None else where.real.expand(x.shape)
    real = real.reshape(rows, math.prod(x.shape[1:]))
    x = x.detach().reshape(real.shape)
    if not x.is_floating_point():
        x = x.long()
    if low == high:
        # The first element is real, so its copies change no sample's range.
        low, high = torch.where(real, x, x[:, :1]).aminmax(dim=1, keepdim=True)
        margin = (low == high).to(x.dtype)
        low, high = low - margin, high + margin
    else:
        low, high = x.new_full((), low), x.new_full((), high)
    position = torch.div((x - low) * bins, high - low, rounding_mode="trunc").long().clamp(max=bins - 1)
    position = torch.where(real & (x >= low) & (x <= high), position, bins)
    # A range that is not finite raises, as it would alone.
    position = torch.where(low.isfinite() & high.isfinite(), position, bins + 1)
    counts = position.new_zeros(rows, bins + 1).scatter_add(1, position, torch.ones_like(position))
    return counts[:, :bins].to(dtype)
