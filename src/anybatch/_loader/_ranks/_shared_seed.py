"""Letting the first rank choose a loader's seed for all ranks.

Rank 0 writes its choices into numbered slots of the job's store, and each rank reads the slots in turn. But
rank 0 may peek at one batch by itself, and that must not leave it a slot ahead of the others. So a slot is
consumed only when a pass goes on to a second batch, when the slot has been read twice, or when another loader
begins while the pass is open:

    rank 0   peek (slot 0)   train (slot 0)   next loader (slot 1)
    rank 1                   train (slot 0)   next loader (slot 1)

Any other rank must wait for rank 0's choice, so it can peek alone only if the loader has a `seed`, or no `shuffle`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from anybatch._loader._ranks._job import Ranks
from anybatch._loader._ranks._store import StoreClient, StoreClosedError, missing_rank_error, poll


class SeedChoice(NamedTuple):
    """What the first rank decides for all."""

    with_set_epoch: int
    """The seed if the program calls `set_epoch`."""
    without_set_epoch: int
    """The seed if the loader counts its own epochs."""
    seeded_each_pass: bool
    """Whether the program seeds its generator directly before each pass."""


# Each pass that is open, with the seed that it follows.
_open_passes: weakref.WeakKeyDictionary[object, SharedSeed] = weakref.WeakKeyDictionary()


class SharedSeed:
    """One loader's use of the slots. Each `kind` of loader has slots of its own."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._held: tuple[str, int] | None = None
        """The key that counts this process's consumed slots, and the slot that is read but not consumed."""

    def agree(self, ranks: Ranks, choose: Callable[[], SeedChoice]) -> SeedChoice:
        """The result of `choose` on the first rank."""
        for other in list(_open_passes.values()):
            if other is not self:
                other.consume_slot(ranks)
        store = StoreClient(ranks)
        prefix = f"seed/{self._kind}/{ranks.members}"
        counter_key = f"{prefix}/used_by/{ranks.process}/{ranks.member}"
        slot = store.count(counter_key)
        slot_key = f"{prefix}/{slot}"
        if ranks.member == 0 and store.add(f"{slot_key}/chosen") == 1:
            store.write(slot_key, choose())

        for _ in poll(ranks, "for rank 0 to begin this loader"):
            choice = store.read(slot_key)
            if choice is None:
                continue
            self._held = counter_key, slot
            times_read = store.add(f"{counter_key}/{slot}")
            if times_read > 1:
                self.consume_slot(ranks)
            return SeedChoice(*choice)
        raise missing_rank_error(ranks, 0, "since rank 0 chooses the order unless seed= is given")

    def register_open_pass(self, this_pass: object) -> None:
        """The pass counts as open for as long as that object lives."""
        _open_passes[this_pass] = self

    def consume_slot(self, ranks: Ranks) -> None:
        if self._held is None or ranks.store is None:
            return
        counter_key, slot = self._held
        self._held = None
        store = StoreClient(ranks)
        with suppress(StoreClosedError):  # Then no slot can be read again.
            if store.count(counter_key) == slot:
                store.add(counter_key)
