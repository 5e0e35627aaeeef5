"""Letting the first rank choose a loader's seed for all of them.

Its choices stand in numbered slots of the job's store, and each rank reads them in turn. But the first rank
may look at one batch by itself, which must not leave it a slot ahead. So a slot is used up only when a pass
goes on to a second batch, when it has served twice, or when another loader begins beside the open pass:

    rank 0   look (slot 0)   train (slot 0)   next loader (slot 1)
    rank 1                   train (slot 0)   next loader (slot 1)
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from anybatch._loader._messages import Messages, StoreClosedError, polls, run_alone
from anybatch._loader._ranks import Ranks


class Choice(NamedTuple):
    """The seed for epochs that the program names, and the one for epochs that the loader counts."""

    named: int
    counted: int
    seeded_each_pass: bool


# Each pass that is open, with the seed that it follows.
_open_passes: weakref.WeakKeyDictionary[object, SharedSeed] = weakref.WeakKeyDictionary()


class SharedSeed:
    """One loader's use of the slots."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._held: tuple[str, int] | None = None
        """The counter of this process's slots, and the slot that has not been used up."""

    def agree(self, ranks: Ranks, choose: Callable[[], Choice]) -> Choice:
        for other in list(_open_passes.values()):
            if other is not self:
                other.use_up(ranks)
        messages = Messages(ranks)
        slots = f"seed/{self._kind}/{ranks.members}"
        counter = f"{slots}/used_by/{ranks.process}/{ranks.member}"
        slot = messages.count(counter)
        key = f"{slots}/{slot}"
        if ranks.member == 0 and messages.add(f"{key}/chosen") == 1:
            messages.post(key, choose())
        for _ in polls(ranks, "for rank 0 to begin this loader"):
            if (choice := messages.read(key)) is not None:
                self._held = counter, slot
                if messages.add(f"{counter}/{slot}") > 1:
                    self.use_up(ranks)
                return Choice(*choice)
        raise run_alone(ranks, 0, "since rank 0 chooses the order unless seed= is given")

    def note_open(self, this_pass: object) -> None:
        _open_passes[this_pass] = self

    def use_up(self, ranks: Ranks) -> None:
        if self._held is None or ranks.store is None:
            return
        (counter, slot), self._held = self._held, None
        messages = Messages(ranks)
        with suppress(StoreClosedError):  # Then no slot can be read again.
            if messages.count(counter) == slot:
                messages.add(counter)
