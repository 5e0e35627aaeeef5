"""A loader's place in its epoch.

Workers read ahead, so the schedule's position is further on than the training loop. A saved state must hold
what the loop has received. The loader's iterator therefore takes each batch inside a `BatchCounter`:

    counter = progress.begin_pass(loader.__len__)
    with counter:
        batch = next(batches)
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from anybatch._core import BatchWarning
from anybatch._loader._epochs._pass import Pass
from anybatch._loader._epochs._schedule import PlannedSchedule, Schedule
from anybatch._loader._state import LoaderState, read_position


@dataclass
class _PassCount:
    epoch: int
    received: int = 0
    ended: bool = False


class Progress:
    """Gives each pass the next epoch, unless `set_epoch` was called since the last pass began.

    Args:
        planned: The schedule again, if its plan says which samples each batch holds. Without one there is
            no position to go back to, and only the epoch is restored.
        stream: An iterable dataset. If it has a `set_epoch`, the loader's own is passed on to it.
    """

    def __init__(
        self, schedule: Schedule, *, planned: PlannedSchedule | None = None, stream: object = None
    ) -> None:
        self.schedule = schedule
        self.planned = planned
        self.stream: Any = stream if hasattr(stream, "set_epoch") else None
        self.stream_epoch: int | None = None
        """The epoch that was last set on the stream. Persistent workers must set it on their copies."""
        self._count: _PassCount | None = None

    def set_epoch(self, epoch: int) -> None:
        self.schedule.set_epoch(epoch)
        self.set_stream_epoch()

    def set_stream_epoch(self) -> None:
        if self.stream is not None:
            self.stream_epoch = self.schedule.epoch
            self.stream.set_epoch(self.stream_epoch)

    def begin_pass(self, length: Callable[[], int]) -> BatchCounter:
        """Call this when the first batch is asked for, since Lightning sets the epoch after `iter`."""
        last = self._count
        if last is not None:
            self.schedule.advance(peeked=last.received <= 1 and not last.ended)
        this_pass = self.schedule.begin_pass()
        self._count = _PassCount(self.schedule.epoch)
        # Lightning stops at the length and never asks past it. A position in a plan shows that, but a count does not.
        return BatchCounter(this_pass, self._count, length if self.planned is None else None)

    def state_dict(self) -> dict[str, Any]:
        count = self._current_count()
        if count is None:
            return self._state_after(None)
        if count.ended:
            return self._state_after(0) | {"epoch": self.schedule.epoch + 1, "position": 0}
        return self._state_after(count.received)

    def load_state_dict(self, state: LoaderState) -> None:
        epoch, position = read_position(state)
        saved_with_plan = state.get("options") is not None
        if saved_with_plan and self.planned is None:
            raise ValueError("Cannot resume: the state was saved with a plan, and this loader has none.")
        if not saved_with_plan and self.planned is not None:
            raise ValueError("Cannot resume: the state was saved without a plan, and this loader has one.")
        self._count = None
        if self.planned is not None:
            self.planned.load_state_dict(state)
            return
        if position:
            warnings.warn(
                f"The state was saved {position} batches into epoch {epoch}, which starts over: only batches "
                "planned from fixed sizes (bucket=True, budget or sizes) resume in the middle of an epoch.",
                BatchWarning,
                stacklevel=3,
            )
        self.schedule.load_epoch(state)

    def _state_after(self, received: int | None) -> dict[str, Any]:
        if self.planned is None:
            return self.schedule.save_epoch(received or 0)
        return self.planned.state_dict(received)

    def _current_count(self) -> _PassCount | None:
        """That of the last pass, unless another epoch has been set or a state loaded since."""
        if self._count is None or self._count.epoch != self.schedule.epoch:
            return None
        if self.planned is not None and self.planned.resuming:
            return None
        return self._count


class BatchCounter:
    """A context to enter for each batch of one pass. It counts the batch, and runs the pass's checks.

    A loader's iterator can go on after a batch that raised. Such a batch is counted only once the loop has gone
    past it, so a state that is saved on the way out of the loop resumes with it.

    Args:
        length: If given, the pass has ended once this many batches have been received.
    """

    def __init__(self, this_pass: Pass, count: _PassCount, length: Callable[[], int] | None) -> None:
        self.this_pass = this_pass
        self._count = count
        self._length = length
        self._taken = 0
        """The batches received, and those that raised."""

    def __enter__(self) -> None:
        self.this_pass.before_batch(self._taken)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self._taken += 1
            self._count.received = self._taken
            if self._length is not None:
                with suppress(TypeError):  # The length is not known.
                    self._count.ended = self._taken == self._length()
        elif issubclass(error_type, StopIteration):
            self._count.ended = True
            self.this_pass.at_end(self._taken)
        elif issubclass(error_type, Exception):
            self._taken += 1
