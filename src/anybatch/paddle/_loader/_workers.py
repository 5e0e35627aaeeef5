"""Start, watch and end the thread and the workers of Paddle's iterator.

All use of that iterator's private parts is here, tested in tests/paddle/test_kills.py and test_loader.py.
On a Paddle without them Paddle's own iterator runs, and reports a dead worker in its own way.

The thread must have ended before the interpreter does. It is a daemon, and Python ends a daemon by unwinding
its stack when it next asks for the GIL. Paddle 3.3 asks from a C++ destructor, after each push to its queue
and each tensor operation, and unwinding there aborts the process.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import signal
import threading
import time
import weakref
from collections.abc import Iterator
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeAlias

import paddle
from paddle.io.dataloader import dataloader_iter

from anybatch._core import Tree
from anybatch._transport import freeze_gc_in_forks

PaddleIterator: TypeAlias = Any
"""One of the two iterators below, or Paddle's own where those cannot be used."""

_MultiProcessBase: Any = getattr(dataloader_iter, "_DataLoaderIterMultiProcess", object)
_MULTI_PROCESS_METHODS = (
    "_init_workers",
    "_init_thread",
    "_reset",
    "_exit_thread_unexpectedly",
    "_shutdown_on_exit",
)
_SingleProcessBase: Any = getattr(dataloader_iter, "_DataLoaderIterSingleProcess", object)
_SINGLE_PROCESS_METHODS = ("_init_thread", "_try_shutdown_all", "_shutdown_thread")

_SAMPLE_WAIT_SECONDS = 5.0
"""Seconds to wait for the sample that is being read when a pass is abandoned. It may never come."""
_THREAD_WAIT_SECONDS = 1.0
"""Seconds to wait at exit for a thread that has nothing left to do."""


class _AbandonedError(BaseException):
    """Ends a batch that nobody will receive."""


