"""What a batch costs, and how many samples of a shape it can hold."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from anybatch._core import Array
from anybatch._plan._table import Schema

CostFunction: TypeAlias = Callable[[Any, Any], Any]

EXACT_UP_TO = 2**53
_ANY_COUNT = 2**40


@dataclass(frozen=True)
class Limits:
    """The limits on one batch. Methods take many padded shapes at once, as `[axes, n]`."""

    schema: Schema
    batch_size: int | None
    budget: float | None
    custom: CostFunction | None = None
    takes_arrays: bool = True

    def cost(self, counts: Array | int, shapes: Array) -> Array:
        if self.custom is None:
            return counts * self.schema.elements(shapes)
        counts = np.broadcast_to(counts, shapes.shape[1:])
        if self.takes_arrays:
            found = self.custom(counts.astype(np.float64), self.schema.as_given(shapes.astype(np.float64)))
        else:
            pairs = zip(counts.tolist(), shapes.T.tolist())
            found = [self.custom(count, self.schema.as_given(shape)) for count, shape in pairs]
        costs = np.broadcast_to(np.asarray(found, dtype=np.float64), counts.shape)
        if not (valid := np.isfinite(costs) & (costs >= 0)).all():
            at = int(valid.argmin())
            raise ValueError(
                f"cost must be finite and not negative, but cost({counts[at]}, "
                f"{self.schema.as_given(shapes[:, at].tolist())}) is {costs[at]}."
            )
        return costs

    def capacity(self, shapes: Array) -> Array:
        """The most samples that a batch padded to each shape can hold; 0 where even one is too many."""
        most = self.batch_size or _ANY_COUNT
        if self.budget is None:
            return np.full(shapes.shape[1], most, dtype=np.int64)
        one = np.maximum(self.cost(1, shapes), self.budget / _ANY_COUNT / 2)
        fits: Array = np.minimum(self.budget / one, most).astype(np.int64)
        if self.custom is None:
            return fits
        # The quotient is right for a cost that is proportional to the count. Others need a search.
        over = (fits > 0) & (self.cost(np.maximum(fits, 1), shapes) > self.budget)
        wrong = np.flatnonzero(over | (fits < most) & (self.cost(fits + 1, shapes) <= self.budget))
        if len(wrong):
            shapes = shapes[:, wrong]
            low = np.where(over[wrong], 0, fits[wrong])
            high = np.where(over[wrong], fits[wrong], most + 1)
            while (open_ := high - low > 1).any():
                trial = np.maximum(np.minimum((low + high) // 2, 2 * low + 1), 1)
                within = self.cost(trial, shapes) <= self.budget
                low, high = np.where(open_ & within, trial, low), np.where(open_ & ~within, trial, high)
            fits[wrong] = low
        return fits


def make_limits(
    schema: Schema, columns: Array, batch_size: int | None, budget: float | None, cost: CostFunction | None
) -> Limits:
    """Limits that call `cost` on whole arrays if that gives what calling it on numbers does."""
    on_arrays = Limits(schema, batch_size, budget, cost)
    if cost is None:
        return on_arrays
    on_numbers = Limits(schema, batch_size, budget, cost, takes_arrays=False)
    trial = columns[:, np.r_[columns.argmin(axis=1), columns.argmax(axis=1), : min(8, columns.shape[1])]]
    counts = np.arange(1, trial.shape[1] + 1)
    try:
        expected = on_numbers.cost(counts, trial)
    except (TypeError, KeyError, IndexError) as error:
        example = schema.as_given(trial[:, 0].tolist())
        raise TypeError(
            f"cost is called with a batch's count and padded size, as in cost(4, {example}), "
            f"and it raised {error!r}."
        ) from error
    try:
        return on_arrays if np.allclose(on_arrays.cost(counts, trial), expected, rtol=1e-12) else on_numbers
    except (TypeError, ValueError, IndexError):
        return on_numbers
