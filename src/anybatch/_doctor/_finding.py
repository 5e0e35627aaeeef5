"""One thing that the doctor found."""

from __future__ import annotations

from dataclasses import dataclass, field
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
    indices: tuple[int, ...] = field(default=(), repr=False)
    files: tuple[str, ...] = field(default=(), repr=False)
    seen: tuple[str, ...] = field(default=(), repr=False)
    details: tuple[str, ...] = field(default=(), repr=False)
    advice: str = field(default="", repr=False)
    fix: str = field(default="", repr=False)
    split: str = field(default="", repr=False)

    def _examples(self) -> list[tuple[int, str, str]]:
        """The index, the file and the content of each of the first few samples."""
        files = self.files or ("",) * len(self.seen)
        return list(zip(self.indices, files, self.seen))


def printable(text: object) -> str:
    """Text from a dataset with its control characters spelt out, so that it cannot act on a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))
