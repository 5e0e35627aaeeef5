"""The shapes of a sample's fields as the collator sees them, and which of their axes get padded."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from math import prod
from typing import Any, TypeAlias

import numpy as np

from anybatch._collate import MOST_CHANNELS, Collator, Context, Nested, Pack, Pad, Stack
from anybatch._core import (
    Array,
    BatchError,
    Path,
    PathSpec,
    format_path,
    no_such_path,
    parse_path,
    path_matches,
)

Shape: TypeAlias = tuple[int, ...]
Axes: TypeAlias = tuple[int, ...]

MINOR_SHARE = 0.01


@dataclass(frozen=True, slots=True)
class Seen:
    """One field of one sample. `spatial` are the height and width axes, where its type tells them."""

    shape: Shape
    layout: Any
    spatial: Axes


def look(collator: Collator, sample: Any, index: Hashable) -> dict[Path, Seen]:
    """The fields of a sample that become arrays of at least one axis."""
    no_sample = sample is None or (collator._rules.flattens and isinstance(sample, list) and not sample)
    batch = None if no_sample else collator._read([sample], Context([index]))
    seen = {}
    for column in batch.columns if batch else ():
        if rank := len(column.shapes[0]):
            spatial = {-1: (0, 1), -3: (rank - 2, rank - 1), None: ()}[column.channel_axis]
            seen[column.field.path] = Seen(tuple(column.shapes[0]), column.field.layout, spatial)
    return seen


def shapes_in(collator: Collator, sample: Any, index: Hashable) -> dict[Path, Shape]:
    return {path: seen.shape for path, seen in look(collator, sample, index).items()}


def tabulate(rows: Sequence[Mapping[Path, Shape]], indices: Sequence[Hashable]) -> dict[Path, Array]:
    """Each field's shapes as `[n, rank]`, with -1 for a sample in which it is absent or a bare `[]`."""
    tables = {}
    for path in dict.fromkeys(path for row in rows for path in row):
        shapes = [row.get(path, (0,)) for row in rows]
        ranks = {len(shape): at for at, shape in enumerate(shapes) if shape != (0,)}
        if len(ranks) > 1:
            raise ranks_differ(path, [(indices[at], shapes[at]) for at in ranks.values()])
        if ranks:
            unknown = (-1,) * next(iter(ranks))
            tables[path] = np.array([unknown if shape == (0,) else shape for shape in shapes], np.int64)
    return tables


def ranks_differ(path: Path, examples: Iterable[tuple[Hashable, Shape]]) -> BatchError:
    listed = "".join(f"  dataset index {index}: {shape}\n" for index, shape in examples)
    return BatchError(
        f"Cannot batch {format_path(path)!r}: its rank differs between samples.\n{listed}"
        "To find every such sample and its cause: print(anybatch.doctor(dataset))"
    )


@dataclass(frozen=True)
class Survey:
    """Some samples' shapes by field, and one example of each field."""

    tables: dict[Path, Array]
    examples: dict[Path, Seen]

    @staticmethod
    def of(looks: Sequence[Mapping[Path, Seen]], indices: Sequence[Hashable]) -> Survey:
        tables = tabulate([{path: seen.shape for path, seen in one.items()} for one in looks], indices)
        examples = {path: seen for one in looks for path, seen in one.items() if seen.shape != (0,)}
        return Survey(tables, examples)

    def layout(self, path: Path) -> Any:
        return self.examples[path].layout if path in self.examples else Pad()

    def padded_axes(self, path: Path) -> Axes:
        """The axes that its layout declares, or else those that vary."""
        table, layout = self.tables[path], self.layout(path)
        rank = table.shape[1]
        if isinstance(layout, (Pack, Nested)):
            return (layout.axis % rank,)
        if isinstance(layout, Stack):
            return ()
        if layout.axes is not None:
            return tuple(axis % rank for axis in layout.axes)
        known = table[table[:, 0] >= 0]
        varies = known.max(axis=0) > known.min(axis=0)
        varies[0] |= len(known) < len(table)
        if varies.any() and path in self.examples:
            varies[list(self.examples[path].spatial)] = True
        return tuple(np.flatnonzero(varies).tolist())

    def weight(self, path: Path) -> float:
        return float(self.tables[path].clip(min=0).prod(axis=1, dtype=np.float64).sum())

    def choose(self, *, minor: bool = False, only: type | None = None) -> dict[Path, Axes]:
        """The fields to plan over, with their padded axes.

        Minor fields are left out unless asked for. Grouping photographs by their number of boxes
        would save next to nothing, and would make each batch less like the dataset.
        """
        paths = [path for path in self.tables if only is None or isinstance(self.layout(path), only)]
        ragged = {path: axes for path in paths if (axes := self.padded_axes(path))}
        least = 0 if minor else MINOR_SHARE * sum(map(self.weight, paths))
        chosen = {path: axes for path, axes in ragged.items() if self.weight(path) >= least}
        if chosen or not paths:
            return chosen
        largest = max(paths, key=self.weight)
        return {largest: self.main_axes(largest)}

    def named(self, spellings: Sequence[PathSpec]) -> dict[Path, Axes]:
        """The fields that the user has named to plan over, with their padded axes."""
        for spelling in spellings:
            if not any(path_matches(parse_path(spelling), path) for path in self.tables):
                raise no_such_path(parse_path(spelling), list(self.tables))
        fields = {}
        for path in self.tables:
            if any(path_matches(parse_path(spelling), path) for spelling in spellings):
                fields[path] = self.padded_axes(path) or self.main_axes(path)
        return fields

    def main_axes(self, path: Path) -> Axes:
        """The axes that are too long to be channels."""
        longest = self.tables[path].max(axis=0)
        return tuple(np.flatnonzero(longest > MOST_CHANNELS).tolist()) or (int(longest.argmax()),)

    def sizes(self, fields: Mapping[Path, Axes]) -> dict[Any, Array]:
        return {format_path(path): self.tables[path][:, axes].clip(min=0) for path, axes in fields.items()}

    def axes_equal_to(self, path: Path, sizes: Array) -> Axes | None:
        """The axes of a field that have these `[n, D]` sizes in every sample surveyed, if there are any."""
        table = self.tables[path]
        known = table[:, 0] >= 0
        same = (table[known, :, None] == sizes[known, None, :]).all(axis=0)
        padded = self.padded_axes(path)
        candidates = sorted(np.flatnonzero(same.any(axis=1)).tolist(), key=lambda axis: axis not in padded)
        for axes in permutations(candidates, sizes.shape[1]):
            if same[axes, range(len(axes))].all():
                return axes
        return None


def size_of(shapes: Mapping[Path, Shape], fields: Mapping[Path, Axes], index: Hashable) -> dict[Any, Shape]:
    """One sample's entry of the sizes that are planned."""
    size = {}
    for path, axes in fields.items():
        shape = shapes.get(path, (0,))
        if shape != (0,) and max(axes) >= len(shape):
            raise ranks_differ(path, [(index, shape)])
        size[format_path(path)] = tuple(0 if shape == (0,) else shape[axis] for axis in axes)
    return size


def elements(looked: Mapping[Path, Seen]) -> int:
    return sum(prod(seen.shape) for seen in looked.values())
