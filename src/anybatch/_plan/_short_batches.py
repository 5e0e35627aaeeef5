"""Keeping to `max_shapes` when short batches get no filler rows.

The samples of a static shape fill some batches, and the rest of them make one short batch. Its number of rows
is the same in every epoch, and makes it one more shape. So the samples are given fewer static shapes, until
all batches together have at most `max_shapes`. For lengths 1 to 60 in batches of 8, with `max_shapes=4`:

    4 static shapes    8 x 15, 7 x 15, 8 x 30, 7 x 30, 8 x 45, 7 x 45, 8 x 60, 7 x 60    too many
    2 static shapes    8 x 30, 6 x 30, 8 x 60, 6 x 60

Where one static shape is still too many, as with `max_shapes=1`, the batch size is lowered to one that divides
the samples.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from anybatch._core import Array, BatchError
from anybatch._plan._batches import Plan
from anybatch._plan._options import PlanOptions
from anybatch._plan._planner import Planner
from anybatch._plan._shapes import choose_shapes, first_fitting_shape
from anybatch._plan._table import ceil_div, distinct_shapes


@dataclass(frozen=True)
class ShortBatches:
    """The `options` to plan with, and what their batches are like."""

    options: PlanOptions
    bounded: bool
    """Whether the batches are sure to have at most `max_shapes` shapes."""
    rows: int | None = None
    """The number of rows, if all batches have the same."""
    lowered_from: int | None = None
    """The most rows that a batch could have had, if the batch size was lowered."""


def fit_short_batches(planner: Planner, *, counted: bool = True) -> ShortBatches:
    """The options under which the planner's batches have at most `max_shapes` shapes without filler rows.

    `counted` says that every epoch has just the planner's samples, and not others of such sizes. Without it, the
    rows of short batches are unknown, so each static shape counts twice.
    """
    options = planner.options
    static = planner.static
    assert static is not None
    assert options.max_shapes is not None
    limit = static_shapes_allowed = options.max_shapes
    counted = counted and planner.weights is None
    samples = planner.drawable_samples()
    sizes = planner.rounded[:, samples]

    while True:
        rows = planner.static_rows(static)
        run_shapes, run_lengths = _count_runs(planner, samples, static)
        batch_shapes = _batch_shapes(run_shapes, run_lengths, rows)
        needed = len(batch_shapes) if counted else 2 * len(rows)
        if needed <= limit or len(rows) == 1:
            break
        # Giving up a static shape saves at most two batch shapes.
        fewer = max(len(rows) - ceil_div(needed - limit, 2), 1)
        try:
            static = choose_shapes(sizes, fewer, planner.limits)
        except BatchError:
            break  # So few shapes would be over the budget.
        static_shapes_allowed = fewer

    options = replace(options, max_shapes=static_shapes_allowed)
    if not counted:
        return ShortBatches(options, bounded=needed <= limit)

    batch_size = most_rows = int(rows.max())
    while len(batch_shapes) > limit:
        batch_size -= 1
        batch_shapes = _batch_shapes(run_shapes, run_lengths, rows.clip(max=batch_size))
    row_counts = set(batch_shapes[:, 1].tolist())
    common_rows = row_counts.pop() if len(row_counts) == 1 else None
    if batch_size == most_rows:
        return ShortBatches(options, bounded=True, rows=common_rows)
    options = replace(options, batch_size=batch_size)
    return ShortBatches(options, bounded=True, rows=common_rows, lowered_from=most_rows)


def full_batch_first(planner: Planner, plan: Plan) -> Plan:
    """The plan with a full batch at its first step, or else the one that divides most like a full one.

    Keras 3.16 fails under a strategy if the first batch does not divide evenly among the replicas.
    """
    if planner.options.worst_first:
        return plan
    rows = planner.rows(plan.batches)
    evenness = np.gcd(plan.batches.counts, rows) / rows
    in_order = plan.slots[plan.slots >= 0]
    first = in_order[evenness[in_order].argmax()]
    return plan.starting_with([int(first)])


def _count_runs(planner: Planner, samples: Array, static: Array) -> tuple[Array, Array]:
    """For each set of samples that may share batches, its static shape and its number of samples."""
    sizes = planner.rounded[:, samples]
    keys = [first_fitting_shape(sizes, static)]
    if planner.groups is not None:
        keys.append(planner.groups[samples])
    if planner.options.mixing == 0:
        keys.extend(sizes)
    runs, run_of_sample = distinct_shapes(np.array(keys, np.int64))
    return runs[0], np.bincount(run_of_sample)


def _batch_shapes(run_shapes: Array, run_lengths: Array, rows: Array) -> Array:
    """The different pairs of a static shape and a number of rows, as `[n, 2]`."""
    full_rows = rows[run_shapes]
    short_rows = run_lengths % full_rows
    full = np.stack([run_shapes, full_rows], 1)[run_lengths >= full_rows]
    short = np.stack([run_shapes, short_rows], 1)[short_rows > 0]
    return np.unique(np.vstack((full, short)), axis=0)
