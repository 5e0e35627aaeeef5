"""The batches that a sampler would plan under any budget, with the measures that memory may follow."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import combinations_with_replacement, product
from typing import Any

import numpy as np

from anybatch._core import Array, BatchError
from anybatch._plan import IndexBatches, Planner, PlanOptions, read_table
from anybatch.torch._loader_seed import TorchGenerator

_MOST_MEASURES = 20


@dataclass(frozen=True)
class Plans:
    """The batches of a few epochs under one budget, and their `measures`: 1, the cost, and others."""

    budget: int
    batches: IndexBatches
    measures: Array
    planner: Planner

    @property
    def heaviest(self) -> int:
        """The batch that is largest on average, for when nothing is known of what matters."""
        return int((self.measures @ (1 / np.maximum(self.measures.max(0), 1e-30))).argmax())


def _orders(options: Mapping[str, Any], epochs: int) -> list[tuple[int, int]]:
    """The seeds and epochs to plan. Without a seed, a sampler takes 0 and a loader takes PyTorch's."""
    if not options.get("shuffle", True):
        return [(0, 0)]
    seeds, generator = {options.get("seed", 0)}, TorchGenerator(None)
    if "seed" not in options and generator.was_seeded():
        seeds.add(generator.seed())
    return list(product(sorted(seeds), range(epochs)))


class Planning:
    """What the sampler would do under any budget."""

    def __init__(self, sizes: Any, watch: Any, epochs: int, options: Mapping[str, Any]) -> None:
        options = {name: value for name, value in options.items() if name not in ("rank", "world_size")}
        extra = {name: options.pop(name, None) for name in ("weights", "groups")}
        # More ranks and `drop_last` only make batches smaller or fewer.
        options = {**options, "drop_last": False}
        self._planner, self._options = partial(Planner, sizes, **extra), options
        self._orders = _orders(options, epochs)
        self.at = lru_cache(maxsize=4)(self._plan)
        singly: dict[str, Any] = {**options, "max_shapes": None, "batch_size": 1}
        free = Planner(sizes, PlanOptions(**singly))
        self.count = free.count
        alone = free.limits.cost(1, free.padded)
        # Only the raising policy needs the largest sample to fit; under the others it is left aside.
        self.least = max(math.ceil(alone.max() if free.options.oversize == "raise" else np.median(alone)), 1)
        rows = min(options.get("batch_size") or free.count, free.count)
        self.most = max(math.ceil(free.limits.cost(rows, free.padded.max(1, keepdims=True))[0]), self.least)
        self._watched = None if watch is None else read_table(watch)
        if self._watched is not None and self._watched[1].shape[1] != free.count:
            raise BatchError(f"watch has {self._watched[1].shape[1]:,} rows, and sizes has {free.count:,}.")

    def _plan(self, budget: int) -> Plans:
        planner = self._planner(options=PlanOptions(**self._options, budget=budget))
        batches = IndexBatches.join([planner.plan(epoch, 1, seed).batches for seed, epoch in self._orders])
        rows = planner.rows(batches).astype(np.float64)
        tables = [(planner.schema, planner.padded, planner.real)]
        if self._watched is not None:
            tables.append((*self._watched, self._watched[1]))
        padded, real, sides = [], [], []
        for schema, rounded, exact in tables:
            tops = batches.tops(rounded).astype(np.float64)
            padded += schema.volumes(tops)
            real += schema.volumes(exact)
            sides += [tops[field.axes] for field in schema.fields if field.ndim > 1]
        measures = [
            planner.costs(batches),
            *(rows * volume for volume in padded),
            *(rows * one * other for one, other in combinations_with_replacement(padded, 2)),  # Attention.
            rows,
            *(batches.sums(volume) for volume in real),  # Packed fields.
            *(padded[0] * volume for volume in padded[1:]),  # Anchors by boxes, an image at a time.
            *(padded[0] * batches.sums(volume) for volume in real[1:]),  # A mask for each box.
            *(rows * batches.sums(volume) for volume in real[1:] or real),  # Matching across the batch.
            *(batches.sums(volume**2) for volume in real),
            *(rows * side**power for field in sides for side in field for power in (1, 2)),
        ]
        measures = [np.ones(len(rows)), *measures[:_MOST_MEASURES]]
        # Large datasets repeat themselves, and one batch of each kind will do.
        mixed = sum(
            measure / max(measure.max(), 1) * math.sqrt(at + 2) for at, measure in enumerate(measures)
        )
        kinds = np.unique(mixed, return_index=True)[1]
        return Plans(
            budget, batches.take(kinds), np.stack([measure[kinds] for measure in measures], 1), planner
        )
