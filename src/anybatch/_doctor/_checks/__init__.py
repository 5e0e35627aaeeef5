"""_checks."""

from anybatch._doctor._checks._forms import check_forms
from anybatch._doctor._checks._masks import white_label_files_fix
from anybatch._doctor._checks._reading import check_failures
from anybatch._doctor._checks._run import run_checks
from anybatch._doctor._checks._sizes import note_ragged
from anybatch._doctor._checks._trial import check_layouts, trial_samples
from anybatch._doctor._checks._values import check_values

__all__ = [
    "check_failures",
    "check_forms",
    "check_layouts",
    "check_values",
    "note_ragged",
    "run_checks",
    "trial_samples",
    "white_label_files_fix",
]
