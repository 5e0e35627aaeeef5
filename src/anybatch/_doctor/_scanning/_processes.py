"""Reading chunks of a dataset in worker processes, which end with the caller whatever happens."""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from itertools import islice
from typing import Any, TypeVar

from anybatch._core import worker_died

ChunkResult = TypeVar("ChunkResult")

_CHUNKS_AHEAD = 16
"""Chunks handed out a worker, so that one slow chunk does not idle the others."""

_worker_function: list[Callable[[range], Any]] = []
"""In a worker, this holds the function that reads a chunk."""


def in_processes(
    read: Callable[[range], ChunkResult], chunks: Sequence[range], workers: int
) -> Iterator[ChunkResult]:
    """`read(chunk)` for each chunk of dataset indices, in order. `read` travels to each worker once."""
    pool = ProcessPoolExecutor(workers, initializer=_start, initargs=(read,))
    # Not pool.map, which cancels futures from this thread. Before Python 3.12, that crashes the pool's own
    # thread as it deals with a dead worker; the other workers live on, and the program hangs at exit.
    submitted = (pool.submit(_run, chunk) for chunk in chunks)
    reached = 0
    try:
        waiting = deque(islice(submitted, _CHUNKS_AHEAD * workers))
        for chunk in chunks:
            yield waiting.popleft().result()
            reached = chunk.stop
            waiting.extend(islice(submitted, 1))
    except BrokenExecutor as error:
        raise worker_died(reached) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start(read: Callable[[range], object]) -> None:
    _worker_function[:] = [read]
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        # Ctrl-C reaches the whole process group. Workers end at once, and the parent reports.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with, args=(multiprocessing.parent_process(),), daemon=True).start()
    if torch := sys.modules.get("torch"):
        # A forked process hangs in the thread pool that it inherits.
        torch.set_num_threads(1)


def _end_with(parent: multiprocessing.process.BaseProcess) -> None:
    """The worker of a killed parent would wait for its next chunk for ever."""
    multiprocessing.connection.wait([parent.sentinel])
    os._exit(1)


def _run(chunk: range) -> Any:
    return _worker_function[0](chunk)
