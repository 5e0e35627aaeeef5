"""Packing sequences into rows of a fixed capacity, by best fit.

Best fit places one sample after another, so it cannot be vectorised over samples. It is vectorised
over pools: every step places the next sample of each pool in one of that pool's rows.
"""

from __future__ import annotations

import numpy as np

from anybatch._core import Array
from anybatch._plan._batches import IndexBatches

_POOL_ROWS = 256
_POOL_SAMPLES = 1024
_POOLS_AT_ONCE = 256


def pack_rows(lengths: Array, samples: Array, capacity: Array, rng: np.random.Generator) -> IndexBatches:
    """Rows of the shuffled `samples`, in which no field's total is above its capacity."""
    done: list[IndexBatches] = []
    while True:
        needs = lengths.take(samples, axis=1).astype(np.int64)
        per_row = len(samples) / max((needs.sum(axis=1) / capacity).max(), 1)
        pool = int(max(8 * per_row, min(_POOL_SAMPLES, _POOL_ROWS * per_row)))
        rows = IndexBatches.join(
            [
                _best_fit(needs[:, start : start + pool * _POOLS_AT_ONCE], capacity, pool).of(
                    samples[start : start + pool * _POOLS_AT_ONCE]
                )
                for start in range(0, len(samples), pool * _POOLS_AT_ONCE)
            ]
        )
        # Each pool ends with a row or two that it could not fill. Those are packed again, together.
        filled = np.max([rows.sums(field) / room for field, room in zip(lengths, capacity)], axis=0)
        loose = filled < 0.97
        if len(samples) <= pool or not loose.any() or rows.counts[loose].sum() > 0.75 * len(samples):
            return IndexBatches.join([*done, rows])
        done.append(rows.take(~loose))
        samples = rng.permutation(rows.take(loose).samples)


def _best_fit(needs: Array, capacity: Array, pool: int) -> IndexBatches:
    fields, count = needs.shape
    pools = -(-count // pool)
    steps = -(-count // pools)
    needs = np.pad(needs, ((0, 0), (0, pools * steps - count))).reshape(fields, pools, steps)
    share = needs / capacity[:, None, None]
    # Long samples go first, longest first. Short ones keep their random order: sorted, they would
    # fill whole rows with one length and leave the same gap in each.
    turn = np.argsort(-np.where(share.max(axis=0) > 1 / 8, share.max(axis=0), 0), axis=1, kind="stable")
    needs = np.take_along_axis(needs, turn[None], axis=2)

    # Two rows that could be merged never both open, which bounds how many there are.
    most_rows = min(steps, int(2 * share.sum(axis=(0, 2)).max()) + 2)
    free = np.tile(capacity[:, None, None], (1, pools, most_rows))
    scale = (capacity.max() / capacity).round().astype(np.int64)[:, None, None]
    rows = np.empty((steps, pools), np.intp)
    every, in_use = np.arange(pools), 1
    for step, need in enumerate(np.ascontiguousarray(needs.transpose(2, 0, 1))):
        left = free[:, :, :in_use] - need[:, :, None]
        # Read as unsigned, a shortfall is larger than any gap.
        gap = (left[0] if fields == 1 else (left * scale).sum(axis=0) | left.min(axis=0) >> 63).view(
            np.uint64
        )
        rows[step] = best = gap.argmin(axis=1)
        free[:, every, best] -= need
        in_use = max(in_use, best.max() + 2)

    row = np.empty((pools, steps), np.intp)
    np.put_along_axis(row, turn, rows.T + every[:, None] * most_rows, axis=1)
    row = row.ravel()[:count]
    counts = np.bincount(row)
    return IndexBatches(np.argsort(row, kind="stable"), counts[counts > 0])
