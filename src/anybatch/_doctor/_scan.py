"""Reading a dataset from start to end, or as far as the limit or the user allows."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from anybatch._doctor._inspect import Inspector
from anybatch._doctor._ledger import Ledger
from anybatch._doctor._processes import in_processes

STREAM_SAMPLES = 10_000
STREAM_SECONDS = 20
"""A stream of unknown length may never end. Without a limit, it is read until either of these."""

_FAILURES_IN_A_ROW = 100
_MOST_WITNESSES = 24
_CHUNK = 256


@dataclass
class Scan:
    """`stopped` says why the end was not reached: "limit", "interrupted", "unbounded" or "failing"."""

    ledger: Ledger
    total: int | None
    stopped: str | None = None
    witnesses: dict[int, Any] = field(default_factory=dict)
    """Those samples of a stream that showed something new, since a stream cannot be asked again."""


def is_stream(dataset: Any) -> bool:
    if not hasattr(dataset, "__getitem__") and not hasattr(dataset, "__iter__"):
        raise TypeError(
            "The doctor takes a dataset that can be indexed or iterated, or the path of its files; "
            f"got {type(dataset).__name__}."
        )
    bases = [base.__name__ for base in type(dataset).__mro__]
    if "DataLoader" in bases:
        raise TypeError(
            "The doctor reads samples, not batches. Pass the loader's dataset:\n  ab.doctor(loader.dataset)"
        )
    iterable = hasattr(dataset, "__iter__") and length_of(dataset) is None
    return iterable or "IterableDataset" in bases or not hasattr(dataset, "__getitem__")


def length_of(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError, RuntimeError):
        return None


@contextmanager
def guarded() -> Iterator[None]:
    """Refuse an image that Pillow finds too large, before it is decoded."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Image size .* could be decompression bomb")
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="anybatch")
        yield


def scan(dataset: Any, inspector: Inspector, *, limit: int | None, workers: int, progress: bool) -> Scan:
    result = Scan(inspector.ledger, length_of(dataset))
    known = [bound for bound in (limit, result.total) if bound is not None]
    count = min(known) if known else STREAM_SAMPLES
    # With disable=None the bar shows only in a terminal or a notebook.
    bar = tqdm(total=count, desc="Reading samples", delay=1, leave=False, disable=None if progress else True)
    try:
        with bar, guarded():
            if is_stream(dataset) or result.total is None:
                if _read_stream(dataset, inspector, result, count, bar, timed=not known):
                    return result
            elif workers and count > 1:
                _read_in_workers(dataset, inspector, count, workers, bar)
            else:
                _read(dataset, inspector, range(count) if bar.disable else _counted(range(count), bar))
    except KeyboardInterrupt:
        result.stopped = "interrupted"
    if result.ledger.count != result.total:
        result.stopped = result.stopped or ("limit" if known else "unbounded")
    return result


def _counted(rows: range, bar: Any) -> Iterator[int]:
    for row in rows:
        yield row
        bar.update()


def _read(dataset: Any, inspector: Inspector, rows: Any) -> Ledger:
    ledger = inspector.ledger
    for row in rows:
        try:
            inspector.sample(row, dataset[row])
        except Exception as error:
            inspector.failure(row, error)
        ledger.count = row + 1
    return ledger


def _read_stream(
    dataset: Any, inspector: Inspector, result: Scan, count: int, bar: Any, *, timed: bool
) -> bool:
    """Returns whether the stream came to its end."""
    ledger, samples, failures = inspector.ledger, iter(dataset), 0
    deadline = time.monotonic() + STREAM_SECONDS if timed else np.inf
    for row in _counted(range(count), bar):
        novelties = ledger.novelties
        try:
            inspector.sample(row, sample := next(samples))
        except StopIteration:
            # A generator that has raised ends at once, so its true length is unknown.
            result.total, result.stopped = (None, "failing") if failures else (row, None)
            return True
        except Exception as error:
            inspector.failure(row, error)
            failures += 1
        else:
            failures = 0
            if (row < 4 or ledger.novelties > novelties) and len(result.witnesses) < _MOST_WITNESSES:
                result.witnesses[row] = sample
        ledger.count = row + 1
        if failures == _FAILURES_IN_A_ROW or time.monotonic() > deadline:
            result.stopped = "failing" if failures else None
            break
    return False


def _read_in_workers(dataset: Any, inspector: Inspector, count: int, workers: int, bar: Any) -> None:
    step = int(np.clip(count // (16 * workers), 1, _CHUNK))
    chunks = [range(start, min(start + step, count)) for start in range(0, count, step)]
    read = partial(_read_chunk, dataset, replace(inspector, ledger=Ledger()))
    for chunk, ledger in zip(chunks, in_processes(read, chunks, workers)):
        inspector.ledger.merge(ledger)
        bar.update(len(chunk))


def _read_chunk(dataset: Any, inspector: Inspector, chunk: range) -> Ledger:
    inspector.ledger = Ledger()
    with guarded():
        return _read(dataset, inspector, chunk)


def stand_in(dataset: Any) -> Any:
    """A shallow copy to read from, so that a file opened on first use is not inherited by the workers."""
    kind: Any = type(dataset)
    # A copy with a finaliser would close what the original still uses.
    if kind.__new__ is not object.__new__ or hasattr(kind, "__del__") or not hasattr(dataset, "__dict__"):
        return dataset
    if any(getattr(base, "__slots__", ()) for base in kind.__mro__):
        return dataset
    twin = object.__new__(kind)
    vars(twin).update(vars(dataset))
    if "dataset" in vars(twin):
        vars(twin)["dataset"] = stand_in(twin.dataset)
    if isinstance(vars(twin).get("datasets"), list):
        vars(twin)["datasets"] = [stand_in(part) for part in twin.datasets]
    return twin
