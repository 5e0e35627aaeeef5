"""Cutting packed fields, with the offsets, positions and segments that describe them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from anybatch._collate import Pack
from anybatch._core import Array, BatchError, Path, format_path, parse_path

Takes = dict[Path, Callable[[int, int], Any]]


def refusal(path: Path, problem: str) -> BatchError:
    name = repr(format_path(path)) if path else "it"
    return BatchError(
        f"The batch cannot be split safely: {name} {problem}. Say how it was built, or split it yourself:\n"
        "  accumulate(..., layouts=collate.layouts)\n"
        "  accumulate(..., split=lambda batch: [first_half, second_half])"
    )


@dataclass(frozen=True)
class Packed:
    """A packed array, where it is in the batch, and the same of each sibling by its role."""

    path: Path
    array: Any
    layout: Pack
    siblings: Mapping[str, tuple[Path, Any]]

    @property
    def axis(self) -> int:
        return int(self.layout.axis % self.array.ndim)

    @property
    def length(self) -> int:
        return int(self.array.shape[self.axis])


def plan_packed(
    fields: Mapping[Path, Packed], sizes: Mapping[Path, Array], arrays: Mapping[Path, Any], counts: list[int]
) -> tuple[list[int], Takes]:
    """What is now known of the number of samples, and how to cut each packed field and sibling."""
    bounds = {path: found for path, f in fields.items() if (found := _bounds(f, sizes.get(path))) is not None}
    count = counts[0] if counts else max((len(edges) - 1 for edges in bounds.values()), default=0)
    for path, edges in bounds.items():
        # Empty samples at the end leave no trace in segments, and `max_samples` adds some to offsets.
        if (
            (np.diff(edges) < 0).any()
            or edges[0]
            or edges[-1] > fields[path].length
            or np.diff(edges[count:]).any()
        ):
            raise refusal(path, f"does not agree with the fields that describe its {count} samples")
        bounds[path] = np.pad(edges, (0, max(count + 1 - len(edges), 0)), "edge")[: count + 1]
    shifts = {}
    for path, field in fields.items():
        if field.layout.shift_by is not None:
            shifts[path] = _starts_of(field, bounds, arrays)
            if path not in bounds and field.layout.length is None:
                bounds[path] = _bounds_of_indices(field, shifts[path])
    takes: Takes = {}
    for path, field in fields.items():
        edges = bounds[path] if path in bounds else _shared_bounds(field, fields, bounds)
        takes[field.path] = partial(_cut, field.array, field.axis, edges, shifts.get(path))
        for role, (place, array) in field.siblings.items():
            if role == "offsets":
                takes[place] = partial(_cut_offsets, array, field.layout.max_samples)
            else:
                takes[place] = partial(_cut, array, 0, edges, range(count) if role == "segments" else None)
    return counts or [count], takes


def cut_rows(field: Packed) -> Takes:
    """How to cut `Pack(rows=...)` between rows, which no sample spans."""

    def rows(array: Any, renumber: bool, start: int, stop: int) -> Any:
        piece = array[start:stop]
        return piece - (piece >= 0) * piece[piece >= 0].min() if renumber and (piece >= 0).any() else piece

    siblings = {
        place: partial(rows, array, role == "segments") for role, (place, array) in field.siblings.items()
    }
    return {field.path: partial(rows, field.array, False), **siblings}


def _bounds(field: Packed, sizes: Array | None) -> Array | None:
    """Where each sample starts, and then the total, if the field's own sizes or siblings tell."""
    if sizes is not None:
        return np.cumsum([0, *sizes[:, field.axis]])
    if "offsets" in field.siblings:
        return np.array(field.siblings["offsets"][1].tolist())
    if "segments" in field.siblings:
        segments = np.array(field.siblings["segments"][1].tolist(), np.int64)
        return np.cumsum([0, *np.bincount(segments[segments >= 0])])
    return None


def _starts_of(field: Packed, bounds: Mapping[Path, Array], arrays: Mapping[Path, Any]) -> Array:
    """What was added to each sample of a field of indices."""
    assert field.layout.shift_by is not None
    target = parse_path(field.layout.shift_by)
    if target in bounds:
        return bounds[target]
    if target in arrays:
        return np.cumsum([0, *arrays[target].tolist()])
    raise refusal(target, "is packed, and has neither sizes, offsets nor segments")


def _bounds_of_indices(field: Packed, starts: Array) -> Array:
    """Each index points into its own sample, which therefore shows."""
    lead = field.array[tuple(slice(None) if axis == field.axis else 0 for axis in range(field.array.ndim))]
    owners = np.searchsorted(starts, lead.tolist(), "right") - 1
    return np.cumsum([0, *np.bincount(owners, minlength=len(starts) - 1)])


def _shared_bounds(field: Packed, fields: Mapping[Path, Packed], bounds: Mapping[Path, Array]) -> Array:
    """A field that nothing describes is of use only beside one of its length, as labels are beside boxes."""
    found = {tuple(edges) for path, edges in bounds.items() if fields[path].length == field.length}
    if len(found) != 1:
        raise refusal(field.path, "is packed, and has neither sizes, offsets nor segments")
    return np.array(found.pop())


def _cut(array: Any, axis: int, edges: Array, shifts: Any, start: int, stop: int) -> Any:
    piece = array[(slice(None),) * axis + (slice(int(edges[start]), int(edges[stop])),)]
    return piece if shifts is None else piece - int(shifts[start])


def _cut_offsets(offsets: Any, slots: int | None, start: int, stop: int) -> Any:
    entries = [min(at, stop) for at in range(start, (start + slots if slots else stop) + 1)]
    return offsets[entries] - offsets[start]
