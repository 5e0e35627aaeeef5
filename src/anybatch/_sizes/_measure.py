"""The shapes of a sample's fields as the collator sees them, and which of their axes get padded.

The planner should count only what padding can waste. A `ShapeSurvey` of some samples finds that:

    >>> samples = [{"image": np.ones((3, size, 200)), "boxes": np.ones((size // 100, 4))} for size in (100, 300)]
    >>> survey = ShapeSurvey.of([measure_sample(Collator(), sample, 0) for sample in samples], indices=[0, 1])
    >>> survey.choose()
    {('image',): (1,)}
    >>> survey.choose(minor=True)
    {('image',): (1,), ('boxes',): (0,)}
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, permutations
from typing import Any, TypeAlias

import numpy as np

from anybatch._collate import MAX_CHANNELS, CollateContext, Collator, Layout, Nested, Pack, Pad, Stack
from anybatch._core import (
    Array,
    BatchError,
    Path,
    PathSpec,
    Tree,
    format_path,
    no_such_path,
    parse_path,
    path_matches,
)

Axes: TypeAlias = tuple[int, ...]

MINOR_SHARE = 0.01
"""A field with less than this share of all elements is minor."""

_NO_SHAPE = (0,)
"""The shape of a bare `[]`, which says nothing of the field's rank. An absent field counts as that."""


@dataclass(frozen=True, slots=True)
class MeasuredField:
    """One field of one sample. `spatial` are the height and width axes, if its type says which they are."""

    shape: tuple[int, ...]
    layout: Layout
    spatial: Axes


def measure_sample(collator: Collator, sample: Tree, index: Hashable) -> dict[Path, MeasuredField]:
    """The fields of a sample that become arrays of at least one axis."""
    if sample is None or (collator._rules.flattens and isinstance(sample, list) and not sample):
        return {}
    batch = collator._read([sample], CollateContext([index]))
    if batch is None:
        return {}
    fields = {}
    for column in batch.columns:
        shape = tuple(column.shapes[0])
        if not shape:
            continue
        spatial: Axes = ()
        if column.channel_axis == -1:
            spatial = 0, 1
        elif column.channel_axis == -3:
            spatial = len(shape) - 2, len(shape) - 1
        fields[column.field.path] = MeasuredField(shape, column.field.layout, spatial)
    return fields


def measure_shapes(collator: Collator, sample: Tree, index: Hashable) -> dict[Path, tuple[int, ...]]:
    """The shapes of those fields."""
    return _shapes_of(measure_sample(collator, sample, index))


def _shapes_of(fields: Mapping[Path, MeasuredField]) -> dict[Path, tuple[int, ...]]:
    return {path: field.shape for path, field in fields.items()}


def tabulate(
    rows: Sequence[Mapping[Path, tuple[int, ...]]], indices: Sequence[Hashable]
) -> dict[Path, Array]:
    """Each field's shapes as `[n, rank]`, with -1 for a sample in which it is absent or a bare `[]`."""
    tables = {}
    for path in dict.fromkeys(chain.from_iterable(rows)):
        shapes = [row.get(path, _NO_SHAPE) for row in rows]
        examples_by_rank = {}
        for index, shape in zip(indices, shapes):
            if shape != _NO_SHAPE:
                examples_by_rank[len(shape)] = index, shape
        if len(examples_by_rank) > 1:
            raise ranks_differ(path, examples_by_rank.values())
        if not examples_by_rank:
            continue
        (rank,) = examples_by_rank
        unknown = (-1,) * rank
        tables[path] = np.array([unknown if shape == _NO_SHAPE else shape for shape in shapes], np.int64)
    return tables


def planned_size(
    fields: Mapping[Path, MeasuredField], axes_by_path: Mapping[Path, Axes], index: Hashable
) -> dict[Hashable, tuple[int, ...]]:
    """One sample's entry in the table of sizes."""
    size: dict[Hashable, tuple[int, ...]] = {}
    for path, axes in axes_by_path.items():
        shape = fields[path].shape if path in fields else _NO_SHAPE
        if shape == _NO_SHAPE:
            size[format_path(path)] = (0,) * len(axes)
        elif max(axes) < len(shape):
            size[format_path(path)] = tuple(shape[axis] for axis in axes)
        else:
            raise ranks_differ(path, [(index, shape)])
    return size


def ranks_differ(path: Path, examples: Iterable[tuple[Hashable, tuple[int, ...]]]) -> BatchError:
    listed = "".join(f"  dataset index {index}: {shape}\n" for index, shape in examples)
    return BatchError(
        f"Cannot batch {format_path(path)!r}: its rank differs between samples.\n{listed}"
        "To find every such sample and its cause: print(anybatch.doctor(dataset))"
    )


