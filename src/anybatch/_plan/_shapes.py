"""Choosing a few static shapes that hold every sample with the least padding."""

from __future__ import annotations

import numpy as np

from anybatch._core import Array, BatchError
from anybatch._plan._batches import ranges, starts_of
from anybatch._plan._limits import Limits
from anybatch._plan._shape_search import bounding, search_shapes
from anybatch._plan._table import distinct

_MOST_CELLS = 1500
_FEW_SHAPES = 16


def choose_shapes(columns: Array, most: int, limits: Limits) -> Array:
    """At most `most` shapes as `[axes, k]`, cheapest first. Optimal if all axes grow together."""
    points, which = distinct(columns)
    weights = np.bincount(which).astype(np.float64)
    if points.shape[1] <= most:
        shapes = points
    elif (points[:, 1:] >= points[:, :-1]).all():
        shapes = points[:, _optimal_steps(limits.cost(1, points), weights, most)]
    else:
        shapes = search_shapes(*_coarse(points, weights), most, limits)
    shapes = _cheapest_first(shapes, limits)
    # Samples that the search could not house come back in a shape of their own, which is one too many.
    if shapes.shape[1] > most or limits.capacity(shapes).min() < 1:
        largest = points.max(axis=1, keepdims=True)
        raise BatchError(
            f"Found no {most} shapes that hold every sample and each fit the budget of {limits.budget:,.0f}. "
            f"Raise max_shapes, or give\n  budget={int(np.ceil(limits.cost(1, largest)[0])):_}"
        )
    return shapes


def first_fit(points: Array, shapes: Array) -> Array:
    """For each point the position of the first shape that holds it, or the number of shapes."""
    if shapes.shape[1] <= _FEW_SHAPES:
        return _scan_shapes(points, shapes)
    # Sizes repeat, and one sort that finds the different ones costs less than this many scans of them all.
    different, which = distinct(points)
    return _scan_shapes(np.ascontiguousarray(different), shapes).take(which)


def _scan_shapes(points: Array, shapes: Array) -> Array:
    found = np.full(points.shape[1], shapes.shape[1], np.min_scalar_type(shapes.shape[1]))
    for position in reversed(range(shapes.shape[1])):
        found[(points <= shapes[:, position, None]).all(axis=0)] = position
    return found


def _cheapest_first(shapes: Array, limits: Limits) -> Array:
    return shapes[:, np.lexsort((*shapes[::-1], limits.cost(1, shapes)))]


def _optimal_steps(prices: Array, weights: Array, most: int) -> list[int]:
    """The positions of the `most` sizes, among ascending ones, that are cheapest to round up to.

    A dynamic programme over the number of steps. The best place for the previous step never moves
    left as the last one moves right, so each round bisects, one whole level at a time.
    """
    size = len(prices)
    before = np.append(0.0, weights.cumsum())
    least = np.append(0.0, before[1:] * prices)  # by the number of sizes covered
    choices = []
    for _ in range(most - 1):
        improved, previous = np.zeros(size + 1), np.zeros(size + 1, np.intp)
        low, high, left, right = (np.array([bound]) for bound in (1, size, 0, size - 1))
        while len(low):
            middle = (low + high) // 2
            tried = np.minimum(right, middle - 1) - left + 1
            cut, end, first = ranges(left, tried), np.repeat(middle, tried), starts_of(tried)
            total = least[cut] + (before[end] - before[cut]) * prices[end - 1]
            improved[middle] = np.minimum.reduceat(total, first)
            previous[middle] = best = np.maximum.reduceat(np.where(total == improved[end], cut, 0), first)
            halves = np.hstack(([low, middle - 1, left, best], [middle + 1, high, best, right]))
            low, high, left, right = halves[:, halves[0] <= halves[1]]
        least = improved
        choices.append(previous)
    ends = [size]
    for previous in reversed(choices):
        ends.append(previous.item(ends[-1]))
    return [end - 1 for end in ends if end]


def _coarse(points: Array, weights: Array) -> tuple[Array, Array]:
    """Merge points that differ by a few per cent until the search can afford them."""
    step = 0.01
    while points.shape[1] > _MOST_CELLS:
        cells = (np.log1p(points, dtype=np.float64) / step).astype(np.uint16)
        points, members = bounding(points, distinct(cells)[1])
        weights, step = members.sums(weights), step * 2
    return points, weights
