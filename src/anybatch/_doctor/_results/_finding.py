"""The entries of a report: what was found, what was not read, and what each field holds."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Literal, TypeAlias

from anybatch._core import Path

Severity: TypeAlias = Literal["error", "warning", "note"]

SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")

KINDS = (
    "raises",
    "unreadable",
    "bomb",
    "none",
    "missing",
    "empty",
    "type",
    "channels",
    "rank",
    "dtype",
    "mismatch",
    "exif",
    "unbatchable",
    "changing",
    "size",
    "off-by-one",
    "outlier",
    "nan",
    "mask-values",
    "fill",
    "boxes",
    "ragged",
    "aspect",
    "unused",
    "record",
    "segmentation",
    "path",
    "blank",
    "axes",
    "class",
)
"""Every `Finding.kind`. Programs and `--allow` use these names, so one that exists never changes."""


@dataclass(frozen=True)
class Finding:
    """A problem in a dataset, or a fact about it that matters for batching.

    Attributes:
        kind: A short name that stays the same between versions, such as "channels".
        severity: An "error" stops training. A "warning" can be batched, but is probably a mistake. A "note" is
            no problem.
        path: The field, written as in layouts. `""` is the whole sample.
        message: What was found.
        indices: The dataset indices of all the samples concerned, in order.
        files: The file behind each of the first indices, where the dataset has one.
        seen: What each of the first five samples holds.
        details: Further lines, such as the transforms that were observed.
        advice: What to do, in words.
        fix: Python source that does it. This is the loader call, a function `mend` to apply to the field where
            the dataset loads it, or lines that add a transform, rewrite label files or filter a list called
            `files`. For a toolkit's config it may be a line of YAML or a command.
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
    """Something that the doctor did not read. The report says nothing of it, good or bad.

    Attributes:
        kind: What sort of thing it is.

            - "samples": those after a limit, an interruption or a stream that failed.
            - "pixels": images that were not found or not decoded, and the frames after the first.
            - "annotations": files that may hold annotations, such as YOLO, Pascal VOC or labelme, and COCO files
              that were not read.
            - "files": videos among images, files of other types, images outside `images/`, and hidden or
              unreadable folders.
            - "field": the values of a field that is kept or dropped, of a list of arrays, or of an unknown type.
            - "check": a check that could not be made, or that was made on only some samples.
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
    """One field of a dataset, over the samples that are not faulty.

    Attributes:
        path: The field, written as in layouts.
        type: A dtype, a PIL image's mode, or the name of a Python type.
        axes: The least and the greatest length of each axis.
        moves_with: For each axis, the axes of other fields that have its length, as `(path, axis)`.
    """

    path: str | Path
    type: str
    axes: tuple[tuple[int, int], ...]
    moves_with: tuple[tuple[tuple[str | Path, int], ...], ...]

    @property
    def _shape(self) -> str:
        if not self.axes:
            return ""
        lengths = [str(low) if low == high else f"{low}..{high}" for low, high in self.axes]
        return f"({', '.join(lengths)})"

    @property
    def _partners(self) -> str:
        paths = []
        for partners in self.moves_with:
            paths += [str(path) for path, _ in partners]
        return ", ".join(dict.fromkeys(paths))
