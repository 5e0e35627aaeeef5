"""Learning dtypes and empty shapes from a few samples, before the first batch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from anybatch._collate import Collator, Hint, learn, options_of, rehearse
from anybatch._core import Path
from anybatch._sizes._copy import CannotCopy, DatasetCopy, load_sample

AnyCollator = TypeVar("AnyCollator", bound=Collator)

PROBED = 8


def probe(
    copy: DatasetCopy, collator: AnyCollator, *, count: int = PROBED, mixed: bool = False
) -> AnyCollator:
    """A collator that has seen `count` samples of a map-style dataset.

    `mixed` says that any two samples may share a batch, so that a fault among these is raised now.
    If no sample can be read, the collator asks for `dtype=` where it would have needed one.
    """
    if not count or not hasattr(copy.dataset, "__len__"):
        return collator
    try:
        hints = copy.call(_learn_hints, Collator(**options_of(collator)), count, mixed)
    except CannotCopy:
        hints = None
    if hints is None:
        return replace(collator, _probe_failed=True)
    return replace(collator, _hints=hints)


def read_spread(dataset: Any, count: int) -> dict[int, Any]:
    """Evenly spaced samples of a copy, by index. One that cannot be read is left for the loader to report."""
    found = {}
    length = _length(dataset)
    count = min(count, length)
    for step in range(count):
        index = step * (length - 1) // max(count - 1, 1)
        try:
            found[index] = load_sample(dataset, index, seed=index)
        except Exception as error:
            if "CUDA" in str(error):
                raise CannotCopy(str(error)) from error
    return found


def _length(dataset: Any) -> int:
    try:
        return len(dataset)
    except Exception:
        # Paddle's base class has a `__len__` that only raises.
        return 0


def _learn_hints(dataset: Any, collator: Collator, count: int, mixed: bool) -> Mapping[Path, Hint] | None:
    found = read_spread(dataset, count)
    if not found:
        return None if _length(dataset) else {}
    samples = list(found.values())
    collator = learn(collator, samples)
    if mixed:
        rehearse(collator, samples, list(found))
    return collator._hints
