"""Writing through tensors of indices, and through masks.

The padding of an index must write nothing, yet any place that it names is some sample's own. So the kernels give
the target one spare place, send the padding there, and drop it afterwards:

    target [a b c .] spare      index [2 0 .] -> [2 0 4]

An index outside its own sample is sent beyond the spare place, where it raises as it would alone.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from anybatch._exact._ir import Call, Dim, Slot, Tape, Value, padded, per_sample, register_rule

Writing = Literal["replace", "add", "fill", "multiply", "min", "max"]


def _region(tape: Tape, like: Value, shape: Sequence[Dim]) -> Slot | None:
    """Where a tensor of this shape, on the device of `like`, is real. None if that is everywhere."""
    shaped = replace(like, shape=tuple(shape))
    if not shaped.ragged():
        return None
    return tape.region(shaped, 1, shaped.ragged())


@register_rule
def scatter(
    call: Call, x: Value, axis: int, index: Value, source: Any, reduction: str | None, include_self: bool
) -> Value:
    """Each element of `source`, a tensor or a number, goes to the place along `axis` that `index` names."""
    tape = call.tape
    tape.require(index.rank == x.rank)
    for other in range(x.rank):
        if other != axis:
            tape.require(tape.at_least(x.shape[other], index.shape[other]))
    if isinstance(source, Value):
        tape.require(source.rank == x.rank)
        for have, need in zip(source.shape, index.shape):
            tape.require(tape.at_least(have, need))
        source = tape.tensor(source, 1)
    where = _region(tape, x, index.shape)
    operands = (
        tape.tensor(x, 1),
        axis + 1,
        per_sample(x.shape[axis]),
        tape.tensor(index, 1),
        where,
        per_sample(source),
    )
    return tape.value(tape.emit("scatter", *operands, reduction, include_self), x.shape, 1)


@register_rule
def put(
    call: Call,
    x: Value,
    axis: int,
    indices: Sequence[Value],
    values: Any,
    writing: Writing,
    *,
    general: bool = True,
) -> Value:
    """Write whole slices of `x`, which `indices` name along the axes from `axis` on.

    If `general`, negative indices count from the end and `values` broadcast. To "fill" is to write one number.
    """
    tape = call.tape
    indexed = x.shape[axis : axis + len(indices)]
    picks = tape.broadcast([index.shape for index in indices])
    shape = (*x.shape[:axis], *picks, *x.shape[axis + len(indices) :])
    if isinstance(values, Value):
        tape.require(values.rank <= len(shape) if general else values.rank == len(shape))
        values = tape.towards(values, shape) if general else tape.conform(values, shape)
        values = values.slot if values.shared else tape.tensor(values, 1)
    slots = []
    for index in indices:
        index = tape.towards(index, picks)
        slots.append(index.slot if index.shared else tape.tensor(index, 1))
    places = slots, [*map(per_sample, indexed)], [*map(padded, picks)], _region(tape, x, picks), general
    slot = tape.emit("put", tape.tensor(x, 1), axis + 1, *places, per_sample(values), writing)
    return tape.value(slot, x.shape, 1)


@register_rule
def masked_scatter(call: Call, x: Value, mask: Value, source: Value) -> Value:
    """The elements of a one-dimensional `source` go, in order, to where `mask` is true."""
    tape = call.tape
    shape = x.shape if call.writes else tape.broadcast([x.shape, mask.shape])
    tape.require(source.rank == 1 and mask.rank <= len(shape))
    slots = []
    for operand in (x, mask):
        operand = tape.towards(operand, shape)
        slots.append(operand.slot if operand.shared else tape.tensor(operand, 1))
    lengths = [*map(padded, shape)]
    size = source.shape[0]
    slot = tape.emit(
        "masked_scatter", *slots, lengths, _region(tape, x, shape), tape.tensor(source, 1), per_sample(size)
    )
    return tape.value(slot, shape, 1)
