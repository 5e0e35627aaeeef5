"""Grouping samples into batches from their sizes alone. It sees integers, and no dataset, loader or trainer."""

from anybatch._plan._batches import Batches
from anybatch._plan._limits import Cost, Limits
from anybatch._plan._options import Options, Oversize, whole
from anybatch._plan._planner import Planner
from anybatch._plan._shapes import first_fit
from anybatch._plan._short_batches import ShortBatches, fit_short_batches, full_batch_first
from anybatch._plan._stats import Stats, measure
from anybatch._plan._steps import Plan, checksum
from anybatch._plan._stream import Buckets, bucket, stack_sizes
from anybatch._plan._table import Multiples, Schema, Sizes, read_table

__all__ = [
    "Batches",
    "Buckets",
    "Cost",
    "Limits",
    "Multiples",
    "Options",
    "Oversize",
    "Plan",
    "Planner",
    "Schema",
    "ShortBatches",
    "Sizes",
    "Stats",
    "bucket",
    "checksum",
    "first_fit",
    "fit_short_batches",
    "full_batch_first",
    "measure",
    "read_table",
    "stack_sizes",
    "whole",
]
