"""The batches that a sampler would plan under any budget, with the measures that their memory may follow.

We do not know what a model's memory follows, so each batch is described in many ways. For two sequences of lengths
3 and 5, the measures begin:

    1     a constant, for the weights
    10    the cost
    10    the padded elements, 2 x 5
    50    attention over them, 2 x 5 x 5
    2     the rows
    8     the real elements, 3 + 5
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations_with_replacement, product
from typing import Any

import numpy as np

from anybatch._core import Array, BatchError
from anybatch._plan import IndexBatches, Planner, PlanOptions, Sizes, read_size_table
from anybatch.torch._loader import TorchGenerator

TINY = 1e-30
"""Stands in for a measure of 0 in a division."""

_MOST_MEASURES = 20


@dataclass(frozen=True)
class PlannedBatches:
    """The batches of a few epochs under one budget. `measures` is `[batches, k]`: 1, the cost, and the others."""

    budget: int
    batches: IndexBatches
    measures: Array

    @property
    def heaviest(self) -> int:
        """The batch that is largest on average, for when nothing is known of what matters."""
        scales = 1 / np.maximum(self.measures.max(0), TINY)
        return int((self.measures @ scales).argmax())


class BudgetPlanner:
    """Plans as a sampler with these `options` would, under any budget.

    Attributes:
        count: The number of samples.
        least_budget, most_budget: The range of budgets that are worth trying.
        plan: Takes a budget, and returns its `PlannedBatches`.
    """

    def __init__(self, sizes: Sizes, watch: Sizes | None, epochs: int, options: Mapping[str, Any]) -> None:
        self._sizes = sizes
        self._seeds_and_epochs = _seeds_and_epochs(options, epochs)
        self._options = dict(options)
        self._weights = self._options.pop("weights", None)
        self._groups = self._options.pop("groups", None)
        # More ranks only make batches smaller or fewer.
        self._options.pop("rank", None)
        self._options.pop("world_size", None)
        self.plan = lru_cache(maxsize=4)(self._plan)

        single_options: dict[str, Any] = self._options | {"max_shapes": None, "batch_size": 1}
        singles = Planner(sizes, PlanOptions(**single_options))
        self._schema = singles.schema
        self._real_sizes = singles.real
        self.count = singles.count

        sample_costs = singles.limits.cost(1, singles.padded)
        if singles.options.oversize == "raise":
            least = sample_costs.max()
        else:
            least = np.median(sample_costs)  # The largest samples need not fit.
        self.least_budget = max(math.ceil(least), 1)
        most_rows = min(options.get("batch_size") or self.count, self.count)
        largest_shape = singles.padded.max(1, keepdims=True)
        most = singles.limits.cost(most_rows, largest_shape)[0]
        self.most_budget = max(math.ceil(most), self.least_budget)

        self._watched = None
        if watch is not None:
            self._watched = read_size_table(watch)
            rows = self._watched[1].shape[1]
            if rows != self.count:
                raise BatchError(f"watch has {rows:,} rows, and sizes has {self.count:,}.")

    def size_of(self, index: int) -> object:
        """One sample's size, as the user gave it."""
        return self._schema.as_given(self._real_sizes[:, index].tolist())

    def _plan(self, budget: int) -> PlannedBatches:
        planner = Planner(
            self._sizes, PlanOptions(**self._options, budget=budget), self._weights, self._groups
        )
        epochs = [planner.plan(epoch, 1, seed).batches for seed, epoch in self._seeds_and_epochs]
        batches = IndexBatches.join(epochs)
        measures = [np.ones(len(batches)), *self._measure(planner, batches)[:_MOST_MEASURES]]

        # Large datasets repeat themselves, and one batch of each kind will do. Irrational weights make a sum
        # that differs wherever any measure does.
        fingerprints = np.zeros(len(batches))
        for position, measure in enumerate(measures):
            fingerprints += measure / max(measure.max(), 1) * math.sqrt(position + 2)
        _, kept = np.unique(fingerprints, return_index=True)
        return PlannedBatches(
            budget, batches.take(kept), np.stack([measure[kept] for measure in measures], 1)
        )

    def _measure(self, planner: Planner, batches: IndexBatches) -> list[Array]:
        """The measures of each batch, the likeliest first. The first field is taken for the main one."""
        tables = [(planner.schema, planner.padded, planner.real)]
        if self._watched is not None:
            schema, sizes = self._watched
            tables.append((schema, sizes, sizes))
        padded: list[Array] = []  # For each field, the elements in a row of each batch.
        real: list[Array] = []  # For each field, the elements of each sample.
        sides: list[Array] = []  # The padded axes of the fields that have several.
        for schema, padded_sizes, real_sizes in tables:
            shapes = batches.padded_shapes(padded_sizes).astype(np.float64)
            padded += schema.volumes(shapes)
            real += schema.volumes(real_sizes)
            for field in schema.fields:
                if field.ndim > 1:
                    sides.extend(shapes[field.axes])
        rows = planner.rows(batches).astype(np.float64)
        totals = [batches.sums(volume) for volume in real]

        measures = [planner.costs(batches)]
        measures += [rows * volume for volume in padded]
        measures += [
            rows * one * other for one, other in combinations_with_replacement(padded, 2)
        ]  # Attention.
        measures.append(rows)
        measures += totals  # Packed fields.
        measures += [padded[0] * volume for volume in padded[1:]]  # Anchors by boxes, an image at a time.
        measures += [padded[0] * total for total in totals[1:]]  # A mask for each box.
        measures += [rows * total for total in totals[1:] or totals]  # Matching across the batch.
        measures += [batches.sums(volume**2) for volume in real]
        for side in sides:
            measures += [rows * side, rows * side**2]
        return measures


def _seeds_and_epochs(options: Mapping[str, Any], epochs: int) -> list[tuple[int, int]]:
    """The plans to search. Without a seed, a sampler takes 0 and a loader takes PyTorch's, so both are searched."""
    if not options.get("shuffle", True):
        return [(0, 0)]
    seeds = {options.get("seed", 0)}
    generator = TorchGenerator(None)
    if "seed" not in options and generator.was_seeded():
        seeds.add(generator.seed())
    return list(product(sorted(seeds), range(epochs)))
