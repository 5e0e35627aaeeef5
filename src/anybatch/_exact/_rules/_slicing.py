"""Reading and writing by slices and integers, and the other moves along one axis.

An index is a list with an entry for every axis: an integer, a slice, or None for a new axis. Where the first element
is the same in every sample, the batch is sliced. Where it is not, as in `x[..., -3:]`, each sample's are gathered.
"""

from collections.abc import Sequence
from typing import NamedTuple

from anybatch._exact._ir import (
    BATCH,
    ROWS,
    UNIT,
    Dim,
    Expr,
    OpCall,
    PerSampleSize,
    Tape,
    Value,
    lowering_rule,
    offset_for,
    padded_length,
    per_sample,
)
from anybatch._exact._rules._axes import squeeze
from anybatch._exact._rules._lengths import checked_length, smaller

Entry = int | Expr | slice | None
WHOLE = slice(None)
# Models write "to the end" as a huge number, and no axis is this long.
_ENDLESS = 2**31 - 1


class Span(NamedTuple):
    """The elements that an entry picks from an axis of length `size`."""

    start: Dim
    length: Dim
    step: int
    size: Dim

    @property
    def is_view(self) -> bool:
        """Whether one slice of the physical tensor has these elements, and nothing else that is real."""
        if isinstance(self.start, Expr):
            return False
        if not isinstance(self.length, Expr):
            return True
        length_to_the_end = -((self.start - self.size) // self.step)
        return self.length == length_to_the_end

    @property
    def keeps_positions(self) -> bool:
        """Whether it takes all of a ragged axis, or the same of a constant one in every sample."""
        if isinstance(self.size, Expr):
            return (self.start, self.length, self.step) == (0, self.size, 1)
        return not (isinstance(self.start, Expr) or isinstance(self.length, Expr))

    def physical(self) -> slice:
        """The slice of the physical axis. Where samples start at different places, they are gathered afterwards."""
        if isinstance(self.start, Expr):
            return WHOLE
        stop = None if isinstance(self.length, Expr) else self.start + self.length * self.step
        return slice(int(self.start), stop, self.step)


def _index_span(tape: Tape, at: Dim, size: Dim) -> Span:
    if not tape.at_least(at, 0):
        at = at + size
    tape.require(tape.at_least(at, 0) and tape.at_least(size, at + 1))
    return Span(at, 1, 1, size)


def _clamped(tape: Tape, count: Dim, size: Dim) -> Dim:
    """At most `size`.

    A constant, as in `x[:, :512]`, is a limit that some samples reach, so it takes a formula. A size, as in
    `table[:t]`, nearly always fits, and a guard keeps the formula that the model's other tensors have.
    """
    if isinstance(count, Expr) or not isinstance(size, Expr):
        return count if tape.at_least(size, count) else size
    if count >= _ENDLESS:
        return size
    if count <= 1:
        return count
    return smaller(size, count)


def _slice_span(tape: Tape, entry: slice, size: Dim) -> Span:
    step = 1 if entry.step is None else entry.step
    tape.require(isinstance(step, int) and step > 0)
    # A start past the end, or a stop before the beginning, needs no clamp: the slice is empty either way.
    start = 0 if entry.start is None else entry.start
    if not tape.at_least(start, 0):
        start = size - _clamped(tape, -start, size)
    if entry.stop is None:
        stop = size
    elif tape.at_least(entry.stop, 0):
        stop = _clamped(tape, entry.stop, size)
    else:
        stop = size + entry.stop
    if start == 0 and stop == size and (step == 1 or size == 1):
        return Span(0, size, 1, size)
    if start == 0 and stop is BATCH:
        return Span(0, BATCH, 1, size)
    if not tape.is_occupied(stop - start):
        return Span(0, 0, 1, size)
    return Span(start, -((start - stop) // step), int(step), size)


def _spans(tape: Tape, x: Value, entries: Sequence[Entry]) -> list[Span]:
    of_axes = [entry for entry in entries if entry is not None]
    spans = []
    for entry, size in zip(of_axes, x.shape):
        if isinstance(entry, slice):
            spans.append(_slice_span(tape, entry, size))
        else:
            spans.append(_index_span(tape, entry, size))
    return spans


def _result_shape(entries: Sequence[Entry], spans: Sequence[Span]) -> list[Dim]:
    shape: list[Dim] = []
    remaining = iter(spans)
    for entry in entries:
        if entry is None:
            shape.append(1 if shape else UNIT)
            continue
        span = next(remaining)
        if isinstance(entry, slice):
            shape.append(span.length)
    return shape


def _read(tape: Tape, x: Value, entries: Sequence[Entry], spans: Sequence[Span]) -> Value:
    """Slice all axes at once, gather along those whose start differs between samples, then add and remove axes."""
    keeps_first = bool(entries) and isinstance(entries[0], slice) and spans[0].length == 1
    offset = offset_for(x) if keeps_first else 1
    # A shared table is cut before it is spread, or its gradient would be as large as a table for each sample.
    slot = tape.operand(x, offset)
    if x.shared and offset:
        slot = tape.emit("unsqueeze", slot, 0)
    slot = tape.emit("getitem", slot, (WHOLE, *(span.physical() for span in spans[1 - offset :])))
    for axis, span in enumerate(spans):
        if not span.is_view and not isinstance(span.start, Expr):
            slot = tape.emit("fit", slot, axis + offset, padded_length(span.length))
    if x.shared:
        slot = tape.emit("spread", slot, ROWS, 0)
    for axis, span in enumerate(spans):
        if isinstance(span.start, Expr):
            slot = tape.emit(
                "window", slot, axis + offset, per_sample(span.start), span.step, padded_length(span.length)
            )
    if not all(isinstance(entry, slice) for entry in entries):
        rest = [_axis_index(entry, new=None, removed=0) for entry in entries[1 - offset :]]
        slot = tape.emit("getitem", slot, (WHOLE, *rest))
    if all(span.is_view or not isinstance(span.length, Expr) for span in spans):
        view = tape.view(x, slot, _result_shape(entries, spans), offset)
        return tape.by_position(view, x, provided=all(span.keeps_positions for span in spans))
    return tape.value(slot, _result_shape(entries, spans), offset, elements=x.elements)


def _axis_index(entry: Entry, *, new: int | None, removed: int | None) -> int | slice | None:
    """An index that keeps the axis of a slice, and is `new` for a None and `removed` for an integer."""
    if entry is None:
        return new
    return WHOLE if isinstance(entry, slice) else removed


@lowering_rule
def read_slice(call: OpCall, x: Value, entries: Sequence[Entry]) -> Value:
    return _read(call.tape, x, entries, _spans(call.tape, x, entries))


@lowering_rule
def narrow(call: OpCall, x: Value, axis: int, start: Dim, length: Dim) -> Value:
    """Exactly `length` elements of one axis. Unlike a slice, it never clamps."""
    tape = call.tape
    size = x.shape[axis]
    if not tape.at_least(start, 0):
        start = start + size
    length = checked_length(tape, length)
    tape.require(tape.at_least(start, 0) and tape.at_least(size, start + length))
    spans = [Span(0, n, 1, n) for n in x.shape]
    if length == 0:
        spans[axis] = Span(0, 0, 1, size)
    elif length != size:
        spans[axis] = Span(start, length, 1, size)
    return _read(tape, x, [WHOLE] * x.rank, spans)


@lowering_rule
def write_slice(call: OpCall, x: Value, entries: Sequence[Entry], value: object) -> Value:
    """`x` with a number, a size or a tensor in the elements that the index picks."""
    tape = call.tape
    spans = _spans(tape, x, entries)
    shape = _result_shape(entries, spans)
    source = value
    if isinstance(value, Value):
        if value.rank > len(shape):
            value = squeeze(call, value, range(value.rank - len(shape)))
        tape.require(value.rank <= len(shape))
        value = tape.broadcastable(value, shape)
        source = tape.emit("getitem", tape.tensor(value, 1), (WHOLE, *[None] * (len(shape) - value.rank)))
        index = [_axis_index(entry, new=0, removed=None) for entry in entries]
        source = tape.emit("getitem", source, (WHOLE, *index))
    elif isinstance(value, Expr):
        source = tape.emit("numbers", PerSampleSize(value), x.rank + 1, x.dtype, x.elements.device)
    else:
        tape.require(isinstance(value, (int, float, complex)))
    views = [WHOLE]
    windows = []
    for axis, span in enumerate(spans, start=1):
        if span.is_view:
            views.append(span.physical())
        else:
            views.append(WHOLE)
            windows.append((axis, per_sample(span.start), per_sample(span.length), span.step))
    offset = x.natural_offset
    slot = tape.emit("write_slice", tape.writable(x, offset), offset, tuple(views), windows, source)
    return tape.value(slot, x.shape, offset, fresh=True, elements=x.elements)


@lowering_rule
def flip(call: OpCall, x: Value, axes: Sequence[int]) -> Value:
    """Reverse some axes. Along a ragged one, each sample is read backward from its own last element."""
    tape = call.tape
    offset = offset_for(x, axes=axes)
    ragged = x.ragged(axes)
    slot = tape.tensor(x, offset)
    if len(ragged) < len(axes) or not axes:
        slot = tape.emit("flip", slot, [axis + offset for axis in axes if axis not in ragged])
    for axis in ragged:
        slot = tape.emit(
            "window", slot, axis + offset, per_sample(x.shape[axis] - 1), -1, padded_length(x.shape[axis])
        )
    return tape.value(slot, x.shape, offset, fresh=True)


@lowering_rule
def roll(call: OpCall, x: Value, shifts: Sequence[Dim], axes: Sequence[int]) -> Value:
    tape = call.tape
    offset = offset_for(x, axes=axes)
    tape.require(bool(axes) and 0 not in x.shape)
    slot = tape.tensor(x, offset)
    for axis, shift in zip(axes, shifts):
        slot = tape.emit("roll", slot, axis + offset, per_sample(shift), per_sample(x.shape[axis]))
    return tape.value(slot, x.shape, offset, fresh=True)
