"""Views that add, remove, reorder or stretch axes."""

from collections.abc import Sequence
from dataclasses import replace

from anybatch._exact._kinds import Call, kind
from anybatch._exact._rules._lengths import checked_length, lead_for, smaller, with_unit
from anybatch._exact._steps import padded
from anybatch._exact._symbols import BATCH, UNIT, Dim, Expr
from anybatch._exact._tape import Value, form


@kind
def permute(call: Call, x: Value, order: Sequence[int]) -> Value:
    tape = call.tape
    lead = form(x) if order and order[0] == 0 else 1
    physical = [0, *(axis + lead for axis in order[1 - lead :])]
    slot = tape.emit("permute", tape.tensor(x, lead), physical)
    keeps_order = tuple(axis for axis in order if axis in x.ragged()) == x.ragged()
    return tape.by_position(
        tape.view(x, slot, [x.shape[axis] for axis in order], lead), x, provided=keeps_order
    )


@kind
def unsqueeze(call: Call, x: Value, axis: int) -> Value:
    tape, lead = call.tape, form(x, axes=[axis])
    slot = tape.emit("unsqueeze", tape.tensor(x, lead), axis + lead)
    return tape.by_position(
        tape.view(x, slot, [*x.shape[:axis], 1 if axis else UNIT, *x.shape[axis:]], lead), x
    )


@kind
def squeeze(call: Call, x: Value, among: Sequence[int]) -> Value:
    """Remove those of the given axes whose length is 1."""
    tape = call.tape
    axes = [axis for axis in among if tape.equal(x.shape[axis], 1)]
    x = tape.fixed(x, axes)
    lead = form(x, axes=axes)
    slot = tape.emit("squeeze", tape.tensor(x, lead), tuple(axis + lead for axis in axes))
    return tape.by_position(
        tape.view(x, slot, [n for axis, n in enumerate(x.shape) if axis not in axes], lead), x
    )


@kind
def expand(call: Call, x: Value, size: Sequence[Dim]) -> Value:
    """Stretch axes of length 1, and add axes at the front. A length of -1 keeps an axis as it is."""
    tape = call.tape
    own = [1] * (len(size) - x.rank) + list(x.shape)
    lengths = []
    for have, wanted in zip(own, size):
        keeps = wanted == -1 or (wanted == 1 == have and wanted is not BATCH)
        lengths.append(have if keeps else checked_length(tape, wanted))
    shape = with_unit(lengths)
    if x.shared:
        x = tape.view(x, tape.tensor(x, 1), x.shape, 1)
    x = tape.towards(x, shape)
    lead = lead_for(shape)
    slot = tape.emit("expand", tape.tensor(x, lead), [-1, *map(padded, shape[1 - lead :])])
    if any(isinstance(wanted, Expr) and have == 1 for have, wanted in zip(x.shape, shape)):
        return tape.value(slot, shape, lead)
    return tape.by_position(tape.view(x, slot, shape, lead), x)


@kind
def alias(call: Call, x: Value) -> Value:
    """Another view of each element: without its gradient, or its real part, or its parts along a new last axis."""
    tape, lead = call.tape, 1 if x.shared else x.lead
    shape = (*x.shape, *call.result.shape[x.rank :])
    view = tape.view(x, tape.emit(call.function, tape.tensor(x, lead)), shape, lead)
    return tape.by_position(replace(view, elements=call.result.elements), x)


@kind
def as_complex(call: Call, x: Value) -> Value:
    """Read the last axis as the two parts of complex numbers."""
    tape = call.tape
    x = tape.fixed(x, [-1])
    view = tape.view(x, tape.emit("as_complex", tape.tensor(x, 1)), x.shape[:-1], 1)
    return tape.by_position(replace(view, elements=call.result.elements), x)


@kind
def unfold(call: Call, x: Value, axis: int, size: int, step: int) -> Value:
    """Sliding windows along an axis. Their elements make a new last axis."""
    tape, lead = call.tape, form(x, axes=[axis])
    tape.require(tape.at_least(x.shape[axis], size))
    shape = [*x.shape, size]
    shape[axis] = (shape[axis] - size) // step + 1
    return tape.value(tape.emit("unfold", tape.tensor(x, lead), axis + lead, size, step), shape, lead)


@kind
def diagonal(call: Call, x: Value, offset: int, first: int, second: int) -> Value:
    """Replace two axes by one of their diagonals, as a new last axis."""
    tape, lead = call.tape, form(x, axes=[first, second])
    length = smaller(x.shape[first] + min(offset, 0), x.shape[second] - max(offset, 0))
    if not tape.at_least(length, 1):
        length = 0
    shape = [n for axis, n in enumerate(x.shape) if axis not in (first, second)] + [length]
    slot = tape.emit("diagonal", tape.tensor(x, lead), offset, first + lead, second + lead)
    slot = tape.emit("fit", slot, len(shape) - 1 + lead, padded(length))
    return tape.view(x, slot, shape, lead)
