"""The report as plain text, short enough to paste into a bug report however large the dataset is."""

from __future__ import annotations

from collections.abc import Sequence
from textwrap import wrap

from anybatch._doctor._rendering._contents import ReportContents
from anybatch._doctor._results import COST_NUMBER_COLUMNS, Cost, FieldSummary, Finding, cost_rows, printable

MOST_FINDINGS = 12
MOST_FIELDS = 24
MOST_SKIPPED = 12
_WIDTH = 100


def render_text(report: ReportContents) -> str:
    summary = wrap(f"{report._coverage()} {report._verdict()}.", _WIDTH)
    sections = [[f"anybatch doctor: {report.name}", *summary]]
    for finding in report.findings[:MOST_FINDINGS]:
        sections.append(_finding_lines(finding, report.loader))
    hidden = len(report.findings) - MOST_FINDINGS
    if hidden > 0:
        sections.append([f"{hidden:,} more findings are in report.findings and in the JSON."])
    sections.append(_coverage_lines(report))
    if report.fields:
        sections.append(_field_lines(report.fields))
    if report.costs:
        sections.append(format_costs(report.costs))
    if report.loader:
        sections.append([f"{report._loader_title}:", "", *report.loader.split("\n")])
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections)


def format_costs(costs: Sequence[Cost]) -> list[str]:
    return _format_table(cost_rows(costs), right_aligned=COST_NUMBER_COLUMNS)


def _finding_lines(finding: Finding, loader: str) -> list[str]:
    examples = [(f"index {index}", file, seen) for index, file, seen in finding._examples()]
    body = _paragraph(finding.message) + _indent(_format_table(examples))
    hidden = len(finding.indices) - len(examples)
    if hidden:
        body.append(f"  and {hidden:,} more")
    body += finding.details
    body += _paragraph(f"Fix: {finding.advice}")
    if finding.fix not in ("", loader):
        body += _indent(finding.fix.split("\n"))
    title = f"{finding.severity.upper()} [{finding.kind}] {finding.path}".rstrip()
    if finding.split:
        title += f" in {finding.split}"
    return [line.rstrip() for line in (title, *_indent(body))]


def _coverage_lines(report: ReportContents) -> list[str]:
    """What was checked and what was not. A line that holds a call is not wrapped, so that it can be pasted."""
    checked = f"Checked: {'; '.join(report.checked)}."
    lines = wrap(checked, _WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    if report.skipped:
        lines.append("Not checked:")
    for skipped in report.skipped[:MOST_SKIPPED]:
        if "ab.doctor(" in skipped.message:
            lines.append(f"  - {skipped.message}")
        else:
            first, *others = _paragraph(skipped.message, _WIDTH - 4)
            lines += _indent([f"- {first}", *_indent(others)])
    hidden = len(report.skipped) - MOST_SKIPPED
    if hidden > 0:
        lines.append(f"  - {hidden:,} more things, which are in report.skipped and in the JSON.")
    return lines


def _field_lines(fields: Sequence[FieldSummary]) -> list[str]:
    shown = fields[:MOST_FIELDS]
    has_partners = any(field._partners for field in shown)
    rows = [("field", "type", "shape", "varies with" if has_partners else "")]
    for field in shown:
        rows.append((str(field.path) or "(sample)", field.type, field._shape, field._partners))
    lines = _format_table(rows)
    if len(fields) > len(shown):
        lines.append(f"and {len(fields) - len(shown):,} more fields")
    return lines


def _format_table(rows: Sequence[Sequence[str]], right_aligned: Sequence[int] = ()) -> list[str]:
    """Aligned lines. A column with nothing in it takes no room."""
    columns = []
    for position, column in enumerate(zip(*rows)):
        cells = list(map(printable, column))
        width = max(map(len, cells))
        align = str.rjust if position in right_aligned else str.ljust
        if width:
            columns.append([align(cell, width) for cell in cells])
    return ["  ".join(row).rstrip() for row in zip(*columns)]


def _paragraph(text: str, width: int = _WIDTH - 2) -> list[str]:
    return wrap(printable(text), width, break_long_words=False, break_on_hyphens=False)


def _indent(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]
