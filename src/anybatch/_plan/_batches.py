"""Batches of indices, and the plan that gives each of them a step and a rank.

An epoch may have millions of batches, so they are held in two flat arrays rather than in lists:

    >>> batches = IndexBatches(samples=np.array([4, 0, 2, 1, 3]), counts=np.array([2, 2, 1]))
    >>> [batch.tolist() for batch in batches]
    [[4, 0], [2, 1], [3]]

Three batches do not fill two steps of two ranks, so one rank repeats a sample as a filler:

    >>> slots = assign_to_ranks(np.array([30.0, 20, 10]), [3], world_size=2, rng=None)
    >>> slots.tolist()
    [[0, 1], [2, -1]]
    >>> Plan(batches, slots).share(rank=1)
    [2, 1, Filler(3)]
"""

from __future__ import annotations

import heapq
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from anybatch._core import Array, Filler
from anybatch._plan._table import ceil_div

_NO_BATCH = -1


def starts_of(counts: Array) -> Array:
    """Where each run begins, if runs of these lengths lie end to end."""
    starts: Array = counts.cumsum() - counts
    return starts


def concatenated_ranges(starts: Array, counts: Array) -> Array:
    """`arange(start, start + count)` for each pair, end to end."""
    positions: Array = np.repeat(starts - starts_of(counts), counts)
    positions += np.arange(len(positions))
    return positions


def positions_within_runs(counts: Array) -> Array:
    """`arange(count)` for each count, end to end."""
    return concatenated_ranges(np.zeros_like(counts), counts)


@dataclass(frozen=True)
class IndexBatches:
    """`samples` lists one batch after another; `counts` says how many each has, at least one."""

    samples: Array
    counts: Array

    @staticmethod
    def join(parts: Sequence[IndexBatches]) -> IndexBatches:
        if len(parts) == 1:
            return parts[0]
        if not parts:
            return IndexBatches(np.empty(0, np.intp), np.empty(0, np.intp))
        samples = np.concatenate([part.samples for part in parts])
        counts = np.concatenate([part.counts for part in parts])
        return IndexBatches(samples, counts)

    @staticmethod
    def by_label(labels: Array) -> IndexBatches:
        """One batch of positions for each label that occurs, in the order of the labels."""
        counts = np.bincount(labels)
        return IndexBatches(np.argsort(labels, kind="stable"), counts[counts > 0])

    @staticmethod
    def chunks(samples: Array, counts: Array, rows: Array) -> IndexBatches:
        """Cut run i of `counts[i]` samples into batches of `rows[i]`, the remainder last."""
        batches_per_run = ceil_div(counts, rows)
        sizes = np.repeat(rows, batches_per_run)
        last_batches = batches_per_run.cumsum() - 1
        remainders = counts - (batches_per_run - 1) * rows
        not_empty = batches_per_run > 0
        sizes[last_batches[not_empty]] = remainders[not_empty]
        return IndexBatches(samples, sizes)

    @cached_property
    def starts(self) -> Array:
        return starts_of(self.counts)

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, batch: int) -> Array:
        return self.samples[self.starts[batch] : self.starts[batch] + self.counts[batch]]

    def __iter__(self) -> Iterator[Array]:
        return (self[batch] for batch in range(len(self)))

    def take(self, which: Array) -> IndexBatches:
        """The batches at these positions, or where this mask is true."""
        counts = self.counts[which]
        return IndexBatches(self.samples[concatenated_ranges(self.starts[which], counts)], counts)

    def index_into(self, samples: Array) -> IndexBatches:
        """Batches of positions in `samples`, turned into batches of its entries."""
        return IndexBatches(samples[self.samples], self.counts)

    def padded_shapes(self, columns: Array) -> Array:
        """The shape that each batch is padded to, as `[axes, batches]`."""
        return np.stack([np.maximum.reduceat(column[self.samples], self.starts) for column in columns])

    def sums(self, values: Array) -> Array:
        """The total over each batch of one value a sample."""
        totals: Array = np.add.reduceat(values[self.samples], self.starts, dtype=np.float64)
        return totals

    def split_to(self, wanted: int) -> IndexBatches:
        """Divide the fullest batches evenly until there are `wanted`, or each sample is alone."""
        extra = min(wanted, len(self.samples)) - len(self)
        if extra <= 0:
            return self
        pieces = np.ones(len(self), np.intp)
        fullest = np.argsort(-self.counts, kind="stable")[:extra]
        # The next batch to cut is the one whose pieces would then be largest. A sorted list is a heap.
        heap = [(-self.counts.item(batch) / 2, batch) for batch in fullest.tolist()]
        for _ in range(extra):
            _, batch = heap[0]
            pieces[batch] += 1
            next_size = self.counts.item(batch) / (pieces.item(batch) + 1)
            heapq.heapreplace(heap, (-next_size, batch))
        sizes, remainders = np.divmod(self.counts, pieces)
        takes_one_more = positions_within_runs(pieces) < np.repeat(remainders, pieces)
        return IndexBatches(self.samples, np.repeat(sizes, pieces) + takes_one_more)


@dataclass(frozen=True)
class Plan:
    """One epoch. `slots[step, rank]` is the position of a batch, or -1 where the rank has no sample left."""

    batches: IndexBatches
    slots: Array

    def indices(self, step: int, rank: int) -> list[int]:
        """The dataset indices that one rank reads at one step."""
        batch = self.slots.item(step, rank)
        if batch == _NO_BATCH:
            # A sample of the same step costs about as much, and belongs to the same group.
            other_batch = self.batches[self.slots[step].max()]
            return [Filler(other_batch[0])]
        indices: list[int] = self.batches[batch].tolist()
        return indices

    def share(self, rank: int) -> list[int]:
        """All of one rank's indices, in order."""
        indices = []
        for step in range(len(self.slots)):
            indices += self.indices(step, rank)
        return indices

    def starting_with(self, batches: Sequence[int]) -> Plan:
        """The plan with the steps that hold these batches moved to the front."""
        world_size = self.slots.shape[1]
        steps = [int((self.slots == batch).argmax()) // world_size for batch in batches]
        front = list(dict.fromkeys(steps))
        return Plan(self.batches, np.vstack((self.slots[front], np.delete(self.slots, front, axis=0))))

    @cached_property
    def checksum(self) -> int:
        return checksum(self.batches.samples, self.batches.counts, self.slots)


def assign_to_ranks(
    costs: Array, batches_per_group: list[int], world_size: int, rng: np.random.Generator | None
) -> Array:
    """The slots of a `Plan`. Batches of similar cost share a step, so that no rank waits long.

    A step never holds batches of two groups. Without `rng`, each group's costliest batches come first.
    """
    steps = []
    start = 0
    for count in batches_per_group:
        if rng is None:
            order = start + np.arange(count)
        else:
            order = start + rng.permutation(count)
        if rng is None or world_size > 1:
            order = order[np.argsort(-costs[order], kind="stable")]
        empty_slots = np.full(-count % world_size, _NO_BATCH)
        steps.append(np.append(order, empty_slots).reshape(-1, world_size))
        start += count
    slots = np.vstack(steps)
    if rng is None:
        return slots
    shuffled_steps = rng.permutation(slots)
    return rng.permuted(shuffled_steps, axis=1)


def checksum(*arrays: Array) -> int:
    """The same number for the same values, whatever the platform's integer types."""
    total = 0
    for array in arrays:
        total = zlib.crc32(np.ascontiguousarray(array, dtype="<f8").data, total)
    return total
