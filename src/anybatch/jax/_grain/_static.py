"""A collator for each static shape, so that every array of a batch, in every process, follows that one shape.

`jit` compiles again if any array changes its shape. The planner chooses shapes for padded fields only, so this also
gives each packed field one length for each shape: the largest total that a batch of that shape can have.

    shape 0:  8 rows,  image (480, 640),  boxes packed to 190
    shape 1:  6 rows,  image (640, 640),  boxes packed to 151

Where only packed fields vary, as in graphs, a shape is a number of rows and a total for each of those fields.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anybatch._collate import Batch, CollateContext, Layout, Pack, Pad, collator_options
from anybatch._core import Array, BatchError, Path, Shapes, Tree, parse_path
from anybatch._loader import BatchSampler, BatchSource, Collate, LoaderRequest, decide_fillers, with_layouts
from anybatch._plan import Plan, Planner, first_fitting_shape
from anybatch._sizes import DatasetCopy, ShapeSurvey, SizeFinder, SizesChangeError, load_sample


@dataclass(frozen=True)
class StaticCollators:
    collators: Sequence[Collate]
    choose: Callable[[Plan, int], int]
    """`choose(plan, step)` is the index of that step's collator, which is the same on all ranks."""


def plan_static(
    copy: DatasetCopy, collator: Collate, request: LoaderRequest
) -> tuple[BatchSource, StaticCollators]:
    """The steps under `max_shapes`, and their collators."""
    reader = SizeFinder(copy, collator)
    survey = reader.probed
    packed_lengths = {}
    if any(isinstance(survey.layout(path), Pack) for path in survey.tables):
        survey = _measure_all_samples(reader, request.num_workers)
        packed_lengths = survey.sizes(survey.choose(minor=True, only=Pack))
        padded_fields = survey.choose(minor=True, only=Pad)
        if not any(np.ptp(survey.tables[path], axis=0).any() for path in padded_fields):
            steps = _plan_without_shapes(copy, collator, request, reader, packed_lengths)
            return steps, _collators_by_totals(steps, survey, packed_lengths, request.options["max_shapes"])
        if request.options["sizes"] is None:
            request = _with_options(request, sizes=survey.sizes(padded_fields))

    steps = BatchSource(copy, collator, request)
    assert steps.sampler is not None
    planner = steps.sampler._planner
    assert planner.static is not None
    shape_of_sample = first_fitting_shape(planner.padded, planner.static)
    if steps.world_size > 1:
        # One program runs in all processes, so each step must have one shape. Planning by groups ensures that.
        groups = shape_of_sample
        if planner.groups is not None:
            groups = planner.groups * planner.static.shape[1] + shape_of_sample
        request = _with_options(request, sizes=_sizes_of(planner), groups=groups)
        steps = BatchSource(copy, replace(collator, _fillers=steps.collator._fillers), request)

    collators = []
    for index, rows in enumerate(planner.static_rows(planner.static).tolist()):
        totals = {}
        for name, lengths in packed_lengths.items():
            totals[name] = _largest_total(lengths[shape_of_sample == index], rows, planner.weights)
        layouts = _pad_layouts(steps.collator, index, rows) | _pack_layouts(survey, totals)
        collators.append(with_layouts(steps.collator, layouts))

    def choose(plan: Plan, step: int) -> int:
        # A rank without a batch has the slot -1, so the largest slot is a real batch.
        batch = plan.batches[plan.slots[step].max()]
        return int(shape_of_sample[batch[0]])

    return steps, StaticCollators(collators, choose)


def _with_options(request: LoaderRequest, **changes: object) -> LoaderRequest:
    return replace(request, options={**request.options, **changes})


def _measure_all_samples(reader: SizeFinder, workers: int) -> ShapeSurvey:
    try:
        return reader.find(workers, minor=True)[0]
    except SizesChangeError as change:
        raise BatchError(
            f"{change}, so max_shapes cannot choose lengths for the packed fields. Leave max_shapes out, and "
            "add to each Pack the largest total that a batch can have, the most samples in a batch, and a fill "
            "that cannot pass for data:\n  Pack(length=LARGEST_TOTAL, max_samples=BATCH_SIZE, fill=FILL)"
        ) from None


def _sizes_of(planner: Planner) -> Array | dict[Any, Array]:
    """The sizes that a planner was given, so that planning again does not read the dataset again."""
    sizes = {}
    for field in planner.schema.fields:
        columns = field.axes.start if field.flat else field.axes
        sizes[field.name] = planner.real[columns].T
    if planner.schema.named:
        return sizes
    return sizes[None]


