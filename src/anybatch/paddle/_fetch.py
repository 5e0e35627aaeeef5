"""The loader's work in Paddle's thread or worker: read, collate, and wrap up the batch or the error."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar, NamedTuple

import numpy as np
import paddle

from anybatch._collate import ArraySpec
from anybatch._core import Array, BatchError, Path
from anybatch._loader import Collate, Fetched, Regroup, Share, call_collate_fn, private_memory
from anybatch._transport import (
    TOKEN,
    Failure,
    QueueAllocator,
    Shipment,
    add_note,
    failure_of,
    for_queue,
    in_paddle_worker,
    map_nested,
    unpack,
)


class Turn(NamedTuple):
    """Asks a worker for the next batch of its stream. Persistent workers learn the epoch from it."""

    this_pass: int
    share: Share
    stream_epoch: int | None
    """The epoch that the caller's own copy of the dataset was last told."""


class End:
    """As a request and as its answer: there are no more batches."""


class Undelivered(Failure):
    """A batch that was made but could not be opened, most often because its worker has died since."""


class Slot:
    """The place of an array in a batch: its position among those in the queue, or those in the parcel."""

    def __init__(self, position: int, queued: bool) -> None:
        self.position, self.queued = position, queued


@dataclass
class Parcel:
    """A batch with `Slot`s for its arrays. Paddle does not look inside, so nothing in it can upset Paddle."""

    skeleton: Any
    arrays: list[Array]


@dataclass
class Fetch:
    """Stands in for the dataset. An index is a request for a whole batch, and no error escapes."""

    dataset: Any
    collate: Callable[[Any], Any] | None
    batched: bool
    stream_batches: tuple[int, bool]
    """For a stream that is not regrouped: the batch size, and whether to drop a short last batch."""
    regroup: Regroup | None
    worker_init_fn: Callable[[int], None] | None
    queued: bool
    """Whether arrays go through Paddle's queue, which copies them, and moves them to the device."""
    shared_memory: bool
    stream_epoch: int | None
    """The epoch that this copy of the dataset was last told."""

    catches_errors: ClassVar[bool] = True
    """Tells a `Padded` dataset below, and `anybatch run`, that this loader needs no guard."""

    _broken: Failure | None = None
    _stream: tuple[Turn, Iterator[Fetched]] | None = None

    def start_worker(self, worker: int) -> None:
        vars(paddle.io.get_worker_info())["dataset"] = self.dataset
        threading.Thread(target=_follow, args=(os.getppid(),), daemon=True).start()
        try:
            if self.worker_init_fn is not None:
                self.worker_init_fn(worker)
        except Exception as error:
            self._broken = Failure(error)

    def __getitem__(self, request: Any) -> list[Any]:
        try:
            if self._broken is not None:
                self._broken.throw()
            found = None if isinstance(request, End) else self._read(request)
            return [End(), TOKEN] if found is None else self._send(found)
        except BaseException as error:
            return [failure_of(error), TOKEN]

    def _read(self, request: Any) -> Fetched | None:
        if isinstance(request, Turn):
            if self._stream is None or self._stream[0] != request:
                self._stream = request, self._open(request)
            return next(self._stream[1], None)
        if not self.batched:
            return Fetched(self._sample(request), None)
        indices = request.tolist() if hasattr(request, "tolist") else request
        return Fetched([self._sample(index) for index in indices], indices)

    def _sample(self, index: Any) -> Any:
        try:
            return self.dataset[index]
        except Exception as error:
            add_note(error, f"Raised while reading dataset index {index}.")
            raise

    def _open(self, turn: Turn) -> Iterator[Fetched]:
        if turn.stream_epoch != self.stream_epoch:
            self.stream_epoch = turn.stream_epoch
            self.dataset.set_epoch(turn.stream_epoch)
        if self.regroup is not None and self.regroup.planner is not None:
            info = paddle.io.get_worker_info()
            worker = (0, 1) if info is None else (info.id, info.num_workers)
            yield from self.regroup.from_dataset(self.dataset, turn.share, worker=worker)
        elif self.regroup is not None:
            for group in self.regroup.from_stream(self.dataset, turn.share):
                yield Fetched(group.samples, None)
        elif not self.batched:
            yield from (Fetched(sample, None) for sample in self.dataset)
        else:
            stream, (size, drop_last) = iter(self.dataset), self.stream_batches
            while len(samples := list(islice(stream, size))) >= (size if drop_last else 1):
                yield Fetched(samples, None)

    def _send(self, fetched: Fetched) -> list[Any]:
        allocator = _Allocator(shares=self.shared_memory and in_paddle_worker() and not self.queued)
        who = fetched.describe()
        if self.collate is None:
            batch = fetched.samples
        elif isinstance(self.collate, Collate) and isinstance(fetched.samples, list):
            batch = call_collate_fn(self.collate, fetched, lambda: allocator)
        else:
            try:
                # A function of the user's must get real arrays from the collator, not the queue's own form.
                batch = call_collate_fn(self.collate, fetched, private_memory)
            except Exception as error:
                add_note(error, f"Raised while collating {who}.")
                raise
        queue: list[Array] = []
        parcel = Parcel(None, [])

        def take(_: Path, leaf: Any) -> Any:
            array = allocator.claim(leaf, copy=not (self.queued or in_paddle_worker()))
            if array is None:
                return leaf
            # Paddle's shared memory fails on an array with no elements.
            arrays = queue if self.queued and array.size else parcel.arrays
            arrays.append(array)
            return Slot(len(arrays) - 1, arrays is queue)

        parcel.skeleton = map_nested(take, batch)
        if not in_paddle_worker():
            return [parcel, *(queue or [TOKEN])]
        try:
            return [
                _Sealed(pickle.dumps((parcel.skeleton, allocator.pack(parcel.arrays)))),
                *(queue or [TOKEN]),
            ]
        except Exception as error:
            raise BatchError(
                f"What collate_fn returned for {who} cannot be pickled, so it cannot leave the worker: {error}"
            ) from error


