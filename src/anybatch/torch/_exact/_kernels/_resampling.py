"""Interpolation along one axis, with each sample's own scale. The arithmetic of positions is PyTorch's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from anybatch.torch._exact._kernels._padding import column, positions, take, widened
from anybatch.torch._exact._kernels._registry import kernel


@kernel
def resample_axis(
    x: Tensor,
    axis: int,
    old: Tensor | int,
    new: Tensor | int,
    length: int,
    factor: float | None,
    method: str,
    corners: bool,
    widening: int | None,
) -> Tensor:
    """From `old` to `new` elements a sample, padded to `length`.

    `widening` is None without antialiasing.
    """
    nearest = method.startswith("nearest")
    real = torch.float64 if x.dtype == torch.float64 and not nearest else torch.float32
    place = positions(x, axis, length).to(real)
    size, wanted = _as_column(old, x), _as_column(new, x)
    if corners:
        scale = (size - 1).to(real) / (wanted - 1).clamp(min=1).to(real)
    elif factor is None:
        scale = size.to(real) / wanted.to(real)
    else:
        scale = place.new_full((), 1 / factor)
    if nearest:
        if method == "nearest-exact":
            place = place + 0.5
        return _tap(x, axis, size, (place * scale).long())
    if widening is not None:
        return _antialiased(x, axis, size, (place + 0.5) * scale, scale, method, widening)
    source = place * scale if corners else (place + 0.5) * scale - 0.5
    if method == "linear":
        source = source.clamp(min=0)
    below = source.floor()
    part, index = source - below, below.long()
    if method == "linear":
        # `lerp` subtracts its ends, which turns -inf into NaN. Where the length stays, no neighbour is read.
        return _blend(x, axis, size, [index, index + (size != wanted)], [1 - part, part])
    indices = [index + offset for offset in range(-1, 3)]
    weights = [_cubic((part - offset).abs(), -0.75) for offset in range(-1, 3)]
    return _blend(x, axis, size, indices, weights)


def _antialiased(
    x: Tensor, axis: int, size: Tensor, centre: Tensor, scale: Tensor, method: str, widening: int
) -> Tensor:
    radius = 2 if method == "cubic" else 1
    stretch = scale.clamp(min=1)
    # Where the length stays, no neighbour is read.
    support = torch.where(scale == 1, 0.5, radius * stretch)
    start = (centre - support + 0.5).long().clamp(min=0)
    stop = torch.minimum((centre + support + 0.5).long(), size)
    total, weights = x.new_zeros(()), centre.new_zeros(())
    for offset in range(2 * radius * widening + 1):
        index = start + offset
        distance = (index + 0.5 - centre).abs() / stretch
        weight = _cubic(distance, -0.5) if method == "cubic" else (1 - distance).clamp(min=0)
        # A weight of zero would not do: it turns an infinity outside the window into NaN.
        is_read = index < stop
        total = torch.addcmul(total, widened(_tap(x, axis, size, index)).where(is_read, 0), weight)
        weights = weights + weight * is_read
    return total / weights.clamp(min=1e-6)


def _as_column(size: Tensor | int, like: Tensor) -> Tensor:
    if not isinstance(size, Tensor):
        return like.new_full((), size, dtype=torch.int64)
    sizes: Tensor = column(size, like)
    return sizes


def _tap(x: Tensor, axis: int, size: Tensor, index: Tensor) -> Tensor:
    return take(x, axis, torch.minimum(index, size - 1))


def _blend(
    x: Tensor, axis: int, size: Tensor, indices: Sequence[Tensor], weights: Sequence[Tensor]
) -> Tensor:
    total = widened(_tap(x, axis, size, indices[0])) * weights[0]
    for index, weight in zip(indices[1:], weights[1:]):
        total = torch.addcmul(total, widened(_tap(x, axis, size, index)), weight)
    return total


def _cubic(distance: Tensor, sharpness: float) -> Tensor:
    near = ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1
    far = sharpness * (((distance - 5) * distance + 8) * distance - 4)
    return torch.where(distance < 1, near, far * (distance < 2))
