"""`Pack`, `Nested` and `Keep` in the graph. They take the real entries out of a padded batch.

So such a field briefly takes the memory of a padded batch.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from anybatch._backends import ragged_batch
from anybatch._collate import Nested, Pack, masked_fix
from anybatch._core import format_path, parse_path
from anybatch.tensorflow._graph._fields import GraphField, find_field
from anybatch.tensorflow._graph._flat_samples import PaddedPart
from anybatch.tensorflow._graph._pad import GraphFill
from anybatch.tensorflow._graph._tensors import move_axis, pad_to, real_entries, shape_of

_INT32_END = 2**31
_LARGEST_INDEX = 2**62
"""The largest uint64 could not be compared with an int64 count."""


def packed_lengths(field: GraphField, sizes: tf.Tensor) -> tf.Tensor:
    """Each sample's length along the packed axis, after any truncation that the layout asks for."""
    lengths = sizes[:, field.layout.axis]
    if getattr(field.layout, "truncate", False):
        return tf.minimum(lengths, field.layout.length)
    return lengths


def indexed_field(field: GraphField, fields: Sequence[GraphField]) -> GraphField:
    """The field that `shift_by` names."""
    other = find_field(fields, field.layout.shift_by)
    is_count = not other.shape and other.dtype.is_integer
    if not isinstance(other.layout, (Pack, Nested)) and not is_count:
        problem = f"it indexes {format_path(parse_path(field.layout.shift_by))!r}, which is not packed"
        raise field.error(problem, advice=f"Pack that field too:\n{other.fix(Pack())}", verb="pack")
    if not field.dtype.is_integer:
        raise field.error(f"{field.dtype.name} cannot index", advice=field.fix(dtype="int64"), verb="pack")
    return other


def finish_pack(
    field: GraphField,
    fill: GraphFill,
    part: PaddedPart,
    rows: tf.Tensor | None,
    indexed_counts: tf.Tensor | None,
) -> list[tf.Tensor]:
    """The packed field, and then its offsets, positions and segments.

    Args:
        rows: The number of rows, if the batch gets filler rows.
        indexed_counts: How many entries each sample has in the field that `shift_by` names.
    """
    layout = field.layout
    (axis,) = field.declared_axes or ()
    batch, sizes = part
    lengths = packed_lengths(field, sizes)
    total = tf.reduce_sum(lengths)
    starts = tf.cumsum(lengths, exclusive=True)
    count = shape_of(sizes)[0]

    other_axes = [other for other in field.unknown_axes if other != axis]
    with tf.control_dependencies(_require_equal_along(field, sizes, other_axes, lengths)):
        values = real_entries(move_axis(batch, axis + 1, 1), lengths[:, None], 1)
    segments = tf.repeat(tf.range(count), lengths)
    positions = tf.range(total) - tf.gather(starts, segments)
    if indexed_counts is not None:
        values = _shift_indices(field, values, segments, indexed_counts)

    if layout._lengths:
        length, checks = _static_length(field, fill, total, sizes)
        with tf.control_dependencies(checks):
            values = pad_to(values, tf.concat([[length], shape_of(values)[1:]], 0), fill.number)
            positions = pad_to(positions, [length], 0)
            segments = pad_to(segments, [length], -1)

    outputs = [move_axis(values, 0, axis)]
    if layout.offsets:
        slots = tf.cast(layout.max_samples or (count if rows is None else rows), tf.int64)
        problem = "there are more samples than max_samples, or their total length does not fit int32 offsets"
        error = field.error(problem, advice="Lower batch_size, or raise max_samples.", verb="pack")
        with tf.control_dependencies([field.require([count <= slots, total < _INT32_END], error, sizes)]):
            outputs.append(tf.cast(pad_to(starts, [slots + 1], total), tf.int32))
    if layout.positions:
        outputs.append(positions)
    if layout.segments:
        outputs.append(segments)
    return outputs


def _static_length(
    field: GraphField, fill: GraphFill, total: tf.Tensor, sizes: tf.Tensor
) -> tuple[tf.Tensor, list[tf.Operation]]:
    """The shortest of the layout's lengths that holds `total` entries, and the checks that one does."""
    choices = np.array(field.layout._lengths)
    fits = total <= choices
    length = tf.gather(choices, tf.argmax(fits))
    problem = f"the samples add up to more than the length {choices[-1]}"
    error = field.error(problem, advice="Raise the length, or lower batch_size.", verb="pack")
    checks = [field.require(fits[-1], error, sizes)]
    if fill.error is not None:
        checks.append(field.require(length <= total, fill.error, sizes))
    return length, checks


