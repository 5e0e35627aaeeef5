"""The loader's work in Paddle's thread or worker: read, collate, and wrap up the batch or the error.

Paddle takes `BatchFetcher` for a dataset, and each request for one index. The answer is always a list that Paddle can
carry, of one object that it does not look into and at least one array:

    request                answer
    [4, 9]                 [FlatBatch, DUMMY_ARRAY]    on the CPU, where the arrays stay in the FlatBatch
    [4, 9]                 [FlatBatch, image, boxes]   for another device, or a static graph
    StreamRequest(...)     the next batch of this worker's stream, or [EndOfPass, DUMMY_ARRAY]
    any that raises        [CapturedError, DUMMY_ARRAY]
"""

from __future__ import annotations

import multiprocessing
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import paddle

from anybatch._collate import ArraySpec
from anybatch._core import Array, BatchError, Path, Tree
from anybatch._loader import (
    Collate,
    CollateFn,
    Fetched,
    Regroup,
    Share,
    call_collate_fn,
    chunk_stream,
    private_memory,
)
from anybatch._transport import (
    DUMMY_ARRAY,
    BatchBuffer,
    CapturedError,
    PackedArray,
    QueueAllocator,
    add_note,
    as_queue_array,
    capture_error,
    in_paddle_worker,
    map_nested,
    unpack_array,
)


class StreamRequest(NamedTuple):
    """Asks a worker for the next batch of its stream. When it changes, a persistent worker begins a new pass."""

    pass_number: int
    share: Share
    stream_epoch: int | None
    """The epoch that was last set on the main process's copy of the dataset."""


class EndOfPass:
    """As a request and as its answer: there are no more batches."""


class UndeliveredBatch(CapturedError):
    """A batch that was made but could not be unpickled, most often because its worker has died since."""


class ArrayReference:
    """Stands for an array of a batch, by its position among those in Paddle's queue or those in the `FlatBatch`."""

    def __init__(self, position: int, in_queue: bool) -> None:
        self.position = position
        self.in_queue = in_queue


@dataclass
class FlatBatch:
    """A batch's `structure`, with references in place of its arrays, and the arrays that bypass Paddle's queue."""

    structure: Tree
    arrays: list[Array]


@dataclass
class BatchFetcher:
    """Stands in for the dataset. An index is a request for a whole batch, and no error escapes."""

    dataset: Any
    collate: CollateFn | None
    makes_batches: bool
    """False for `batch_size=None`, where each sample is yielded by itself."""
    batch_size: int
    """This and `drop_last` are for a stream that is not regrouped."""
    drop_last: bool
    regroup: Regroup | None
    worker_init_fn: Callable[[int], None] | None
    uses_queue: bool
    """Whether arrays go through Paddle's queue, which copies them and moves them to the device."""
    uses_shared_memory: bool
    stream_epoch: int | None
    """The epoch that was last set on this copy of the dataset."""

    catches_errors: ClassVar[bool] = True
    """A `Padded` dataset below, and `anybatch run`, read this, and then leave the loader unguarded."""

    _init_error: CapturedError | None = None
    _stream_request: StreamRequest | None = None
    _stream: Iterator[Fetched] | None = None

    def start_worker(self, worker: int) -> None:
        vars(paddle.io.get_worker_info())["dataset"] = self.dataset
        threading.Thread(target=_exit_with_main_process, args=(os.getppid(),), daemon=True).start()
        try:
            if self.worker_init_fn is not None:
                self.worker_init_fn(worker)
        except Exception as error:
            self._init_error = CapturedError(error)

    def __getitem__(self, request: object) -> list[object]:
        try:
            if self._init_error is not None:
                self._init_error.reraise()
            fetched = self._read(request)
            if fetched is None:
                return [EndOfPass(), DUMMY_ARRAY]
            return self._answer(fetched)
        except BaseException as error:
            return [capture_error(error), DUMMY_ARRAY]

    def _read(self, request: Any) -> Fetched | None:
        """None at the end of the pass."""
        if isinstance(request, EndOfPass):
            return None
        if isinstance(request, StreamRequest):
            if self._stream is None or self._stream_request != request:
                self._stream_request = request
                self._stream = self._open_stream(request)
            return next(self._stream, None)
        if not self.makes_batches:
            return Fetched(self._read_sample(request), None)
        indices = request.tolist() if hasattr(request, "tolist") else request
        return Fetched([self._read_sample(index) for index in indices], indices)

    def _read_sample(self, index: object) -> Tree:
        try:
            return self.dataset[index]
        except Exception as error:
            add_note(error, f"Raised while reading dataset index {index}.")
            raise

    def _open_stream(self, request: StreamRequest) -> Iterator[Fetched]:
        if request.stream_epoch != self.stream_epoch:
            self.stream_epoch = request.stream_epoch
            self.dataset.set_epoch(request.stream_epoch)
        if self.regroup is not None and self.regroup.planner is not None:
            info = paddle.io.get_worker_info()
            worker = 0 if info is None else info.id
            workers = 1 if info is None else info.num_workers
            yield from self.regroup.from_dataset(self.dataset, request.share, worker=worker, workers=workers)
        elif self.regroup is not None:
            for batch in self.regroup.from_stream(self.dataset, request.share):
                yield Fetched(batch.samples, None)
        elif self.makes_batches:
            for samples in chunk_stream(self.dataset, self.batch_size, drop_last=self.drop_last):
                yield Fetched(samples, None)
        else:
            for sample in self.dataset:
                yield Fetched(sample, None)

    def _answer(self, fetched: Fetched) -> list[object]:
        in_worker = in_paddle_worker()
        allocator = _FetcherAllocator(shares=self.uses_shared_memory and in_worker and not self.uses_queue)
        batch = self._collate(fetched, allocator)

        queued: list[Array] = []
        bypassing: list[Array] = []
        # Without a worker or the queue, a tensor would view the array itself. The dataset may own that array.
        must_copy = not in_worker and not self.uses_queue

        def take_array(path: Path, leaf: object) -> object:
            array = allocator.as_array(leaf, copy=must_copy)
            if array is None:
                return leaf
            # Paddle's shared memory fails on an array with no elements.
            in_queue = self.uses_queue and array.size > 0
            arrays = queued if in_queue else bypassing
            arrays.append(array)
            return ArrayReference(len(arrays) - 1, in_queue)

        structure = map_nested(take_array, batch)
        if not queued:
            queued.append(DUMMY_ARRAY)
        if not in_worker:
            return [FlatBatch(structure, bypassing), *queued]
        try:
            data = pickle.dumps((structure, allocator.pack(bypassing)))
        except Exception as error:
            raise BatchError(
                f"What collate_fn returned for {fetched.describe()} cannot be pickled, so it cannot leave the "
                f"worker: {error}"
            ) from error
        return [_PickledFlatBatch(data), *queued]

    def _collate(self, fetched: Fetched, allocator: _FetcherAllocator) -> Tree:
        if self.collate is None:
            return fetched.samples
        if isinstance(self.collate, Collate) and isinstance(fetched.samples, list):
            return call_collate_fn(self.collate, fetched, lambda: allocator)
        try:
            # A function of the user's must get real arrays from the collator, not the queue's own form.
            return call_collate_fn(self.collate, fetched, private_memory)
        except Exception as error:
            add_note(error, f"Raised while collating {fetched.describe()}.")
            raise


