"""Padding and masks in the graph, at any rank. Most of TensorFlow's own kernels stop at five or six axes."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf
from numpy.typing import ArrayLike

PADDED_BATCH_RANK = 5
"""`padded_batch` rejects samples of higher rank: test_samples_of_rank_six_and_up."""

_PAD_RANK = 6
"""`tf.pad` rejects tensors of higher rank."""


def shape_of(tensor: tf.Tensor) -> tf.Tensor:
    return tf.shape(tensor, tf.int64)


def pad_to(tensor: tf.Tensor, shape: tf.Tensor, fill: ArrayLike) -> tf.Tensor:
    """Pad the end of each axis. Nothing is copied if the tensor has that shape already."""
    rank = tensor.shape.rank
    if rank <= _PAD_RANK:
        after = shape - shape_of(tensor)
        return tf.pad(tensor, tf.stack([tf.zeros_like(after), after], 1), constant_values=fill)

    # Each axis is padded in turn, as the middle one of three.
    for axis in range(rank):
        current = shape_of(tensor)
        outer = tf.reduce_prod(current[:axis])
        inner = tf.reduce_prod(current[axis + 1 :])
        folded = tf.reshape(tensor, [outer, current[axis], inner])
        padded = pad_to(folded, [outer, shape[axis], inner], fill)
        lengths = tf.unstack(current, rank)
        lengths[axis] = shape[axis]
        tensor = tf.reshape(padded, lengths)
    return tensor


def unflatten(rows: tf.Tensor, sizes: tf.Tensor, fill: tf.Tensor) -> tf.Tensor:
    """A padded batch, from a padded batch of flattened samples and their `[B, rank]` shapes."""
    largest = tf.reduce_max(sizes, 0)

    def restore(row_and_shape: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        row, shape = row_and_shape
        sample = tf.reshape(row[: tf.reduce_prod(shape)], shape)
        return pad_to(sample, largest, fill)

    sample_spec = tf.TensorSpec([None] * sizes.shape[1], rows.dtype)
    return tf.map_fn(restore, (rows, sizes), fn_output_signature=sample_spec)


def real_mask(sizes: tf.Tensor, target: tf.Tensor, axes: Sequence[int], *, left: bool = False) -> tf.Tensor:
    """A boolean `[B, *target[axes]]`, True where data is real."""
    rows = shape_of(sizes)[0]
    # The mask is kept flat as `[B, length]` until the end, since `&` broadcasts over only five axes.
    mask = tf.ones([rows, 1], tf.bool)
    length = 1
    for axis in axes:
        positions = tf.range(target[axis])
        if left:
            positions = positions[::-1]
        along_axis = positions < sizes[:, axis, None]
        length *= target[axis]
        if axis == axes[0]:
            mask = along_axis
        else:
            mask = tf.reshape(mask[:, :, None] & along_axis[:, None, :], [rows, length])
    return tf.reshape(mask, [rows, *(target[axis] for axis in axes)])


def real_entries(padded: tf.Tensor, sizes: tf.Tensor, depth: int) -> tf.Tensor:
    """The real entries along the first `depth` axes of each sample, one sample after another."""
    shape = shape_of(padded)
    mask = real_mask(sizes, shape[1:], range(depth))
    entry_shape = [shape[axis] for axis in range(depth + 1, padded.shape.rank)]
    entries = tf.reshape(padded, [tf.size(mask, tf.int64), *entry_shape])
    return tf.gather(entries, tf.where(tf.reshape(mask, [-1]))[:, 0])


def move_axis(tensor: tf.Tensor, source: int, destination: int) -> tf.Tensor:
    if source == destination:
        return tensor
    order = list(range(tensor.shape.rank))
    order.remove(source)
    order.insert(destination, source)
    return tf.transpose(tensor, order)
