"""The doctor's result."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from anybatch._core import Path
from anybatch._doctor._cost import Cost
from anybatch._doctor._coverage import STOPS
from anybatch._doctor._finding import SEVERITIES, Finding
from anybatch._doctor._skipped import Skipped
from anybatch._doctor._text import as_text

if TYPE_CHECKING:
    from anybatch._doctor._exhibits import Exhibits

JSON_VERSION = 1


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


@dataclass(frozen=True, repr=False)
class Report:
    """What `doctor` found. Print it, or show it as the last value of a notebook cell.

    Attributes:
        findings: Errors first, then warnings, then notes.
        fields: Each field's type, and the range of each axis.
        costs: The cost of random batches and of planned ones, if any field has axes.
        loader: Python source for a loader that batches `dataset`. For a toolkit's config, the commands that pad
            its ragged batches, if it has any.
        faulty: The dataset indices that this loader leaves out.
        read, total: The samples read, and the dataset's length if it is known.
        stopped: Why not all were read: "limit", "interrupted", "unbounded" or "failing"; else None.
        checked: What was looked at in those samples, in words.
        skipped: What was not: samples, pixels, files, fields, and checks that were made on only a few samples.
    """

    name: str
    findings: tuple[Finding, ...]
    fields: tuple[FieldSummary, ...]
    costs: tuple[Cost, ...]
    loader: str
    faulty: tuple[int, ...]
    read: int
    total: int | None
    stopped: str | None
    checked: tuple[str, ...]
    skipped: tuple[Skipped, ...]
    _exhibits: Mapping[str, Exhibits] = field(compare=False)
    """For each split. The first is the one that `fields` describes."""
    _loader_title: str = "The loader call for this dataset"

    @property
    def ok(self) -> bool:
        """Whether what was read gave no error and no warning. It says nothing about `skipped`."""
        return all(finding.severity == "note" for finding in self.findings)

    def __str__(self) -> str:
        return as_text(self)

    __repr__ = __str__

    def to_json(self) -> str:
        """The report as a JSON object, whose `version` says which keys it has."""
        content: dict[str, Any] = {"version": JSON_VERSION, "ok": self.ok}
        content |= {key: getattr(self, key) for key in ("name", "read", "total", "stopped")}
        content["findings"] = list(map(vars, self.findings))
        content |= {key: list(map(asdict, getattr(self, key))) for key in ("fields", "costs")}
        content |= {"faulty": self.faulty, "loader": self.loader, "checked": self.checked}
        content["skipped"] = list(map(vars, self.skipped))
        return json.dumps(content, default=str)

    def to_html(self) -> str:
        """One page that needs no other file and no network. It reads a few samples again, for thumbnails."""
        from anybatch._doctor._html import render

        return render(self, page=True)

    def _repr_html_(self) -> str | None:
        from anybatch._doctor._html import render

        try:
            return render(self, page=False)
        except ModuleNotFoundError:
            return None

    def _coverage(self) -> str:
        samples = f"{self.read:,} sample{'s' * (self.read != 1)}"
        if self.stopped is None:
            return f"Read {'all' if self.read > 1 else 'its'} {samples}."
        part = (
            f"the first {samples}"
            if self.total is None
            else f"the first {self.read:,} of {self.total:,} samples"
        )
        return f"Read {part}, {STOPS[self.stopped]}."

    def _verdict(self) -> str:
        counts = Counter(finding.severity for finding in self.findings)
        faults = [
            f"{counts[name]} {name}{'s' * (counts[name] > 1)}" for name in SEVERITIES[:2] if counts[name]
        ]
        if faults:
            return " and ".join(faults)
        return "No faults in what was checked" if self.skipped else "No faults"
