"""A collator for each static shape, so that every array of a batch, on every process, follows that one shape."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anybatch._collate import Batch, Context, Pack, Pad, options_of
from anybatch._core import Array, BatchError, Path, Shapes, parse_path
from anybatch._loader import BatchSampler, Collate, Request, Steps, decide_fillers, with_layouts
from anybatch._plan import Plan, first_fit
from anybatch._sizes import DatasetCopy, Reader, SizesChange, Survey, load_sample


@dataclass(frozen=True)
class Static:
    """`choose(plan, step)` is the position in `collators` of that step's, which is the same on all ranks."""

    collators: Sequence[Collate]
    choose: Callable[[Plan, int], int]


def plan_static(copy: DatasetCopy, collator: Collate, request: Request) -> tuple[Steps, Static]:
    """The steps for `max_shapes`, and their collators."""

    def make(options: Mapping[str, Any], collator: Collate = collator) -> Steps:
        return Steps(copy, collator, replace(request, options=options))

    options, reader = dict(request.options), Reader(copy, collator)
    survey, packed = reader.probed, {}
    if any(isinstance(survey.layout(path), Pack) for path in survey.tables):
        survey = _scan(reader, request.num_workers)
        packed = survey.sizes(survey.choose(minor=True, only=Pack))
        padded = survey.choose(minor=True, only=Pad)
        if not any(np.ptp(survey.tables[path], axis=0).any() for path in padded):
            most, given = options.pop("max_shapes"), options["sizes"]
            sample = copy.call(load_sample, reader.indices[0], 0)
            decided = decide_fillers(collator, sample, max_shapes=most, drop_last=request.drop_last)
            steps = make(options | {"sizes": packed if given is None else given}, decided)
            return steps, _by_totals(steps, survey, packed, most)
        options["sizes"] = survey.sizes(padded) if options["sizes"] is None else options["sizes"]
    steps = make(options)
    assert steps.sampler is not None
    planner = steps.sampler._planner
    assert planner.static is not None
    entries = first_fit(planner.padded, planner.static)
    if steps.world_size > 1:
        # One program runs on all processes, so each step must have one shape.
        groups = entries if planner.groups is None else planner.groups * planner.static.shape[1] + entries
        sizes = {f.name: planner.real[f.axes.start if f.flat else f.axes].T for f in planner.schema.fields}
        options |= {"sizes": sizes if planner.schema.named else sizes[None], "groups": groups}
        steps = make(options, replace(collator, _fillers=steps.collator._fillers))
    collators = []
    for entry, rows in enumerate(planner.static_rows(planner.static).tolist()):
        own = {
            parse_path(name): replace(layout, shapes=Shapes([layout.shapes[entry]], [rows]))
            for name, layout in (steps.collator.layouts or {}).items()
            if isinstance(layout, Pad) and isinstance(layout.shapes, Shapes)
        }
        totals = {
            name: _most(table[entries == entry], rows, planner.weights) for name, table in packed.items()
        }
        collators.append(with_layouts(steps.collator, own | _lengths(survey, totals)))
    return steps, Static(collators, lambda plan, step: int(entries[plan.batches[plan.slots[step].max()][0]]))


def _scan(reader: Reader, workers: int) -> Survey:
    try:
        return reader.find(workers, minor=True)[0]
    except SizesChange as change:
        raise BatchError(
            f"{change}, so max_shapes cannot choose lengths for the packed fields. Leave max_shapes out, and "
            "add to each Pack the largest total that a batch can have, the most samples in a batch, and a fill "
            "that cannot pass for data:\n  Pack(length=LARGEST_TOTAL, max_samples=BATCH_SIZE, fill=FILL)"
        ) from None


def _most(lengths: Array, rows: int, weights: Array | None) -> int:
    """The largest total that `rows` of these samples can have. Drawn by weight, one may come again."""
    longest = np.sort(lengths.ravel())[-rows:]
    return int(longest.sum() if weights is None else longest.max(initial=0) * rows)


def _lengths(survey: Survey, totals: Mapping[Any, int]) -> dict[Path, Any]:
    """Each packed field's layout with one length: the total, or the least of its own lengths that holds it."""
    layouts = {}
    for name, total in totals.items():
        layout = survey.layout(parse_path(name))
        lengths = layout._lengths or (max(total, 1),)
        layouts[parse_path(name)] = replace(
            layout, length=next((n for n in lengths if n >= total), lengths[-1])
        )
    return layouts


def _by_totals(steps: Steps, survey: Survey, packed: Mapping[Any, Array], most: int) -> Static:
    """Where only packed fields vary, a static shape is a number of rows and a total for each of them.

    They suit the first epoch's batches, and the largest holds any batch of any epoch.
    """
    assert steps.sampler is not None
    planner, columns = steps.sampler._planner, np.hstack(list(packed.values())).T
    rows = int(planner.static_rows(planner.padded).max(initial=1))
    worst = [_most(column, rows, planner.weights) for column in columns]
    options = planner.options
    by_these = [field.name for field in planner.schema.fields] == list(packed)
    if options.budget is not None and options.cost is None and by_these and options.oversize != "alone":
        worst = [min(total, int(options.budget)) for total in worst]
    batches = steps.plan(0).batches
    seen = np.array([batches.counts, *map(batches.sums, columns)], np.int64).T
    table = np.vstack((seen, [rows, *worst]))
    by_axis = {str(at): column for at, column in enumerate(table.T)}
    chosen: Any = BatchSampler(by_axis, batch_size=1, max_shapes=most, rank=0, world_size=1).shapes
    shapes = np.hstack(list(chosen.values()))

    def choose(plan: Plan, step: int) -> int:
        members = [plan.batches[slot] for slot in plan.slots[step] if slot >= 0]
        needed = np.max([(len(own), *columns[:, own].sum(axis=1)) for own in members], axis=0)
        fits = (needed <= shapes).all(axis=1)
        return int(fits.argmax()) if fits.any() else len(shapes) - 1

    collators = []
    for count, *totals in shapes.tolist():
        fitted = with_layouts(steps.collator, _lengths(survey, dict(zip(packed, totals))))
        collators.append(_WithRows(**options_of(fitted), _rows=count))
    return Static(collators, choose)


@dataclass(frozen=True, repr=False, eq=False)
class _WithRows(Collate):
    """Adds filler rows where no padded field has static shapes to ask for them."""

    _rows: int = dataclasses.field(default=0, kw_only=True)

    def _read(self, samples: list[Any], context: Context) -> Batch | None:
        batch = super()._read(samples, context)
        if batch is not None:
            batch.rows = max(batch.rows, self._rows)
        return batch
