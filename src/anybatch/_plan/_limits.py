"""What a batch costs, and how many samples of a shape it can hold.

By default a batch costs its number of padded elements. Here, a budget of 1,000 holds five samples of 10 x 20, and
none of 40 x 50:

    >>> from anybatch._plan import read_size_table
    >>> schema, shapes = read_size_table([(10, 20), (40, 50)])
    >>> limits = BatchLimits(schema, batch_size=None, budget=1000)
    >>> limits.cost(3, shapes).tolist(), limits.capacity(shapes).tolist()
    ([600.0, 6000.0], [5, 0])
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from anybatch._core import Array
from anybatch._plan._table import SizeSchema

CostFunction: TypeAlias = Callable[[Any, Any], Any]
"""A user's `cost(count, size)`. It is called with numbers, or with arrays of them if it can take those."""

EXACT_UP_TO = 2**53
"""Costs are doubles, which hold every integer up to here."""

UNLIMITED_COUNT = 2**40
"""More samples than any batch has, which stands for no limit."""


@dataclass(frozen=True)
class BatchLimits:
    """The limits on one batch. Methods take many padded shapes at once, as `[axes, n]`."""

    schema: SizeSchema
    batch_size: int | None
    budget: float | None
    cost_function: CostFunction | None = None
    cost_takes_arrays: bool = True

    def cost(self, counts: Array | int, shapes: Array) -> Array:
        """The cost of a batch of `counts` samples, padded to each shape."""
        if self.cost_function is None:
            return counts * self.schema.elements(shapes)
        counts = np.broadcast_to(counts, shapes.shape[1:])
        if self.cost_takes_arrays:
            sizes = self.schema.as_given(shapes.astype(np.float64))
            results = self.cost_function(counts.astype(np.float64), sizes)
        else:
            pairs = zip(counts.tolist(), shapes.T.tolist())
            results = [self.cost_function(count, self.schema.as_given(shape)) for count, shape in pairs]
        costs = np.broadcast_to(np.asarray(results, dtype=np.float64), counts.shape)

        valid = np.isfinite(costs) & (costs >= 0)
        if not valid.all():
            first = int(valid.argmin())
            size = self.schema.as_given(shapes[:, first].tolist())
            raise ValueError(
                f"cost must be finite and not negative, but cost({counts[first]}, {size}) is {costs[first]}."
            )
        return costs

    def capacity(self, shapes: Array) -> Array:
        """The most samples that a batch padded to each shape can hold; 0 where even one is too many."""
        most = self.batch_size or UNLIMITED_COUNT
        if self.budget is None:
            return np.full(shapes.shape[1], most, dtype=np.int64)
        # The lower bound keeps the quotient finite for a shape that costs nothing.
        cost_of_one = np.maximum(self.cost(1, shapes), self.budget / UNLIMITED_COUNT / 2)
        counts: Array = np.minimum(self.budget / cost_of_one, most).astype(np.int64)
        if self.cost_function is None:
            return counts

        # The quotient is right for a cost that is proportional to the count. Others need a search.
        too_many = (counts > 0) & (self.cost(np.maximum(counts, 1), shapes) > self.budget)
        too_few = (counts < most) & (self.cost(counts + 1, shapes) <= self.budget)
        wrong = np.flatnonzero(too_many | too_few)
        if len(wrong):
            low = np.where(too_many[wrong], 0, counts[wrong])
            high = np.where(too_many[wrong], counts[wrong], most + 1)
            counts[wrong] = self._search_capacity(shapes[:, wrong], low, high)
        return counts

    def _search_capacity(self, shapes: Array, low: Array, high: Array) -> Array:
        """Bisect between counts that fit, `low`, and counts that do not, `high`."""
        assert self.budget is not None
        while True:
            undecided = high - low > 1
            if not undecided.any():
                return low
            # A step at most doubles the count, so that `cost` is not called with absurd ones.
            trial = np.maximum(np.minimum((low + high) // 2, 2 * low + 1), 1)
            fits = self.cost(trial, shapes) <= self.budget
            low = np.where(undecided & fits, trial, low)
            high = np.where(undecided & ~fits, trial, high)


def make_batch_limits(
    schema: SizeSchema,
    columns: Array,
    batch_size: int | None,
    budget: float | None,
    cost: CostFunction | None,
) -> BatchLimits:
    """Limits that call `cost` on whole arrays if that gives what calling it on numbers does."""
    on_arrays = BatchLimits(schema, batch_size, budget, cost)
    if cost is None:
        return on_arrays
    on_numbers = BatchLimits(schema, batch_size, budget, cost, cost_takes_arrays=False)

    # The two ways are compared on the extremes of each axis, and on the first few samples.
    first_few = np.arange(min(8, columns.shape[1]))
    shapes = columns[:, np.concatenate([columns.argmin(axis=1), columns.argmax(axis=1), first_few])]
    counts = np.arange(1, shapes.shape[1] + 1)
    try:
        expected = on_numbers.cost(counts, shapes)
    except (TypeError, KeyError, IndexError) as error:
        example = schema.as_given(shapes[:, 0].tolist())
        raise TypeError(
            f"cost is called with a batch's count and padded size, as in cost(4, {example}), "
            f"and it raised {error!r}."
        ) from error
    try:
        agrees = np.allclose(on_arrays.cost(counts, shapes), expected, rtol=1e-12)
    except (TypeError, ValueError, IndexError):
        agrees = False
    return on_arrays if agrees else on_numbers
