"""Reading by tensors of indices. Indices in the padding become 0, and one that is outside its sample raises."""

from collections.abc import Sequence
from typing import Any

from anybatch._exact._ir import (
    BATCH,
    Expr,
    OpCall,
    Slot,
    Tape,
    Value,
    lowering_rule,
    offset_for,
    padded_length,
    per_sample,
)
from anybatch._exact._rules._lengths import without_axes


def _checked_indices(tape: Tape, index: Value, x: Value, axis: int, *, wraps: bool) -> Slot:
    """An index tensor for one axis of `x`, with offset 1 and on the device of `x`."""
    slot = tape.filled(index, 1, 0)
    size = x.shape[axis]
    tape.require(size != 0)
    if index.elements.device != x.elements.device:
        slot = tape.emit("convert", slot, x.elements.device, index.dtype)
    if isinstance(size, Expr) or not wraps:
        slot = tape.emit("indices_within", slot, per_sample(size), padded_length(size), wraps)
    return slot


@lowering_rule
def lookup(
    call: OpCall, x: Value, axes: Sequence[int], indices: Sequence[Value], *, wraps: bool = True
) -> Value:
    """Index some axes with tensors that broadcast together. With `wraps`, a negative index counts from the end.

    The axes of the indices replace the indexed ones if those are neighbours, and else come first.
    """
    tape = call.tape
    shape = tape.broadcast([index.shape for index in indices])
    slots = []
    for axis, index in zip(axes, indices):
        index = tape.broadcastable(tape.unshared(index), shape)
        slots.append(_checked_indices(tape, index, x, axis, wraps=wraps))
    are_neighbours = axes[-1] - axes[0] == len(axes) - 1
    position = axes[0] if are_neighbours else 0
    source = tape.operand(x, 1)
    slot = tape.emit("lookup", source, x.shared, list(axes), slots, position)
    kept = without_axes(x.shape, axes)
    return tape.value(slot, [*kept[:position], *shape, *kept[position:]], 1, elements=x.elements)


@lowering_rule
def gather(call: OpCall, x: Value, axis: int, index: Value) -> Value:
    """`take_along_axis`: each element of `index` picks one element of `x` along `axis`."""
    tape = call.tape
    tape.require(index.rank == x.rank)
    source = tape.tensor(x, 1)
    shape = list(index.shape)
    for other in range(x.rank):
        if other == axis:
            continue
        if x.shape[other] != index.shape[other]:
            tape.require(tape.at_least(x.shape[other], index.shape[other]))
            source = tape.emit("fit", source, other + 1, padded_length(index.shape[other]))
        elif x.shape[other] is BATCH:
            shape[other] = BATCH
    # Along a constant axis, the framework's own check of the indices serves.
    slot = _checked_indices(tape, index, x, axis, wraps=not x.ragged([axis]))
    return tape.value(tape.emit("gather", source, axis + 1, slot), shape, 1, fresh=True)


@lowering_rule
def embedding(call: OpCall, indices: Value, table: Value, **options: Any) -> Value:
    tape = call.tape
    offset = offset_for(indices)
    options = {name: tape.weight(option) for name, option in options.items()}
    slot = tape.emit(call.function, tape.filled(indices, offset, 0), tape.weight(table), **options)
    result = tape.value(slot, [*indices.shape, *table.shape[1:]], offset, refillable=True, bounded=True)
    return tape.by_position(result, indices)


@lowering_rule
def one_hot(call: OpCall, indices: Value, classes: int) -> Value:
    tape = call.tape
    offset = offset_for(indices)
    slot = tape.emit(call.function, tape.filled(indices, offset, 0), classes)
    return tape.value(slot, [*indices.shape, classes], offset, fresh=True)
