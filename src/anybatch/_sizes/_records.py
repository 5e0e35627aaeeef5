"""Image sizes that a dataset has on record, in COCO annotations or file headers.

These are only guesses at what the dataset returns. The caller checks them against real samples.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from math import ceil
from typing import Any

import numpy as np

from anybatch._core import Array
from anybatch._sizes._headers import is_image_path, read_header
from anybatch._sizes._read import report_progress
from anybatch.geometry import Resize

_FILES_PER_TASK = 256
_THREADS = 8


def stored_sizes(dataset: Any, indices: Array) -> Array | None:
    """`[n, 2, 2]`: each image's height and width as stored and when turned upright, after known resizes."""
    if hasattr(dataset, "dataset") and hasattr(dataset, "indices"):  # A Subset.
        inner = [int(dataset.indices[index]) for index in indices.tolist()]
        return stored_sizes(dataset.dataset, np.array(inner))
    if hasattr(dataset, "datasets") and hasattr(dataset, "cumulative_sizes"):  # A ConcatDataset.
        return _concatenated(dataset, indices)
    sizes = _from_annotations(dataset, indices)
    if sizes is None:
        sizes = _from_headers(dataset, indices)
    if sizes is None or sizes.min() < 1:
        return None
    transform = getattr(dataset, "transform", None)
    if transform is None:
        transform = getattr(dataset, "transforms", None)
    for resize in _resize_functions(transform):
        sizes = resize(sizes.reshape(-1, 2)).reshape(sizes.shape)
    return sizes


def _concatenated(dataset: Any, indices: Array) -> Array | None:
    sizes = np.empty((len(indices), 2, 2), np.int64)
    for part, end in zip(dataset.datasets, dataset.cumulative_sizes):
        start = end - len(part)
        in_part = (start <= indices) & (indices < end)
        if not in_part.any():
            continue
        found = stored_sizes(part, indices[in_part] - start)
        if found is None:
            return None
        sizes[in_part] = found
    return sizes


def _from_annotations(dataset: Any, indices: Array) -> Array | None:
    try:
        images = dataset.coco.imgs
        ids = dataset.ids
        sizes = []
        for index in indices.tolist():
            record = images[ids[index]]
            size = record["height"], record["width"]
            sizes.append((size, size))  # Annotations do not say how a file is turned.
        return np.array(sizes, np.int64)
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


def _from_headers(dataset: Sized, indices: Array) -> Array | None:
    entries = _find_file_list(dataset)
    if entries is None:
        return None

    def read(chunk: Array) -> Array:
        sizes = []
        for index in chunk.tolist():
            header = read_header(_path_in(entries[index]))
            sizes.append(((header.height, header.width), header.upright))
        return np.array(sizes, np.int64)

    chunks = np.array_split(indices, ceil(len(indices) / _FILES_PER_TASK))
    # Threads, since the time goes on waiting for the disk or the network.
    readers = ThreadPoolExecutor(_THREADS)
    sizes = []
    try:
        for found in readers.map(read, chunks):
            sizes.append(found)
            report_progress()
    except Exception:
        # The dataset may find or decode its files in some way of its own; loading them will tell.
        return None
    finally:
        readers.shutdown(cancel_futures=True)
    return np.concatenate(sizes)


def _find_file_list(dataset: Sized) -> Sequence[object] | None:
    """The first attribute that lists one image file for each sample."""
    for value in getattr(dataset, "__dict__", {}).values():
        if (
            isinstance(value, (list, tuple))
            and len(value) == len(dataset)
            and is_image_path(_path_in(value[0]))
        ):
            return value
    return None


def _path_in(entry: object) -> Any:
    """An entry is a path, or a tuple that begins with one, as in ImageFolder."""
    if isinstance(entry, (list, tuple)) and entry:
        return entry[0]
    return entry


def _resize_functions(transform: Any) -> Iterator[Callable[[Array], Array]]:
    """How sizes are changed by each resize in a transform, a list of them, or a `Compose`."""
    if isinstance(transform, Resize):
        yield transform.output_size
    elif type(transform).__name__ == "Resize" and type(transform).__module__.startswith("torchvision."):
        yield lambda sizes: _torchvision_resize(sizes, transform.size, transform.max_size)
    else:
        steps = getattr(transform, "transforms", transform)
        if isinstance(steps, (list, tuple)):
            for step in steps:
                yield from _resize_functions(step)


def _torchvision_resize(sizes: Array, size: int | Sequence[int] | None, max_size: int | None) -> Array:
    """The `[n, 2]` sizes after torchvision's `Resize(size, max_size=max_size)`."""
    if size is not None and np.size(size) == 2:
        return np.broadcast_to(np.array(size), sizes.shape)
    short = sizes.min(axis=1)
    long = sizes.max(axis=1)
    if size is None:
        new_short = max_size * short // long
        new_long = np.full_like(long, max_size)
    else:
        new_short = np.full_like(short, np.ravel(size)[0])
        new_long = new_short * long // short
        if max_size is not None:
            new_short = np.where(new_long > max_size, max_size * new_short // new_long, new_short)
            new_long = np.minimum(new_long, max_size)
    resized: Array = np.where(sizes == long[:, None], new_long[:, None], new_short[:, None])
    return resized
