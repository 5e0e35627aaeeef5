"""Pooling of a padded batch. Inputs are `[B, C, *spatial]`, or `[B, N, C, *spatial]`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch.torch._exact._kernels._padding import SampleSize, column, folded, positions, take, widened
from anybatch.torch._exact._kernels._registry import kernel

_MAXIMA = (F.max_pool1d, F.max_pool2d, F.max_pool3d)
_AVERAGES = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)
_ADAPTIVE_MAXIMA = (F.adaptive_max_pool1d, F.adaptive_max_pool2d, F.adaptive_max_pool3d)
_ADAPTIVE_AVERAGES = (F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d)


def _pool(
    functions: Sequence[Callable[..., Tensor]], x: Tensor, sizes: Sequence[int], *options: object
) -> Tensor:
    function = functions[len(sizes) - 1]
    if x.ndim > len(sizes) + 2:
        return folded(function, x, sizes, *options)
    return function(x, sizes, *options)


@kernel
def pool_maxima(
    x: Tensor,
    window: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    ceil_mode: bool,
) -> Tensor:
    if not (any(padding) and x.requires_grad and torch.compiler.is_compiling()):
        return _pool(_MAXIMA, x, window, strides, padding, dilations, ceil_mode)
    # For a window that is all -inf, Inductor 2.14 sends the gradient to its first cell, even one outside the
    # tensor. test_inductor_trains_through_max_pooling covers this.
    amounts = []
    for side in padding[::-1]:
        amounts += [side, side]
    pooled = _pool(_MAXIMA, F.pad(x, amounts, value=-torch.inf), window, strides, 0, dilations, ceil_mode)
    for index, axis in enumerate(range(x.ndim - len(window), x.ndim)):
        # No window starts in the cells that were added at the end.
        starts = (x.shape[axis] + padding[index] - 1) // strides[index] + 1
        pooled = pooled[(*[slice(None)] * axis, slice(starts))]
    return pooled


@kernel
def pool_maxima_with_indices(x: Tensor, window: Sequence[int], *options: Any) -> list[Tensor]:
    count = len(window)
    function: Callable[..., tuple[Tensor, Tensor]] = _MAXIMA[count - 1]
    if x.ndim > count + 2:
        parts = pool_maxima_with_indices(x.flatten(0, 1), window, *options)
        return [torch.unflatten(part, 0, (x.shape[0], x.shape[1])) for part in parts]
    if x.requires_grad and torch.compiler.is_compiling():
        indices = function(x.detach(), window, *options, return_indices=True)[1]
        return [pool_maxima(x, window, *options), indices]
    return list(function(x, window, *options, return_indices=True))


@kernel
def pool_averages(
    x: Tensor,
    window: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None,
) -> Tensor:
    if divisor is None:
        return _pool(_AVERAGES, x, window, strides, padding, ceil_mode, count_padding)
    return _pool(_AVERAGES, x, window, strides, padding, ceil_mode, count_padding, divisor)


@kernel
def redivide(x: Tensor, axes: list[tuple[int, Tensor, int, int, int, int]], count_padding: bool) -> Tensor:
    """Replace the divisors of the padded tensor's windows by those of each sample's."""
    precise = torch.promote_types(x.dtype, torch.float32)
    factor: Any = 1
    for axis, size, length, window, stride, padding in axes:
        start = positions(x, axis, x.shape[axis]) * stride - padding
        edge = padding if count_padding else 0
        begin = start.clamp(min=-edge)
        used = (start + window).clamp(max=length + edge) - begin
        own = (start + window).clamp(max=column(size, x) + edge) - begin
        factor = factor * (used.to(precise) / own.clamp(min=1))
    scaled: Tensor = (x * factor).to(x.dtype)
    return scaled


@kernel
def pool_to_size(x: Tensor, wanted: Sequence[int], average: bool) -> Tensor:
    return _pool(_ADAPTIVE_AVERAGES if average else _ADAPTIVE_MAXIMA, x, wanted)


@kernel
def pool_axis(
    x: Tensor, axis: int, size: SampleSize, wanted: SampleSize, length: int, width: int, lowest: float | None
) -> Tensor:
    """Gather each output's window, and reduce the part that belongs to it: by a mean if `lowest` is None."""
    size, wanted = column(size, x), column(wanted, x)
    position = positions(x, axis, length * width)
    output, offset = position // width, position % width
    index = output * size // wanted + offset
    in_window = torch.unflatten(index * wanted < (output + 1) * size, axis, (length, width))
    windows = torch.unflatten(take(x, axis, index), axis, (length, width))
    if lowest is not None:
        return torch.where(in_window, windows, lowest).max(axis + 1).values
    return widened(torch.where(in_window, windows, 0)).sum(axis + 1) / in_window.sum(axis + 1)
