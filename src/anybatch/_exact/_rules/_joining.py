"""Concatenating, splitting and padding."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from anybatch._exact._ir import (
    Dim,
    Expr,
    OpCall,
    PaddingContent,
    Tape,
    Value,
    lowering_rule,
    offset_for,
    padded_length,
    per_sample,
)
from anybatch._exact._rules._lengths import any_ragged, with_length


@lowering_rule
def concatenate(call: OpCall, pieces: Sequence[Value], axis: int) -> Value:
    tape = call.tape
    shape = [tape.common(lengths) for lengths in zip(*(piece.shape for piece in pieces))]
    pieces = [tape.conform(piece, with_length(shape, axis, piece.shape[axis])) for piece in pieces]
    sizes = [piece.shape[axis] for piece in pieces]
    occupied = [size for size in sizes if size != 0]
    # A sum would lose the marker of the batch axis.
    shape[axis] = occupied[0] if len(occupied) == 1 else sum(sizes)
    offset = offset_for(*pieces, axes=[axis])
    slot = tape.emit("concatenate", [tape.tensor(piece, offset) for piece in pieces], axis + offset)
    if any(piece.dtype != call.result.elements.dtype for piece in pieces):
        slot = call.cast_to_result(slot)
    if any_ragged(occupied[:-1]):
        # The padding of one piece now lies in front of the next: [a b . .][c d .] must become [a b c d . . .].
        lengths = [(per_sample(size), padded_length(size)) for size in occupied[:-1]]
        closed = tape.emit("close_gaps", slot, axis + offset, lengths, padded_length(shape[axis]))
        return tape.value(tape.either(closed, unpadded=slot), shape, offset, refillable=True)
    result = tape.value(slot, shape, offset, refillable=True)
    result = tape.by_position(result, *pieces, provided=not result.ragged([axis]))
    if all(piece.padding is PaddingContent.ZEROS or not piece.ragged() for piece in pieces):
        return replace(result, padding=PaddingContent.ZEROS)
    return result


@lowering_rule
def split(call: OpCall, x: Value, axis: int, lengths: Sequence[int]) -> list[Value]:
    """Consecutive pieces of a constant axis."""
    tape = call.tape
    offset = offset_for(x, axes=[axis])
    tape.require(sum(lengths) == x.shape[axis])
    parts = tape.emit("split", tape.tensor(x, offset), list(lengths), axis + offset)
    slots = tape.unpack(parts, len(lengths))
    pieces = []
    for slot, length in zip(slots, lengths):
        shape = list(x.shape)
        if length != shape[axis]:
            shape[axis] = length
        pieces.append(tape.by_position(tape.view(x, slot, shape, offset), x))
    return pieces


@lowering_rule
def unbind(call: OpCall, x: Value, axis: int) -> list[Value]:
    tape = call.tape
    offset = offset_for(x, axes=[axis])
    tape.require(not x.ragged([axis]))
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    slots = tape.unpack(tape.emit("unbind", tape.tensor(x, offset), axis + offset), len(call.results))
    return [tape.by_position(tape.view(x, slot, shape, offset), x) for slot in slots]


@lowering_rule
def pad(call: OpCall, x: Value, sides: Mapping[int, tuple[Dim, Dim]], mode: str, number: float = 0) -> Value:
    """Add elements before and after some axes. The mode is constant, reflect, replicate or circular."""
    tape = call.tape
    sides = {axis: pair for axis, pair in sides.items() if pair != (0, 0)}
    shape = list(x.shape)
    for axis, (before, after) in sides.items():
        _check_amount(tape, before, shape[axis], mode)
        _check_amount(tape, after, shape[axis], mode)
        shape[axis] = shape[axis] + before + after
        tape.require(tape.is_occupied(shape[axis]))
    offset = offset_for(x, axes=sides)

    # Where every sample starts at the same place, the padding that is already there serves as the new elements.
    aligned = []
    if mode == "constant":
        aligned = [axis for axis, (before, _) in sides.items() if not isinstance(before, Expr)]
    slot = tape.filled(x, offset, number, aligned)
    if aligned or not sides:
        extents = [(axis + offset, sides[axis][0], padded_length(shape[axis])) for axis in aligned]
        slot = tape.emit("extend", slot, extents, number)
    for axis in sorted(sides.keys() - aligned):
        tape.require(x.shape[axis] != 0)
        before, _ = sides[axis]
        lengths = per_sample(before), per_sample(x.shape[axis]), padded_length(shape[axis])
        slot = tape.emit("pad_each", slot, axis + offset, *lengths, mode, number)

    if mode != "constant" and sides and not any(map(any_ragged, sides.values())):
        amounts = [sides.get(axis, (0, 0)) for axis in range(min(sides), x.rank)]
        slot = tape.either(slot, unpadded=tape.emit("pad_alike", tape.tensor(x, offset), amounts, mode))
    return tape.value(slot, shape, offset, fresh=True)


def _check_amount(tape: Tape, amount: Dim, size: Dim, mode: str) -> None:
    """Guard against an amount that the framework would reject for an axis of this size."""
    if mode == "constant":
        tape.require(tape.at_least(amount, -size))
    else:
        tape.require(tape.at_least(amount, 0))
    if mode == "reflect":
        tape.require(tape.at_least(size - 1, amount))
    elif mode == "circular":
        tape.require(tape.at_least(size, amount))
