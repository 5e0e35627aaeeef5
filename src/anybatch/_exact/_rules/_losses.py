"""Losses before their reduction, which a reader writes as a sum or a mean of these results."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from anybatch._exact._ir import OpCall, PaddingContent, Value, lowering_rule, per_sample
from anybatch._exact._rules._lengths import offset_for_shape

_AN_EXPONENTIAL = 20
"""For the cost model, an exponential counts as this many multiplications of a matrix product."""


@lowering_rule
def pointwise_loss(
    call: OpCall,
    x: Value,
    target: Value,
    safe: float,
    weights: Mapping[str, Value],
    options: Mapping[str, Any],
) -> Value:
    """A loss of each element. It and its derivatives are finite where `x` and `target` are both `safe`."""
    tape = call.tape
    operands = [x, target, *weights.values()]
    shape = tape.broadcast([operand.shape for operand in operands])
    offset = offset_for_shape(shape)
    operands = [tape.broadcastable(operand, shape) for operand in operands]
    slots = [operand.slot if operand.shared else tape.filled(operand, offset, safe) for operand in operands]
    device = call.result.elements.device
    slot = tape.emit("pointwise_loss", call.function, slots, tuple(weights), device, **options)
    result = tape.value(call.cast_to_result(slot), shape, offset)
    return tape.zeroed(tape.by_position(result, *operands))


@lowering_rule
def class_loss(
    call: OpCall, x: Value, target: Value, ignored: int, normalises: bool, **options: Any
) -> Value:
    """The loss of each label. `x` is [C] or [N, C, ...], and the function `normalises` it if it takes logits.

    The padding of the labels is ignored like any other label, so `x`, which is large, need not be rewritten.
    """
    tape = call.tape
    axis = min(1, x.rank - 1)
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    tape.require(target.rank == len(shape) and not (normalises and x.ragged([axis])))
    target = tape.conform(target, shape)
    source = tape.tensor(x, 1) if x.padding is PaddingContent.FINITE else tape.filled(x, 1, 0)
    labels = tape.filled(target, 1, ignored)
    slot = tape.emit(
        "class_loss", call.function, source, per_sample(x.shape[axis]), labels, ignored, **options
    )
    if normalises:
        tape.multiplies(_AN_EXPONENTIAL, *x.shape)
    result = replace(tape.value(slot, shape, 1), padding=PaddingContent.ZEROS)
    # Packing the pixels of an image would turn its channels around in memory.
    is_sequence = len(x.ragged()) == 1 and not (x.ragged([axis]) or target.shared)
    return tape.by_position(result, x, target, provided=is_sequence)


@lowering_rule
def alignment_loss(
    call: OpCall, x: Value, labels: Value, steps: Value, counts: Value, blank: int, zero_infinity: bool
) -> Value:
    """The CTC loss of each sequence of `x`, [T, N, C]. `labels` are [N, S], or those of all N in one line."""
    tape = call.tape
    tape.require((x.rank, steps.rank, counts.rank) == (3, 1, 1) and labels.rank in (1, 2))
    x = tape.fixed(x, [1, 2])
    sequences = x.shape[1]
    steps = tape.conform(steps, [sequences])
    counts = tape.conform(counts, [sequences])
    if labels.rank == 2:
        labels = tape.conform(labels, [sequences, labels.shape[1]])
    operands = [tape.tensor(operand, 1) for operand in (x, labels, steps, counts)]
    sizes = per_sample(x.shape[0]), per_sample(labels.shape[-1])
    slot = tape.emit("alignment_loss", *operands, *sizes, blank, zero_infinity, host=True)
    return tape.value(slot, [sequences], 1, bounded=False)
