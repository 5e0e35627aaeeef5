"""Stand-ins for a loader's dataset and collator, through which every error learns the files behind it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from anybatch._loader import Fetched, as_indices
from anybatch._patching import name_files
from anybatch._sizes import read_batch


class _Read(NamedTuple):
    """One sample, on its way from the dataset to the collator."""

    dataset_index: Any
    sample: Any


class IndexedDataset:
    """Reads as the stock loader does, and keeps each index beside its sample."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> _Read:
        try:
            return _Read(index, self.dataset[index])
        except Exception as error:
            name_files(error, self.dataset, [index])
            raise

    def __getitems__(self, request: Any) -> Fetched | list[_Read]:
        if not getattr(self.dataset, "__getitems__", None):
            return [self[index] for index in request]
        indices = as_indices(request)
        try:
            return Fetched(read_batch(self.dataset, request), indices)
        except Exception as error:
            name_files(error, self.dataset, indices or ())
            raise


@dataclass(frozen=True)
class IndexedCollate:
    """A `collate_fn` for the samples of an `IndexedDataset`, or of a stream."""

    collate: Callable[[Fetched], Any]
    dataset: Any

    def __call__(self, read: Fetched | Sequence[Any]) -> Any:
        if isinstance(read, Fetched):
            fetched = read
        elif all(isinstance(item, _Read) for item in read):
            fetched = Fetched([item.sample for item in read], [item.dataset_index for item in read])
        else:
            fetched = Fetched(read, None)
        # A copy, since a collator may sort or empty its list.
        samples = list(fetched.samples) if isinstance(fetched.samples, list) else []
        try:
            return self.collate(fetched)
        except Exception as error:
            name_files(error, self.dataset, fetched.indices or (), samples)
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
