"""Inferring dtypes and empty shapes from a few samples, before the first batch.

If no sample of a batch has any boxes, the batch alone cannot say that boxes are `float32 [n, 4]`. Other samples of
the dataset can, so the collator gets hints from a few of them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sized

from anybatch._collate import Collator, FieldHint, check_batchable, collator_options, with_inferred_hints
from anybatch._core import Path, Tree
from anybatch._sizes._copy import CannotCopyError, DatasetCopy
from anybatch._sizes._read import MapDataset, load_sample

PROBE_SAMPLE_COUNT = 8
"""How many samples a loader reads by default."""


def read_hints(
    copy: DatasetCopy, collator: Collator, count: int, mixed: bool
) -> Mapping[Path, FieldHint] | None:
    """What `count` samples show about each field. None if no sample can be read.

    With `mixed`, this raises the error that batching these samples together would raise.
    """
    try:
        # A plain Collator, since a subclass of the user's may not pickle.
        return copy.call(_infer_hints, Collator(**collator_options(collator)), count, mixed)
    except CannotCopyError:
        return None


def read_evenly_spaced(dataset: MapDataset, count: int) -> dict[int, Tree]:
    """Evenly spaced samples of a copy, by index. One that cannot be read is left for the loader to report."""
    found = {}
    length = _length(dataset)
    count = min(count, length)
    for step in range(count):
        index = step * (length - 1) // max(count - 1, 1)
        try:
            found[index] = load_sample(dataset, index, seed=index)
        except Exception as error:
            if "CUDA" in str(error):  # It cannot be used in a fork, so a clone is to be tried.
                raise CannotCopyError(str(error)) from error
    return found


def _length(dataset: Sized) -> int:
    try:
        return len(dataset)
    except Exception:
        # Paddle's base class has a `__len__` that only raises.
        return 0


def _infer_hints(
    dataset: MapDataset, collator: Collator, count: int, mixed: bool
) -> Mapping[Path, FieldHint] | None:
    found = read_evenly_spaced(dataset, count)
    if not found:
        is_empty = _length(dataset) == 0
        return {} if is_empty else None
    samples = list(found.values())
    collator = with_inferred_hints(collator, samples)
    if mixed:
        check_batchable(collator, samples, list(found))
    return collator._hints
