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
    from anybatch._sizes._copy import READ_IN_PROCESS, CannotCopy, DatasetCopy
    from anybatch._sizes._find import Reader, SizesChange, find_sizes, progress_bar
    from anybatch._sizes._headers import IMAGE_SUFFIXES, Header, is_image_path, read_header
    from anybatch._sizes._measure import (
        MINOR_SHARE,
        Axes,
        Seen,
        Survey,
        measure_sample,
        planned_size,
        shapes_in,
    )
    from anybatch._sizes._probe import PROBED, read_hints, read_spread
    from anybatch._sizes._read import MapDataset, load_sample, read_batch
    from anybatch._sizes._store import load_sizes, save_sizes

__all__ = [
    "IMAGE_SUFFIXES",
    "MINOR_SHARE",
    "PROBED",
    "READ_IN_PROCESS",
    "Axes",
    "CannotCopy",
    "DatasetCopy",
    "Header",
    "MapDataset",
    "Reader",
    "Seen",
    "SizesChange",
    "Survey",
    "find_sizes",
    "is_image_path",
    "load_sample",
    "load_sizes",
    "measure_sample",
    "planned_size",
    "progress_bar",
    "read_batch",
    "read_header",
    "read_hints",
    "read_spread",
    "save_sizes",
    "shapes_in",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "_copy": "READ_IN_PROCESS CannotCopy DatasetCopy",
            "_find": "Reader SizesChange find_sizes progress_bar",
            "_headers": "IMAGE_SUFFIXES Header is_image_path read_header",
            "_measure": "MINOR_SHARE Axes Seen Survey measure_sample planned_size shapes_in",
            "_probe": "PROBED read_hints read_spread",
            "_read": "MapDataset load_sample read_batch",
            "_store": "load_sizes save_sizes",
        },
    )
