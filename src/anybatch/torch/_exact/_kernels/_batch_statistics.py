"""BatchNorm in training, over the real elements of all the groups of a batch. Results have zeros in their padding.

`normalise_pooled` gets each group's padded `[B, C, ...]` and its real region. There are three ways to the same numbers:

    _gathered   The real elements are laid end to end for PyTorch's own function. This takes the fewest kernels.
    _BySums     Each group is reduced where it lies. On a CPU this is faster for all but small tensors.
    _fusable    The plain formula, for a compiler.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch.torch._exact._kernels._bit_masks import has_tangent, is_traced
from anybatch.torch._exact._kernels._moving import moved, pick_rows, place_rows
from anybatch.torch._exact._kernels._normalisation import batch_norm, with_usual_strides
from anybatch.torch._exact._kernels._padding import RealRegion, fill, on_device, overwrite, widened
from anybatch.torch._exact._kernels._registry import kernel

GroupInput = tuple[Tensor, RealRegion | None]
"""One group's `[B, C, ...]`, and where it is real. None if it has no padding."""

_SUMS_PAY_FROM = 50_000
"""The average number of elements in a group from which `_BySums` is faster."""


class _BatchNormLayer(NamedTuple):
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    momentum: float
    eps: float

    def train(self, x: Tensor) -> Tensor:
        statistics = self.running_mean, self.running_var
        return batch_norm(x, *statistics, self.weight, self.bias, True, self.momentum, self.eps)

    def update_running_statistics(self, mean: Tensor, variance: Tensor, count: Tensor | int) -> None:
        if self.running_mean is not None and self.running_var is not None:
            with torch.no_grad():
                unbiased = variance * (count / (count - 1))
                self.running_mean.lerp_(mean.to(self.running_mean.dtype), self.momentum)
                self.running_var.lerp_(unbiased.to(self.running_var.dtype), self.momentum)


@kernel
def normalise_pooled(parts: Sequence[GroupInput], *options: Any) -> list[Tensor]:
    """The normalised tensor of each group. The options are the fields of `_BatchNormLayer`."""
    layer = _BatchNormLayer(*options)
    if not is_traced():
        parts = [(x, _if_padded(where)) for x, where in parts]
    first, where = parts[0]
    if len(parts) == 1 and where is None:
        return [layer.train(first)]
    if is_traced():
        assert where is not None
        return [_fusable(first, where, layer)]
    tensors, regions = zip(*parts)
    is_large = sum(x.numel() for x in tensors) >= _SUMS_PAY_FROM * len(parts)
    if first.is_cpu and is_large and sum(map(_real_count, tensors, regions)) > 1:
        operands = layer.weight, layer.bias, *tensors
        if not any(has_tangent(x) for x in operands if x is not None):
            return list(_BySums.apply(layer, regions, *operands))
    return _gathered(parts, layer)


def _if_padded(where: RealRegion | None) -> RealRegion | None:
    if where is not None and where.padded_rows():
        return where
    return None


def _real_count(x: Tensor, where: RealRegion | None) -> int:
    """The real elements of one channel."""
    if where is None:
        return len(x) * math.prod(x.shape[2:])
    fixed = math.prod(length for axis, length in enumerate(x.shape) if axis > 1 and axis not in where.axes)
    return fixed * sum(map(math.prod, zip(*where.lengths())))


