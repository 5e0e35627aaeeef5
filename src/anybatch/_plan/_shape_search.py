"""A local search for static shapes, where the axes do not grow together.

Each point, a size that occurs, is assigned to the cheapest chosen shape that holds it. It pays that shape's
price for each of its samples. One step of the search adds the candidate that lowers the total most:

    points   (2, 9) x 10   (8, 3) x 5   (8, 9) x 1
    chosen   (8, 9)        all 16 samples pay 72
    add      (2, 9) saves 10 x (72 - 18), and (8, 3) saves 5 x (72 - 24), so (2, 9) is next

There are up to seven steps for each shape, and each moves only a few points. So assignments and savings are
kept from step to step, and only those that the step touched are worked out again.

A saved state resumes by planning again. The candidates, their order, which breaks ties, and the rounding in
`_ShapeSearch._totals` therefore belong to the stored format. tests/plan/test_shapes.py pins them.
"""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from anybatch._core import Array
from anybatch._plan._batches import IndexBatches
from anybatch._plan._limits import EXACT_UP_TO, BatchLimits
from anybatch._plan._table import distinct_shapes

_RANDOM_CANDIDATES = 600
_NEIGHBOURS_PER_AXIS = 24
_PASSES = 6
_LEAST_GAIN = 1e-4  # A pass that lowers the total by a smaller share is the last.


def search_shapes(points: Array, weights: Array, most: int, limits: BatchLimits) -> Array:
    """Add the shape that saves most until there are enough, then replace each in turn while that helps."""
    search = _ShapeSearch(points, weights, most, limits)
    shapes = []
    total = np.inf
    for _ in range(most):
        shape, total = search.add_best(near=search.largest)
        shapes.append(shape)
    for _ in range(_PASSES):
        before = total
        for turn in range(most):
            search.chosen.remove(shapes[turn])
            shapes[turn], total = search.add_best(near=shapes[turn])
        if total > before * (1 - _LEAST_GAIN):
            break
    return IndexBatches.by_label(search.chosen.positions).padded_shapes(points)


@dataclass(frozen=True)
class _PricedShape:
    sizes: tuple[int, ...]
    cost: float
    price: float
    """The cost, or a prohibitive figure if the shape is over the budget."""


@dataclass(frozen=True)
class _ShapeCandidates:
    shapes: Array
    prices: Array


class _ChosenShapes:
    """The chosen shapes, cheapest first, and for each point the position of the first that holds it.

    One more position, the last, is for the points that no shape holds. It has a price too.
    """

    def __init__(self, points: Array, unassigned_price: float, most: int) -> None:
        self._points = points
        self._order: list[tuple[float, tuple[int, ...]]] = []
        self.shapes = points[:, :0]
        self.prices = np.array([unassigned_price])
        self.positions = np.zeros(points.shape[1], np.min_scalar_type(most))

    def add(self, shape: _PricedShape) -> None:
        position = bisect_right(self._order, (shape.cost, shape.sizes))
        column = np.array(shape.sizes, self._points.dtype)[:, None]
        self._order.insert(position, (shape.cost, shape.sizes))
        self.shapes = np.concatenate((self.shapes[:, :position], column, self.shapes[:, position:]), axis=1)
        self.prices = np.concatenate((self.prices[:position], [shape.price], self.prices[position:]))
        later = self.positions >= position
        self.positions += later
        self.positions[later & _holds(column, self._points)[0]] = position

    def remove(self, shape: _PricedShape) -> None:
        position = bisect_right(self._order, (shape.cost, shape.sizes)) - 1
        del self._order[position]
        self.shapes = np.delete(self.shapes, position, axis=1)
        self.prices = np.delete(self.prices, position)
        orphaned = np.flatnonzero(self.positions == position)
        self.positions -= self.positions > position
        fits = np.ones((len(self.prices), len(orphaned)), bool)  # The last row takes those that fit no shape.
        fits[:-1] = _holds(self.shapes, self._points.take(orphaned, axis=1))
        self.positions[orphaned] = fits.argmax(axis=0)


