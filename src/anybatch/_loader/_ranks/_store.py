"""Exchanging values with the other ranks through the job's store, and waiting for theirs within a time limit."""

from __future__ import annotations

import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from anybatch._loader._ranks._job import Ranks

_TIMEOUT_VARIABLE = "ANYBATCH_RANK_TIMEOUT"
_TIMEOUT_SECONDS = 60.0
_SECONDS_BEFORE_LOGGING = 30.0
_FIRST_PAUSE = 0.002
_LONGEST_PAUSE = 0.25

_log = logging.getLogger("anybatch")


class StoreClosedError(ValueError):
    """The job's store is gone. Unless a launcher holds it, it ends with process 0."""


class StoreClient:
    """Counters and JSON values under our own prefix. No method waits for another rank."""

    def __init__(self, ranks: Ranks) -> None:
        assert ranks.store is not None
        self._store = ranks.store
        self._member = ranks.member

    def add(self, key: str, amount: int = 1) -> int:
        """Add to a counter, and return its new value."""
        with self._reporting_closed_store():
            return int(self._store.add(f"anybatch/count/{key}", amount))

    def count(self, key: str) -> int:
        return self.add(key, 0)

    def write(self, key: str, value: object) -> None:
        text = json.dumps(value)
        with self._reporting_closed_store():
            self._store.set(f"anybatch/value/{key}", text)
        self.add(f"written/{key}")

    def read(self, key: str) -> Any:
        """The value written last, or None. A store's own `get` would wait for one."""
        if not self.count(f"written/{key}"):
            return None
        with self._reporting_closed_store():
            text = self._store.get(f"anybatch/value/{key}")
        return json.loads(text)

    @contextmanager
    def _reporting_closed_store(self) -> Iterator[None]:
        try:
            yield
        # PyTorch reports a lost connection as a RuntimeError, and Paddle 2.6 and 3.3 as a ValueError.
        except (RuntimeError, ValueError, OSError) as error:
            raise StoreClosedError(
                f"Rank {self._member} cannot reach the job's store, so it seems that process 0 has ended "
                "before this rank saw it run this loader. If only this rank is meant to run it, give it all "
                "the samples:\n  world_size=1\nOtherwise put a barrier at the end of the program."
            ) from error


def poll(ranks: Ranks, purpose: str) -> Iterator[None]:
    """Yields at once, and then after ever longer pauses until the time is up."""
    started = time.monotonic()
    timeout = _timeout(ranks)
    pause = _FIRST_PAUSE
    logged = False
    yield
    while (waited := time.monotonic() - started) < timeout:
        if waited > _SECONDS_BEFORE_LOGGING and not logged:
            _log.warning("Rank %d is waiting, for up to %.0f s, %s.", ranks.member, timeout, purpose)
            logged = True
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
        yield


def missing_rank_error(ranks: Ranks, missing: int, consequence: str) -> ValueError:
    """The error for a loader that another rank has not begun in time."""
    return ValueError(
        f"Rank {ranks.member} has waited {_timeout(ranks):g} s for rank {missing} to begin this loader, "
        f"{consequence}. If only this rank is meant to run it, give it all the samples:\n  world_size=1\n"
        f"If rank {missing} is only late, put a barrier before the loop, or allow more seconds in the "
        f"environment variable {_TIMEOUT_VARIABLE}."
    )


def _timeout(ranks: Ranks) -> float:
    """How many seconds this process waits for the others.

    A late rank looks the same as one that will never come. Process 0 is the one that usually runs a loader
    alone, so it gives up soon. It is also the one that is usually late, with a checkpoint or an evaluation,
    so the others wait for as long as is safe before their collectives fail.
    """
    if _TIMEOUT_VARIABLE in os.environ:
        return float(os.environ[_TIMEOUT_VARIABLE])
    if ranks.process == 0:
        return _TIMEOUT_SECONDS
    return max(_TIMEOUT_SECONDS, ranks.timeout / 2)
