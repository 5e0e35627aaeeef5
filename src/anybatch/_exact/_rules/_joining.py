"""Concatenating, splitting and padding."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from anybatch._exact._ir import Call, Dim, Expr, Padding, Value, form, padded, per_sample, register_rule


@register_rule
def concatenate(call: Call, pieces: Sequence[Value], axis: int) -> Value:
    tape = call.tape
    shape = [tape.common(dims) for dims in zip(*(piece.shape for piece in pieces))]
    pieces = [tape.conform(piece, [*shape[:axis], piece.shape[axis], *shape[axis + 1 :]]) for piece in pieces]
    sizes = [piece.shape[axis] for piece in pieces]
    occupied = [size for size in sizes if size != 0]
    shape[axis] = occupied[0] if len(occupied) == 1 else sum(sizes)
    offset = form(*pieces, axes=[axis])
    slot = tape.emit("concatenate", [tape.tensor(piece, offset) for piece in pieces], axis + offset)
    if any(piece.dtype != call.result.elements.dtype for piece in pieces):
        slot = call.typed(slot)
    if any(isinstance(size, Expr) for size in occupied[:-1]):
        rooms = [(per_sample(size), padded(size)) for size in occupied[:-1]]
        closed = tape.emit("close_gaps", slot, axis + offset, rooms, padded(shape[axis]))
        return tape.value(tape.either(closed, unpadded=slot), shape, offset, refillable=True)
    result = tape.value(slot, shape, offset, refillable=True)
    result = tape.by_position(result, *pieces, provided=not result.ragged([axis]))
    if all(piece.padding is Padding.ZEROS or not piece.ragged() for piece in pieces):
        return replace(result, padding=Padding.ZEROS)
    return result


@register_rule
def split(call: Call, x: Value, axis: int, lengths: Sequence[int]) -> list[Value]:
    """Consecutive pieces of a constant axis."""
    tape, offset = call.tape, form(x, axes=[axis])
    tape.require(sum(lengths) == x.shape[axis])
    slots = tape.unpack(
        tape.emit("split", tape.tensor(x, offset), list(lengths), axis + offset), len(lengths)
    )
    pieces = []
    for slot, length in zip(slots, lengths):
        shape = list(x.shape)
        if length != shape[axis]:
            shape[axis] = length
        pieces.append(tape.by_position(tape.view(x, slot, shape, offset), x))
    return pieces


@register_rule
def unbind(call: Call, x: Value, axis: int) -> list[Value]:
    tape, offset = call.tape, form(x, axes=[axis])
    tape.require(not x.ragged([axis]))
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    slots = tape.unpack(tape.emit("unbind", tape.tensor(x, offset), axis + offset), len(call.results))
    return [tape.by_position(tape.view(x, slot, shape, offset), x) for slot in slots]


@register_rule
def pad(call: Call, x: Value, sides: Mapping[int, tuple[Dim, Dim]], mode: str, number: float = 0) -> Value:
    """Add elements before and after some axes. The mode is constant, reflect, replicate or circular."""
    tape, shape = call.tape, list(x.shape)
    sides = {axis: pair for axis, pair in sides.items() if pair != (0, 0)}
    for axis, (before, after) in sides.items():
        size = shape[axis]
        for amount in (before, after):
            tape.require(tape.at_least(amount, -size if mode == "constant" else 0))
            if mode in ("reflect", "circular"):
                tape.require(tape.at_least(size - 1 if mode == "reflect" else size, amount))
        shape[axis] = size + before + after
        tape.require(tape.is_occupied(shape[axis]))
    offset = form(x, axes=sides)
    # Where every sample starts at the same place, the padding that is already there serves as the new elements.
    plain = [axis for axis in sides if mode == "constant" and not isinstance(sides[axis][0], Expr)]
    slot = tape.filled(x, offset, number, plain)
    if plain or not sides:
        extents = [(axis + offset, sides[axis][0], padded(shape[axis])) for axis in plain]
        slot = tape.emit("extend", slot, extents, number)
    for axis in sorted(sides.keys() - plain):
        tape.require(x.shape[axis] != 0)
        extent = per_sample(sides[axis][0]), per_sample(x.shape[axis]), padded(shape[axis])
        slot = tape.emit("pad_each", slot, axis + offset, *extent, mode, number)
    if mode != "constant" and sides and all(isinstance(n, int) for pair in sides.values() for n in pair):
        amounts = [sides.get(axis, (0, 0)) for axis in range(min(sides), x.rank)]
        slot = tape.either(slot, unpadded=tape.emit("pad_alike", tape.tensor(x, offset), amounts, mode))
    return tape.value(slot, shape, offset, fresh=True)
