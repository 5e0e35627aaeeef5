"""The report as plain text, short enough to paste into a bug report however large the dataset is."""

from __future__ import annotations

from collections.abc import Sequence
from textwrap import wrap

from anybatch._doctor._rendering._contents import ReportContents
from anybatch._doctor._results import Finding, cost_rows, printable

MOST_FINDINGS = 12
MOST_FIELDS = 24
MOST_SKIPPED = 12
_WIDTH = 100


def render_text(report: ReportContents) -> str:
    parts = [[f"anybatch doctor: {report.name}", *wrap(f"{report._coverage()} {report._verdict()}.", _WIDTH)]]
    parts += [_finding(finding, report.loader) for finding in report.findings[:MOST_FINDINGS]]
    if (rest := len(report.findings) - MOST_FINDINGS) > 0:
        parts.append([f"{rest:,} more findings are in report.findings and in the JSON."])
    parts.append(_account(report))
    fields = [(str(f.path) or "(sample)", f.type, f._shape, f._partners) for f in report.fields[:MOST_FIELDS]]
    if fields:
        parts.append(
            format_table([("field", "type", "shape", "varies with" * any(f[3] for f in fields)), *fields])
        )
    if (rest := len(report.fields) - MOST_FIELDS) > 0:
        parts[-1].append(f"and {rest:,} more fields")
    if report.costs:
        parts.append(format_table(cost_rows(report.costs), right=(1, 2, 3, 5)))
    if report.loader:
        parts.append([f"{report._loader_title}:", "", *report.loader.split("\n")])
    return "\n\n".join("\n".join(map(printable, lines)) for lines in parts)


def _account(report: ReportContents) -> list[str]:
    """What was checked and what was not. A line that holds a call is not wrapped, so that it can be pasted."""
    lines = wrap(
        f"Checked: {'; '.join(report.checked)}.",
        _WIDTH,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    if report.skipped:
        lines.append("Not checked:")
    for skipped in report.skipped[:MOST_SKIPPED]:
        if "ab.doctor(" in skipped.message:
            lines.append(f"  - {skipped.message}")
        else:
            first, *others = _paragraph(skipped.message, _WIDTH - 4)
            lines += [f"  - {first}", *(f"    {line}" for line in others)]
    if (rest := len(report.skipped) - MOST_SKIPPED) > 0:
        lines.append(f"  - {rest:,} more things, which are in report.skipped and in the JSON.")
    return lines


def format_table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    """Aligned lines. A column with nothing in it takes no room."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    padded = (
        [
            (cell.rjust if position in right else cell.ljust)(width)
            for position, (cell, width) in enumerate(zip(row, widths))
            if width
        ]
        for row in cells
    )
    return ["  ".join(row).rstrip() for row in padded]


def _paragraph(text: str, width: int = _WIDTH - 2) -> list[str]:
    return wrap(printable(text), width, break_long_words=False, break_on_hyphens=False)


def _finding(finding: Finding, loader: str) -> list[str]:
    examples = [(f"index {index}", file, seen) for index, file, seen in finding._examples()]
    body = [*_paragraph(finding.message), *(f"  {line}" for line in format_table(examples))]
    if rest := len(finding.indices) - len(examples):
        body.append(f"  and {rest:,} more")
    body += [*finding.details, *_paragraph(f"Fix: {finding.advice}")]
    if finding.fix not in ("", loader):
        body += [f"  {line}" for line in finding.fix.split("\n")]
    title = f"{finding.severity.upper()} [{finding.kind}] {finding.path}".rstrip()
    if finding.split:
        title += f" in {finding.split}"
    return [line.rstrip() for line in (title, *(f"  {line}" for line in body))]
