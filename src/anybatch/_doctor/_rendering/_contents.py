"""What a report holds."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from anybatch._doctor._rendering._previews import Previews
from anybatch._doctor._results import SEVERITIES, Cost, FieldSummary, Finding, Skipped, pluralize
from anybatch._doctor._scanning import STREAM_SAMPLES, STREAM_SECONDS

_STOP_REASONS = {
    "limit": "as far as the limit",
    "interrupted": "until interrupted",
    "failing": "until the stream failed",
    "unbounded": "as the stream may be endless: without a limit, reading ends at "
    f"{STREAM_SAMPLES:,} samples or {STREAM_SECONDS} s",
}


@dataclass(frozen=True, repr=False)
class ReportContents:
    """The data of a `Report`, which documents these attributes and adds the methods that render them."""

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
    _previews: Mapping[str, Previews] = dataclasses.field(compare=False)
    """For each split. The first is the one that `fields` describes."""
    _loader_title: str = "The loader call for this dataset"

    @property
    def ok(self) -> bool:
        """Whether what was read gave no error and no warning. It says nothing about `skipped`."""
        return all(finding.severity == "note" for finding in self.findings)

    def _coverage(self) -> str:
        samples = pluralize(self.read, "sample")
        if self.stopped is None:
            return f"Read {'all' if self.read > 1 else 'its'} {samples}."
        if self.total is not None:
            samples = f"{self.read:,} of {self.total:,} samples"
        return f"Read the first {samples}, {_STOP_REASONS[self.stopped]}."

    def _verdict(self) -> str:
        counts = Counter(finding.severity for finding in self.findings)
        problems = [pluralize(counts[severity], severity) for severity in SEVERITIES[:2] if counts[severity]]
        if problems:
            return " and ".join(problems)
        return "No faults in what was checked" if self.skipped else "No faults"
