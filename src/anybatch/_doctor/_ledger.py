"""What a scan remembers: a few bytes for each field of each sample, and never the data."""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from anybatch._core import Array, Path

EXAMPLES = 5
MOST_PATHS = 500
"""Keys that differ in every sample would otherwise take memory without end."""

NUMERIC = frozenset({"array", "picture", "list", "number", "numbers"})
BRANCHES = frozenset({"mapping", "record", "tuple"})

_MODES = {"L": "grey (L)", "LA": "grey (LA)", "P": "palette (P)", "1": "1-bit"}


class Form(NamedTuple):
    """All that is known of a value apart from its shape.

    `kind` is one of `NUMERIC` ("numbers" is a tuple of them) or `BRANCHES`, or "entries" for any other list,
    "empty" for `[]` and arrays made from it, "sparse", "none", or "other".
    """

    kind: str
    rank: int = 0
    dtype: str = ""
    mode: str = ""
    """A picture's mode, or the name of another value's type."""
    framework: str | None = None
    role: str = ""
    """"image", "mask" or "boxes", if it looks like one."""
    typed: str | None = None
    """The role that the collator reads from its type."""

    def describe(self, shape: tuple[int, ...]) -> str:
        if self.kind == "picture":
            return f"{_MODES.get(self.mode, self.mode)} image, {shape[0]} x {shape[1]}"
        if self.kind in ("array", "list"):
            return f"{self.dtype or 'empty'} {shape}"
        if self.kind == "sparse":
            return f"sparse {self.dtype} {shape}"
        if self.kind in ("entries", "tuple", "numbers"):
            return f"{'list' if self.kind == 'entries' else 'tuple'} of {shape[0]}"
        return {"none": "None", "empty": "empty (0,)", "number": "number"}.get(self.kind, self.mode)


Mark: TypeAlias = tuple[str, Path, str]
"""What was noticed, in which field, and a detail that sets one cause apart from another."""


@dataclass(frozen=True)
class Group:
    """The samples in which a field has one form."""

    form: Form
    rows: Array
    shapes: Array


@dataclass
class Ledger:
    """Rows are dataset indices, and are added in order. Those from `count` on are half read, and ignored."""

    count: int = 0
    entries: dict[tuple[Path, Form], tuple[array[int], array[int]]] = field(default_factory=dict)
    marks: dict[Mark, tuple[array[int], dict[int, str]]] = field(default_factory=dict)
    crowded: set[Path] = field(default_factory=set)
    """Structures with more different keys than are recorded."""
    unread: dict[Path, str] = field(default_factory=dict)
    """Why the values of a field were not looked at, in one sample or more."""
    novelties: int = 0
    _paths: set[Path] = field(default_factory=set)

    def add(self, row: int, path: Path, form: Form, shape: tuple[int, ...]) -> None:
        entry = self.entries.get((path, form)) or self._open(path, form)
        if entry:
            entry[1].extend(shape)
            entry[0].append(row)

    def mark(self, row: int, mark: Mark, seen: str = "") -> None:
        if mark not in self.marks:
            self.marks[mark] = array("I"), {}
        rows, examples = self.marks[mark]
        if rows and rows[-1] == row:
            return
        rows.append(row)
        if len(examples) < EXAMPLES:
            examples[row] = seen
            self.novelties += 1

    def merge(self, later: Ledger) -> None:
        for key, (rows, lengths) in later.entries.items():
            if entry := self.entries.get(key) or self._open(*key):
                entry[1].extend(lengths)
                entry[0].extend(rows)
        for mark, (rows, examples) in later.marks.items():
            own = self.marks.setdefault(mark, (array("I"), {}))
            own[0].extend(rows)
            own[1].update(list(examples.items())[: EXAMPLES - len(own[1])])
        self.crowded |= later.crowded
        self.unread = later.unread | self.unread
        self.count = later.count

    def groups(self) -> dict[Path, list[Group]]:
        """Each path's groups, as views of the ledger."""
        found: dict[Path, list[Group]] = {}
        for (path, form), (rows, lengths) in self.entries.items():
            if count := len(whole := self._whole(rows)):
                shapes = np.asarray(lengths)[: count * form.rank].reshape(count, form.rank)
                found.setdefault(path, []).append(Group(form, whole, shapes))
        return found

    def marked(self, name: str) -> Iterator[tuple[Path, str, Array, dict[int, str]]]:
        """The path, detail, rows and examples of each mark of this name."""
        for (own, path, detail), (rows, examples) in self.marks.items():
            if own == name and len(whole := self._whole(rows)):
                yield path, detail, whole, examples

    def rows(self, mark: Mark) -> Array:
        return self._whole(self.marks[mark][0] if mark in self.marks else array("I"))

    def examples(self, mark: Mark) -> dict[int, str]:
        return self.marks[mark][1] if mark in self.marks else {}

    def _whole(self, rows: array[int]) -> Array:
        view = np.asarray(rows)
        return view[: np.searchsorted(view, self.count)]

    def _open(self, path: Path, form: Form) -> tuple[array[int], array[int]] | None:
        if len(self._paths) >= MOST_PATHS and path not in self._paths:
            self.crowded.add(path[:-1])
            return None
        self._paths.add(path)
        self.novelties += 1
        # A sparse axis, of hashed features for one, may be longer than 32 bits can say.
        lengths = array("q" if form.kind == "sparse" else "I")
        return self.entries.setdefault((path, form), (array("I"), lengths))
