"""Step 4 for `Pack` and `Nested`: joining the samples along one axis, with the arrays that describe the result.

    samples     [5], [6, 7], [8]       with length=6      with length=3, rows=2
    packed      [5, 6, 7, 8]           [5 6 7 8 . .]      [[5 6 7], [8 . .]]
    offsets     [0, 1, 3, 4]           the same           not allowed
    positions   [0, 0, 1, 0]           [0 0 1 0 0 0]      [[0 0 1], [0 0 0]]
    segments    [0, 1, 1, 2]           [0 1 1 2 -1 -1]    [[0 1 1], [2 -1 -1]]

Packed fields depend on one another: `shift_by` reads another field's lengths, and a sample is in the same row in all
fields. So `prepare_packing` looks at all of them, before `plan_pack` plans each. `Nested` is packed values and
offsets, which `to_nested` then wraps in the framework's ragged type.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import numpy as np

from anybatch._backends import Backend, NativeArray, Shape
from anybatch._collate._field import NUMPY_BACKEND, Column, column_extents
from anybatch._collate._fixes import fill_fix, masked_fix
from anybatch._collate._layouts import Nested, Pack
from anybatch._collate._pad import FillContext, resolve_fill
from anybatch._collate._write import PlannedArray, plan_copy
from anybatch._core import Array, dtype_kind, format_path, no_such_path, parse_path, path_matches

_MAX_INT32 = 2**31 - 1


def assign_rows(lengths_by_field: Sequence[Sequence[int]], capacities: Sequence[int]) -> list[int]:
    """The row of each sample. A new row starts when the sample would overflow the row in any field."""
    rows = []
    row = 0
    used = [0] * len(capacities)
    for lengths in zip(*lengths_by_field):
        used = [taken + length for taken, length in zip(used, lengths)]
        if any(taken > capacity for taken, capacity in zip(used, capacities)):
            row += 1
            used = list(lengths)
        rows.append(row)
    return rows


def starts_in_rows(rows: Sequence[int], lengths: Sequence[int]) -> list[int]:
    """Where each sample starts in its row."""
    starts = [0] * len(rows)
    for item in range(1, len(rows)):
        if rows[item] == rows[item - 1]:
            starts[item] = starts[item - 1] + lengths[item - 1]
    return starts


def prepare_packing(columns: list[Column]) -> list[int]:
    """Apply `truncate` and `shift_by`. Returns each sample's row, or nothing if no field has `rows`."""
    packed = [column for column in columns if isinstance(column.field.layout, Pack)]
    for column in packed:
        _limit_lengths(column)
    for column in packed:
        if column.field.layout.shift_by is not None:
            _shift_indices(column, columns)
    in_rows = [column for column in packed if column.field.layout.rows]
    capacities = [column.field.layout.length for column in in_rows]
    return assign_rows(list(map(_packed_lengths, in_rows)), capacities)


def lift_capacities(columns: list[Column]) -> None:
    """Give the packed fields room for all their samples. For samples that are only being tried."""
    for column in columns:
        layout = column.field.layout
        if not isinstance(layout, Pack):
            continue
        layout = replace(layout, max_samples=None)
        if layout.rows:
            layout = replace(layout, rows=max(layout.rows, len(column.shapes)))
        elif layout.length:
            total = sum(_packed_lengths(column))
            if total > layout._lengths[-1]:
                layout = replace(layout, length=total)
        column.field.layout = layout


def _packed_axis(column: Column) -> int:
    return column.absolute_axes([column.field.layout.axis])[0]


def _packed_lengths(column: Column) -> list[int]:
    axis = _packed_axis(column)
    return [shape[axis] for shape in column.shapes]


def _limit_lengths(column: Column) -> None:
    """Truncate the samples that are longer than the layout's length, or raise."""
    field = column.field
    lengths = _packed_lengths(column)
    if not field.layout._lengths:
        return
    limit = field.layout._lengths[-1]
    if max(lengths) <= limit:
        return
    if not field.layout.truncate or column.levels:
        descriptions = [
            text if length > limit else "" for text, length in zip(column.descriptions(), lengths)
        ]
        advice = f"Raise the length, or cut such samples:\n{field.fix(length=limit, truncate=True)}"
        raise field.error(f"a sample is longer than {limit}", descriptions, advice, verb="pack")
    index = (slice(None),) * _packed_axis(column) + (slice(limit),)
    _replace_samples(column, [sample[index] for sample in column.samples()])


