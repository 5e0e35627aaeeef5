"""The report as one self-contained page. Jinja escapes every value, so a file's name stays text."""

from __future__ import annotations

from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from anybatch._core import Array, import_optional
from anybatch._doctor._rendering._charts import commonest_sizes, histogram, size_map
from anybatch._doctor._rendering._contents import ReportContents
from anybatch._doctor._rendering._previews import BUCKETS, Previews
from anybatch._doctor._rendering._text import MOST_FIELDS, MOST_FINDINGS, MOST_SKIPPED
from anybatch._doctor._results import cost_rows, printable
from anybatch._doctor._scanning import MOST_EXAMPLES

_PAGE_FINDINGS = 3 * MOST_FINDINGS
_PAGE_SKIPPED = 4 * MOST_SKIPPED
_PAGE_FIELDS = 4 * MOST_FIELDS


def render_html(report: ReportContents, *, page: bool) -> str:
    """A whole document, or a fragment whose styles reach nothing around it."""
    jinja = import_optional("jinja2")
    environment = jinja.Environment(
        loader=jinja.PackageLoader(__package__, "page"),
        autoescape=True,
        undefined=jinja.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["text"] = printable
    with ExitStack() as stack:
        # Thumbnails read samples again, which must not advance the dataset's random generators.
        for previews in report._previews.values():
            stack.enter_context(previews.context.pipeline.preserved_state())
        findings = []
        for finding in report.findings[:_PAGE_FINDINGS]:
            examples = []
            for row, file, seen in finding._examples():
                thumbnails = report._previews[finding.split].thumbnails(finding, row)
                examples.append((row, file, seen, thumbnails))
            findings.append((finding, examples))
        figures = _figures(report, next(iter(report._previews.values())))
    html: str = environment.get_template("report.html").render(
        page=page,
        report=report,
        findings=findings,
        skipped=report.skipped[:_PAGE_SKIPPED],
        fields=report.fields[:_PAGE_FIELDS],
        costs=cost_rows(report.costs),
        figures=figures,
    )
    return html


class _DrawnBatch(NamedTuple):
    name: str
    padding: float
    tiles: list[tuple[list[int], str | None]]
    """Each sample's size and thumbnail."""
    padded_size: list[int]


def _figures(report: ReportContents, previews: Previews) -> dict[str, object] | None:
    """The charts of the main field, if its size varies."""
    charted = previews.charted_field()
    if charted is None or not len(charted.valid_rows):
        return None
    sizes = charted.sizes(charted.valid_rows)
    if (sizes == sizes[0]).all():
        return None
    has_two_axes = sizes.shape[1] == 2
    is_image = has_two_axes and charted.field.role == "image"
    names = ["height", "width"] if is_image else [f"axis {axis}" for axis in charted.axes]
    buckets = charted.buckets()

    batches = []
    for name, (rows, padding) in charted.typical_batches().items():
        batch_sizes = charted.sizes(rows)
        tiles = []
        for row, size in zip(rows.tolist(), batch_sizes.tolist()):
            tiles.append((size, previews.thumbnail(row, charted.field.path) if is_image else None))
        batches.append(_DrawnBatch(name, padding, tiles, batch_sizes.max(axis=0).clip(min=1).tolist()))

    figures: dict[str, object] = {
        "field": charted.field.name,
        "names": names,
        "buckets": BUCKETS,
        "count": len(sizes),
        "map": None,
        "batches": batches,
        "longest": np.max([batch.padded_size for batch in batches], axis=0).tolist(),
    }
    if has_two_axes:
        figures["map"] = size_map(sizes, charted.odd_sizes(_example_rows(report)), buckets)
        figures["commonest"] = commonest_sizes(sizes)
        # The map shows the buckets, so lines across the histograms would only crowd them.
        edges = []
    else:
        edges = [shape[0] for shape in buckets]
    figures["histograms"] = [histogram(lengths, edges) for lengths in sizes.T]
    return figures


def _example_rows(report: ReportContents) -> Array:
    """The first samples of each error or warning that concerns a minority."""
    rows: list[int] = []
    for finding in report.findings:
        if finding.severity != "note" and 2 * len(finding.indices) <= report.read:
            rows += finding.indices[:MOST_EXAMPLES]
    return np.array(rows, np.int64)
