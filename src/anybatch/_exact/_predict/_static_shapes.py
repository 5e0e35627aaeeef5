"""Planning batches where each new shape is compiled.

More shapes mean less padding, but each costs a compilation. Both costs grow with the model, so their ratio hardly
depends on it: on a CPU, compiling takes about as long as running ten million input elements. That turns the choice
into arithmetic on sizes. For 200 images of 20 to 60 pixels one shape is cheapest, and for 1,000 photographs several.

Shapes that an earlier window compiled are free, so a stream soon compiles nothing more.
"""

import math
from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from anybatch._core import BatchError
from anybatch._exact._predict._items import PreparedSample, count_elements, rows_within_budget, size_table
from anybatch._loader import BatchSampler

_ELEMENTS_FOR_A_COMPILATION = 1e7
_CALLS_FOR_A_COMPILATION = 1000
"""Calling a compiled function so many times costs as much as compiling it."""
_ELEMENTS_FOR_A_TOKEN = 1000
"""A sample that is a row of integers holds tokens, each of which costs as much as this many pixels' values."""


class StaticShape(NamedTuple):
    """What a batch is padded to."""

    shapes: tuple[tuple[int, ...], ...]
    """For each tensor of a sample."""
    rows: int

    @property
    def row_elements(self) -> int:
        return sum(map(prod, self.shapes))

    def holds(self, item: PreparedSample) -> bool:
        for own, padded in zip(item.shapes, self.shapes):
            if any(length > full for length, full in zip(own, padded)):
                return False
        return True


Assignment = dict[StaticShape, list[PreparedSample]]


class StaticShapePlanner:
    """Plans the samples of one kind, window after window. A window adds at most `max_shapes` shapes."""

    def __init__(self, batch_size: int, budget: float | None, max_shapes: int, *, has_tokens: bool) -> None:
        self._batch_size = batch_size
        self._budget = budget
        self._max_shapes = max_shapes
        self._compilation = _ELEMENTS_FOR_A_COMPILATION
        if has_tokens:
            self._compilation /= _ELEMENTS_FOR_A_TOKEN
        self._compiled: list[StaticShape] = []

    def plan(self, items: Sequence[PreparedSample]) -> Iterator[tuple[StaticShape, list[PreparedSample]]]:
        """Batches, each with its shape. The last one of a shape may have fewer samples than rows."""
        best = min(self._candidates(items), key=self._cost)
        for shape, members in best.items():
            if shape not in self._compiled:
                self._compiled.append(shape)
            for start in range(0, len(members), shape.rows):
                yield shape, members[start : start + shape.rows]

    def _candidates(self, items: Sequence[PreparedSample]) -> Iterator[Assignment]:
        fitting, unassigned = _assigned(items, self._compiled)
        if fitting:
            for assignment in self._with_new_shapes(unassigned):
                yield _merged(fitting, assignment)
        yield from self._with_new_shapes(items)

    def _with_new_shapes(self, items: Sequence[PreparedSample]) -> Iterator[Assignment]:
        """Assignments with more and more shapes, while the padding costs more than a further one would."""
        within = [item for item in items if self._budget is None or count_elements([item]) <= self._budget]
        real = count_elements(items)
        count = 1
        while True:
            shapes = self._choose(within, count)
            if self._compiled:
                # Without room to spare, each new longest sample of a stream would be compiled for.
                shapes = [self._with_room(shape) for shape in shapes]
            assignment, unassigned = _assigned(items, shapes)
            # What fits no shape within the budget runs at its own.
            own = {tuple(item.shapes) for item in unassigned}
            oversized, _ = _assigned(unassigned, list(map(self._shape, own)))
            assignment = _merged(assignment, oversized)
            if not self._compiled:
                assignment = _without_needless_rows(assignment)
            yield assignment
            if count == self._max_shapes or self._cost(assignment) - real <= (count + 1) * self._compilation:
                return
            count = min(2 * count, self._max_shapes)

    def _choose(self, items: Sequence[PreparedSample], count: int) -> list[StaticShape]:
        if not items:
            return []
        try:
            sampler = BatchSampler(
                size_table(items),
                batch_size=self._batch_size,
                budget=self._budget,
                max_shapes=count,
                shuffle=False,
                world_size=1,
            )
            fields = sampler.shapes
        except BatchError:
            # No such shapes are within the budget.
            return []
        assert isinstance(fields, dict)
        ranks = [len(shape) for shape in items[0].shapes]
        chosen = []
        for shapes in zip(*fields.values()):
            chosen.append(self._shape(tuple(shape[:rank] for shape, rank in zip(shapes, ranks))))
        return chosen

    def _shape(self, shapes: tuple[tuple[int, ...], ...]) -> StaticShape:
        rows = rows_within_budget(self._batch_size, self._budget, sum(map(prod, shapes)))
        return StaticShape(shapes, rows)

    def _with_room(self, shape: StaticShape) -> StaticShape:
        """A quarter longer along each axis on which it outgrows all that was compiled."""
        grown = []
        for index, lengths in enumerate(shape.shapes):
            own = list(lengths)
            for axis, length in enumerate(lengths):
                if all(length > other.shapes[index][axis] for other in self._compiled):
                    own[axis] += length // 4
            grown.append(tuple(own))
        roomy = self._shape(tuple(grown))
        if self._budget is not None and roomy.row_elements > self._budget:
            return shape
        return roomy

    def _cost(self, assignment: Assignment) -> float:
        """In elements of input."""
        cost = 0.0
        for shape, members in assignment.items():
            batches = math.ceil(len(members) / shape.rows)
            cost += batches * (shape.rows * shape.row_elements + self._compilation / _CALLS_FOR_A_COMPILATION)
            if shape not in self._compiled:
                cost += self._compilation
        return cost


def _assigned(
    items: Sequence[PreparedSample], shapes: Sequence[StaticShape]
) -> tuple[Assignment, list[PreparedSample]]:
    """Each sample in the smallest shape that holds it, and the samples that none does."""
    ordered = sorted(shapes, key=lambda shape: (shape.row_elements, shape))
    assignment: Assignment = {}
    unassigned = []
    for item in items:
        for shape in ordered:
            if shape.holds(item):
                assignment.setdefault(shape, []).append(item)
                break
        else:
            unassigned.append(item)
    return assignment, unassigned


def _merged(first: Assignment, second: Assignment) -> Assignment:
    merged = dict(first)
    for shape, members in second.items():
        merged[shape] = merged.get(shape, []) + members
    return merged


def _without_needless_rows(assignment: Assignment) -> Assignment:
    """As few rows as give the same number of batches: 17 samples run as 9 and 8, rather than as 16 and 1."""
    trimmed = {}
    for shape, members in assignment.items():
        batches = math.ceil(len(members) / shape.rows)
        trimmed[shape._replace(rows=math.ceil(len(members) / batches))] = members
    return trimmed