def _shift_indices(column: Column, columns: list[Column]) -> None:
    """Add to each sample's indices the position at which its own entries start in the field that they index."""
    field = column.field
    name = format_path(parse_path(field.layout.shift_by))
    counts = _indexed_counts(column, columns)
    if all(0 in shape for shape in column.shapes):
        return
    if dtype_kind(column.dtype) not in "iu" or sum(counts) - 1 > np.iinfo(column.dtype).max:
        problem = f"{column.dtype} cannot index the {sum(counts)} entries of {name!r}"
        raise field.error(problem, advice=f"Convert it:\n{field.fix(dtype='int64')}", verb="pack")

    samples = column.samples()
    descriptions = [""] * len(samples)
    for item, (sample, count) in enumerate(zip(samples, counts)):
        if 0 not in sample.shape:
            lowest, highest = int(sample.min()), int(sample.max())
            if lowest < 0 or highest >= count:
                descriptions[item] = f"{lowest} to {highest}, with {count} entries"
    if any(descriptions):
        problem = f"it points outside its own sample's {name!r}, and so into a neighbour's"
        raise field.error(problem, descriptions, verb="pack", bad_data=True)
    starts = accumulate(counts, initial=0)
    _replace_samples(column, [sample + start for sample, start in zip(samples, starts)])


def _indexed_counts(column: Column, columns: list[Column]) -> list[int]:
    """How many entries each sample has in the field that `shift_by` names."""
    path = parse_path(column.field.layout.shift_by)
    for indexed in columns:
        if path_matches(path, indexed.field.path):
            break
    else:
        raise no_such_path(path, [other.field.path for other in columns])
    if isinstance(indexed.field.layout, (Pack, Nested)):
        return _packed_lengths(indexed)
    if indexed.shapes[0] == () and dtype_kind(indexed.dtype) in "iu":
        return [int(count) for count in indexed.samples()]
    problem = f"it indexes {format_path(path)!r}, which is not packed"
    raise column.field.error(
        problem, advice=f"Pack that field too:\n{indexed.field.fix(Pack())}", verb="pack"
    )


def _replace_samples(column: Column, samples: list[NativeArray]) -> None:
    column.arrays = samples
    column.flat = None
    column.shapes = [tuple(sample.shape) for sample in samples]
    if not column.native:
        column.backend = NUMPY_BACKEND


@dataclass(slots=True)
class _PackedPlaces:
    """Where the samples go in a packed array."""

    shape: Shape
    axis: int
    """The packed axis of a sample."""
    has_rows: bool
    """Whether the array has a first axis of rows. Without one, every sample is in row 0."""
    rows: list[int]
    starts: list[int]


def plan_pack(column: Column, filling: FillContext, rows: list[int]) -> list[PlannedArray]:
    """The packed field, then its offsets, positions and segments. `rows` are from `prepare_packing`."""
    field = column.field
    axis = _packed_axis(column)
    lengths = _packed_lengths(column)
    is_nested = isinstance(field.layout, Nested)
    layout = Pack(axis=axis) if is_nested else field.layout
    sample_shape = _shape_of_other_axes(column, axis)

    row_axis: Shape = ()
    if layout.rows:
        row_axis = (layout.rows,)
    else:
        rows = [0] * len(lengths)
    total = sum(lengths)
    length = _packed_length(column, layout, total, rows)
    shape = (*row_axis, *sample_shape[:axis], length, *sample_shape[axis + 1 :])
    places = _PackedPlaces(shape, axis, bool(row_axis), rows, starts_in_rows(rows, lengths))
    fill = None
    if layout.length:
        fill = _resolve_pack_fill(column, filling, padded=total < length * (layout.rows or 1))

    write = partial(_pack_on_device if column.native else _write_packed, column, places, fill)
    arrays = [PlannedArray(column, shape, column.dtype, write, column.native)]
    if layout.offsets or is_nested:
        arrays.append(plan_copy(column, _offsets(column, layout, lengths, filling.rows)))
    if layout.positions or layout.segments:
        positions = np.arange(total) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        slots = positions + np.repeat(np.multiply(rows, length) + places.starts, lengths)
        if layout.positions:
            arrays.append(plan_copy(column, _scatter(positions, slots, (*row_axis, length), 0)))
        if layout.segments:
            segments = np.repeat(np.arange(len(lengths)), lengths)
            arrays.append(plan_copy(column, _scatter(segments, slots, (*row_axis, length), -1)))
    return arrays


def _shape_of_other_axes(column: Column, axis: int) -> Shape:
    """The shape of a sample, which may vary only along `axis`. A sample that is empty along it does not count."""
    field = column.field
    largest, ragged = column_extents(column)
    shapes = {(*shape[:axis], 0, *shape[axis + 1 :]) for shape in column.shapes if shape[axis]}
    if len(shapes) > 1 or column.levels:
        if len(ragged) == 1 and not column.levels:
            advice = f"Name the axis that varies:\n{field.fix(axis=ragged[0])}"
        else:
            advice = f"Pad it instead:\n{masked_fix(column)}"
        problem = f"its samples differ along other axes than {axis}"
        raise field.error(problem, column.descriptions(), advice, verb="pack")
    return shapes.pop() if shapes else largest


