"""Fitting the collator to the plan, so that it pads and packs exactly as the planner has counted.

the loader's option    what the collator gets
multiple_of=32         Pad(axes=(1, 2), multiple_of=32) for each planned field
max_shapes=4           Pad(axes=(1, 2), shapes=...), with the four shapes that the planner chose
pack=2048              Pack(length=2048, rows=batch_size) for each packed field
budget=8_000_000       a check that the samples which really came cost no more than planned
"""

from __future__ import annotations

import dataclasses
import re
import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from anybatch._collate import Batch, CollateContext, Layout, Pad, collator_options
from anybatch._core import Array, BatchError, BatchWarning, Path, Shapes, Tree, format_path, parse_path
from anybatch._loader._collate_fn import Collate
from anybatch._loader._planned_fields import PlannedField
from anybatch._loader._sampler import BatchSampler
from anybatch._plan import BatchLimits, Planner
from anybatch._sizes import ShapeSurvey

_PACK_NEEDS_LAYOUTS = (
    "pack needs to know which fields to pack, and what to mark their boundaries with. A fill goes into the "
    "rest of each row, so it must be a value that cannot pass for data: the padding id for tokens, the index "
    "that the loss ignores for labels, and 0 for a mask. Add to the layouts"
)


def fit_collator(
    collator: Collate,
    sampler: BatchSampler,
    fields: list[PlannedField],
    multiples: Mapping[Hashable, list[int]],
    survey: ShapeSurvey,
) -> Collate:
    """The collator for the sampler's batches. `multiples` are by the planner's name for a field."""
    planner = sampler._planner
    if planner.capacity is not None:
        return _with_rows(collator, planner, fields)

    if planner.options.max_shapes is not None:
        _warn_of_unplanned_fields(fields, survey)
    elif planner.options.budget is not None:
        _refuse_own_shapes(fields)
    shapes = _shapes_by_name(sampler)
    layouts = {}
    for field in fields:
        layouts[field.path] = field.padded_layout(multiples[field.name], shapes.get(field.name))
    collator = with_layouts(collator, layouts)

    if planner.options.budget is None:
        return collator
    return _with_budget_check(collator, planner, fields, multiples)


def with_layouts(collator: Collate, changes: Mapping[Path, Layout | None]) -> Collate:
    """The collator with other layouts for some fields. None leaves a field as it is.

    A path is more specific than any wildcard, so adding it overrides whichever rule applied.
    """
    changed = {path: layout for path, layout in changes.items() if layout is not None}
    if not changed:
        return collator
    layouts = {}
    for spec, layout in (collator.layouts or {}).items():
        if parse_path(spec) not in changed:
            layouts[spec] = layout
    for path, layout in changed.items():
        layouts[format_path(path)] = layout
    return replace(collator, layouts=layouts, _written=collator._rules.user_layouts)


def _with_rows(collator: Collate, planner: Planner, fields: list[PlannedField]) -> Collate:
    assert planner.capacity is not None
    options = planner.options
    if options.oversize == "alone":
        raise ValueError("A row of fixed length cannot hold a longer sample: choose 'truncate' or 'skip'.")
    names = [entry.name for entry in planner.schema.fields]
    capacities = dict(zip(names, planner.capacity.tolist()))
    truncate = options.oversize == "truncate"
    layouts = {}
    for field in fields:
        layouts[field.path] = field.packed_layout(capacities[field.name], options.batch_size, truncate)
    return with_layouts(collator, layouts)


def _shapes_by_name(sampler: BatchSampler) -> Mapping[Hashable, Shapes | None]:
    shapes = sampler.shapes
    if isinstance(shapes, dict):
        return shapes
    return {None: shapes}


def _warn_of_unplanned_fields(fields: list[PlannedField], survey: ShapeSurvey) -> None:
    planned = {field.path for field in fields}
    padded = survey.choose(minor=True, only=Pad)
    unplanned = [format_path(path) for path in padded if path not in planned]
    if unplanned:
        message = (
            f"sizes does not describe {unplanned}, so their shapes will vary despite max_shapes. "
            "Leave sizes out, and the loader finds those of every field."
        )
        warnings.warn(message, BatchWarning, stacklevel=5)


def _refuse_own_shapes(fields: list[PlannedField]) -> None:
    if any(getattr(field.layout, "shapes", None) for field in fields):
        raise ValueError(
            "A budget cannot count the padding of Pad(shapes=...). Take shapes out of the layout, and give the "
            "number of shapes that the planner may choose:\n  max_shapes=MAX_SHAPES"
        )


