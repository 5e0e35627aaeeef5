"""Packing sequences into rows of a fixed capacity, by best fit.

Each sample goes into the row where it leaves the smallest gap. Long samples are placed first:

    >>> lengths = np.array([[3, 7, 4, 6]])
    >>> rows = pack_rows(lengths, np.arange(4), np.array([10]), np.random.default_rng(0))
    >>> [lengths[0, row].tolist() for row in rows]
    [[3, 7], [4, 6]]

Best fit places one sample after another, so it cannot be vectorised over samples. The samples are therefore cut
into pools, and it is vectorised over those: every step places the next sample of each pool in one of that
pool's rows.
"""

from __future__ import annotations

import numpy as np

from anybatch._core import Array
from anybatch._plan._batches import IndexBatches
from anybatch._plan._table import ceil_div

# A pool has at most this many rows or samples, whichever is less, but never fewer than the least number of rows.
_POOL_ROWS = 256
_POOL_SAMPLES = 1024
_LEAST_POOL_ROWS = 8

_POOLS_AT_ONCE = 256

# A row that is less full than this is packed again, unless such rows hold more than this share of the samples.
_FULL_ENOUGH = 0.97
_MOST_REPACKED = 0.75

# A sample that takes more than this share of a row is a long one.
_LONG = 1 / 8


def pack_rows(lengths: Array, samples: Array, capacity: Array, rng: np.random.Generator) -> IndexBatches:
    """Rows of the shuffled `samples`, in which no field's total is above its capacity.

    `lengths` is `[fields, N]`, and `capacity` is `[fields]`.
    """
    finished: list[IndexBatches] = []
    while True:
        sample_lengths = lengths.take(samples, axis=1).astype(np.int64)
        fewest_rows = max((sample_lengths.sum(axis=1) / capacity).max(), 1)
        samples_per_row = len(samples) / fewest_rows
        pool_size = int(
            max(_LEAST_POOL_ROWS * samples_per_row, min(_POOL_SAMPLES, _POOL_ROWS * samples_per_row))
        )

        parts = []
        for start in range(0, len(samples), pool_size * _POOLS_AT_ONCE):
            part = slice(start, start + pool_size * _POOLS_AT_ONCE)
            parts.append(_best_fit(sample_lengths[:, part], capacity, pool_size).index_into(samples[part]))
        rows = IndexBatches.join(parts)

        # Each pool ends with a row or two that it could not fill. Those are packed again, together.
        fullness = np.max([rows.sums(field) / limit for field, limit in zip(lengths, capacity)], axis=0)
        unfilled = fullness < _FULL_ENOUGH
        unfilled_samples = rows.counts[unfilled].sum()
        if (
            len(samples) <= pool_size
            or not unfilled_samples
            or unfilled_samples > _MOST_REPACKED * len(samples)
        ):
            return IndexBatches.join([*finished, rows])
        finished.append(rows.take(~unfilled))
        samples = rng.permutation(rows.take(unfilled).samples)


def _best_fit(lengths: Array, capacity: Array, pool_size: int) -> IndexBatches:
    """Rows of positions in `lengths`, which is `[fields, samples]`."""
    fields, count = lengths.shape
    pools = ceil_div(count, pool_size)
    steps = ceil_div(count, pools)
    # Empty samples complete the last pool.
    lengths = np.pad(lengths, ((0, 0), (0, pools * steps - count))).reshape(fields, pools, steps)
    shares = lengths / capacity[:, None, None]

    # Long samples go first, longest first. Short ones keep their random order: sorted, they would
    # fill whole rows with one length and leave the same gap in each.
    largest_share = shares.max(axis=0)
    order = np.argsort(-np.where(largest_share > _LONG, largest_share, 0), axis=1, kind="stable")
    lengths = np.take_along_axis(lengths, order[None], axis=2)

    # Two rows that could be merged never both open, which bounds how many a pool needs.
    rows_per_pool = min(steps, int(2 * shares.sum(axis=(0, 2)).max()) + 2)
    row_in_pool = _place_in_rows(lengths, capacity, rows_per_pool)

    row_of_sample = np.empty((pools, steps), np.intp)
    np.put_along_axis(row_of_sample, order, row_in_pool + np.arange(pools)[:, None] * rows_per_pool, axis=1)
    return IndexBatches.by_label(row_of_sample.ravel()[:count])


def _place_in_rows(lengths: Array, capacity: Array, rows_per_pool: int) -> Array:
    """The row of each sample as `[pools, steps]`, for `lengths` of shape `[fields, pools, steps]`."""
    fields, pools, steps = lengths.shape
    free = np.tile(capacity[:, None, None], (1, pools, rows_per_pool))
    # Gaps in different fields are added in proportion to their capacities.
    scale = (capacity.max() / capacity).round().astype(np.int64)[:, None, None]
    chosen_rows = np.empty((steps, pools), np.intp)
    every_pool = np.arange(pools)
    open_rows = 1
    for step, needed in enumerate(np.ascontiguousarray(lengths.transpose(2, 0, 1))):
        left = free[:, :, :open_rows] - needed[:, :, None]
        if fields == 1:
            gaps = left[0]
        else:
            # The shift gives -1 where any field is short, which makes the whole gap negative.
            gaps = (left * scale).sum(axis=0) | (left.min(axis=0) >> 63)
        # Read as unsigned, a negative gap is larger than any real one.
        best = gaps.view(np.uint64).argmin(axis=1)
        chosen_rows[step] = best
        free[:, every_pool, best] -= needed
        open_rows = max(open_rows, best.max() + 2)
    return chosen_rows.T
