"""Padding and masks in the graph, at any rank. Most of TensorFlow's own kernels stop at five or six axes."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

PADDED_BATCH_RANK = 5
"""`padded_batch` rejects samples of higher rank: test_samples_of_rank_six_and_up."""

_PAD_RANK = 6


def shape_of(tensor: Any) -> Any:
    return tf.shape(tensor, tf.int64)


def pad_to(tensor: Any, shape: Any, fill: Any) -> Any:
    """Pad the end of each axis. Nothing is copied if the tensor has that shape already."""
    rank = tensor.shape.rank
    if rank <= _PAD_RANK:
        after = shape - shape_of(tensor)
        return tf.pad(tensor, tf.stack([tf.zeros_like(after), after], 1), constant_values=fill)
    for axis in range(rank):
        own = shape_of(tensor)
        outer, inner = tf.reduce_prod(own[:axis]), tf.reduce_prod(own[axis + 1 :])
        lines = pad_to(tf.reshape(tensor, [outer, own[axis], inner]), [outer, shape[axis], inner], fill)
        tensor = tf.reshape(lines, [shape[at] if at == axis else own[at] for at in range(rank)])
    return tensor


def unflatten(rows: Any, sizes: Any, fill: Any) -> Any:
    """A padded batch, from a padded batch of flattened samples and their `[B, rank]` shapes."""
    rank, largest = sizes.shape[1], tf.reduce_max(sizes, 0)

    def restore(pair: tuple[Any, Any]) -> Any:
        row, size = pair
        return pad_to(tf.reshape(row[: tf.reduce_prod(size)], size), largest, fill)

    return tf.map_fn(restore, (rows, sizes), fn_output_signature=tf.TensorSpec([None] * rank, rows.dtype))


def real_mask(sizes: Any, target: Any, axes: Sequence[int], *, left: bool = False) -> Any:
    """A boolean `[B, *target[axes]]`, True where data is real."""
    rows = shape_of(sizes)[0]
    mask, length = tf.ones([rows, 1], tf.bool), 1
    for at, axis in enumerate(axes):
        positions = tf.range(target[axis])
        line = (positions[::-1] if left else positions) < sizes[:, axis, None]
        length *= target[axis]
        mask = tf.reshape(mask[:, :, None] & line[:, None, :], [rows, length]) if at else line
    return tf.reshape(mask, [rows, *(target[axis] for axis in axes)])


def real_entries(padded: Any, sizes: Any, depth: int) -> Any:
    """The real entries along the first `depth` axes of each sample, one sample after another."""
    shape = shape_of(padded)
    mask = real_mask(sizes, shape[1:], range(depth))
    inner = [shape[axis] for axis in range(depth + 1, padded.shape.rank)]
    entries = tf.reshape(padded, [tf.size(mask, tf.int64), *inner])
    return tf.gather(entries, tf.where(tf.reshape(mask, [-1]))[:, 0])


def move_axis(tensor: Any, source: int, destination: int) -> Any:
    order = [axis for axis in range(tensor.shape.rank) if axis != source]
    order.insert(destination, source)
    return tensor if source == destination else tf.transpose(tensor, order)
