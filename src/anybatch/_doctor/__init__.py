"""Finding out which field, which files and which transform break a batch.

`examine` takes a dataset or its files. The other names are for `_toolkits.configs`, which makes one report from
the datasets of a config, and for `anybatch run`, which names a faulty sample's files.
"""

from anybatch._doctor._case import Case
from anybatch._doctor._check_forms import check_forms
from anybatch._doctor._check_masks import white_files_to_one
from anybatch._doctor._check_reading import check_failures
from anybatch._doctor._check_values import check_values
from anybatch._doctor._cost import Cost, as_planned, at_random, cost_rows
from anybatch._doctor._coverage import what_was_skipped
from anybatch._doctor._examine import USUAL_BATCH_SIZE, Options, examine, run_checks, scanned, summarise
from anybatch._doctor._exhibits import Exhibits
from anybatch._doctor._finding import KINDS, SEVERITIES, Finding, Severity, printable
from anybatch._doctor._flaws import Flaw, Remark, Sample
from anybatch._doctor._inspect import Inspector
from anybatch._doctor._listing import Location
from anybatch._doctor._names import files_in, listed_files
from anybatch._doctor._open import is_location
from anybatch._doctor._pairs import ListFile, Pairs
from anybatch._doctor._pipeline import Step
from anybatch._doctor._prescribe import with_fixes
from anybatch._doctor._report import FieldSummary, Report
from anybatch._doctor._scan import scan
from anybatch._doctor._skipped import Skipped, counted
from anybatch._doctor._sources import Folder, read_coco
from anybatch._doctor._text import table
from anybatch._doctor._trace import Call, sides, trace
from anybatch._doctor._track import Track

__all__ = [
    "KINDS",
    "SEVERITIES",
    "USUAL_BATCH_SIZE",
    "Call",
    "Case",
    "Cost",
    "Exhibits",
    "FieldSummary",
    "Finding",
    "Flaw",
    "Folder",
    "Inspector",
    "ListFile",
    "Location",
    "Options",
    "Pairs",
    "Remark",
    "Report",
    "Sample",
    "Severity",
    "Skipped",
    "Step",
    "Track",
    "as_planned",
    "at_random",
    "check_failures",
    "check_forms",
    "check_values",
    "cost_rows",
    "counted",
    "examine",
    "files_in",
    "is_location",
    "listed_files",
    "printable",
    "read_coco",
    "run_checks",
    "scan",
    "scanned",
    "sides",
    "summarise",
    "table",
    "trace",
    "what_was_skipped",
    "white_files_to_one",
    "with_fixes",
]