class _ShapeSearch:
    """Finds the best shape to add among three kinds of candidate.

    They are the neighbours of a given shape, the chosen shapes shrunk to their points, and fixed corners.
    """

    def __init__(self, points: Array, weights: Array, most: int, limits: BatchLimits) -> None:
        self._points = np.ascontiguousarray(points)
        self._weights = weights
        self._limits = limits
        self._lengths_by_axis = [np.unique(axis) for axis in points]
        self._neighbours: dict[tuple[int, ...], _ShapeCandidates] = {}

        largest = points.max(axis=1, keepdims=True)
        # So high that any choice which holds one more sample is better.
        self._unassigned_price = 2 * weights.sum() * (limits.cost(1, largest)[0] + 1)
        self.largest = self._priced_shape(largest, self._with_prices(largest).prices[0])
        self.chosen = _ChosenShapes(self._points, self._unassigned_price, most)

        self._corners = self._with_prices(_draw_corners(points, weights))
        self._in_corners = _holds(self._corners.shapes, self._points)
        # What each point pays, and what each corner would save at those prices.
        self._paid = np.zeros(len(weights))
        self._corner_savings = np.zeros(len(self._corners.prices))

    def add_best(self, near: _PricedShape) -> tuple[_PricedShape, float]:
        """Add the candidate that saves most, the first of equals. Returns it, and the total paid with it."""
        self._update_payments()
        around = self._around(near)
        around_savings = self._savings(around.shapes, around.prices)
        shrunk, shrunk_savings = self._shrunk()
        corners = self._corners

        # `near` itself comes first, so a shape is replaced only by a better one.
        shapes = np.concatenate(
            (around.shapes[:, :1], shrunk.shapes, around.shapes[:, 1:], corners.shapes), axis=1
        )
        prices = np.concatenate((around.prices[:1], shrunk.prices, around.prices[1:], corners.prices))
        savings = np.concatenate(
            (around_savings[:1], shrunk_savings, around_savings[1:], self._corner_savings)
        )
        best, total = self._pick(shapes, prices, savings)
        shape = self._priced_shape(shapes[:, best, None], prices[best])
        self.chosen.add(shape)
        return shape, total

    def _update_payments(self) -> None:
        paid = self.chosen.prices.take(self.chosen.positions)
        moved = np.flatnonzero(paid != self._paid)
        higher = np.maximum(paid[moved], self._paid[moved])
        self._paid = paid
        # A corner's saving depends only on the points that it holds and that pay more than its price.
        corners = self._corners
        stale = (self._in_corners[:, moved] & (corners.prices[:, None] < higher)).any(axis=1)
        self._corner_savings[stale] = self._savings(corners.shapes[:, stale], corners.prices[stale])

    def _around(self, near: _PricedShape) -> _ShapeCandidates:
        if near.sizes not in self._neighbours:
            shape = np.array(near.sizes, self._points.dtype)[:, None]
            shapes = np.hstack([shape, *_neighbours(shape, self._lengths_by_axis)])
            self._neighbours[near.sizes] = self._with_prices(shapes)
        return self._neighbours[near.sizes]

    def _shrunk(self) -> tuple[_ShapeCandidates, Array]:
        """The least shape around the points of each chosen shape, and what each would save."""
        chosen = self.chosen
        members = IndexBatches.by_label(chosen.positions)
        shapes = members.padded_shapes(self._points)
        positions = chosen.positions[members.samples[members.starts]]
        prices = chosen.prices[positions]

        # Most are the chosen shape again. That saves nothing, unless an earlier one has a higher price.
        assigned = positions[positions < chosen.shapes.shape[1]]
        same = (shapes[:, : len(assigned)] == chosen.shapes.take(assigned, axis=1)).all(axis=0)
        may_save = prices < np.maximum.accumulate(chosen.prices)[positions]
        may_save[: len(assigned)] |= ~same
        may_save[len(assigned) :] = True

        savings = np.zeros(len(prices))
        if may_save.any():
            tried = self._with_prices(shapes[:, may_save])
            prices[may_save] = tried.prices
            savings[may_save] = self._savings(tried.shapes, tried.prices)
        return _ShapeCandidates(shapes, prices), savings

    def _savings(self, shapes: Array, prices: Array) -> Array:
        """By how much each shape, if added, would lower the total."""
        gains = _holds(shapes, self._points)
        gains &= prices[:, None] < self._paid
        shape, point = np.divmod(np.flatnonzero(gains), len(self._paid))
        saved = self._weights[point] * (self._paid[point] - prices[shape])
        return np.bincount(shape, saved, minlength=len(prices))

    def _pick(self, shapes: Array, prices: Array, savings: Array) -> tuple[int, float]:
        """The position of the first candidate with the least of `_totals`, and that total."""
        total = float((self._weights * self._paid).sum())
        if total < EXACT_UP_TO and _are_whole(prices) and _are_whole(self.chosen.prices):
            best = int(savings.argmax())
            return best, total - savings[best]

        # Rounding decides among those that save about the same. It is at most one epsilon a term.
        terms = len(self._paid) + len(self.chosen.prices)
        rounding = 8 * terms * np.finfo(np.float64).eps * total
        close = np.flatnonzero(savings >= savings.max() - rounding)
        totals = self._totals(shapes[:, close], prices[close])
        return int(close[totals.argmin()]), totals.min()

    def _totals(self, shapes: Array, prices: Array) -> Array:
        """The total paid if each shape were added, summed over the chosen shapes.

        No matrix product is used, so every machine gives the same bits and every rank the same shapes.
        """
        paid, positions = self.chosen.prices, self.chosen.positions
        assigned_weight = np.bincount(positions, self._weights, minlength=len(paid))
        shape, point = np.nonzero(_holds(shapes, self._points))
        cell = shape * len(paid) + positions[point]
        held = np.bincount(cell, self._weights[point], minlength=len(prices) * len(paid))
        held = held.reshape(len(prices), len(paid))
        by_chosen_shape = held * np.minimum(paid, prices[:, None]) + (assigned_weight - held) * paid
        totals: Array = by_chosen_shape.sum(axis=1)
        return totals

    def _with_prices(self, shapes: Array) -> _ShapeCandidates:
        within_budget = self._limits.capacity(shapes) > 0
        prices = np.where(within_budget, self._limits.cost(1, shapes), self._unassigned_price)
        return _ShapeCandidates(shapes, prices)

    def _priced_shape(self, column: Array, price: float) -> _PricedShape:
        return _PricedShape(tuple(column[:, 0].tolist()), self._limits.cost(1, column).item(), price)


