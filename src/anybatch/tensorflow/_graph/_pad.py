"""`Pad` and `Stack` in the graph, from a batch that `padded_batch` has padded at the end of each axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from anybatch._backends import get_backend
from anybatch._collate import (
    Column,
    FillContext,
    Keep,
    Nested,
    Pack,
    Pad,
    Stack,
    fill_fix,
    must_be_largest,
    no_fill_error,
    resolve_fill,
)
from anybatch._core import Array, BatchError
from anybatch._loader import Collate
from anybatch.tensorflow._graph._fields import GraphField
from anybatch.tensorflow._graph._flat_samples import PaddedPart
from anybatch.tensorflow._graph._tensors import pad_to, real_mask, shape_of
from anybatch.tensorflow._signature import mask_depths, round_up, sampler_rows, static_shapes


@dataclass(frozen=True)
class GraphFill:
    """What goes into a field's padding."""

    number: Array
    """The scalar that `padded_batch` writes. `per_channel` or `edge` is written over it."""
    per_channel: Array | None = None
    edge: bool = False
    error: BatchError | None = None
    """For a field with no safe fill. The first batch that needs padding raises it: unknown lengths may all be equal."""
    unless_largest: bool = False
    """Whether `error` is waived for a batch in which this field is the largest of every sample."""


def find_fill(field: GraphField, collator: Collate, columns: Sequence[Column], *, fillers: bool) -> GraphFill:
    """The fill that the collator would choose. `fillers` says whether batches get filler rows."""
    layout = field.layout
    if field.dtype == tf.string:
        return GraphFill(np.array(b"", object))
    zero = np.zeros((), field.dtype.as_numpy_dtype)
    if isinstance(layout, (Keep, Nested)) or (isinstance(layout, Pack) and not layout.length):
        return GraphFill(zero)

    has_flag = bool(collator.real)
    if isinstance(layout, Pack):
        is_padded = True
        filling = FillContext(collator.fill, 0, False, columns, in_graph=True)
    else:
        is_padded = isinstance(layout, Pad) and bool(
            field.unknown_axes or layout.shapes or layout.multiple_of
        )
        # The rows of a batch of one sample, since the field holds one example.
        rows = 2 if fillers else 1
        filling = FillContext(collator.fill, rows, has_flag, columns, in_graph=True)
    try:
        value = resolve_fill(field.column, filling, padded=is_padded, axes=field.declared_axes or ())
    except BatchError as error:
        has_own_fill = getattr(layout, "fill", None) is not None
        if not is_padded or has_own_fill or (fillers and not has_flag):
            raise
        return GraphFill(zero, error=error)

    if value is None:
        return GraphFill(zero)
    if is_padded and collator.fill is None and must_be_largest(field.column):
        return GraphFill(zero, error=no_fill_error(field.column, columns), unless_largest=True)
    if isinstance(layout, Pack) and (isinstance(value, str) or value.ndim):
        raise field.error("Pack needs one number as its fill", advice=f"Give one:\n{fill_fix(field.column)}")
    if isinstance(value, str):
        return GraphFill(zero, edge=True)
    converted = get_backend("numpy").from_numpy(value, field.dtype.name)
    if value.ndim:
        return GraphFill(zero, per_channel=converted)
    return GraphFill(converted)


def shapes_that_fit(field: GraphField, shape: tf.Tensor) -> tf.Tensor:
    """For each static shape of the field, whether it holds a sample of this shape."""
    lengths = tf.gather(shape, field.declared_axes or tf.zeros(0, tf.int32))
    return tf.reduce_all(lengths <= static_shapes(field.column), 1)


def too_large_error(field: GraphField, shapes: Array | None = None, other_fields: str = "") -> BatchError:
    if shapes is None:
        shapes = static_shapes(field.column)
    listed = ", ".join(str(tuple(shape)) for shape in shapes.tolist())
    advice = "Resize such samples, add a shape, or give max_shapes the largest sizes that occur: sizes=..."
    return field.error(
        f"it{other_fields} is larger than every static shape: {listed}", advice=advice, verb="pad"
    )


