"""Reshaping. Where ragged axes merge or split, the real elements move so that the padding stays at the end.

Flattening an image of 2 by 2 that is padded to 2 by 3 would leave padding between its rows:

    a b .       a plain reshape    a b . c d .
    c d .       this rule          a b c d . .

The old and the new axes are matched in groups that hold the same elements. Only a group with a ragged axis after its
first has to move. If there is none, the result is a view.
"""

from collections.abc import Sequence

from anybatch._exact._ir import (
    BATCH,
    ROWS,
    Dim,
    Expr,
    OpCall,
    Tape,
    Value,
    lowering_rule,
    padded_length,
    per_sample,
    product,
)
from anybatch._exact._rules._axes import expand
from anybatch._exact._rules._lengths import any_ragged, offset_for_shape, with_length, with_unit, without_axes

AxisGroup = tuple[list[Dim], list[Dim]]
"""Neighbouring axes before a reshape, and the axes that hold the same elements after it."""


@lowering_rule
def reshape(call: OpCall, x: Value, size: Sequence[Dim]) -> Value:
    """One length may be -1, and then takes what the others leave."""
    tape = call.tape
    shape = _target_shape(tape, x, size)
    offset = offset_for_shape(shape)
    slot = tape.tensor(x, x.natural_offset)
    groups = _axis_groups(_without_ones(x.shape), _without_ones(shape))
    physical = [ROWS, *map(padded_length, shape[1 - offset :])]
    around = _around_positions(x.shape)
    keeps_positions = around is not None and around == _around_positions(shape)
    unpadded = tape.emit("reshape", slot, physical)
    if all(map(_is_plain_reshape, groups)):
        return tape.by_position(tape.view(x, unpadded, shape, offset), x, provided=keeps_positions)

    slot = tape.emit("merge_axes", slot, [list(map(padded_length, before)) for before, _ in groups])
    for axis, group in enumerate(groups, start=1):
        if not _is_plain_reshape(group):
            before, after = group
            slot = tape.emit("reflatten", slot, axis, _axis_lengths(before), _axis_lengths(after))
    slot = tape.either(tape.emit("reshape", slot, physical), unpadded=unpadded)
    result = tape.value(slot, shape, offset, elements=x.elements)
    return tape.by_position(result, x, provided=keeps_positions)


def _target_shape(tape: Tape, x: Value, size: Sequence[Dim]) -> tuple[Dim, ...]:
    """The new shape, with a length in place of -1, and with the marker of the batch axis carried over."""
    total = product(x.shape)
    tape.require(total != 0)
    inferred = None
    for axis, length in enumerate(size):
        if not tape.is_occupied(length):
            tape.require(inferred is None and tape.equal(length, -1))
            inferred = axis
    target = list(size)
    if inferred is not None:
        target[inferred] = total // product(without_axes(target, [inferred]))
    tape.require(tape.equal(product(target), total))
    return with_unit(_with_batch(x.shape, target, inferred))


def _without_ones(shape: Sequence[Dim]) -> list[Dim]:
    return [length for length in shape if length != 1]


def _axis_lengths(lengths: Sequence[Dim]) -> list[tuple[object, object]]:
    return [(per_sample(length), padded_length(length)) for length in lengths]


def _around_positions(shape: Sequence[Dim]) -> tuple[Dim, Dim] | None:
    """How many elements lie before the ragged axes and after them, if those are neighbours."""
    lengths = _without_ones(shape)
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
    candidates = []
    for axis, length in enumerate(after):
        if length == 1 and product(after[:axis]) == in_front:
            candidates.append(axis)
    if not candidates:
        return after
    if inferred is not None and inferred in candidates:
        return with_length(after, inferred, BATCH)
    return with_length(after, candidates[0], BATCH)


def _axis_groups(before: list[Dim], after: list[Dim]) -> list[AxisGroup]:
    """Cut both shapes wherever they have the same number of elements on one side."""
    for i in range(1, len(before)):
        for j in range(1, len(after)):
            if product(before[:i]) == product(after[:j]) or product(before[i:]) == product(after[j:]):
                return [(before[:i], after[:j]), *_axis_groups(before[i:], after[j:])]
    return [(before, after)]


def _is_plain_reshape(group: AxisGroup) -> bool:
    """Whether a plain reshape is right: only the outermost axis is ragged, before and after."""
    before, after = group
    return product(before) == product(after) and not any_ragged(before[1:] + after[1:])


@lowering_rule
def tile(call: OpCall, x: Value, counts: Sequence[Dim]) -> Value:
    """Repeat the whole of each axis. Counts and axes are matched from the end."""
    tape = call.tape
    counts = [1] * (x.rank - len(counts)) + list(counts)
    own = [1] * (len(counts) - x.rank) + list(x.shape)
    interleaved: list[Dim] = []
    stretched: list[Dim] = []
    shape: list[Dim] = []
    for count, length in zip(counts, own):
        tape.require(tape.at_least(count, 1))
        interleaved += [1, length]
        stretched += [count, length]
        if count is BATCH and length == 1:
            shape.append(BATCH)
        elif count == 1:
            shape.append(length)
        else:
            shape.append(count * length)
    # [h, w] -> [1, h, 1, w] -> [m, h, n, w] -> [m * h, n * w]
    expanded = expand(call, reshape(call, x, interleaved), stretched)
    tiled = reshape(call, expanded, shape)
    # The result must be a copy even if every count is 1.
    slot = tape.emit("convert", tiled.slot, x.elements.device, x.dtype, True)
    return tape.value(slot, with_unit(shape), tiled.axis_offset, fresh=True)
