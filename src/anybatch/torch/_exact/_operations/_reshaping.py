"""PyTorch's functions that reshape and repeat."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from anybatch._exact import OpCall, Value, rules
from anybatch.torch._exact._operations._arguments import Lengths, as_shape, checked_axis
from anybatch.torch._exact._operations._table import Rewritten, functions_named, rewrite, rule


@rule(Tensor.view, Tensor.reshape, torch.reshape)
def reshape(
    call: OpCall, input: Value, *dims: Lengths, shape: Lengths | None = None, size: Lengths | None = None
) -> Value:
    return rules.reshape(call, input, as_shape(dims, shape, size))


@rewrite(Tensor.view_as)
def view_as(x: Tensor, other: Tensor) -> Tensor:
    return x.view(other.shape)


@rewrite(Tensor.reshape_as)
def reshape_as(x: Tensor, other: Tensor) -> Tensor:
    return x.reshape(other.shape)


@rewrite(torch.flatten, Tensor.flatten)
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Rewritten:
    shape = list(input.shape) or [1]
    start = checked_axis(start_dim, len(shape))
    end = checked_axis(end_dim, len(shape))
    if start > end:
        return NotImplemented
    if start == end and input.ndim:
        return input
    return input.reshape(*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :])


@rewrite(torch.ravel, Tensor.ravel)
def ravel(input: Tensor) -> Tensor:
    return input.contiguous().view(-1)


@rewrite(torch.unflatten, Tensor.unflatten)
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Rewritten:
    shape = list(input.shape)
    axis = checked_axis(dim, input.ndim)
    # In an empty tensor, `view` could neither infer a length nor check one.
    if not sizes or any(length == 0 for length in shape):
        return NotImplemented
    return input.view(*shape[:axis], *sizes, *shape[axis + 1 :])


@rule(Tensor.repeat, Tensor.tile, torch.tile)
def repeat(
    call: OpCall, input: Value, *counts: Lengths, repeats: Lengths | None = None, dims: Lengths | None = None
) -> Value:
    return rules.tile(call, input, as_shape(counts, repeats, dims))


@rewrite(torch.repeat_interleave, Tensor.repeat_interleave)
def repeat_interleave(
    input: Tensor, repeats: Tensor | int, dim: int | None = None, *, output_size: int | None = None
) -> Rewritten:
    if isinstance(repeats, Tensor) or repeats < 0:
        return NotImplemented
    if dim is None:
        input = input.flatten()
        dim = 0
    axis = checked_axis(dim, input.ndim)
    if output_size is not None and output_size != input.shape[axis] * repeats:
        return NotImplemented
    later_axes = [-1] * (input.ndim - 1 - axis)
    stretched = input.unsqueeze(axis + 1).expand(*input.shape[: axis + 1], repeats, *later_axes)
    return stretched.flatten(axis, axis + 1).clone()


@rewrite(torch.pixel_shuffle)
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    cells = torch.unflatten(input, -3, (-1, upscale_factor, upscale_factor))
    return cells.movedim((-4, -3), (-3, -1)).flatten(-2).flatten(-3, -2).clone()


@rewrite(torch.pixel_unshuffle)
def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    cells = torch.unflatten(torch.unflatten(input, -2, (-1, downscale_factor)), -1, (-1, downscale_factor))
    return cells.movedim((-3, -1), (-4, -3)).flatten(-5, -3).clone()


@rewrite(*functions_named("channel_shuffle native_channel_shuffle", torch))
def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    return torch.unflatten(input, 1, (groups, -1)).transpose(1, 2).flatten(1, 2).clone()
