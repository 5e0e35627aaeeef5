"""What a scan remembers: a few bytes for each field of each sample, and never the data.

A dataset may have millions of samples, and nearly all of them are alike. So the samples in which a field has one
`ValueForm` share an entry, which holds only their indices and shapes, in flat arrays:

    >>> log = ScanLog()
    >>> colour, grey = ValueForm("array", 3, "uint8"), ValueForm("array", 2, "uint8")
    >>> log.add(0, ("image",), colour, (48, 64, 3))
    >>> log.add(1, ("image",), grey, (48, 64))
    >>> log.add(2, ("image",), colour, (32, 32, 3))
    >>> log.count = 3
    >>> [group.rows.tolist() for group in log.groups()["image",]]
    [[0, 2], [1]]

Whatever else the scan notices in a sample is a *mark*: a name, the field, and a detail. These are the marks:

    name                      detail                set on a sample that
    raises, unreadable, bomb  the cause             could not be read
    flaw                      the `Flaw.topic`      breaks a rule of its format, or has bad boxes
    nan                       "NaN" or "infinity"   holds one
    fill                                            holds the user's fill as a real value
    bad-edges                                       has edges to nodes that it lacks
    mask                      a `MaskContent`       has a mask
    many-classes                                    has a mask with values above 255
    constant                  the value             has a mask of one value, other than 0 and 1
    coloured                                        has a mask whose channels differ
    jpeg                                            has a mask from a JPEG file
    turned                    the orientation       has an EXIF rotation
    frames                                          has an image file with several frames
"""

from __future__ import annotations

import dataclasses
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from anybatch._backends import Shape
from anybatch._core import Array, Path

MOST_EXAMPLES = 5
MOST_PATHS = 500
"""Keys that differ in every sample would otherwise take memory without end."""

CONTAINER_KINDS = frozenset({"mapping", "record", "tuple"})

_MODES = {"L": "grey (L)", "LA": "grey (LA)", "P": "palette (P)", "1": "1-bit"}


class ValueForm(NamedTuple):
    """All that is known of a value apart from its shape. Its `kind` is one of these:

    array, picture          an array of any library; a PIL image or an image file
    number, list, numbers   a number; a list of numbers; a tuple of numbers
    entries                 any other list, which the collator keeps whole
    mapping, record, tuple  containers of further fields; a record is a named tuple or a dataclass
    empty                   `[]`, or an array made from it
    sparse, none, other     a sparse tensor; None; anything else, such as text
    """

    kind: str
    rank: int = 0
    dtype: str = ""
    mode: str = ""
    """A picture's mode, or the name of another value's type."""
    framework: str | None = None
    role: str = ""
    """Its guessed role, if it has one: "image", "mask" or "boxes"."""
    typed: str | None = None
    """The role that the collator reads from its type, as from torchvision's `Image`."""

    @property
    def type_name(self) -> str:
        """The type as a report's table of fields gives it."""
        if self.kind == "picture":
            return f"{self.mode} image"
        if self.kind == "sparse":
            return f"sparse {self.dtype}"
        if self.kind in ("entries", "empty"):
            return "list"
        if self.kind == "none":
            return "None"
        return self.dtype or self.mode or self.kind

    def has_type_of(self, other: ValueForm) -> bool:
        """Whether two forms agree in all but their library and their role."""
        same_array = self.rank == other.rank and self.dtype == other.dtype
        return same_array and self.kind == other.kind and self.mode == other.mode

    def describe(self, shape: Shape) -> str:
        if self.kind == "picture":
            return f"{_MODES.get(self.mode, self.mode)} image, {shape[0]} x {shape[1]}"
        if self.kind in ("array", "list"):
            return f"{self.dtype or 'empty'} {shape}"
        if self.kind == "sparse":
            return f"sparse {self.dtype} {shape}"
        if self.kind == "entries":
            return f"list of {shape[0]}"
        if self.kind in ("tuple", "numbers"):
            return f"tuple of {shape[0]}"
        return {"none": "None", "empty": "empty (0,)", "number": "number"}.get(self.kind, self.mode)


MarkKey: TypeAlias = tuple[str, Path, str]
"""A mark's name, its field, and a detail that sets one cause apart from another."""


