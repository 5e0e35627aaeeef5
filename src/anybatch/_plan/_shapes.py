"""Choosing a few static shapes that hold every sample with the least padding.

A `point` is a size that occurs, and its weight is the number of samples that have it. If the points can be put in
one order in which every axis grows, as lengths can, dynamic programming finds the best shapes. Otherwise
`_shape_search` looks for good ones.

    >>> from anybatch._plan import read_size_table
    >>> schema, columns = read_size_table([3, 4, 5, 48, 50])
    >>> shapes = choose_shapes(columns, 2, BatchLimits(schema, batch_size=8, budget=None))
    >>> shapes.tolist(), first_fitting_shape(columns, shapes).tolist()
    ([[5, 50]], [0, 0, 0, 1, 1])
"""

from __future__ import annotations

import numpy as np

from anybatch._core import Array, BatchError
from anybatch._plan._batches import IndexBatches, concatenated_ranges, starts_of
from anybatch._plan._limits import BatchLimits
from anybatch._plan._shape_search import search_shapes
from anybatch._plan._table import distinct_shapes

_MOST_POINTS_SEARCHED = 1500
_FEW_SHAPES = 16


def choose_shapes(columns: Array, most: int, limits: BatchLimits) -> Array:
    """At most `most` shapes as `[axes, k]`, cheapest first."""
    points, point_of_sample = distinct_shapes(columns)
    weights = np.bincount(point_of_sample).astype(np.float64)
    if points.shape[1] <= most:
        shapes = points
    elif (points[:, 1:] >= points[:, :-1]).all():
        shapes = points[:, _optimal_boundaries(limits.cost(1, points), weights, most)]
    else:
        merged_points, merged_weights = _merge_close_points(points, weights)
        shapes = search_shapes(merged_points, merged_weights, most, limits)
    shapes = _cheapest_first(shapes, limits)
    # Samples that fit none of the search's shapes come back in a shape of their own, which is one too many.
    if shapes.shape[1] > most or limits.capacity(shapes).min() < 1:
        largest = points.max(axis=1, keepdims=True)
        needed = int(np.ceil(limits.cost(1, largest)[0]))
        raise BatchError(
            f"Found no {most} shapes that hold every sample and each fit the budget of {limits.budget:,.0f}. "
            f"Raise max_shapes, or give\n  budget={needed:_}"
        )
    return shapes


def first_fitting_shape(points: Array, shapes: Array) -> Array:
    """For each point the position of the first shape that holds it, or the number of shapes."""
    if shapes.shape[1] <= _FEW_SHAPES:
        return _scan_shapes(points, shapes)
    # Sizes repeat, and one sort that finds the different ones costs less than this many scans of them all.
    different, position_among_them = distinct_shapes(points)
    return _scan_shapes(np.ascontiguousarray(different), shapes).take(position_among_them)


def _scan_shapes(points: Array, shapes: Array) -> Array:
    found = np.full(points.shape[1], shapes.shape[1], np.min_scalar_type(shapes.shape[1]))
    for position in reversed(range(shapes.shape[1])):
        found[(points <= shapes[:, position, None]).all(axis=0)] = position
    return found


def _cheapest_first(shapes: Array, limits: BatchLimits) -> Array:
    return shapes[:, np.lexsort((*shapes[::-1], limits.cost(1, shapes)))]


def _optimal_boundaries(prices: Array, weights: Array, most: int) -> list[int]:
    """The positions of the `most` points, among ascending ones, that are cheapest to round the others up to.

    `totals[n]` is the least that the first n points can cost with the shapes allowed so far. Each round allows one
    more shape, and notes where the points of that last shape begin. Those notes are then followed backwards.
    """
    weight_before = np.append(0.0, weights.cumsum())
    totals = np.append(0.0, weight_before[1:] * prices)
    rounds = []
    for _ in range(most - 1):
        totals, last_starts = _allow_one_more_shape(totals, weight_before, prices)
        rounds.append(last_starts)
    ends = [len(prices)]
    for last_starts in reversed(rounds):
        ends.append(last_starts.item(ends[-1]))
    return [end - 1 for end in ends if end]


def _allow_one_more_shape(totals: Array, weight_before: Array, prices: Array) -> tuple[Array, Array]:
    """For each `end`, the least `totals[start]` plus the cost of points `start:end` in one shape, and that `start`.

    The best start never moves left as the end moves right. So solving the middle end of a range halves the starts
    to try for the others. All ranges of one depth are solved together.
    """
    count = len(prices)
    new_totals = np.zeros(count + 1)
    best_starts = np.zeros(count + 1, np.intp)
    # One column for each range: its first and last end, and the first and last start to try.
    ranges = np.array([[1], [count], [0], [count - 1]])
    while ranges.size:
        first_end, last_end, first_start, last_start = ranges
        middle = (first_end + last_end) // 2
        tried = np.minimum(last_start, middle - 1) - first_start + 1
        starts = concatenated_ranges(first_start, tried)
        ends = np.repeat(middle, tried)
        candidates = totals[starts] + (weight_before[ends] - weight_before[starts]) * prices[ends - 1]

        offsets = starts_of(tried)
        new_totals[middle] = np.minimum.reduceat(candidates, offsets)
        best = np.maximum.reduceat(np.where(candidates == new_totals[ends], starts, 0), offsets)
        best_starts[middle] = best

        lower_halves = [first_end, middle - 1, first_start, best]
        upper_halves = [middle + 1, last_end, best, last_start]
        halves = np.hstack((lower_halves, upper_halves))
        ranges = halves[:, halves[0] <= halves[1]]
    return new_totals, best_starts


def _merge_close_points(points: Array, weights: Array) -> tuple[Array, Array]:
    """Merge points that differ by a few per cent until the search can afford them."""
    cell_width = 0.01
    while points.shape[1] > _MOST_POINTS_SEARCHED:
        cells = (np.log1p(points, dtype=np.float64) / cell_width).astype(np.uint16)
        _, cell_of_point = distinct_shapes(cells)
        members = IndexBatches.by_label(cell_of_point)
        points = members.padded_shapes(points)
        weights = members.sums(weights)
        cell_width *= 2
    return points, weights
