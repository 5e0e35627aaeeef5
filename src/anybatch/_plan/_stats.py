"""Measuring a plan."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from anybatch._core import Array
from anybatch._plan._batches import IndexBatches, Plan
from anybatch._plan._planner import Planner
from anybatch._plan._table import distinct_shapes


@dataclass(frozen=True)
class Stats:
    """What `BatchSampler.stats` measures: one epoch, over all ranks. Shares are between 0 and 1.

    Attributes:
        samples: Samples in the epoch, fillers aside.
        steps: Batches that each rank takes.
        padding: The share of batch elements that are not data, filler rows aside.
        min_batch_size: The fewest samples in a batch.
        mean_batch_size: The mean number of samples in a batch.
        max_batch_size: The most samples in a batch.
        distinct_shapes: Different batch shapes, the batch axis included.
        repeat_mates: The share of same-batch pairs that meet again in the next epoch.
        rank_imbalance: The highest cost of a rank in a step, divided by the mean cost, averaged over steps.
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
        for name in ("fillers", "oversized", "skipped", "truncated"):
            count = getattr(self, name)
            if count:
                lines[name] = f"{count:,}"
        return "\n".join(f"{name:<16} {value}" for name, value in lines.items())


def measure_plan(planner: Planner, plan: Plan, following: Plan) -> Stats:
    """The statistics of `plan`. `following` is the next epoch's plan, to which its batches are compared."""
    batches = plan.batches
    schema = planner.schema
    rows = planner.rows(batches)
    shapes = batches.padded_shapes(planner.padded)
    real_elements = batches.sums(schema.elements(planner.real)).sum()
    if planner.capacity is None:
        kept_elements = real_elements
        all_elements = (batches.counts * schema.elements(shapes)).sum()
        filler_rows = int((rows - batches.counts).sum())
    else:
        kept_elements = batches.sums(schema.elements(planner.padded)).sum()
        shapes = np.maximum(shapes, planner.capacity[:, None])
        all_elements = (rows * shapes).sum()
        filler_rows = 0
    different_shapes, _ = distinct_shapes(np.vstack((rows, shapes)))
    return Stats(
        samples=len(batches.samples),
        steps=len(plan.slots),
        padding=float(1 - kept_elements / all_elements) if all_elements else 0.0,
        min_batch_size=int(batches.counts.min()),
        mean_batch_size=float(batches.counts.mean()),
        max_batch_size=int(batches.counts.max()),
        distinct_shapes=different_shapes.shape[1],
        repeat_mates=_repeat_mates(batches, following.batches, planner.count),
        rank_imbalance=_rank_imbalance(planner.costs(batches), plan.slots),
        fillers=filler_rows + int((plan.slots < 0).sum()),
        oversized=int(planner.too_large.sum()),
        skipped=max(0, planner.count - len(batches.samples)),
        truncated=int(real_elements - kept_elements),
    )


def _rank_imbalance(batch_costs: Array, slots: Array) -> float:
    # A rank with only a filler runs a batch too, but no data waits on it.
    costs = np.where(slots < 0, np.nan, batch_costs[slots])
    mean = np.nanmean(costs, axis=1)
    by_step = np.divide(np.nanmax(costs, axis=1), mean, out=np.ones_like(mean), where=mean > 0)
    return float(by_step.mean())


def _repeat_mates(first: IndexBatches, second: IndexBatches, count: int) -> float:
    """A sample that weights draw several times in the second epoch is followed to one of its batches."""
    pairs = _count_pairs(first.counts)
    if not pairs:
        return 0.0
    second_batch_by_index = np.full(count, -1)
    second_batch_by_index[second.samples] = np.repeat(np.arange(len(second)), second.counts)
    second_batch = second_batch_by_index[first.samples]
    first_batch = np.repeat(np.arange(len(first)), first.counts)

    # Two samples meet in both epochs if they have the same pair of batches.
    both_batches = first_batch * len(second) + second_batch
    _, together = np.unique(both_batches[second_batch >= 0], return_counts=True)
    return _count_pairs(together) / pairs


def _count_pairs(counts: Array) -> float:
    return float((counts * (counts - 1.0)).sum() / 2)
