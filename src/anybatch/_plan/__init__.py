"""Grouping samples into batches from their sizes alone. It sees integers, and no dataset, loader or trainer.

    >>> planner = Planner([5, 90, 7, 80], PlanOptions(batch_size=2, shuffle=False))
    >>> plan = planner.plan(epoch=0, world_size=1)
    >>> plan.indices(step=0, rank=0), plan.indices(step=1, rank=0)
    ([3, 1], [0, 2])

A saved loader state resumes by planning again, so **the plan for given sizes, options and seed is a stored format**.
That includes the order of random draws, how ties are broken, and how floats round. tests/plan/test_stored.py and
tests/plan/test_shapes.py pin it.

Sizes are held as `columns`, an array `[axes, samples]`, and many shapes likewise as `[axes, n]`.

Modules, in the order that data flows:
    _options, _table: Check the options and the sizes.
    _limits: What a batch costs, and how many samples it can hold.
    _planner: `Planner`, which calls the following ones for each epoch.
    _shapes, _shape_search: Choose static shapes, for `max_shapes`.
    _sampling: Draws and shuffles an epoch's samples.
    _grouping, _pack: Put the samples into batches of similar shape, or into rows for `pack`.
    _batches: The results, `IndexBatches` and `Plan`, and assigning batches to ranks.

Modules that use a `Planner`:
    _stats: Measures a plan.
    _stream: `bucket`, which plans one buffer of a stream at a time.
    _short_batches: Keeps to `max_shapes` where short batches get no filler rows.
"""

from anybatch._plan._batches import IndexBatches, Plan, checksum
from anybatch._plan._limits import BatchLimits, CostFunction, make_batch_limits
from anybatch._plan._options import Oversize, PlanOptions, check_integer
from anybatch._plan._planner import Planner
from anybatch._plan._shapes import first_fitting_shape
from anybatch._plan._short_batches import ShortBatches, fit_short_batches, full_batch_first
from anybatch._plan._stats import Stats, measure_plan
from anybatch._plan._stream import StreamBuckets, bucket, stack_sizes
from anybatch._plan._table import (
    LONGEST_AXIS,
    Multiples,
    Sizes,
    SizeSchema,
    distinct_shapes,
    read_size_table,
    round_up_sizes,
)

__all__ = [
    "LONGEST_AXIS",
    "BatchLimits",
    "CostFunction",
    "IndexBatches",
    "Multiples",
    "Oversize",
    "Plan",
    "PlanOptions",
    "Planner",
    "ShortBatches",
    "SizeSchema",
    "Sizes",
    "Stats",
    "StreamBuckets",
    "bucket",
    "check_integer",
    "checksum",
    "distinct_shapes",
    "first_fitting_shape",
    "fit_short_batches",
    "full_batch_first",
    "make_batch_limits",
    "measure_plan",
    "read_size_table",
    "round_up_sizes",
    "stack_sizes",
]
