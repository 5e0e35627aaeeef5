"""One pass over the dataset, in the training loop's thread.

Paddle's iterator runs the thread and the workers, over an inner loader that cannot fail:

    _Requests, its batch sampler   yields one request for each batch, and then `EndOfPass`
    BatchFetcher, its dataset      answers each with a `FlatBatch`, a `CapturedError` or `EndOfPass`
    PassIterator                   makes tensors of the first, raises the second, and stops at the third
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import repeat
from operator import itemgetter
from typing import Any

import numpy as np
import paddle

from anybatch._backends import get_backend
from anybatch._core import Array, Path, Tree
from anybatch._transport import CapturedError, map_nested
from anybatch.paddle._loader._fetch import (
    ArrayReference,
    BatchFetcher,
    EndOfPass,
    FlatBatch,
    StreamRequest,
    UndeliveredBatch,
)
from anybatch.paddle._loader._workers import PaddleIterator, begin_iteration, cause_of_death, shut_down

_NUMPY = get_backend("numpy")
_PADDLE = get_backend("paddle")

_DEATH_WAIT_SECONDS = 0.5
"""How long to wait, after an undelivered batch, to see whether its worker has died."""


class _Requests:
    """The batch sampler that Paddle sees. It keeps an error of the user's sampler for the training loop."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.begin(())

    def begin(self, source: Iterable[object]) -> None:
        self._source = source
        self.stopped = False
        self.sampler_error: CapturedError | None = None

    def __iter__(self) -> Iterator[list[object]]:
        sent = 0
        is_stream = False
        try:
            for request in self._source:
                if self.stopped:
                    break
                sent += 1
                is_stream = isinstance(request, StreamRequest)
                yield [request]
        except Exception as error:
            self.sampler_error = CapturedError(error)
        # Paddle sends requests to the workers in rotation, which persistent workers continue in the next pass.
        # A stream must start with the first worker again, so its last round is only completed.
        endings = self.workers
        if is_stream:
            endings -= sent % self.workers
        for _ in range(endings):
            yield [EndOfPass()]


class InnerLoader:
    """A loader of Paddle's with the `settings` of ours. It outlives a pass if its workers are persistent."""

    def __init__(self, settings: Mapping[str, Any], fetcher: BatchFetcher) -> None:
        self.requests = _Requests(max(settings["num_workers"], 1))
        self.is_persistent = bool(settings["_persistent_workers"] and settings["num_workers"] > 0)
        self.is_broken = False
        self.uses_queue = fetcher.uses_queue
        self.place = settings["places"][0]
        self.pass_number = 0
        self._iterator: PaddleIterator = None
        self._shut_down: Callable[[], object] | None = None
        # The constructor is bypassed. It would tune the workers, and split the batches over ranks, a second time.
        self._loader = object.__new__(paddle.io.DataLoader)
        vars(self._loader).update(
            settings,
            dataset=fetcher,
            dataset_kind=paddle.io.dataloader.worker._DatasetKind.MAP,
            batch_sampler=self.requests,
            auto_collate_batch=True,
            collate_fn=itemgetter(0),
            worker_init_fn=fetcher.start_worker,
            use_shared_memory=settings["use_shared_memory"] and fetcher.uses_queue,
            feed_list=None,
            return_list=True,
            _iterator=None,
        )

    def is_reusable(self) -> bool:
        """Whether the workers can serve another pass. If one of them has died, the others are ended."""
        if self.is_persistent and cause_of_death(self._iterator):
            self._give_up()
        return self.is_persistent

    def start(self, source: Iterable[object]) -> int:
        """Begin a pass over these requests, and return its number."""
        is_first_pass = self._iterator is None
        if not is_first_pass:
            self._drain()
        self.requests.begin(source)
        try:
            self._iterator = begin_iteration(self._loader, self._iterator)
        except SystemError as error:
            raise self._worker_died() from error
        if is_first_pass:
            finalizer = weakref.finalize(self, shut_down, self._iterator, os.getpid())
            finalizer.atexit = False
            self._shut_down = finalizer
        self.pass_number += 1
        return self.pass_number

    def read(self) -> list[Any]:
        """The fetcher's next answer, followed by the tensors that came through Paddle's queue."""
        try:
            answer: list[Any] = next(self._iterator)
        except SystemError as error:
            raise self._worker_died() from error
        if isinstance(answer[0], UndeliveredBatch) and cause_of_death(self._iterator, _DEATH_WAIT_SECONDS):
            raise self._worker_died() from answer[0].error
        return answer

    def close(self) -> None:
        if self._shut_down is not None:
            self._shut_down()

    def _drain(self) -> None:
        """Paddle 3.3 would hand what is left of the last pass to the next one."""
        self.requests.stopped = True
        with suppress(StopIteration):
            while True:
                self.read()

    def _worker_died(self) -> RuntimeError:
        cause = cause_of_death(self._iterator)
        detail = f" ({cause})" if cause else ""
        self._give_up()
        return RuntimeError(
            f"A worker of the loader has died{detail}: killed for memory, perhaps, or "
            "crashed. With num_workers=0 its cause shows in this process."
        )

    def _give_up(self) -> None:
        self.is_persistent = False
        self.is_broken = True
        self.close()


