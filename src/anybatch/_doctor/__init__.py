"""Finding out which field, which files and which transform break a batch.

`examine` takes a dataset or its files. The other names are for `_toolkits.configs`, which makes one report from
the datasets of a config, and for `anybatch run`, which names a faulty sample's files.
"""

from anybatch._doctor._checks import (
    check_failures,
    check_forms,
    check_values,
    run_checks,
    white_label_files_fix,
)
from anybatch._doctor._context import CheckContext
from anybatch._doctor._coverage import list_skipped
from anybatch._doctor._examine import USUAL_BATCH_SIZE, DoctorOptions, examine, scan_dataset, summarise_fields
from anybatch._doctor._fixes import with_fixes
from anybatch._doctor._rendering import Previews, format_table
from anybatch._doctor._report import Report
from anybatch._doctor._results import (
    KINDS,
    SEVERITIES,
    Cost,
    DatasetRemark,
    FieldSummary,
    Finding,
    Flaw,
    SampleWithFlaws,
    Severity,
    Skipped,
    cost_rows,
    planned_cost,
    pluralize,
    printable,
    random_cost,
)
from anybatch._doctor._scanning import SampleInspector, ScannedField, scan
from anybatch._doctor._sources import (
    FilePath,
    ImageFolder,
    ImageLabelPairs,
    PaddleSegList,
    files_in,
    is_path_or_shards,
    listed_files,
    read_coco_sizes,
)
from anybatch._doctor._transforms import TransformCall, TransformStep, height_and_width, trace_transforms

# TEMPORARY: the names that _toolkits.configs still uses.
Call = TransformCall
Case = CheckContext
Exhibits = Previews
ListFile = PaddleSegList
Location = FilePath
Options = DoctorOptions
Pairs = ImageLabelPairs
Remark = DatasetRemark
Sample = SampleWithFlaws
Step = TransformStep
Track = ScannedField
counted = pluralize
scanned = scan_dataset
sides = height_and_width
summarise = summarise_fields
trace = trace_transforms
what_was_skipped = list_skipped
white_files_to_one = white_label_files_fix

__all__ = [
    "KINDS",
    "SEVERITIES",
    "USUAL_BATCH_SIZE",
    "Call",
    "Case",
    "CheckContext",
    "Cost",
    "DatasetRemark",
    "DoctorOptions",
    "Exhibits",
    "FieldSummary",
    "FilePath",
    "Finding",
    "Flaw",
    "ImageFolder",
    "ImageLabelPairs",
    "ListFile",
    "Location",
    "Options",
    "PaddleSegList",
    "Pairs",
    "Previews",
    "Remark",
    "Report",
    "Sample",
    "SampleInspector",
    "SampleWithFlaws",
    "ScannedField",
    "Severity",
    "Skipped",
    "Step",
    "Track",
    "TransformCall",
    "TransformStep",
    "check_failures",
    "check_forms",
    "check_values",
    "cost_rows",
    "counted",
    "examine",
    "files_in",
    "format_table",
    "height_and_width",
    "is_path_or_shards",
    "list_skipped",
    "listed_files",
    "planned_cost",
    "pluralize",
    "printable",
    "random_cost",
    "read_coco_sizes",
    "run_checks",
    "scan",
    "scan_dataset",
    "scanned",
    "sides",
    "summarise",
    "summarise_fields",
    "trace",
    "trace_transforms",
    "what_was_skipped",
    "white_files_to_one",
    "white_label_files_fix",
    "with_fixes",
]
