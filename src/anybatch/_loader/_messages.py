"""Leaving messages for the other ranks in the job's store, and waiting for theirs within a limit."""

from __future__ import annotations

import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from anybatch._loader._ranks import Ranks

TIMEOUT_VARIABLE = "ANYBATCH_RANK_TIMEOUT"

_TIMEOUT = 60.0
_SILENT_SECONDS = 30.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.25

_log = logging.getLogger("anybatch")


class StoreClosedError(ValueError):
    """The job's store is gone. Unless a launcher holds it, it ends with process 0."""


class Messages:
    """Counters and JSON values under our own prefix. No method waits for another rank."""

    def __init__(self, ranks: Ranks) -> None:
        assert ranks.store is not None
        self._store, self._member = ranks.store, ranks.member

    def add(self, key: str, amount: int = 1) -> int:
        with self._connection():
            return int(self._store.add(f"anybatch/count/{key}", amount))

    def count(self, key: str) -> int:
        return self.add(key, 0)

    def post(self, key: str, value: object) -> None:
        text = json.dumps(value)
        with self._connection():
            self._store.set(f"anybatch/value/{key}", text)
        self.add(f"posted/{key}")

    def read(self, key: str) -> Any:
        """The value posted last, or None. A store's own `get` would wait for one."""
        if not self.count(f"posted/{key}"):
            return None
        with self._connection():
            text = self._store.get(f"anybatch/value/{key}")
        return json.loads(text)

    @contextmanager
    def _connection(self) -> Iterator[None]:
        try:
            yield
        # PyTorch reports a lost connection as a RuntimeError, and Paddle 2.6 and 3.3 as a ValueError.
        except (RuntimeError, ValueError, OSError) as error:
            raise StoreClosedError(
                f"Rank {self._member} cannot reach the job's store, so it seems that process 0 has ended "
                "before this rank saw it run this loader. If only this rank is meant to run it, give it all "
                "the samples:\n  world_size=1\nOtherwise put a barrier at the end of the program."
            ) from error


def timeout_of(ranks: Ranks) -> float:
    """How many seconds this process waits for the others.

    A rank that is late cannot be told from one that will never come. The first process is the one that
    usually runs a loader alone, so it gives up soon. It is also the one that is usually late, with a
    checkpoint or an evaluation, so the others wait for as long as is safe before their collectives fail.
    """
    if TIMEOUT_VARIABLE in os.environ:
        return float(os.environ[TIMEOUT_VARIABLE])
    if ranks.process == 0:
        return _TIMEOUT
    return max(_TIMEOUT, ranks.timeout / 2)


def polls(ranks: Ranks, purpose: str) -> Iterator[None]:
    """Yields at once, and then after ever longer pauses until the time is up."""
    started, limit = time.monotonic(), timeout_of(ranks)
    pause, logged = _FIRST_PAUSE, False
    yield
    while (waited := time.monotonic() - started) < limit:
        if waited > _SILENT_SECONDS and not logged:
            _log.warning("Rank %d is waiting, for up to %.0f s, %s.", ranks.member, limit, purpose)
            logged = True
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
        yield


def run_alone(ranks: Ranks, absent: int, consequence: str) -> ValueError:
    """The error for a loader that another rank has not begun in time."""
    return ValueError(
        f"Rank {ranks.member} has waited {timeout_of(ranks):g} s for rank {absent} to begin this loader, "
        f"{consequence}. If only this rank is meant to run it, give it all the samples:\n  world_size=1\n"
        f"If rank {absent} is only late, put a barrier before the loop, or allow more seconds in the "
        f"environment variable {TIMEOUT_VARIABLE}."
    )
