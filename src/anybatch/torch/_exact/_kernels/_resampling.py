"""Interpolation along one axis, with each sample's own scale. The arithmetic of positions is PyTorch's.

That arithmetic is some twenty steps on a few numbers. So it is written for NumPy and PyTorch alike, and runs on the
host unless a compiler is there to fuse it.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from anybatch._core import Array
from anybatch._exact import HostFrame
from anybatch.torch._exact._kernels._bit_masks import is_traced
from anybatch.torch._exact._kernels._gathering import gather
from anybatch.torch._exact._kernels._padding import (
    SampleSize,
    column,
    on_device,
    positions,
    shape_along,
    take,
    widened,
)
from anybatch.torch._exact._kernels._registry import kernel

# The parameters of PyTorch's cubic convolution.
_SHARPNESS = -0.75
_ANTIALIASED_SHARPNESS = -0.5

HostOrDeviceArray: TypeAlias = Any
"""A NumPy array or a tensor, which broadcasts against the batch."""


@kernel
def resample_axis(
    x: Tensor,
    axis: int,
    sizes: Sequence[SampleSize],
    frame: HostFrame,
    keys: Sequence[int | None],
    length: int,
    factor: float | None,
    method: str,
    corners: bool,
    widening: int | None,
) -> Tensor:
    """From the first of `sizes` to the second, padded to `length`. `widening` is None without antialiasing."""
    on_host = widening is None and not is_traced()
    library: ModuleType = np if on_host else torch
    real = library.float32
    if x.dtype == torch.float64 and not method.startswith("nearest"):
        real = library.float64
    position: HostOrDeviceArray
    size: HostOrDeviceArray
    wanted: HostOrDeviceArray
    if on_host:
        position = np.arange(length, dtype=real).reshape(shape_along(x.ndim, axis, length))
        size = _host_column(sizes[0], frame, keys[0], x.ndim)
        wanted = _host_column(sizes[1], frame, keys[1], x.ndim)
    else:
        position = positions(x, axis, length).to(real)
        size = _as_column(sizes[0], x)
        wanted = _as_column(sizes[1], x)
    if corners:
        scale = _astype(size - 1, real) / _astype((wanted - 1).clip(min=1), real)
    elif factor is None:
        scale = _astype(size, real) / _astype(wanted, real)
    else:
        scale = library.full_like(size, 1 / factor, dtype=real)
    if widening is not None:
        return _antialiased(x, axis, size, (position + 0.5) * scale, scale, method, widening)

    indices, weights = _taps(library, position, scale, size != wanted, method, corners)
    indices = [library.minimum(index, size - 1).clip(min=0) for index in indices]
    if on_host:
        indices = list(on_device(np.stack(indices), x.device))
        if weights:
            weights = list(on_device(np.stack(weights), x.device))
    return _weighted_sum(x, axis, length, indices, weights)


def _host_column(size: SampleSize, frame: HostFrame, key: int | None, rank: int) -> Array:
    """Like `column`, but in NumPy. `key` is None for a size that all samples share."""
    lengths = size if key is None else frame.lengths(key)
    return np.reshape(lengths, shape_along(rank, 0, -1))


def _weighted_sum(x: Tensor, axis: int, length: int, indices: list[Tensor], weights: list[Tensor]) -> Tensor:
    shape = list(x.shape)
    shape[axis] = length
    if not weights:
        return gather(x, axis, indices[0].expand(shape))
    total = widened(gather(x, axis, indices[0].expand(shape))) * weights[0]
    for index, weight in zip(indices[1:], weights[1:]):
        total = torch.addcmul(total, widened(gather(x, axis, index.expand(shape))), weight)
    return total


def _taps(
    library: ModuleType,
    position: HostOrDeviceArray,
    scale: HostOrDeviceArray,
    changes: HostOrDeviceArray,
    method: str,
    corners: bool,
) -> tuple[list[HostOrDeviceArray], list[HostOrDeviceArray]]:
    """The elements that each position reads, and their weights. A single element has none."""
    if method.startswith("nearest"):
        if method == "nearest-exact":
            position = position + 0.5
        return [_astype(position * scale, library.int64)], []
    source = position * scale if corners else (position + 0.5) * scale - 0.5
    if method == "linear":
        source = source.clip(min=0)
    below = library.floor(source)
    fraction = source - below
    index = _astype(below, library.int64)
    if method == "linear":
        # `lerp` subtracts its ends, which turns -inf into NaN. Where the length stays, no neighbour is read.
        return [index, index + changes], [1 - fraction, fraction]
    offsets = range(-1, 3)
    return [index + step for step in offsets], [
        _cubic(library, abs(fraction - step), _SHARPNESS) for step in offsets
    ]


def _astype(numbers: HostOrDeviceArray, dtype: Any) -> HostOrDeviceArray:
    return numbers.to(dtype) if isinstance(numbers, Tensor) else numbers.astype(dtype)


def _antialiased(
    x: Tensor, axis: int, size: Tensor, centre: Tensor, scale: Tensor, method: str, widening: int
) -> Tensor:
    radius = 2 if method == "cubic" else 1
    stretch = scale.clamp(min=1)
    # Where the length stays, no neighbour is read.
    support = torch.where(scale == 1, 0.5, radius * stretch)
    start = (centre - support + 0.5).long().clamp(min=0)
    stop = torch.minimum((centre + support + 0.5).long(), size)
    total = x.new_zeros(())
    weights = centre.new_zeros(())
    for offset in range(2 * radius * widening + 1):
        index = start + offset
        distance = (index + 0.5 - centre).abs() / stretch
        weight = (
            _cubic(torch, distance, _ANTIALIASED_SHARPNESS)
            if method == "cubic"
            else (1 - distance).clamp(min=0)
        )
        # A weight of zero would not do: it turns an infinity outside the window into NaN.
        is_read = index < stop
        tap = take(x, axis, torch.minimum(index, size - 1))
        total = torch.addcmul(total, widened(tap).where(is_read, 0), weight)
        weights = weights + weight * is_read
    return total / weights.clamp(min=1e-6)


def _as_column(size: Tensor | int, like: Tensor) -> Tensor:
    if not isinstance(size, Tensor):
        return like.new_full((), size, dtype=torch.int64)
    sizes: Tensor = column(size, like)
    return sizes


def _cubic(library: ModuleType, distance: HostOrDeviceArray, sharpness: float) -> HostOrDeviceArray:
    near = ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1
    far = sharpness * (((distance - 5) * distance + 8) * distance - 4)
    return library.where(distance < 1, near, far * (distance < 2))