class PassIterator(Iterator[Tree]):
    """Yields batches, raises each error in its turn, and can go on after one.

    Args:
        requests: One for each batch. A `StreamRequest` is instead repeated, until all workers in a row have
            answered it with `EndOfPass`.
        feed_names: In a static graph with `return_list=False`, the names of the batch's arrays.
    """

    def __init__(
        self,
        inner: InnerLoader,
        requests: Iterable[object] | StreamRequest,
        length: Callable[[], int],
        feed_names: list[str] | None,
    ) -> None:
        self._inner = inner
        self._length = length
        self._feed_names = feed_names
        self._endings_in_a_row = 0
        self._endings_needed = 1
        if isinstance(requests, StreamRequest):
            self._endings_needed = inner.requests.workers
            requests = repeat(requests)
        self._pass_number = inner.start(requests)

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Tree:
        inner = self._inner
        if inner.pass_number != self._pass_number:
            raise RuntimeError("The loader's persistent workers have moved on to a later pass.")
        if inner.is_broken and self._endings_in_a_row < self._endings_needed:
            raise RuntimeError("A worker of the loader has died, so this pass cannot go on. Begin a new one.")
        while self._endings_in_a_row < self._endings_needed:
            answer, *tensors = inner.read()
            if isinstance(answer, EndOfPass):
                self._endings_in_a_row += 1
                continue
            self._endings_in_a_row = 0
            if isinstance(answer, CapturedError):
                answer.reraise()
            return self._unflatten(answer, tensors)

        if not inner.is_persistent:
            inner.close()
        sampler_error = inner.requests.sampler_error
        inner.requests.sampler_error = None
        if sampler_error is not None:
            sampler_error.reraise()
        raise StopIteration

    def _unflatten(self, flat: FlatBatch, queued: list[paddle.Tensor]) -> Tree:
        tensors = []

        def put_back(path: Path, leaf: object) -> object:
            if not isinstance(leaf, ArrayReference):
                return leaf
            if leaf.in_queue:
                tensor = queued[leaf.position]
            else:
                tensor = self._as_tensor(flat.arrays[leaf.position])
            tensors.append(tensor)
            return tensor

        batch = map_nested(put_back, flat.structure)
        if self._feed_names is None:
            return batch
        if len(tensors) != len(self._feed_names):
            raise ValueError(f"feed_list names {self._feed_names}, but the batch has {len(tensors)} arrays.")
        return [dict(zip(self._feed_names, tensors))]

    def _as_tensor(self, array: Array) -> paddle.Tensor | Array:
        if not paddle.in_dynamic_mode():
            return array
        if self._inner.uses_queue:
            return paddle.to_tensor(array, place=self._inner.place)
        dtype = "bfloat16" if array.dtype == np.uint16 else _NUMPY.dtype_name(array)
        return _PADDLE.from_numpy(array, dtype)