def _with_budget_check(
    collator: Collate, planner: Planner, fields: list[PlannedField], multiples: Mapping[Hashable, list[int]]
) -> Collate:
    largest_by_name: dict[Hashable, PlannedField] = {}
    for field in fields:
        largest_by_name.setdefault(field.name, field)
    names = [entry.name for entry in planner.schema.fields]
    if len(largest_by_name) < len(names):
        return collator  # Some sizes are a measure of the user's own, which no field shows.
    check = _BudgetCheck(
        limits=planner.limits,
        fields=tuple(largest_by_name[name] for name in names),
        multiples=np.concatenate([multiples[name] for name in names]),
        allows_lone_samples=planner.options.oversize == "alone",
    )
    return _BudgetedCollate(**collator_options(collator), _budget_check=check)


@dataclass(frozen=True)
class _BudgetCheck:
    """The planner's budget, applied to the samples that really came. `fields` follow the planner's schema."""

    limits: BatchLimits
    fields: tuple[PlannedField, ...]
    multiples: Array
    allows_lone_samples: bool

    def check(self, batch: Batch) -> None:
        if batch.count == 1 and self.allows_lone_samples:
            return
        sizes = self._sizes_of(batch)
        longest = sizes.max(axis=0)
        padded = longest + -longest % self.multiples
        cost = self.limits.cost(batch.count, padded[:, None])[0]
        assert self.limits.budget is not None
        if cost <= self.limits.budget:
            return
        schema = self.limits.schema
        largest = int(self.limits.cost(1, sizes.T).argmax())
        names = ", ".join(repr(format_path(field.path)) for field in self.fields)
        raise BatchError(
            f"Cannot batch {names}: {batch.count} samples padded to {schema.as_given(padded.tolist())} cost "
            f"{cost:,.0f}, over the budget of {self.limits.budget:,.0f}. They are larger than planned.\n"
            f"  {batch.origin.name_one(largest)}: {schema.as_given(sizes[largest].tolist())}\n"
            "Sizes must be those after the dataset's transforms, and file headers and annotations hold "
            "those before. Measure every sample, with the loader's layouts if it has any:\n"
            "  sizes=ab.find_sizes(dataset, load_all=True)\n"
            "If a transform resizes at random, give the largest size that each sample can have. To plan "
            "from sizes in other units, unchecked: batch_sampler=ab.BatchSampler(sizes, budget=BUDGET)"
        )

    def _sizes_of(self, batch: Batch) -> Array:
        """`[samples, planned axes]`."""
        shapes = {column.field.path: column.shapes for column in batch.columns}
        sizes = np.zeros((batch.count, len(self.multiples)), np.int64)
        for field, entry in zip(self.fields, self.limits.schema.fields):
            for position, shape in enumerate(shapes.get(field.path, ())):
                # The collator itself reports a sample with another number of axes.
                if len(shape) == field.rank:
                    sizes[position, entry.axes] = [shape[axis] for axis in field.axes]
        return sizes


@dataclass(frozen=True, repr=False, eq=False)
class _BudgetedCollate(Collate):
    """A collator that refuses a batch over the budget, before any memory is taken for it."""

    _budget_check: _BudgetCheck = dataclasses.field(kw_only=True)

    def _read(self, samples: list[Tree], context: CollateContext) -> Batch | None:
        batch = super()._read(samples, context)
        if batch is not None:
            self._budget_check.check(batch)
        return batch


def no_packed_field(survey: ShapeSurvey | None = None) -> ValueError:
    """The error for `pack` without a `Pack` layout. With a `survey` of some samples, it names their sequences."""
    entries = [] if survey is None else _pack_layouts_to_paste(survey)
    if not entries:
        return ValueError(
            f"{_PACK_NEEDS_LAYOUTS}, for each field that has an entry a token:\n"
            "  layouts={PATH: Pack(fill=FILL, segments='segments', positions='positions')}"
        )
    return ValueError(f"{_PACK_NEEDS_LAYOUTS}:\n  layouts={{{', '.join(entries)}}}")


def _pack_layouts_to_paste(survey: ShapeSurvey) -> list[str]:
    entries = []
    lengths_with_boundaries: list[list[int]] = []
    for path, axes in survey.choose(minor=True).items():
        if len(axes) != 1:
            continue
        (axis,) = axes
        name = "_".join(re.findall(r"\w+", " ".join(map(str, path))))
        # An undefined name, so that the code fails if it is pasted unchanged.
        fill = f"FILL_FOR_{name.upper()}" if name else "FILL"
        options = [f"fill={fill}"]
        if axis:
            options.append(f"axis={axis}")
        # Labels share the boundaries of their tokens. A prompt of another length needs its own.
        lengths = survey.tables[path][:, axis].tolist()
        if lengths not in lengths_with_boundaries:
            prefix = f"{name}_" if lengths_with_boundaries else ""
            options += [f"segments='{prefix}segments'", f"positions='{prefix}positions'"]
            lengths_with_boundaries.append(lengths)
        entries.append(f"{format_path(path)!r}: Pack({', '.join(options)})")
    return entries
