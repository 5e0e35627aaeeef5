"""Making the collator pad as the planner counts, and checking at collation that it can."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import lcm
from typing import Any

import numpy as np

from anybatch._collate import Batch, Context, Layout, Pack, Pad, options_of
from anybatch._core import Array, BatchError, Path, Shapes, format_path, parse_path
from anybatch._loader._collate_fn import Collate
from anybatch._plan import Limits
from anybatch._sizes import Axes


@dataclass(frozen=True)
class Link:
    """A field of the samples whose `axes` have the sizes that the planner knows as `name`."""

    name: Hashable
    path: Path
    axes: Axes
    rank: int
    layout: Any

    def multiples(self) -> list[int]:
        """What the field's own layout rounds each of `axes` up to."""
        if getattr(self.layout, "multiple_of", None) is None:
            return [1] * len(self.axes)
        steps = np.broadcast_to(self.layout.multiple_of, len(self.layout.axes)).tolist()
        by_axis = {axis % self.rank: step for axis, step in zip(self.layout.axes, steps)}
        return [by_axis.get(axis, 1) for axis in self.axes]

    def padded(self, multiples: Sequence[int], shapes: Shapes | None) -> Layout | None:
        """The field's layout with the planner's multiples or static shapes, if it needs any change."""
        if not isinstance(self.layout, Pad) or (shapes is None and list(multiples) == self.multiples()):
            return None
        declared = self.layout.axes
        axes = tuple(sorted(self.axes)) if declared is None else tuple(a % self.rank for a in declared)  # type: ignore[union-attr]
        if shapes is None:
            own = replace(self, axes=axes).multiples()
            wanted = dict(zip(self.axes, multiples))
            return replace(
                self.layout, axes=axes, multiple_of=[lcm(n, wanted.get(a, 1)) for a, n in zip(axes, own)]
            )
        if not set(axes) <= set(self.axes):
            raise ValueError(
                f"max_shapes needs sizes for all of the axes {axes} that {format_path(self.path)!r} is padded on, "
                f"but they describe {self.axes}. Leave sizes out, and the loader finds them."
            )
        columns = [self.axes.index(axis) for axis in axes]
        own_shapes = Shapes(([shape[column] for column in columns] for shape in shapes), shapes.rows)
        return replace(self.layout, axes=axes, multiple_of=None, shapes=own_shapes)

    def packed(self, capacity: int, rows: int | None, truncate: bool) -> Layout | None:
        if not isinstance(self.layout, Pack):
            return None
        return replace(self.layout, length=capacity, rows=rows, truncate=truncate or self.layout.truncate)


def with_layouts(collator: Collate, changes: Mapping[Path, Layout | None]) -> Collate:
    """A path is more specific than any wildcard, so adding it overrides whichever rule applied."""
    changed = {path: layout for path, layout in changes.items() if layout is not None}
    if not changed:
        return collator
    kept = {
        given: layout
        for given, layout in (collator.layouts or {}).items()
        if parse_path(given) not in changed
    }
    fitted = kept | {format_path(path): layout for path, layout in changed.items()}
    return replace(collator, layouts=fitted, _written=collator._rules.spelt)


@dataclass(frozen=True)
class Budget:
    """The planner's budget, applied to the samples that really came. `links` has one field a table."""

    limits: Limits
    links: tuple[Link, ...]
    multiples: Array
    lone_samples_pass: bool

    def check(self, batch: Batch) -> None:
        if batch.count == 1 and self.lone_samples_pass:
            return
        shapes = {column.field.path: column.shapes for column in batch.columns}
        real = np.zeros((batch.count, len(self.multiples)), np.int64)
        for link, field in zip(self.links, self.limits.schema.fields):
            for item, shape in enumerate(shapes.get(link.path, ())):
                # A sample of another rank is the collator's to report.
                if len(shape) == link.rank:
                    real[item, field.axes] = [shape[axis] for axis in link.axes]
        padded = -(-real.max(axis=0) // self.multiples) * self.multiples
        cost, schema = self.limits.cost(batch.count, padded[:, None])[0], self.limits.schema
        assert self.limits.budget is not None
        if cost > self.limits.budget:
            largest = int(self.limits.cost(1, real.T).argmax())
            fields = ", ".join(repr(format_path(link.path)) for link in self.links)
            raise BatchError(
                f"Cannot batch {fields}: {batch.count} samples padded to {schema.as_given(padded.tolist())} cost "
                f"{cost:,.0f}, over the budget of {self.limits.budget:,.0f}. They are larger than planned.\n"
                f"  {batch.origin.name_one(largest)}: {schema.as_given(real[largest].tolist())}\n"
                "Sizes must be those after the dataset's transforms, and file headers and annotations hold "
                "those before. Measure every sample, with the loader's layouts if it has any:\n"
                "  sizes=ab.find_sizes(dataset, load_all=True)\n"
                "If a transform resizes at random, give the largest size that each sample can have. To plan "
                "from sizes in other units, unchecked: batch_sampler=ab.BatchSampler(sizes, budget=BUDGET)"
            )


@dataclass(frozen=True, repr=False, eq=False)
class Budgeted(Collate):
    """A collator that refuses a batch over the budget, before any memory is taken for it."""

    _budget: Budget | None = dataclasses.field(default=None, kw_only=True)

    def _read(self, samples: list[Any], context: Context) -> Batch | None:
        batch = super()._read(samples, context)
        if batch is not None and self._budget is not None:
            self._budget.check(batch)
        return batch


def with_budget(collator: Collate, budget: Budget | None) -> Collate:
    options = options_of(collator)
    return Collate(**options) if budget is None else Budgeted(**options, _budget=budget)
