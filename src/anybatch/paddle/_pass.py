"""One pass over the dataset, in the caller's thread. Paddle's own iterator runs the thread and the workers."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from operator import itemgetter
from typing import Any

import numpy as np
import paddle

from anybatch._backends import get_backend
from anybatch._core import Path
from anybatch._transport import Failure, map_nested
from anybatch.paddle._fetch import End, Fetch, Parcel, Slot, Turn, Undelivered
from anybatch.paddle._workers import begin, death, shut_down

_NUMPY, _PADDLE = get_backend("numpy"), get_backend("paddle")


class Requests:
    """The batch sampler that Paddle sees. It ends with an `End`, and keeps a sampler's error for the caller."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.begin(tuple)

    def begin(self, source: Callable[[], Any]) -> None:
        self.source, self.stopped = source, False
        self.failure: Failure | None = None

    def __iter__(self) -> Iterator[list[Any]]:
        sent, streamed = 0, False
        try:
            for request in self.source():
                if self.stopped:
                    break
                sent, streamed = sent + 1, isinstance(request, Turn)
                yield [request]
        except Exception as error:
            self.failure = Failure(error)
        # Persistent workers go on in their turns, as the stock loader's do. A stream starts with the first again.
        yield from [[End()]] * (self.workers - sent % self.workers if streamed else self.workers)


class Engine:
    """A stock loader with the settings of ours, over `Fetch` and `Requests`. It outlives a pass if workers do."""

    def __init__(self, settings: dict[str, Any], fetch: Fetch) -> None:
        self.requests = Requests(max(settings["num_workers"], 1))
        self.persistent = settings["_persistent_workers"] and settings["num_workers"] > 0
        self.queued, self.place, self.current = fetch.queued, settings["places"][0], 0
        # Not constructed again, which would tune the workers and split the batches over ranks a second time.
        self._loader = object.__new__(paddle.io.DataLoader)
        vars(self._loader).update(
            settings,
            dataset=fetch,
            dataset_kind=paddle.io.dataloader.worker._DatasetKind.MAP,
            batch_sampler=self.requests,
            auto_collate_batch=True,
            collate_fn=itemgetter(0),
            worker_init_fn=fetch.start_worker,
            use_shared_memory=settings["use_shared_memory"] and fetch.queued,
            feed_list=None,
            return_list=True,
            _iterator=None,
        )
        self.batches: Any = None
        self.broken = False
        self.close: Callable[[], Any] = tuple

    def reusable(self) -> bool:
        """Whether the workers can serve another pass. If one of them has died, the others are ended."""
        if self.persistent and death(self.batches):
            self._give_up()
        return bool(self.persistent)

    def start(self, source: Callable[[], Any]) -> int:
        """Begin a pass, and give its number."""
        fresh = self.batches is None
        if not fresh:
            # Paddle 3.3 would hand what is left of the last pass to this one.
            self.requests.stopped = True
            with suppress(StopIteration):
                while True:
                    self.read()
        self.requests.begin(source)
        try:
            self.batches = begin(self._loader, self.batches)
        except SystemError as error:
            raise self._died() from error
        if fresh:
            self.close = finalizer = weakref.finalize(self, shut_down, self.batches, os.getpid())
            finalizer.atexit = False
        self.current += 1
        return self.current

    def read(self) -> list[Any]:
        """The next answer of `Fetch`, followed by the tensors that came through Paddle's queue."""
        try:
            found: list[Any] = next(self.batches)
        except SystemError as error:
            raise self._died() from error
        if isinstance(found[0], Undelivered) and death(self.batches, patience=0.5):
            raise self._died() from found[0].error
        return found

    def _died(self) -> RuntimeError:
        how = death(self.batches)
        self._give_up()
        return RuntimeError(
            f"A worker of the loader has died{f' ({how})' if how else ''}: killed for memory, perhaps, or "
            "crashed. With num_workers=0 its cause shows in this process."
        )

    def _give_up(self) -> None:
        self.persistent, self.broken = False, True
        self.close()


class Pass(Iterator[Any]):
    """Yields batches, raises each error in its turn, and can go on after one.

    `source` gives the requests for batches. For a stream it is a `Turn`, which goes round the workers
    until all of them have answered with `End`.
    """

    def __init__(
        self, engine: Engine, source: Any, length: Callable[[], int], feed_names: list[str] | None
    ) -> None:
        self._engine, self._length, self._feed_names = engine, length, feed_names
        workers, streamed = engine.requests.workers, isinstance(source, Turn)
        self._needed, self._ends = workers if streamed else 1, 0
        self._number = engine.start((lambda: (source for _ in count())) if streamed else lambda: source)

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        engine = self._engine
        if engine.current != self._number:
            raise RuntimeError("The loader's persistent workers have moved on to a later pass.")
        if engine.broken and self._ends < self._needed:
            raise RuntimeError("A worker of the loader has died, so this pass cannot go on. Begin a new one.")
        while self._ends < self._needed:
            answer, *tensors = engine.read()
            if not isinstance(answer, End):
                self._ends = 0
                return answer.throw() if isinstance(answer, Failure) else self._open(answer, tensors)
            self._ends += 1
        if not engine.persistent:
            engine.close()
        failure, engine.requests.failure = engine.requests.failure, None
        if failure is not None:
            failure.throw()
        raise StopIteration

    def _open(self, parcel: Parcel, tensors: list[Any]) -> Any:
        found = []

        def put_back(_: Path, leaf: Any) -> Any:
            if not isinstance(leaf, Slot):
                return leaf
            found.append(
                tensors[leaf.position] if leaf.queued else self._tensor(parcel.arrays[leaf.position])
            )
            return found[-1]

        batch = map_nested(put_back, parcel.skeleton)
        if self._feed_names is None:
            return batch
        if len(found) != len(self._feed_names):
            raise ValueError(f"feed_list names {self._feed_names}, but the batch has {len(found)} arrays.")
        return [dict(zip(self._feed_names, found))]

    def _tensor(self, array: Any) -> Any:
        if not paddle.in_dynamic_mode():
            return array
        if self._engine.queued:
            return paddle.to_tensor(array, place=self._engine.place)
        return _PADDLE.from_numpy(array, "bfloat16" if array.dtype == np.uint16 else _NUMPY.dtype_name(array))
