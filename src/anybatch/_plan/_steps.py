"""Dealing batches to ranks, step by step."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from anybatch._core import Array, Filler
from anybatch._plan._batches import IndexBatches


@dataclass(frozen=True)
class Plan:
    """`slots[step, rank]` is the position of a batch, or -1 where the rank has no sample left."""

    batches: IndexBatches
    slots: Array

    def indices(self, step: int, rank: int) -> list[int]:
        batch = self.slots.item(step, rank)
        if batch < 0:
            # A sample of the same step costs about as much, and belongs to the same group.
            return [Filler(self.batches[self.slots[step].max()][0])]
        found: list[int] = self.batches[batch].tolist()
        return found

    def share(self, rank: int) -> list[int]:
        """All of one rank's indices, in order."""
        return [index for step in range(len(self.slots)) for index in self.indices(step, rank)]

    @cached_property
    def checksum(self) -> int:
        return checksum(self.batches.samples, self.batches.counts, self.slots)


def checksum(*arrays: Array) -> int:
    """The same number for the same values, whatever the platform's integer types."""
    total = 0
    for array in arrays:
        total = zlib.crc32(np.ascontiguousarray(array, dtype="<f8").data, total)
    return total


def deal(costs: Array, groups: list[int], world_size: int, rng: np.random.Generator | None) -> Array:
    """Put batches of like cost in one step, so that no rank waits long. Steps do not span groups."""
    steps = []
    for start, count in zip(np.cumsum([0, *groups]).tolist(), groups):
        order = np.arange(start, start + count) if rng is None else start + rng.permutation(count)
        if rng is None or world_size > 1:
            order = order[np.argsort(-costs[order], kind="stable")]
        steps.append(np.append(order, np.full(-count % world_size, -1)).reshape(-1, world_size))
    slots = np.vstack(steps)
    return slots if rng is None else rng.permuted(rng.permutation(slots), axis=1)


def worst_first(slots: Array, worst: list[int]) -> Array:
    """Move the steps that hold these batches to the front."""
    front = list(dict.fromkeys(int((slots == batch).argmax()) // slots.shape[1] for batch in worst))
    return np.vstack((slots[front], np.delete(slots, front, axis=0)))
