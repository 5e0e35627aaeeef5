"""Grouping samples of similar shape into batches.

Sorting solves this for one axis, but no single order suits several. So a set of samples is cut in two, again and
again, as in a k-d tree:

    width                         Each part is cut along the axis, and at the place, that leaves
      |  . .  |  .   .            the fewest batches and the least padded cost. A part is finished
      |_._..__|   . .             when it fits one batch, or when only one axis still varies in it:
      | ..|.. |________           then sorting along that axis is the best there is.
      |. .|. .| . .  .
      +---------------- height

These four images have the same area, and the wide ones end up together:

    >>> from anybatch._plan import read_size_table
    >>> schema, columns = read_size_table([(10, 90), (90, 10), (12, 75), (75, 12)])
    >>> batches = group_similar(columns, np.arange(4), BatchLimits(schema, batch_size=2, budget=None), mixing=1)
    >>> sorted(sorted(batch.tolist()) for batch in batches)
    [[0, 2], [1, 3]]

The tightest batches would be the same in every epoch. For variety, the shuffled samples are first divided into
`mixing` pools, and each pool is cut on its own.

All parts of one depth are cut together, in array operations. Samples are sorted once along each axis, and a cut
keeps those orders, so no depth sorts again.
"""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from anybatch._core import Array
from anybatch._plan._batches import IndexBatches, concatenated_ranges, positions_within_runs, starts_of
from anybatch._plan._limits import BatchLimits
from anybatch._plan._table import ceil_div, distinct_shapes

_DEFAULT_MIXING = 8
_LEAST_BATCHES_PER_POOL = 6
_SAMPLES_FOR_ESTIMATE = 1024

# A table with twice as many samples and batches is planned in random shards, each with its own pools. That keeps
# the time linear and the memory small.
_SHARD_SAMPLES = 1 << 16
_SHARD_BATCHES = 1 << 12

# The pools' worst batches are planned again: this share with the most padding, and those less full than this.
_REPLANNED_SHARE = 0.03
_FULL_ENOUGH = 0.7

# The most samples that are worked on at once: enough to hide Python's overhead, and still in cache.
_SAMPLES_AT_ONCE = 1 << 17

_CUTS_TRIED = 32


def group_equal(columns: Array, samples: Array, limits: BatchLimits) -> IndexBatches:
    """Batches in which every sample has the same shape, in the order given.

    Rows of `columns` past the schema's axes must be equal too, and cost nothing.
    """
    shapes, shape_of_sample = distinct_shapes(columns.take(samples, axis=1))
    by_shape = samples[np.argsort(shape_of_sample, kind="stable")]
    return IndexBatches.chunks(by_shape, np.bincount(shape_of_sample), limits.capacity(shapes))