def finish_pad(
    field: GraphField,
    fill: GraphFill,
    part: PaddedPart,
    shape_index: tf.Tensor | None,
    rows: tf.Tensor | None,
    *,
    may_pad: tf.Tensor | bool,
) -> list[tf.Tensor]:
    """The padded field, and then its masks.

    Args:
        shape_index: Which of a sampler's static shapes the batch takes, if there are any.
        rows: The number of rows, if the batch gets filler rows.
        may_pad: Whether `fill.error` is waived for this batch.
    """
    layout = Pad(axes=()) if isinstance(field.layout, Stack) else field.layout
    batch, sizes = part
    count = shape_of(sizes)[0]
    left = layout.side == "left"

    target, checks = _target_shape(field, layout, sizes, shape_index)
    if fill.error is not None:
        checks.append(field.require(tf.equal(sizes, target) | may_pad, fill.error, sizes))
    with tf.control_dependencies(checks):
        shape = tf.concat([[count if rows is None else rows], target], 0)
        if rows is not None or layout.shapes is not None or layout.multiple_of is not None:
            batch = pad_to(batch, shape, fill.number)
        batch = tf.identity(batch)
    if rows is not None:
        sizes = pad_to(sizes, [rows, sizes.shape[1]], 0)

    def mask_over(axes: Sequence[int]) -> tf.Tensor:
        if not axes:
            return tf.range(shape[0]) < count
        return real_mask(sizes, target, axes, left=left)

    varying_axes = sorted({*field.unknown_axes, *(field.declared_axes or ())})
    if left or fill.edge:
        batch = _move_padding(batch, sizes, target, varying_axes, left=left, edge=fill.edge)
    if fill.per_channel is not None:
        lengths = [target[axis] if axis in varying_axes else 1 for axis in range(len(field.shape))]
        is_real = tf.reshape(mask_over(varying_axes), [shape[0], *lengths])
        batch = tf.where(is_real, batch, fill.per_channel)

    masked_axes = list(range(len(field.shape)))
    if field.declared_axes is not None:
        masked_axes = sorted(field.declared_axes)
    levels = len(layout._siblings)
    if levels > max(len(masked_axes), 1):
        raise field.error(f"mask names {levels} levels, but only {len(masked_axes)} axes are padded")
    masks = [mask_over(masked_axes[:depth]) for depth in mask_depths(layout, len(masked_axes))]
    return [batch, *masks]


def _target_shape(
    field: GraphField, layout: Pad, sizes: tf.Tensor, shape_index: tf.Tensor | None
) -> tuple[tf.Tensor, list[tf.Operation]]:
    """The shape that each sample is padded to, and the checks that the samples fit it."""
    largest = tf.reduce_max(sizes, 0)
    axes = field.declared_axes
    if not axes:
        return largest, []
    checks = []
    if layout.shapes is None:
        lengths = tf.gather(largest, axes)
    else:
        fits = shapes_that_fit(field, largest)
        checks.append(field.require(tf.reduce_any(fits), too_large_error(field), sizes))
        if sampler_rows(field.column) is None:
            shape_index = tf.argmax(fits)
        lengths = tf.gather(static_shapes(field.column), shape_index)
    target = tf.tensor_scatter_nd_update(largest, [[axis] for axis in axes], round_up(lengths, layout))
    return target, checks


def _move_padding(
    batch: tf.Tensor, sizes: tf.Tensor, target: tf.Tensor, axes: list[int], *, left: bool, edge: bool
) -> tf.Tensor:
    """With `left`, move the padding before the data. With `edge`, repeat the nearest real value in it."""
    for axis in axes:
        lengths = sizes[:, axis, None]
        padded_length = target[axis]
        shifts = padded_length - lengths if left else tf.zeros_like(lengths)
        source = tf.range(padded_length) - shifts
        if edge:
            source = tf.maximum(tf.minimum(source, lengths - 1), 0)
        else:
            source = source % tf.maximum(padded_length, 1)
        batch = tf.gather(batch, source, axis=axis + 1, batch_dims=1)
    return batch
