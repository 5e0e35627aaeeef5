"""Batch, group, instance, layer and RMS normalisation, with statistics over the real elements."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from anybatch.torch._exact import _padding
from anybatch.torch._exact._families._reductions import centred
from anybatch.torch._exact._padding import Region, column, crop, overwrite, widened
from anybatch.torch._exact._rules import Call, lengths, listed, rule
from anybatch.torch._exact._symbols import product
from anybatch.torch._exact._tape import Spare, Value, each, form

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def _standardised(
    call: Call, x: Value, axes: Sequence[int], eps: Any, weight: Any, bias: Any, **options: Any
) -> Value:
    """Normalise each sample over some axes, of which at least one is ragged."""
    tape, lead = call.tape, form(x, axes=axes)
    source = tape.tensor(x, lead)
    where = tape.region(x, source, lead, x.ragged(axes))
    count = each(product(x.shape[axis] for axis in axes) // options.get("groups", 1))
    arguments = [axis + lead for axis in axes], count, *map(tape.weight, (eps, weight, bias))
    return tape.value(
        call.typed(tape.emit(_standardise, source, where, *arguments, **options)), x.shape, lead, fresh=True
    )


def _standardise(
    x: Tensor,
    where: Region,
    axes: list[int],
    count: Tensor,
    eps: float,
    weight: Tensor | None,
    bias: Tensor | None,
    trailing: int = 0,
    groups: int = 0,
    centre: bool = True,
) -> Tensor:
    """`trailing` axes follow those of the weights. With `groups`, the first of `axes` is split into so many."""
    shape = x.shape
    if groups and axes[0] == 1 and _padding.slices_pay(x):
        return _group_norm_by_slices(x, where, groups, weight, bias, eps)
    if groups:
        x, where = x.unflatten(axes[0], (groups, -1)), where._replace(real=where.real.unsqueeze(axes[0]))
        axes = [axis + 1 for axis in axes]
    x = centred(x, where, axes, count)[0] if centre else torch.where(where.real, widened(x), 0)
    x = (x * torch.rsqrt(x.square().sum(axes, keepdim=True) / column(count, x) + eps)).reshape(shape)
    spread = (..., *[None] * trailing)
    x = x if weight is None else x * weight[spread]
    return x if bias is None else x + bias[spread]


def _group_norm_by_slices(x: Tensor, where: Region, *options: Any) -> Tensor:
    shapes = np.tile(x.shape[1:], (len(x), 1))
    shapes[:, [axis - 1 for axis in where.axes]] = np.transpose(where.lengths())
    results = [
        F.group_norm(crop(row, shape)[None], *options)[0] for row, shape in zip(x.unbind(), shapes.tolist())
    ]
    return _padding.stack_padded(results, x.shape[1:])


def _natively(call: Call, x: Value, *args: Any) -> Value:
    lead = form(x)
    return call.tape.value(call.on_batch(call.tape.tensor(x, lead), lead, *args), x.shape, lead, fresh=True)


@rule(F.layer_norm)
def layer_norm(
    call: Call, input: Value, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Value:
    return _over_last_axes(call, input, normalized_shape, eps, weight, bias, (weight, bias, eps))


@rule(F.rms_norm)
def rms_norm(call: Call, input: Value, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Value:
    default = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
    return _over_last_axes(
        call, input, normalized_shape, default if eps is None else eps, weight, None, (weight, eps)
    )


def _over_last_axes(call: Call, x: Value, shape: Any, eps: Any, weight: Any, bias: Any, rest: Any) -> Value:
    tape, last = call.tape, lengths(listed([shape]))
    axes = range(x.rank - len(last), x.rank)
    x = tape.conform(x, [*x.shape[: axes[0]], *last])
    if weight is not None or bias is not None:
        x = tape.fixed(x, axes)
    if x.ragged(axes):
        return _standardised(call, x, axes, eps, weight, bias, centre=call.function is F.layer_norm)
    lead = form(x, axes=axes)
    slot = tape.emit(call.function, tape.tensor(x, lead), x.shape[axes[0] :], *map(tape.weight, rest))
    return tape.value(slot, x.shape, lead, fresh=True)


@rule(F.group_norm)
def group_norm(
    call: Call, input: Value, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Value:
    tape = call.tape
    x = tape.fixed(input, [1])
    tape.require(tape.at_least(product(x.shape) // tape.weight(num_groups), 2))
    if not x.ragged(range(2, x.rank)):
        return _natively(call, x, num_groups, weight, bias, eps)
    return _standardised(call, x, range(1, x.rank), eps, weight, bias, trailing=x.rank - 2, groups=num_groups)


@rule(F.instance_norm)
def instance_norm(
    call: Call,
    input: Value,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    tape = call.tape
    x, axes = tape.fixed(input, [1]), range(2, input.rank)
    # A loop would move the running statistics once for each sample.
    tape.require(not use_input_stats or (running_mean is None and tape.at_least(product(x.shape[2:]), 2)))
    if not (use_input_stats and x.ragged(axes)):
        return _natively(call, x, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    return _standardised(call, x, range(1, x.rank), eps, weight, bias, trailing=x.rank - 2, groups=x.shape[1])


def _rehearse_batch_norm(
    input: Tensor, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None, **options: Any
) -> Tensor:
    """One sample may hold too few values for statistics, and must not move the running ones."""
    if not options.get("training"):
        return F.batch_norm(input, running_mean, running_var, weight, bias, **options)
    if input.numel() > input.shape[1]:
        return F.batch_norm(input, None, None, weight, bias, **options)
    return F.batch_norm(torch.cat([input, input]), None, None, weight, bias, **options)[:1].clone()


@rule(F.batch_norm, rehearse=_rehearse_batch_norm)
def batch_norm(
    call: Call,
    input: Value,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    tape = call.tape
    x, others = tape.fixed(input, [1]), [0, *range(2, input.rank)]
    if not training:
        return _natively(call, x, running_mean, running_var, weight, bias, False, momentum, eps)
    # Outside a BatchNorm that is training, this function is a way to normalise one sample.
    tracks = running_mean is not None and running_mean.memory.external
    if not (call.module.training and (tracks or isinstance(call.module, _BATCH_NORMS))):
        tape.require(not tracks and tape.at_least(product(x.shape[axis] for axis in others), 2))
        if x.ragged(others):
            return _standardised(call, x, others, eps, weight, bias, trailing=x.rank - 2)
        tape.require(form(x) == 0)
        slot = tape.emit(
            F.instance_norm, tape.tensor(x, 0), None, None, *map(tape.weight, (weight, bias)), eps=eps
        )
        return tape.value(slot, x.shape, 0)
    tape.repeatable, tape.pools = False, True
    if not x.ragged():
        return _natively(call, x, running_mean, running_var, weight, bias, True, momentum, eps)
    lead, wide = form(x), x
    if lead:
        swapped = tape.emit(Tensor.transpose, tape.tensor(x, 1), 1, 2)
        wide = tape.view(x, swapped, [1, x.shape[1], x.shape[0], *x.shape[2:]], 0, faithful=True)
    source = tape.tensor(wide, 0)
    arguments = map(tape.weight, (running_mean, running_var, weight, bias, momentum, eps))
    count = each(product(x.shape[axis] for axis in others))
    slot = tape.emit(
        _batch_norm, source, tape.region(wide, source, 0, wide.ragged()), count, Spare(source), *arguments
    )
    return tape.value(tape.emit(Tensor.transpose, slot, 1, 2) if lead else slot, x.shape, lead, fresh=True)


def _batch_norm(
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
    count: Any
    if torch.compiler.is_compiling() or weight is None or bias is None:
        count = counts.sum()
        y, average, variance = _fusable(x, where, count, weight, bias, eps)
    else:
        fixed = math.prod(n for axis, n in enumerate(x.shape) if axis > 1 and axis not in where.axes)
        count = fixed * sum(map(math.prod, zip(*where.lengths())))
        if count < 2:
            raise ValueError("Expected more than 1 value per channel when training")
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
        x = overwrite(x.data, where, 0) if spare else _padding.fill(x, where, 0, spare=False)
        average = x.sum(axes, dtype=widened(weight).dtype) / count
        x = overwrite(x, where, average.to(x.dtype)[spread])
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
        wanted = [ctx.needs_input_grad[0], True, True]
        to_x, to_weight, to_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, x, scaled, None, None, average, inverse, True, ctx.eps * ctx.share, wanted
        )
        if to_x is not None:
            missed = scaled * inverse * to_bias * ((1 - ctx.share) / ctx.count)
            overwrite(to_x.sub_(missed[(..., *[None] * (x.ndim - 2))]), ctx.where, 0)
        return to_x, to_weight * math.sqrt(ctx.share), to_bias, None, None, None, None
