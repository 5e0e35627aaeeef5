"""grid_sample for inputs of different sizes.

Rescaling the grid to the padded extent would round it, which moves a point on a pixel's centre or edge to the other
side. So each point is a weighted sum of pixels that are found with the sample's own size. `embedding_bag` makes that
sum without keeping the pixels for the backward pass.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch.torch._exact._kernels._padding import SampleSize, column, fit, positions, widened
from anybatch.torch._exact._kernels._registry import kernel

# The parameter of PyTorch's cubic convolution.
_CUBIC_SHARPNESS = -0.75


@kernel
def grid_sample(x: Tensor, grid: Tensor, mode: str, outside: str, align_corners: bool) -> Tensor:
    sampled = F.grid_sample(x.flatten(0, 1), grid.flatten(0, 1), mode, outside, align_corners)
    return sampled.view(*x.shape[:2], *sampled.shape[1:])


@kernel
def ragged_grid_sample(
    x: Tensor, sizes: Sequence[SampleSize], grid: Tensor, mode: str, outside: str, align_corners: bool
) -> Tensor:
    samples, images, channels, *extent = x.shape
    points = widened(grid).flatten(2, -2)
    # These are [samples, images, points, taps]. Each axis multiplies the number of taps.
    pixel = torch.arange(samples * images, device=x.device).view(samples, images, 1, 1)
    is_inside = torch.ones_like(pixel, dtype=torch.bool)
    weight = torch.ones_like(pixel, dtype=points.dtype)
    for coordinate, own_size, length in zip(points.split(1, -1)[::-1], sizes, extent):
        if isinstance(own_size, Tensor):
            size = column(own_size, points).to(points.dtype)
        else:
            size = points.new_full((), own_size)
        position = _in_pixels(coordinate, size, align_corners, fused=len(extent) == 2 or not x.is_cpu)
        positions_read, tap_weights = _taps(position, size, mode, outside, align_corners)
        within = (positions_read >= 0) & (positions_read < size)
        positions_read = torch.where(within, positions_read, 0).long()
        pixel = (pixel[..., None] * length + positions_read[..., None, :]).flatten(-2)
        is_inside = (is_inside[..., None] & within[..., None, :]).flatten(-2)
        weight = (weight[..., None] * tap_weights[..., None, :]).flatten(-2)
    # Taps outside the sample read one more pixel, which is zero.
    pixels = samples * images * math.prod(extent)
    table = fit(widened(x).movedim(2, -1).reshape(pixels, channels), 0, pixels + 1)
    bags = torch.where(is_inside, pixel, pixels).flatten(0, 2)
    weight = weight.to(table.dtype).flatten(0, 2)
    sampled = F.embedding_bag(bags, table.contiguous(), mode="sum", per_sample_weights=weight)
    return sampled.view(samples, images, *grid.shape[2:-1], channels).movedim(-1, 2)


def _in_pixels(coordinate: Tensor, size: Tensor, align_corners: bool, *, fused: bool) -> Tensor:
    """PyTorch rounds once here, except for volumes on a CPU. On a pixel's centre, that decides the gradient."""
    if align_corners:
        return (coordinate + 1) * ((size - 1) / 2)
    if fused:
        return torch.addcmul(size.new_full((), -0.5), coordinate + 1, size / 2)
    return ((coordinate + 1) * size - 1) / 2


def _taps(
    position: Tensor, size: Tensor, mode: str, outside: str, align_corners: bool
) -> tuple[Tensor, Tensor]:
    """Along one axis, the pixels that each point reads, and their weights."""
    if mode != "bicubic":
        position = _brought_inside(position, size, outside, align_corners)
    if mode == "nearest":
        nearest = position.round()
        # The weight is 1, and gives the grid the gradient of zeros that it gets alone.
        return nearest.detach(), nearest.nan_to_num().clamp(1, 1)
    first = position.detach().floor()
    offset = position - first
    if mode == "bilinear":
        return first + positions(first, 3, 2), torch.cat([1 - offset, offset], -1)
    tap_weights = torch.cat([_far(offset + 1), _near(offset), _near(1 - offset), _far(2 - offset)], -1)
    return _brought_inside(first + positions(first, 3, 4) - 1, size, outside, align_corners), tap_weights


def _near(distance: Tensor) -> Tensor:
    """The cubic weight of a pixel at a distance of up to 1."""
    a = _CUBIC_SHARPNESS
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def _far(distance: Tensor) -> Tensor:
    """The cubic weight of a pixel at a distance between 1 and 2."""
    a = _CUBIC_SHARPNESS
    return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a


def _brought_inside(position: Tensor, size: Tensor, outside: str, align_corners: bool) -> Tensor:
    if outside == "zeros":
        return position
    if outside == "reflection":
        mirror = 0 if align_corners else -0.5
        period = (2 * (size - 1 - 2 * mirror)).clamp(min=1)
        phase = (position - mirror).abs().fmod(period)
        position = torch.minimum(phase, period - phase) + mirror
    # A point on the border has no gradient, unlike under a plain clamp.
    clipped = torch.minimum(position.detach().nan_to_num().clamp(min=0), size - 1)
    return torch.where((position > 0) & (position < size - 1), position, clipped)
