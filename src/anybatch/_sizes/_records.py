"""Image sizes that a dataset has on record, in COCO annotations or file headers.

These are only guesses at what the dataset returns. The caller checks them against real samples.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from anybatch._core import Array
from anybatch._sizes._fork import report_progress
from anybatch._sizes._headers import is_image_path, read_header
from anybatch.geometry import Resize

_CHUNK = 256
_READERS = 8


def stored_sizes(dataset: Any, indices: Array) -> Array | None:
    """`[n, 2, 2]`: each image's height and width as stored and when turned upright, after known resizes."""
    if hasattr(dataset, "dataset") and hasattr(dataset, "indices"):
        inner = [int(dataset.indices[index]) for index in indices.tolist()]
        return stored_sizes(dataset.dataset, np.array(inner))
    if hasattr(dataset, "datasets") and hasattr(dataset, "cumulative_sizes"):
        return _concatenated(dataset, indices)
    sizes = _annotated(dataset, indices)
    sizes = _from_headers(dataset, indices) if sizes is None else sizes
    if sizes is None or sizes.min() < 1:
        return None
    transforms = (getattr(dataset, name, None) for name in ("transform", "transforms"))
    for resize in _resizes(next((found for found in transforms if found is not None), None)):
        sizes = resize(sizes.reshape(-1, 2)).reshape(sizes.shape)
    return sizes


def _concatenated(dataset: Any, indices: Array) -> Array | None:
    sizes = np.empty((len(indices), 2, 2), np.int64)
    for part, end in zip(dataset.datasets, dataset.cumulative_sizes):
        inside = (end - len(part) <= indices) & (indices < end)
        if inside.any():
            if (found := stored_sizes(part, indices[inside] - (end - len(part)))) is None:
                return None
            sizes[inside] = found
    return sizes


def _annotated(dataset: Any, indices: Array) -> Array | None:
    try:
        images, ids = dataset.coco.imgs, dataset.ids
        records = [images[ids[index]] for index in indices.tolist()]
        return np.array([[(record["height"], record["width"])] * 2 for record in records], np.int64)
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


def _from_headers(dataset: Any, indices: Array) -> Array | None:
    """From any attribute that lists one image path a sample, alone or first in a tuple as in ImageFolder."""
    lists = (value for value in getattr(dataset, "__dict__", {}).values() if isinstance(value, (list, tuple)))
    entries = next((e for e in lists if len(e) == len(dataset) and is_image_path(_path(e[0]))), None)
    if entries is None:
        return None

    def read(chunk: Array) -> list[Any]:
        headers = (read_header(_path(entries[index])) for index in chunk.tolist())
        return [((header.height, header.width), header.upright) for header in headers]

    # Threads, since the time goes on waiting for the disk or the network.
    readers = ThreadPoolExecutor(_READERS)
    sizes = []
    try:
        for found in readers.map(read, np.array_split(indices, -(-len(indices) // _CHUNK))):
            sizes.append(np.array(found, np.int64))
            report_progress()
    except Exception:
        # The dataset may find or decode its files in some way of its own; loading them will tell.
        return None
    finally:
        readers.shutdown(cancel_futures=True)
    return np.concatenate(sizes)


def _path(entry: Any) -> Any:
    return entry[0] if isinstance(entry, (list, tuple)) and entry else entry


def _resizes(transform: Any) -> Iterator[Callable[[Array], Array]]:
    """The size rules in a transform, a list of them, or a `Compose`."""
    if isinstance(transform, Resize):
        yield transform.output_size
    elif type(transform).__name__ == "Resize" and type(transform).__module__.startswith("torchvision."):
        yield lambda sizes: _torchvision_resize(sizes, transform.size, transform.max_size)
    elif isinstance(steps := getattr(transform, "transforms", transform), (list, tuple)):
        for step in steps:
            yield from _resizes(step)


def _torchvision_resize(sizes: Array, size: int | Sequence[int] | None, most: int | None) -> Array:
    if np.size(size) == 2:  # type: ignore[arg-type]
        return np.broadcast_to(np.array(size), sizes.shape)
    short, long = sizes.min(axis=1), sizes.max(axis=1)
    if size is None:
        new_short, new_long = most * short // long, np.full_like(long, most)
    else:
        new_short = np.full_like(short, np.ravel(size)[0])
        new_long = new_short * long // short
        if most is not None:
            new_short = np.where(new_long > most, most * new_short // new_long, new_short)
            new_long = np.minimum(new_long, most)
    resized: Array = np.where(sizes == long[:, None], new_long[:, None], new_short[:, None])
    return resized
