"""PyTorch's functions that reshape and repeat."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anybatch._exact import Call, Value, rules
from anybatch.torch._exact._operations._table import as_lengths, as_list, functions_named, rewrite, rule


@rule(Tensor.view, Tensor.reshape, torch.reshape)
def reshape(call: Call, input: Value, *dims: Any, shape: Any = None, size: Any = None) -> Value:
    return rules.reshape(call, input, as_lengths(as_list(dims) or shape or size or ()))


@rewrite(Tensor.view_as)
def view_as(x: Tensor, other: Tensor) -> Tensor:
    return x.view(other.shape)


@rewrite(Tensor.reshape_as)
def reshape_as(x: Tensor, other: Tensor) -> Tensor:
    return x.reshape(other.shape)


@rewrite(torch.flatten, Tensor.flatten)
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Any:
    shape = list(input.shape) or [1]
    start, end = range(len(shape))[start_dim], range(len(shape))[end_dim]
    if start > end:
        return NotImplemented
    if start == end and input.ndim:
        return input
    return input.reshape(*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :])


@rewrite(torch.ravel, Tensor.ravel)
def ravel(input: Tensor) -> Tensor:
    return input.contiguous().view(-1)


@rewrite(torch.unflatten, Tensor.unflatten)
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Any:
    shape, axis = list(input.shape), range(input.ndim)[dim]
    # In an empty tensor, `view` could neither infer a length nor check one.
    if not sizes or any(length == 0 for length in shape):
        return NotImplemented
    return input.view(*shape[:axis], *sizes, *shape[axis + 1 :])


@rule(Tensor.repeat, Tensor.tile, torch.tile)
def repeat(call: Call, input: Value, *counts: Any, repeats: Any = None, dims: Any = None) -> Value:
    return rules.tile(call, input, as_lengths(as_list(counts) or repeats or dims or ()))


@rewrite(torch.repeat_interleave, Tensor.repeat_interleave)
def repeat_interleave(input: Tensor, repeats: Any, dim: int | None = None, *, output_size: Any = None) -> Any:
    if isinstance(repeats, Tensor) or repeats < 0:
        return NotImplemented
    x, axis = (input.flatten(), 0) if dim is None else (input, range(input.ndim)[dim])
    if output_size is not None and output_size != x.shape[axis] * repeats:
        return NotImplemented
    stretched = x.unsqueeze(axis + 1).expand(*x.shape[: axis + 1], repeats, *[-1] * (x.ndim - 1 - axis))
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
