"""Batches as a Grain dataset whose iterator can be saved and restored."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import grain

from anybatch._core import BatchError, newer_format
from anybatch._loader import Pass, Steps
from anybatch._plan import check_integer
from anybatch.jax._arrays import to_jax
from anybatch.jax._static import Static

_VERSION = 1
# Grain's default holds 500 elements, which here would be batches.
_READ_AHEAD = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)


@dataclass(frozen=True)
class Load:
    """From a position, counted over all epochs, to that batch in NumPy. It runs in Grain's workers.

    With `later_epochs`, each epoch is read at indices one length further on. `given` is the dataset
    before its splits were fixed, which the first states read. Such a state finishes its `given_epoch` there.
    """

    steps: Steps
    static: Static | None
    later_epochs: bool
    given: Any
    given_epoch: int | None = None

    def __call__(self, position: int) -> tuple[int, int, Any]:
        steps = self.steps
        epoch, step = divmod(position, len(steps))
        if epoch == self.given_epoch:
            steps = copy.copy(steps)
            steps.dataset = self.given
        collate = steps.collator
        if self.static is not None:
            collate = self.static.collators[self.static.choose(steps.plan(epoch), step)]
        offset = epoch * steps.count if self.later_epochs else 0
        return epoch, step, steps.fetch(epoch, step, offset).collate(collate)


class BatchDataset(grain.IterDataset):  # type: ignore[misc]
    """Each pass has `epochs` epochs. One that runs to its end moves the next pass on to the epochs after it.

    `with_fillers` plans the same samples with filler rows, for a state that was saved from such batches.
    """

    def __init__(
        self, load: Load, epochs: int | None, num_workers: int, with_fillers: Callable[[], Load] | None
    ) -> None:
        super().__init__()
        self._with_fillers = with_fillers
        self._load, self._epochs, self._num_workers, self._first = load, epochs, num_workers, 0
        self._named = False

    def set_epoch(self, epoch: int) -> None:
        """Choose the first epoch of the next pass. From then on, a stream's own `set_epoch` is told each epoch."""
        self._first, self._named = check_integer("epoch", epoch, 0), True

    def __len__(self) -> int:
        if self._epochs is None:
            raise TypeError("With epochs=None the batches never end, so they have no length.")
        return self._epochs * len(self._load.steps.with_current_length())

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
        self._dataset, self._load = dataset, dataset._load
        self._steps = self._load.steps.with_current_length()
        self._named, self._full_batches = dataset._named, True
        self._given_epoch: int | None = None
        self._pass: Pass | None = None
        self._taken = 0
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
            self._check_ranks(epoch, step)
            batch = to_jax(batch, self._steps.collator)
        except StopIteration:
            self._stop()
            self._batches = iter(())
            self._epoch, self._step = self._first + (self._dataset._epochs or 0), 0
            self._dataset._first = self._epoch
            if self._pass is not None:
                self._pass.at_end(self._taken)
            raise
        except Exception:
            # The next call tries this batch again, rather than end the pass or leave samples out.
            self._stop()
            raise
        self._epoch, self._step = epoch, step + 1
        self._taken += 1
        return batch

    def get_state(self) -> dict[str, Any]:
        position = {"first_epoch": self._first, "epoch": self._epoch, "step": self._step}
        reading = {"named": self._named, "full_batches": self._full_batches, "given_epoch": self._given_epoch}
        return {"version": _VERSION, **position, **reading, **_identity(self._steps, self._epoch)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        if isinstance(state.get("version"), int) and state["version"] > _VERSION:
            raise newer_format("The state", state["version"], _VERSION)
        if state.get("version") != _VERSION:
            raise ValueError(f"Cannot resume: this is not a version {_VERSION} state of anybatch.jax.batch.")
        epoch, step = int(state["epoch"]), int(state["step"])
        if step and not self._take_up_plan_of(state, epoch):
            raise ValueError(
                f"Cannot resume in the middle of epoch {epoch}: the state was saved with other samples, options "
                f"or number of processes. To start that epoch over:\n  batches.set_epoch({epoch})"
            )
        self._stop()
        self._first, self._epoch, self._step = int(state["first_epoch"]), epoch, step
        self._named, self._full_batches = state.get("named", False), state.get("full_batches", False)
        self._given_epoch = state.get("given_epoch", epoch if step else None)
        self._pass = None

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

    def _take_up_plan_of(self, state: Mapping[str, Any], epoch: int) -> bool:
        """Whether the state is of these batches. If they had filler rows, they have them to the end of the pass."""
        for plan in (lambda: self._dataset._load, self._dataset._with_fillers):
            if plan is None:
                continue
            load = plan()
            steps = self._steps if load is self._load else load.steps.with_current_length()
            # The first states held only the checksum of the plan.
            if all(state.get(key, value) == value for key, value in _identity(steps, epoch).items()):
                self._load, self._steps = load, steps
                return True
        return False

    def _check_ranks(self, epoch: int, step: int) -> None:
        if self._pass is None or (self._steps.stream is None and self._pass.share.epoch != epoch):
            if self._pass is not None:
                self._pass.at_end(self._taken)
            self._pass, self._taken = self._steps.begin_pass(epoch, step), 0
        self._pass.before_batch(self._taken)

    def _start(self) -> Any:
        dataset, steps = self._dataset, self._steps
        end = None if dataset._epochs is None else self._first + dataset._epochs
        if not steps.indexed:
            return self._replay(self._epoch, self._step, end)
        start, stop = self._epoch * len(steps) + self._step, sys.maxsize if end is None else end * len(steps)
        positions = grain.MapDataset.range(min(start, stop), stop)
        load = replace(self._load, steps=steps, given_epoch=self._given_epoch)
        batches = positions.map(load).to_iter_dataset(_READ_AHEAD)
        if dataset._num_workers and start < stop:
            batches = batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=dataset._num_workers))
        return iter(batches)

    def _replay(self, first: int, done: int, end: int | None) -> Iterator[tuple[int, int, Any]]:
        """Batches that exist only in turn. Those already delivered are grouped again, but not collated."""
        steps = self._steps
        for epoch in count(first) if end is None else range(first, end):
            if self._named and steps.stream is not None and hasattr(steps.dataset, "set_epoch"):
                steps.dataset.set_epoch(epoch)
            skipped, found = done if epoch == first else 0, 0
            for found, group in enumerate(steps.groups(epoch, full=self._full_batches), 1):
                if found > skipped:
                    yield epoch, found - 1, group.collate(steps.collator)
            if found < skipped or (not found and epoch > first):
                raise BatchError(
                    f"The stream gave {found:,} batches when it was read again for epoch {epoch}, fewer than "
                    "before. For several epochs, for resuming and for going on after an error, give a stream "
                    "that starts over each time."
                )
            if not found:
                return


def _identity(steps: Steps, epoch: int) -> dict[str, int]:
    if steps.indexed:
        return {"plan": steps.plan(epoch).checksum, "world_size": steps.world_size}
    return {"plan": 0, "world_size": steps.world_size, "options": steps.fingerprint()}