def _follow(parent: int) -> None:
    """End this worker once its caller is killed. Paddle 3.3 would leave it waiting for ever."""
    # Under forkserver the caller is not the parent, and the server outlives it for as long as workers do.
    caller = multiprocessing.parent_process()
    while os.getppid() == parent and (caller is None or caller.is_alive()):
        time.sleep(1)
    os._exit(1)


class _Allocator(QueueAllocator):
    """With `shares`, writes the batch straight into the memory that the caller's tensors will view."""

    def __init__(self, *, shares: bool) -> None:
        super().__init__()
        self._shares, self._shipment = shares, Shipment()

    def allocate(self, specs: list[ArraySpec]) -> list[Array]:
        return self._shipment.allocate(specs, []) if self._shares else super().allocate(specs)

    def claim(self, leaf: Any, *, copy: bool) -> Array | None:
        """The array to make a tensor from, or None for what is to arrive as it is."""
        if id(leaf) in self.written:
            return leaf  # type: ignore[no-any-return]
        if isinstance(leaf, paddle.Tensor):
            if not in_paddle_worker() and not (leaf.place.is_cpu_place() and leaf.stop_gradient):
                return None
        elif not isinstance(leaf, np.ndarray):
            return None
        try:
            array = for_queue(leaf)
        except ValueError:
            return None
        # The dataset may own this memory, and a write to the tensor must not reach it.
        return array.copy() if copy else array

    def pack(self, arrays: list[Array]) -> list[tuple[Any, ...]]:
        others = Shipment()
        if self._shares:
            others.allocate([], [array.nbytes for array in arrays if id(array) not in self.written])
        return [(self._shipment if id(array) in self.written else others).pack(array) for array in arrays]


@dataclass
class _Sealed:
    """A parcel pickled in advance: an error in the queue's own pickling is only printed, and the caller hangs."""

    data: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return _unseal, (self.data,)


def _unseal(data: bytes) -> Parcel | Failure:
    try:
        skeleton, packed = pickle.loads(data)
        return Parcel(skeleton, [unpack(*arguments) for arguments in packed])
    except Exception as error:
        return Undelivered(error)
