"""grid_sample for inputs of different sizes.

Rescaling the grid to the padded extent would round it, which moves a point on a pixel's centre or edge to the other
side. So each point is a weighted sum of pixels that are found with the sample's own size. `embedding_bag` makes that
sum without keeping the pixels for the backward pass.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch.torch._exact._kernels._padding import column, fit, positions, widened
from anybatch.torch._exact._kernels._registry import kernel

# The parameter of PyTorch's cubic convolution.
_A = -0.75


@kernel
def grid_sample(x: Tensor, grid: Tensor, mode: str, outside: str, align_corners: bool) -> Tensor:
    sampled = F.grid_sample(x.flatten(0, 1), grid.flatten(0, 1), mode, outside, align_corners)
    return sampled.view(*x.shape[:2], *sampled.shape[1:])


@kernel
def ragged_grid_sample(
    x: Tensor, sizes: Sequence[Any], grid: Tensor, mode: str, outside: str, align_corners: bool
) -> Tensor:
    samples, images, channels, *extent = x.shape
    points = widened(grid).flatten(2, -2)
    # These are [samples, images, points, taps]. Each axis multiplies the number of taps.
    pixel = torch.arange(samples * images, device=x.device).view(samples, images, 1, 1)
    inside = torch.ones_like(pixel, dtype=torch.bool)
    weight = torch.ones_like(pixel, dtype=points.dtype)
    for coordinate, size, length in zip(points.split(1, -1)[::-1], sizes, extent):
        size = (
            column(size, points).to(points.dtype) if isinstance(size, Tensor) else points.new_full((), size)
        )
        place = _in_pixels(coordinate, size, align_corners, fused=len(extent) == 2 or not x.is_cpu)
        places, shares = _taps(place, size, mode, outside, align_corners)
        within = (places >= 0) & (places < size)
        places = torch.where(within, places, 0).long()
        pixel = (pixel[..., None] * length + places[..., None, :]).flatten(-2)
        inside = (inside[..., None] & within[..., None, :]).flatten(-2)
        weight = (weight[..., None] * shares[..., None, :]).flatten(-2)
    # Taps outside the sample read one more pixel, which is zero.
    pixels = samples * images * math.prod(extent)
    table = fit(widened(x).movedim(2, -1).reshape(pixels, channels), 0, pixels + 1)
    bags = torch.where(inside, pixel, pixels).flatten(0, 2)
    weight = weight.to(table.dtype).flatten(0, 2)
    sampled = F.embedding_bag(bags, table.contiguous(), mode="sum", per_sample_weights=weight)
    return sampled.view(samples, images, *grid.shape[2:-1], channels).movedim(-1, 2)


def _in_pixels(coordinate: Tensor, size: Tensor, align_corners: bool, *, fused: bool) -> Tensor:
    """PyTorch's kernels round once here, but for volumes on a CPU. On a pixel's centre that decides the gradient."""
    if align_corners:
        return (coordinate + 1) * ((size - 1) / 2)
    if fused:
        return torch.addcmul(size.new_full((), -0.5), coordinate + 1, size / 2)
    return ((coordinate + 1) * size - 1) / 2


def _taps(place: Tensor, size: Tensor, mode: str, outside: str, align_corners: bool) -> tuple[Tensor, Tensor]:
    """Along one axis, the pixels that each point reads, and their weights."""
    if mode != "bicubic":
        place = _brought_inside(place, size, outside, align_corners)
    if mode == "nearest":
        nearest = place.round()
        # The weight is 1, and gives the grid the gradient of zeros that it gets alone.
        return nearest.detach(), nearest.nan_to_num().clamp(1, 1)
    first = place.detach().floor()
    offset = place - first
    if mode == "bilinear":
        return first + positions(first, 3, 2), torch.cat([1 - offset, offset], -1)
    shares = torch.cat([_far(offset + 1), _near(offset), _near(1 - offset), _far(2 - offset)], -1)
    return _brought_inside(first + positions(first, 3, 4) - 1, size, outside, align_corners), shares


def _near(distance: Tensor) -> Tensor:
    return ((_A + 2) * distance - (_A + 3)) * distance * distance + 1


def _far(distance: Tensor) -> Tensor:
    return ((_A * distance - 5 * _A) * distance + 8 * _A) * distance - 4 * _A


def _brought_inside(place: Tensor, size: Tensor, outside: str, align_corners: bool) -> Tensor:
    if outside == "zeros":
        return place
    if outside == "reflection":
        mirror = 0 if align_corners else -0.5
        period = (2 * (size - 1 - 2 * mirror)).clamp(min=1)
        phase = (place - mirror).abs().fmod(period)
        place = torch.minimum(phase, period - phase) + mirror
    # A point on the border has no gradient, unlike under a plain clamp.
    clipped = torch.minimum(place.detach().nan_to_num().clamp(min=0), size - 1)
    return torch.where((place > 0) & (place < size - 1), place, clipped)