def _fusable(x: Tensor, where: RealRegion, layer: _BatchNormLayer) -> Tensor:
    if not x.numel():
        return x.clone()
    axes = _non_channel_axes(x)
    per_channel = _for_channels(x)
    count = where.real.sum() * (x[:, 0].numel() // where.real.numel())
    mean = torch.where(where.real, widened(x), 0).sum(axes) / count
    deviations = torch.where(where.real, x - mean[per_channel], 0)
    variance = deviations.square().sum(axes) / count
    layer.update_running_statistics(mean, variance, count)
    scale = torch.rsqrt(variance + layer.eps)
    if layer.weight is not None:
        scale = layer.weight * scale
    y = deviations * scale[per_channel]
    if layer.bias is not None:
        y = torch.where(where.real, y + layer.bias[per_channel], 0)
    return y.to(x.dtype)


def _non_channel_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _for_channels(x: Tensor) -> tuple[EllipsisType | None, ...]:
    """The index that makes one number a channel broadcast against `x`."""
    return (..., *[None] * (x.ndim - 2))


def _gathered(parts: Sequence[GroupInput], layer: _BatchNormLayer) -> list[Tensor]:
    """Normalise `[N, C]` if the channels lie last in memory, and otherwise `[1, C, N]`."""
    first, _ = parts[0]
    is_channels_last = first.ndim == 2 or (first.stride(1) == 1 and not first.is_contiguous())
    to_line: Callable[[Tensor, RealRegion | None], Tensor]
    from_line: Callable[[Tensor, torch.Size, RealRegion | None], Tensor]
    if is_channels_last:
        to_line, from_line, axis = _to_rows, _from_rows, 0
    else:
        to_line, from_line, axis = _to_columns, _from_columns, 2
    lines = [to_line(x, where) for x, where in parts]
    if len(lines) == 1:
        normalised: Sequence[Tensor] = [layer.train(lines[0])]
    else:
        lengths = [line.shape[axis] for line in lines]
        normalised = layer.train(torch.cat(lines, axis)).split(lengths, axis)
    return [from_line(line, x.shape, where) for line, (x, where) in zip(normalised, parts)]


def _real_indices(shape: torch.Size, where: RealRegion, *, by_sample: bool) -> tuple[Tensor, ...]:
    """The real elements of one channel: as indices into the flattened batch, or as samples and indices into those."""
    key = "elements", shape[2:], by_sample
    if key not in where.cache:
        real = np.broadcast_to(where.on_host(), (shape[0], 1, *shape[2:]))
        if by_sample:
            indices = np.array(real.reshape(shape[0], -1).nonzero())
        else:
            indices = np.flatnonzero(real)[None]
        where.cache[key] = on_device(indices, where.real.device).unbind()
    found: tuple[Tensor, ...] = where.cache[key]
    return found


def _to_rows(x: Tensor, where: RealRegion | None) -> Tensor:
    rows = x.movedim(1, -1).flatten(0, -2)
    return rows if where is None else pick_rows(rows, *_real_indices(x.shape, where, by_sample=False))


def _from_rows(rows: Tensor, shape: torch.Size, where: RealRegion | None) -> Tensor:
    if where is None:
        rows = rows.clone()
    else:
        rows = place_rows(
            rows, _real_indices(shape, where, by_sample=False)[0], shape[0] * math.prod(shape[2:])
        )
    return rows.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def _to_columns(x: Tensor, where: RealRegion | None) -> Tensor:
    if where is None:
        return x.transpose(0, 1).flatten(1)[None]
    indices = _real_indices(x.shape, where, by_sample=True)
    return moved(x, partial(_picked_columns, indices), partial(_placed_columns, indices, x.shape))[None]


def _from_columns(line: Tensor, shape: torch.Size, where: RealRegion | None) -> Tensor:
    columns = line.squeeze(0)
    if where is None:
        turned = torch.unflatten(columns, 1, (shape[0], *shape[2:])).transpose(0, 1)
        return turned.clone(memory_format=torch.contiguous_format)
    indices = _real_indices(shape, where, by_sample=True)
    return moved(columns, partial(_placed_columns, indices, shape), partial(_picked_columns, indices))


def _picked_columns(indices: tuple[Tensor, ...], x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:2], math.prod(x.shape[2:])).transpose(0, 1)[:, indices[0], indices[1]]


def _placed_columns(indices: tuple[Tensor, ...], shape: torch.Size, columns: Tensor) -> Tensor:
    x = columns.new_zeros(shape)
    x.view(*shape[:2], math.prod(shape[2:])).transpose(0, 1)[:, indices[0], indices[1]] = columns
    return x


