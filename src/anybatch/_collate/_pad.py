"""Step 4 for `Pad` and `Stack`: the padded shape, the fill, and the functions that write the field and its masks.

    >>> import anybatch as ab
    >>> layout = ab.Pad(axes=0, multiple_of=4, fill=-1, mask="real")
    >>> ids, real = ab.Collate({"": layout})([[5], [6, 7]])
    >>> ids.tolist(), real.astype(int).tolist()
    ([[5, -1, -1, -1], [6, 7, -1, -1]], [[1, 0, 0, 0], [1, 1, 0, 0]])

There are two kinds of padding. Samples get padding up to the target shape. And a static batch size may add filler
rows after the last sample. `Stack` is a `Pad` with no axis that may vary, so it gets only the second kind.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np

from anybatch._backends import NativeArray, Shape
from anybatch._collate._field import Column, column_extents
from anybatch._collate._fill import align_with_channels, encode_fill, has_default_fill, needs_fill
from anybatch._collate._fixes import fill_does_not_fit, fill_fix, no_fill_error
from anybatch._collate._layouts import Pad, Stack
from anybatch._collate._size_tables import SampleAxes, mask_axes
from anybatch._collate._static_shapes import choose_static_shape
from anybatch._collate._write import (
    PlannedArray,
    fill_block,
    length_mask,
    nested_list_mask,
    region,
    write_sample,
    write_samples,
)
from anybatch._core import Array, storage_dtype

# Below this many elements a row, one masked assignment beats a Python loop over the samples.
_SHORT_ROW = 2048
_STACK_AS_PAD = Pad(axes=())


@dataclass(frozen=True, slots=True)
class FillContext:
    """What the choice of a field's fill depends on, apart from the field itself."""

    fill: float | Sequence[float] | str | None
    """The collator's `fill=`."""
    rows: int
    """The batch size, including filler rows."""
    flagged: bool
    """Whether the batch marks its filler rows, so that their values do not matter."""
    columns: Sequence[Column] = ()
    """All fields of the batch. The largest may have a default fill, and an error mentions the others."""
    in_graph: bool = False
    """If so, sizes are not known yet, and the `tf.data` graph finds the largest field by itself."""


def resolve_fill(column: Column, filling: FillContext, *, padded: bool, axes: tuple[int, ...] = ()) -> Any:
    """The fill from the field's layout, else the collator's, else the default. Raises if there is none.

    Args:
        padded: Whether the samples themselves get padding.
        axes: The axes that get it.

    Returns:
        `"edge"`, or an array in the column's storage dtype that broadcasts over a sample. None if no fill is needed.
    """
    own_fill = getattr(column.field.layout, "fill", None)
    fill: Any = own_fill
    if fill is None:
        has_filler_rows = filling.rows > len(column.shapes)
        if not padded and not has_filler_rows:
            return None
        fill = 0 if filling.flagged and not padded else filling.fill
    if fill is None:
        lacks_default = padded and not filling.in_graph and not has_default_fill(column, filling.columns)
        if lacks_default or needs_fill(column):
            raise no_fill_error(column, filling.columns, for_filler_rows=not padded)
        fill = 0
    if isinstance(fill, str):
        return fill
    try:
        encoded = encode_fill(fill, column.dtype)
    except ValueError as error:
        raise fill_does_not_fit(column, fill, is_own=own_fill is not None) from error
    if encoded.ndim:
        return align_with_channels(column, encoded, axes)
    return encoded


def plan_pad(column: Column, filling: FillContext, sampler_entry: int | None) -> list[PlannedArray]:
    """The padded field, then its masks. `sampler_entry` is the static shape that the whole batch has chosen."""
    field = column.field
    layout = _STACK_AS_PAD if isinstance(field.layout, Stack) else field.layout
    largest, ragged = column_extents(column)
    if column.levels:
        ragged = column.ragged_axes()
    declared = None
    target = largest
    if layout.axes is not None:
        declared = column.absolute_axes(layout.axes)
    if declared:
        target = _target_shape(column, largest, declared, sampler_entry)

    padded = bool(ragged) or target != largest
    fill = resolve_fill(column, filling, padded=padded, axes=declared or ragged)
    if isinstance(fill, str) and column.levels:
        advice = f"Give a number:\n{fill_fix(column)}"
        raise field.error('"edge" has no meaning for lists of uneven length', advice=advice, verb="pad")

    left = layout.side == "left"
    shape = (filling.rows, *target)
    if column.native:
        write = partial(_pad_on_device, column, shape, fill, left)
    else:
        write = partial(_write_padded, column, fill, left, padded)
    arrays = [PlannedArray(column, shape, column.dtype, write, column.native)]
    if layout.mask is not None:
        arrays += _plan_masks(column, layout, shape, declared)
    return arrays


