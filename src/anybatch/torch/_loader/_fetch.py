"""What PyTorch's iterator runs for each batch: reading the samples, and collating them.

PyTorch passes a `collate_fn` only the samples, but our collator needs their dataset indices too. So the iterator
is made from a copy of the loader, whose dataset and `collate_fn` are wrapped:

    sampler                       [4, 9]
    _DatasetWithIndices           Fetched([dataset[4], dataset[9]], indices=[4, 9])
    LoaderCollate.for_iterator    the batch, written into the memory that suits this process

`loader.dataset` and `get_worker_info().dataset` stay the user's own object.
"""

from __future__ import annotations

import copy
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any

import torch
import torch.utils.data as torch_data

from anybatch._collate import Allocator
from anybatch._core import BatchError, Tree, first_few
from anybatch._loader import Collate, CollateFn, Fetched, as_indices, call_collate_fn, find_torch_fetch
from anybatch._sizes import MapDataset, read_batch
from anybatch._transport import PickledBatch, add_note, torch_allocator
from anybatch.torch._loader._pinning import BatchToPin, will_pin

_NO_EPOCH = -1


def copy_for_iterator(
    loader: torch_data.DataLoader[Tree],
    batch_sampler: Iterable[list[int]] | None,
    stream_epoch: SharedStreamEpoch | None,
) -> torch_data.DataLoader[Tree]:
    """A copy of `loader` with the wrappers in place, and with `batch_sampler` if one is given."""
    wrapped = copy.copy(loader)
    # Not by assignment, which PyTorch's loader refuses once it has been built.
    attributes = vars(wrapped)
    if batch_sampler is not None:
        attributes["batch_sampler"] = batch_sampler
    collate = loader.collate_fn
    if not isinstance(collate, LoaderCollate) and loader.batch_sampler is not None:
        collate = LoaderCollate(collate)  # The user has replaced it since the loader was built.
    if isinstance(collate, LoaderCollate):
        attributes["collate_fn"] = partial(collate.for_iterator, pin=will_pin(loader))
        if not isinstance(loader.dataset, torch_data.IterableDataset):
            attributes["dataset"] = _DatasetWithIndices(loader.dataset)
    if stream_epoch is not None:
        attributes["dataset"] = _StreamWithEpoch(loader.dataset, stream_epoch)
    attributes["worker_init_fn"] = partial(_start_worker, loader.worker_init_fn)
    return wrapped


def _start_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    """Put the user's own dataset into `get_worker_info()`, and then run their `worker_init_fn`."""
    info = torch_data.get_worker_info()
    if info is not None and isinstance(info.dataset, (_DatasetWithIndices, _StreamWithEpoch)):
        object.__setattr__(info, "dataset", info.dataset.dataset)
    main_process = multiprocessing.parent_process()
    if main_process is not None and main_process.pid != os.getppid():
        threading.Thread(target=_exit_after, args=(main_process,), name="anybatch-watch", daemon=True).start()
    if worker_init_fn is not None:
        worker_init_fn(worker)


def _exit_after(main_process: BaseProcess) -> None:
    """End this worker once the main process is killed.

    PyTorch 2.14 watches only the worker's parent. Under forkserver that is the server, which outlives the main
    process for as long as its workers do: test_workers_of_a_forkserver_end_with_a_killed_job.
    """
    main_process.join()
    os._exit(0)


class _DatasetWithIndices:
    """Reads a dataset just as PyTorch's fetcher does, and keeps the indices beside the samples."""

    def __init__(self, dataset: Any) -> None:
        self.dataset: MapDataset = dataset

    def __getitem__(self, request: Any) -> Fetched:
        """With `batch_size=None`, the dataset is given whatever the sampler yields."""
        return Fetched(self.dataset[request], as_indices(request))

    def __getitems__(self, request: list[int]) -> Fetched:
        indices = as_indices(request)
        try:
            return Fetched(read_batch(self.dataset, request), indices)
        except StopIteration as error:
            raise BatchError(
                f"The dataset raised StopIteration on one of the indices {first_few(indices or (), 16)}, "
                "which would end the epoch."
            ) from error


@dataclass(frozen=True)
class LoaderCollate:
    """`loader.collate_fn`: our collator or the user's function, with its context and its way out of a worker.

    A trainer that builds a new loader from the parts of ours takes this object along, and so keeps both.
    """

    collate: CollateFn

    def __call__(self, samples: Tree) -> Tree:
        """Such a loader calls this. Ours calls `for_iterator`."""
        fetch = find_torch_fetch(self)
        # Only PyTorch's fetcher sends its result straight to the queue. A wrapper needs the batch itself.
        if fetch is None or not fetch.direct:
            return self.collate(samples)
        if not isinstance(samples, Fetched):
            samples = Fetched(samples, fetch.indices)
        return self.for_iterator(samples, pin=False)

    def for_iterator(self, samples: Fetched | Tree, *, pin: bool) -> Tree:
        """The batch as PyTorch's iterator is to take it. `pin` says that the iterator will pin it."""
        fetched = samples if isinstance(samples, Fetched) else Fetched(samples, None)
        new_allocator = partial(torch_allocator, pin=pin)
        if isinstance(self.collate, Collate):
            batch = call_collate_fn(self.collate, fetched, new_allocator)
        else:
            batch = self._call_users_function(fetched, new_allocator)
        return BatchToPin(batch) if pin else batch

    def _call_users_function(self, fetched: Fetched, new_allocator: Callable[[], Allocator]) -> Tree:
        try:
            batch = call_collate_fn(self.collate, fetched, new_allocator)
        except StopIteration as error:
            raise BatchError(
                f"collate_fn raised StopIteration on {fetched.describe()}, which would end the epoch."
            ) from error
        except Exception as error:
            if fetched.indices is not None:
                add_note(error, f"The batch held {fetched.describe()}, in that order.")
            raise
        if torch_data.get_worker_info() is None:
            return batch
        try:
            return PickledBatch(batch)
        except Exception as error:
            raise BatchError(
                f"What collate_fn returned for {fetched.describe()} cannot be pickled, so it cannot leave the "
                f"worker: {error}"
            ) from error


class SharedStreamEpoch:
    """The epoch of an iterable dataset, in shared memory. Persistent workers set it on their own copies."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._shared = torch.tensor(_NO_EPOCH).share_memory_()
        self._epoch_of_this_copy = _NO_EPOCH

    def publish(self, epoch: int | None) -> None:
        """Call this in the main process, whose own copy has the epoch already."""
        self._epoch_of_this_copy = _NO_EPOCH if epoch is None else epoch
        self._shared.fill_(self._epoch_of_this_copy)

    def follow(self) -> None:
        """Call this in a worker, before each pass."""
        epoch = int(self._shared)
        if epoch != self._epoch_of_this_copy:
            self._epoch_of_this_copy = epoch
            self._stream.set_epoch(epoch)


class _StreamWithEpoch(torch_data.IterableDataset[Tree]):
    def __init__(self, dataset: Any, epoch: SharedStreamEpoch) -> None:
        self.dataset: Iterable[Tree] = dataset
        self._epoch = epoch

    def __iter__(self) -> Iterator[Tree]:
        self._epoch.follow()
        return iter(self.dataset)
