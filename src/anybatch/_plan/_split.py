"""Grouping samples of similar shape by cutting pools in two, again and again.

    width                         Each part is cut along the axis, and at the place, that leaves
      |  . .  |  .   .            the fewest batches and the least padded cost. A part is finished
      |_._..__|   . .             when it fits one batch, or when only one axis still varies in it:
      | ..|.. |________           then sorting along that axis is the best there is.
      |. .|. .| . .  .
      +---------------- height

All parts of one depth are cut together, in array operations. Samples are sorted once along each
axis, and a cut keeps those orders, so no depth sorts again.
"""

from __future__ import annotations

import numpy as np

from anybatch._core import Array
from anybatch._plan._batches import IndexBatches, ranges, starts_of
from anybatch._plan._limits import Limits

CACHED = 1 << 16
"""About how many samples are worked on at once: enough to hide Python's overhead, and still in cache."""

_CUTS_TRIED = 32


def split(columns: Array, pools: Array, limits: Limits) -> IndexBatches:
    """Batches of positions in `columns`, whose runs of `pools[i]` samples are planned separately.

    Samples of equal shape stay in the order given, so shuffled input gives random batch mates.
    """
    side = np.empty(columns.shape[1], np.int8)
    finished = []
    # Fields often share axes, as an image and its label map do. One of each is enough to cut along.
    twin = [next(a for a in range(len(columns)) if np.array_equal(columns[a], c)) for c in columns]
    axes, source = np.unique(twin, return_inverse=True)
    pending = [(_sorted_along_each_axis(columns, axes, pools, limits), pools)]
    while pending:
        orders, counts = pending.pop()
        if len(counts) > 1 and len(orders[0]) > 2 * CACHED:
            half = len(counts) // 2
            at = counts[:half].sum()
            pending.append(([order[at:] for order in orders], counts[half:]))
            pending.append(([order[:at] for order in orders], counts[:half]))
            continue
        starts = starts_of(counts)
        low = np.stack([columns[axis][order[starts]] for axis, order in zip(axes, orders)])
        top = np.stack([columns[axis][order[starts + counts - 1]] for axis, order in zip(axes, orders)])
        varies, room = top > low, limits.capacity(top[source])
        done = (counts <= room) | (varies.sum(axis=0) <= 1) | (limits.capacity(low[source]) <= 1)
        along, cuts = varies.argmax(axis=0), counts.copy()
        if not done.all():
            if done.any():
                ended = _each_along(orders, starts[done], counts[done], along[done])
                finished.append(_fill(columns, ended, counts[done], limits))
                going = ranges(starts[~done], counts[~done])
                orders, counts, room = [order[going] for order in orders], counts[~done], room[~done]
                starts, varies = starts_of(counts), varies[:, ~done]
            along, cuts = _best_cuts(columns, orders, counts, room, varies, limits)
            side[orders[0]] = 1
            side[_each_along(orders, starts, cuts, along)] = 0
            pending.append(([_partition(order, side) for order in orders], np.append(cuts, counts - cuts)))
        else:
            finished.append(_fill(columns, _each_along(orders, starts, counts, along), counts, limits))
    return IndexBatches.join(finished)


def _sorted_along_each_axis(columns: Array, axes: Array, pools: Array, limits: Limits) -> list[Array]:
    pool = np.repeat(np.arange(len(pools), dtype=np.min_scalar_type(len(pools))), pools)
    if len(axes) == 1:
        return [np.lexsort((columns[0], pool))]
    # Ties along an axis go by overall size, which makes a cut through them useful too.
    by_size = np.argsort(limits.schema.elements(columns), kind="stable")
    pool = pool[by_size]
    return [by_size[np.lexsort((columns[axis][by_size], pool))] for axis in axes]


def _each_along(orders: list[Array], starts: Array, counts: Array, along: Array) -> Array:
    """The first `counts` samples of each part, in the order of the axis chosen for that part."""
    positions = ranges(starts, counts)
    samples: Array = orders[along[0]][positions]
    if (along != along[0]).any():
        axes = np.repeat(along.astype(np.min_scalar_type(len(orders))), counts)
        for axis, order in enumerate(orders):
            if axis != along[0]:
                np.copyto(samples, order[positions], where=axes == axis)
    return samples


def _partition(order: Array, side: Array) -> Array:
    """All the lower halves, then all the upper ones, each still in order."""
    upper = side[order].view(np.bool_)
    return np.concatenate((order.compress(~upper), order.compress(upper)))


def _best_cuts(
    columns: Array, orders: list[Array], counts: Array, room: Array, varies: Array, limits: Limits
) -> tuple[Array, Array]:
    """For each part, the axis to cut along and the number of samples below the cut."""
    # Where the count is the limit, only cuts between whole batches keep every batch full.
    unit = np.where(room == limits.batch_size, room, 1)
    stride = unit * -(-counts // (unit * _CUTS_TRIED))
    blocks = -(-counts // stride)
    part = np.repeat(np.arange(len(counts)), blocks)
    first = starts_of(blocks)
    below = (np.arange(len(part)) - first[part]) * stride[part]
    above = counts[part] - below
    edges = starts_of(counts)[part] + below
    # Lifting each part above the one before lets one running maximum serve them all.
    lift = part << 32
    balance = np.abs(above - below) * 1e-12 + 1

    best = np.full(len(counts), np.inf)
    along, cuts = np.zeros_like(counts), np.zeros_like(counts)
    for axis, order in enumerate(orders):
        if not varies[axis].any():
            continue
        tops = np.stack([np.maximum.reduceat(column[order], edges) for column in columns])
        lower = np.roll(np.maximum.accumulate(tops + lift, axis=1) - lift, 1, axis=1)
        upper = np.maximum.accumulate((tops - lift)[:, ::-1], axis=1)[:, ::-1] + lift
        score = (_price(below, lower, limits) + _price(above, upper, limits)) * balance
        score[first] = np.inf
        least = np.minimum.reduceat(score, first)
        better = (least < best) & varies[axis]
        cut = np.maximum.reduceat(np.where(score == least[part], below, 0), first)
        best[better], along[better], cuts[better] = least[better], axis, cut[better]
    return along, cuts


def _price(counts: Array, shapes: Array, limits: Limits) -> Array:
    """What `counts` samples would cost if all were padded to `shapes`, with the batches they would take."""
    # The small constant lets `balance` break ties between parts that cost nothing.
    price: Array = counts * (limits.cost(1, shapes) + 1e-9)
    if limits.budget is not None:
        price += np.ceil(counts / np.maximum(limits.capacity(shapes), 1)) * limits.budget
    return price


def _fill(columns: Array, samples: Array, counts: Array, limits: Limits) -> IndexBatches:
    """Fill batches from ascending runs of samples."""
    if limits.budget is None:
        return IndexBatches.chunks(samples, counts, np.full(len(counts), limits.batch_size))
    # Starting from the largest gives the fewest batches, since that sample decides how many fit.
    room = np.maximum(limits.capacity(columns.take(samples, axis=1)), 1).item
    sizes = []
    end = len(samples)
    for start in starts_of(counts)[::-1].tolist():
        while end > start:
            sizes.append(min(room(end - 1), end - start))
            end -= sizes[-1]
    return IndexBatches(samples, np.array(sizes[::-1]))
