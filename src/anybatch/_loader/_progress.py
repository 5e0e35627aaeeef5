"""A loader's place in its epoch: the batches that the loop has received, not those read ahead."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from anybatch._core import BatchWarning
from anybatch._loader._passes import Pass
from anybatch._loader._schedule import PlannedSchedule, Schedule
from anybatch._loader._state import read_position


@dataclass
class _Count:
    epoch: int
    received: int = 0
    ended: bool = False


class Progress:
    """Gives each pass the next epoch, unless one was named since the last pass began.

    Args:
        planned: The schedule again, if its plan says which samples each batch holds. Without one there is
            no position to go back to, and only the epoch is restored.
        stream: A dataset that is iterated. It is told each epoch that is named, if it wants to know.
    """

    def __init__(self, schedule: Schedule, planned: PlannedSchedule | None, stream: object = None) -> None:
        self.schedule, self.planned = schedule, planned
        self.stream: Any = stream if hasattr(stream, "set_epoch") else None
        self.stream_epoch: int | None = None
        """The epoch that the stream was last told. Persistent workers have copies of it to tell."""
        self._count: _Count | None = None

    def set_epoch(self, epoch: int) -> None:
        self.schedule.name_epoch(epoch)
        self.tell_stream()

    def track(self, start: Callable[[Pass], Iterator[Any]], length: Callable[[], int]) -> Iterator[Any]:
        """One pass. It starts at the first batch asked for, since Lightning names the epoch after `iter`."""
        return _CountedPass(self, start, length)

    def state_dict(self) -> dict[str, Any]:
        count = self._live_count()
        ended = count is not None and count.ended
        received = 0 if count is None or ended else count.received
        if self.planned is None:
            state = self.schedule.save_epoch(received)
        else:
            state = self.planned.state_dict(None if count is None else received)
        if ended:
            state |= {"epoch": self.schedule.epoch + 1, "position": 0}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        epoch, position = read_position(state)
        if (self.planned is None) != (state.get("options") is None):
            saved, now = ("with", "has none") if self.planned is None else ("without", "has one")
            raise ValueError(f"Cannot resume: the state was saved {saved} a plan, and this loader {now}.")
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

    def tell_stream(self) -> None:
        if self.stream is not None:
            self.stream_epoch = self.schedule.epoch
            self.stream.set_epoch(self.stream_epoch)

    def _live_count(self) -> _Count | None:
        """That of the last pass, unless the loader has since been sent elsewhere."""
        if self._count is None or self._count.epoch != self.schedule.epoch:
            return None
        if self.planned is not None and self.planned.resuming:
            return None
        return self._count

    def _begin(self) -> tuple[Pass, _Count]:
        last = self._count
        if last is not None:
            self.schedule.advance(looked=last.received <= 1 and not last.ended)
        this_pass = self.schedule.begin_pass()
        self._count = _Count(self.schedule.epoch)
        return this_pass, self._count


class _CountedPass(Iterator[Any]):
    """Not a generator, because a loader's iterator goes on after a batch that raised.

    Such a batch is counted only once the loop has gone past it, so a state saved on the way out keeps it.
    """

    def __init__(
        self, progress: Progress, start: Callable[[Pass], Iterator[Any]], length: Callable[[], int]
    ) -> None:
        self._progress, self._start, self._length = progress, start, length
        self._batches: Iterator[Any] | None = None
        self._failed = 0

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        if self._batches is None:
            self._pass, self._count = self._progress._begin()
            self._batches = self._start(self._pass.without_checks())
        taken = self._count.received + self._failed
        self._pass.before_batch(taken)
        try:
            batch = next(self._batches)
        except StopIteration:
            self._count.ended = True
            self._pass.at_end(taken)
            raise
        except Exception:
            self._failed += 1
            raise
        self._count.received, self._failed = taken + 1, 0
        if self._progress.planned is None:
            # Lightning stops at the length and never asks past it. A plan's position can say so; a count cannot.
            with suppress(TypeError):
                self._count.ended = self._count.received == self._length()
        return batch
