"""Measuring the sizes of a dataset's samples, without its program noticing, and storing them.

    _probe     reads a few samples, to infer dtypes and empty shapes
    _find      finds the sizes of all samples: the public `find_sizes`
    _records   guesses them from COCO annotations, or from the image headers that `_headers` reads
    _measure   takes the shapes of loaded samples, and chooses the fields and axes to plan over
    _store     saves and loads a table of sizes

All of those read a copy of the dataset:

    _copy      runs functions on the copy, which is one of:
    _fork      a forked process, which `_isolate` cuts off from its parent's files and shared memory
    _clone     a copy by pickling, in this process
    _read      reads samples, from the copy or from the dataset itself
"""

from typing import TYPE_CHECKING

from anybatch._core import lazy_exports

if TYPE_CHECKING:
    from anybatch._sizes._copy import READ_IN_PROCESS, CannotCopyError, DatasetCopy
    from anybatch._sizes._find import SizeFinder, SizesChangeError, find_sizes, progress_bar
    from anybatch._sizes._headers import IMAGE_SUFFIXES, ImageHeader, is_image_path, read_header
    from anybatch._sizes._measure import (
        MINOR_SHARE,
        Axes,
        MeasuredField,
        ShapeSurvey,
        measure_sample,
        measure_shapes,
        planned_size,
    )
    from anybatch._sizes._probe import PROBE_SAMPLE_COUNT, read_evenly_spaced, read_hints
    from anybatch._sizes._read import MapDataset, load_sample, read_batch
    from anybatch._sizes._store import load_sizes, save_sizes

__all__ = [
    "IMAGE_SUFFIXES",
    "MINOR_SHARE",
    "PROBE_SAMPLE_COUNT",
    "READ_IN_PROCESS",
    "Axes",
    "CannotCopyError",
    "DatasetCopy",
    "ImageHeader",
    "MapDataset",
    "MeasuredField",
    "ShapeSurvey",
    "SizeFinder",
    "SizesChangeError",
    "find_sizes",
    "is_image_path",
    "load_sample",
    "load_sizes",
    "measure_sample",
    "measure_shapes",
    "planned_size",
    "progress_bar",
    "read_batch",
    "read_evenly_spaced",
    "read_header",
    "read_hints",
    "save_sizes",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "_copy": "READ_IN_PROCESS CannotCopyError DatasetCopy",
            "_find": "SizeFinder SizesChangeError find_sizes progress_bar",
            "_headers": "IMAGE_SUFFIXES ImageHeader is_image_path read_header",
            "_measure": "MINOR_SHARE Axes MeasuredField ShapeSurvey measure_sample planned_size measure_shapes",
            "_probe": "PROBE_SAMPLE_COUNT read_hints read_evenly_spaced",
            "_read": "MapDataset load_sample read_batch",
            "_store": "load_sizes save_sizes",
        },
    )
