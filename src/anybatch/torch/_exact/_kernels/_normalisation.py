"""Normalisation of a padded batch, with statistics over the real elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch.torch._exact._kernels._padding import RealRegion, column, crop, folded, stack_padded, widened
from anybatch.torch._exact._kernels._reductions import centred
from anybatch.torch._exact._kernels._registry import kernel

# From this many elements a sample, PyTorch's own kernel on each beats masked passes over the batch on a CPU.
_SLICES_PAY_FROM = 20_000


@kernel
def normalise_layers(
    x: Tensor, last: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float, centre: bool
) -> Tensor:
    if centre:
        return F.layer_norm(x, last, weight, bias, eps)
    return F.rms_norm(x, list(last), weight, eps)


@kernel
def normalise_groups(x: Tensor, offset: int, groups: int, *options: Any) -> Tensor:
    if offset:
        return folded(_group_norm, x, groups, *options)
    return _group_norm(x, groups, *options)


def _group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """PyTorch 2.6 and 2.11 crash on a CPU if only the weights get gradients and the channels lie last."""
    is_trained = any(values is not None and values.requires_grad for values in (weight, bias))
    if is_trained and x.is_cpu and torch.is_grad_enabled() and not x.requires_grad:
        x = x.contiguous()
    return torch.group_norm(x, groups, weight, bias, eps)


@kernel
def normalise_batch(
    x: Tensor,
    offset: int,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """Batch normalisation by the running statistics."""
    options = running_mean, running_var, weight, bias, False, momentum, eps
    if offset:
        return folded(batch_norm, x, *options)
    return batch_norm(x, *options)


def batch_norm(x: Tensor, *options: Any) -> Tensor:
    if not (torch.is_grad_enabled() and _may_be_misread(x)):
        return F.batch_norm(x, *options)
    y = F.batch_norm(with_usual_strides(x), *options)
    if y.requires_grad:
        y.register_hook(lambda gradient: None if gradient is None else with_usual_strides(gradient))
    return y


def _may_be_misread(x: Tensor) -> bool:
    """BatchNorm's backward pass on the CPU tells the layout from all strides, even that of an axis of length 1.

    With an unusual one, it reads a channels-last input or gradient as if it were contiguous (PyTorch 2.6 to 2.14).
    """
    return x.is_cpu and x.ndim > 3 and not torch.compiler.is_compiling() and 1 in x.shape


def with_usual_strides(x: Tensor) -> Tensor:
    """A view of `x` that BatchNorm's backward pass reads rightly."""
    if not _may_be_misread(x) or x.is_contiguous():
        return x
    rows = x.movedim(1, -1)
    return rows.view(-1).view(rows.shape).movedim(-1, 1) if rows.is_contiguous() else x


@kernel
def swap_channels(x: Tensor) -> Tensor:
    return x.transpose(1, 2)


@kernel
def scale_each(x: Tensor, weights: Tensor | None, biases: Tensor | None, trailing: int) -> Tensor:
    """Apply each sample's own weight and bias, whose axes are followed by `trailing` more in `x`."""
    if weights is not None:
        x = x * _aligned(weights, x, trailing)
    if biases is not None:
        x = x + _aligned(biases, x, trailing)
    return x


def _aligned(values: Tensor, x: Tensor, trailing: int) -> Tensor:
    between = x.ndim - values.ndim - trailing
    return values[(slice(None), *[None] * between, ..., *[None] * trailing)]


@kernel
def standardise(
    x: Tensor,
    where: RealRegion | None,
    axes: list[int],
    count: Tensor | int,
    eps: float,
    weight: Tensor | None,
    bias: Tensor | None,
    trailing: int = 0,
    groups: int = 0,
    centre: bool = True,
) -> Tensor:
    """`trailing` axes follow those of the weights. With `groups`, the first of `axes` is split into so many."""
    shape = x.shape
    if groups:
        assert where is not None
        is_large = x.is_cpu and not torch.compiler.is_compiling() and x.numel() >= _SLICES_PAY_FROM * len(x)
        if axes[0] == 1 and is_large:
            return _group_norm_by_slices(x, where, groups, weight, bias, eps)
        x = torch.unflatten(x, axes[0], (groups, -1))
        where = where._replace(real=where.real.unsqueeze(axes[0]))
        axes = [axis + 1 for axis in axes]
    if centre:
        x = centred(x, where, axes, count)[0]
    else:
        x = widened(x)
        if where is not None:
            x = torch.where(where.real, x, 0)
    variance = x.square().sum(axes, keepdim=True) / column(count, x)
    x = (x * torch.rsqrt(variance + eps)).reshape(shape)
    with_trailing_axes = (..., *[None] * trailing)
    if weight is not None:
        x = x * weight[with_trailing_axes]
    if bias is not None:
        x = x + bias[with_trailing_axes]
    return x


def _group_norm_by_slices(x: Tensor, where: RealRegion, *options: Any) -> Tensor:
    shapes = np.tile(x.shape[1:], (len(x), 1))
    shapes[:, [axis - 1 for axis in where.axes]] = np.transpose(where.lengths())
    results = []
    for row, shape in zip(x.unbind(), shapes.tolist()):
        results.append(_group_norm(crop(row, shape)[None], *options)[0])
    return stack_padded(results, x.shape[1:])
