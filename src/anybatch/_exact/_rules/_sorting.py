"""Sorting, and the largest or smallest elements.

No fill is sure to sort after all real elements, which may be infinite or NaN themselves. So along a ragged axis the
kernel finds the order of the real elements alone, and the values are gathered by it.
"""

from anybatch._exact._ir import (
    FRAME,
    Dim,
    Expr,
    OpCall,
    Slot,
    Value,
    host_key,
    lowering_rule,
    offset_for,
    padded_length,
    per_sample,
)
from anybatch._exact._rules._lengths import checked_count


@lowering_rule
def sort(call: OpCall, x: Value, axis: int, descending: bool, stable: bool) -> list[Value]:
    """The sorted values and their indices, or the indices alone if the function has one result."""
    tape = call.tape
    offset = offset_for(x, axes=[axis])
    source = tape.tensor(x, offset)
    if x.ragged([axis]):
        slot = tape.emit("ragged_sort", source, axis + offset, per_sample(x.shape[axis]), descending)
    else:
        slot = tape.emit("sort", source, axis + offset, descending, stable)
    return _results(call, slot, list(x.shape), offset)


@lowering_rule
def top(call: OpCall, x: Value, axis: int, count: Dim, largest: bool, ordered: bool) -> list[Value]:
    """The `count` largest or smallest values, and their indices."""
    tape = call.tape
    size = x.shape[axis]
    tape.require(tape.at_least(size, count))
    count = checked_count(tape, count)
    offset = offset_for(x, axes=[axis])
    source = tape.tensor(x, offset)
    if isinstance(size, Expr) or isinstance(count, Expr):
        keys = [host_key(size), host_key(count)]
        lengths = per_sample(size), padded_length(count), FRAME, keys
        slot = tape.emit("ragged_top", source, axis + offset, *lengths, largest, ordered)
    else:
        slot = tape.emit("top", source, axis + offset, count, largest, ordered)
    shape = list(x.shape)
    if count != size:
        shape[axis] = count
    return _results(call, slot, shape, offset)


def _results(call: OpCall, slot: Slot, shape: list[Dim], offset: int) -> list[Value]:
    parts = call.tape.unpack(slot, 2)[-len(call.results) :]
    results = []
    for part, outcome in zip(parts, call.results):
        results.append(call.tape.value(part, shape, offset, elements=outcome.elements))
    return results
