"""Reading samples a window at a time, and giving the results in order."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from anybatch._core import InputSelector, Tree, read_inputs
from anybatch._exact._predict._items import PreparedSample
from anybatch._exact._predict._report import PredictReport
from anybatch._exact._predict._runner import WindowRunner
from anybatch._plan import check_integer
from anybatch._sizes import progress_bar

_WINDOW_SAMPLES = 1024
_WINDOW_BYTES = 1 << 30

Predictions = list[Tree] | Iterator[Tree]


def predict_samples(
    runner: WindowRunner,
    samples: Any,
    *,
    inputs: InputSelector,
    lazy: bool,
    buffer_size: int | None,
    progress: bool,
    with_report: bool,
) -> Predictions | tuple[Predictions, PredictReport]:
    """What `predict` returns. The options are its own."""
    if buffer_size is not None:
        buffer_size = check_integer("buffer_size", buffer_size, 1)
    total = None
    with suppress(TypeError):
        total = len(samples)
    results: Predictions = _results(runner, read_inputs(samples, inputs), total, buffer_size, lazy, progress)
    if not lazy:
        results = list(results)
    if with_report:
        return results, runner.report
    return results


def _results(
    runner: WindowRunner,
    stream: Iterator[Tree],
    total: int | None,
    buffer_size: int | None,
    lazy: bool,
    progress: bool,
) -> Iterator[Tree]:
    items = (runner.prepare(position, sample) for position, sample in enumerate(stream))
    # Until some results are there, nothing says how large they are: a mask for each detection can be 100 MB.
    room = 2 * runner.batch_size if lazy else _WINDOW_SAMPLES
    with _progress(total, shown=progress) as advance:
        while True:
            if buffer_size is None:
                window = _read_window(runner, items, room)
            else:
                window = list(islice(items, buffer_size))
            if not window:
                return
            with runner.evaluating():
                results = runner.run(window, advance)
            if lazy:
                room = _room_for(runner, results)
            # Hold on to no sample, and to no result that has been given.
            del window
            results.reverse()
            while results:
                yield results.pop()


@contextmanager
def _progress(total: int | None, *, shown: bool) -> Iterator[Callable[[int], object]]:
    """Gives the function to call with each number of samples that have run."""
    if not shown:
        yield lambda count: None
        return
    with progress_bar(total, "Predicting") as bar:
        yield bar.update


def _room_for(runner: WindowRunner, results: list[Tree]) -> int:
    """How many samples the next window may hold, if its results are as large as these."""
    bytes_each = runner.count_bytes(results) / len(results)
    fitting = int(_WINDOW_BYTES / (bytes_each or 1))
    return max(runner.batch_size, min(_WINDOW_SAMPLES, fitting))


def _read_window(runner: WindowRunner, items: Iterator[PreparedSample], most: int) -> list[PreparedSample]:
    """Up to `most` samples. Fewer if they are large, but at least a batch."""
    window = []
    held = 0
    for item in islice(items, most):
        window.append(item)
        held += runner.count_bytes(item.tensors)
        if len(window) >= runner.batch_size and held >= _WINDOW_BYTES:
            break
    return window
