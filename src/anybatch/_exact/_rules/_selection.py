"""Finding and counting elements by their values. The padding is given a value that is never found."""

from anybatch._exact._ir import Dim, OpCall, Value, lowering_rule, padded_length
from anybatch._exact._rules._lengths import checked_count


@lowering_rule
def nonzero(call: OpCall, x: Value, count: Dim, fill: int) -> Value:
    """The coordinates of the first `count` elements that are not zero, and then `fill`."""
    tape = call.tape
    tape.require(x.rank > 0)
    count = checked_count(tape, count)
    slot = tape.emit("nonzero", tape.filled(x, 1, 0), padded_length(count), fill)
    return tape.value(slot, [count, x.rank], 1)


@lowering_rule
def histogram(call: OpCall, x: Value, bins: int, low: float, high: float) -> Value:
    """Counts in equal bins from `low` to `high`, or over each sample's own range if those are equal."""
    tape = call.tape
    tape.require(0 not in x.shape)
    where = tape.region_if_ragged(x, 1)
    return tape.value(tape.emit("histogram", tape.tensor(x, 1), where, bins, low, high), [bins], 1)
