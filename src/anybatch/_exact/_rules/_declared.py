"""A function of which the user has said what its padding must hold, and what shape it gives."""

from collections.abc import Sequence
from typing import Any

from anybatch._exact._ir import Call, Dim, Expr, Value, form, padded, register_rule


@register_rule
def declared(
    call: Call,
    x: Value,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    fill: float | None,
    shape: Sequence[Dim],
) -> Value:
    tape, offset = call.tape, form(x)
    tape.require(not call.writes and shape[0] == x.shape[0])
    shape = [x.shape[0], *shape[1:]]
    source = tape.tensor(x, offset) if fill is None else tape.filled(x, offset, fill)
    slot = call.on_batch(source, offset, *args, **kwargs)
    for axis, length in enumerate(shape):
        if isinstance(length, Expr):
            slot = tape.emit("fit", slot, axis + offset, padded(length))
    return tape.zeroed(tape.value(slot, shape, offset))
