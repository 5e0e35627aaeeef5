"""Reading a dataset in a way that its program cannot notice.

A loader needs a few samples to learn dtypes, and all of them to learn sizes. But a read may open a file
that the workers must not inherit, transform a stored array in place, or advance a counter or a generator.
So all such reads go to a copy, which is thrown away:

    with DatasetCopy(dataset) as copy:
        shape = copy.call(shape_of_sample, 7)    # runs shape_of_sample(the copy, 7)

On Linux the copy is a forked process. Elsewhere, and for a dataset that cannot work in a fork because it
waits for threads or uses CUDA, it is a clone in this process. A plain list needs no copy.
"""

from __future__ import annotations

import random
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from anybatch._core import BatchError, preserved_random_state
from anybatch._sizes import _fork
from anybatch._sizes._clone import clone

Result = TypeVar("Result")
Task = tuple[object, ...]

_PLAIN_CONTAINERS = (list, tuple, range, np.ndarray)
_TASKS_AHEAD = 4
# Seconds without progress. A hang is likeliest at the first reads, and a slow server during a long scan.
_PATIENCE, _SCAN_PATIENCE = 5.0, 60.0

READ_IT_HERE = "sizes=ab.find_sizes(dataset, num_workers=0)"

# Datasets that the user has had read in this process, by id. A loader may then read its few samples there too.
_read_here: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class CannotCopy(BatchError):
    """The dataset cannot be read without its program noticing."""


class DatasetCopy:
    """Runs module-level functions on a copy of `dataset`, which is made at the first call.

    With `here`, the user has asked for the reads. They happen in this process: on a clone if the dataset
    allows one, and else on the dataset itself.
    """

    def __init__(self, dataset: Any, *, here: bool = False) -> None:
        self.dataset = dataset
        if here:
            with suppress(TypeError):
                _read_here[id(dataset)] = dataset
        self._here = here = here or id(dataset) in _read_here
        self._forks = _fork.AVAILABLE and not here and type(dataset) not in _PLAIN_CONTAINERS
        self._processes: list[_fork.ForkedDataset] = []
        self._unanswered = 0
        self._clone: Any = None

    def __enter__(self) -> DatasetCopy:
        return self

    def __exit__(self, *_: object) -> None:
        self._end_processes()
        self._clone = None

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        """`function(copy, *arguments)`. The arguments and the result must pickle."""
        (result,) = self._run(function, [arguments], 1, _PATIENCE)
        return result

    def scan(self, function: Callable[..., Result], tasks: Sequence[Task], workers: int) -> Iterator[Result]:
        """`function(copy, *task)` for each task in order, by up to `workers` processes."""
        return self._run(function, tasks, max(workers, 1), _SCAN_PATIENCE)

    def _run(
        self, function: Callable[..., Result], tasks: Sequence[Task], workers: int, patience: float
    ) -> Iterator[Result]:
        done = 0
        if self._forks:
            try:
                for result in self._run_forked(function, tasks, workers, patience):
                    yield result
                    done += 1
            except _fork.Stuck:
                self._forks = False
            except (BatchError, _fork.NoAnswer) as error:
                if "CUDA" in str(error):
                    self._forks = False
                elif isinstance(error, BatchError):
                    raise
                else:
                    raise _cannot_copy(str(error)) from error
        for task in tasks[done:]:
            with preserved_random_state():
                result = function(self._in_this_process(), *task)
            yield result

    def _run_forked(
        self, function: Callable[..., Result], tasks: Sequence[Task], workers: int, patience: float
    ) -> Iterator[Result]:
        if self._unanswered:
            # An earlier scan was left half way, and its answers must not be taken for these.
            self._end_processes()
        try:
            while len(self._processes) < workers:
                self._processes.append(_fork.ForkedDataset(self.dataset))
        except OSError as error:
            raise _fork.NoAnswer(f"no process could be started for it ({error})") from error
        for position in range(len(tasks)):
            for ahead in range(
                position + self._unanswered, min(len(tasks), position + _TASKS_AHEAD * workers)
            ):
                self._processes[ahead % workers].send(function, tasks[ahead])
                self._unanswered += 1
            result = self._processes[position % workers].receive(patience)
            self._unanswered -= 1
            yield result

    def _in_this_process(self) -> Any:
        if type(self.dataset) in _PLAIN_CONTAINERS:
            return self.dataset
        if self._clone is None:
            try:
                self._clone = clone(self.dataset)
            except Exception as error:
                if not self._here:
                    raise _cannot_copy(
                        f"it does not work in a fork, and cannot be cloned: {error}"
                    ) from error
                self._clone = self.dataset
        return self._clone

    def _end_processes(self) -> None:
        while self._processes:
            self._processes.pop().close()
        self._unanswered = 0


def load_sample(dataset: Any, index: int, seed: int) -> Any:
    """Seeded, so that all ranks see the same sample, and so make the same plan, despite a random transform."""
    seed %= 2**32
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
    sample = dataset[index]
    _fork.report_progress()
    return sample


def read_batch(dataset: Any, indices: Sequence[int]) -> Any:
    """The samples of one batch, as PyTorch's loader reads them."""
    read_many = getattr(dataset, "__getitems__", None)
    if read_many and not _gives_arrow_tables(dataset):
        return read_many(indices)
    samples = []
    for index in indices:
        samples.append(dataset[index])
        _fork.report_progress()
    return samples


def _cannot_copy(reason: str) -> CannotCopy:
    return CannotCopy(
        f"Sizes are read from a copy of the dataset, so that reading cannot change it, but {reason}.\n"
        "Give the sizes that the samples have after their transforms, or have them read from the dataset "
        f"itself:\n  {READ_IT_HERE}"
    )


def _gives_arrow_tables(dataset: Any) -> bool:
    """In these formats, `__getitems__` of Datasets 5.2 raises: test_a_hugging_face_dataset_in_every_format."""
    format = getattr(dataset, "format", None) if type(dataset).__module__.startswith("datasets.") else None
    return isinstance(format, dict) and format.get("type") in ("arrow", "polars")
