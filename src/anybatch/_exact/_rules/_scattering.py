"""Writing through tensors of indices, and through masks.

The padding of an index must write nothing, yet any place that it names is some sample's own. So the kernels give
the target one spare place, send the padding there, and drop it afterwards:

    target [a b c .] spare      index [2 0 .] -> [2 0 4]

An index outside its own sample is sent beyond the spare place, where it raises as it would alone.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from anybatch._exact._ir import Dim, OpCall, Slot, Tape, Value, lowering_rule, padded_length, per_sample

Writing = Literal["replace", "add", "fill", "multiply", "min", "max"]


def _region(tape: Tape, like: Value, shape: Sequence[Dim]) -> Slot | None:
    """Where a tensor of this shape, on the device of `like`, is real. None if that is everywhere."""
    return tape.region_if_ragged(replace(like, shape=tuple(shape)), 1)


@lowering_rule
def scatter(
    call: OpCall, x: Value, axis: int, index: Value, source: object, reduction: str | None, include_self: bool
) -> Value:
    """Each element of `source`, a tensor or a number, goes to the place along `axis` that `index` names."""
    tape = call.tape
    tape.require(index.rank == x.rank)
    for other in range(x.rank):
        if other != axis:
            tape.require(tape.at_least(x.shape[other], index.shape[other]))
    if isinstance(source, Value):
        tape.require(source.rank == x.rank)
        for length, needed in zip(source.shape, index.shape):
            tape.require(tape.at_least(length, needed))
        source = tape.tensor(source, 1)
    where = _region(tape, x, index.shape)
    target = tape.tensor(x, 1)
    indices = tape.tensor(index, 1)
    size = per_sample(x.shape[axis])
    slot = tape.emit(
        "scatter", target, axis + 1, size, indices, where, per_sample(source), reduction, include_self
    )
    return tape.value(slot, x.shape, 1)


@lowering_rule
def put(
    call: OpCall,
    x: Value,
    axis: int,
    indices: Sequence[Value],
    values: object,
    writing: Writing,
    *,
    general: bool = True,
) -> Value:
    """Write whole slices of `x`, which `indices` name along the axes from `axis` on.

    If `general`, negative indices count from the end and `values` broadcast. To "fill" is to write one number.
    """
    tape = call.tape
    indexed = x.shape[axis : axis + len(indices)]
    index_shape = tape.broadcast([index.shape for index in indices])
    shape = (*x.shape[:axis], *index_shape, *x.shape[axis + len(indices) :])
    if isinstance(values, Value):
        if general:
            tape.require(values.rank <= len(shape))
            values = tape.broadcastable(values, shape)
        else:
            tape.require(values.rank == len(shape))
            values = tape.conform(values, shape)
        values = tape.operand(values, 1)
    slots = [tape.operand(tape.broadcastable(index, index_shape), 1) for index in indices]
    sizes = [per_sample(size) for size in indexed]
    lengths = [padded_length(length) for length in index_shape]
    where = _region(tape, x, index_shape)
    target = tape.tensor(x, 1)
    slot = tape.emit(
        "put", target, axis + 1, slots, sizes, lengths, where, general, per_sample(values), writing
    )
    return tape.value(slot, x.shape, 1)


@lowering_rule
def masked_scatter(call: OpCall, x: Value, mask: Value, source: Value) -> Value:
    """The elements of a one-dimensional `source` go, in order, to where `mask` is true."""
    tape = call.tape
    shape = x.shape if call.writes else tape.broadcast([x.shape, mask.shape])
    tape.require(source.rank == 1 and mask.rank <= len(shape))
    slots = [tape.operand(tape.broadcastable(operand, shape), 1) for operand in (x, mask)]
    lengths = [*map(padded_length, shape)]
    size = source.shape[0]
    slot = tape.emit(
        "masked_scatter", *slots, lengths, _region(tape, x, shape), tape.tensor(source, 1), per_sample(size)
    )
    return tape.value(slot, shape, 1)
