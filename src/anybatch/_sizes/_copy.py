"""Reading a dataset in a way that its program cannot notice.

A loader needs a few samples to infer dtypes, and may need all of them for their sizes. But a read may
open a file that the workers must not inherit, transform a stored array in place, or advance a counter or a
generator. So all such reads go to a copy, which is thrown away:

    >>> from collections import deque
    >>> dataset = deque(["first", "second"])
    >>> with DatasetCopy(dataset) as copy:
    ...     copy.call(deque.popleft)
    'first'
    >>> len(dataset)
    2

On Linux the copy is a forked process. Elsewhere, and for a dataset that cannot work in a fork because it
waits for threads or uses CUDA, it is a clone in this process. A plain list needs no copy.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from anybatch._core import BatchError, preserved_random_state
from anybatch._sizes import _fork
from anybatch._sizes._clone import clone

_Result = TypeVar("_Result")
_Arguments = tuple[object, ...]

_PLAIN_CONTAINERS = (list, tuple, range, np.ndarray)
_TASKS_AHEAD = 4
# Seconds without progress. A hang is likeliest at the first reads, and a slow server during a long scan.
_STALL_SECONDS = 5.0
_SCAN_STALL_SECONDS = 60.0

READ_IN_PROCESS = "sizes=ab.find_sizes(dataset, num_workers=0)"

# Datasets that the user has had read in this process, by id. A loader may then read its few samples there too.
_read_in_process: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


class CannotCopyError(BatchError):
    """The dataset cannot be read without its program noticing."""


class DatasetCopy:
    """Runs module-level functions on a copy of `dataset`, which is made at the first call.

    With `in_process`, the user has asked for the reads to happen in this process. They go to a clone if the
    dataset allows one, and else to the dataset itself.
    """

    def __init__(self, dataset: Any, *, in_process: bool = False) -> None:
        self.dataset = dataset
        if in_process:
            with suppress(TypeError):  # Not every object can be weakly referenced.
                _read_in_process[id(dataset)] = dataset
        self._in_process = in_process or id(dataset) in _read_in_process
        self._uses_fork = _fork.AVAILABLE and not self._in_process and type(dataset) not in _PLAIN_CONTAINERS
        self._processes: list[_fork.ForkedDataset] = []
        self._unanswered = 0
        self._clone: object = None

    def __enter__(self) -> DatasetCopy:
        return self

    def __exit__(self, *_: object) -> None:
        self._end_processes()
        self._clone = None

    def call(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        """`function(copy, *arguments)`. The arguments and the result must pickle."""
        (result,) = self._run(function, [arguments], 1, _STALL_SECONDS)
        return result

    def scan(
        self, function: Callable[..., _Result], tasks: Sequence[_Arguments], workers: int
    ) -> Iterator[_Result]:
        """`function(copy, *task)` for each task in order, by up to `workers` processes."""
        return self._run(function, tasks, max(workers, 1), _SCAN_STALL_SECONDS)

    def _run(
        self,
        function: Callable[..., _Result],
        tasks: Sequence[_Arguments],
        workers: int,
        stall_seconds: float,
    ) -> Iterator[_Result]:
        done = 0
        if self._uses_fork:
            try:
                for result in self._run_forked(function, tasks, workers, stall_seconds):
                    yield result
                    done += 1
            except _fork.ForkStalledError:
                self._uses_fork = False
            except (BatchError, _fork.ForkFailedError) as error:
                if "CUDA" in str(error):
                    self._uses_fork = False
                elif isinstance(error, BatchError):
                    raise
                else:
                    raise _cannot_copy(str(error)) from error
        # Whatever no fork has answered.
        for task in tasks[done:]:
            with preserved_random_state():
                result = function(self._in_this_process(), *task)
            yield result

    def _run_forked(
        self,
        function: Callable[..., _Result],
        tasks: Sequence[_Arguments],
        workers: int,
        stall_seconds: float,
    ) -> Iterator[_Result]:
        if self._unanswered:
            # An earlier scan was left half way, and its answers must not be taken for these.
            self._end_processes()
        try:
            while len(self._processes) < workers:
                self._processes.append(_fork.ForkedDataset(self.dataset))
        except OSError as error:
            raise _fork.ForkFailedError(f"no process could be started for it ({error})") from error
        for position in range(len(tasks)):
            first_unsent = position + self._unanswered
            stop = min(len(tasks), position + _TASKS_AHEAD * workers)
            for ahead in range(first_unsent, stop):
                self._processes[ahead % workers].send(function, tasks[ahead])
                self._unanswered += 1
            result = self._processes[position % workers].receive(stall_seconds)
            self._unanswered -= 1
            yield result

    def _in_this_process(self) -> object:
        if type(self.dataset) in _PLAIN_CONTAINERS:
            return self.dataset
        if self._clone is None:
            try:
                self._clone = clone(self.dataset)
            except Exception as error:
                if not self._in_process:
                    raise _cannot_copy(
                        f"it does not work in a fork, and cannot be cloned: {error}"
                    ) from error
                self._clone = self.dataset
        return self._clone

    def _end_processes(self) -> None:
        while self._processes:
            self._processes.pop().close()
        self._unanswered = 0


def _cannot_copy(reason: str) -> CannotCopyError:
    return CannotCopyError(
        f"Sizes are read from a copy of the dataset, so that reading cannot change it, but {reason}.\n"
        "Give the sizes that the samples have after their transforms, or have them read from the dataset "
        f"itself:\n  {READ_IN_PROCESS}"
    )
