"""_results."""

from anybatch._doctor._results._cost import Cost, cost_rows, planned_cost, random_cost, random_order
from anybatch._doctor._results._finding import KINDS, SEVERITIES, FieldSummary, Finding, Severity, Skipped
from anybatch._doctor._results._flaws import DatasetRemark, Flaw, SampleWithFlaws
from anybatch._doctor._results._wording import pluralize, printable, short_repr

__all__ = [
    "KINDS",
    "SEVERITIES",
    "Cost",
    "DatasetRemark",
    "FieldSummary",
    "Finding",
    "Flaw",
    "SampleWithFlaws",
    "Severity",
    "Skipped",
    "cost_rows",
    "planned_cost",
    "pluralize",
    "printable",
    "random_cost",
    "random_order",
    "short_repr",
]
