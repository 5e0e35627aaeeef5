"""Turning a list of samples into batches: of similar shapes, or of equal ones."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from anybatch._core import Array
from anybatch._plan._batches import IndexBatches
from anybatch._plan._limits import Limits
from anybatch._plan._split import split
from anybatch._plan._table import distinct

DEFAULT_MIXING = 8

# A larger table is planned a random shard at a time, which keeps the time linear and the memory small.
_SHARD_SAMPLES = 1 << 16
_SHARD_BATCHES = 1 << 12

_WORST_SHARE = 0.03
_SPARSE = 0.7


def similar(columns: Array, samples: Array, limits: Limits, mixing: int | None) -> IndexBatches:
    """Batches of similar shapes, each from one of `mixing` pools of the shuffled `samples`."""
    if mixing == 1:
        return _tightest(columns, samples, limits)
    typical = limits.capacity(columns.take(samples[:1024], axis=1))
    per_batch = max(1, int(np.median(typical)))
    shards = max(1, len(samples) // max(_SHARD_SAMPLES, _SHARD_BATCHES * per_batch))
    bounds = _even_cuts(len(samples), shards, per_batch).tolist()
    return IndexBatches.join(
        [
            _pooled(columns.take(samples[start:end], axis=1), limits, mixing, per_batch).of(
                samples[start:end]
            )
            for start, end in pairwise(bounds)
        ]
    )


def equal(columns: Array, samples: Array, limits: Limits) -> IndexBatches:
    """Batches in which every sample has the same shape, in the order given.

    Rows of `columns` past the schema's axes must be equal too, and cost nothing.
    """
    shapes, which = distinct(columns.take(samples, axis=1))
    by_shape = samples[np.argsort(which, kind="stable")]
    return IndexBatches.chunks(by_shape, np.bincount(which), limits.capacity(shapes))


def _tightest(columns: Array, samples: Array, limits: Limits) -> IndexBatches:
    return split(columns.take(samples, axis=1), np.array([len(samples)]), limits).of(samples)


def _even_cuts(total: int, parts: int, unit: int) -> Array:
    bounds: Array = np.minimum(np.arange(parts + 1) * -(-total // unit) // parts * unit, total)
    return bounds


def _pooled(columns: Array, limits: Limits, mixing: int | None, per_batch: int) -> IndexBatches:
    count = columns.shape[1]
    batches = -(-count // per_batch)
    if mixing is None:
        # A pool of a few batches has little to choose from, so a small table gets fewer pools.
        mixing = min(DEFAULT_MIXING, max(batches // 6, 2 if batches >= 4 else 1))
    pools = min(mixing, batches)
    plan = split(columns, np.diff(_even_cuts(count, pools, per_batch)), limits)
    if pools == 1:
        return plan

    # Each pool has its own few outliers and leftovers, and they hold most of the waste.
    # Planning those batches again, together, removes it and costs little randomness.
    tops = plan.tops(columns)
    waste = limits.cost(plan.counts, tops) - plan.sums(limits.cost(1, columns))
    again = np.zeros(len(plan), np.bool_)
    again[np.argsort(-waste, kind="stable")[: max(2, round(_WORST_SHARE * len(plan)))]] = True
    again &= waste > 0
    if limits.budget is not None:
        again |= plan.counts < _SPARSE * limits.capacity(tops)
    if again.sum() < 2:
        return plan
    return IndexBatches.join(
        [plan.take(~again), _tightest(columns, np.sort(plan.take(again).samples), limits)]
    )
