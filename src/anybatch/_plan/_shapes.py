"""Choosing a few static shapes that hold every sample with the least padding."""

from __future__ import annotations

import numpy as np

from anybatch._errors import BatchError
from anybatch._plan._batches import Batches, ranges, starts_of
from anybatch._plan._limits import Limits
from anybatch._plan._table import Array, distinct

_MOST_CELLS = 1500
_RANDOM_CANDIDATES = 600
_STEPS_TRIED = 24
_PASSES = 6


def choose_shapes(columns: Array, most: int, limits: Limits) -> Array:
    """At most `most` shapes as `[axes, k]`, cheapest first. Optimal if all axes grow together."""
    points, which = distinct(columns)
    weights = np.bincount(which).astype(np.float64)
    if points.shape[1] <= most:
        shapes = points
    elif (points[:, 1:] >= points[:, :-1]).all():
        shapes = points[:, _optimal_steps(limits.cost(1, points), weights, most)]
    else:
        shapes = _search(*_coarse(points, weights), most, limits)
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


def _bounding(points: Array, labels: Array) -> tuple[Array, Batches]:
    """The least shape that holds the points of each label that occurs."""
    counts = np.bincount(labels)
    members = Batches(np.argsort(labels, kind="stable"), counts[counts > 0])
    return members.tops(points), members


def _coarse(points: Array, weights: Array) -> tuple[Array, Array]:
    """Merge points that differ by a few per cent until the search can afford them."""
    step = 0.01
    while points.shape[1] > _MOST_CELLS:
        cells = (np.log1p(points, dtype=np.float64) / step).astype(np.uint16)
        points, members = _bounding(points, distinct(cells)[1])
        weights, step = members.sums(weights), step * 2
    return points, weights


def _search(points: Array, weights: Array, most: int, limits: Limits) -> Array:
    """Add the shape that saves most until there are enough, then replace each in turn while that helps."""
    rng = np.random.default_rng(0)
    largest = points.max(axis=1, keepdims=True)
    homeless = 2 * weights.sum() * (limits.cost(1, largest)[0] + 1)

    # Good shapes are corners that a few samples span: half drawn as samples occur, half as shapes do.
    chances = (weights / weights.sum() + 1 / len(weights)) / 2
    drawn = [points[:, rng.choice(len(weights), (n, _RANDOM_CANDIDATES // 2), p=chances)] for n in (1, 2)]
    corners = np.hstack([largest, *(group.max(axis=1) for group in drawn)])
    levels = [np.unique(axis) for axis in points]

    def holds(shapes: Array) -> Array:
        return np.asarray((points[:, None, :] <= shapes[:, :, None]).all(axis=0))

    def prices(shapes: Array) -> Array:
        return np.where(limits.capacity(shapes) > 0, limits.cost(1, shapes), homeless)

    corners = distinct(corners)[0]
    in_corners = holds(corners).astype(np.float64)

    def best_addition(others: Array, near: Array) -> tuple[Array, float]:
        """The best shape to go with `others`, among the corners and the neighbours of `near`."""
        others = _cheapest_first(others, limits) if others.size else others
        home = first_fit(points, others)
        paid = np.append(prices(others), homeless) if others.size else np.array([homeless])
        by_home = np.zeros((len(weights), len(paid)))
        by_home[np.arange(len(weights)), home] = weights
        nearby = np.hstack([near, _bounding(points, home)[0], *_neighbours(near, levels)])
        shapes = np.hstack((nearby, corners))
        # Whole numbers, so every machine's matrix product gives the same bits and every rank the same shapes.
        held = np.vstack((holds(nearby) @ by_home, in_corners @ by_home))
        totals = (held * np.minimum(paid, prices(shapes)[:, None]) + (by_home.sum(0) - held) * paid).sum(1)
        return shapes[:, totals.argmin(), None], totals.min()

    chosen, total = points[:, :0], np.inf
    for _ in range(most):
        shape, total = best_addition(chosen, largest)
        chosen = np.hstack((chosen, shape))
    for _ in range(_PASSES):
        before = total
        for _ in range(most):
            shape, total = best_addition(chosen[:, 1:], chosen[:, :1])
            chosen = np.hstack((chosen[:, 1:], shape))
        if total > before * (1 - 1e-4):
            break
    return _bounding(points, first_fit(points, _cheapest_first(chosen, limits)))[0]


def _neighbours(shape: Array, levels: list[Array]) -> list[Array]:
    """Copies of one shape with a single axis moved to a size that occurs: nearby, or anywhere."""
    moved = []
    for axis, sizes in enumerate(levels):
        at = int(np.searchsorted(sizes, shape[axis, 0]))
        close = sizes[max(0, at - _STEPS_TRIED // 2) : at + _STEPS_TRIED // 2]
        tried = np.union1d(close, sizes[:: -max(1, len(sizes) // _STEPS_TRIED)])
        moved.append(np.repeat(shape, len(tried), axis=1))
        moved[-1][axis] = tried
    return moved
