"""Many batches of indices, held in two flat arrays."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from anybatch._core import Array


def starts_of(counts: Array) -> Array:
    starts: Array = counts.cumsum() - counts
    return starts


def ranges(starts: Array, counts: Array) -> Array:
    """`arange(start, start + count)` for each pair, concatenated."""
    positions: Array = np.repeat(starts - starts_of(counts), counts)
    positions += np.arange(len(positions))
    return positions


@dataclass(frozen=True)
class IndexBatches:
    """`samples` lists one batch after another; `counts` says how many each has, at least one."""

    samples: Array
    counts: Array

    @staticmethod
    def join(parts: Sequence[IndexBatches]) -> IndexBatches:
        if len(parts) == 1:
            return parts[0]
        none = [np.empty(0, np.intp)]
        return IndexBatches(
            np.concatenate([part.samples for part in parts] or none),
            np.concatenate([part.counts for part in parts] or none),
        )

    @staticmethod
    def chunks(samples: Array, counts: Array, rows: Array) -> IndexBatches:
        """Cut run i of `counts[i]` samples into batches of `rows[i]`, the remainder last."""
        pieces = -(-counts // rows)
        sizes = np.repeat(rows, pieces)
        used = pieces > 0
        sizes[pieces.cumsum()[used] - 1] = (counts - (pieces - 1) * rows)[used]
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
        return IndexBatches(self.samples[ranges(self.starts[which], counts)], counts)

    def of(self, samples: Array) -> IndexBatches:
        """Batches of positions in `samples`, turned into batches of its entries."""
        return IndexBatches(samples[self.samples], self.counts)

    def tops(self, columns: Array) -> Array:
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
        # A batch's turn comes by the size of the pieces that one more cut would leave.
        turns = [(-self.counts.item(batch) / 2, batch) for batch in fullest.tolist()]
        for _ in range(extra):
            batch = turns[0][1]
            pieces[batch] += 1
            heapq.heapreplace(turns, (-self.counts.item(batch) / (pieces.item(batch) + 1), batch))
        size, larger = np.divmod(self.counts, pieces)
        piece = ranges(np.zeros_like(pieces), pieces)
        return IndexBatches(self.samples, np.repeat(size, pieces) + (piece < np.repeat(larger, pieces)))
