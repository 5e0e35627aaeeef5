"""Reading samples from a dataset, or from its copy."""

from __future__ import annotations

import random
import sys
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from anybatch._core import Tree

_SECONDS_BETWEEN_HEARTBEATS = 0.5

_send_heartbeat: Callable[[], None] | None = None
_last_heartbeat = 0.0


class MapDataset(Protocol):
    """Anything with `len` and integer indexing."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Tree: ...


def load_sample(dataset: MapDataset, index: int, seed: int) -> Tree:
    """One sample of a copy of the dataset.

    The global generators are seeded first. All ranks then see the same sample despite a random transform, and so
    make the same plan.
    """
    seed %= 2**32
    random.seed(seed)
    np.random.seed(seed)
    torch = sys.modules.get("torch")
    if torch is not None:
        torch.default_generator.manual_seed(seed)
    sample = dataset[index]
    report_progress()
    return sample


def read_batch(dataset: MapDataset, indices: Sequence[int]) -> Tree:
    """The samples of one batch, as PyTorch's loader reads them."""
    read_many = getattr(dataset, "__getitems__", None)
    if read_many and not _gives_arrow_tables(dataset):
        return read_many(indices)
    samples = []
    for index in indices:
        samples.append(dataset[index])
        report_progress()
    return samples


def start_heartbeats(send: Callable[[], None]) -> None:
    """Have `send` called now and then while this process reads, so that a slow disk is not taken for a hang."""
    global _send_heartbeat
    _send_heartbeat = send


def report_progress() -> None:
    """Call this after each read. It does nothing unless heartbeats have been started."""
    global _last_heartbeat
    if _send_heartbeat is not None and time.monotonic() - _last_heartbeat > _SECONDS_BETWEEN_HEARTBEATS:
        _last_heartbeat = time.monotonic()
        _send_heartbeat()


def _gives_arrow_tables(dataset: object) -> bool:
    """In these formats, `__getitems__` of Datasets 5.2 raises: test_a_hugging_face_dataset_in_every_format."""
    if not type(dataset).__module__.startswith("datasets."):
        return False
    output_format = getattr(dataset, "format", None)
    return isinstance(output_format, dict) and output_format.get("type") in ("arrow", "polars")
