"""Convolutions of a padded batch, with shared weights or with each sample's own."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch._core import Tree
from anybatch.torch._exact._kernels._padding import column, folded, positions, take
from anybatch.torch._exact._kernels._registry import kernel

_PLAIN = (torch.conv1d, torch.conv2d, torch.conv3d)
_TRANSPOSED = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)


@kernel
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, options: dict[str, Tree]) -> Tensor:
    """A convolution, which is a transposed one if the options include `output_padding`."""
    functions = _TRANSPOSED if "output_padding" in options else _PLAIN
    function = functions[weight.ndim - 3]
    if x.ndim > weight.ndim:
        return folded(function, x, weight, bias, groups=groups, **options)
    return function(x, weight, bias, groups=groups, **options)


@kernel
def convolve_positions(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A convolution with a window of one, on packed positions."""
    return F.linear(x.squeeze(-1), weight.squeeze(-1), bias).unsqueeze(-1)


@kernel
def convolve_each(
    x: Tensor, weights: Tensor, biases: Tensor | None, groups: int, options: dict[str, Tree]
) -> Tensor:
    """Each sample with its own weights. The samples become groups of channels in one convolution."""
    rows = x.shape[0]
    batched = x.ndim == weights.ndim
    if not batched:
        x = x.unsqueeze(1)
    bias = None if biases is None else biases.flatten()
    y = convolve(x.transpose(0, 1).flatten(1, 2), weights.flatten(0, 1), bias, groups * rows, options)
    y = torch.unflatten(y, 1, (rows, -1)).transpose(0, 1)
    return y if batched else y.squeeze(1)


@kernel
def unfold_images(x: Tensor, *options: Sequence[int]) -> Tensor:
    unfold: Callable[..., Tensor] = F.unfold
    if x.ndim > 4:
        return folded(unfold, x, *options)
    return unfold(x, *options)


@kernel
def close_rows(x: Tensor, widths: Tensor, padded_width: int, length: int) -> Tensor:
    """The last axis is a flattened grid. Drop the padding at the end of each of its rows."""
    axis = x.ndim - 1
    position = positions(x, axis, length)
    width = column(widths, x)
    return take(x, axis, position // width * padded_width + position % width)
