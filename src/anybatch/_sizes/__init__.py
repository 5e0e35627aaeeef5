"""Measuring the sizes of a dataset's samples, without its program noticing, and storing them."""

from typing import TYPE_CHECKING

from anybatch._core import lazy_exports

if TYPE_CHECKING:
    from anybatch._sizes._copy import READ_IT_HERE, CannotCopy, DatasetCopy, load_sample, read_batch
    from anybatch._sizes._find import Reader, SizesChange, find_sizes, progress_bar
    from anybatch._sizes._headers import IMAGE_SUFFIXES, Header, is_image_path, read_header
    from anybatch._sizes._measure import MINOR_SHARE, Axes, Seen, Survey, elements, look, shapes_in, size_of
    from anybatch._sizes._probe import PROBED, probe, read_spread
    from anybatch._sizes._store import load_sizes, save_sizes

__all__ = [
    "IMAGE_SUFFIXES",
    "MINOR_SHARE",
    "PROBED",
    "READ_IT_HERE",
    "Axes",
    "CannotCopy",
    "DatasetCopy",
    "Header",
    "Reader",
    "Seen",
    "SizesChange",
    "Survey",
    "elements",
    "find_sizes",
    "is_image_path",
    "load_sample",
    "load_sizes",
    "look",
    "probe",
    "progress_bar",
    "read_batch",
    "read_header",
    "read_spread",
    "save_sizes",
    "shapes_in",
    "size_of",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "_copy": "READ_IT_HERE CannotCopy DatasetCopy load_sample read_batch",
            "_find": "Reader SizesChange find_sizes progress_bar",
            "_headers": "IMAGE_SUFFIXES Header is_image_path read_header",
            "_measure": "MINOR_SHARE Axes Seen Survey elements look shapes_in size_of",
            "_probe": "PROBED probe read_spread",
            "_store": "load_sizes save_sizes",
        },
    )
