"""Planning the outputs of `Pack` and `Nested`."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from anybatch._backends import get_backend
from anybatch._collate._advice import fill_fix, masked_fix
from anybatch._collate._column import Column
from anybatch._collate._fill import Filling, resolve_fill
from anybatch._collate._layouts import Nested, Pack
from anybatch._collate._output import Output, ready
from anybatch._collate._target import extents
from anybatch._core import Array, dtype_kind, format_path, no_such_path, parse_path, path_matches


def place(lengths: Sequence[Sequence[int]], capacities: Sequence[int]) -> list[int]:
    """The row of each sample, given its length in each field: a new row starts when one would overflow."""
    rows, row, used = [], 0, [0] * len(capacities)
    for sample in zip(*lengths):
        if any(taken + length > most for taken, length, most in zip(used, sample, capacities)):
            row, used = row + 1, [0] * len(capacities)
        used = [taken + length for taken, length in zip(used, sample)]
        rows.append(row)
    return rows


def starts_within(rows: Sequence[int], lengths: Sequence[int]) -> list[int]:
    """Where each sample starts in its row."""
    starts = [0] * len(rows)
    for at in range(1, len(rows)):
        starts[at] = starts[at - 1] + lengths[at - 1] if rows[at] == rows[at - 1] else 0
    return starts


def prepare(columns: list[Column]) -> list[int]:
    """Cut and shift the packed fields as asked, and return each sample's row in those that have rows."""
    packed = [column for column in columns if isinstance(column.field.layout, Pack)]
    for column in packed:
        _limit_lengths(column)
    for column in packed:
        if column.field.layout.shift_by is not None:
            _shift(column, columns)
    in_rows = [column for column in packed if column.field.layout.rows]
    return place([_lengths(column) for column in in_rows], [c.field.layout.length for c in in_rows])


def plan_pack(column: Column, filling: Filling, rows: list[int]) -> list[Output]:
    """The packed field, then its offsets, positions and segments. For `Nested`, its values and offsets."""
    field, axis, lengths = column.field, _axis(column), _lengths(column)
    layout = Pack(axis=axis) if isinstance(field.layout, Nested) else field.layout
    largest = _check_other_axes(column, axis)
    rows = rows if layout.rows else [0] * len(lengths)
    starts, total = starts_within(rows, lengths), sum(lengths)
    length = _length(column, layout, total, rows)
    lead = (layout.rows,) if layout.rows else ()
    shape = (*lead, *largest[:axis], length, *largest[axis + 1 :])
    padded = total < length * (layout.rows or 1)
    fill = (
        resolve_fill(column, Filling(filling.fill, 0, False, filling.columns), padded=padded)
        if layout.length
        else None
    )
    if fill is not None and (isinstance(fill, str) or fill.ndim):
        raise field.fault("Pack needs one number as its fill", advice=f"Give one:\n{fill_fix(column)}")
    write = partial(_pack, column, shape, axis, rows, starts, fill if padded else None)
    outputs = [Output(column, shape, column.dtype, write, column.native)]
    if layout.offsets or layout is not field.layout:
        outputs.append(ready(column, _offsets(column, layout, lengths, filling.rows)))
    if layout.positions or layout.segments:
        positions = np.arange(total) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        slots = positions + np.repeat(np.multiply(rows, length) + starts, lengths)
        segments = np.repeat(np.arange(len(lengths)), lengths)
        for name, values, outside in ((layout.positions, positions, 0), (layout.segments, segments, -1)):
            if name:
                array = np.full((*lead, length), outside, np.int64)
                array.reshape(-1)[slots] = values
                outputs.append(ready(column, array))
    return outputs


def _axis(column: Column) -> int:
    return column.absolute_axes([column.field.layout.axis])[0]


def _lengths(column: Column) -> list[int]:
    axis = _axis(column)
    return [shape[axis] for shape in column.shapes]


def _check_other_axes(column: Column, axis: int) -> tuple[int, ...]:
    """The shape of a sample, which may vary only along `axis`. One with nothing along it has no say."""
    field, (largest, ragged) = column.field, extents(column)
    others = {(*shape[:axis], 0, *shape[axis + 1 :]) for shape in column.shapes if shape[axis]}
    if len(others) > 1 or column.levels:
        one = len(ragged) == 1 and not column.levels
        advice = f"Name the axis that varies:\n{field.fix(axis=ragged[0])}" if one else ""
        advice = advice or f"Pad it instead:\n{masked_fix(column)}"
        raise field.fault(
            f"its samples differ along other axes than {axis}", column.seen(), advice, verb="pack"
        )
    return others.pop() if others else largest


def _limit_lengths(column: Column) -> None:
    layout, axis, lengths = column.field.layout, _axis(column), _lengths(column)
    if not layout._lengths or max(lengths) <= layout._lengths[-1]:
        return
    most = layout._lengths[-1]
    if not layout.truncate or column.levels:
        seen = [text if length > most else "" for text, length in zip(column.seen(), lengths)]
        advice = f"Raise the length, or cut such samples:\n{column.field.fix(length=most, truncate=True)}"
        raise column.field.fault(f"a sample is longer than {most}", seen, advice, verb="pack")
    _set_samples(column, [sample[(slice(None),) * axis + (slice(most),)] for sample in column.samples()])


