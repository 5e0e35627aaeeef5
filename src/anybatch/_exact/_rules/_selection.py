"""Finding and counting elements by their values. The padding is given a value that is never found."""

from anybatch._exact._ir import Call, Dim, Value, padded, register_rule


@register_rule
def nonzero(call: Call, x: Value, count: Dim, fill: int) -> Value:
    """The coordinates of the first `count` elements that are not zero, and then `fill`."""
    tape = call.tape
    tape.require(x.rank > 0)
    if not tape.at_least(count, 1):
        tape.require(tape.equal(count, 0))
        count = 0
    slot = tape.emit("nonzero", tape.filled(x, 1, 0), padded(count), fill)
    return tape.value(slot, [count, x.rank], 1)


@register_rule
def histogram(call: Call, x: Value, bins: int, low: float, high: float) -> Value:
    """Counts in equal bins from `low` to `high`, or over each sample's own range if those are equal."""
    tape = call.tape
    tape.require(0 not in x.shape)
    where = tape.region(x, 1, x.ragged()) if x.ragged() else None
    return tape.value(tape.emit("histogram", tape.tensor(x, 1), where, bins, low, high), [bins], 1)
