"""The list of checks."""

from __future__ import annotations

from anybatch._doctor._checks._boxes import check_boxes
from anybatch._doctor._checks._forms import check_forms
from anybatch._doctor._checks._masks import check_masks
from anybatch._doctor._checks._order import check_axis_order, check_lists_of_samples
from anybatch._doctor._checks._pairs import check_counts, check_labels, check_volumes
from anybatch._doctor._checks._reading import check_failures, check_gaps, check_structure
from anybatch._doctor._checks._records import check_records
from anybatch._doctor._checks._rotation import check_rotation
from anybatch._doctor._checks._sizes import check_sizes
from anybatch._doctor._checks._values import check_values
from anybatch._doctor._context import CheckContext

_CHECKS = (
    check_failures,
    check_records,
    check_lists_of_samples,
    check_structure,
    check_gaps,
    check_axis_order,
    check_forms,
    check_labels,
    check_volumes,
    check_rotation,
    check_counts,
    check_values,
    check_masks,
    check_boxes,
    check_sizes,
)
"""In the order in which they run.

A check may flag samples as faulty or keep a field, and later checks then ignore those. So the checks of structure
and type come first, and `check_sizes`, which explains whatever still varies, comes last.
"""


def run_checks(context: CheckContext) -> None:
    for check in _CHECKS:
        check(context)
