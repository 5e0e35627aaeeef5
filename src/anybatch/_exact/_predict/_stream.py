"""Reading samples a window at a time, and giving the results in order."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any

from anybatch._core import InputSelector, read_inputs
from anybatch._exact._predict._items import Item
from anybatch._exact._predict._report import PredictReport
from anybatch._exact._predict._runner import WindowRunner
from anybatch._plan import check_integer
from anybatch._sizes import progress_bar

_WINDOW_SAMPLES, _WINDOW_BYTES = 1024, 1 << 30

Results = list[Any] | Iterator[Any]


def run(
    runner: WindowRunner,
    samples: Any,
    *,
    inputs: InputSelector,
    lazy: bool,
    buffer_size: int | None,
    progress: bool,
    with_report: bool,
) -> Results | tuple[Results, PredictReport]:
    """What `predict` returns. The options are its own."""
    if buffer_size is not None:
        buffer_size = check_integer("buffer_size", buffer_size, 1)
    total = None
    with suppress(TypeError):
        total = len(samples)
    results: Results = _results(runner, read_inputs(samples, inputs), total, buffer_size, lazy, progress)
    if not lazy:
        results = list(results)
    if with_report:
        return results, runner.report
    return results


def _results(
    runner: WindowRunner,
    stream: Iterator[Any],
    total: int | None,
    limit: int | None,
    lazy: bool,
    progress: bool,
) -> Iterator[Any]:
    items = (runner.prepare(position, sample) for position, sample in enumerate(stream))
    # Until some results are there, nothing says how large they are: a mask for each detection can be 100 MB.
    room = 2 * runner.batch_size if lazy else _WINDOW_SAMPLES
    with progress_bar(total, "Predicting") if progress else nullcontext() as bar:
        while window := _window(runner, items, limit or room, None if limit else runner.batch_size):
            with runner.evaluating():
                results = runner.run(window, bar.update if bar is not None else lambda count: None)
            if lazy:
                each = runner.count_bytes(results) / len(results)
                room = max(runner.batch_size, min(_WINDOW_SAMPLES, int(_WINDOW_BYTES / (each or 1))))
            del window
            results.reverse()
            while results:
                yield results.pop()


def _window(runner: WindowRunner, items: Iterator[Item], most: int, least: int | None) -> list[Item]:
    """Up to `most` samples. With `least`, fewer if they are large, but at least that many."""
    window, held = [], 0
    for item in items:
        window.append(item)
        held += runner.count_bytes(item.tensors)
        if len(window) == most or (least and len(window) >= least and held >= _WINDOW_BYTES):
            break
    return window
