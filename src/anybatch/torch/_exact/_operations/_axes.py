"""PyTorch's views that add, remove, reorder or stretch axes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from anybatch._exact import OpCall, Value, rules
from anybatch.torch._exact._operations._arguments import (
    AxisArgument,
    Lengths,
    as_constants,
    as_list,
    as_shape,
)
from anybatch.torch._exact._operations._table import functions_named, property_getter, rewrite, rule


@rule(torch.permute, Tensor.permute)
def permute(call: OpCall, input: Value, *order: AxisArgument, dims: Sequence[int] | None = None) -> Value:
    given = as_list(order) or dims or ()
    return rules.permute(call, input, [input.axis(dim) for dim in given])


@rule(*functions_named("transpose swapdims t", torch, Tensor))
def transpose(call: OpCall, input: Value, dim0: int = 0, dim1: int = -1) -> Value:
    order = list(range(input.rank))
    if order:
        a, b = input.axis(dim0), input.axis(dim1)
        order[a], order[b] = b, a
    return rules.permute(call, input, order)


@rule(torch.swapaxes, Tensor.swapaxes)
def swapaxes(call: OpCall, input: Value, axis0: int, axis1: int) -> Value:
    return transpose(call, input, axis0, axis1)


@rule(property_getter("T"))
def reverse(call: OpCall, x: Value) -> Value:
    return rules.permute(call, x, range(x.rank)[::-1])


@rule(property_getter("mT"))
def transpose_matrices(call: OpCall, x: Value) -> Value:
    return transpose(call, x, -2, -1)


@rule(*functions_named("movedim moveaxis", torch, Tensor))
def movedim(call: OpCall, input: Value, source: AxisArgument, destination: AxisArgument) -> Value:
    sources = [input.axis(dim) for dim in as_list([source])]
    destinations = [input.axis(dim) for dim in as_list([destination])]
    order = [axis for axis in range(input.rank) if axis not in sources]
    for position, axis in sorted(zip(destinations, sources)):
        order.insert(position, axis)
    return rules.permute(call, input, order)


@rule(torch.unsqueeze, Tensor.unsqueeze)
def unsqueeze(call: OpCall, input: Value, dim: int) -> Value:
    return rules.unsqueeze(call, input, input.axis(dim, 1))


@rule(torch.squeeze, Tensor.squeeze)
def squeeze(call: OpCall, input: Value, *dims: AxisArgument, dim: AxisArgument | None = None) -> Value:
    if not input.rank or (not dims and dim is None):
        return rules.squeeze(call, input, range(input.rank))
    return rules.squeeze(call, input, [input.axis(given) for given in as_list(dims or [dim])])


@rule(Tensor.expand, torch.broadcast_to, Tensor.broadcast_to)
def expand(call: OpCall, input: Value, *dims: Lengths, size: Lengths | None = None) -> Value:
    return rules.expand(call, input, as_shape(dims, size))


@rewrite(Tensor.expand_as)
def expand_as(x: Tensor, other: Tensor) -> Tensor:
    return x.expand(other.shape)


@rewrite(torch.broadcast_tensors)
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    # A sum has the broadcast shape. Only its shape is read, so it is never computed.
    placeholders = [torch.zeros_like(x, dtype=torch.bool, device="cpu") for x in tensors]
    shape = sum(placeholders[1:], placeholders[0]).shape
    return tuple(x.expand(shape) for x in tensors)


@rule(torch.detach, Tensor.detach, *functions_named("real imag conj view_as_real", torch), Tensor.conj)
def alias(call: OpCall, input: Value) -> Value:
    return rules.alias(call, input)


def _property_like(name: str, function: Callable[[Tensor], Tensor]) -> None:
    """Give a property of tensors the entry of the function that does the same."""

    @rule(property_getter(name))
    def read(call: OpCall, x: Value) -> Value:
        return rules.alias(replace(call, function=function), x)


_property_like("data", torch.detach)
_property_like("real", torch.real)
_property_like("imag", torch.imag)


@rule(torch.view_as_complex)
def view_as_complex(call: OpCall, input: Value) -> Value:
    return rules.as_complex(call, input)


@rule(Tensor.unfold)
def unfold(call: OpCall, x: Value, dimension: int, size: int, step: int) -> Value:
    size, step = as_constants([size, step], 2)
    return rules.unfold(call, x, x.axis(dimension), size, step)


@rule(torch.diagonal, Tensor.diagonal)
def diagonal(call: OpCall, input: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    (offset,) = as_constants(offset, 1)
    return rules.diagonal(call, input, offset, input.axis(dim1), input.axis(dim2))
