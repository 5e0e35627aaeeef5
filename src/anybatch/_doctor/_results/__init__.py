"""The values that the doctor's parts pass to one another. This package imports none of those parts.

_finding  `Finding`, `Skipped` and `FieldSummary`, which are public, and the list of kinds
_cost     `Cost`, and how it is measured for random and for planned batches
_flaws    what the reader of a file format finds before any check runs
_wording  small helpers for messages
"""

from anybatch._doctor._results._cost import (
    COST_NUMBER_COLUMNS,
    Cost,
    SizeTables,
    cost_rows,
    planned_cost,
    random_cost,
    random_order,
)
from anybatch._doctor._results._finding import KINDS, SEVERITIES, FieldSummary, Finding, Severity, Skipped
from anybatch._doctor._results._flaws import DatasetRemark, Flaw, SampleWithFlaws
from anybatch._doctor._results._wording import pluralize, printable, short_repr

__all__ = [
    "COST_NUMBER_COLUMNS",
    "KINDS",
    "SEVERITIES",
    "Cost",
    "DatasetRemark",
    "FieldSummary",
    "Finding",
    "Flaw",
    "SampleWithFlaws",
    "Severity",
    "SizeTables",
    "Skipped",
    "cost_rows",
    "planned_cost",
    "pluralize",
    "printable",
    "random_cost",
    "random_order",
    "short_repr",
]