def _shift(column: Column, columns: list[Column]) -> None:
    field, path = column.field, parse_path(column.field.layout.shift_by)
    other = next((candidate for candidate in columns if path_matches(path, candidate.field.path)), None)
    if other is None:
        raise no_such_path(path, [candidate.field.path for candidate in columns])
    if isinstance(other.field.layout, (Pack, Nested)):
        counts = _lengths(other)
    elif other.shapes[0] == () and dtype_kind(other.dtype) in "iu":
        counts = [int(count) for count in other.samples()]
    else:
        advice = f"Pack that field too:\n{other.field.fix(Pack())}"
        raise field.fault(
            f"it indexes {format_path(path)!r}, which is not packed", advice=advice, verb="pack"
        )
    samples = column.samples()
    if not any(0 not in shape for shape in column.shapes):
        return
    if dtype_kind(column.dtype) not in "iu" or sum(counts) - 1 > np.iinfo(column.dtype).max:
        problem = f"{column.dtype} cannot index the {sum(counts)} entries of {format_path(path)!r}"
        raise field.fault(problem, advice=f"Convert it:\n{field.fix(dtype='int64')}", verb="pack")
    ranges = [(0, -1) if 0 in s.shape else (int(s.min()), int(s.max())) for s in samples]
    seen = [
        f"{lo} to {hi}, with {n} entries" if lo < 0 or hi >= n else "" for (lo, hi), n in zip(ranges, counts)
    ]
    if any(seen):
        problem = f"it points outside its own sample's {format_path(path)!r}, and so into a neighbour's"
        raise field.fault(problem, seen, verb="pack", odd=True)
    _set_samples(column, [sample + start for sample, start in zip(samples, accumulate(counts, initial=0))])


def _set_samples(column: Column, samples: list[Any]) -> None:
    column.arrays, column.flat = samples, None
    column.shapes = [tuple(sample.shape) for sample in samples]
    column.backend = column.backend if column.native else get_backend("numpy")


def _length(column: Column, layout: Pack, total: int, rows: list[int]) -> int:
    if layout.rows and rows[-1] >= layout.rows:
        problem = f"the samples need {rows[-1] + 1} rows of {layout.length}, and there are {layout.rows}"
    elif layout.rows:
        return layout._lengths[0]
    elif fitting := [length for length in layout._lengths or (total,) if length >= total]:
        return fitting[0]
    else:
        problem = f"the samples add up to {total}, more than the length {layout._lengths[-1]}"
    advice = "Plan the batches with a BatchSampler of the same capacity, or raise the length."
    raise column.field.fault(problem, column.seen(), advice, verb="pack")


def _offsets(column: Column, layout: Pack, lengths: list[int], rows: int) -> Array:
    slots = layout.max_samples or rows
    if len(lengths) > slots:
        advice = (
            f"Limit the sampler's batch_size, or make room:\n{column.field.fix(max_samples=len(lengths))}"
        )
        raise column.field.fault(
            f"{len(lengths)} samples are more than max_samples", advice=advice, verb="pack"
        )
    if sum(lengths) >= 2**31:
        raise column.field.fault("its total length does not fit int32 offsets", column.seen(), verb="pack")
    dtype = np.int64 if isinstance(column.field.layout, Nested) else np.int32
    return np.cumsum([0, *lengths, *[0] * (slots - len(lengths))], dtype=dtype)


def _pack(
    column: Column, shape: tuple[int, ...], axis: int, rows: list[int], starts: list[int], fill: Any, out: Any
) -> Any:
    backend, rank = column.backend, len(column.shapes[0])
    simple = len(shape) == rank and fill is None
    if column.native:
        samples = column.samples()
        if simple:
            return backend.module.concat([s for s in samples if s.shape[axis]] or samples[:1], axis)
        out = backend.native_empty(shape, column.dtype, samples[0])
        fill = fill if fill is None else backend.beside(backend.from_numpy(fill.copy(), column.dtype), out)
    elif simple and axis == 0 and out.size:
        if column.arrays is None:
            out.reshape(-1)[:] = column.flat
        else:
            backend.concatenate([a for a, s in zip(column.arrays, column.shapes) if s[0]], out)
        return out
    # `out` itself is indexed: Paddle loses the gradient of a write through a view.
    leads = [(row,) for row in range(shape[0])] if len(shape) > rank else [()]
    before, ends = (slice(None),) * axis, [0] * len(leads)
    for sample, row, start in zip(column.samples(), rows, starts):
        ends[row] = start + sample.shape[axis]
        if sample.shape[axis]:
            out[(*leads[row], *before, slice(start, ends[row]))] = sample
    if fill is not None:
        for row, end in enumerate(ends):
            out[(*leads[row], *before, slice(end, None))] = fill
    return out
