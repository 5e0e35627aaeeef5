"""Views that add, remove, reorder or stretch axes."""

from collections.abc import Sequence
from dataclasses import replace

from anybatch._exact._ir import (
    BATCH,
    UNIT,
    Dim,
    Expr,
    OpCall,
    Value,
    lowering_rule,
    offset_for,
    padded_length,
)
from anybatch._exact._rules._lengths import checked_length, offset_for_shape, smaller, with_unit, without_axes


@lowering_rule
def permute(call: OpCall, x: Value, order: Sequence[int]) -> Value:
    tape = call.tape
    keeps_first = bool(order) and order[0] == 0
    offset = offset_for(x) if keeps_first else 1
    physical_order = [axis + offset for axis in order]
    if offset:
        physical_order.insert(0, 0)
    slot = tape.emit("permute", tape.tensor(x, offset), physical_order)
    result = tape.view(x, slot, [x.shape[axis] for axis in order], offset)
    ragged_order = tuple(axis for axis in order if axis in x.ragged())
    return tape.by_position(result, x, provided=ragged_order == x.ragged())


@lowering_rule
def unsqueeze(call: OpCall, x: Value, axis: int) -> Value:
    tape = call.tape
    offset = offset_for(x, axes=[axis])
    slot = tape.emit("unsqueeze", tape.tensor(x, offset), axis + offset)
    shape = list(x.shape)
    shape.insert(axis, UNIT if axis == 0 else 1)
    return tape.by_position(tape.view(x, slot, shape, offset), x)


@lowering_rule
def squeeze(call: OpCall, x: Value, among: Sequence[int]) -> Value:
    """Remove those of the given axes whose length is 1."""
    tape = call.tape
    axes = [axis for axis in among if tape.equal(x.shape[axis], 1)]
    x = tape.fixed(x, axes)
    offset = offset_for(x, axes=axes)
    slot = tape.emit("squeeze", tape.tensor(x, offset), tuple(axis + offset for axis in axes))
    return tape.by_position(tape.view(x, slot, without_axes(x.shape, axes), offset), x)


@lowering_rule
def expand(call: OpCall, x: Value, size: Sequence[Dim]) -> Value:
    """Stretch axes of length 1, and add axes at the front. A length of -1 keeps an axis as it is."""
    tape = call.tape
    own = [1] * (len(size) - x.rank) + list(x.shape)
    lengths = []
    for length, wanted in zip(own, size):
        # A plain 1 must not replace the marker of the batch axis.
        stays_one = wanted == 1 and length == 1 and wanted is not BATCH
        if wanted == -1 or stays_one:
            lengths.append(length)
        else:
            lengths.append(checked_length(tape, wanted))
    shape = with_unit(lengths)
    x = tape.broadcastable(tape.unshared(x), shape)
    offset = offset_for_shape(shape)
    slot = tape.emit("expand", tape.tensor(x, offset), [-1, *map(padded_length, shape[1 - offset :])])
    # An axis that is stretched to a ragged length repeats real elements in its padding.
    if any(isinstance(wanted, Expr) and length == 1 for length, wanted in zip(x.shape, shape)):
        return tape.value(slot, shape, offset)
    return tape.by_position(tape.view(x, slot, shape, offset), x)


@lowering_rule
def alias(call: OpCall, x: Value) -> Value:
    """Another view of each element: without its gradient, or its real part, or its parts along a new last axis."""
    tape = call.tape
    offset = x.natural_offset
    shape = (*x.shape, *call.result.shape[x.rank :])
    view = tape.view(x, tape.emit(call.function, tape.tensor(x, offset)), shape, offset)
    return tape.by_position(replace(view, elements=call.result.elements), x)


@lowering_rule
def as_complex(call: OpCall, x: Value) -> Value:
    """Read the last axis as the two parts of complex numbers."""
    tape = call.tape
    x = tape.fixed(x, [-1])
    view = tape.view(x, tape.emit("as_complex", tape.tensor(x, 1)), x.shape[:-1], 1)
    return tape.by_position(replace(view, elements=call.result.elements), x)


@lowering_rule
def unfold(call: OpCall, x: Value, axis: int, size: int, step: int) -> Value:
    """Sliding windows along an axis. Their elements make a new last axis."""
    tape = call.tape
    offset = offset_for(x, axes=[axis])
    tape.require(tape.at_least(x.shape[axis], size))
    shape = [*x.shape, size]
    shape[axis] = (shape[axis] - size) // step + 1
    return tape.value(tape.emit("unfold", tape.tensor(x, offset), axis + offset, size, step), shape, offset)


@lowering_rule
def diagonal(call: OpCall, x: Value, diagonal_index: int, first: int, second: int) -> Value:
    """Replace two axes by one of their diagonals, as a new last axis."""
    tape = call.tape
    offset = offset_for(x, axes=[first, second])
    length = smaller(x.shape[first] + min(diagonal_index, 0), x.shape[second] - max(diagonal_index, 0))
    if not tape.at_least(length, 1):
        length = 0
    shape = [*without_axes(x.shape, (first, second)), length]
    slot = tape.emit("diagonal", tape.tensor(x, offset), diagonal_index, first + offset, second + offset)
    slot = tape.emit("fit", slot, len(shape) - 1 + offset, padded_length(length))
    return tape.view(x, slot, shape, offset)