def _packed_length(column: Column, layout: Pack, total: int, rows: list[int]) -> int:
    """The length of the packed axis, with any padding."""
    if not layout._lengths:
        return total
    if layout.rows:
        if rows[-1] < layout.rows:
            return layout._lengths[0]
        problem = f"the samples need {rows[-1] + 1} rows of {layout.length}, and there are {layout.rows}"
    else:
        for length in layout._lengths:
            if length >= total:
                return length
        problem = f"the samples add up to {total}, more than the length {layout._lengths[-1]}"
    advice = "Plan the batches with a BatchSampler of the same capacity, or raise the length."
    raise column.field.error(problem, column.descriptions(), advice, verb="pack")


def _resolve_pack_fill(column: Column, filling: FillContext, *, padded: bool) -> Array | None:
    """The fill, or None if there is no padding. The layout's own fill is checked either way."""
    without_filler_rows = FillContext(filling.fill, 0, False, filling.columns)
    fill: Array | str | None = resolve_fill(column, without_filler_rows, padded=padded)
    if fill is None:
        return None
    if isinstance(fill, str) or fill.ndim:
        raise column.field.error("Pack needs one number as its fill", advice=f"Give one:\n{fill_fix(column)}")
    return fill if padded else None


def _offsets(column: Column, layout: Pack, lengths: list[int], batch_size: int) -> Array:
    field = column.field
    slots = layout.max_samples or batch_size
    if len(lengths) > slots:
        advice = f"Limit the sampler's batch_size, or make room:\n{field.fix(max_samples=len(lengths))}"
        raise field.error(f"{len(lengths)} samples are more than max_samples", advice=advice, verb="pack")
    if sum(lengths) > _MAX_INT32:
        raise field.error("its total length does not fit int32 offsets", column.descriptions(), verb="pack")
    dtype = np.int64 if isinstance(field.layout, Nested) else np.int32
    unused_slots = [0] * (slots - len(lengths))
    return np.cumsum([0, *lengths, *unused_slots], dtype=dtype)


def _scatter(values: Array, slots: Array, shape: Shape, fill: int) -> Array:
    array = np.full(shape, fill, np.int64)
    array.reshape(-1)[slots] = values
    return array


def _write_packed(column: Column, places: _PackedPlaces, fill: Array | None, out: Array) -> None:
    if places.has_rows or fill is not None or places.axis != 0 or not out.size:
        _copy_each_sample(column.samples(), places, fill, out)
    elif column.arrays is None:
        out.reshape(-1)[:] = column.flat
    else:
        non_empty = [array for array, shape in zip(column.arrays, column.shapes) if shape[0]]
        column.backend.concatenate(non_empty, out)


def _pack_on_device(column: Column, places: _PackedPlaces, fill: Array | None) -> NativeArray:
    """Pack in the samples' own library, which keeps their device and their gradient."""
    backend = column.backend
    samples = column.samples()
    if not places.has_rows and fill is None:
        non_empty = [sample for sample in samples if sample.shape[places.axis]]
        return backend.module.concat(non_empty or samples[:1], places.axis)
    out = backend.native_empty(places.shape, column.dtype, samples[0])
    if fill is not None:
        fill = backend.to_device_of(backend.from_numpy(fill.copy(), column.dtype), out)
    _copy_each_sample(samples, places, fill, out)
    return out


def _copy_each_sample(
    samples: list[NativeArray], places: _PackedPlaces, fill: NativeArray | None, out: NativeArray
) -> None:
    # `out` itself is indexed: Paddle loses the gradient of a write through a view.
    axis = places.axis
    other_axes = (slice(None),) * axis
    prefixes: list[tuple[int | slice, ...]] = [other_axes]
    if places.has_rows:
        prefixes = [(row, *other_axes) for row in range(places.shape[0])]
    ends = [0] * len(prefixes)
    for sample, row, start in zip(samples, places.rows, places.starts):
        ends[row] = start + sample.shape[axis]
        if sample.shape[axis]:
            out[(*prefixes[row], slice(start, ends[row]))] = sample
    if fill is not None:
        for prefix, end in zip(prefixes, ends):
            out[(*prefix, slice(end, None))] = fill


def to_nested(column: Column, values: NativeArray, offsets: NativeArray, backend: Backend) -> NativeArray:
    """The written arrays of a `Nested` field, as the framework's ragged type."""
    axis = _packed_axis(column)
    try:
        return backend.nested(values, offsets, axis, _packed_lengths(column))
    except ValueError as error:
        fix = column.field.fix(Pack(axis=axis, offsets="offsets"))
        raise column.field.error(
            str(error), advice=f'Ask for framework="torch", or pack it:\n{fix}'
        ) from error
