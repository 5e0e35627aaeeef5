"""The report as one self-contained page. Jinja escapes every value, so a file's name stays text."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import numpy as np

from anybatch._core import import_optional
from anybatch._doctor._rendering._charts import commonest, histogram, size_map
from anybatch._doctor._rendering._contents import ReportContents
from anybatch._doctor._rendering._previews import BUCKETS, Previews
from anybatch._doctor._rendering._text import MOST_FIELDS, MOST_FINDINGS, MOST_SKIPPED
from anybatch._doctor._results import cost_rows, printable
from anybatch._doctor._scanning import MOST_EXAMPLES


def render_html(report: ReportContents, *, page: bool) -> str:
    """A whole document, or a fragment whose styles reach nothing around it."""
    jinja = import_optional("jinja2")
    environment = jinja.Environment(
        loader=jinja.PackageLoader("anybatch._doctor._rendering", "page"),
        autoescape=True,
        undefined=jinja.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["text"] = printable
    with ExitStack() as restore:
        for previews in report._exhibits.values():
            restore.enter_context(previews.context.pipeline.preserved_state())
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


def _figures(report: ReportContents, previews: Previews) -> dict[str, Any] | None:
    """The charts of the main field, if its size varies."""
    if previews.path is None or not len(previews.rows):
        return None
    field, sizes = previews.context.all_fields[previews.path], previews.sizes(previews.valid)
    if (sizes == sizes[0]).all():
        return None
    flat, buckets = sizes.shape[1] == 1, previews.buckets()
    pictured = field.role == "image" and not flat
    names = ["height", "width"] if pictured else [f"axis {axis}" for axis in previews.axes]
    faults = [f for f in report.findings if f.severity != "note" and 2 * len(f.indices) <= report.read]
    odd = np.array([row for finding in faults for row in finding.indices[:MOST_EXAMPLES]], np.int64)
    # Beside the map, which shows the buckets, lines across the histograms would only crowd them.
    edges = [shape[0] for shape in buckets] if flat else []
    batches = []
    for name, (rows, padding) in previews.batches().items():
        own = previews.sizes(rows)
        tiles = [
            (size, previews.thumbnail(row, field.path) if pictured else None)
            for row, size in zip(rows.tolist(), own.tolist())
        ]
        batches.append(
            {"name": name, "padding": padding, "tiles": tiles, "top": own.max(axis=0).clip(min=1).tolist()}
        )
    return {
        "field": field.name,
        "names": names,
        "buckets": BUCKETS,
        "count": len(sizes),
        "map": None if flat else size_map(sizes, previews.odd_sizes(odd), buckets),
        "commonest": None if flat else commonest(sizes),
        "histograms": [histogram(sizes[:, position], edges) for position in range(len(names))],
        "batches": batches,
        "longest": [max(batch["top"][position] for batch in batches) for position in range(len(names))],
    }
