"""Measuring a plan."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from anybatch._core import Array
from anybatch._plan._batches import IndexBatches
from anybatch._plan._planner import Planner
from anybatch._plan._steps import Plan
from anybatch._plan._table import distinct


@dataclass(frozen=True)
class Stats:
    """One epoch over all ranks. Shares are between 0 and 1.

    Attributes:
        samples: Samples in the epoch, fillers aside.
        steps: Batches that each rank takes.
        padding: The share of batch elements that are not data, filler rows aside.
        min_batch_size, mean_batch_size, max_batch_size: Samples in a batch.
        distinct_shapes: Different batch shapes, the batch axis included.
        repeat_mates: The share of same-batch pairs that meet again in the next epoch.
        rank_imbalance: The costliest rank of a step over that step's mean, averaged over steps.
        fillers: Rows that complete a static batch, and repeats that keep a rank in step.
        oversized: Samples over the budget, or longer than a row.
        skipped: Samples left out by `oversize="skip"` or `drop_last`.
        truncated: Elements lost to `oversize="truncate"`.
    """

    samples: int
    steps: int
    padding: float
    min_batch_size: int
    mean_batch_size: float
    max_batch_size: int
    distinct_shapes: int
    repeat_mates: float
    rank_imbalance: float
    fillers: int
    oversized: int
    skipped: int
    truncated: int

    def __str__(self) -> str:
        lines = {
            "samples": f"{self.samples:,} in {self.steps:,} steps",
            "padding": f"{self.padding:.1%}",
            "batch size": f"{self.min_batch_size} to {self.max_batch_size}, mean {self.mean_batch_size:.1f}",
            "distinct shapes": f"{self.distinct_shapes:,}",
            "repeat mates": f"{self.repeat_mates:.1%}",
            "rank imbalance": f"{self.rank_imbalance:.3f}",
        }
        counts = {name: getattr(self, name) for name in ("fillers", "oversized", "skipped", "truncated")}
        lines |= {name: f"{count:,}" for name, count in counts.items() if count}
        return "\n".join(f"{name:<16} {value}" for name, value in lines.items())


def measure_plan(planner: Planner, plan: Plan, following: Plan) -> Stats:
    batches, schema = plan.batches, planner.schema
    rows, tops = planner.rows(batches), batches.tops(planner.padded)
    real = kept = batches.sums(schema.elements(planner.real)).sum()
    if planner.capacity is None:
        total = (batches.counts * schema.elements(tops)).sum()
        filler_rows = int((rows - batches.counts).sum())
    else:
        kept = batches.sums(schema.elements(planner.padded)).sum()
        tops = np.maximum(tops, planner.capacity[:, None])
        total, filler_rows = (rows * tops).sum(), 0
    # A rank with only a filler runs a batch too, but no data waits on it.
    costs = np.where(plan.slots < 0, np.nan, planner.costs(batches)[plan.slots])
    mean = np.nanmean(costs, axis=1)
    imbalance = np.divide(np.nanmax(costs, axis=1), mean, out=np.ones_like(mean), where=mean > 0)
    return Stats(
        samples=len(batches.samples),
        steps=len(plan.slots),
        padding=float(1 - kept / total) if total else 0.0,
        min_batch_size=int(batches.counts.min()),
        mean_batch_size=float(batches.counts.mean()),
        max_batch_size=int(batches.counts.max()),
        distinct_shapes=distinct(np.vstack((rows, tops)))[0].shape[1],
        repeat_mates=repeat_mates(batches, following.batches, planner.count),
        rank_imbalance=float(imbalance.mean()),
        fillers=filler_rows + int((plan.slots < 0).sum()),
        oversized=int(planner.too_large.sum()),
        skipped=max(0, planner.count - len(batches.samples)),
        truncated=int(real - kept),
    )


def repeat_mates(first: IndexBatches, second: IndexBatches, count: int) -> float:
    """A sample that weights draw several times in the second epoch is followed to one of its batches."""
    later = np.full(count, -1)
    later[second.samples] = np.repeat(np.arange(len(second)), second.counts)
    later = later[first.samples]
    both = np.repeat(np.arange(len(first)) * len(second), first.counts) + later
    pairs = _pairs(first.counts)
    return _pairs(np.unique(both[later >= 0], return_counts=True)[1]) / pairs if pairs else 0.0


def _pairs(counts: Array) -> float:
    return float((counts * (counts - 1.0)).sum() / 2)
