"""`Pack`, `Nested` and `Keep` in the graph, from a batch that is padded at the end of each axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from anybatch._backends import ragged_batch
from anybatch._collate import Nested, Pack, masked_fix
from anybatch._core import format_path, no_such_path, parse_path, path_matches
from anybatch.tensorflow._fields import GraphField
from anybatch.tensorflow._pad import Fill
from anybatch.tensorflow._tensors import move_axis, pad_to, real_entries, shape_of


def packed_lengths(field: GraphField, sizes: Any) -> Any:
    """Each sample's length along the packed axis, after any cut that the layout asks for."""
    lengths = sizes[:, field.layout.axis]
    return tf.minimum(lengths, field.layout.length) if getattr(field.layout, "truncate", False) else lengths


def indexed_field(field: GraphField, fields: Sequence[GraphField]) -> GraphField:
    """The field that `shift_by` names."""
    path = parse_path(field.layout.shift_by)
    other = next((candidate for candidate in fields if path_matches(path, candidate.path)), None)
    if other is None:
        raise no_such_path(path, [candidate.path for candidate in fields])
    if not isinstance(other.layout, (Pack, Nested)) and (other.shape or not other.dtype.is_integer):
        advice = f"Pack that field too:\n{other.fix(Pack())}"
        raise field.fault(
            f"it indexes {format_path(path)!r}, which is not packed", advice=advice, verb="pack"
        )
    if not field.dtype.is_integer:
        raise field.fault(f"{field.dtype.name} cannot index", advice=field.fix(dtype="int64"), verb="pack")
    return other


def finish_pack(field: GraphField, fill: Fill, batch: Any, sizes: Any, rows: Any, counts: Any) -> list[Any]:
    """The packed field, then its offsets, positions and segments. `counts` are those of `shift_by`."""
    layout, (axis,) = field.layout, field.declared or ()
    lengths = packed_lengths(field, sizes)
    total, starts, count = tf.reduce_sum(lengths), tf.cumsum(lengths, exclusive=True), shape_of(sizes)[0]
    others = [other for other in field.unknown if other != axis]
    with tf.control_dependencies(_check_even(field, sizes, others, lengths)):
        values = real_entries(move_axis(batch, axis + 1, 1), lengths[:, None], 1)
    segments = tf.repeat(tf.range(count), lengths)
    positions = tf.range(total) - tf.gather(starts, segments)
    if counts is not None:
        values = _shift(field, values, segments, counts)
    if layout._lengths:
        problem = f"the samples add up to more than the length {layout._lengths[-1]}"
        fault = field.fault(problem, advice="Raise the length, or lower batch_size.", verb="pack")
        fits = total <= np.array(layout._lengths)
        length = tf.gather(np.array(layout._lengths), tf.argmax(fits))
        checks = [field.require(fits[-1], fault, sizes)]
        checks += [field.require(length <= total, fill.refusal, sizes)] if fill.refusal else []
        with tf.control_dependencies(checks):
            values = pad_to(values, tf.concat([[length], shape_of(values)[1:]], 0), fill.number)
            positions, segments = pad_to(positions, [length], 0), pad_to(segments, [length], -1)
    outputs = [move_axis(values, 0, axis)]
    if layout.offsets:
        slots = tf.cast(layout.max_samples or (count if rows is None else rows), tf.int64)
        problem = "there are more samples than max_samples, or their total length does not fit int32 offsets"
        fault = field.fault(problem, advice="Lower batch_size, or raise max_samples.", verb="pack")
        with tf.control_dependencies([field.require([count <= slots, total < 2**31], fault, sizes)]):
            outputs.append(tf.cast(pad_to(starts, [slots + 1], total), tf.int32))
    return outputs + [positions] * bool(layout.positions) + [segments] * bool(layout.segments)