def _holds(shapes: Array, points: Array) -> Array:
    """Whether each shape holds each point, as `[shapes, points]`."""
    holds: Array = points[0] <= shapes[0, :, None]
    for axis in range(1, len(points)):
        holds &= points[axis] <= shapes[axis, :, None]
    return holds


def _are_whole(values: Array) -> bool:
    return bool((values == np.floor(values)).all())


def _draw_corners(points: Array, weights: Array) -> Array:
    """Good shapes are corners that a few samples span: half drawn as samples occur, half as shapes do."""
    rng = np.random.default_rng(0)
    chances = (weights / weights.sum() + 1 / len(weights)) / 2
    corners = [points.max(axis=1, keepdims=True)]
    for spanned_by in (1, 2):
        drawn = rng.choice(len(weights), (spanned_by, _RANDOM_CANDIDATES // 2), p=chances)
        corners.append(points[:, drawn].max(axis=1))
    return distinct_shapes(np.hstack(corners))[0]


def _neighbours(shape: Array, lengths_by_axis: list[Array]) -> list[Array]:
    """Copies of one shape with a single axis moved to a size that occurs: nearby, or anywhere."""
    moved = []
    for axis, sizes in enumerate(lengths_by_axis):
        position = int(np.searchsorted(sizes, shape[axis, 0]))
        close = sizes[max(0, position - _NEIGHBOURS_PER_AXIS // 2) : position + _NEIGHBOURS_PER_AXIS // 2]
        spread_out = sizes[:: -max(1, len(sizes) // _NEIGHBOURS_PER_AXIS)]
        tried = np.union1d(close, spread_out)
        copies = np.repeat(shape, len(tried), axis=1)
        copies[axis] = tried
        moved.append(copies)
    return moved
