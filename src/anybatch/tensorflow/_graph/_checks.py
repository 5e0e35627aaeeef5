"""The collator's own rules about faulty samples and default fills, run on the sizes of a batch in the graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import inf

import tensorflow as tf

from anybatch._collate import Column, Keep, SizeOps, is_largest_in_sample, shape_checks_for
from anybatch._core import Path
from anybatch.tensorflow._graph._fields import GraphField

_GRAPH_ARITHMETIC = SizeOps(
    all=tf.reduce_all,
    any=tf.reduce_any,
    min=tf.reduce_min,
    max=tf.reduce_max,
    prod=tf.reduce_prod,
    count=tf.math.count_nonzero,
    where=tf.where,
)


def columns_of(fields: Sequence[GraphField]) -> list[Column]:
    """The fields that the collator would read as arrays."""
    return [field.column for field in fields if not isinstance(field.layout, Keep) and field.is_dense]


def check_shapes(
    field: GraphField, fields: Sequence[GraphField], sizes: Mapping[Path, tf.Tensor]
) -> list[tf.Operation]:
    """Operations that stop a batch in which some samples of a padded field are faulty, not ragged."""
    bounds = [(0, inf) if length is None else (length, length) for length in field.shape]
    operations = []
    for check in shape_checks_for(field.column, bounds, columns_of(fields)):
        is_faulty = check.find(_GRAPH_ARITHMETIC, lambda column: sizes[column.field.path])
        positions = tf.where(is_faulty)
        shown = tf.concat([positions, tf.gather(sizes[field.path], positions[:, 0])], 1)
        label = "positions in the batch of the samples at fault, and their shapes"
        operations.append(field.require(~is_faulty, check.error([]), shown, label))
    return operations


def is_largest_field(
    field: GraphField, fields: Sequence[GraphField], sizes: Mapping[Path, tf.Tensor]
) -> tf.Tensor:
    """Whether the field is the largest of every sample in the batch."""
    arrays = [other for other in fields if other.shape and other.dtype != tf.string]
    return is_largest_in_sample(
        _GRAPH_ARITHMETIC, field, arrays, lambda other: tf.reduce_prod(sizes[other.path], 1)
    )
