"""One thing that the doctor did not read."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from anybatch._core import Path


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
    files: tuple[str, ...] = field(default=(), repr=False)


def counted(count: int, noun: str) -> str:
    """As in "1 file" and "1,200 files"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"
