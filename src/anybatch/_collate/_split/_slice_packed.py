"""Slicing packed fields, so that a slice is what collating its samples would have given.

    batch         x [5, 6, 7, 8]   offsets [0, 1, 3, 4]   segments [0, 1, 1, 2]
    samples 1:3   x [6, 7, 8]      offsets [0, 2, 3]      segments [0, 0, 1]

That takes the field's bounds: where each sample starts, and then the total. They come from its sizes, offsets or
segments. Indices under `shift_by` show their own, and any other field borrows those of a field of its length.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from anybatch._backends import NativeArray
from anybatch._collate._layouts import Pack
from anybatch._collate._split._collated import (
    BatchNode,
    CollatedBatch,
    cumulative_bounds,
    slice_axis,
    to_host,
)
from anybatch._core import Array, BatchError, Path, Tree, format_path, parse_path

SliceFunctions: TypeAlias = dict[Path, Callable[[int, int], Tree]]
"""By location in the batch: a function from `start` and `stop` to that part of the value."""

_NO_BOUNDS = "is packed, and has neither sizes, offsets nor segments"


class CannotSlice(BatchError):
    """The batch could be read in more than one way, or in none."""


def cannot_slice(path: Path, problem: str) -> CannotSlice:
    name = repr(format_path(path)) if path else "it"
    return CannotSlice(f"The batch cannot be split safely: {name} {problem}.")


def plan_packed_slices(
    batch: CollatedBatch, fields: Mapping[BatchNode, Pack], count: int | None
) -> tuple[int, SliceFunctions]:
    """The number of samples, and how to slice each field and sibling. `count` is that number, if it is known."""
    bounds: dict[Path, Array] = {}
    for node in fields:
        own_bounds = node.packed_bounds()
        if own_bounds is not None:
            bounds[node.path] = own_bounds
    if count is None:
        count = max(map(len, bounds.values()), default=1) - 1
    for node, layout in fields.items():
        if node.path in bounds:
            bounds[node.path] = _bounds_for_count(bounds[node.path], count, node, layout)

    shifts = {}
    for node, layout in fields.items():
        if layout.shift_by is not None:
            shifts[node.path] = _index_shifts(batch, layout, bounds)
            if node.path not in bounds and layout.length is None:
                bounds[node.path] = _bounds_of_indices(node, layout, shifts[node.path])

    functions: SliceFunctions = {}
    for node, layout in fields.items():
        field_bounds = bounds[node.path] if node.path in bounds else _borrow_bounds(node, fields, bounds)
        axis = layout.axis % node.value.ndim
        functions[node.location] = partial(
            _slice_values, node.value, axis, field_bounds, shifts.get(node.path)
        )
        if offsets := node.packing_sibling("offsets"):
            functions[offsets.location] = partial(_slice_offsets, offsets.value, layout.max_samples)
        if positions := node.packing_sibling("positions"):
            functions[positions.location] = partial(_slice_values, positions.value, 0, field_bounds, None)
        if segments := node.packing_sibling("segments"):
            functions[segments.location] = partial(
                _slice_values, segments.value, 0, field_bounds, range(count)
            )
    return count, functions


def plan_row_slices(node: BatchNode) -> SliceFunctions:
    """How to slice `Pack(rows=...)` between its rows, which no sample spans."""
    functions: SliceFunctions = {}
    for part in (node, *node.siblings.values()):
        functions[part.location] = partial(slice_axis, part.value, 0)
    if segments := node.packing_sibling("segments"):
        functions[segments.location] = partial(_slice_segment_rows, segments.value)
    return functions


def _bounds_for_count(bounds: Array, count: int, node: BatchNode, layout: Pack) -> Array:
    """Exactly `count + 1` bounds. Empty samples at the end leave no trace in segments, and `max_samples` adds some."""
    lengths = np.diff(bounds)
    fits = bounds[0] == 0 and bounds[-1] <= node.value.shape[layout.axis]
    if not fits or (lengths < 0).any() or lengths[count:].any():
        raise cannot_slice(node.path, f"does not agree with the fields that describe its {count} samples")
    missing = max(count + 1 - len(bounds), 0)
    return np.pad(bounds, (0, missing), "edge")[: count + 1]


def _index_shifts(batch: CollatedBatch, layout: Pack, bounds: Mapping[Path, Array]) -> Array:
    assert layout.shift_by is not None
    indexed = parse_path(layout.shift_by)
    shifts = bounds[indexed] if indexed in bounds else batch.index_shifts(layout)
    if shifts is None:
        raise cannot_slice(indexed, _NO_BOUNDS)
    return shifts


def _bounds_of_indices(node: BatchNode, layout: Pack, shifts: Array) -> Array:
    """A shifted index points into its own sample, and so shows which sample it belongs to."""
    index: list[int | slice] = [0] * node.value.ndim
    index[layout.axis] = slice(None)
    owners = np.searchsorted(shifts, to_host(node.value[tuple(index)]), "right") - 1
    return cumulative_bounds(np.bincount(owners, minlength=len(shifts) - 1))


def _borrow_bounds(node: BatchNode, fields: Mapping[BatchNode, Pack], bounds: Mapping[Path, Array]) -> Array:
    """A field that nothing describes is of use only beside one of its length, as labels are beside boxes."""
    length = node.value.shape[fields[node].axis]
    candidates = set()
    for other, layout in fields.items():
        if other.path in bounds and other.value.shape[layout.axis] == length:
            candidates.add(tuple(bounds[other.path]))
    if len(candidates) != 1:
        raise cannot_slice(node.location, _NO_BOUNDS)
    return np.array(candidates.pop())


def _slice_values(
    array: NativeArray, axis: int, bounds: Array, shifts: Sequence[int] | Array | None, start: int, stop: int
) -> NativeArray:
    """The elements of the samples `start:stop`, less the shift of the first of them."""
    values = slice_axis(array, axis, bounds[start], bounds[stop])
    if shifts is None:
        return values
    return values - int(shifts[start])


def _slice_offsets(offsets: NativeArray, max_samples: int | None, start: int, stop: int) -> NativeArray:
    slots = max_samples or stop - start
    entries = [min(start + slot, stop) for slot in range(slots + 1)]
    return offsets[entries] - offsets[start]


def _slice_segment_rows(segments: NativeArray, start: int, stop: int) -> NativeArray:
    """These rows, with their samples numbered from 0. Padding stays -1."""
    rows = segments[start:stop]
    is_real = rows >= 0
    if not is_real.any():
        return rows
    return rows - is_real * rows[is_real].min()
