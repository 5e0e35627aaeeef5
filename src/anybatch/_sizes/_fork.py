"""A forked process that runs functions on its own copy of a dataset. Nothing of the dataset is pickled."""

from __future__ import annotations

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from anybatch._core import BatchError, _InWorker

AVAILABLE = sys.platform == "linux" and os.path.isdir("/proc/self/fd")

_IDLE_SHARE = 0.02
"""A process that uses less of a core than this, and reads no sample, is waiting for something."""
_SECONDS_BETWEEN_SIGNS = 0.5
_SIGN_OF_LIFE = b""

_parent: Connection | None = None
_last_sign = 0.0


class Stuck(Exception):
    """The process waits, most likely for one of the program's threads: a fork has none of them."""


class NoAnswer(Exception):
    """The process could not give its answer. The message says why."""


class Died(NoAnswer):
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

    def receive(self, patience: float) -> Any:
        """The next result, or its error. Raises `Stuck` after `patience` seconds without progress."""
        message = _SIGN_OF_LIFE
        try:
            while message == _SIGN_OF_LIFE:
                self._wait(patience)
                message = self._connection.recv_bytes()
        except (EOFError, OSError) as error:
            raise Died("the process that read it died: a decoder crashed, or memory ran out") from error
        result, error_raised, trace = pickle.loads(message)
        if error_raised is not None:
            raise error_raised from _InWorker(f"\n{trace}")
        return result

    def close(self) -> None:
        self._connection.close()
        # A program that reaps all of its children may have been quicker.
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)

    def _wait(self, patience: float) -> None:
        used = self._cpu_seconds()
        while not self._connection.poll(patience):
            before, used = used, self._cpu_seconds()
            if used - before < _IDLE_SHARE * patience:
                raise Stuck

    def _cpu_seconds(self) -> float:
        after_name = Path(f"/proc/{self._pid}/stat").read_bytes().rpartition(b")")[2].split()
        user_ticks, system_ticks = after_name[11:13]
        return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def report_progress() -> None:
    """In the forked process, say that a sample has been read. A slow disk is then not taken for a hang."""
    global _last_sign
    if _parent is not None and time.monotonic() - _last_sign > _SECONDS_BETWEEN_SIGNS:
        _last_sign = time.monotonic()
        _parent.send_bytes(_SIGN_OF_LIFE)


def _serve(dataset: object, parent: Connection) -> NoReturn:
    global _parent
    try:
        from anybatch._sizes._isolate import isolate

        gc.freeze()
        gc.enable()
        isolate(keep=parent.fileno())
        _parent = parent
        if torch := sys.modules.get("torch"):
            # A forked process hangs in the thread pool that it inherits.
            torch.set_num_threads(1)
        while True:
            function, arguments = pickle.loads(parent.recv_bytes())
            parent.send_bytes(_answer(function, dataset, arguments))
    finally:
        # No exit handler or finaliser of the program's runs here, and no buffer of its files is flushed.
        os._exit(0)


def _answer(function: Callable[..., object], dataset: object, arguments: tuple[object, ...]) -> bytes:
    try:
        return pickle.dumps((function(dataset, *arguments), None, ""), pickle.HIGHEST_PROTOCOL)
    except BatchError as error:
        return pickle.dumps((None, error, traceback.format_exc()))
    except Exception as error:
        return pickle.dumps((None, NoAnswer(f"reading it raised {error!r}"), traceback.format_exc()))
