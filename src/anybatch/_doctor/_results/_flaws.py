"""What the reader of a format finds by itself, before the checks that every dataset gets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from anybatch._core import Path
from anybatch._doctor._results._finding import Severity


class Flaw(NamedTuple):
    """`topic` is a key of `_check_records.FLAW_TOPICS`, and `seen` says what the record holds."""

    topic: str
    seen: str


class SampleWithFlaws(dict[str, Any]):
    """A sample that brings its flaws, each with the field that it is in."""

    def __init__(self) -> None:
        super().__init__()
        self.flaws: list[tuple[Path, Flaw]] = []

    def add(self, path: Path, flaw: Flaw) -> None:
        self.flaws.append((path, flaw))


class DatasetRemark(NamedTuple):
    """A finding that belongs to no sample, such as a line that names none."""

    kind: str
    severity: Severity
    message: str
    advice: str
    details: Sequence[str] = ()