class _StoppableDataset:
    """Stands between `BatchFetcher` and the dataset. Paddle stops between batches, and one may fill a whole buffer."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.abandoned: _AbandonedError | None = None

    def __getitem__(self, index: object) -> Tree:
        self._check()
        return self._dataset[index]

    def __iter__(self) -> Iterator[Tree]:
        self._check()
        for sample in self._dataset:
            yield sample
            self._check()

    def _check(self) -> None:
        if self.abandoned is not None:
            raise self.abandoned


class _SingleProcessIterator(_SingleProcessBase):  # type: ignore[misc]
    """Paddle's iterator without workers, whose thread has left the dataset by the time it is shut down.

    Paddle 3.3 would finish the batch, wait for that a whole second at a time, and never give up.
    """

    def __init__(self, loader: paddle.io.DataLoader) -> None:
        fetcher = loader.dataset
        self._stoppable = _StoppableDataset(fetcher.dataset)
        fetcher.dataset = self._stoppable
        self._deadline = 0.0
        super().__init__(loader)

    def _init_thread(self) -> None:
        super()._init_thread()
        _started[self] = os.getpid()

    def stop(self) -> None:
        """Tell the thread to end after the sample that it is reading."""
        if self._stoppable.abandoned is None:
            self._deadline = time.monotonic() + _SAMPLE_WAIT_SECONDS
            self._stoppable.abandoned = _AbandonedError()
            self._exit_thread_expectedly()

    def _try_shutdown_all(self) -> None:
        self.stop()
        super()._try_shutdown_all()

    def _shutdown_thread(self) -> None:
        # The garbage collector may run this in any thread, the reading one too.
        if self._thread is None or self._thread is threading.current_thread():
            return
        _join(self._thread, self._deadline)
        if self._stoppable.abandoned is not None:
            # Its frames would keep this iterator and its batches until the next full collection.
            self._stoppable.abandoned.__traceback__ = None

    def interrupt(self) -> None:
        """For exit only. The thread is about to be ended anywhere, and an exception ends it in Python code."""
        self._try_shutdown_all()
        if self._thread.is_alive():
            ident = ctypes.c_ulong(self._thread.ident)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(SystemExit))


class _MultiProcessIterator(_MultiProcessBase):  # type: ignore[misc]
    """Paddle's iterator, where the death of a worker fails the next read at once, and nothing else.

    Paddle 3.3 raises from a SIGCHLD handler instead: at any line of the caller, again during the clean-up,
    and not at all while the caller waits in C++ for the rest of a dead worker's message.
    """

    # Paddle sets this last of all, and a worker may have died by then.
    _shutdown = False

    def _init_workers(self) -> None:
        super()._init_workers()
        paddle.base.core._erase_process_pids(id(self))

    def _init_thread(self) -> None:
        super()._init_thread()
        _started[self] = os.getpid()
        threading.Thread(target=self._watch, name="anybatch-watch", daemon=True).start()

    def _watch(self) -> None:
        self.dead_workers(timeout=None)
        if self._thread_done_event.is_set() or not threading.main_thread().is_alive():
            return
        self._exit_thread_unexpectedly()
        # A caller that is beginning a pass waits for an answer from every worker.
        while not self._shutdown:
            self._resume_worker_cnt = 0
            time.sleep(0.1)

    def dead_workers(self, timeout: float | None = 0) -> list[BaseProcess]:
        """Waits up to `timeout` seconds for there to be one."""
        gone = wait([worker.sentinel for worker in self._workers], timeout)
        return [worker for worker in self._workers if worker.sentinel in gone]

    def _clear_and_remove_data_queue(self) -> None:
        """Draining could wait for the rest of a message, so the queue is closed instead.

        That also ends such a wait in Paddle's thread, once the workers have gone.
        """
        self._data_queue._writer.close()

    def _shutdown_on_exit(self) -> None:
        has_lost_worker = self.dead_workers()
        super()._shutdown_on_exit()
        if has_lost_worker:
            # One that has not left by now may be waiting for a lock that the dead one held.
            for worker in self._workers:
                worker.kill()

    def stop(self) -> None:
        """Tell the thread to end. It may not notice until the workers have gone."""
        self._exit_thread_expectedly()
        self._clear_and_remove_data_queue()

    def interrupt(self) -> None:
        """For exit only. `multiprocessing` is about to terminate the workers, which is too late for the thread."""
        self._shutdown = True
        for worker in self._workers:
            worker.terminate()


_started: weakref.WeakKeyDictionary[_SingleProcessIterator | _MultiProcessIterator, int] = (
    weakref.WeakKeyDictionary()
)
"""Each iterator, with the process that its thread runs in. A running thread keeps its iterator here."""


@atexit.register
def _end_threads() -> None:
    """Registered after Paddle's and `multiprocessing`'s own exit functions, so it runs before them."""
    iterators = [iterator for iterator, owner in list(_started.items()) if owner == os.getpid()]
    # Each step is taken for all of them, so that their waits overlap.
    for iterator in iterators:
        iterator.stop()
    for iterator in iterators:
        iterator.interrupt()
    deadline = time.monotonic() + _THREAD_WAIT_SECONDS
    for iterator in iterators:
        _join(iterator._thread, deadline)


def _join(thread: threading.Thread, deadline: float) -> None:
    thread.join(max(deadline - time.monotonic(), 0))


def begin_iteration(loader: paddle.io.DataLoader, persistent: PaddleIterator | None) -> PaddleIterator:
    """The iterator for a pass over one of Paddle's loaders. `persistent` is that of the last pass, if it was kept."""
    freeze_gc_in_forks()
    if isinstance(persistent, _MultiProcessIterator):
        persistent._reset()
        return persistent
    if loader.num_workers > 0 and all(hasattr(_MultiProcessBase, name) for name in _MULTI_PROCESS_METHODS):
        return _MultiProcessIterator(loader)
    if loader.num_workers == 0 and all(hasattr(_SingleProcessBase, name) for name in _SINGLE_PROCESS_METHODS):
        return _SingleProcessIterator(loader)
    return iter(loader)


def cause_of_death(iterator: PaddleIterator | None, timeout: float = 0) -> str | None:
    """How a worker has ended, if one has, or does within `timeout` seconds."""
    if not isinstance(iterator, _MultiProcessIterator):
        return None
    dead = iterator.dead_workers(timeout)
    if not dead:
        return None
    dead[0].join(1)
    code = dead[0].exitcode or 0
    if code >= 0:
        return f"exit code {code}"
    return f"signal {-code}, {signal.strsignal(-code)}"


def shut_down(iterator: PaddleIterator, owner_pid: int) -> None:
    """Paddle 3.3 keeps the thread and the workers of an unfinished pass alive until the program ends."""
    if os.getpid() != owner_pid or not hasattr(iterator, "_try_shutdown_all"):
        return
    if hasattr(iterator, "_shutdown_on_exit"):
        iterator._shutdown_on_exit()
    else:
        iterator._try_shutdown_all()
