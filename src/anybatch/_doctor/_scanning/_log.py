"""What a scan remembers: a few bytes for each field of each sample, and never the data."""

from __future__ import annotations

import dataclasses
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from anybatch._core import Array, Path

MOST_EXAMPLES = 5
MOST_PATHS = 500
"""Keys that differ in every sample would otherwise take memory without end."""

NUMERIC = frozenset({"array", "picture", "list", "number", "numbers"})
CONTAINER_KINDS = frozenset({"mapping", "record", "tuple"})

_MODES = {"L": "grey (L)", "LA": "grey (LA)", "P": "palette (P)", "1": "1-bit"}


class ValueForm(NamedTuple):
    """All that is known of a value apart from its shape.

    `kind` is one of `NUMERIC` ("numbers" is a tuple of them) or `CONTAINER_KINDS`, or "entries" for any other list,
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


MarkKey: TypeAlias = tuple[str, Path, str]
"""What was noticed, in which field, and a detail that sets one cause apart from another."""


@dataclass(frozen=True)
class FormGroup:
    """The samples in which a field has one form."""

    form: ValueForm
    rows: Array
    shapes: Array


@dataclass
class ScanLog:
    """Rows are dataset indices, and are added in order. Those from `count` on are half read, and ignored."""

    count: int = 0
    entries: dict[tuple[Path, ValueForm], tuple[array[int], array[int]]] = dataclasses.field(
        default_factory=dict
    )
    marks: dict[MarkKey, tuple[array[int], dict[int, str]]] = dataclasses.field(default_factory=dict)
    overflowing: set[Path] = dataclasses.field(default_factory=set)
    """Structures with more different keys than are recorded."""
    unread: dict[Path, str] = dataclasses.field(default_factory=dict)
    """Why the values of a field were not looked at, in one sample or more."""
    new_observations: int = 0
    _paths: set[Path] = dataclasses.field(default_factory=set)

    def add(self, row: int, path: Path, form: ValueForm, shape: tuple[int, ...]) -> None:
        entry = self.entries.get((path, form)) or self._open(path, form)
        if entry:
            entry[1].extend(shape)
            entry[0].append(row)

    def mark(self, row: int, mark: MarkKey, seen: str = "") -> None:
        if mark not in self.marks:
            self.marks[mark] = array("I"), {}
        rows, examples = self.marks[mark]
        if rows and rows[-1] == row:
            return
        rows.append(row)
        if len(examples) < MOST_EXAMPLES:
            examples[row] = seen
            self.new_observations += 1

    def merge(self, later: ScanLog) -> None:
        for key, (rows, lengths) in later.entries.items():
            if entry := self.entries.get(key) or self._open(*key):
                entry[1].extend(lengths)
                entry[0].extend(rows)
        for mark, (rows, examples) in later.marks.items():
            own = self.marks.setdefault(mark, (array("I"), {}))
            own[0].extend(rows)
            own[1].update(list(examples.items())[: MOST_EXAMPLES - len(own[1])])
        self.overflowing |= later.overflowing
        self.unread = later.unread | self.unread
        self.count = later.count

    def groups(self) -> dict[Path, list[FormGroup]]:
        """Each path's groups, as views of the ledger."""
        found: dict[Path, list[FormGroup]] = {}
        for (path, form), (rows, lengths) in self.entries.items():
            if count := len(whole := self._whole(rows)):
                shapes = np.asarray(lengths)[: count * form.rank].reshape(count, form.rank)
                found.setdefault(path, []).append(FormGroup(form, whole, shapes))
        return found

    def marked(self, name: str) -> Iterator[tuple[Path, str, Array, dict[int, str]]]:
        """The path, detail, rows and examples of each mark of this name."""
        for (own, path, detail), (rows, examples) in self.marks.items():
            if own == name and len(whole := self._whole(rows)):
                yield path, detail, whole, examples

    def rows(self, mark: MarkKey) -> Array:
        return self._whole(self.marks[mark][0] if mark in self.marks else array("I"))

    def examples(self, mark: MarkKey) -> dict[int, str]:
        return self.marks[mark][1] if mark in self.marks else {}

    def _whole(self, rows: array[int]) -> Array:
        view = np.asarray(rows)
        return view[: np.searchsorted(view, self.count)]

    def _open(self, path: Path, form: ValueForm) -> tuple[array[int], array[int]] | None:
        if len(self._paths) >= MOST_PATHS and path not in self._paths:
            self.overflowing.add(path[:-1])
            return None
        self._paths.add(path)
        self.new_observations += 1
        # A sparse axis, of hashed features for one, may be longer than 32 bits can say.
        lengths = array("q" if form.kind == "sparse" else "I")
        return self.entries.setdefault((path, form), (array("I"), lengths))
