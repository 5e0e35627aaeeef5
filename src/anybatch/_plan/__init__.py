"""Grouping samples into batches from their sizes alone. It sees integers, and no dataset, loader or trainer."""

from anybatch._plan._batches import IndexBatches
from anybatch._plan._limits import CostFunction, Limits, make_limits
from anybatch._plan._options import Oversize, PlanOptions, check_integer
from anybatch._plan._planner import Planner
from anybatch._plan._shapes import first_fit
from anybatch._plan._short_batches import ShortBatches, fit_short_batches, full_batch_first
from anybatch._plan._stats import Stats, measure_plan
from anybatch._plan._steps import Plan, checksum
from anybatch._plan._stream import StreamBuckets, bucket, stack_sizes
from anybatch._plan._table import LONGEST_AXIS, Multiples, Schema, Sizes, distinct, read_table, round_up

__all__ = [
    "LONGEST_AXIS",
    "CostFunction",
    "IndexBatches",
    "Limits",
    "Multiples",
    "Oversize",
    "Plan",
    "PlanOptions",
    "Planner",
    "Schema",
    "ShortBatches",
    "Sizes",
    "Stats",
    "StreamBuckets",
    "bucket",
    "check_integer",
    "checksum",
    "distinct",
    "first_fit",
    "fit_short_batches",
    "full_batch_first",
    "make_limits",
    "measure_plan",
    "read_table",
    "round_up",
    "stack_sizes",
]
