"""What the planner tells the collator: static shapes, and which indices are only fillers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


class Shapes(tuple[tuple[int, ...], ...]):
    """Static shapes, cheapest first, each with a fixed batch size in `rows` (or None for any).

    A batch takes the first entry that fits all of its fields and has enough rows, so the `Shapes`
    of several fields are aligned entry by entry.
    """

    rows: tuple[int, ...] | None

    def __new__(cls, shapes: Iterable[Iterable[int]], rows: Iterable[int] | None = None) -> Shapes:
        self = super().__new__(cls, (tuple(map(int, shape)) for shape in shapes))
        self.rows = None if rows is None else tuple(map(int, rows))
        assert self.rows is None or len(self.rows) == len(self)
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
