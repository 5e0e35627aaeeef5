"""Batches as a Grain dataset whose iterator can be saved and restored.

A dataset with indices is read as `range(positions).map(load)`, where a position counts the batches of all epochs. So
resuming only starts that range later. A stream is read again from the start of the epoch.

The iterator's state is a stored format: tests/jax/test_stored.py.
"""

from __future__ import annotations

import copy
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import grain

from anybatch._core import BatchError, Tree, newer_format
from anybatch._loader import BatchSource, Pass
from anybatch._plan import check_integer
from anybatch.jax._grain._device import to_jax
from anybatch.jax._grain._static import StaticCollators

_VERSION = 1
# Grain's default holds 500 elements, which here would be batches.
_READ_AHEAD = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)

NumberedBatch = tuple[int, int, Tree]
"""An epoch, a step, and that step's batch in NumPy."""


@dataclass(frozen=True)
class LoadByPosition:
    """From a position, counted over all epochs, to that batch. It runs in Grain's workers."""

    steps: BatchSource
    static: StaticCollators | None
    has_later_epochs: bool
    """Whether each epoch is read at indices one length further on, where a `MapDataset` draws anew."""
    given_dataset: object
    """The dataset before its splits were fixed, which is what the earliest saved states were reading."""
    given_epoch: int | None = None
    """The epoch that such a state finishes on `given_dataset`."""

    def __call__(self, position: int) -> NumberedBatch:
        steps = self.steps
        epoch, step = divmod(position, len(steps))
        if epoch == self.given_epoch:
            steps = copy.copy(steps)
            steps.dataset = self.given_dataset
        collator = steps.collator
        if self.static is not None:
            collator = self.static.collators[self.static.choose(steps.plan(epoch), step)]
        offset = epoch * steps.count if self.has_later_epochs else 0
        return epoch, step, steps.fetch(epoch, step, offset).collate(collator)


