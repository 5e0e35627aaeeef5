"""Functions of which nothing is known, except that they treat each place along some first axes alone."""

from collections.abc import Sequence

from anybatch._exact._ir import Dim, OpCall, Slot, Tape, Value, lowering_rule, padded_length


@lowering_rule
def each_position(
    call: OpCall, operands: Sequence[Value], outer: int, inner_shapes: Sequence[Sequence[Dim]], *args: object
) -> list[Value]:
    """`function(tensors, shapes, *args)`, which gives a list of results with the physical `shapes`.

    The operands agree in their first `outer` axes, and only those may be ragged. The function sees the samples'
    axis in front of these. Each result has them too, and then its entry of `inner_shapes`.
    """
    tape = call.tape
    common = [tape.common(dims) for dims in zip(*(x.shape[:outer] for x in operands))]
    tensors = []
    for x in operands:
        tape.require(not x.ragged(range(outer, x.rank)))
        x = tape.conform(x, [*common, *x.shape[outer:]])
        tensors.append(with_first_repeated(tape, x, x.ragged()))
    shapes = [[*common, *inner] for inner in inner_shapes]
    physical = [list(map(padded_length, shape)) for shape in shapes]
    slot = tape.emit(call.function, tensors, physical, *map(tape.weight, args))
    results = []
    for part, shape, outcome in zip(tape.unpack(slot, len(shapes)), shapes, call.results):
        results.append(tape.value(part, shape, 1, bounded=False, elements=outcome.elements))
    return results


def with_first_repeated(tape: Tape, x: Value, axes: Sequence[int]) -> Slot:
    """The physical tensor of offset 1, with the first elements along these ragged axes in their padding.

    No number is safe for every function, but what it accepts in a sample's first place it accepts anywhere.
    """
    slot = tape.tensor(x, 1)
    if not axes:
        return slot
    where = tape.region(x, 1, axes)
    return tape.emit("repeat_first", slot, where, [axis + 1 for axis in axes], for_padding=True)
