"""The files behind a sample, where the dataset lists them or the sample tells."""

from __future__ import annotations

import os
import re
from bisect import bisect_right
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from anybatch._collate import named
from anybatch._core import leaves
from anybatch._doctor._sources._base import FileDataset
from anybatch._sizes import is_image_path

_FILE = re.compile(r"[^\n]{1,400}\.[A-Za-z][A-Za-z0-9]{1,4}")


def annotations_of(dataset: Any) -> Any:
    """The COCO index of a dataset or of the one that it wraps, or None."""
    coco = dataset_attribute(dataset, "coco")
    return coco if hasattr(coco, "imgs") and hasattr(coco, "anns") else None


def dataset_attribute(dataset: Any, name: str) -> Any:
    """An attribute of the dataset or, for a subset, of the whole."""
    while not hasattr(dataset, name) and hasattr(dataset, "indices") and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    return getattr(dataset, name, None)


def _owner(dataset: Any, index: int) -> tuple[Any, int]:
    """The dataset that a subset or a concatenation reads this sample from, and its index there."""
    if hasattr(dataset, "dataset") and hasattr(dataset, "indices"):
        return _owner(dataset.dataset, int(dataset.indices[index]))
    if hasattr(dataset, "datasets") and hasattr(dataset, "cumulative_sizes"):
        part = bisect_right(dataset.cumulative_sizes, index)
        return _owner(dataset.datasets[part], index - ([0, *dataset.cumulative_sizes])[part])
    return dataset, index


def size_on_record(dataset: Any, index: int) -> tuple[int, int] | None:
    """The height and width that a COCO dataset's file states for a sample."""
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        dataset, index = _owner(dataset, index)
        record = dataset.coco.imgs[dataset.ids[index]]
        return int(record["height"]), int(record["width"])
    return None


def listed_files(dataset: Any, index: int) -> list[str]:
    """The image's file first and the label's last, as datasets list them."""
    if isinstance(dataset, FileDataset):
        return dataset.files(index)
    dataset, index = _owner(dataset, index)
    with suppress(AttributeError, LookupError, TypeError):
        return [os.path.join(dataset.root, dataset.coco.imgs[dataset.ids[index]]["file_name"])]
    files, length = [], length_of(dataset)
    for entries in _labels_last(getattr(dataset, "__dict__", {})):
        if isinstance(entries, (list, tuple)) and len(entries) == length:
            entry = entries[index]
            parts = _labels_last(entry) if isinstance(entry, Mapping) else entry
            files += [*filter(_is_file, parts if isinstance(entry, (Mapping, list, tuple)) else [entry])]
    inner = getattr(dataset, "__dict__", {}).get("dataset")
    if not files and length_of(inner) == length is not None:
        return listed_files(inner, index)
    return list(dict.fromkeys(map(os.fspath, files)))


def find_on_disk(dataset: Any, index: int, files: list[str]) -> list[str]:
    """The image files among `files`. A bare name is looked for in each folder that the dataset holds."""
    found = []
    for file in filter(is_image_path, files):
        if os.path.isfile(file):
            found.append(file)
            continue
        for folder in _labels_last(getattr(_owner(dataset, index)[0], "__dict__", {})):
            if isinstance(folder, (str, os.PathLike)) and os.path.isfile(
                inside := os.path.join(folder, file)
            ):
                found.append(inside)
    return list(dict.fromkeys(found))


def _labels_last(values: Mapping[Any, Any]) -> list[Any]:
    keys = sorted(values, key=lambda key: named((key,)) == "label")
    return [values[key] for key in keys]


def files_in(sample: Any) -> list[str]:
    """File names among a sample's values, and those that its pictures were opened from."""
    values = (getattr(value, "filename", value) for _, value in leaves(sample))
    return [os.fspath(value) for value in values if _is_file(value)]


def _is_file(value: Any) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and bool(_FILE.fullmatch(value)))


def is_stream(dataset: Any) -> bool:
    if not hasattr(dataset, "__getitem__") and not hasattr(dataset, "__iter__"):
        raise TypeError(
            "The doctor takes a dataset that can be indexed or iterated, or the path of its files; "
            f"got {type(dataset).__name__}."
        )
    bases = [base.__name__ for base in type(dataset).__mro__]
    if "DataLoader" in bases:
        raise TypeError(
            "The doctor reads samples, not batches. Pass the loader's dataset:\n  ab.doctor(loader.dataset)"
        )
    iterable = hasattr(dataset, "__iter__") and length_of(dataset) is None
    return iterable or "IterableDataset" in bases or not hasattr(dataset, "__getitem__")


def length_of(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError, RuntimeError):
        return None


def shallow_copy(dataset: Any) -> Any:
    """A shallow copy to read from, so that a file opened on first use is not inherited by the workers."""
    kind: Any = type(dataset)
    # A copy with a finaliser would close what the original still uses.
    if kind.__new__ is not object.__new__ or hasattr(kind, "__del__") or not hasattr(dataset, "__dict__"):
        return dataset
    if any(getattr(base, "__slots__", ()) for base in kind.__mro__):
        return dataset
    copy = object.__new__(kind)
    vars(copy).update(vars(dataset))
    if "dataset" in vars(copy):
        vars(copy)["dataset"] = shallow_copy(copy.dataset)
    if isinstance(vars(copy).get("datasets"), list):
        vars(copy)["datasets"] = [shallow_copy(part) for part in copy.datasets]
    return copy
