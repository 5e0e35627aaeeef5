"""Concatenating, splitting and padding."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch.torch._exact._families._indexing import along
from anybatch.torch._exact._padding import column, positions, take
from anybatch.torch._exact._rules import Call, lengths, named, rewrite, rule
from anybatch.torch._exact._symbols import Expr
from anybatch.torch._exact._tape import Value, each, form, padded


@rule(*named("cat concat concatenate", torch))
def cat(call: Call, tensors: Sequence[Value], dim: int = 0) -> Value:
    tape = call.tape
    pieces = [piece for piece in tensors if piece.rank == call.example.ndim]
    axis = pieces[0].axis(dim)
    shape = [tape.common(dims) for dims in zip(*(piece.shape for piece in pieces))]
    pieces = [tape.conform(piece, [*shape[:axis], piece.shape[axis], *shape[axis + 1 :]]) for piece in pieces]
    sizes = [piece.shape[axis] for piece in pieces]
    shape[axis] = sizes[0] if len(sizes) == 1 else sum(sizes)
    lead = form(*pieces, axes=[axis])
    slot = tape.emit(torch.cat, [tape.tensor(piece, lead) for piece in pieces], axis + lead)
    if any(isinstance(size, Expr) for size in sizes[:-1]):
        slot = tape.emit(
            _close_gaps, slot, axis + lead, [(each(n), padded(n)) for n in sizes[:-1]], padded(shape[axis])
        )
    return tape.value(slot, shape, lead, fresh=True)


def _close_gaps(x: Tensor, axis: int, pieces: list[tuple[Any, int]], length: int) -> Tensor:
    place = index = positions(x, axis, length)
    end = 0
    for size, room in pieces:
        end = end + column(size, x)
        index = index + (place >= end) * (room - column(size, x))
    return take(x, axis, index)


@rewrite(torch.stack)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@rewrite(torch.split, Tensor.split, torch.split_with_sizes, Tensor.split_with_sizes)
def split_ragged(x: Tensor, split_size: Any, dim: int = 0) -> Any:
    total, several = x.shape[dim], isinstance(split_size, (list, tuple))
    if not any(isinstance(n, torch.SymInt) for n in (total, *(split_size if several else [split_size]))):
        return NotImplemented
    if sum(split_size) != total if several else split_size <= 0:
        return NotImplemented
    pieces: list[Tensor] = []
    start = 0
    while len(pieces) < len(split_size) if several else start < total:
        stop = start + (split_size[len(pieces)] if several else split_size)
        pieces.append(along(x, dim, slice(start, stop)))
        start = stop
    return tuple(pieces)


@rewrite(torch.chunk, Tensor.chunk)
def chunk_ragged(input: Tensor, chunks: int, dim: int = 0) -> Any:
    total = input.shape[dim]
    return (
        split_ragged(input, -(-total // chunks), dim) if isinstance(total, torch.SymInt) else NotImplemented
    )


@rule(*named("split split_with_sizes chunk tensor_split", torch, Tensor))
def split(call: Call, input: Value, sections: Any, dim: int = 0) -> list[Value]:
    tape, axis = call.tape, input.axis(dim)
    tape.require(not input.ragged([axis]) and not isinstance(sections, (Expr, Value)))
    tape.require(isinstance(sections, int) or all(isinstance(n, int) for n in sections))
    lead = form(input, axes=[axis])
    slots = tape.unpack(
        tape.emit(call.function, tape.tensor(input, lead), sections, axis + lead), len(call.example)
    )
    return [
        tape.view(
            input,
            slot,
            [*input.shape[:axis], piece.shape[axis], *input.shape[axis + 1 :]],
            lead,
            faithful=True,
        )
        for slot, piece in zip(slots, call.example)
    ]


@rule(torch.unbind, Tensor.unbind)
def unbind(call: Call, input: Value, dim: int = 0) -> list[Value]:
    tape, axis = call.tape, input.axis(dim)
    if input.ragged([axis]):
        tape.fail("loops over a ragged axis")
    lead, shape = form(input, axes=[axis]), input.shape[:axis] + input.shape[axis + 1 :]
    slots = tape.unpack(tape.emit(torch.unbind, tape.tensor(input, lead), axis + lead), len(call.example))
    return [tape.view(input, slot, shape, lead, faithful=True) for slot in slots]


@rule(F.pad, torch.constant_pad_nd)
def pad(call: Call, input: Value, pad: Sequence[Any], mode: Any = "constant", value: Any = None) -> Value:
    tape, amounts, shape = call.tape, lengths(pad), list(input.shape)
    mode, value = (mode, value) if isinstance(mode, str) else ("constant", mode)
    value = tape.weight(value) or 0
    sides = {
        input.rank - 1 - i: pair for i, pair in enumerate(zip(amounts[::2], amounts[1::2])) if pair != (0, 0)
    }
    for axis, (left, right) in sides.items():
        size = shape[axis]
        for amount in (left, right):
            tape.require(tape.at_least(amount, -size if mode == "constant" else 0))
            tape.require(
                mode in ("constant", "replicate") or tape.at_least(size - (mode == "reflect"), amount)
            )
        shape[axis] = size + left + right
    lead = form(input, axes=sides)
    plain = [axis for axis, (left, _) in sides.items() if mode == "constant" and not isinstance(left, Expr)]
    slot = tape.filled(input, lead, value, plain)
    if plain or not sides:
        ends = [sides[axis] if axis in plain else (0, 0) for axis in range(1 - lead, input.rank)]
        wanted = [padded(shape[axis]) if axis in plain else None for axis in range(1 - lead, input.rank)]
        slot = tape.emit(_extend, slot, [left for left, _ in ends], wanted, value)
    for axis in sorted(sides.keys() - plain):
        arguments = each(sides[axis][0]), each(input.shape[axis]), padded(shape[axis])
        slot = tape.emit(_shift, slot, axis + lead, *arguments, mode, value)
    return tape.value(slot, shape, lead, fresh=True)


def _extend(x: Tensor, lefts: list[int], wanted: list[int | None], value: Any) -> Tensor:
    amounts: list[int] = []
    for left, length, have in zip(lefts[::-1], wanted[::-1], x.shape[::-1]):
        amounts += [left, 0 if length is None else length - have - left]
    return F.pad(x, amounts, value=value)


def _shift(x: Tensor, axis: int, left: Any, size: Any, length: int, mode: str, value: Any) -> Tensor:
    index, size = positions(x, axis, length) - column(left, x), column(size, x)
    if mode == "constant":
        return take(x, axis, index).masked_fill(~((index >= 0) & (index < size)), value)
    if mode == "reflect":
        return take(x, axis, size - 1 - (size - 1 - index.abs()).abs())
    return take(x, axis, index % size if mode == "circular" else index.clamp(max=size - 1))


@rewrite(torch.diff, Tensor.diff)
def diff(input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if n != 1 or input.dtype == torch.bool:
        return NotImplemented
    x = torch.cat([piece for piece in (prepend, input, append) if piece is not None], dim)
    return along(x, dim, slice(1, None)) - along(x, dim, slice(-1))


@rewrite(F.glu)
def glu(input: Tensor, dim: int = -1) -> Any:
    if input.shape[dim] % 2:
        return NotImplemented
    value, gate = input.chunk(2, dim)
    return value * gate.sigmoid()
