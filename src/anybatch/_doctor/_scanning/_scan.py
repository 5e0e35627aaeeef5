"""Reading a dataset from start to end, or as far as the limit or the user allows."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
from tqdm.auto import tqdm

from anybatch._core import Tree
from anybatch._doctor._scanning._inspect import SampleInspector
from anybatch._doctor._scanning._log import ScanLog
from anybatch._doctor._scanning._processes import in_processes
from anybatch._doctor._sources import is_stream, length_of, refuse_huge_images

STREAM_SAMPLES = 10_000
STREAM_SECONDS = 20
"""A stream of unknown length may never end. Without a limit, it is read until either of these."""

_FAILURES_IN_A_ROW = 100
_MOST_STREAM_SAMPLES = 24
_FIRST_STREAM_SAMPLES = 4
_CHUNKS_PER_WORKER = 16
_LONGEST_CHUNK = 256


@dataclass
class ScanResult:
    """`stopped` says why the end was not reached: "limit", "interrupted", "unbounded" or "failing"."""

    log: ScanLog
    total: int | None
    stopped: str | None = None
    stream_samples: dict[int, Tree] = dataclasses.field(default_factory=dict)
    """Those samples of a stream that showed something new, since a stream cannot be asked again."""


class _ProgressBar(Protocol):
    def update(self, count: int = 1, /) -> object: ...


def scan(
    dataset: Any, inspector: SampleInspector, *, limit: int | None, workers: int, progress: bool
) -> ScanResult:
    """Give each sample to the inspector. A sample that raises is logged, and Ctrl-C only ends the scan."""
    result = ScanResult(inspector.log, length_of(dataset))
    bounds = [bound for bound in (limit, result.total) if bound is not None]
    count = min(bounds, default=STREAM_SAMPLES)
    # With disable=None the bar shows only in a terminal or a notebook.
    bar = tqdm(total=count, desc="Reading samples", delay=1, leave=False, disable=None if progress else True)
    try:
        with bar, refuse_huge_images():
            if is_stream(dataset) or result.total is None:
                has_ended = _read_stream(dataset, inspector, result, count, bar, timed=not bounds)
                if has_ended:
                    return result
            elif workers and count > 1:
                _read_in_workers(dataset, inspector, count, workers, bar)
            elif bar.disable:
                _read(dataset, inspector, range(count))
            else:
                _read(dataset, inspector, _with_progress(range(count), bar))
    except KeyboardInterrupt:
        result.stopped = "interrupted"
    if result.log.count != result.total and not result.stopped:
        result.stopped = "limit" if bounds else "unbounded"
    return result


def _with_progress(rows: range, bar: _ProgressBar) -> Iterator[int]:
    for row in rows:
        yield row
        bar.update()


def _read(dataset: Sequence[Tree], inspector: SampleInspector, rows: Iterable[int]) -> ScanLog:
    log = inspector.log
    for row in rows:
        try:
            inspector.sample(row, dataset[row])
        except Exception as error:
            inspector.failure(row, error)
        log.count = row + 1
    return log


def _read_stream(
    dataset: Iterable[Tree],
    inspector: SampleInspector,
    result: ScanResult,
    count: int,
    bar: _ProgressBar,
    *,
    timed: bool,
) -> bool:
    """Returns whether the stream came to its end."""
    log = inspector.log
    samples = iter(dataset)
    failures = 0
    deadline = time.monotonic() + STREAM_SECONDS if timed else np.inf
    for row in _with_progress(range(count), bar):
        observations = log.new_observations
        try:
            sample = next(samples)
            inspector.sample(row, sample)
        except StopIteration:
            if failures:
                # A generator that has raised ends at once, so its true length is unknown.
                result.total = None
                result.stopped = "failing"
            else:
                result.total = row
            return True
        except Exception as error:
            inspector.failure(row, error)
            failures += 1
        else:
            failures = 0
            is_wanted = row < _FIRST_STREAM_SAMPLES or log.new_observations > observations
            if is_wanted and len(result.stream_samples) < _MOST_STREAM_SAMPLES:
                result.stream_samples[row] = sample
        log.count = row + 1
        if failures == _FAILURES_IN_A_ROW or time.monotonic() > deadline:
            result.stopped = "failing" if failures else None
            break
    return False


def _read_in_workers(
    dataset: Sequence[Tree], inspector: SampleInspector, count: int, workers: int, bar: _ProgressBar
) -> None:
    step = int(np.clip(count // (_CHUNKS_PER_WORKER * workers), 1, _LONGEST_CHUNK))
    chunks = [range(start, min(start + step, count)) for start in range(0, count, step)]
    read = partial(_read_chunk, dataset, replace(inspector, log=ScanLog()))
    for chunk, log in zip(chunks, in_processes(read, chunks, workers)):
        inspector.log.merge(log)
        bar.update(len(chunk))


def _read_chunk(dataset: Sequence[Tree], inspector: SampleInspector, chunk: range) -> ScanLog:
    inspector.log = ScanLog()
    with refuse_huge_images():
        return _read(dataset, inspector, chunk)