@dataclass(frozen=True)
class ShapeSurvey:
    """Some samples' shapes by field, as `tabulate` gives them, and one example of each field."""

    tables: dict[Path, Array]
    examples: dict[Path, MeasuredField]

    @staticmethod
    def of(samples: Sequence[Mapping[Path, MeasuredField]], indices: Sequence[Hashable]) -> ShapeSurvey:
        """The survey of samples that `measure_sample` has measured."""
        tables = tabulate([_shapes_of(fields) for fields in samples], indices)
        examples = {}
        for fields in samples:
            for path, field in fields.items():
                if field.shape != _NO_SHAPE:
                    examples[path] = field
        return ShapeSurvey(tables, examples)

    def rank(self, path: Path) -> int:
        return int(self.tables[path].shape[1])

    def layout(self, path: Path) -> Any:
        """The field's `Pad`, `Pack`, `Nested` or `Stack`."""
        if path in self.examples:
            return self.examples[path].layout
        return Pad()

    def weight(self, path: Path) -> float:
        """The field's elements in all samples."""
        return float(self.tables[path].clip(min=0).prod(axis=1, dtype=np.float64).sum())

    def padded_axes(self, path: Path) -> Axes:
        """The axes that the field's layout declares, or else those that vary."""
        layout = self.layout(path)
        rank = self.rank(path)
        if isinstance(layout, (Pack, Nested)):
            return (layout.axis % rank,)
        if isinstance(layout, Stack):
            return ()
        if layout.axes is not None:
            return tuple(axis % rank for axis in layout.axes)

        table = self.tables[path]
        present = table[table[:, 0] >= 0]
        varies = present.max(axis=0) > present.min(axis=0)
        if len(present) < len(table):
            varies[0] = True
        if varies.any() and path in self.examples:
            # If an image's height varies, its width may vary in the samples that were not surveyed.
            varies[list(self.examples[path].spatial)] = True
        return tuple(np.flatnonzero(varies).tolist())

    def main_axes(self, path: Path) -> Axes:
        """The axes that are too long to be channels, or else the longest."""
        longest = self.tables[path].max(axis=0)
        axes = tuple(np.flatnonzero(longest > MAX_CHANNELS).tolist())
        return axes or (int(longest.argmax()),)

    def choose(self, *, minor: bool = False, only: type | None = None) -> dict[Path, Axes]:
        """The fields to plan over, with their padded axes. If none varies, the largest field.

        Args:
            minor: Include the fields with few elements. Grouping photographs by their number of boxes would
                save next to nothing, and would make each batch less like the dataset.
            only: Take only the fields with this kind of layout.
        """
        paths = list(self.tables)
        if only is not None:
            paths = [path for path in paths if isinstance(self.layout(path), only)]
        least_weight = 0.0 if minor else MINOR_SHARE * sum(map(self.weight, paths))
        chosen = {}
        for path in paths:
            axes = self.padded_axes(path)
            if axes and self.weight(path) >= least_weight:
                chosen[path] = axes
        if chosen or not paths:
            return chosen
        largest = max(paths, key=self.weight)
        return {largest: self.main_axes(largest)}

    def named(self, specs: Sequence[PathSpec]) -> dict[Path, Axes]:
        """The fields that the user has named to plan over, with their padded axes."""
        patterns = [parse_path(spec) for spec in specs]
        for pattern in patterns:
            if not any(path_matches(pattern, path) for path in self.tables):
                raise no_such_path(pattern, list(self.tables))
        chosen = {}
        for path in self.tables:
            if any(path_matches(pattern, path) for pattern in patterns):
                chosen[path] = self.padded_axes(path) or self.main_axes(path)
        return chosen

    def sizes(self, axes_by_path: Mapping[Path, Axes]) -> dict[Any, Array]:
        """The table of sizes for the planner: `[n, axes]` for each of these fields."""
        sizes = {}
        for path, axes in axes_by_path.items():
            sizes[format_path(path)] = self.tables[path][:, axes].clip(min=0)
        return sizes

    def axes_equal_to(self, path: Path, sizes: Array) -> Axes | None:
        """The axes of a field that have these `[n, D]` sizes in every sample surveyed, if there are any."""
        table = self.tables[path]
        present = table[:, 0] >= 0
        # equal[axis, column] says that the axis has that column's size in every sample.
        equal = (table[present, :, None] == sizes[present, None, :]).all(axis=0)
        candidates = np.flatnonzero(equal.any(axis=1)).tolist()
        # Where several axes would do, the padded ones are preferred.
        padded = self.padded_axes(path)
        candidates.sort(key=lambda axis: axis not in padded)
        for axes in permutations(candidates, sizes.shape[1]):
            if equal[axes, range(len(axes))].all():
                return axes
        return None
