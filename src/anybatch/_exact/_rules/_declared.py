"""A function of which the user has said what its padding must hold, and what shape it gives."""

from collections.abc import Sequence
from typing import Any

from anybatch._exact._kinds import Call, kind
from anybatch._exact._steps import padded
from anybatch._exact._symbols import Dim, Expr
from anybatch._exact._tape import Value, form


@kind
def declared(
    call: Call,
    x: Value,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    fill: float | None,
    shape: Sequence[Dim],
) -> Value:
    tape, lead = call.tape, form(x)
    tape.require(not call.writes and shape[0] == x.shape[0])
    shape = [x.shape[0], *shape[1:]]
    source = tape.tensor(x, lead) if fill is None else tape.filled(x, lead, fill)
    slot = call.on_batch(source, lead, *args, **kwargs)
    for axis, length in enumerate(shape):
        if isinstance(length, Expr):
            slot = tape.emit("fit", slot, axis + lead, padded(length))
    return tape.zeroed(tape.value(slot, shape, lead))
