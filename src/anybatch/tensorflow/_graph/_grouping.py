"""Sending each sample to its bucket with `group_by_window`, and batching each bucket.

`group_by_window` computes a window's size and its padded shape from the window's key alone. Usually the key is the
index of the first bucket that holds the sample.

Under `mixing=0` only samples of one shape may share a key, and the shapes are not known beforehand. The key then has
a hash of the sample's lengths in its high bits. Its low bits have the number that the window needs: the index of a
static shape, or else the batch size. If two shapes ever shared a hash, their batches would be padded like any others.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from anybatch._collate import Pad
from anybatch._core import Array, Path
from anybatch._plan import PlanOptions
from anybatch.tensorflow._graph._buckets import Buckets
from anybatch.tensorflow._graph._flat_samples import FlatSamples
from anybatch.tensorflow._tf_data import without_autograph

_LOW_BITS = 20
_MOST_ROWS = 2**_LOW_BITS - 1


def batch_by_bucket(
    samples: FlatSamples, buckets: Buckets, options: PlanOptions, fills: Mapping[Path, Array]
) -> tf.data.Dataset:
    """Padded batches of flat samples, each of which ends in its key."""
    # A sample that no bucket holds goes on alone and unpadded, in one more bucket. `GraphBatcher` then reports it.
    shapes = np.vstack((buckets.shapes, np.full(buckets.shapes.shape[1], -1)))
    batch_sizes = np.append(buckets.rows, 1)

    def batch_size(key: tf.Tensor) -> tf.Tensor:
        if options.mixing == 0 and not buckets.static:
            return _low_bits(key)
        return tf.gather(batch_sizes, bucket_index(key, options))

    def batch_window(key: tf.Tensor, window: tf.data.Dataset) -> tf.data.Dataset:
        targets = None
        if buckets.static:
            targets = _lengths_by_field(buckets, tf.gather(shapes, bucket_index(key, options)))
        return samples.padded_batch(
            window, batch_size(key), fills, drop_last=options.drop_last, targets=targets
        )

    def key_of(vector: tf.Tensor) -> tf.Tensor:
        if options.mixing == 0:
            return _key_of_shape(samples, buckets, options, vector)
        return _first_bucket(samples, buckets, vector)

    return samples.with_key(key_of).group_by_window(
        without_autograph(lambda *sample: sample[-1]),
        without_autograph(batch_window),
        window_size_func=without_autograph(batch_size),
    )


def bucket_index(key: tf.Tensor, options: PlanOptions) -> tf.Tensor:
    if options.mixing == 0:
        return _low_bits(key)
    return key


def _lengths_by_field(buckets: Buckets, shape: tf.Tensor) -> dict[Path, dict[int, tf.Tensor]]:
    """One bucket's shape, as a length for each axis of each padded field."""
    lengths: dict[Path, dict[int, tf.Tensor]] = {}
    start = 0
    for field, axes in buckets.fields:
        if isinstance(field.layout, Pad) and axes:
            lengths[field.path] = {axis: shape[column] for column, axis in enumerate(axes, start)}
        start += len(axes)
    return lengths


def _first_bucket(samples: FlatSamples, buckets: Buckets, vector: tf.Tensor) -> tf.Tensor:
    """The first bucket that holds a sample, or the number of buckets if none does."""
    columns = []
    for field, axes in buckets.fields:
        columns += samples.vector_columns(field, axes)
    bounds = np.full((len(buckets.shapes) + 1, vector.shape[0]), np.iinfo(np.int64).max)
    bounds[:-1, columns] = buckets.shapes
    return tf.argmax(tf.reduce_all(vector <= bounds, 1))


def _key_of_shape(
    samples: FlatSamples, buckets: Buckets, options: PlanOptions, vector: tf.Tensor
) -> tf.Tensor:
    shapes = []
    for (field, axes), multiples in zip(buckets.fields, buckets.multiples):
        lengths = tf.gather(vector, samples.vector_columns(field, axes))
        shapes.append((lengths + (multiples - 1)) // multiples * multiples)

    if buckets.static:
        number = _first_bucket(samples, buckets, vector)
    else:
        number = tf.constant(min(options.batch_size or _MOST_ROWS, _MOST_ROWS), tf.int64)
        if options.budget is not None:
            elements = tf.maximum(sum(map(tf.reduce_prod, shapes)), 1)
            number = tf.clip_by_value(int(options.budget) // elements, 1, number)
    hashed = tf.bitcast(tf.fingerprint(tf.concat(shapes, 0)[None]), tf.int64)[0]
    return hashed - _low_bits(hashed) + number


def _low_bits(key: tf.Tensor) -> tf.Tensor:
    return key % 2**_LOW_BITS