def _exit_with_main_process(parent_pid: int) -> None:
    """End this worker once the main process is killed. Paddle 3.3 would leave it waiting for ever."""
    # Under forkserver the main process is not the parent, and the server lives for as long as its workers do.
    main = multiprocessing.parent_process()
    while os.getppid() == parent_pid and (main is None or main.is_alive()):
        time.sleep(1)
    os._exit(1)


class _FetcherAllocator(QueueAllocator):
    """With `shares`, writes the batch straight into the memory that the main process's tensors will view."""

    def __init__(self, *, shares: bool) -> None:
        super().__init__()
        self._shares = shares
        self._batch_buffer = BatchBuffer()

    def allocate(self, specs: list[ArraySpec]) -> list[Array]:
        if self._shares:
            return self._batch_buffer.allocate(specs, later=[])
        return super().allocate(specs)

    def as_array(self, leaf: Any, *, copy: bool) -> Array | None:
        """The array to make a tensor from, or None for a value that is to arrive as it is.

        `copy` applies to the arrays that the collator has not written.
        """
        array: Array = leaf
        if id(leaf) in self.written:
            return array
        if isinstance(leaf, paddle.Tensor):
            # Without a worker, a tensor can keep its device and its gradient.
            if not in_paddle_worker() and not (leaf.place.is_cpu_place() and leaf.stop_gradient):
                return None
        elif not isinstance(leaf, np.ndarray):
            return None
        try:
            array = as_queue_array(leaf)
        except ValueError:
            return None
        return array.copy() if copy else array

    def pack(self, arrays: list[Array]) -> list[PackedArray]:
        """The arrays that the collator has not written get a second segment."""
        second_buffer = BatchBuffer()
        if self._shares:
            second_buffer.allocate(
                [], later=[array.nbytes for array in arrays if id(array) not in self.written]
            )
        packed = []
        for array in arrays:
            batch_buffer = self._batch_buffer if id(array) in self.written else second_buffer
            packed.append(batch_buffer.pack(array))
        return packed


@dataclass
class _PickledFlatBatch:
    """Pickled in advance, since an error in the queue's own pickling is only printed, and the loop hangs."""

    data: bytes

    def __reduce__(self) -> tuple[object, ...]:
        return _load_flat_batch, (self.data,)


def _load_flat_batch(data: bytes) -> FlatBatch | CapturedError:
    try:
        structure, packed = pickle.loads(data)
        return FlatBatch(structure, [unpack_array(*arguments) for arguments in packed])
    except Exception as error:
        return UndeliveredBatch(error)
