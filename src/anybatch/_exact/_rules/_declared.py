"""A custom function for which the user has declared what its padding must hold, and what shape it gives."""

from collections.abc import Mapping, Sequence

from anybatch._exact._ir import Dim, Expr, OpCall, Value, lowering_rule, offset_for, padded_length


@lowering_rule
def declared(
    call: OpCall,
    x: Value,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    fill: float | None,
    shape: Sequence[Dim],
) -> Value:
    """`function(x, *args, **kwargs)` on the whole batch, with `fill` in the padding unless that is None."""
    tape = call.tape
    offset = offset_for(x)
    tape.require(not call.writes and shape[0] == x.shape[0])
    shape = [x.shape[0], *shape[1:]]
    source = tape.tensor(x, offset) if fill is None else tape.filled(x, offset, fill)
    slot = call.on_batch(source, offset, *args, **kwargs)
    for axis, length in enumerate(shape):
        if isinstance(length, Expr):
            slot = tape.emit("fit", slot, axis + offset, padded_length(length))
    return tape.zeroed(tape.value(slot, shape, offset))