def group_similar(columns: Array, samples: Array, limits: BatchLimits, mixing: int | None) -> IndexBatches:
    """Batches of similar shapes, each from one of `mixing` pools of the shuffled `samples`."""
    if mixing == 1:
        return _group_as_one_pool(columns, samples, limits)
    capacities = limits.capacity(columns.take(samples[:_SAMPLES_FOR_ESTIMATE], axis=1))
    typical_batch = max(1, int(np.median(capacities)))
    shards = max(1, len(samples) // max(_SHARD_SAMPLES, _SHARD_BATCHES * typical_batch))
    parts = []
    for start, end in pairwise(_even_boundaries(len(samples), shards, typical_batch).tolist()):
        shard = samples[start:end]
        batches = _group_in_pools(columns.take(shard, axis=1), limits, mixing, typical_batch)
        parts.append(batches.index_into(shard))
    return IndexBatches.join(parts)


def _group_as_one_pool(columns: Array, samples: Array, limits: BatchLimits) -> IndexBatches:
    pool_sizes = np.array([len(samples)])
    return _cut_into_batches(columns.take(samples, axis=1), pool_sizes, limits).index_into(samples)


def _even_boundaries(total: int, parts: int, unit: int) -> Array:
    """The `parts + 1` boundaries of nearly equal parts of `total`, at multiples of `unit`."""
    units = ceil_div(total, unit)
    boundaries: Array = np.minimum(np.arange(parts + 1) * units // parts * unit, total)
    return boundaries


def _group_in_pools(
    columns: Array, limits: BatchLimits, mixing: int | None, typical_batch: int
) -> IndexBatches:
    count = columns.shape[1]
    expected_batches = ceil_div(count, typical_batch)
    if mixing is None:
        # A pool of a few batches has little to choose from, so a small table gets fewer pools.
        fewest_pools = 2 if expected_batches >= 4 else 1
        mixing = min(_DEFAULT_MIXING, max(expected_batches // _LEAST_BATCHES_PER_POOL, fewest_pools))
    pools = min(mixing, expected_batches)
    pool_sizes = np.diff(_even_boundaries(count, pools, typical_batch))
    batches = _cut_into_batches(columns, pool_sizes, limits)
    if pools == 1:
        return batches

    # Each pool has its own few outliers and leftovers, and they hold most of the waste.
    # Planning those batches again, together, removes it and costs little randomness.
    wasteful = _find_wasteful(batches, columns, limits)
    if wasteful.sum() < 2:
        return batches
    replanned = _group_as_one_pool(columns, np.sort(batches.take(wasteful).samples), limits)
    return IndexBatches.join([batches.take(~wasteful), replanned])


def _find_wasteful(batches: IndexBatches, columns: Array, limits: BatchLimits) -> Array:
    """A mask of the batches with the most padding, and of those that leave much of the budget unused."""
    shapes = batches.padded_shapes(columns)
    waste = limits.cost(batches.counts, shapes) - batches.sums(limits.cost(1, columns))
    how_many = max(2, round(_REPLANNED_SHARE * len(batches)))
    wasteful = np.zeros(len(batches), np.bool_)
    wasteful[np.argsort(-waste, kind="stable")[:how_many]] = True
    wasteful &= waste > 0
    if limits.budget is not None:
        wasteful |= batches.counts < _FULL_ENOUGH * limits.capacity(shapes)
    return wasteful


class _SortedParts(NamedTuple):
    """Disjoint sets of samples, laid end to end. Each of `orders` lists them all, sorted along one axis.

    For the parts {0, 1, 2} and {3, 4}, this might be `orders=[[2, 0, 1, 3, 4], [0, 1, 2, 4, 3]], counts=[3, 2]`.
    """

    orders: list[Array]
    counts: Array

    def halves(self) -> tuple[_SortedParts, _SortedParts]:
        """The first half of the parts, and the second."""
        half = len(self.counts) // 2
        boundary = self.counts[:half].sum()
        first = _SortedParts([order[:boundary] for order in self.orders], self.counts[:half])
        second = _SortedParts([order[boundary:] for order in self.orders], self.counts[half:])
        return first, second

    def select(self, mask: Array) -> _SortedParts:
        positions = concatenated_ranges(starts_of(self.counts)[mask], self.counts[mask])
        return _SortedParts([order[positions] for order in self.orders], self.counts[mask])

    def gather(self, starts: Array, counts: Array, axes: Array) -> Array:
        """`counts[i]` samples from `starts[i]` on, out of the order `axes[i]`, for each i."""
        positions = concatenated_ranges(starts, counts)
        samples: Array = self.orders[axes[0]][positions]
        if (axes != axes[0]).any():
            axis_of_sample = np.repeat(axes.astype(np.min_scalar_type(len(self.orders))), counts)
            for axis, order in enumerate(self.orders):
                if axis != axes[0]:
                    np.copyto(samples, order[positions], where=axis_of_sample == axis)
        return samples

    def cut(self, axes: Array, lower_counts: Array, is_upper: Array) -> _SortedParts:
        """Cut part i after `lower_counts[i]` samples of the order `axes[i]`. `is_upper` is scratch space.

        The result has all the lower halves, then all the upper ones, each still sorted along every axis.
        """
        is_upper[self.orders[0]] = True
        is_upper[self.gather(starts_of(self.counts), lower_counts, axes)] = False
        orders = []
        for order in self.orders:
            upper = is_upper[order]
            orders.append(np.concatenate((order.compress(~upper), order.compress(upper))))
        return _SortedParts(orders, np.append(lower_counts, self.counts - lower_counts))


def _cut_into_batches(columns: Array, pool_sizes: Array, limits: BatchLimits) -> IndexBatches:
    """Batches of positions in `columns`, whose runs of `pool_sizes[i]` samples are planned separately.

    Samples of equal shape stay in the order given, so shuffled input gives random batches.
    """
    cut_axes, cut_axis_of_column = _distinct_axes(columns)
    is_upper = np.empty(columns.shape[1], np.bool_)
    finished = []
    pending = [_sort_pools(columns, cut_axes, pool_sizes, limits)]
    while pending:
        parts = pending.pop()
        orders, counts = parts
        if len(counts) > 1 and len(orders[0]) > _SAMPLES_AT_ONCE:
            pending.extend(reversed(parts.halves()))
            continue

        # The bounding box of each part, as [cut axes, parts].
        starts = starts_of(counts)
        lowest = np.stack([columns[axis][order[starts]] for axis, order in zip(cut_axes, orders)])
        highest = np.stack(
            [columns[axis][order[starts + counts - 1]] for axis, order in zip(cut_axes, orders)]
        )
        varies = highest > lowest
        capacity = limits.capacity(highest[cut_axis_of_column])

        fits_one_batch = counts <= capacity
        is_sortable = varies.sum(axis=0) <= 1
        holds_no_pair = limits.capacity(lowest[cut_axis_of_column]) <= 1
        done = fits_one_batch | is_sortable | holds_no_pair
        if done.any():
            samples = parts.gather(starts[done], counts[done], varies.argmax(axis=0)[done])
            finished.append(_fill_batches(columns, samples, counts[done], limits))
            if done.all():
                continue
            parts = parts.select(~done)
            capacity = capacity[~done]
            varies = varies[:, ~done]

        axes, lower_counts = _best_cuts(columns, parts, capacity, varies, limits)
        pending.append(parts.cut(axes, lower_counts, is_upper))
    return IndexBatches.join(finished)


def _distinct_axes(columns: Array) -> tuple[Array, Array]:
    """The rows of `columns` that repeat no earlier one, and for every row the position of its equal among them.

    Fields often share axes, as an image and its label map do. One of each is enough to cut along.
    """
    first_equal = []
    for column in columns:
        earlier = 0
        while not np.array_equal(columns[earlier], column):
            earlier += 1
        first_equal.append(earlier)
    return np.unique(first_equal, return_inverse=True)


def _sort_pools(columns: Array, axes: Array, pool_sizes: Array, limits: BatchLimits) -> _SortedParts:
    pools = np.arange(len(pool_sizes), dtype=np.min_scalar_type(len(pool_sizes)))
    pool_of_sample = np.repeat(pools, pool_sizes)
    if len(axes) == 1:
        return _SortedParts([np.lexsort((columns[0], pool_of_sample))], pool_sizes)
    # Ties along an axis go by overall size, which makes a cut through them useful too.
    by_size = np.argsort(limits.schema.elements(columns), kind="stable")
    pool_of_sample = pool_of_sample[by_size]
    orders = [by_size[np.lexsort((columns[axis][by_size], pool_of_sample))] for axis in axes]
    return _SortedParts(orders, pool_sizes)


def _best_cuts(
    columns: Array, parts: _SortedParts, capacity: Array, varies: Array, limits: BatchLimits
) -> tuple[Array, Array]:
    """For each part, the order to cut in and the number of samples below the cut."""
    counts = parts.counts

    # Each part is divided into blocks, and a cut is tried at the start of each. The arrays below have one entry
    # for each block. Where the count is the limit, only cuts between whole batches keep every batch full.
    unit = np.where(capacity == limits.batch_size, capacity, 1)
    block_size = unit * ceil_div(counts, unit * _CUTS_TRIED)
    blocks = ceil_div(counts, block_size)
    first_blocks = starts_of(blocks)
    part = np.repeat(np.arange(len(counts)), blocks)
    count_below = positions_within_runs(blocks) * block_size[part]
    count_above = counts[part] - count_below
    block_starts = starts_of(counts)[part] + count_below

    # Sizes are below 2**32. Lifting each part above the one before lets one running maximum serve them all.
    lift = part << 32
    # Among cuts of equal price, this prefers the one nearest the middle.
    imbalance = np.abs(count_above - count_below) * 1e-12 + 1

    best_scores = np.full(len(counts), np.inf)
    best_axes = np.zeros_like(counts)
    best_cuts = np.zeros_like(counts)
    for axis, order in enumerate(parts.orders):
        if not varies[axis].any():
            continue
        block_shapes = np.stack([np.maximum.reduceat(column[order], block_starts) for column in columns])
        shape_below = np.roll(np.maximum.accumulate(block_shapes + lift, axis=1) - lift, 1, axis=1)
        shape_above = np.maximum.accumulate((block_shapes - lift)[:, ::-1], axis=1)[:, ::-1] + lift
        price = _price(count_below, shape_below, limits) + _price(count_above, shape_above, limits)
        scores = price * imbalance
        scores[first_blocks] = np.inf  # Nothing lies below the first block.

        lowest_scores = np.minimum.reduceat(scores, first_blocks)
        cuts = np.maximum.reduceat(np.where(scores == lowest_scores[part], count_below, 0), first_blocks)
        better = (lowest_scores < best_scores) & varies[axis]
        best_scores[better] = lowest_scores[better]
        best_axes[better] = axis
        best_cuts[better] = cuts[better]
    return best_axes, best_cuts


def _price(counts: Array, shapes: Array, limits: BatchLimits) -> Array:
    """What `counts` samples would cost if all were padded to `shapes`, with the batches they would take."""
    # The small constant lets the imbalance break ties between parts that cost nothing.
    price: Array = counts * (limits.cost(1, shapes) + 1e-9)
    if limits.budget is not None:
        batches = np.ceil(counts / np.maximum(limits.capacity(shapes), 1))
        price += batches * limits.budget
    return price


def _fill_batches(columns: Array, samples: Array, counts: Array, limits: BatchLimits) -> IndexBatches:
    """Fill batches from runs of `counts[i]` samples, each in ascending order."""
    if limits.budget is None:
        return IndexBatches.chunks(samples, counts, np.full(len(counts), limits.batch_size))
    # Starting from the largest gives the fewest batches, since that sample decides how many fit.
    capacity_at = np.maximum(limits.capacity(columns.take(samples, axis=1)), 1).item
    sizes = []
    end = len(samples)
    for start in starts_of(counts)[::-1].tolist():
        while end > start:
            size = min(capacity_at(end - 1), end - start)
            sizes.append(size)
            end -= size
    return IndexBatches(samples, np.array(sizes[::-1]))
