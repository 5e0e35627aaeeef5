"""Wrappers for a loader's dataset and collator, so that an error can name the files behind it.

A framework's loader does not tell its collator which indices it has read. So the dataset's wrapper returns each sample
together with its index, and the collator's wrapper takes the two apart again.

Our PyTorch loader has wrappers of the same kind. These also serve Paddle, and name the sample that failed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from anybatch._core import Tree
from anybatch._loader import Fetched, as_indices
from anybatch._patching import add_sample_files
from anybatch._sizes import read_batch


class _IndexedSample(NamedTuple):
    """One sample, on its way from the dataset to the collator."""

    dataset_index: int
    sample: Tree


class IndexedDataset:
    """Reads as the framework's loader does, and keeps each index beside its sample."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> _IndexedSample:
        try:
            return _IndexedSample(index, self.dataset[index])
        except Exception as error:
            add_sample_files(error, self.dataset, [index])
            raise

    def __getitems__(self, request: Any) -> Fetched | list[_IndexedSample]:
        if not getattr(self.dataset, "__getitems__", None):
            return [self[index] for index in request]
        indices = as_indices(request)
        try:
            return Fetched(read_batch(self.dataset, request), indices)
        except Exception as error:
            add_sample_files(error, self.dataset, indices or ())
            raise


@dataclass(frozen=True)
class IndexedCollate:
    """A `collate_fn` for the samples of an `IndexedDataset`, or of a stream."""

    collate: Callable[[Fetched], Tree]
    dataset: object

    def __call__(self, read: Fetched | Sequence[Tree]) -> Tree:
        if isinstance(read, Fetched):
            fetched = read
        elif all(isinstance(item, _IndexedSample) for item in read):
            fetched = Fetched([item.sample for item in read], [item.dataset_index for item in read])
        else:
            fetched = Fetched(read, None)
        # A copy, since a collator may sort or empty its list.
        samples = list(fetched.samples) if isinstance(fetched.samples, list) else []
        try:
            return self.collate(fetched)
        except Exception as error:
            add_sample_files(error, self.dataset, fetched.indices or (), samples)
            raise


@dataclass(frozen=True)
class WorkerInit:
    """Gives `get_worker_info().dataset` back to the program, and then runs its own `worker_init_fn`."""

    get_worker_info: Callable[[], Any]
    worker_init_fn: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        info = self.get_worker_info()
        if isinstance(info.dataset, IndexedDataset):
            object.__setattr__(info, "dataset", info.dataset.dataset)
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)
