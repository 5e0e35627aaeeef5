"""What batches of these sizes cost, at random and as planned."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from anybatch._core import Array
from anybatch._loader import BatchSampler
from anybatch._plan import distinct, measure_plan, read_table, round_up


@dataclass(frozen=True)
class Cost:
    """One epoch of one way of batching.

    Attributes:
        padding: The share of batch elements that are not data.
        distinct_shapes: Different batch shapes, the batch axis included.
        largest_count, largest_shape: The samples in the largest batch, and each field's padded axes there.
        largest_elements: Their product, summed over the fields.
    """

    name: str
    steps: int
    padding: float
    distinct_shapes: int
    largest_count: int
    largest_shape: tuple[tuple[int, ...], ...]
    largest_elements: int

    @property
    def _largest(self) -> str:
        shapes = " + ".join(" x ".join(map(str, shape)) for shape in self.largest_shape)
        return f"{self.largest_count:,} of {shapes}"


def random_order(count: int) -> Array:
    return np.random.default_rng(0).permutation(count)


def random_cost(name: str, sizes: Mapping[Any, Array], batch_size: int, multiple_of: int = 1) -> Cost:
    schema, columns = read_table(sizes)
    count = columns.shape[1]
    starts = np.arange(0, count, batch_size)
    counts = np.diff(starts, append=count)
    tops = np.maximum.reduceat(columns[:, random_order(count)], starts, axis=1)
    tops = round_up(tops, np.full(len(tops), multiple_of))
    costs = counts * schema.elements(tops)
    worst, padding = int(costs.argmax()), 1 - schema.elements(columns).sum() / max(costs.sum(), 1)
    shapes = distinct(np.vstack((counts, tops)))[0].shape[1]
    largest = [tops[field.axes, worst].tolist() for field in schema.fields]
    return _cost(
        name, len(starts), float(padding) if costs.any() else 0.0, shapes, int(counts[worst]), largest
    )


def planned_cost(name: str, sizes: Mapping[Any, Array], **options: Any) -> Cost:
    sampler = BatchSampler(sizes, rank=0, world_size=1, **options)
    # `sampler.stats()` would plan a second epoch, for a figure that is not shown.
    planner, plan = sampler._planner, sampler._plan()
    stats, batches = measure_plan(planner, plan, plan), plan.batches
    rows, tops = planner.rows(batches), batches.tops(planner.padded)
    worst = int((rows * planner.schema.elements(tops)).argmax())
    largest = [tops[field.axes, worst].tolist() for field in planner.schema.fields]
    return _cost(name, stats.steps, stats.padding, stats.distinct_shapes, int(rows[worst]), largest)


def _cost(name: str, steps: int, padding: float, shapes: int, count: int, largest: list[list[int]]) -> Cost:
    return Cost(
        name, steps, padding, shapes, count, tuple(map(tuple, largest)), count * sum(map(prod, largest))
    )


def cost_rows(costs: Sequence[Cost]) -> list[Sequence[str]]:
    """A table of costs, with its header."""
    rows = [
        (
            c.name,
            f"{c.steps:,}",
            f"{c.padding:.1%}",
            f"{c.distinct_shapes:,}",
            c._largest,
            f"{c.largest_elements:,}",
        )
        for c in costs
    ]
    return [("batches", "steps", "padding", "shapes", "largest batch", "elements"), *rows]
