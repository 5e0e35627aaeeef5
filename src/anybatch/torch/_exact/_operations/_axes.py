"""PyTorch's views that add, remove, reorder or stretch axes."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anybatch._exact import Call, Value, rules
from anybatch.torch._exact._operations._table import (
    as_constants,
    as_lengths,
    as_list,
    functions_named,
    property_getter,
    rewrite,
    rule,
)


@rule(torch.permute, Tensor.permute)
def permute(call: Call, input: Value, *order: Any, dims: Any = None) -> Value:
    return rules.permute(call, input, [input.axis(dim) for dim in as_list(order) or dims or ()])


@rule(*functions_named("transpose swapdims t", torch, Tensor))
def transpose(call: Call, input: Value, dim0: int = 0, dim1: int = -1) -> Value:
    order = list(range(input.rank))
    if order:
        a, b = input.axis(dim0), input.axis(dim1)
        order[a], order[b] = b, a
    return rules.permute(call, input, order)


@rule(torch.swapaxes, Tensor.swapaxes)
def swapaxes(call: Call, input: Value, axis0: int, axis1: int) -> Value:
    return transpose(call, input, axis0, axis1)


@rule(property_getter("T"))
def reverse(call: Call, x: Value) -> Value:
    return rules.permute(call, x, range(x.rank)[::-1])


@rule(property_getter("mT"))
def transpose_matrices(call: Call, x: Value) -> Value:
    return transpose(call, x, -2, -1)


@rule(*functions_named("movedim moveaxis", torch, Tensor))
def movedim(call: Call, input: Value, source: Any, destination: Any) -> Value:
    moves = dict(zip(map(input.axis, as_list([destination])), map(input.axis, as_list([source]))))
    rest = (axis for axis in range(input.rank) if axis not in moves.values())
    order = [moves[axis] if axis in moves else next(rest) for axis in range(input.rank)]
    return rules.permute(call, input, order)


@rule(torch.unsqueeze, Tensor.unsqueeze)
def unsqueeze(call: Call, input: Value, dim: int) -> Value:
    return rules.unsqueeze(call, input, input.axis(dim, 1))


@rule(torch.squeeze, Tensor.squeeze)
def squeeze(call: Call, input: Value, *dims: Any, dim: Any = None) -> Value:
    if not input.rank or (not dims and dim is None):
        return rules.squeeze(call, input, range(input.rank))
    return rules.squeeze(call, input, [input.axis(given) for given in as_list(dims or [dim])])


@rule(Tensor.expand, torch.broadcast_to, Tensor.broadcast_to)
def expand(call: Call, input: Value, *dims: Any, size: Any = None) -> Value:
    return rules.expand(call, input, as_lengths(as_list(dims) or size or ()))


@rewrite(Tensor.expand_as)
def expand_as(x: Tensor, other: Tensor) -> Tensor:
    return x.expand(other.shape)


@rewrite(torch.broadcast_tensors)
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    marks = [torch.zeros_like(x, dtype=torch.bool, device="cpu") for x in tensors]
    shape = sum(marks[1:], marks[0]).shape
    return tuple(x.expand(shape) for x in tensors)


@rule(torch.detach, Tensor.detach, *functions_named("real imag conj view_as_real", torch), Tensor.conj)
def alias(call: Call, input: Value) -> Value:
    return rules.alias(call, input)


def _alias_of(name: str, function: Any) -> None:
    rule(property_getter(name))(lambda call, x: rules.alias(replace(call, function=function), x))


_alias_of("data", torch.detach)
_alias_of("real", torch.real)
_alias_of("imag", torch.imag)


@rule(torch.view_as_complex)
def view_as_complex(call: Call, input: Value) -> Value:
    return rules.as_complex(call, input)


@rule(Tensor.unfold)
def unfold(call: Call, x: Value, dimension: int, size: int, step: int) -> Value:
    size, step = as_constants([size, step], 2)
    return rules.unfold(call, x, x.axis(dimension), size, step)


@rule(torch.diagonal, Tensor.diagonal)
def diagonal(call: Call, input: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    (offset,) = as_constants(offset, 1)
    return rules.diagonal(call, input, offset, input.axis(dim1), input.axis(dim2))
