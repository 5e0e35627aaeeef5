"""What batches of these sizes cost, at random and as planned."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, TypeAlias

import numpy as np

from anybatch._core import Array
from anybatch._loader import BatchSampler
from anybatch._plan import distinct_shapes, measure_plan, read_size_table, round_up_sizes

SizeTables: TypeAlias = Mapping[Any, Array]
"""Each field's sizes as `[samples, axes]`, by the field's name or path."""


@dataclass(frozen=True)
class Cost:
    """What one epoch costs with one way of batching.

    Attributes:
        name: The way of batching, such as "16 at random".
        steps: The number of batches.
        padding: The share of batch elements that are not data, from 0 to 1.
        distinct_shapes: The number of different batch shapes, the batch axis included.
        largest_count: The number of samples in the largest batch.
        largest_shape: For each field, the padded shape of a sample in that batch.
        largest_elements: The elements of that batch, summed over the fields.
    """

    name: str
    steps: int
    padding: float
    distinct_shapes: int
    largest_count: int
    largest_shape: tuple[tuple[int, ...], ...]
    largest_elements: int


def random_order(count: int) -> Array:
    return np.random.default_rng(0).permutation(count)


def random_cost(name: str, sizes: SizeTables, batch_size: int, multiple_of: int = 1) -> Cost:
    """The cost of shuffled batches, as a framework's own sampler makes them."""
    schema, columns = read_size_table(sizes)
    count = columns.shape[1]
    starts = np.arange(0, count, batch_size)
    batch_sizes = np.diff(starts, append=count)
    padded = np.maximum.reduceat(columns[:, random_order(count)], starts, axis=1)
    padded = round_up_sizes(padded, np.full(len(padded), multiple_of))
    elements = batch_sizes * schema.elements(padded)

    padding = 0.0
    if elements.any():
        padding = float(1 - schema.elements(columns).sum() / elements.sum())
    shapes = distinct_shapes(np.vstack((batch_sizes, padded)))[0].shape[1]
    worst = int(elements.argmax())
    largest = [padded[field.axes, worst].tolist() for field in schema.fields]
    return _cost(name, len(starts), padding, shapes, int(batch_sizes[worst]), largest)


def planned_cost(
    name: str,
    sizes: SizeTables,
    *,
    batch_size: int | None = None,
    budget: int | None = None,
    max_shapes: int | None = None,
    multiple_of: int = 1,
) -> Cost:
    """The cost of the batches that `BatchSampler` plans with these options."""
    sampler = BatchSampler(
        sizes,
        batch_size=batch_size,
        budget=budget,
        max_shapes=max_shapes,
        multiple_of=multiple_of,
        rank=0,
        world_size=1,
    )
    # `sampler.stats()` would plan a second epoch, for a figure that is not shown.
    planner, plan = sampler._planner, sampler._plan()
    stats, batches = measure_plan(planner, plan, plan), plan.batches
    rows, tops = planner.rows(batches), batches.padded_shapes(planner.padded)
    worst = int((rows * planner.schema.elements(tops)).argmax())
    largest = [tops[field.axes, worst].tolist() for field in planner.schema.fields]
    return _cost(name, stats.steps, stats.padding, stats.distinct_shapes, int(rows[worst]), largest)


def _cost(name: str, steps: int, padding: float, shapes: int, count: int, largest: list[list[int]]) -> Cost:
    elements = count * sum(map(prod, largest))
    return Cost(name, steps, padding, shapes, count, tuple(map(tuple, largest)), elements)


COST_NUMBER_COLUMNS = (1, 2, 3, 5)


def cost_rows(costs: Sequence[Cost]) -> list[Sequence[str]]:
    """A table of costs, with its header."""
    rows: list[Sequence[str]] = [("batches", "steps", "padding", "shapes", "largest batch", "elements")]
    for cost in costs:
        shapes = " + ".join(" x ".join(map(str, shape)) for shape in cost.largest_shape)
        figures = f"{cost.steps:,}", f"{cost.padding:.1%}", f"{cost.distinct_shapes:,}"
        rows.append(
            (cost.name, *figures, f"{cost.largest_count:,} of {shapes}", f"{cost.largest_elements:,}")
        )
    return rows
