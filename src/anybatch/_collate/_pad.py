"""Planning the outputs of `Pad` and `Stack`."""

from functools import partial
from math import prod
from typing import Any

import numpy as np

from anybatch._backends import Shape
from anybatch._collate._advice import fill_fix
from anybatch._collate._column import Column
from anybatch._collate._copy import fill_whole, length_mask, level_masks, region, write_sample, write_samples
from anybatch._collate._fill import Filling, resolve_fill
from anybatch._collate._layouts import Pad, Stack
from anybatch._collate._output import Output
from anybatch._collate._size_keys import FieldAxes, mask_axes
from anybatch._collate._target import extents, target_shape
from anybatch._core import Array, storage_dtype

# Below this many elements a row, one masked assignment beats a Python loop over the samples.
_SHORT_ROW = 2048


def plan_pad(column: Column, filling: Filling, entry: int | None) -> list[Output]:
    """The padded field, then its masks."""
    field = column.field
    layout: Any = _NO_AXES if isinstance(field.layout, Stack) else field.layout
    largest, ragged = extents(column)
    declared = None if layout.axes is None else column.absolute_axes(layout.axes)
    if column.levels:
        ragged = column.ragged_axes()
    target = target_shape(column, largest, declared, entry) if declared else largest
    padded = bool(ragged) or target != largest
    fill = resolve_fill(column, filling, padded=padded, axes=declared or ragged)
    if isinstance(fill, str) and column.levels:
        advice = f"Give a number:\n{fill_fix(column)}"
        raise field.fault('"edge" has no meaning for lists of uneven length', advice=advice, verb="pad")
    left = layout.side == "left"
    shape = (filling.rows, *target)
    if column.native:
        outputs = [Output(column, shape, column.dtype, partial(_pad_native, column, shape, fill, left), True)]
    else:
        outputs = [Output(column, shape, column.dtype, partial(_pad, column, fill, left, padded))]
    if layout.mask is not None:
        count = len(target if declared is None else declared)
        if not isinstance(layout.mask, str) and len(layout.mask) > count:
            raise field.fault(f"mask names {len(layout.mask)} levels, but only {count} axes are padded")
        for axes in mask_axes(layout, FieldAxes(len(target), declared)):
            write = partial(_write_mask, column, target, axes, left)
            outputs.append(Output(column, (filling.rows, *(target[a] for a in axes)), "bool", write))
    return outputs


_NO_AXES = Pad(axes=())


def _pad(column: Column, fill: Any, left: bool, padded: bool, out: Array) -> None:
    count, target = len(column.shapes), out.shape[1:]
    if len(out) > count:
        out[count:] = 0 if isinstance(fill, str) else fill
        out = out[:count]
    if not out.size:
        return
    if column.levels:
        out[...] = fill
        out[level_masks(column.levels, target, left)[-1]] = column.flat
    elif not padded and column.flat is not None:
        out.reshape(-1)[:] = column.flat
    elif not padded:
        assert column.arrays is not None
        column.backend.stack(column.arrays, out)
    elif prod(target) < _SHORT_ROW and not isinstance(fill, str) and _one_ragged_axis(column, target):
        lengths = next(zip(*column.shapes))
        fill_whole(out, fill)
        out[length_mask(lengths, target[0], left)] = _joined(column, (sum(lengths), *target[1:]))
    else:
        write_samples(out, column.samples(), fill, left)


def _one_ragged_axis(column: Column, target: Shape) -> bool:
    return len(target) == 1 or all(shape[1:] == target[1:] for shape in column.shapes)


def _joined(column: Column, shape: Shape) -> Array:
    if column.arrays is None:
        assert column.flat is not None
        return column.flat.reshape(shape)
    joined = np.empty(shape, storage_dtype(column.dtype))
    column.backend.concatenate(column.arrays, joined)
    return joined


def _pad_native(column: Column, shape: Shape, fill: Any, left: bool, _: None) -> Any:
    """Pad on the samples' own device, keeping their gradient."""
    backend, samples = column.backend, column.samples()
    like = samples[0]
    if isinstance(fill, np.ndarray):
        fill = backend.beside(backend.from_numpy(fill.copy(), column.dtype), like)
    tracked = any(map(backend.has_gradient, samples))
    if tracked:
        # Writes into one tensor would each copy the whole batch's gradient on the way back.
        rows = [backend.native_empty(shape[1:], column.dtype, like) for _ in range(shape[0])]
    else:
        rows = backend.native_empty(shape, column.dtype, like)
    for at in range(shape[0]):
        if at < len(samples):
            write_sample(rows[at], samples[at], fill, left)
        else:
            rows[at][...] = 0 if isinstance(fill, str) else fill
    return backend.module.stack(rows) if tracked else rows


def _write_mask(column: Column, target: Shape, axes: tuple[int, ...], left: bool, out: Array) -> None:
    count = len(column.shapes)
    out[count:] = False
    if column.levels and axes:
        deepest = level_masks(column.levels[: axes[-1] + 1], target, left)[-1]
        out[:count] = deepest.any(tuple(1 + axis for axis in range(axes[-1]) if axis not in axes))
    elif len(axes) == 1:
        out[:count] = length_mask([shape[axes[0]] for shape in column.shapes], out.shape[1], left)
    else:
        out[:count] = False
        for at, shape in enumerate(column.shapes):
            index: Any = (at, *region(tuple(shape[axis] for axis in axes), out.shape[1:], left))
            out[index] = True