def _shift_indices(field: GraphField, values: tf.Tensor, segments: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    """Turn each sample's indices into its own entries into indices into the whole batch's."""

    def for_each_entry(by_sample: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.gather(by_sample, segments), [-1] + [1] * (len(field.shape) - 1))

    name = format_path(parse_path(field.layout.shift_by))
    out_of_range = field.error(
        f"it points outside its own sample's {name!r}, and so into a neighbour's", verb="pack"
    )
    too_narrow = field.error(
        f"{field.dtype.name} cannot index all entries of {name!r}",
        advice=f"Convert it:\n{field.fix(dtype='int64')}",
        verb="pack",
    )
    indices = tf.cast(values, tf.int64)
    is_in_range = (indices >= 0) & (indices < for_each_entry(counts))
    fits_dtype = tf.reduce_sum(counts) - 1 <= min(field.dtype.max, _LARGEST_INDEX)
    checks = [
        field.require(is_in_range, out_of_range, counts, "samples' counts"),
        field.require(fits_dtype, too_narrow, counts, "samples' counts"),
    ]
    with tf.control_dependencies(checks):
        return tf.cast(indices + for_each_entry(tf.cumsum(counts, exclusive=True)), field.dtype)


def finish_ragged(
    field: GraphField, parts: Sequence[PaddedPart], rows: tf.Tensor | None
) -> tf.RaggedTensor | tf.Tensor:
    """A ragged batch, or a dense one for a kept field of fixed shape."""
    if rows is not None:
        parts = _with_filler_rows(field, parts, rows)
    if len(parts) > 1:
        return _batch_of_ragged_samples(field, parts)

    batch, sizes = parts[0]
    last = max(field.declared_axes or field.unknown_axes, default=None)
    if last is None:
        return tf.ensure_shape(batch, (None, *field.shape))
    deeper_axes = [axis for axis in field.unknown_axes if axis > last]
    with tf.control_dependencies(_require_equal_along(field, sizes, deeper_axes, sizes[:, last])):
        values = tf.ensure_shape(real_entries(batch, sizes, last + 1), (None, *field.shape[last + 1 :]))
    return ragged_batch(values, sizes[:, : last + 1], (*field.shape[:last], None))


def _batch_of_ragged_samples(field: GraphField, parts: Sequence[PaddedPart]) -> tf.RaggedTensor:
    """The first part has the samples' flat values, and each other part their row lengths at one level."""
    (batch, sizes), *levels = parts
    entry_shape = tuple(field.example.flat_values.shape[1:])
    unknown_axes = [axis for axis, length in enumerate(entry_shape, start=1) if length is None]
    with tf.control_dependencies(_require_equal_along(field, sizes, unknown_axes, sizes[:, 0])):
        values = tf.ensure_shape(real_entries(batch, sizes, 1), (None, *entry_shape))
    row_lengths = [levels[0].sizes[:, 0]]
    for level in levels:
        row_lengths.append(real_entries(level.values, level.sizes, 1))
    return tf.RaggedTensor.from_nested_row_lengths(values, row_lengths, validate=False)


def _with_filler_rows(field: GraphField, parts: Sequence[PaddedPart], rows: tf.Tensor) -> list[PaddedPart]:
    """A filler row is empty along the ragged axes, and has the full length along the others."""
    filled = []
    for batch, sizes in parts:
        filler_shape = np.zeros((1, sizes.shape[1]), np.int64)
        if len(parts) == 1:
            for axis, length in enumerate(field.shape):
                if length is not None and axis not in (field.declared_axes or ()):
                    filler_shape[0, axis] = length
        filler_sizes = tf.tile(filler_shape, [rows - shape_of(sizes)[0], 1])
        batch = pad_to(batch, tf.concat([[rows], shape_of(batch)[1:]], 0), tf.zeros((), batch.dtype))
        filled.append(PaddedPart(batch, tf.concat([sizes, filler_sizes], 0)))
    return filled


def finish_sparse(field: GraphField, parts: Sequence[PaddedPart], rows: tf.Tensor | None) -> tf.SparseTensor:
    """One sparse tensor with a batch axis, as `Dataset.batch` gives. Filler rows have no entries."""
    values, indices, dense_shapes = parts
    counts = values.sizes
    samples = shape_of(counts)[0]
    sample_of_entry = tf.repeat(tf.range(samples), counts[:, 0])
    batch_indices = tf.concat([sample_of_entry[:, None], real_entries(indices.values, counts, 1)], 1)
    shape = tf.concat([[samples if rows is None else rows], tf.reduce_max(dense_shapes.values, 0)], 0)
    shape = tf.ensure_shape(shape, [1 + len(field.shape)])
    return tf.SparseTensor(batch_indices, real_entries(values.values, counts, 1), shape)


def _require_equal_along(
    field: GraphField, sizes: tf.Tensor, axes: Sequence[int], lengths: tf.Tensor
) -> list[tf.Operation]:
    """Stop a batch whose samples differ along `axes`. A sample whose length is 0 may have any shape."""
    if not axes:
        return []
    others = tf.gather(sizes, axes, axis=1)
    is_equal = tf.equal(others, tf.reduce_max(others, 0)) | (lengths[:, None] == 0)
    advice = f"Pad it instead:\n{masked_fix(field.column)}"
    if isinstance(field.layout, Nested):
        advice = f"Name the last axis that varies:\n{field.fix(axis=max(axes))}"
    problem = f"its samples differ along other axes than {getattr(field.layout, 'axis', 0)}"
    return [field.require(is_equal, field.error(problem, advice=advice, verb="pack"), sizes)]
