"""A forked process that runs functions on its own copy of a dataset. Nothing of the dataset is pickled.

A fork has none of the program's threads, so a dataset that waits for one would wait for ever. The parent takes
the child for stalled when it neither sends a heartbeat nor uses the CPU, and can then try another kind of copy.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from anybatch._core import BatchError, WorkerTraceback
from anybatch._sizes._read import start_heartbeats

AVAILABLE = sys.platform == "linux" and os.path.isdir("/proc/self/fd")

_IDLE_SHARE = 0.02
"""A process that uses less of a core than this, and reads no sample, is waiting for something."""
_HEARTBEAT = b""


class ForkStalledError(Exception):
    """The process waits, most likely for one of the program's threads: a fork has none of them."""


class ForkFailedError(Exception):
    """The process could not give its answer. The message says why."""


class ForkDiedError(ForkFailedError):
    """The process has died."""


class ForkedDataset:
    """Answers each `send` with one `receive`, in order."""

    def __init__(self, dataset: object) -> None:
        self._connection, childs_end = multiprocessing.Pipe()
        # Collecting the program's garbage in the child could wait for threads that are not there.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            with warnings.catch_warnings():
                # Python and JAX warn that a fork with threads may hang. `receive` watches for that.
                warnings.simplefilter("ignore")
                self._pid = os.fork()
                if self._pid == 0:
                    _serve(dataset, childs_end)
        finally:
            if was_collecting:
                gc.enable()
            childs_end.close()

    def send(self, function: Callable[..., object], arguments: tuple[object, ...]) -> None:
        """Ask for `function(dataset, *arguments)`."""
        with suppress(ConnectionError):  # `receive` reports a process that has died.
            self._connection.send_bytes(pickle.dumps((function, arguments)))

    def receive(self, stall_seconds: float) -> Any:
        """The next result, or its error. Raises `ForkStalledError` after `stall_seconds` seconds without progress."""
        message = _HEARTBEAT
        try:
            while message == _HEARTBEAT:
                self._wait(stall_seconds)
                message = self._connection.recv_bytes()
        except (EOFError, OSError) as error:
            raise ForkDiedError(
                "the process that read it died: a decoder crashed, or memory ran out"
            ) from error
        result, error_raised, trace = pickle.loads(message)
        if error_raised is not None:
            raise error_raised from WorkerTraceback(f"\n{trace}")
        return result

    def close(self) -> None:
        self._connection.close()
        # A program that reaps all of its children may have been quicker.
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)

    def _wait(self, stall_seconds: float) -> None:
        used = self._cpu_seconds()
        while not self._connection.poll(stall_seconds):
            used_before = used
            used = self._cpu_seconds()
            if used - used_before < _IDLE_SHARE * stall_seconds:
                raise ForkStalledError

    def _cpu_seconds(self) -> float:
        after_name = Path(f"/proc/{self._pid}/stat").read_bytes().rpartition(b")")[2].split()
        user_ticks, system_ticks = after_name[11:13]  # utime and stime in proc(5).
        return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def _serve(dataset: object, parent: Connection) -> NoReturn:
    try:
        # Imported here because it needs fcntl, which Windows lacks.
        from anybatch._sizes._isolate import isolate

        gc.freeze()
        gc.enable()
        isolate(keep=parent.fileno())
        start_heartbeats(lambda: parent.send_bytes(_HEARTBEAT))
        torch = sys.modules.get("torch")
        if torch is not None:
            # A forked process hangs in the thread pool that it inherits.
            torch.set_num_threads(1)
        while True:
            function, arguments = pickle.loads(parent.recv_bytes())
            parent.send_bytes(_answer(function, dataset, arguments))
    finally:
        # No exit handler or finaliser of the program's runs here, and no buffer of its files is flushed.
        os._exit(0)


def _answer(function: Callable[..., object], dataset: object, arguments: tuple[object, ...]) -> bytes:
    """The pickle of the result, the error and its traceback."""
    try:
        return pickle.dumps((function(dataset, *arguments), None, ""), pickle.HIGHEST_PROTOCOL)
    except BatchError as error:
        return pickle.dumps((None, error, traceback.format_exc()))
    except Exception as error:
        return pickle.dumps((None, ForkFailedError(f"reading it raised {error!r}"), traceback.format_exc()))