def _largest_total(lengths: Array, rows: int, weights: Array | None) -> int:
    """The largest total that `rows` of these samples can have. Drawn by weight, the longest may fill every row."""
    longest = np.sort(lengths.ravel())[-rows:]
    if weights is None:
        return int(longest.sum())
    return int(longest.max(initial=0) * rows)


def _pad_layouts(collator: Collate, index: int, rows: int) -> dict[Path, Layout]:
    """Each padded field's layout with only one of the planner's shapes."""
    layouts: dict[Path, Layout] = {}
    for name, layout in (collator.layouts or {}).items():
        if isinstance(layout, Pad) and isinstance(layout.shapes, Shapes):
            layouts[parse_path(name)] = replace(layout, shapes=Shapes([layout.shapes[index]], [rows]))
    return layouts


def _pack_layouts(survey: ShapeSurvey, totals: Mapping[str, int]) -> dict[Path, Layout]:
    """Each packed field's layout with one length: the total, or the shortest of its own lengths that holds it."""
    layouts = {}
    for name, total in totals.items():
        path = parse_path(name)
        layout = survey.layout(path)
        choices = layout._lengths or (max(total, 1),)
        long_enough = [length for length in choices if length >= total]
        layouts[path] = replace(layout, length=min(long_enough, default=choices[-1]))
    return layouts


def _plan_without_shapes(
    copy: DatasetCopy,
    collator: Collate,
    request: LoaderRequest,
    reader: SizeFinder,
    packed_lengths: Mapping[str, Array],
) -> BatchSource:
    """Batches planned by the packed fields' lengths. Their static shapes are chosen afterwards."""
    options = dict(request.options)
    max_shapes = options.pop("max_shapes")
    if options["sizes"] is None:
        options["sizes"] = packed_lengths
    sample = copy.call(load_sample, reader.indices[0], 0)
    collator = decide_fillers(collator, sample, max_shapes=max_shapes, drop_last=request.drop_last)
    return BatchSource(copy, collator, replace(request, options=options))


def _collators_by_totals(
    steps: BatchSource, survey: ShapeSurvey, packed_lengths: Mapping[str, Array], max_shapes: int
) -> StaticCollators:
    """The shapes suit the first epoch's batches, and the largest holds any batch of any epoch."""
    assert steps.sampler is not None
    lengths_by_field = np.hstack(list(packed_lengths.values())).T

    # Each batch is described by its number of rows and its totals. The planner chooses shapes that cover those.
    batches = steps.plan(0).batches
    first_epoch = np.array([batches.counts, *map(batches.sums, lengths_by_field)], np.int64).T
    worst_case = _worst_batch(steps.sampler._planner, lengths_by_field, list(packed_lengths))
    table = np.vstack((first_epoch, worst_case))
    columns = {str(index): column for index, column in enumerate(table.T)}
    chosen = BatchSampler(columns, batch_size=1, max_shapes=max_shapes, rank=0, world_size=1).shapes
    assert isinstance(chosen, dict)
    shapes = np.hstack(list(chosen.values()))

    def choose(plan: Plan, step: int) -> int:
        batches_of_ranks = [plan.batches[slot] for slot in plan.slots[step] if slot >= 0]
        needs = [(len(batch), *lengths_by_field[:, batch].sum(axis=1)) for batch in batches_of_ranks]
        fits = (np.max(needs, axis=0) <= shapes).all(axis=1)
        if not fits.any():
            return len(shapes) - 1
        return int(fits.argmax())

    collators = []
    for rows, *totals in shapes.tolist():
        collator = with_layouts(steps.collator, _pack_layouts(survey, dict(zip(packed_lengths, totals))))
        collators.append(_CollateWithRows(**collator_options(collator), _rows=rows))
    return StaticCollators(collators, choose)


def _worst_batch(planner: Planner, lengths_by_field: Array, names: list[str]) -> list[int]:
    """The most rows that a batch of any epoch can have, and then its largest total for each packed field."""
    rows = int(planner.static_rows(planner.padded).max(initial=1))
    totals = [_largest_total(lengths, rows, planner.weights) for lengths in lengths_by_field]
    options = planner.options
    is_planned_by_these = [field.name for field in planner.schema.fields] == names
    budget_bounds_totals = is_planned_by_these and options.cost is None and options.oversize != "alone"
    if options.budget is not None and budget_bounds_totals:
        totals = [min(total, int(options.budget)) for total in totals]
    return [rows, *totals]


@dataclass(frozen=True, repr=False, eq=False)
class _CollateWithRows(Collate):
    """Adds filler rows where no padded field has static shapes to ask for them."""

    _rows: int = dataclasses.field(default=0, kw_only=True)

    def _read(self, samples: list[Tree], context: CollateContext) -> Batch | None:
        batch = super()._read(samples, context)
        if batch is not None:
            batch.rows = max(batch.rows, self._rows)
        return batch
