"""Batch, group, instance, layer and RMS normalisation, with statistics over the real elements.

Channels are on axis 1. A weight or bias that differs between samples is applied in a step of its own.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from anybatch._exact._ir import (
    FRAME,
    Dim,
    OpCall,
    PaddingContent,
    Slot,
    Tape,
    Value,
    are_shared,
    lowering_rule,
    offset_for,
    per_sample,
    product,
)


@lowering_rule
def layer_norm(
    call: OpCall,
    x: Value,
    last: Sequence[Dim],
    weight: Value | None,
    bias: Value | None,
    *,
    eps: float,
    centre: bool = True,
) -> Value:
    """Normalise over the last axes, whose lengths are `last`. Without `centre` this is RMS normalisation."""
    tape = call.tape
    first = x.rank - len(last)
    axes = range(first, x.rank)
    for axis, length in zip(axes, last):
        tape.require(tape.equal(x.shape[axis], length))
    if not are_shared(weight, bias):
        normalised = layer_norm(call, x, last, None, None, eps=eps, centre=centre)
        return _scaled_by_sample(call, normalised, weight, bias)
    if weight is not None or bias is not None:
        x = tape.fixed(x, axes)
    if x.ragged(axes):
        return _standardised(call, x, axes, eps, weight, bias, centre=centre)
    _require_finite_padding(tape, x, axes, eps)
    offset = offset_for(x, axes=axes)
    options = map(tape.weight, (weight, bias, eps))
    slot = tape.emit("normalise_layers", tape.tensor(x, offset), x.shape[first:], *options, centre)
    return tape.by_position(_normalised(tape, slot, x, offset), x)


@lowering_rule
def group_norm(
    call: OpCall, x: Value, groups: int, weight: Value | None, bias: Value | None, *, eps: float
) -> Value:
    tape = call.tape
    x = tape.fixed(x, [1])
    if not are_shared(weight, bias):
        normalised = group_norm(call, x, groups, None, None, eps=eps)
        return _scaled_by_sample(call, normalised, weight, bias, x.rank - 2)
    axes = range(1, x.rank)
    _require_finite_padding(tape, x, axes, eps)
    offset = offset_for(x)
    options = map(tape.weight, (weight, bias, eps))
    slot = tape.emit("normalise_groups", tape.tensor(x, offset), offset, groups, *options)
    if x.ragged(axes):
        ragged = _standardised(call, x, axes, eps, weight, bias, trailing=x.rank - 2, groups=groups)
        slot = tape.either(ragged.slot, unpadded=call.cast_to_result(slot))
    return _normalised(tape, slot, x, offset)


@lowering_rule
def batch_norm(
    call: OpCall,
    x: Value,
    running: tuple[Value | None, Value | None],
    weight: Value | None,
    bias: Value | None,
    *,
    training: bool,
    momentum: float,
    eps: float,
) -> Value:
    """`running` holds the mean and the variance. In training, statistics span the batch if `call.pools`."""
    tape = call.tape
    x = tape.fixed(x, [1])
    if not are_shared(weight, bias):
        normalised = batch_norm(call, x, running, None, None, training=training, momentum=momentum, eps=eps)
        return _scaled_by_sample(call, normalised, weight, bias, x.rank - 2)
    if training and not are_shared(*running):
        # Statistics that the model makes anew for each sample, as adaptive instance normalisation does, are scratch.
        running = (None, None)
    updates_running = training and running[0] is not None
    if training and not call.pools:
        # A loop would update the running statistics once for each sample.
        tape.require(not updates_running)
        return _with_own_statistics(call, x, weight, bias, eps)
    options = [tape.weight(option) for option in (*running, weight, bias, momentum, eps)]
    if training:
        return _with_pooled_statistics(call, x, options, updates_running=updates_running)
    offset = offset_for(x)
    slot = tape.emit("normalise_batch", tape.tensor(x, offset), offset, *options)
    return tape.by_position(_normalised(tape, slot, x, offset), x)


def _with_own_statistics(
    call: OpCall, x: Value, weight: Value | None, bias: Value | None, eps: float
) -> Value:
    """BatchNorm in training, as each sample would get it in a batch of one."""
    tape = call.tape
    axes = [0, *range(2, x.rank)]
    tape.require(tape.at_least(product(x.shape[axis] for axis in axes), 2))
    if not x.ragged(axes) and offset_for(x) == 0:
        channels = x.shape[1]
        assert isinstance(channels, int)
        return group_norm(call, x, channels, weight, bias, eps=eps)
    return _standardised(call, x, axes, eps, weight, bias, trailing=x.rank - 2)


def _with_pooled_statistics(
    call: OpCall, x: Value, options: Sequence[object], *, updates_running: bool
) -> Value:
    """BatchNorm in training, with statistics over the real elements of all samples."""
    tape = call.tape
    offset = offset_for(x)
    channels_second = x
    if offset:
        swapped = tape.emit("swap_channels", tape.tensor(x, 1))
        channels_second = tape.view(x, swapped, [1, x.shape[1], x.shape[0], *x.shape[2:]], 0)
    where = tape.region_if_ragged(channels_second, 0)
    keywords: dict[str, Any] = {}
    if call.has_fillers:
        keywords["frame"] = FRAME
    # A pooled step takes and gives a list with an entry for each group of samples.
    parts = [(tape.tensor(channels_second, 0), where)]
    results = tape.emit("normalise_pooled", parts, *options, effect=updates_running, pooled=True, **keywords)
    (slot,) = tape.unpack(results, 1)
    if offset:
        slot = tape.emit("swap_channels", slot)
    return replace(_normalised(tape, slot, x, offset), padding=PaddingContent.ZEROS)


def _normalised(tape: Tape, slot: Slot, x: Value, offset: int) -> Value:
    return tape.value(slot, x.shape, offset, refillable=True, bounded=True)


def _require_finite_padding(tape: Tape, x: Value, axes: Sequence[int], eps: float) -> None:
    """A line that is all padding may have no variance, and then only `eps` keeps it from NaN."""
    tape.require(eps != 0 or x.ragged() == x.ragged(axes))


def _standardised(
    call: OpCall,
    x: Value,
    axes: Sequence[int],
    eps: float,
    weight: Value | None,
    bias: Value | None,
    **options: Any,
) -> Value:
    """Normalise each sample over some axes. The kernel `standardise` explains the options."""
    tape = call.tape
    _require_finite_padding(tape, x, axes, eps)
    offset = offset_for(x, axes=axes)
    where = tape.region_if_ragged(x, offset, axes)
    count = product(x.shape[axis] for axis in axes) // options.get("groups", 1)
    physical = [axis + offset for axis in axes]
    arguments = physical, per_sample(count), *map(tape.weight, (eps, weight, bias))
    slot = tape.emit("standardise", tape.tensor(x, offset), where, *arguments, **options)
    return _normalised(tape, call.cast_to_result(slot), x, offset)


def _scaled_by_sample(
    call: OpCall, x: Value, weight: Value | None, bias: Value | None, trailing: int = 0
) -> Value:
    """`x * weight + bias`, where `trailing` axes of `x` follow those of the weight and the bias."""
    tape = call.tape
    end = x.rank - trailing
    slots: list[Slot | None] = []
    for value in (weight, bias):
        if value is None:
            slots.append(None)
        else:
            slots.append(tape.tensor(tape.conform(value, x.shape[end - value.rank : end]), 1))
    slot = tape.emit("scale_each", tape.tensor(x, 1), *slots, trailing)
    return _normalised(tape, call.cast_to_result(slot), x, 1)
