"""A loader's epoch, and its place in it: the batches that the loop has received, not those read ahead."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from anybatch._errors import BatchWarning
from anybatch._plan import BatchSampler
from anybatch._plan._options import whole
from anybatch._plan._state import VERSION, read_position


class Progress:
    """Gives each pass the next epoch, unless one was named since the last pass began.

    Without a `sampler` there is no plan to find a position in, and only the epoch is restored.
    """

    def __init__(self, sampler: BatchSampler | None) -> None:
        self.sampler = sampler
        self._epoch, self._named = 0, True
        self._current: _Count | None = None

    @property
    def epoch(self) -> int:
        return self._epoch if self.sampler is None else self.sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        self._epoch, self._named = whole("epoch", epoch, 0), True
        if self.sampler is not None:
            self.sampler.set_epoch(epoch)

    def track(self, start: Callable[[], Iterator[Any]], length: Callable[[], int]) -> Iterator[Any]:
        """One pass. It starts at the first batch asked for, since Lightning names the epoch after `iter`."""
        return _Pass(self, start, length)

    def state_dict(self) -> dict[str, Any]:
        current = self._live()
        ended = current is not None and current.ended
        received = 0 if current is None or ended else current.received
        if self.sampler is None:
            state = {"version": VERSION, "epoch": self._epoch, "position": received, "options": None}
        else:
            state = self.sampler.state_dict(consumed=received) if current else self.sampler.state_dict()
        return state | {"epoch": self.epoch + 1, "position": 0} if ended else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        epoch, position = read_position(state)
        if (self.sampler is None) != (state.get("options") is None):
            saved, now = ("with", "has none") if self.sampler is None else ("without", "has one")
            raise ValueError(f"Cannot resume: the state was saved {saved} a plan, and this loader {now}.")
        if self.sampler is not None:
            self.sampler.load_state_dict(state)
        elif position:
            warnings.warn(
                f"The state was saved {position} batches into epoch {epoch}, which starts over: only batches "
                "planned from fixed sizes (bucket=True, budget or sizes) resume in the middle of an epoch.",
                BatchWarning,
                stacklevel=3,
            )
        self._epoch, self._named, self._current = epoch, True, None

    def _live(self) -> _Count | None:
        """The last pass, unless the loader has since been sent elsewhere."""
        current = self._current
        if (
            current is None
            or current.epoch != self.epoch
            or (self.sampler is not None and self.sampler._resuming)
        ):
            return None
        return current

    def _begin(self) -> _Count:
        named = self._named if self.sampler is None else self.sampler._named
        last = self._current
        if last is not None and not named:
            # One rank alone may look at a first batch. That must not put it an epoch ahead of the others.
            shared = self.sampler is not None and self.sampler.world_size > 1
            peeked = shared and last.received <= 1 and not last.ended and len(self.sampler or ()) > 1
            self.set_epoch(self.epoch + (not peeked))
        self._named, self._current = False, _Count(self.epoch)
        return self._current


class _Count:
    def __init__(self, epoch: int) -> None:
        self.epoch, self.received, self.ended = epoch, 0, False


class _Pass(Iterator[Any]):
    """Not a generator, because a loader's iterator goes on after a batch that raised.

    Such a batch is counted only once the loop has gone past it, so a state saved on the way out keeps it.
    """

    def __init__(
        self, progress: Progress, start: Callable[[], Iterator[Any]], length: Callable[[], int]
    ) -> None:
        self._progress, self._start, self._length = progress, start, length
        self._batches: Iterator[Any] | None = None
        self._failed = 0

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        if self._batches is None:
            self._count = self._progress._begin()
            self._batches = self._start()
        try:
            batch = next(self._batches)
        except StopIteration:
            self._count.ended = True
            raise
        except Exception:
            self._failed += 1
            raise
        self._count.received += 1 + self._failed
        self._failed = 0
        if self._progress.sampler is None:
            # Lightning stops at the length and never asks past it. A plan's position can say so; a count cannot.
            with suppress(TypeError):
                self._count.ended = self._count.received == self._length()
        return batch
