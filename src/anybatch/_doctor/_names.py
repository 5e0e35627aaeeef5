"""The files behind a sample, where the dataset lists them or the sample tells."""

from __future__ import annotations

import os
import re
from bisect import bisect_right
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from anybatch._doctor._scan import length_of
from anybatch._doctor._sources import Source
from anybatch._tree import leaves

_FILE = re.compile(r"[^\n]{1,400}\.[A-Za-z][A-Za-z0-9]{1,4}")


def annotations_of(dataset: Any) -> Any:
    """The COCO index of a dataset or of the one that it wraps, or None."""
    coco = inherited(dataset, "coco")
    return coco if hasattr(coco, "imgs") and hasattr(coco, "anns") else None


def inherited(dataset: Any, name: str) -> Any:
    """An attribute of the dataset or, for a subset, of the whole."""
    while not hasattr(dataset, name) and hasattr(dataset, "indices") and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    return getattr(dataset, name, None)


def listed_files(dataset: Any, index: int) -> list[str]:
    """The image's file first and the label's last, as datasets list them."""
    if isinstance(dataset, Source):
        return dataset.files(index)
    if hasattr(dataset, "dataset") and hasattr(dataset, "indices"):
        return listed_files(dataset.dataset, int(dataset.indices[index]))
    if hasattr(dataset, "datasets") and hasattr(dataset, "cumulative_sizes"):
        part = bisect_right(dataset.cumulative_sizes, index)
        return listed_files(dataset.datasets[part], index - ([0, *dataset.cumulative_sizes])[part])
    with suppress(AttributeError, LookupError, TypeError):
        return [os.path.join(dataset.root, dataset.coco.imgs[dataset.ids[index]]["file_name"])]
    files, length = [], length_of(dataset)
    attributes = getattr(dataset, "__dict__", {})
    for entries in attributes.values():
        if isinstance(entries, (list, tuple)) and len(entries) == length:
            entry = entries[index]
            parts = entry.values() if isinstance(entry, Mapping) else entry
            files += [*filter(_is_file, parts if isinstance(entry, (Mapping, list, tuple)) else [entry])]
    if not files and length_of(inner := attributes.get("dataset")) == length is not None:
        return listed_files(inner, index)
    return list(dict.fromkeys(map(os.fspath, files)))


def files_in(sample: Any) -> list[str]:
    """File names among a sample's values, and those that its pictures were opened from."""
    values = (getattr(value, "filename", value) for _, value in leaves(sample))
    return [os.fspath(value) for value in values if _is_file(value)]


def _is_file(value: Any) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and bool(_FILE.fullmatch(value)))
