"""Max, average and adaptive pooling over the last axes of `[N, C, *spatial]` or `[C, *spatial]`.

A window reads the padding only if it overhangs the sample's end, which takes `padding` or `ceil_mode`. The padding is
then filled with what the pooling ignores. An average must also be divided by the sample's own count of elements.
"""

import math
from collections.abc import Sequence

import numpy as np

from anybatch._exact._ir import (
    Dim,
    Expr,
    OpCall,
    Slot,
    Tape,
    Value,
    ceil_divide,
    lowering_rule,
    offset_for,
    padded_length,
    per_sample,
    symbolic,
)
from anybatch._exact._rules._convolution import window_count
from anybatch._exact._rules._lengths import any_ragged
from anybatch._exact._rules._reductions import averaged, extreme


@lowering_rule
def max_pool(
    call: OpCall,
    x: Value,
    *,
    window: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    ceil_mode: bool,
    with_indices: bool = False,
) -> Value | list[Value]:
    """The indices count through a sample's own flattened spatial axes."""
    tape = call.tape
    tape.require(x.category == "float")
    count = len(window)
    shape = _pooled_shape(tape, x, window, strides, padding, dilations, ceil_mode)
    overhangs = ceil_mode or any(padding)
    # Of equal maxima the first wins, and a window starts on a real cell. So the padding wins no tie.
    # A dilated window may hold no real cell at all.
    fill = None
    if overhangs:
        fill = 0 if x.nonnegative and max(dilations) == 1 else -math.inf
    source, offset = _source(tape, x, count, fill)
    options = window, strides, padding, dilations, ceil_mode
    if with_indices:
        slot, indices = tape.unpack(tape.emit("pool_maxima_with_indices", source, *options), 2)
    else:
        slot = tape.emit("pool_maxima", source, *options)
    maxima = tape.value(slot, shape, offset, refillable=True)
    if overhangs:
        maxima = tape.zeroed(maxima)
    if not with_indices:
        return maxima
    spatial = x.shape[-count:]
    indices = tape.emit("own_indices", indices, [*map(per_sample, spatial)], [*map(padded_length, spatial)])
    return [maxima, tape.value(indices, shape, offset, elements=call.results[1].elements)]


@lowering_rule
def average_pool(
    call: OpCall,
    x: Value,
    *,
    window: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None = None,
) -> Value:
    """`count_padding` says whether the zeros that `padding` adds count towards a window's divisor."""
    tape = call.tape
    count = len(window)
    shape = _pooled_shape(tape, x, window, strides, padding, [1] * count, ceil_mode)
    overhangs = ceil_mode or any(padding)
    source, offset = _source(tape, x, count, 0 if overhangs else None)
    slot = tape.emit("pool_averages", source, window, strides, padding, ceil_mode, count_padding, divisor)
    divisors_vary = divisor is None and (ceil_mode or (overhangs and not count_padding))
    ragged = []
    for index, axis in enumerate(range(x.rank - count, x.rank)):
        length = x.shape[axis]
        if isinstance(length, Expr):
            sliding = window[index], strides[index], padding[index]
            ragged.append((axis + offset, per_sample(length), padded_length(length), *sliding))
    if divisors_vary and ragged:
        slot = tape.emit("redivide", slot, ragged, count_padding, for_padding=True)
    return tape.value(slot, shape, offset, refillable=True)


@lowering_rule
def adaptive_pool(call: OpCall, x: Value, wanted: Sequence[Dim], *, average: bool) -> Value:
    """Pool the last axes to the `wanted` lengths, with windows that follow each sample's own size."""
    tape = call.tape
    first = x.rank - len(wanted)
    axes = range(first, x.rank)
    shape = [*x.shape[:first], *wanted]
    tape.require(0 not in x.shape and all(tape.at_least(length, 1) for length in wanted))
    source, own_offset = _source(tape, x, len(wanted), None)
    unpadded = tape.emit("pool_to_size", source, [*map(padded_length, wanted)], average)
    if not any_ragged((*wanted, *x.shape[first:])):
        return tape.value(unpadded, shape, own_offset, fresh=True)
    offset = offset_for(x)
    if average and all(length == 1 for length in wanted):
        return tape.value(averaged(call, x, offset, axes, keepdim=True), shape, offset, fresh=True)
    lowest = None if average else extreme(tape, x, largest=False)
    slot = tape.tensor(x, offset)
    # From the last axis, so that among equal maxima the first in memory order gets the gradient.
    for axis in reversed(axes):
        old = x.shape[axis]
        new = shape[axis]
        # No window is wider than this.
        width = old
        if new != 1:
            width = symbolic(np.minimum, old, ceil_divide(old, new) + 1)
        sizes = per_sample(old), per_sample(new), padded_length(new), padded_length(width)
        slot = tape.emit("pool_axis", slot, axis + offset, *sizes, lowest)
    unpadded = tape.tensor(tape.value(unpadded, shape, own_offset), offset)
    return tape.zeroed(tape.value(tape.either(call.cast_to_result(slot), unpadded=unpadded), shape, offset))


def _pooled_shape(
    tape: Tape,
    x: Value,
    window: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    ceil_mode: bool,
) -> list[Dim]:
    first = x.rank - len(window)
    shape = list(x.shape[:first])
    for length, size, stride, added, dilation in zip(x.shape[first:], window, strides, padding, dilations):
        room = 2 * added - dilation * (size - 1) - 1
        if ceil_mode:
            # A window that would start past the input is still left out.
            room = min(room + stride - 1, added - 1)
        shape.append(window_count(tape, length, room, stride))
    return shape


def _source(tape: Tape, x: Value, count: int, fill: float | None) -> tuple[Slot, int]:
    """The physical tensor and its offset, with `fill` in the padding of the last `count` axes."""
    first = x.rank - count
    # Without a batch axis of its own, the samples' axis serves as one.
    offset = 1 if first == 1 else offset_for(x)
    if fill is None:
        return tape.tensor(x, offset), offset
    return tape.filled(x, offset, fill, range(first, x.rank)), offset