class MarkedSamples(NamedTuple):
    """The samples that have one mark. `examples` says what the first few hold, by index."""

    path: Path
    detail: str
    rows: Array
    examples: dict[int, str]


@dataclass(frozen=True)
class FormGroup:
    """The samples in which a field has one form."""

    form: ValueForm
    rows: Array
    shapes: Array


@dataclass
class ScanLog:
    """Samples are added in the order of their indices."""

    count: int = 0
    """The samples that were read to their end. An interruption may leave part of one more, which is ignored."""
    overflowing: set[Path] = dataclasses.field(default_factory=set)
    """Containers with more different keys than are recorded."""
    unread: dict[Path, str] = dataclasses.field(default_factory=dict)
    """Why the values of a field were not looked at, in one sample or more."""
    new_observations: int = 0
    """Rises with each new form and each example of a mark. A stream's sample that raises it is kept."""
    marks: dict[MarkKey, tuple[array[int], dict[int, str]]] = dataclasses.field(default_factory=dict)
    """The indices and the examples of each mark."""
    _entries: dict[tuple[Path, ValueForm], tuple[array[int], array[int]]] = dataclasses.field(
        default_factory=dict
    )
    """The indices, and the shapes one after another."""
    _paths: set[Path] = dataclasses.field(default_factory=set)

    def add(self, row: int, path: Path, form: ValueForm, shape: Shape) -> None:
        entry = self._entries.get((path, form)) or self._new_entry(path, form)
        if entry:
            rows, lengths = entry
            # In this order, Ctrl-C cannot leave an index without its shape.
            lengths.extend(shape)
            rows.append(row)

    def mark(self, row: int, mark: MarkKey, seen: str = "") -> None:
        """Mark a sample. `seen` says what it holds, and is kept for the first few."""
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
        """Append the log of the samples that follow, from a worker."""
        for (path, form), (later_rows, later_lengths) in later._entries.items():
            entry = self._entries.get((path, form)) or self._new_entry(path, form)
            if entry:
                rows, lengths = entry
                lengths.extend(later_lengths)
                rows.extend(later_rows)
        for mark, (later_rows, later_examples) in later.marks.items():
            rows, examples = self.marks.setdefault(mark, (array("I"), {}))
            rows.extend(later_rows)
            room = MOST_EXAMPLES - len(examples)
            examples.update(list(later_examples.items())[:room])
        self.overflowing |= later.overflowing
        self.unread = later.unread | self.unread
        self.count = later.count

    def groups(self) -> dict[Path, list[FormGroup]]:
        """Each path's groups. Their arrays are views of the log."""
        groups: dict[Path, list[FormGroup]] = {}
        for (path, form), (rows, lengths) in self._entries.items():
            complete = self._complete(rows)
            count = len(complete)
            if count:
                shapes = np.asarray(lengths)[: count * form.rank].reshape(count, form.rank)
                groups.setdefault(path, []).append(FormGroup(form, complete, shapes))
        return groups

    def marked(self, name: str) -> Iterator[MarkedSamples]:
        """The samples of each mark that has this name."""
        for (own_name, path, detail), (rows, examples) in self.marks.items():
            if own_name == name:
                complete = self._complete(rows)
                if len(complete):
                    yield MarkedSamples(path, detail, complete, examples)

    def rows(self, mark: MarkKey) -> Array:
        """The indices of the samples that have this mark."""
        rows, _ = self.marks.get(mark, (array("I"), {}))
        return self._complete(rows)

    def examples(self, mark: MarkKey) -> dict[int, str]:
        _, examples = self.marks.get(mark, (array("I"), {}))
        return examples

    def _complete(self, rows: array[int]) -> Array:
        view = np.asarray(rows)
        return view[: np.searchsorted(view, self.count)]

    def _new_entry(self, path: Path, form: ValueForm) -> tuple[array[int], array[int]] | None:
        if len(self._paths) >= MOST_PATHS and path not in self._paths:
            self.overflowing.add(path[:-1])
            return None
        self._paths.add(path)
        self.new_observations += 1
        # A sparse axis, of hashed features for one, may be longer than 32 bits can say.
        lengths = array("q" if form.kind == "sparse" else "I")
        return self._entries.setdefault((path, form), (array("I"), lengths))
