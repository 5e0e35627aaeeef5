"""Normalisation of a padded batch, with statistics over the real elements."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from anybatch.torch._exact._kernels._padding import (
    Region,
    column,
    crop,
    fill,
    folded,
    overwrite,
    slices_pay,
    stack_padded,
    widened,
)
from anybatch.torch._exact._kernels._reductions import centred
from anybatch.torch._exact._kernels._registry import kernel


@kernel
def normalise_layers(
    x: Tensor, last: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float, centre: bool
) -> Tensor:
    if centre:
        return F.layer_norm(x, last, weight, bias, eps)
    return F.rms_norm(x, list(last), weight, eps)


@kernel
def normalise_groups(x: Tensor, lead: int, groups: int, *options: Any) -> Tensor:
    if lead:
        return folded(torch.group_norm, x, groups, *options)
    return torch.group_norm(x, groups, *options)


@kernel
def normalise_batch(
    x: Tensor,
    lead: int,
    training: bool,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """Batch normalisation where no statistic reads padding."""
    options = running_mean, running_var, weight, bias, training, momentum, eps
    if lead:
        return folded(_batch_norm, x, *options)
    return _batch_norm(x, *options)


def _batch_norm(x: Tensor, *options: Any) -> Tensor:
    if not (torch.is_grad_enabled() and _may_be_misread(x)):
        return F.batch_norm(x, *options)
    y = F.batch_norm(_with_usual_strides(x), *options)
    if y.requires_grad:
        y.register_hook(lambda gradient: None if gradient is None else _with_usual_strides(gradient))
    return y


def _may_be_misread(x: Tensor) -> bool:
    """BatchNorm's backward pass on the CPU tells the layout from all strides, even that of an axis of length 1.

    With an unusual one, it reads a channels-last input or gradient as if it were contiguous (PyTorch 2.6 to 2.14).
    """
    return x.is_cpu and x.ndim > 3 and not torch.compiler.is_compiling() and 1 in x.shape


def _with_usual_strides(x: Tensor) -> Tensor:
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
    where: Region | None,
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
        if axes[0] == 1 and slices_pay(x):
            return _group_norm_by_slices(x, where, groups, weight, bias, eps)
        x = torch.unflatten(x, axes[0], (groups, -1))
        where = where._replace(real=where.real.unsqueeze(axes[0]))
        axes = [axis + 1 for axis in axes]
    if centre:
        x = centred(x, where, axes, count)[0]
    else:
        assert where is not None
        x = torch.where(where.real, widened(x), 0)
    variance = x.square().sum(axes, keepdim=True) / column(count, x)
    x = (x * torch.rsqrt(variance + eps)).reshape(shape)
    spread = (..., *[None] * trailing)
    if weight is not None:
        x = x * weight[spread]
    if bias is not None:
        x = x + bias[spread]
    return x


def _group_norm_by_slices(x: Tensor, where: Region, *options: Any) -> Tensor:
    shapes = np.tile(x.shape[1:], (len(x), 1))
    shapes[:, [axis - 1 for axis in where.axes]] = np.transpose(where.lengths())
    results = []
    for row, shape in zip(x.unbind(), shapes.tolist()):
        results.append(torch.group_norm(crop(row, shape)[None], *options)[0])
    return stack_padded(results, x.shape[1:])


@kernel
def normalise_ragged_batch(
    x: Tensor,
    where: Region,
    counts: Tensor,
    spare: bool,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """Batch normalisation in training, over the real elements of `[B, C, ...]`."""
    count: Any
    compiling = torch.compiler.is_compiling()
    if compiling:
        count = counts.sum()
    else:
        fixed = math.prod(n for axis, n in enumerate(x.shape) if axis > 1 and axis not in where.axes)
        count = fixed * sum(map(math.prod, zip(*where.lengths())))
        if count == 1:
            raise ValueError("Expected more than 1 value per channel when training")
        if count == 0:
            # An empty batch passes through, and leaves the running statistics alone.
            return _fusable(x, where, 1, weight, bias, eps)[0]
    if compiling or weight is None or bias is None:
        y, average, variance = _fusable(x, where, count, weight, bias, eps)
    else:
        y, average, variance = _MaskedBatchNorm.apply(x, weight, bias, where, count, eps, spare)
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(average.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
    return y


def _fusable(
    x: Tensor, where: Region, count: Any, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The plain formula, for a compiler to fuse."""
    axes, spread = [0, *range(2, x.ndim)], (..., *[None] * (x.ndim - 2))
    average = torch.where(where.real, widened(x), 0).sum(axes) / count
    deviations = torch.where(where.real, x - average[spread], 0)
    variance = deviations.square().sum(axes) / count
    scale = torch.rsqrt(variance + eps) if weight is None else weight * torch.rsqrt(variance + eps)
    y = deviations * scale[spread]
    return (y if bias is None else y + bias[spread]).to(x.dtype), average, variance


class _MaskedBatchNorm(torch.autograd.Function):
    """PyTorch's own kernels, on a tensor whose padding holds each channel's mean.

    They then find the right mean, and a variance that is too small by the share of real elements. Scaling `eps`
    and the weight makes up for that. Only the mean of the gradient is left to correct in the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, where: Region, count: int, eps: float, spare: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        axes, spread = [0, *range(2, x.ndim)], (..., *[None] * (x.ndim - 2))
        share = count * x.shape[1] / x.numel()
        # Through `data`: a step that has saved x reads its padding only to multiply it by zero.
        x = overwrite(x.data, where, 0) if spare else fill(x, where, 0, spare=False)
        average = x.sum(axes, dtype=widened(weight).dtype) / count
        x = _with_usual_strides(overwrite(x, where, average.to(x.dtype)[spread]))
        scaled, variance = weight * math.sqrt(share), torch.zeros_like(weight)
        y, average, inverse = torch.native_batch_norm(
            x, scaled, bias, torch.zeros_like(weight), variance, True, 1.0, eps * share
        )
        ctx.save_for_backward(x, scaled, average, inverse)
        ctx.where, ctx.count, ctx.share, ctx.eps = where, count, share, eps
        variance *= (count / share - 1) / count
        ctx.mark_non_differentiable(average, variance)
        return y, average, variance

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        x, scaled, average, inverse = ctx.saved_tensors
        gradient, wanted = _with_usual_strides(gradient), [ctx.needs_input_grad[0], True, True]
        to_x, to_weight, to_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, x, scaled, None, None, average, inverse, True, ctx.eps * ctx.share, wanted
        )
        if to_x is not None:
            missed = scaled * inverse * to_bias * ((1 - ctx.share) / ctx.count)
            overwrite(to_x.sub_(missed[(..., *[None] * (x.ndim - 2))]), ctx.where, 0)
        return to_x, to_weight * math.sqrt(ctx.share), to_bias, None, None, None, None
