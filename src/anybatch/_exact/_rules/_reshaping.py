"""Reshaping. Where ragged axes merge or split, the real elements move so that the padding stays at the end."""

from collections.abc import Sequence

from anybatch._exact._ir import (
    BATCH,
    ROWS,
    Call,
    Dim,
    Expr,
    Value,
    padded,
    per_sample,
    product,
    register_rule,
)
from anybatch._exact._rules._axes import expand
from anybatch._exact._rules._lengths import offset_for_shape, with_unit

AxisGroup = tuple[list[Dim], list[Dim]]
"""Neighbouring axes before a reshape, and the axes that hold the same elements after it."""


@register_rule
def reshape(call: Call, x: Value, size: Sequence[Dim]) -> Value:
    """One length may be -1, and then takes what the others leave."""
    tape, target, total = call.tape, list(size), product(x.shape)
    tape.require(total != 0)
    inferred = None
    for axis, length in enumerate(size):
        if not tape.is_occupied(length):
            tape.require(inferred is None and tape.equal(length, -1))
            inferred = axis
    if inferred is not None:
        target[inferred] = total // product(target[:inferred] + target[inferred + 1 :])
    tape.require(tape.equal(product(target), total))
    shape = with_unit(_with_batch(x.shape, target, inferred))
    offset = offset_for_shape(shape)
    slot = tape.tensor(x, 1 if x.shared else x.lead)
    groups = _groups([n for n in x.shape if n != 1], [n for n in shape if n != 1])
    physical = [ROWS, *map(padded, shape[1 - offset :])]
    keeps_positions = _around_positions(x.shape) == _around_positions(shape) is not None
    if all(map(_stays, groups)):
        view = tape.view(x, tape.emit("reshape", slot, physical), shape, offset)
        return tape.by_position(view, x, provided=keeps_positions)
    as_it_lies = tape.emit("reshape", slot, physical)
    slot = tape.emit("merge_axes", slot, [[*map(padded, before)] for before, _ in groups])
    for axis, group in enumerate(groups, start=1):
        if not _stays(group):
            layouts = [[(per_sample(n), padded(n)) for n in axes] for axes in group]
            slot = tape.emit("reflatten", slot, axis, *layouts)
    slot = tape.either(tape.emit("reshape", slot, physical), unpadded=as_it_lies)
    return tape.by_position(tape.value(slot, shape, offset, elements=x.elements), x, provided=keeps_positions)


def _around_positions(shape: Sequence[Dim]) -> tuple[Dim, Dim] | None:
    """How many elements lie before the ragged axes and after them, if those are neighbours."""
    lengths = [length for length in shape if length != 1]
    ragged = [axis for axis, length in enumerate(lengths) if isinstance(length, Expr)]
    if not ragged or ragged[-1] - ragged[0] >= len(ragged):
        return None
    return product(lengths[: ragged[0]]), product(lengths[ragged[-1] + 1 :])


def _with_batch(before: Sequence[Dim], after: list[Dim], inferred: int | None) -> list[Dim]:
    """Hand the batch axis on to an axis of length 1 that has the same elements in front of it."""
    sources = [axis for axis, length in enumerate(before) if length is BATCH]
    if not sources or any(length is BATCH for length in after):
        return after
    in_front = product(before[: sources[0]])
    places = [axis for axis, length in enumerate(after) if length == 1 and product(after[:axis]) == in_front]
    if not places:
        return after
    place = inferred if inferred is not None and inferred in places else places[0]
    return [*after[:place], BATCH, *after[place + 1 :]]


def _groups(before: list[Dim], after: list[Dim]) -> list[AxisGroup]:
    for i in range(1, len(before)):
        for j in range(1, len(after)):
            if product(before[:i]) == product(after[:j]) or product(before[i:]) == product(after[j:]):
                return [(before[:i], after[:j]), *_groups(before[i:], after[j:])]
    return [(before, after)]


def _stays(group: AxisGroup) -> bool:
    """Whether a plain reshape is right: only the outermost axis is ragged, before and after."""
    before, after = group
    return product(before) == product(after) and not any(isinstance(n, Expr) for n in before[1:] + after[1:])


@register_rule
def tile(call: Call, x: Value, counts: Sequence[Dim]) -> Value:
    """Repeat the whole of each axis. Counts and axes are matched from the end."""
    tape = call.tape
    counts = [1] * (x.rank - len(counts)) + list(counts)
    own = [1] * (len(counts) - x.rank) + list(x.shape)
    apart: list[Dim] = []
    stretched: list[Dim] = []
    shape: list[Dim] = []
    for count, length in zip(counts, own):
        tape.require(tape.at_least(count, 1))
        apart += [1, length]
        stretched += [count, length]
        if count is BATCH and length == 1:
            shape.append(BATCH)
        else:
            shape.append(length if count == 1 else count * length)
    tiled = reshape(call, expand(call, reshape(call, x, apart), stretched), shape)
    slot = tape.emit("convert", tiled.slot, x.elements.device, x.dtype, True)
    return tape.value(slot, with_unit(shape), tiled.lead, fresh=True)
