"""The checks. Each takes a `CheckContext` and calls its `report`. `anybatch._doctor` says how to add one.

_run       the list of checks, in their order
_reading   samples that cannot be read, and missing fields
_records   bad records of COCO files, TFRecords and videos; `_flaw_topics` has the wording
_order     axes in another order, and items that are lists of samples
_forms     another type, dtype or rank than the rest; `_channels` words the findings about channels
_pairs     fields that must agree, such as an image and its label
_rotation  EXIF rotations
_values    NaN, edges to missing nodes, and fills that are real classes
_masks     label masks of 0 and 255, with noise, or empty
_boxes     boxes that miss their objects
_sizes     why sizes vary; `_random_sizes` finds a random transform
_trial     last, the real collator gets a few samples
"""

from anybatch._doctor._checks._forms import check_forms
from anybatch._doctor._checks._masks import white_label_files_fix
from anybatch._doctor._checks._reading import check_failures
from anybatch._doctor._checks._run import run_checks
from anybatch._doctor._checks._sizes import note_ragged
from anybatch._doctor._checks._trial import try_collating
from anybatch._doctor._checks._values import check_values

__all__ = [
    "check_failures",
    "check_forms",
    "check_values",
    "note_ragged",
    "run_checks",
    "try_collating",
    "white_label_files_fix",
]