class _BySums(torch.autograd.Function):
    """Saves what PyTorch's own function saves: the inputs, the weight and two numbers for each channel."""

    @staticmethod
    def forward(
        ctx: Any,
        layer: _BatchNormLayer,
        regions: Sequence[RealRegion | None],
        weight: Tensor | None,
        bias: Tensor | None,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        counts = list(map(_real_count, tensors, regions))
        mean, variance = _statistics(list(map(_moments, tensors, regions, counts)), counts)
        layer.update_running_statistics(mean, variance, sum(counts))
        ctx.save_for_backward(weight, mean, variance, *tensors)
        ctx.regions, ctx.count, ctx.eps = regions, sum(counts), layer.eps
        affine = [None if values is None else values.to(mean.dtype) for values in (weight, bias)]
        results = []
        for x, where in zip(tensors, regions):
            y = F.batch_norm(x, mean, variance, affine[0], affine[1], eps=layer.eps)
            results.append(y if where is None else overwrite(y, where, 0))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        weight, mean, variance, *tensors = ctx.saved_tensors
        if torch.is_grad_enabled() or any(map(has_tangent, gradients)):
            return None, None, *_differentiable_gradients(ctx, weight, tensors, gradients)
        _, _, needs_weight, needs_bias, *needs_inputs = ctx.needs_input_grad
        inverse_std = torch.rsqrt(variance + ctx.eps)
        groups = list(zip(tensors, ctx.regions, gradients))
        sums = [_parameter_gradients(*group, mean, inverse_std) for group in groups]
        if len(sums) == 1:
            weight_gradient, bias_gradient = sums[0]
        else:
            weight_gradient, bias_gradient = (torch.stack(each).sum(0) for each in zip(*sums))

        input_gradients: list[Tensor | None] = [None] * len(tensors)
        if any(needs_inputs):
            scale = inverse_std if weight is None else weight * inverse_std
            # What each element gets through the variance and the mean is itself a normalisation of it.
            share = scale / -ctx.count
            slope = weight_gradient * share
            offset = bias_gradient * share
            for index, (x, where, gradient) in enumerate(groups):
                x_gradient = F.batch_norm(widened(x), mean, variance, slope, offset, eps=ctx.eps)
                x_gradient = x_gradient.addcmul_(gradient, scale[_for_channels(x)]).to(x.dtype)
                if where is not None:
                    overwrite(x_gradient, where, 0)
                input_gradients[index] = x_gradient
        return (
            None,
            None,
            weight_gradient if needs_weight else None,
            bias_gradient if needs_bias else None,
            *input_gradients,
        )


def _moments(x: Tensor, where: RealRegion | None, count: int) -> tuple[Tensor, Tensor]:
    """For each channel, the mean and the variance."""
    axes = _non_channel_axes(x)
    x = widened(x)
    if where is None:
        mean = x.mean(axes)
        deviations = x - mean[_for_channels(x)]
    else:
        deviations = fill(x, where, 0, spare=False)
        mean = deviations.sum(axes) / count
        overwrite(deviations.sub_(mean[_for_channels(x)]), where, 0)
    return mean, deviations.square_().sum(axes) / count


def _statistics(moments: list[tuple[Tensor, Tensor]], counts: list[int]) -> tuple[Tensor, Tensor]:
    """The mean and the variance of all the groups, from each one's own."""
    if len(moments) == 1:
        return moments[0]
    means, variances = map(torch.stack, zip(*moments))
    shares = means.new_tensor(counts)[:, None] / sum(counts)
    mean = (shares * means).sum(0)
    return mean, (shares * (variances + (means - mean).square())).sum(0)


def _parameter_gradients(
    x: Tensor, where: RealRegion | None, gradient: Tensor, mean: Tensor, inverse_std: Tensor
) -> list[Tensor]:
    """One group's part of the gradients of the weight and the bias."""
    if where is not None:
        gradient = fill(gradient, where, 0, spare=False)
    # The weight, which is given third, decides only the type of these two.
    operands = with_usual_strides(widened(gradient)), with_usual_strides(widened(x)), inverse_std, None, None
    _, *sums = torch.ops.aten.native_batch_norm_backward(
        *operands, mean, inverse_std, True, 0, [False, True, True]
    )
    return list(sums)


def _differentiable_gradients(
    ctx: Any, weight: Tensor | None, tensors: list[Tensor], gradients: Sequence[Tensor]
) -> list[Tensor | None]:
    """For second derivatives, which PyTorch's own function has."""
    wanted = ctx.needs_input_grad[2:]
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        dtype = widened(tensors[0][:0]).dtype if weight is None else weight.dtype
        bias = tensors[0].new_zeros(tensors[0].shape[1], dtype=dtype).requires_grad_()
        # Views, so that a gradient stops here even if one group's input was computed from the weight.
        operands: list[Any] = [None if x is None else x.view_as(x) for x in (weight, bias, *tensors)]
        layer = _BatchNormLayer(None, None, operands[0], operands[1], 0, ctx.eps)
        results = _gathered(list(zip(operands[2:], ctx.regions)), layer)
        inputs = [x for x, is_wanted in zip(operands, wanted) if is_wanted]
        found = iter(torch.autograd.grad(results, inputs, gradients, create_graph=keeps_graph))
    return [next(found) if is_wanted else None for is_wanted in wanted]