def _target_shape(column: Column, largest: Shape, axes: tuple[int, ...], sampler_entry: int | None) -> Shape:
    """The padded shape of one sample: the largest lengths, raised to a static shape and to multiples."""
    layout: Pad = column.field.layout
    target = list(largest)
    if layout.shapes is not None:
        for axis, length in zip(axes, choose_static_shape(column, axes, sampler_entry)):
            target[axis] = length
    if layout.multiple_of is not None:
        multiples = layout.multiple_of
        if isinstance(multiples, int):
            multiples = [multiples] * len(axes)
        for axis, multiple in zip(axes, multiples):
            target[axis] += -target[axis] % multiple
    return tuple(target)


def _plan_masks(
    column: Column, layout: Pad, shape: Shape, declared: tuple[int, ...] | None
) -> list[PlannedArray]:
    rows, target = shape[0], shape[1:]
    axis_count = len(target if declared is None else declared)
    if isinstance(layout.mask, tuple) and len(layout.mask) > axis_count:
        raise column.field.error(
            f"mask names {len(layout.mask)} levels, but only {axis_count} axes are padded"
        )
    masks = []
    for axes in mask_axes(layout, SampleAxes(len(target), declared)):
        mask_shape = (rows, *[target[axis] for axis in axes])
        write = partial(_write_mask, column, target, axes, layout.side == "left")
        masks.append(PlannedArray(column, mask_shape, "bool", write))
    return masks


def _write_padded(column: Column, fill: Any, left: bool, padded: bool, out: Array) -> None:
    """`fill` is as `resolve_fill` returns it."""
    count = len(column.shapes)
    target = out.shape[1:]
    repeats_edge = isinstance(fill, str)
    if len(out) > count:
        out[count:] = 0 if repeats_edge else fill
        out = out[:count]
    if not out.size:
        return
    if column.levels:
        out[...] = fill
        out[nested_list_mask(column.levels, target, left)] = column.flat
    elif not padded and column.flat is not None:
        out.reshape(-1)[:] = column.flat
    elif not padded:
        assert column.arrays is not None
        column.backend.stack(column.arrays, out)
    elif prod(target) < _SHORT_ROW and not repeats_edge and _only_first_axis_varies(column, target):
        lengths = next(zip(*column.shapes))
        fill_block(out, fill)
        out[length_mask(lengths, target[0], left)] = _concatenate(column, (sum(lengths), *target[1:]))
    else:
        write_samples(out, column.samples(), fill, left)


def _only_first_axis_varies(column: Column, target: Shape) -> bool:
    return len(target) == 1 or all(shape[1:] == target[1:] for shape in column.shapes)


def _concatenate(column: Column, shape: Shape) -> Array:
    if column.arrays is None:
        assert column.flat is not None
        return column.flat.reshape(shape)
    joined = np.empty(shape, storage_dtype(column.dtype))
    column.backend.concatenate(column.arrays, joined)
    return joined


def _pad_on_device(column: Column, shape: Shape, fill: NativeArray, left: bool) -> NativeArray:
    """Pad in the samples' own library, which keeps their device and their gradient."""
    backend = column.backend
    samples = column.samples()
    like = samples[0]
    if isinstance(fill, np.ndarray):
        fill = backend.to_device_of(backend.from_numpy(fill.copy(), column.dtype), like)
    has_gradient = any(map(backend.has_gradient, samples))
    if has_gradient:
        # Writes into one tensor would each copy the whole batch's gradient on the way back.
        rows = [backend.native_empty(shape[1:], column.dtype, like) for _ in range(shape[0])]
    else:
        rows = backend.native_empty(shape, column.dtype, like)
    for row, sample in enumerate(samples):
        write_sample(rows[row], sample, fill, left)
    for row in range(len(samples), shape[0]):
        rows[row][...] = 0 if isinstance(fill, str) else fill
    if has_gradient:
        return backend.module.stack(rows)
    return rows


def _write_mask(column: Column, target: Shape, axes: tuple[int, ...], left: bool, out: Array) -> None:
    count = len(column.shapes)
    out[count:] = False
    if column.levels and axes:
        full_mask = nested_list_mask(column.levels[: axes[-1] + 1], target, left)
        other_axes = tuple(1 + axis for axis in range(axes[-1]) if axis not in axes)
        out[:count] = full_mask.any(other_axes)
    elif len(axes) == 1:
        out[:count] = length_mask([shape[axes[0]] for shape in column.shapes], out.shape[1], left)
    else:
        out[:count] = False
        for row, shape in enumerate(column.shapes):
            lengths = tuple(shape[axis] for axis in axes)
            index: tuple[int | slice, ...] = (row, *region(lengths, out.shape[1:], left))
            out[index] = True
