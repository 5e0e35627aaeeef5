"""Which axes of which fields the planner's sizes describe.

The planner sees only a table of integers. To make the collator pad as the planner has counted, the loader must
know where in a sample each column of that table lies. Sizes that the loader found are known by path. Sizes that
the user gave are compared with a few samples:

    sizes            [(480, 640), (427, 640), ...]
    sample 0         {"image": (3, 480, 640), "mask": (480, 640), "boxes": (7, 4)}
    planned fields   axes (1, 2) of "image", and axes (0, 1) of "mask"
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from math import lcm
from typing import Any

import numpy as np

from anybatch._collate import Layout, Pack, Pad
from anybatch._core import Array, Path, Shapes, format_path, no_such_path, parse_path, path_matches
from anybatch._plan import Multiples, SizeSchema
from anybatch._sizes import Axes, ShapeSurvey

_TYPO_SIMILARITY = 0.8


@dataclass(frozen=True)
class PlannedField:
    """A field of the samples whose `axes` have the sizes that the planner knows as `name`."""

    name: Hashable
    path: Path
    axes: Axes
    rank: int
    layout: Layout

    @staticmethod
    def of(survey: ShapeSurvey, name: Hashable, path: Path, axes: Axes) -> PlannedField:
        return PlannedField(name, path, axes, survey.rank(path), survey.layout(path))

    def multiples(self) -> list[int]:
        """What the field's own layout rounds each of `axes` up to."""
        if not isinstance(self.layout, Pad) or self.layout.multiple_of is None:
            return [1] * len(self.axes)
        layout_axes = self._layout_axes()
        steps = np.broadcast_to(self.layout.multiple_of, len(layout_axes)).tolist()
        by_axis = dict(zip(layout_axes, steps))
        return [by_axis.get(axis, 1) for axis in self.axes]

    def padded_layout(self, multiples: Sequence[int], shapes: Shapes | None) -> Layout | None:
        """The field's layout with the planner's multiples or static shapes. None if it needs no change."""
        if not isinstance(self.layout, Pad):
            return None
        if shapes is None and list(multiples) == self.multiples():
            return None
        axes = self._layout_axes()
        if shapes is None:
            own_multiples = replace(self, axes=axes).multiples()
            wanted = dict(zip(self.axes, multiples))
            combined = [lcm(own, wanted.get(axis, 1)) for axis, own in zip(axes, own_multiples)]
            return replace(self.layout, axes=axes, multiple_of=combined)

        if not set(axes) <= set(self.axes):
            raise ValueError(
                f"max_shapes needs sizes for all of the axes {axes} that {format_path(self.path)!r} is padded on, "
                f"but they describe {self.axes}. Leave sizes out, and the loader finds them."
            )
        columns = [self.axes.index(axis) for axis in axes]
        own_shapes = []
        for shape in shapes:
            own_shapes.append([shape[column] for column in columns])
        return replace(self.layout, axes=axes, multiple_of=None, shapes=Shapes(own_shapes, shapes.rows))

    def packed_layout(self, capacity: int, rows: int | None, truncate: bool) -> Layout | None:
        """The field's layout with the planner's rows. None if it is not packed."""
        if not isinstance(self.layout, Pack):
            return None
        return replace(self.layout, length=capacity, rows=rows, truncate=truncate or self.layout.truncate)

    def _layout_axes(self) -> Axes:
        """The axes that the layout declares, or else the planned ones."""
        declared: Axes | None = getattr(self.layout, "axes", None)
        if declared is None:
            return tuple(sorted(self.axes))
        return tuple(axis % self.rank for axis in declared)


def fields_by_path(survey: ShapeSurvey, axes_by_path: Mapping[Path, Axes]) -> list[PlannedField]:
    """The fields of sizes that the loader has found itself, which are named by their paths."""
    return [PlannedField.of(survey, format_path(path), path, axes) for path, axes in axes_by_path.items()]


def match_fields(survey: ShapeSurvey, schema: SizeSchema, surveyed_sizes: Array) -> list[PlannedField]:
    """The fields and axes that the user's sizes describe, largest field first.

    `surveyed_sizes` is `[axes, samples]`: the user's sizes of the samples in `survey`.
    """
    fields = []
    for entry in schema.fields:
        paths = sorted(survey.tables, key=survey.weight, reverse=True)
        if schema.named:
            paths = _paths_matching(entry.name, paths, survey)
        matches = _axes_equal_to(surveyed_sizes[entry.axes].T, paths, survey)
        if not matches:
            matches = _likeliest_axes(entry.ndim, paths, survey)
        for path, axes in matches.items():
            fields.append(PlannedField.of(survey, entry.name, path, axes))
    return fields


def _paths_matching(name: Any, paths: list[Path], survey: ShapeSurvey) -> list[Path]:
    """A name that matches no field is a measure of the user's own, unless it looks like a typo."""
    pattern = parse_path(name)
    matching = [path for path in paths if path_matches(pattern, path)]
    known_names = [str(format_path(path)) for path in survey.tables]
    if not matching and get_close_matches(str(name), known_names, 1, _TYPO_SIMILARITY):
        raise no_such_path(pattern, list(survey.tables))
    return matching


def _axes_equal_to(sizes: Array, paths: list[Path], survey: ShapeSurvey) -> dict[Path, Axes]:
    matches = {}
    for path in paths:
        axes = survey.axes_equal_to(path, sizes)
        if axes:
            matches[path] = axes
    return matches


def _likeliest_axes(count: int, paths: list[Path], survey: ShapeSurvey) -> dict[Path, Axes]:
    """Sizes that are upper bounds, or out of date, equal no field's, but still stand for axes that get padded.

    They are taken for the first field that has `count` such axes, and for every field that agrees with it.
    """
    for path in paths:
        all_axes = tuple(range(survey.rank(path)))
        for axes in (survey.padded_axes(path), survey.main_axes(path), all_axes):
            if len(axes) == count:
                matches = _axes_equal_to(survey.tables[path][:, axes], paths, survey)
                matches[path] = axes
                return {other: matches[other] for other in paths if other in matches}
    return {}


def find_multiples(
    schema: SizeSchema, columns: Array, fields: list[PlannedField], survey: ShapeSurvey, option: Multiples
) -> Array:
    """For each axis of the sizes, the multiple that the loader's `option` and the layouts together ask for."""
    multiples = schema.per_axis(option, "multiple_of", default=1)
    for entry in schema.fields:
        described = [field for field in fields if field.name == entry.name]
        wanted = option.get(entry.name, 1) if isinstance(option, Mapping) else option
        if described and np.ndim(wanted) == 0:
            # If the sizes are whole shapes, one number for all axes is not meant for the channels.
            is_channel_axis = _channel_axes(described[0], columns[entry.axes], survey)
            multiples[entry.axes][is_channel_axis] = 1
        for field in described:
            multiples[entry.axes] = np.lcm(multiples[entry.axes], field.multiples())
    return multiples


def _channel_axes(field: PlannedField, columns: Array, survey: ShapeSurvey) -> Array:
    """For each of the field's planned axes, whether it has one length in all samples and is not to be padded."""
    paddable = set(survey.padded_axes(field.path))
    if len(field.axes) < field.rank or not paddable:
        paddable.update(survey.main_axes(field.path))
    is_constant = columns.min(axis=1) == columns.max(axis=1)
    is_channel_axis: Array = is_constant & [axis not in paddable for axis in field.axes]
    return is_channel_axis
