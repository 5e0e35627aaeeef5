"""Reading a dataset from start to end, or as far as the limit or the user allows."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from anybatch._doctor._scanning._inspect import SampleInspector
from anybatch._doctor._scanning._log import ScanLog
from anybatch._doctor._scanning._processes import in_processes
from anybatch._doctor._sources import is_stream, length_of, refuse_huge_images

STREAM_SAMPLES = 10_000
STREAM_SECONDS = 20
"""A stream of unknown length may never end. Without a limit, it is read until either of these."""

_FAILURES_IN_A_ROW = 100
_MOST_STREAM_SAMPLES = 24
_CHUNK = 256


@dataclass
class ScanResult:
    """`stopped` says why the end was not reached: "limit", "interrupted", "unbounded" or "failing"."""

    log: ScanLog
    total: int | None
    stopped: str | None = None
    stream_samples: dict[int, Any] = dataclasses.field(default_factory=dict)
    """Those samples of a stream that showed something new, since a stream cannot be asked again."""


def scan(
    dataset: Any, inspector: SampleInspector, *, limit: int | None, workers: int, progress: bool
) -> ScanResult:
    result = ScanResult(inspector.log, length_of(dataset))
    known = [bound for bound in (limit, result.total) if bound is not None]
    count = min(known) if known else STREAM_SAMPLES
    # With disable=None the bar shows only in a terminal or a notebook.
    bar = tqdm(total=count, desc="Reading samples", delay=1, leave=False, disable=None if progress else True)
    try:
        with bar, refuse_huge_images():
            if is_stream(dataset) or result.total is None:
                if _read_stream(dataset, inspector, result, count, bar, timed=not known):
                    return result
            elif workers and count > 1:
                _read_in_workers(dataset, inspector, count, workers, bar)
            else:
                _read(dataset, inspector, range(count) if bar.disable else _counted(range(count), bar))
    except KeyboardInterrupt:
        result.stopped = "interrupted"
    if result.log.count != result.total:
        result.stopped = result.stopped or ("limit" if known else "unbounded")
    return result


def _counted(rows: range, bar: Any) -> Iterator[int]:
    for row in rows:
        yield row
        bar.update()


def _read(dataset: Any, inspector: SampleInspector, rows: Any) -> ScanLog:
    log = inspector.log
    for row in rows:
        try:
            inspector.sample(row, dataset[row])
        except Exception as error:
            inspector.failure(row, error)
        log.count = row + 1
    return log


def _read_stream(
    dataset: Any, inspector: SampleInspector, result: ScanResult, count: int, bar: Any, *, timed: bool
) -> bool:
    """Returns whether the stream came to its end."""
    log, samples, failures = inspector.log, iter(dataset), 0
    deadline = time.monotonic() + STREAM_SECONDS if timed else np.inf
    for row in _counted(range(count), bar):
        new_observations = log.new_observations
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
            if (row < 4 or log.new_observations > new_observations) and len(
                result.stream_samples
            ) < _MOST_STREAM_SAMPLES:
                result.stream_samples[row] = sample
        log.count = row + 1
        if failures == _FAILURES_IN_A_ROW or time.monotonic() > deadline:
            result.stopped = "failing" if failures else None
            break
    return False


def _read_in_workers(dataset: Any, inspector: SampleInspector, count: int, workers: int, bar: Any) -> None:
    step = int(np.clip(count // (16 * workers), 1, _CHUNK))
    chunks = [range(start, min(start + step, count)) for start in range(0, count, step)]
    read = partial(_read_chunk, dataset, replace(inspector, log=ScanLog()))
    for chunk, log in zip(chunks, in_processes(read, chunks, workers)):
        inspector.log.merge(log)
        bar.update(len(chunk))


def _read_chunk(dataset: Any, inspector: SampleInspector, chunk: range) -> ScanLog:
    inspector.log = ScanLog()
    with refuse_huge_images():
        return _read(dataset, inspector, chunk)
