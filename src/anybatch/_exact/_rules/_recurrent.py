"""LSTM, GRU and plain recurrent layers. Each sequence stops at its own last step."""

from collections.abc import Sequence

from anybatch._exact._ir import FRAME, OpCall, Value, host_key, lowering_rule, product


@lowering_rule
def recurrent(
    call: OpCall,
    x: Value,
    states: Sequence[Value],
    weights: Sequence[Value],
    *,
    batch_first: bool,
    settings: Sequence[object],
) -> list[Value]:
    """The outputs and the last states. A state is `[layers, sequences, features]`.

    `x` is `[sequences, steps, features]` if `batch_first`, else `[steps, sequences, features]`. The `settings` are
    for the model's own function.
    """
    tape = call.tape
    tape.require(x.rank == 3 and 0 not in x.shape)
    sequence_axis = 0 if batch_first else 1
    sequences = tape.common([x.shape[sequence_axis], *(state.shape[1] for state in states)])
    shape = list(x.shape)
    shape[sequence_axis] = sequences
    x = tape.fixed(tape.conform(x, shape), [2])
    steps = shape[1 - sequence_axis]
    shapes = [(*shape[:2], call.result.shape[2])]
    initial = []
    for state in states:
        state = tape.fixed(state, [0, 2])
        shapes.append((state.shape[0], sequences, state.shape[2]))
        initial.append(tape.tensor(tape.conform(state, shapes[-1]), 1))

    arguments = initial, [*map(tape.weight, weights)], [*map(tape.weight, settings)], batch_first
    source = tape.tensor(x, 1)
    ragged = tape.emit("recur", call.function, source, *arguments, FRAME, host_key(steps), host=True)
    unpadded = tape.emit("recur", call.function, source, *arguments, FRAME, None, host=True)
    slot = tape.either(ragged, unpadded=unpadded)
    tape.multiplies(steps, sequences, sum(product(weight.shape) for weight in weights))
    tape.sequential_calls = steps * len(weights)
    results = []
    for part, own_shape, outcome in zip(tape.unpack(slot, len(shapes)), shapes, call.results):
        # Under autocast, packed sequences may come out in another type.
        part = tape.emit("cast", part, outcome.elements.dtype)
        results.append(tape.value(part, own_shape, 1, bounded=True, elements=outcome.elements))
    return results
