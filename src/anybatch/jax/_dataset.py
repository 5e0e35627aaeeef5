"""Batches as a Grain dataset whose iterator can be saved and restored."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import grain

from anybatch._errors import newer_format
from anybatch._loading._steps import Steps
from anybatch._plan._options import whole
from anybatch.jax._arrays import to_jax
from anybatch.jax._static import Static

_VERSION = 1
# Grain's default holds 500 elements, which here would be batches.
_READ_AHEAD = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)


@dataclass(frozen=True)
class Load:
    """From a position, counted over all epochs, to that batch in NumPy. It runs in Grain's workers.

    `stride` is added to the dataset's indices for each epoch.
    """

    steps: Steps
    static: Static | None
    stride: int

    def __call__(self, position: int) -> tuple[int, int, Any]:
        steps = self.steps
        epoch, step = divmod(position, len(steps))
        collate = steps.collator
        if self.static is not None:
            collate = self.static.collators[self.static.choose(steps.plan(epoch), step)]
        return epoch, step, collate(steps.fetch(epoch, step, epoch * self.stride))


class BatchDataset(grain.IterDataset):  # type: ignore[misc]
    """Each pass has `epochs` epochs. One that runs to its end moves the next pass on to the epochs after it."""

    def __init__(self, load: Load, epochs: int | None, num_workers: int) -> None:
        super().__init__()
        self._load, self._epochs, self._num_workers, self._first = load, epochs, num_workers, 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the first epoch of the next pass."""
        self._first = whole("epoch", epoch, 0)

    def __len__(self) -> int:
        if self._epochs is None:
            raise TypeError("With epochs=None the batches never end, so they have no length.")
        return self._epochs * len(self._load.steps)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> BatchIterator:
        return BatchIterator(self)

    def __str__(self) -> str:
        return "anybatch.jax.batch"


class BatchIterator(grain.DatasetIterator):  # type: ignore[misc]
    """Its state counts the batches delivered, so it does not depend on workers or on reading ahead."""

    def __init__(self, dataset: BatchDataset) -> None:
        super().__init__()
        self._dataset, self._steps = dataset, dataset._load.steps
        self._first, self._epoch, self._step = dataset._first, dataset._first, 0
        self._batches: Any = None
        self._shut = False

    def __next__(self) -> Any:
        if self._shut:
            raise ValueError("The iterator is closed. Make another with iter().")
        if self._batches is None:
            self._batches = self._start()
        try:
            epoch, step, batch = next(self._batches)
            batch = to_jax(batch, self._steps.collator)
        except StopIteration:
            self._stop()
            self._batches = iter(())
            self._epoch, self._step = self._first + (self._dataset._epochs or 0), 0
            self._dataset._first = self._epoch
            raise
        except Exception:
            # The next call tries this batch again, rather than end the pass or leave samples out.
            self._stop()
            raise
        self._epoch, self._step = epoch, step + 1
        return batch

    def get_state(self) -> dict[str, Any]:
        position = {"first_epoch": self._first, "epoch": self._epoch, "step": self._step}
        return {"version": _VERSION, **position, "plan": self._checksum(self._epoch)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        if isinstance(state.get("version"), int) and state["version"] > _VERSION:
            raise newer_format("The state", state["version"], _VERSION)
        if state.get("version") != _VERSION:
            raise ValueError(f"Cannot resume: this is not a version {_VERSION} state of anybatch.jax.batch.")
        epoch, step = int(state["epoch"]), int(state["step"])
        if step and state["plan"] != self._checksum(epoch):
            raise ValueError(
                f"Cannot resume in the middle of epoch {epoch}: the state was saved with other samples, options "
                f"or number of processes. To start that epoch over:\n  batches.set_epoch({epoch})"
            )
        self._stop()
        self._first, self._epoch, self._step = int(state["first_epoch"]), epoch, step

    def start_prefetch(self) -> None:
        if self._batches is None and self._steps.indexed:
            self._batches = self._start()
            self._batches.start_prefetch()

    def close(self) -> None:
        self._shut = True
        self._stop()
        super().close()

    def _stop(self) -> None:
        batches, self._batches = self._batches, None
        if hasattr(batches, "close"):
            batches.close()

    def _checksum(self, epoch: int) -> int:
        return self._steps.plan(epoch).checksum if self._steps.indexed else 0

    def _start(self) -> Any:
        dataset, steps = self._dataset, self._steps
        end = None if dataset._epochs is None else self._first + dataset._epochs
        if not steps.indexed:
            return _replay(steps, self._epoch, self._step, end)
        start, stop = self._epoch * len(steps) + self._step, sys.maxsize if end is None else end * len(steps)
        positions = grain.MapDataset.range(min(start, stop), stop)
        batches = positions.map(dataset._load).to_iter_dataset(_READ_AHEAD)
        if dataset._num_workers and start < stop:
            batches = batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=dataset._num_workers))
        return iter(batches)


def _replay(steps: Steps, first: int, done: int, end: int | None) -> Iterator[tuple[int, int, Any]]:
    """Batches that exist only in turn. Those already delivered are grouped again, but not collated."""
    for epoch in count(first) if end is None else range(first, end):
        step, skipped = None, done if epoch == first else 0
        for step, samples in islice(enumerate(steps.groups(epoch)), skipped, None):
            yield epoch, step, steps.collator(samples)
        if step is None and not skipped:
            return
