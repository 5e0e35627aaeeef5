"""How our loader tells its collator the dataset indices: its workers read through a stand-in for the dataset.

`loader.dataset` and `get_worker_info().dataset` stay the user's own object. Only PyTorch's iterator sees the
stand-ins, through the copy of the loader that `with_stand_ins` makes for it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
import torch.utils.data as stock

from anybatch._core import BatchError, first_few
from anybatch._loader import Fetched, as_indices
from anybatch._sizes import read_batch
from anybatch.torch._loader_collate import LoaderCollate
from anybatch.torch._loader_pinning import will_pin


def with_stand_ins(
    loader: stock.DataLoader[Any], batches: Iterable[list[int]] | None, epoch: StreamEpoch | None
) -> stock.DataLoader[Any]:
    """A copy of `loader` to make an iterator from. `batches` takes the place of a batch sampler of ours."""
    twin = copy.copy(loader)
    # Not by assignment, which the stock loader refuses once it has been built.
    changes = vars(twin)
    if batches is not None:
        changes["batch_sampler"] = batches
    collate = loader.collate_fn
    if not isinstance(collate, LoaderCollate) and loader.batch_sampler is not None:
        collate = LoaderCollate(collate)  # It has been replaced since the loader was built.
    if isinstance(collate, LoaderCollate):
        changes["collate_fn"] = partial(collate.for_queue, pin=will_pin(loader))
        if not isinstance(loader.dataset, stock.IterableDataset):
            changes["dataset"] = _Indexed(loader.dataset)
    if epoch is not None:
        changes["dataset"] = _FollowsEpoch(loader.dataset, epoch)
    if twin.dataset is not loader.dataset:
        changes["worker_init_fn"] = partial(_start_worker, loader.worker_init_fn)
    return twin


def _start_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    info: Any = stock.get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if worker_init_fn is not None:
        worker_init_fn(worker)


class _Indexed:
    """Reads a dataset just as PyTorch's fetcher does, and keeps the indices beside the samples."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, request: Any) -> Fetched:
        return Fetched(self.dataset[request], as_indices(request))

    def __getitems__(self, request: Any) -> Fetched:
        dataset, indices = self.dataset, as_indices(request)
        try:
            return Fetched(read_batch(dataset, request), indices)
        except StopIteration as error:
            raise BatchError(
                f"The dataset raised StopIteration on one of the indices {first_few(indices or (), 16)}, "
                "which would end the epoch."
            ) from error


class StreamEpoch:
    """The epoch that a stream was last told, in memory that persistent workers share."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._shared = torch.tensor(-1).share_memory_()
        self._told = -1

    def publish(self, epoch: int | None) -> None:
        """In the main process, whose own stream has been told already."""
        self._told = -1 if epoch is None else epoch
        self._shared.fill_(self._told)

    def follow(self) -> None:
        """In a worker, before each pass."""
        epoch = int(self._shared)
        if epoch != self._told:
            self._told = epoch
            self._stream.set_epoch(epoch)


class _FollowsEpoch(stock.IterableDataset[Any]):
    def __init__(self, dataset: Any, epoch: StreamEpoch) -> None:
        self.dataset, self._epoch = dataset, epoch

    def __iter__(self) -> Iterator[Any]:
        self._epoch.follow()
        samples: Iterator[Any] = iter(self.dataset)
        return samples
