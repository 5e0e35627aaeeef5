"""The lengths of a batch's arrays that its layouts fix beforehand."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from anybatch._collate import Column, Pack, declared_shapes, static_shapes_of
from anybatch._core import Shapes
from anybatch.tensorflow._fields import Known


def only(lengths: Iterable[int]) -> int | None:
    """The one length that occurs, or None if there are several."""
    distinct = set(lengths)
    return int(distinct.pop()) if len(distinct) == 1 else None


def planned_rows(column: Column) -> Sequence[int] | None:
    """The batch size of each static shape, if the field's shapes are a sampler's."""
    given = getattr(column.field.layout, "shapes", None)
    return getattr(declared_shapes(column) if isinstance(given, Mapping) else given, "rows", None)


def static_shapes(column: Column) -> Any:
    """A padded field's static shapes as `[k, axes]`, in the order in which they are tried."""
    shapes = static_shapes_of(column, column.absolute_axes(column.field.layout.axes))
    ordered = shapes if isinstance(declared_shapes(column), Shapes) else sorted(shapes, key=prod)
    return np.array(ordered, np.int64)


def round_up(lengths: Any, layout: Any) -> Any:
    """Lengths along a layout's axes, as an array or a tensor, rounded up to its multiples."""
    steps = np.array(layout.multiple_of or 1, np.int64)
    return (lengths + (steps - 1)) // steps * steps


def output_shapes(column: Column, sample: Known, rows: int | None) -> list[Known]:
    """The shape of a padded, stacked or packed field and of each of its siblings."""
    layout, shape = column.field.layout, list(sample)
    if isinstance(layout, Pack):
        lead = (layout.rows,) if layout.rows else ()
        shape[layout.axis] = length = only(layout._lengths)
        slots = layout.max_samples or rows
        offsets = [(slots and slots + 1,)] * bool(layout.offsets)
        return [(*lead, *shape), *offsets, *[(*lead, length)] * (len(layout._siblings) - len(offsets))]
    axes = tuple(range(len(shape)))
    if getattr(layout, "axes", None) is not None:
        axes = column.absolute_axes(layout.axes)
        given = [[shape[axis] or 0 for axis in axes]] if layout.shapes is None else static_shapes(column)
        for axis, lengths in zip(axes, round_up(np.array(given, np.int64), layout).T):
            shape[axis] = None if shape[axis] is None and layout.shapes is None else only(lengths)
    masked = [shape[axis] for axis in sorted(axes)]
    depths = range(1, len(layout._siblings) + 1)
    if isinstance(getattr(layout, "mask", None), str):
        depths = range(len(masked), len(masked) + 1)
    return [(rows, *shape), *((rows, *masked[:depth]) for depth in depths)]
