"""`Pad` and `Stack` in the graph, from a batch that is padded at the end of each axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from anybatch._backends import get_backend
from anybatch._collate import (
    Column,
    Filling,
    Keep,
    Nested,
    Pack,
    Pad,
    Stack,
    fill_fix,
    must_be_largest,
    no_fill,
    resolve_fill,
)
from anybatch._core import BatchError
from anybatch.tensorflow._fields import GraphField
from anybatch.tensorflow._signature import planned_rows, round_up, static_shapes
from anybatch.tensorflow._tensors import pad_to, real_mask, shape_of


@dataclass(frozen=True)
class Fill:
    """What goes into a field's padding.

    `number` is written first. `then` is "edge" or one number a channel, to write over it. `refusal` is
    raised by the first batch that needs padding: lengths unknown to the graph may yet all be equal.
    Under `unless_largest`, a batch is spared in which the field is the largest of every sample.
    """

    number: Any
    then: Any = None
    refusal: BatchError | None = None
    unless_largest: bool = False


def find_fill(
    field: GraphField, fill: Any, columns: Sequence[Column], *, fillers: bool, flagged: bool
) -> Fill:
    layout, zero = field.layout, np.zeros((), field.dtype.as_numpy_dtype)
    if field.dtype == tf.string:
        return Fill(np.array(b"", object))
    if isinstance(layout, (Keep, Nested)) or (isinstance(layout, Pack) and not layout.length):
        return Fill(zero)
    if isinstance(layout, Pack):
        padded, filling = True, Filling(fill, 0, False, columns, in_graph=True)
    else:
        padded = isinstance(layout, Pad) and bool(field.unknown or layout.shapes or layout.multiple_of)
        filling = Filling(fill, 1 + fillers, flagged, columns, in_graph=True)
    try:
        value = resolve_fill(field.column, filling, padded=padded, axes=field.declared or ())
    except BatchError as error:
        if not padded or getattr(layout, "fill", None) is not None or (fillers and not flagged):
            raise
        return Fill(zero, refusal=error)
    if value is None:
        return Fill(zero)
    if padded and fill is None and must_be_largest(field.column):
        return Fill(zero, refusal=no_fill(field.column, columns), unless_largest=True)
    if isinstance(value, str) or value.ndim:
        if isinstance(layout, Pack):
            raise field.fault(
                "Pack needs one number as its fill", advice=f"Give one:\n{fill_fix(field.column)}"
            )
        then = value if isinstance(value, str) else get_backend("numpy").from_numpy(value, field.dtype.name)
        return Fill(zero, then)
    return Fill(get_backend("numpy").from_numpy(value, field.dtype.name))


def fitting(field: GraphField, lengths: Any) -> Any:
    """For each static shape of the field, whether it holds a sample of this shape."""
    return tf.reduce_all(
        tf.gather(lengths, field.declared or tf.zeros(0, tf.int32)) <= static_shapes(field.column), 1
    )


def too_large(field: GraphField, shapes: Any = None, others: str = "") -> BatchError:
    listed = (static_shapes(field.column) if shapes is None else shapes).tolist()
    problem = f"it{others} is larger than every static shape: {', '.join(map(str, map(tuple, listed)))}"
    advice = "Resize such samples, add a shape, or give max_shapes the largest sizes that occur: sizes=..."
    return field.fault(problem, advice=advice, verb="pad")


def finish_pad(
    field: GraphField, fill: Fill, batch: Any, sizes: Any, entry: Any, rows: Any, *, spared: Any
) -> list[Any]:
    """The padded field, then its masks.

    `entry` is the sampler's static shape, if there is one, and `spared` whether the fill's refusal is waived.
    """
    layout = Pad(axes=()) if isinstance(field.layout, Stack) else field.layout
    largest, count = tf.reduce_max(sizes, 0), shape_of(sizes)[0]
    checks, target, left = [], largest, layout.side == "left"
    if declared := field.declared:
        lengths = tf.gather(largest, declared)
        if layout.shapes is not None:
            fits = fitting(field, largest)
            checks.append(field.require(tf.reduce_any(fits), too_large(field), sizes))
            chosen = tf.argmax(fits) if planned_rows(field.column) is None else entry
            lengths = tf.gather(static_shapes(field.column), chosen)
        target = tf.tensor_scatter_nd_update(largest, [[a] for a in declared], round_up(lengths, layout))
    if fill.refusal is not None:
        checks.append(field.require(tf.equal(sizes, target) | spared, fill.refusal, sizes))
    with tf.control_dependencies(checks):
        shape = tf.concat([[count if rows is None else rows], target], 0)
        if rows is not None or layout.shapes is not None or layout.multiple_of is not None:
            batch = pad_to(batch, shape, fill.number)
        batch = tf.identity(batch)
    sizes = sizes if rows is None else pad_to(sizes, [rows, sizes.shape[1]], 0)
    moving = sorted({*field.unknown, *(declared or ())})
    if left or isinstance(fill.then, str):
        batch = _rearrange(batch, sizes, target, moving, left=left, edge=isinstance(fill.then, str))
    if isinstance(fill.then, np.ndarray):
        spread = [shape[0], *(target[a] if a in moving else 1 for a in range(len(field.shape)))]
        real = real_mask(sizes, target, moving, left=left) if moving else tf.range(shape[0]) < count
        batch = tf.where(tf.reshape(real, spread), batch, fill.then)
    axes = range(len(field.shape)) if declared is None else sorted(declared)
    if len(layout._siblings) > max(len(axes), 1):
        raise field.fault(f"mask names {len(layout._siblings)} levels, but only {len(axes)} axes are padded")
    depths = [len(axes)] if isinstance(layout.mask, str) else range(1, len(layout._siblings) + 1)
    masks = (
        real_mask(sizes, target, axes[:depth], left=left) if depth else tf.range(shape[0]) < count
        for depth in depths
    )
    return [batch, *masks]


def _rearrange(batch: Any, sizes: Any, target: Any, axes: list[int], *, left: bool, edge: bool) -> Any:
    """Move the padding before the data, or repeat the nearest real value in it."""
    for axis in axes:
        lengths, full = sizes[:, axis, None], target[axis]
        source = tf.range(full) - (full - lengths) * int(left)
        source = tf.maximum(tf.minimum(source, lengths - 1), 0) if edge else source % tf.maximum(full, 1)
        batch = tf.gather(batch, source, axis=axis + 1, batch_dims=1)
    return batch
