"""The report as one self-contained page. Jinja escapes every value, so a file's name stays text."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np

from anybatch._core import import_optional
from anybatch._doctor._charts import commonest, histogram, size_map
from anybatch._doctor._cost import cost_rows
from anybatch._doctor._exhibits import BUCKETS, Exhibits
from anybatch._doctor._finding import printable
from anybatch._doctor._ledger import EXAMPLES
from anybatch._doctor._text import MOST_FIELDS, MOST_FINDINGS, MOST_SKIPPED

if TYPE_CHECKING:
    from anybatch._doctor._report import Report


def render(report: Report, *, page: bool) -> str:
    """A whole document, or a fragment whose styles reach nothing around it."""
    jinja = import_optional("jinja2")
    environment = jinja.Environment(
        loader=jinja.PackageLoader("anybatch._doctor", "page"),
        autoescape=True,
        undefined=jinja.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["text"] = printable
    with ExitStack() as restore:
        for exhibits in report._exhibits.values():
            restore.enter_context(exhibits.case.pipeline.untouched())
        findings = []
        for finding in report.findings[: 3 * MOST_FINDINGS]:
            examples = [
                (*one, report._exhibits[finding.split].thumbnails(finding, one[0]))
                for one in finding._examples()
            ]
            findings.append((finding, examples))
        figures = _figures(report, next(iter(report._exhibits.values())))
    html: str = environment.get_template("report.html").render(
        page=page,
        report=report,
        findings=findings,
        skipped=report.skipped[: 4 * MOST_SKIPPED],
        fields=report.fields[: 4 * MOST_FIELDS],
        costs=cost_rows(report.costs),
        figures=figures,
    )
    return html


def _figures(report: Report, exhibits: Exhibits) -> dict[str, Any] | None:
    """The charts of the main field, if its size varies."""
    if exhibits.path is None or not len(exhibits.rows):
        return None
    track, sizes = exhibits.case.all_tracks[exhibits.path], exhibits.sizes(exhibits.sound)
    if (sizes == sizes[0]).all():
        return None
    flat, buckets = sizes.shape[1] == 1, exhibits.buckets()
    pictured = track.role == "image" and not flat
    names = ["height", "width"] if pictured else [f"axis {axis}" for axis in exhibits.axes]
    faults = [f for f in report.findings if f.severity != "note" and 2 * len(f.indices) <= report.read]
    odd = np.array([row for finding in faults for row in finding.indices[:EXAMPLES]], np.int64)
    # Beside the map, which shows the buckets, lines across the histograms would only crowd them.
    edges = [shape[0] for shape in buckets] if flat else []
    batches = []
    for name, (rows, padding) in exhibits.batches().items():
        own = exhibits.sizes(rows)
        tiles = [
            (size, exhibits.thumbnail(row, track.path) if pictured else None)
            for row, size in zip(rows.tolist(), own.tolist())
        ]
        batches.append(
            {"name": name, "padding": padding, "tiles": tiles, "top": own.max(axis=0).clip(min=1).tolist()}
        )
    return {
        "field": track.name,
        "names": names,
        "buckets": BUCKETS,
        "count": len(sizes),
        "map": None if flat else size_map(sizes, exhibits.odd_sizes(odd), buckets),
        "commonest": None if flat else commonest(sizes),
        "histograms": [histogram(sizes[:, at], edges) for at in range(len(names))],
        "batches": batches,
        "longest": [max(batch["top"][at] for batch in batches) for at in range(len(names))],
    }