class BatchDataset(grain.IterDataset):  # type: ignore[misc]
    """The `grain.IterDataset` that `anybatch.jax.batch` returns. `iter` of it gives a `BatchIterator`.

    Each pass has `epochs` epochs. A pass that runs to its end moves the next one on to the following epochs.
    `len` is the number of batches in a pass. It raises `TypeError` where that is not known beforehand.

    Examples:
        >>> import anybatch as ab
        >>> batches = ab.jax.batch([1, 2, 3], 2, epochs=2)
        >>> len(batches), [batch.tolist() for batch in batches]
        (4, [[1, 2], [3], [1, 2], [3]])
    """

    def __init__(
        self,
        load: LoadByPosition,
        epochs: int | None,
        num_workers: int,
        plan_with_fillers: Callable[[], LoadByPosition] | None,
    ) -> None:
        super().__init__()
        self._load = load
        self._epochs = epochs
        self._num_workers = num_workers
        # For a state that was saved from the same samples with filler rows.
        self._plan_with_fillers = plan_with_fillers
        self._first_epoch = 0
        self._epoch_was_set = False

    def set_epoch(self, epoch: int) -> None:
        """Choose the first epoch of the next pass. From then on, a stream's own `set_epoch` is called each epoch."""
        self._first_epoch = check_integer("epoch", epoch, 0)
        self._epoch_was_set = True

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
    """One pass over a `BatchDataset`, which can be saved and restored at any batch.

    An error in a batch reaches the caller of `next`, and the next call tries that batch again.

    Examples:
        >>> import anybatch as ab
        >>> batches = ab.jax.batch([1, 2, 3], 2)
        >>> first, resumed = iter(batches), iter(batches)
        >>> next(first).tolist()
        [1, 2]
        >>> resumed.set_state(first.get_state())
        >>> next(resumed).tolist()
        [3]
    """

    def __init__(self, dataset: BatchDataset) -> None:
        super().__init__()
        self._dataset = dataset
        self._load = dataset._load
        self._steps = self._load.steps.with_current_length()

        # The state. It counts the batches delivered, so it does not depend on workers or on reading ahead.
        self._first_epoch = dataset._first_epoch
        self._epoch = dataset._first_epoch
        self._step = 0
        self._epoch_was_set = dataset._epoch_was_set
        self._full_batches = True
        self._given_epoch: int | None = None

        self._pass: Pass | None = None
        self._batches_in_pass = 0
        self._batches: grain.DatasetIterator | Iterator[NumberedBatch] | None = None
        # Grain's own `_closed` belongs to the base class.
        self._was_closed = False

    def __next__(self) -> Tree:
        if self._was_closed:
            raise ValueError("The iterator is closed. Make another with iter().")
        if self._batches is None:
            self._batches = self._start_loading()
        try:
            epoch, step, batch = next(self._batches)
            self._check_ranks(epoch, step)
            batch = to_jax(batch, self._steps.collator)
        except StopIteration:
            self._finish()
            raise
        except Exception:
            # The next call tries this batch again, rather than end the pass or leave samples out.
            self._stop_loading()
            raise
        self._epoch = epoch
        self._step = step + 1
        self._batches_in_pass += 1
        return batch

    def get_state(self) -> dict[str, Any]:
        """The position after the last batch that was delivered, as a few JSON values."""
        return {
            "version": _VERSION,
            "first_epoch": self._first_epoch,
            "epoch": self._epoch,
            "step": self._step,
            "named": self._epoch_was_set,
            "full_batches": self._full_batches,
            "given_epoch": self._given_epoch,
            **_identity(self._steps, self._epoch),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Go on from a state of `get_state`, with any `num_workers`.

        A state that was saved from batches with filler rows finishes its pass with them.

        Raises:
            ValueError: If the state is from the middle of an epoch, and the samples, the options or the number of
                processes have changed.
        """
        version = state.get("version")
        if isinstance(version, int) and version > _VERSION:
            raise newer_format("The state", version, _VERSION)
        if version != _VERSION:
            raise ValueError(f"Cannot resume: this is not a version {_VERSION} state of anybatch.jax.batch.")
        epoch = int(state["epoch"])
        step = int(state["step"])
        if step and not self._adopt_plan_of(state, epoch):
            raise ValueError(
                f"Cannot resume in the middle of epoch {epoch}: the state was saved with other samples, options "
                f"or number of processes. To start that epoch over:\n  batches.set_epoch({epoch})"
            )
        self._stop_loading()
        self._first_epoch = int(state["first_epoch"])
        self._epoch = epoch
        self._step = step
        # The earliest states lack these keys. The defaults say how their batches were read.
        self._epoch_was_set = state.get("named", False)
        self._full_batches = state.get("full_batches", False)
        self._given_epoch = state.get("given_epoch", epoch if step else None)
        self._pass = None

    def start_prefetch(self) -> None:
        """Start loading before the first call of `next`."""
        if self._batches is None and self._steps.indexed:
            self._batches = batches = self._load_by_position()
            batches.start_prefetch()

    def close(self) -> None:
        """Stop the workers. The iterator cannot be used afterwards."""
        self._was_closed = True
        self._stop_loading()
        super().close()

    def _stop_loading(self) -> None:
        close = getattr(self._batches, "close", None)
        self._batches = None
        if close is not None:
            close()

    def _finish(self) -> None:
        """Stay exhausted, and move the dataset's next pass on to the following epochs."""
        self._stop_loading()
        self._batches = iter(())
        self._epoch = self._first_epoch + (self._dataset._epochs or 0)
        self._step = 0
        self._dataset._first_epoch = self._epoch
        if self._pass is not None:
            self._pass.at_end(self._batches_in_pass)

    def _adopt_plan_of(self, state: Mapping[str, Any], epoch: int) -> bool:
        """Switch to the plan that the state was saved from. False if that is no plan of this dataset."""
        if self._adopt_if_same(self._dataset._load, state, epoch):
            return True
        plan_with_fillers = self._dataset._plan_with_fillers
        return plan_with_fillers is not None and self._adopt_if_same(plan_with_fillers(), state, epoch)

    def _adopt_if_same(self, load: LoadByPosition, state: Mapping[str, Any], epoch: int) -> bool:
        steps = self._steps if load is self._load else load.steps.with_current_length()
        for key, value in _identity(steps, epoch).items():
            # The earliest states hold only the checksum of the plan.
            if key in state and state[key] != value:
                return False
        self._load = load
        self._steps = steps
        return True

    def _check_ranks(self, epoch: int, step: int) -> None:
        """The ranks compare their plans in each epoch. A stream's epochs count as one."""
        if self._pass is None or (self._steps.stream is None and self._pass.share.epoch != epoch):
            if self._pass is not None:
                self._pass.at_end(self._batches_in_pass)
            self._pass = self._steps.begin_pass(epoch, step)
            self._batches_in_pass = 0
        self._pass.before_batch(self._batches_in_pass)

    def _end_epoch(self) -> int | None:
        """The first epoch after this pass."""
        if self._dataset._epochs is None:
            return None
        return self._first_epoch + self._dataset._epochs

    def _start_loading(self) -> grain.DatasetIterator | Iterator[NumberedBatch]:
        if self._steps.indexed:
            return self._load_by_position()
        return self._load_in_order(self._epoch, self._step)

    def _load_by_position(self) -> grain.DatasetIterator:
        steps = self._steps
        end_epoch = self._end_epoch()
        start = self._epoch * len(steps) + self._step
        stop = sys.maxsize if end_epoch is None else end_epoch * len(steps)
        positions = grain.MapDataset.range(min(start, stop), stop)
        load = replace(self._load, steps=steps, given_epoch=self._given_epoch)
        batches = positions.map(load).to_iter_dataset(_READ_AHEAD)
        num_workers = self._dataset._num_workers
        if num_workers and start < stop:
            batches = batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=num_workers))
        return iter(batches)

    def _load_in_order(self, first_epoch: int, delivered: int) -> Iterator[NumberedBatch]:
        """For batches that have no indices. Those that were delivered already are grouped again, but not collated."""
        steps = self._steps
        end_epoch = self._end_epoch()
        epochs = itertools.count(first_epoch) if end_epoch is None else range(first_epoch, end_epoch)
        for epoch in epochs:
            if self._epoch_was_set and steps.stream is not None and hasattr(steps.dataset, "set_epoch"):
                steps.dataset.set_epoch(epoch)
            to_skip = delivered if epoch == first_epoch else 0
            count = 0
            for samples in steps.groups(epoch, full=self._full_batches):
                if count >= to_skip:
                    yield epoch, count, samples.collate(steps.collator)
                count += 1
            if count < to_skip or (count == 0 and epoch > first_epoch):
                raise BatchError(
                    f"The stream gave {count:,} batches when it was read again for epoch {epoch}, fewer than "
                    "before. For several epochs, for resuming and for going on after an error, give a stream "
                    "that starts over each time."
                )
            if count == 0:
                return


def _identity(steps: BatchSource, epoch: int) -> dict[str, int]:
    """The part of a state that tells which batches it counts."""
    if steps.indexed:
        return {"plan": steps.plan(epoch).checksum, "world_size": steps.world_size}
    return {"plan": 0, "world_size": steps.world_size, "options": steps.fingerprint()}
