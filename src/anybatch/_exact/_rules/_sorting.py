"""Sorting, and the largest or smallest elements.

No fill is sure to sort after all real elements, which may be infinite or NaN themselves. So along a ragged axis the
kernel finds the order of the real elements alone, and the values are gathered by it.
"""

from anybatch._exact._kinds import Call, kind
from anybatch._exact._steps import FRAME, Key, Slot, each, padded
from anybatch._exact._symbols import Dim, Expr
from anybatch._exact._tape import Value, form


@kind
def sort(call: Call, x: Value, axis: int, descending: bool, stable: bool) -> list[Value]:
    """The sorted values and their places, or the places alone if the function has one result."""
    tape = call.tape
    lead = form(x, axes=[axis])
    source = tape.tensor(x, lead)
    if x.ragged([axis]):
        slot = tape.emit("ragged_sort", source, axis + lead, each(x.shape[axis]), descending)
    else:
        slot = tape.emit("sort", source, axis + lead, descending, stable)
    return _results(call, slot, list(x.shape), lead)


@kind
def top(call: Call, x: Value, axis: int, count: Dim, largest: bool, ordered: bool) -> list[Value]:
    """The `count` largest or smallest values, and their places."""
    tape, size = call.tape, x.shape[axis]
    tape.require(tape.at_least(size, count))
    if not tape.at_least(count, 1):
        tape.require(tape.equal(count, 0))
        count = 0
    lead = form(x, axes=[axis])
    source = tape.tensor(x, lead)
    if isinstance(size, Expr) or isinstance(count, Expr):
        keys = [Key(n) if isinstance(n, Expr) else None for n in (size, count)]
        lengths = each(size), padded(count), FRAME, keys
        slot = tape.emit("ragged_top", source, axis + lead, *lengths, largest, ordered)
    else:
        slot = tape.emit("top", source, axis + lead, count, largest, ordered)
    shape = list(x.shape)
    if count != size:
        shape[axis] = count
    return _results(call, slot, shape, lead)


def _results(call: Call, slot: Slot, shape: list[Dim], lead: int) -> list[Value]:
    parts = call.tape.unpack(slot, 2)[-len(call.results) :]
    results = []
    for part, outcome in zip(parts, call.results):
        results.append(call.tape.value(part, shape, lead, elements=outcome.elements))
    return results
