"""The doctor finds out which field, which files and which transform break a dataset's batches.

It reads the dataset once and logs each field's type and shape, never the data. Checks query that log and add
findings. A *row* is a dataset index, a *valid* sample is one that no check has flagged as faulty, and a field's
*role* is a guess of what it is: "image", "mask" or "boxes".

`_examine.examine` runs these parts in order:

    _sources     opens a path as a dataset: a folder, a COCO file, a PaddleSeg list, TFRecords, videos
    _scanning    reads every sample into a `ScanLog`, and presents each field as a `ScannedField`
    _context     `CheckContext`: what a check gets, and its `report` method
    _checks      one function for each kind of problem
    _transforms  watches the dataset's transforms run, for a check that has to name one
    _fixes       the source code in a report: `mend` functions, layouts, the loader call
    _coverage    lists what was checked and what was not
    _report      `Report`, which `_rendering` turns into text and HTML

`_results` holds the value types that all of them share, such as `Finding`.

To add a check:

1. Choose its `kind`. Add a new one to `KINDS` in `_results/_finding.py`, and to the table in `docs/doctor.md`.
   `anybatch doctor --allow` takes its choices from `KINDS`, and a test compares `KINDS` with the table.
2. Types and shapes are in the log already. If the check needs a sample's *values*, look at them during the scan:
   in `SampleInspector._array` (`_scanning/_inspect.py`) for arrays, and in `_picture` for PIL images and files.
   Call `self.log.mark(self._row, ("my-mark", path, ""), "what the sample holds")`, and add the mark to the list
   in `_scanning/_log.py`. `SampleInspector._values` gets only floats, masks, and integers that have a fill, so that
   other arrays are not copied from their device; `_on_host` makes that copy. This code runs for every sample.
   A mark's detail, which is `""` above, must have few distinct values: each costs memory and one of the few samples
   that are kept from a stream. To compare samples with one another, add a flat array to `ScanLog`, extend it in
   `ScanLog.merge`, and ignore its rows from `count` on.
3. Write `check_something(context)` in the module of `_checks` for its topic, as below. To find a mark's samples, use
   `for path, detail, rows, examples in context.log.marked("my-mark")`, and pass `seen=examples` to `report`.
   Skip a path that is not among `context.fields`.
4. Add the function to `_CHECKS` in `_checks/_run.py`. The order matters: see there. If the check reads values, name
   it in `list_checked` in `_coverage.py`, so that the report says that it ran.
5. If code can correct the samples, generate it in `_fixes/_snippets.py`, export it from `_fixes/__init__.py`, and
   pass it as `fix=`. Without one, the fix is the loader call, which skips the samples if you pass `leave_out=True`.
6. Test it in `tests/doctor`, with the helpers of `tests/doctor/support.py`: it finds the planted samples, and
   its fix works when it is run. `test_healthy.py` must still pass. Healthy data gets no warning or error, and
   some of those tests also fix the list of notes. Most of their samples are constant arrays.
7. Add a new kind to `CHANGELOG.md`, since it can change the command's exit status.

    >>> def check_single_rows(context):
    ...     for field in context.arrays:
    ...         if field.role == "image":
    ...             is_flat = field.has_shape & ~context.faulty & (field.sides()[:, 0] == 1)
    ...             rows = is_flat.nonzero()[0]
    ...             if len(rows):
    ...                 message = f"{field.name} is one pixel high in {context.share(rows)}."
    ...                 context.report("size", "warning", field.path, rows, message, advice="Remove them.")
    >>> import anybatch as ab, numpy as np
    >>> dataset = [{"image": np.zeros((3, height, 32))} for height in (32, 1, 32)]
    >>> with scan_dataset(dataset, DoctorOptions(ab.Collate()), "ab.doctor(dataset)") as context:
    ...     check_single_rows(context)
    >>> context.findings[0].message, context.findings[0].indices
    ("'image' is one pixel high in 1 of 3 samples.", (1,))

To read another file format, see `_sources`.

Apart from `examine` and the public classes, the names below are for `_toolkits.configs`, which makes one report
from the datasets of a config, for `anybatch plan`, and for `anybatch run`, which names a faulty sample's files.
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
from anybatch._doctor._rendering import Previews, format_costs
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
    SizeTables,
    Skipped,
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

__all__ = [
    "KINDS",
    "SEVERITIES",
    "USUAL_BATCH_SIZE",
    "CheckContext",
    "Cost",
    "DatasetRemark",
    "DoctorOptions",
    "FieldSummary",
    "FilePath",
    "Finding",
    "Flaw",
    "ImageFolder",
    "ImageLabelPairs",
    "PaddleSegList",
    "Previews",
    "Report",
    "SampleInspector",
    "SampleWithFlaws",
    "ScannedField",
    "Severity",
    "SizeTables",
    "Skipped",
    "TransformCall",
    "TransformStep",
    "check_failures",
    "check_forms",
    "check_values",
    "examine",
    "files_in",
    "format_costs",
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
    "summarise_fields",
    "trace_transforms",
    "white_label_files_fix",
    "with_fixes",
]
