"""Views that add, remove, reorder or stretch axes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anybatch.torch._exact._rules import Call, attribute, lengths, listed, named, rewrite, rule
from anybatch.torch._exact._symbols import Expr
from anybatch.torch._exact._tape import Value, form, padded


def _permuted(call: Call, x: Value, order: Sequence[int]) -> Value:
    tape, lead = call.tape, form(x) if order and order[0] == 0 else 1
    physical = [0, *(axis + lead for axis in order[1 - lead :])]
    slot = tape.emit(Tensor.permute, tape.tensor(x, lead), physical)
    return tape.view(x, slot, [x.shape[axis] for axis in order], lead, faithful=True)


@rule(torch.permute, Tensor.permute)
def permute(call: Call, input: Value, *order: Any, dims: Any = None) -> Value:
    return _permuted(call, input, [input.axis(dim) for dim in listed(order) or dims or ()])


@rule(*named("transpose swapaxes swapdims t", torch, Tensor))
def transpose(call: Call, input: Value, dim0: int = 0, dim1: int = -1) -> Value:
    order, a, b = list(range(input.rank)), input.axis(dim0), input.axis(dim1)
    order[a], order[b] = b, a
    return _permuted(call, input, order)


@rule(attribute("T"))
def reverse(call: Call, x: Value) -> Value:
    return _permuted(call, x, range(x.rank)[::-1])


@rule(attribute("mT"))
def transpose_matrices(call: Call, x: Value) -> Value:
    return transpose(call, x, -2, -1)


@rule(*named("movedim moveaxis", torch, Tensor))
def movedim(call: Call, input: Value, source: Any, destination: Any) -> Value:
    moves = dict(zip(map(input.axis, listed([destination])), map(input.axis, listed([source]))))
    rest = (axis for axis in range(input.rank) if axis not in moves.values())
    return _permuted(
        call, input, [moves[axis] if axis in moves else next(rest) for axis in range(input.rank)]
    )


@rule(torch.unsqueeze, Tensor.unsqueeze)
def unsqueeze(call: Call, input: Value, dim: int) -> Value:
    tape, axis = call.tape, input.axis(dim, 1)
    lead = form(input, axes=[axis])
    slot = tape.emit(Tensor.unsqueeze, tape.tensor(input, lead), axis + lead)
    return tape.view(input, slot, [*input.shape[:axis], 1, *input.shape[axis:]], lead, faithful=True)


@rule(torch.squeeze, Tensor.squeeze)
def squeeze(call: Call, input: Value, *dims: Any, dim: Any = None) -> Value:
    tape = call.tape
    given = listed(dims or [range(input.rank) if dim is None else dim])
    axes = [axis for axis in map(input.axis, given) if tape.equal(input.shape[axis], 1)]
    x, lead = tape.fixed(input, axes), form(input, axes=axes)
    slot = tape.emit(Tensor.squeeze, tape.tensor(x, lead), tuple(axis + lead for axis in axes))
    return tape.view(x, slot, [n for axis, n in enumerate(x.shape) if axis not in axes], lead, faithful=True)


@rule(Tensor.expand, torch.broadcast_to, Tensor.broadcast_to)
def expand(call: Call, input: Value, *dims: Any, size: Any = None) -> Value:
    tape, wanted = call.tape, lengths(listed(dims) or size or ())
    own = [1] * (len(wanted) - input.rank) + list(input.shape)
    shape = [n if m == -1 or (m == 1 == n and type(m) is int) else m for n, m in zip(own, wanted)]
    x = tape.towards(input, shape)
    if x.shared:
        x = tape.towards(tape.view(x, tape.tensor(x, 1), x.shape, 1, faithful=False), shape)
    lead = int(shape[:1] != [1])
    slot = tape.emit(Tensor.expand, tape.tensor(x, lead), [-1, *map(padded, shape[1 - lead :])])
    return tape.view(input, slot, shape, lead, faithful=False)


@rewrite(Tensor.expand_as)
def expand_as(x: Tensor, other: Tensor) -> Tensor:
    return x.expand(other.shape)


@rewrite(torch.broadcast_tensors)
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    marks = [torch.zeros_like(x, dtype=torch.bool) for x in tensors]
    return tuple(x.expand(sum(marks[1:], marks[0]).shape) for x in tensors)


@rule(torch.detach, Tensor.detach, attribute("data"), attribute("real"), attribute("imag"))
@rule(*named("real imag conj view_as_real", torch, Tensor))
def alias(call: Call, input: Value) -> Value:
    if call.example is input.example:
        return input
    shape = (*input.shape, *call.example.shape[input.rank :])
    return call.tape.view(input, call.tape.emit(call.function, input.slot), shape, input.lead, faithful=True)


@rule(torch.view_as_complex)
def view_as_complex(call: Call, input: Value) -> Value:
    tape = call.tape
    slot = tape.emit(Tensor.contiguous, tape.tensor(tape.fixed(input, [-1]), 1))
    return tape.view(input, tape.emit(torch.view_as_complex, slot), input.shape[:-1], 1, faithful=False)


@rule(Tensor.unfold)
def unfold(call: Call, x: Value, dimension: int, size: int, step: int) -> Value:
    tape, axis = call.tape, x.axis(dimension)
    tape.require(not isinstance(size, Expr) and not isinstance(step, Expr))
    lead, shape = form(x, axes=[axis]), [*x.shape, size]
    shape[axis] = (shape[axis] - size) // step + 1
    slot = tape.emit(Tensor.unfold, tape.tensor(x, lead), axis + lead, size, step)
    return tape.view(x, slot, shape, lead, faithful=False)
