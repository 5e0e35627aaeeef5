"""The doctor's result."""

from __future__ import annotations

import json
from dataclasses import dataclass

from anybatch._doctor._rendering import ReportContents, render_html, render_text

JSON_VERSION = 1


@dataclass(frozen=True, repr=False)
class Report(ReportContents):
    """What `doctor` found. Print it, or show it as the last value of a notebook cell.

    Attributes:
        ok: Whether there is no error and no warning in what was read. It says nothing about `skipped`.
        name: What was examined: a path, or the dataset's class.
        findings: The `Finding`s: errors first, then warnings, then notes.
        fields: A `FieldSummary` for each field. For a config, these describe its first dataset.
        costs: The `Cost` of random batches and that of planned ones, if any field has axes.
        loader: Python source for a loader that batches `dataset`. For a config, the `anybatch run` commands
            that pad its ragged batches, if it has any.
        faulty: The dataset indices that this loader leaves out. For a config, those of its first dataset.
        read: The number of samples that were read.
        total: The dataset's length, or None if it is unknown.
        stopped: None if every sample was read. Otherwise "limit", "interrupted", "unbounded" for a stream that
            may be endless, or "failing" for one that kept raising.
        checked: What was looked at in those samples, in words.
        skipped: A `Skipped` for each thing that was not looked at.

    Examples:
        >>> import numpy as np, anybatch as ab
        >>> report = ab.doctor([np.zeros(length) for length in (3, 5, 9)])
        >>> report.ok, report.read, report.fields[0].axes
        (True, 3, ((3, 9),))
    """

    def __str__(self) -> str:
        return render_text(self)

    __repr__ = __str__

    def to_json(self) -> str:
        """The report as a JSON object. Its keys are the attributes, and `version`, which is 1.

        Keys and kinds of finding may be added within a version. The version rises if a key is removed or changes
        its meaning.
        """
        # `asdict` would copy each finding's indices one by one.
        content = {
            "version": JSON_VERSION,
            "ok": self.ok,
            "name": self.name,
            "read": self.read,
            "total": self.total,
            "stopped": self.stopped,
            "findings": list(map(vars, self.findings)),
            "fields": list(map(vars, self.fields)),
            "costs": list(map(vars, self.costs)),
            "faulty": self.faulty,
            "loader": self.loader,
            "checked": self.checked,
            "skipped": list(map(vars, self.skipped)),
        }
        return json.dumps(content, default=str)

    def to_html(self) -> str:
        """The report as one page that needs no other file and no network. It needs Jinja and Pillow.

        The page holds file names and thumbnails from your data. A few samples are read again for those.
        """
        return render_html(self, page=True)

    def _repr_html_(self) -> str | None:
        try:
            return render_html(self, page=False)
        except ModuleNotFoundError:
            return None
