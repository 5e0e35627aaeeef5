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
from anybatch._plan._options import PlanOptions
from anybatch._plan._planner import Planner
from anybatch._plan._shapes import choose_shapes, first_fit
from anybatch._plan._steps import Plan, worst_first
from anybatch._plan._table import distinct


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
    """`counted` says that every epoch has just the planner's samples, and not others of such sizes."""
    options, static = planner.options, planner.static
    assert static is not None
    assert options.max_shapes is not None
    most = allowed = options.max_shapes
    counted = counted and planner.weights is None
    samples = np.concatenate([members for members, _ in planner.members])
    sizes = planner.rounded[:, samples]

    while True:
        rows = planner.static_rows(static)
        entries, counts = _count_runs(planner, samples, static)
        shapes = _batch_shapes(entries, counts, rows)
        needed = len(shapes) if counted else 2 * len(rows)
        if needed <= most or len(rows) == 1:
            break
        # Giving up a static shape saves at most two batch shapes.
        fewer = max(len(rows) - (needed - most + 1) // 2, 1)
        try:
            static = choose_shapes(sizes, fewer, planner.limits)
        except BatchError:
            break  # So few shapes would be over the budget.
        allowed = fewer

    options = replace(options, max_shapes=allowed)
    if not counted:
        return ShortBatches(options, bounded=needed <= most)
    size = largest = int(rows.max())
    while len(shapes) > most:
        size -= 1
        shapes = _batch_shapes(entries, counts, rows.clip(max=size))
    occurring = set(shapes[:, 1].tolist())
    same = occurring.pop() if len(occurring) == 1 else None
    if size == largest:
        return ShortBatches(options, bounded=True, rows=same)
    return ShortBatches(replace(options, batch_size=size), bounded=True, rows=same, lowered_from=largest)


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
    return Plan(plan.batches, worst_first(plan.slots, [int(first)]))


def _count_runs(planner: Planner, samples: Array, static: Array) -> tuple[Array, Array]:
    """For each set of samples that may share batches, its static shape and its number of samples."""
    sizes = planner.rounded[:, samples]
    keys = [first_fit(sizes, static)]
    if planner.groups is not None:
        keys.append(planner.groups[samples])
    if planner.options.mixing == 0:
        keys.extend(sizes)
    runs, which = distinct(np.array(keys, np.int64))
    return runs[0], np.bincount(which)


def _batch_shapes(entries: Array, counts: Array, rows: Array) -> Array:
    """The different pairs of a static shape and a number of rows, as `[n, 2]`."""
    full_rows = rows[entries]
    full = np.stack([entries, full_rows], 1)[counts >= full_rows]
    short = np.stack([entries, counts % full_rows], 1)[counts % full_rows > 0]
    return np.unique(np.vstack((full, short)), axis=0)
