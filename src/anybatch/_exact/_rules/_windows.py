"""Convolution and pooling in any layout, with amounts of padding that may follow each sample's size.

With a window of 3 and a stride of 2, "SAME" adds one zero in front of an odd length and none in front of an even one:

    length 5    0 a b c d e 0        length 4    a b c d 0

No amount is right for both. So each sample is moved by its own, and the operation then adds nothing.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from anybatch._exact._ir import (
    Dim,
    Expr,
    OpCall,
    Tape,
    Value,
    lowering_rule,
    offset_for,
    padded_length,
    per_sample,
    probed_range,
    symbolic,
)
from anybatch._exact._rules._convolution import window_count


class SlidingWindow(NamedTuple):
    """How an operation slides along one axis."""

    size: int
    """From its first element to its last, with the gaps of a dilation."""
    stride: int = 1
    before: Dim = 0
    after: Dim = 0
    spacing: int = 1
    """How far apart the input's elements are first moved, as in a transposed convolution."""

    @classmethod
    def same(cls, length: Dim, size: int, stride: int) -> "SlidingWindow":
        """One result for each stride. An odd amount of padding has its larger half at the end."""
        total = ((length + stride - 1) // stride - 1) * stride + size - length
        if size < stride:
            total = symbolic(np.maximum, total, 0)
        return cls(size, stride, total // 2, total - total // 2)


@lowering_rule
def windows(
    call: OpCall,
    x: Value,
    sliding: Mapping[int, SlidingWindow],
    *args: object,
    fill: float = 0,
    lengths: Mapping[int, int] | None = None,
) -> Value:
    """`function(batch, sides, *args)`, where `sides` is what it must add before and after each axis in `sliding`.

    The first axis is the function's batch axis. `fill` is what it pads with, and `lengths` are the result's new
    constant ones, such as its channels.
    """
    tape = call.tape
    tape.require(0 not in sliding)
    shape = list(x.shape)
    for axis, length in (lengths or {}).items():
        shape[axis] = length
    settled = {}
    for axis, window in sliding.items():
        extent = (x.shape[axis] - 1) * window.spacing + 1
        shape[axis] = window_count(tape, extent, window.before + window.after - window.size, window.stride)
        settled[axis] = window._replace(
            before=_constant_if_possible(tape, window.before), after=_constant_if_possible(tape, window.after)
        )

    offset = offset_for(x)
    # Where nothing is added at the end, no real result reads the padding.
    reads_padding = [axis for axis, window in settled.items() if _overhangs(window)]
    slot = tape.filled(x, offset, fill, reads_padding)
    sides = []
    shifts = []
    for axis, window in settled.items():
        if isinstance(window.before, Expr) or isinstance(window.after, Expr):
            shifts.append((axis + offset, *_shift(tape, window, shape[axis])))
            sides.append((0, 0))
        else:
            sides.append((int(window.before), int(window.after)))
    if shifts:
        slot = tape.emit("shift_axes", slot, shifts, fill)
    slot = call.on_batch(slot, offset, sides, *args)
    if math.isfinite(fill):
        return tape.value(slot, shape, offset, bounded=True if args else None)
    return tape.zeroed(tape.value(slot, shape, offset))


def _overhangs(window: SlidingWindow) -> bool:
    return isinstance(window.after, Expr) or window.after > 0


def _constant_if_possible(tape: Tape, amount: Dim) -> Dim:
    """A number in place of a formula that always has the same value."""
    if not isinstance(amount, Expr):
        return amount
    least, most = probed_range(amount)
    if least == most and tape.equal(amount, least):
        return least
    return amount


def _shift(tape: Tape, window: SlidingWindow, count: Dim) -> tuple[object, int, int, object]:
    """Each sample's amount in front, the least and the most of those, and the length that the last window needs."""
    tape.require(window.spacing == 1)
    least, most = probed_range(window.before)
    tape.require(least >= 0 and most - least <= max(window.size, window.stride))
    tape.require(tape.at_least(window.before, least) and tape.at_least(most, window.before))
    length = (count - 1) * window.stride + window.size
    return per_sample(window.before), least, most, padded_length(length)