def finish_ragged(field: GraphField, parts: Sequence[tuple[Any, Any]], rows: Any) -> Any:
    """A `tf.RaggedTensor` from each part's padded batch and sizes; a dense one for a kept fixed shape."""
    if rows is not None:
        blank = tf.zeros((), field.dtype)
        parts = [
            (
                pad_to(batch, tf.concat([[rows], shape_of(batch)[1:]], 0), 0 if at else blank),
                _with_empty_rows(sizes, rows, field.shape if len(parts) == 1 else None, field),
            )
            for at, (batch, sizes) in enumerate(parts)
        ]
    (batch, sizes), *partitions = parts
    if partitions:
        inner = tuple(field.example.flat_values.shape[1:])
        unknown = [at for at, length in enumerate(inner, 1) if length is None]
        with tf.control_dependencies(_check_even(field, sizes, unknown, sizes[:, 0])):
            values = tf.ensure_shape(real_entries(batch, sizes, 1), (None, *inner))
        lengths = [partitions[0][1][:, 0], *(real_entries(*partition, 1) for partition in partitions)]
        return tf.RaggedTensor.from_nested_row_lengths(values, lengths, validate=False)
    last = max(field.declared or field.unknown, default=None)
    if last is None:
        return tf.ensure_shape(batch, (None, *field.shape))
    deeper = [axis for axis in field.unknown if axis > last]
    with tf.control_dependencies(_check_even(field, sizes, deeper, sizes[:, last])):
        values = tf.ensure_shape(real_entries(batch, sizes, last + 1), (None, *field.shape[last + 1 :]))
    return ragged_batch(values, sizes[:, : last + 1], (*field.shape[:last], None))


def finish_sparse(field: GraphField, parts: Sequence[tuple[Any, Any]], rows: Any) -> Any:
    """One `tf.SparseTensor` with a batch axis, as `Dataset.batch` gives. Filler rows have no entries."""
    (values, counts), (indices, _), (shapes, _) = parts
    count = shape_of(counts)[0]
    owners = tf.repeat(tf.range(count), counts[:, 0])
    indices = tf.concat([owners[:, None], real_entries(indices, counts, 1)], 1)
    shape = tf.concat([[count if rows is None else rows], tf.reduce_max(shapes, 0)], 0)
    return tf.SparseTensor(
        indices, real_entries(values, counts, 1), tf.ensure_shape(shape, [1 + len(field.shape)])
    )


def _with_empty_rows(sizes: Any, rows: Any, shape: Any, field: GraphField) -> Any:
    """Sizes for filler rows: nothing along the ragged axes, and full length along the others."""
    known = [0] * sizes.shape[1] if shape is None else [length or 0 for length in shape]
    empty = [0 if axis in (field.declared or ()) else length for axis, length in enumerate(known)]
    return tf.concat([sizes, tf.tile(np.array([empty], np.int64), [rows - shape_of(sizes)[0], 1])], 0)


def _check_even(field: GraphField, sizes: Any, axes: Sequence[int], lengths: Any) -> list[Any]:
    """Stop a batch whose samples differ along `axes`. One whose length is 0 has no say."""
    if not axes:
        return []
    others = tf.gather(sizes, axes, axis=1)
    even = tf.equal(others, tf.reduce_max(others, 0)) | (lengths[:, None] == 0)
    advice = f"Pad it instead:\n{masked_fix(field.column)}"
    if isinstance(field.layout, Nested):
        advice = f"Name the last axis that varies:\n{field.fix(axis=max(axes))}"
    problem = f"its samples differ along other axes than {getattr(field.layout, 'axis', 0)}"
    return [field.require(even, field.fault(problem, advice=advice, verb="pack"), sizes)]


def _shift(field: GraphField, values: Any, segments: Any, counts: Any) -> Any:
    def beside(numbers: Any) -> Any:
        return tf.reshape(tf.gather(numbers, segments), [-1] + [1] * (len(field.shape) - 1))

    name, indices = format_path(parse_path(field.layout.shift_by)), tf.cast(values, tf.int64)
    outside = field.fault(
        f"it points outside its own sample's {name!r}, and so into a neighbour's", verb="pack"
    )
    problem = f"{field.dtype.name} cannot index all entries of {name!r}"
    narrow = field.fault(problem, advice=f"Convert it:\n{field.fix(dtype='int64')}", verb="pack")
    checks = [
        field.require((indices >= 0) & (indices < beside(counts)), outside, counts, "samples' counts"),
        field.require(
            tf.reduce_sum(counts) - 1 <= min(field.dtype.max, 2**62), narrow, counts, "samples' counts"
        ),
    ]
    with tf.control_dependencies(checks):
        return tf.cast(indices + beside(tf.cumsum(counts, exclusive=True)), field.dtype)
