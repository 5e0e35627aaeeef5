"""What the doctor can learn about a user's dataset object without reading a sample.

No interface says which file a sample comes from. But most datasets keep a list of names with one entry a sample,
or a pycocotools index, and those can be found among their attributes:

    >>> class Photos:
    ...     def __init__(self):
    ...         self.masks, self.files = ["a.png", "b.png"], ["a.jpg", "b.jpg"]
    ...     def __len__(self):
    ...         return 2
    >>> listed_files(Photos(), 1)
    ['b.jpg', 'b.png']

Subsets and concatenations are followed to the dataset that holds the sample.
"""

from __future__ import annotations

import os
import re
from bisect import bisect_right
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

from anybatch._collate import role_from_key
from anybatch._core import Tree, leaves
from anybatch._doctor._sources._base import FileDataset
from anybatch._doctor._sources._coco_annotations import ImageSize
from anybatch._sizes import is_image_path

_FILE_NAME = re.compile(r"[^\n]{1,400}\.[A-Za-z][A-Za-z0-9]{1,4}")


class CocoIndex(Protocol):
    """The part of `pycocotools.coco.COCO` that the doctor reads: annotations and images by id."""

    anns: Mapping[object, Mapping[str, Any]]
    imgs: Mapping[object, Mapping[str, Any]]


def is_stream(dataset: object) -> bool:
    """Whether the dataset must be iterated and not indexed. What is no dataset at all raises."""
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
    if "IterableDataset" in bases or not hasattr(dataset, "__getitem__"):
        return True
    return hasattr(dataset, "__iter__") and length_of(dataset) is None


def length_of(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError, RuntimeError):
        return None


def shallow_copy(dataset: object) -> object:
    """A copy to read from, so that the dataset's counters stay as they are, and it opens no file on first use.

    Workers would inherit such a file. A dataset that cannot be copied safely is returned as it is.
    """
    dataset_class: Any = type(dataset)
    if dataset_class.__new__ is not object.__new__ or not hasattr(dataset, "__dict__"):
        return dataset
    has_slots = any(getattr(base, "__slots__", ()) for base in dataset_class.__mro__)
    # A copy with a finaliser would close what the original still uses.
    if has_slots or hasattr(dataset_class, "__del__"):
        return dataset
    copy = object.__new__(dataset_class)
    attributes = vars(copy)
    attributes.update(vars(dataset))
    if "dataset" in attributes:
        attributes["dataset"] = shallow_copy(copy.dataset)
    if isinstance(attributes.get("datasets"), list):
        attributes["datasets"] = [shallow_copy(part) for part in copy.datasets]
    return copy


def dataset_attribute(dataset: object, name: str) -> Any:
    """An attribute of the dataset or, for a subset, of the whole. None if there is none."""
    while not hasattr(dataset, name) and hasattr(dataset, "indices") and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    return getattr(dataset, name, None)


def annotations_of(dataset: object) -> CocoIndex | None:
    """The COCO index of a dataset or of the one that it wraps."""
    coco: CocoIndex = dataset_attribute(dataset, "coco")
    return coco if hasattr(coco, "imgs") and hasattr(coco, "anns") else None


def size_on_record(dataset: object, index: int) -> ImageSize | None:
    """The height and width that a COCO dataset's file states for a sample."""
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        owner, index = _owner(dataset, index)
        record = owner.coco.imgs[owner.ids[index]]
        return int(record["height"]), int(record["width"])
    return None


def listed_files(dataset: object, index: int) -> list[str]:
    """The files that a dataset lists for a sample: the image's first, and the label's last."""
    if isinstance(dataset, FileDataset):
        return dataset.files(index)
    owner, index = _owner(dataset, index)
    with suppress(AttributeError, LookupError, TypeError):
        return [os.path.join(owner.root, owner.coco.imgs[owner.ids[index]]["file_name"])]

    attributes = getattr(owner, "__dict__", {})
    length = length_of(owner)
    files = []
    for entries in _labels_last(attributes):
        if isinstance(entries, (list, tuple)) and len(entries) == length:
            files += _file_names(entries[index])
    wrapped = attributes.get("dataset")
    if not files and length is not None and length_of(wrapped) == length:
        return listed_files(wrapped, index)
    return list(dict.fromkeys(files))


def files_in(sample: Tree) -> list[str]:
    """File names among a sample's values, and those that its PIL images were opened from."""
    return _file_names([getattr(value, "filename", value) for _, value in leaves(sample)])


def find_on_disk(dataset: object, index: int, files: list[str]) -> list[str]:
    """The image files among `files`. A bare name is looked for in each folder that the dataset holds."""
    found = []
    for file in filter(is_image_path, files):
        if os.path.isfile(file):
            found.append(file)
            continue
        owner, _ = _owner(dataset, index)
        for folder in _labels_last(getattr(owner, "__dict__", {})):
            if isinstance(folder, (str, os.PathLike)):
                candidate = os.path.join(folder, file)
                if os.path.isfile(candidate):
                    found.append(candidate)
    return list(dict.fromkeys(found))


def _owner(dataset: object, index: int) -> tuple[Any, int]:
    """The dataset that a subset or a concatenation reads this sample from, and its index there."""
    if hasattr(dataset, "dataset") and hasattr(dataset, "indices"):
        return _owner(dataset.dataset, int(dataset.indices[index]))
    if hasattr(dataset, "datasets") and hasattr(dataset, "cumulative_sizes"):
        part = bisect_right(dataset.cumulative_sizes, index)
        starts = [0, *dataset.cumulative_sizes]
        return _owner(dataset.datasets[part], index - starts[part])
    return dataset, index


def _labels_last(values: Mapping[Hashable, object]) -> list[object]:
    keys = sorted(values, key=lambda key: role_from_key((key,)) == "label")
    return [values[key] for key in keys]


def _file_names(entry: object) -> list[str]:
    """The file names in one entry of a dataset's list, which may be a name, a tuple or a dict."""
    values: Sequence[object] = [entry]
    if isinstance(entry, Mapping):
        values = _labels_last(entry)
    elif isinstance(entry, (list, tuple)):
        values = entry
    names = []
    for value in values:
        if isinstance(value, os.PathLike) or (isinstance(value, str) and _FILE_NAME.fullmatch(value)):
            names.append(os.fspath(value))
    return names
