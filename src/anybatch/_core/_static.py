"""What the planner tells the collator: static shapes, and which indices are only fillers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


class Shapes(tuple[tuple[int, ...], ...]):
    """The static shapes that the planner chose for one field: a tuple of shapes, cheapest first.

    `BatchSampler.shapes` returns it, and `Pad(shapes=...)` takes it. A batch gets the first entry that fits all of
    its fields and has enough rows, so the `Shapes` of several fields are aligned entry by entry.

    Attributes:
        rows: The fixed batch size that goes with each shape, or None if any batch size will do.
    """

    __module__ = "anybatch"

    rows: tuple[int, ...] | None

    def __new__(cls, shapes: Iterable[Iterable[int]], rows: Iterable[int] | None = None) -> Shapes:
        self = super().__new__(cls, (tuple(map(int, shape)) for shape in shapes))
        self.rows = None
        if rows is not None:
            self.rows = tuple(map(int, rows))
            assert len(self.rows) == len(self)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Shapes, (tuple(self), self.rows)


class Filler(int):
    """A repeated dataset index that gives a rank something to do in a step that has no sample left for it.

    It indexes a dataset like any integer. `Collate(real="real")` marks its row False.
    """

    __slots__ = ()
    __module__ = "anybatch"

    def __repr__(self) -> str:
        return f"Filler({int(self)})"

    __str__ = int.__repr__
