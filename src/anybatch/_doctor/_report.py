"""The doctor's result."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

from anybatch._doctor._rendering import ReportContents, render_html, render_text

JSON_VERSION = 1


@dataclass(frozen=True, repr=False)
class Report(ReportContents):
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

    def __str__(self) -> str:
        return render_text(self)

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
        return render_html(self, page=True)

    def _repr_html_(self) -> str | None:
        try:
            return render_html(self, page=False)
        except ModuleNotFoundError:
            return None
