"""Start, watch and end the thread and the workers of Paddle's iterator.

All use of that iterator's private parts is here, tested in tests/paddle/test_kills.py and test_loader.py.
On a Paddle without them the stock iterator runs, and reports a dead worker in its own way.
"""

from __future__ import annotations

import gc
import os
import signal
import threading
import time
from functools import cache
from multiprocessing.connection import wait
from typing import Any

import paddle
from paddle.io.dataloader import dataloader_iter

_Stock: Any = getattr(dataloader_iter, "_DataLoaderIterMultiProcess", object)
_NEEDED = ("_init_workers", "_init_thread", "_reset", "_exit_thread_unexpectedly", "_shutdown_on_exit")


class _Watched(_Stock):  # type: ignore[misc]
    """Paddle's iterator, where the death of a worker fails the next read at once, and nothing else.

    Paddle 3.3 raises from a SIGCHLD handler instead: at any line of the caller, again during the clean-up,
    and not at all while the caller waits in C++ for the rest of a dead worker's message.
    """

    def _init_workers(self) -> None:
        super()._init_workers()
        paddle.base.core._erase_process_pids(id(self))

    def _init_thread(self) -> None:
        super()._init_thread()
        threading.Thread(target=self._watch, name="anybatch-watch", daemon=True).start()

    def _watch(self) -> None:
        self.ended(None)
        if self._thread_done_event.is_set() or not threading.main_thread().is_alive():
            return
        self._exit_thread_unexpectedly()
        # A caller that is beginning a pass waits for an answer from every worker.
        while not self._shutdown:
            self._resume_worker_cnt = 0
            time.sleep(0.1)

    def ended(self, patience: float | None = 0) -> list[Any]:
        gone = wait([worker.sentinel for worker in self._workers], patience)
        return [worker for worker in self._workers if worker.sentinel in gone]

    def _clear_and_remove_data_queue(self) -> None:
        """Draining could wait for the rest of a message, so the queue is closed instead.

        That also ends such a wait in Paddle's thread, once the workers have gone.
        """
        self._data_queue._writer.close()

    def _shutdown_on_exit(self) -> None:
        lost_one = self.ended()
        super()._shutdown_on_exit()
        if lost_one:
            # One that has not left by now may be waiting for a lock that the dead one held.
            for worker in self._workers:
                worker.kill()


@cache
def _protect_children() -> None:
    """A forked process that collects an old iterator hangs, waiting in C++ for threads that it does not have.

    So it keeps what it inherits. Collection pauses over the fork, since earlier hooks run before ours.
    """
    enabled: list[bool] = []

    def pause() -> None:
        enabled.append(gc.isenabled())
        gc.disable()

    def resume() -> None:
        if enabled and enabled.pop():
            gc.enable()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=gc.freeze)
        os.register_at_fork(before=pause, after_in_parent=resume, after_in_child=resume)


def begin(loader: Any, batches: Any) -> Any:
    """The iterator for a pass over a stock loader. `batches` is that of persistent workers, or None."""
    _protect_children()
    if isinstance(batches, _Watched):
        batches._reset()
        return batches
    watched = loader.num_workers > 0 and all(hasattr(_Stock, name) for name in _NEEDED)
    return _Watched(loader) if watched else iter(loader)


def death(batches: Any, patience: float = 0) -> str | None:
    """How a worker has ended, if one has, or does within `patience` seconds."""
    for worker in batches.ended(patience) if isinstance(batches, _Watched) else ():
        worker.join(1)
        code = worker.exitcode or 0
        return f"exit code {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"
    return None


def shut_down(batches: Any, owner: int) -> None:
    """Paddle 3.3 keeps the thread and the workers of an unfinished pass alive until the program ends."""
    if os.getpid() == owner and hasattr(batches, "_try_shutdown_all"):
        batches._thread_done_event.set()
        batches._thread = None  # It ends by itself. Paddle would wait for it, a whole second at a time.
        getattr(batches, "_shutdown_on_exit", batches._try_shutdown_all)()
