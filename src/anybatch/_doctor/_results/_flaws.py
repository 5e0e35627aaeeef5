"""What the reader of a file format finds by itself. `check_records` turns these into findings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anybatch._core import Path, Tree
from anybatch._doctor._results._finding import Severity


class Flaw(NamedTuple):
    """One broken rule in one sample.

    `topic` names the rule, and `seen` says what the sample holds. `_checks/_flaw_topics.py` has the wording of
    each topic, apart from those that `check_boxes` and `check_rotation` weigh across the dataset.
    """

    topic: str
    seen: str


class SampleWithFlaws(dict[str, Tree]):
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
