"""One thing that the doctor found."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Literal, TypeAlias

from anybatch._core import Path

Severity: TypeAlias = Literal["error", "warning", "note"]

SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")

KINDS = (
    *("raises", "unreadable", "bomb", "none", "missing", "empty", "type", "channels", "rank", "dtype"),
    *("mismatch", "exif", "unbatchable", "changing", "size", "off-by-one", "outlier", "nan"),
    *("mask-values", "fill", "boxes", "ragged", "aspect", "unused"),
    *("record", "segmentation", "path", "blank", "axes", "class"),
)


@dataclass(frozen=True)
class Finding:
    """A fault in a dataset, or a fact about it that matters for batching.

    Attributes:
        kind: A short name that stays the same between versions, such as "channels".
        severity: "error" stops training, "warning" is probably a mistake, and "note" is no fault.
        path: The field, spelt as in layouts. `""` is the whole sample.
        message: What was found.
        indices: The dataset indices of the samples concerned, in order.
        files: The file behind each of the first indices, where the dataset has one.
        seen: What each of the first few indices holds.
        details: Further lines, such as the steps that were observed.
        advice: What to do, in words.
        fix: Python source that does it. For a toolkit's config it may be a line of YAML or a command.
        split: For a config, the dataset that the indices belong to, such as "val_dataset".
    """

    kind: str
    severity: Severity
    path: str | Path
    message: str
    indices: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    files: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    seen: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    details: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    advice: str = dataclasses.field(default="", repr=False)
    fix: str = dataclasses.field(default="", repr=False)
    split: str = dataclasses.field(default="", repr=False)

    def _examples(self) -> list[tuple[int, str, str]]:
        """The index, the file and the content of each of the first few samples."""
        files = self.files or ("",) * len(self.seen)
        return list(zip(self.indices, files, self.seen))


@dataclass(frozen=True)
class Skipped:
    """Something of which the report says nothing, good or bad.

    Attributes:
        kind: "samples", "pixels", "annotations", "files", "field" or "check".
        message: What was left out, and how to have it read if it can be.
        path: The field, if it is about one.
        files: The files or folders, if it is about some.
    """

    kind: Literal["samples", "pixels", "annotations", "files", "field", "check"]
    message: str
    path: str | Path | None = None
    files: tuple[str, ...] = dataclasses.field(default=(), repr=False)


@dataclass(frozen=True)
class FieldSummary:
    """One field of the sound samples.

    Attributes:
        type: A dtype, a picture's mode, or the name of a Python type.
        axes: The least and the greatest length of each axis.
        moves_with: For each axis, the other fields and axes that have its length, as `(path, axis)`.
    """

    path: str | Path
    type: str
    axes: tuple[tuple[int, int], ...]
    moves_with: tuple[tuple[tuple[str | Path, int], ...], ...]

    @property
    def _shape(self) -> str:
        lengths = (str(low) if low == high else f"{low}..{high}" for low, high in self.axes)
        return f"({', '.join(lengths)})" if self.axes else ""

    @property
    def _partners(self) -> str:
        paths = dict.fromkeys(path for axis in self.moves_with for path, _ in axis)
        return ", ".join(map(str, paths))
