"""The lengths of a batch's arrays that the layouts fix beforehand, which go into the dataset's `element_spec`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from math import prod

import numpy as np
import tensorflow as tf

from anybatch._collate import Column, Pack, Pad, declared_shapes, static_shapes_of
from anybatch._core import Array, Shapes

PartialShape = tuple[int | None, ...]
"""A shape with None for each length that is known only at run time."""


def common_length(lengths: Iterable[int]) -> int | None:
    """The one length that occurs, or None if there are several."""
    distinct = set(lengths)
    if len(distinct) != 1:
        return None
    return int(distinct.pop())


def sampler_rows(column: Column) -> Sequence[int] | None:
    """The batch size of each static shape, if the field's `Pad(shapes=...)` came from a `BatchSampler`."""
    shapes = getattr(column.field.layout, "shapes", None)
    if isinstance(shapes, Mapping):
        shapes = declared_shapes(column)
    return getattr(shapes, "rows", None)


def static_shapes(column: Column) -> Array:
    """A padded field's static shapes as `[shapes, axes]`, in the order in which they are tried."""
    shapes = static_shapes_of(column, column.absolute_axes(column.field.layout.axes))
    if isinstance(declared_shapes(column), Shapes):
        return np.array(shapes, np.int64)
    return np.array(sorted(shapes, key=prod), np.int64)


def round_up(lengths: Array | tf.Tensor, layout: Pad) -> Array | tf.Tensor:
    """Lengths along a layout's axes, rounded up to its `multiple_of`."""
    multiples = np.array(layout.multiple_of or 1, np.int64)
    return (lengths + (multiples - 1)) // multiples * multiples


def output_shapes(column: Column, sample_shape: PartialShape, rows: int | None) -> list[PartialShape]:
    """The shape of a padded, stacked or packed field, and then those of its masks, offsets and so on."""
    if isinstance(column.field.layout, Pack):
        return _packed_shapes(column.field.layout, sample_shape, rows)
    return _padded_shapes(column, sample_shape, rows)


def _packed_shapes(layout: Pack, sample_shape: PartialShape, rows: int | None) -> list[PartialShape]:
    packed_rows = (layout.rows,) if layout.rows else ()
    length = common_length(layout._lengths)
    shape = list(sample_shape)
    shape[layout.axis] = length

    shapes: list[PartialShape] = [(*packed_rows, *shape)]
    if layout.offsets:
        most_samples = layout.max_samples or rows
        shapes.append((None if most_samples is None else most_samples + 1,))
    if layout.positions:
        shapes.append((*packed_rows, length))
    if layout.segments:
        shapes.append((*packed_rows, length))
    return shapes


def _padded_shapes(column: Column, sample_shape: PartialShape, rows: int | None) -> list[PartialShape]:
    layout = column.field.layout
    shape = list(sample_shape)
    axes = tuple(range(len(shape)))
    if getattr(layout, "axes", None) is not None:
        axes = column.absolute_axes(layout.axes)
        if layout.shapes is None:
            targets = np.array([[shape[axis] or 0 for axis in axes]], np.int64)
        else:
            targets = static_shapes(column)
        for axis, lengths in zip(axes, round_up(targets, layout).T):
            if shape[axis] is not None or layout.shapes is not None:
                shape[axis] = common_length(lengths)

    shapes: list[PartialShape] = [(rows, *shape)]
    padded_lengths = [shape[axis] for axis in sorted(axes)]
    for depth in mask_depths(layout, len(axes)):
        shapes.append((rows, *padded_lengths[:depth]))
    return shapes


def mask_depths(layout: Pad, padded_axes: int) -> Sequence[int]:
    """How many of the padded axes each mask covers. One name covers all, and several names one more axis each."""
    if isinstance(getattr(layout, "mask", None), str):
        return [padded_axes]
    return range(1, len(layout._siblings) + 1)
