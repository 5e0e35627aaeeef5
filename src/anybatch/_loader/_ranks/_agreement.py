"""Checking that all ranks run the same plan, with no collective and no hang.

Each rank computes the plan alone and takes its own share. If the plans differ, or one rank runs the loader by
itself, samples are lost and nothing shows it. So when a rank begins a pass, it registers in the job's store
under the checksum of its plan. Before each batch it reads the count of registrations, until that is full:

    rank 0   register, batch, batch (all are here: stop checking), batch, ...
    rank 1          register (all are here), batch, batch, ...

The key is the plan itself and not a serial number, so one rank may peek at a first batch, or run loaders of its
own in between. A late rank must not be taken for a missing one, so no rank waits before the last batch. By
then, ranks that train together have met long ago.

One plan may be run many times, as a validation loader's is. A pass therefore registers under two numbers, and
the ranks have met if the count is full under either:

    begun/N   this is the rank's Nth pass               a peek by one rank puts this number out of step
    kept/N    its Nth pass that was not left early      ranks that leave at different times put this one out

Ranks on different plans would each wait for the other. So a rank that has not met the others publishes a
description of its plan. The first rank to see that neither of the two is merely peeking writes an error for
both, with their differences.

Unless a launcher holds the store, it ends with process 0. That process therefore gives the others a moment to
see that the ranks have met. After that they finish the pass without the store.
"""

from __future__ import annotations

import json
import os
import time
import weakref
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import TypedDict

from anybatch._loader._ranks._job import Ranks
from anybatch._loader._ranks._store import StoreClient, StoreClosedError, missing_rank_error, poll
from anybatch._loader._state import list_differences

_PEEK_SECONDS = 5.0
"""A pass that is shorter than this after its second batch may be one rank's peek at the data."""

_WHAT_MUST_AGREE = "sizes, options, seed, epoch and state"

# Summed over passes, so that epochs which are cut short add up to more than a peek.
_seconds_unmet = 0.0


class _RankStatus(TypedDict):
    """What a rank publishes while it has not met the others."""

    pass_key: str
    meeting_keys: list[str]
    description: Mapping[str, object]
    beyond_peek: bool


class _Registration:
    """One process's entries in the store for one pass. It can outlive the check that made it."""

    def __init__(self, ranks: Ranks, plan_key: str, *, every_pass: bool) -> None:
        self.store = StoreClient(ranks)
        self._member = ranks.member
        self._pid = os.getpid()
        self._finished_key = f"{plan_key}/finished_by/{ranks.process}/{ranks.member}"
        passes_begun = self.store.add(f"{plan_key}/begun_by/{ranks.process}/{ranks.member}")
        passes_finished = self.store.count(self._finished_key)
        self.pass_key = f"{plan_key}/begun/{passes_begun}"
        self._kept_key = f"{plan_key}/kept/{passes_finished + 1}"
        # The ranks have met once the count under any of these is full.
        if every_pass:
            self.meeting_keys = [self.pass_key, self._kept_key]
        else:
            self.meeting_keys = [f"{plan_key}/begun/1"]
        self._published: _RankStatus | None = None
        self._checking = True

        for key in (self.pass_key, self._kept_key):
            self.store.add(f"{key}/checking")
        self._count_member(self.pass_key, 1)
        self._count_member(self._kept_key, 1)

    def publish(self, status: _RankStatus | None) -> None:
        if status != self._published:
            self.store.write(f"unmet/{self._member}", status)
            self._published = status

    def stop_checking(self) -> None:
        """This rank has seen the others, or no longer needs to."""
        if self._checking:
            self._checking = False
            self.publish(None)
            for key in (self.pass_key, self._kept_key):
                self.store.add(f"{key}/checking", -1)

    def finish(self) -> None:
        self.stop_checking()
        self.store.add(self._finished_key)

    def leave_early(self) -> None:
        """Runs as a finaliser, so the job may have ended, or this may be a forked worker."""
        if os.getpid() == self._pid:
            with suppress(Exception):
                self._count_member(self._kept_key, -1)
                self.stop_checking()

    def _count_member(self, key: str, amount: int) -> None:
        # With `rank` given, several processes may be the same member. Only the first in and the last out count.
        processes = self.store.add(f"{key}/{self._member}", amount)
        if processes == max(amount, 0):
            self.store.add(key, amount)


class PlanCheck:
    """The check of one pass on one rank.

    Args:
        checksum: The checksum of the batches of all ranks.
        description: What the plan is made of, as JSON values. Only its "position" must be equal on all ranks.
        by_loader: Whether a loader runs the pass. A program may also list a sampler just to inspect it, and
            then it is enough that the other ranks have begun this plan at some time.
        optional: Whether to go on if another rank never begins.
    """

    def __init__(
        self,
        ranks: Ranks,
        checksum: int,
        description: Mapping[str, object],
        *,
        by_loader: bool = True,
        optional: bool = False,
    ) -> None:
        self._ranks = ranks
        self._description = description
        self._optional = optional
        plan_key = f"plan/{checksum}/{ranks.world_size}/{ranks.members}/{description['position']}"
        self._registration = _Registration(ranks, plan_key, every_pass=by_loader)
        self._store = self._registration.store
        self._on_leaving = weakref.finalize(self, self._registration.leave_early)
        self._on_leaving.atexit = False
        self._met_under: str | None = None
        """The key whose count was found full."""
        self._finished = False
        self._last_check: float | None = None
        self._first_missing = 0
        self._first_seen: dict[str, float] = {}
        """When another rank's pass was first seen on a different plan, by its key."""

    def check_without_waiting(self) -> None:
        """Call this before each batch but the first and the last."""
        global _seconds_unmet
        if self._all_have_begun():
            return
        now = time.monotonic()
        if self._last_check is not None:
            _seconds_unmet += now - self._last_check
        self._last_check = now
        if _seconds_unmet > _PEEK_SECONDS:
            self._raise_if_plans_differ()
        else:
            self._publish_status(beyond_peek=False)

    def finish(self) -> None:
        """Call this before the last batch. It waits for the other ranks."""
        if self._finished:
            return
        self._wait_for_all()
        self._finished = True
        self._on_leaving.detach()
        with suppress(StoreClosedError):
            self._registration.finish()
        if self._ranks.process == 0:
            self._wait_until_seen()

    def _wait_for_all(self) -> None:
        started = time.monotonic()
        for _ in poll(self._ranks, "for the other ranks to begin this loader"):
            if self._all_have_begun():
                return
            self._raise_if_plans_differ()
            if self._optional and time.monotonic() - started > _PEEK_SECONDS:
                break
        self._registration.publish(None)
        if not self._optional:
            consequence = (
                f"or to begin it with the same {_WHAT_MUST_AGREE}. Its own batches are only "
                f"1 of {self._ranks.world_size} shares"
            )
            raise missing_rank_error(self._ranks, self._missing_member(), consequence)

    def _wait_until_seen(self) -> None:
        """Keep process 0, and so the store, alive while other ranks are still checking."""
        deadline = time.monotonic() + _PEEK_SECONDS
        for _ in poll(self._ranks, "for the other ranks to see this one"):
            if self._met_under is None or not self._store.count(f"{self._met_under}/checking"):
                return
            if time.monotonic() > deadline:
                return

    def _all_have_begun(self) -> bool:
        global _seconds_unmet
        if self._met_under is not None:
            return True
        for key in self._registration.meeting_keys:
            if self._store.count(key) >= self._ranks.members:
                self._met_under = key
                _seconds_unmet = 0.0
                with suppress(StoreClosedError):
                    self._registration.stop_checking()
                return True
        return False

    def _is_registered(self, member: int, keys: list[str]) -> bool:
        return any(self._store.count(f"{key}/{member}") for key in keys)

    def _missing_member(self) -> int:
        """The first member that has not registered for this pass."""
        last = self._ranks.members - 1
        keys = self._registration.meeting_keys
        while self._first_missing < last and self._is_registered(self._first_missing, keys):
            self._first_missing += 1
        return self._first_missing

    def _publish_status(self, *, beyond_peek: bool) -> None:
        status = _RankStatus(
            pass_key=self._registration.pass_key,
            meeting_keys=self._registration.meeting_keys,
            description=self._description,
            beyond_peek=beyond_peek,
        )
        self._registration.publish(status)

    def _raise_if_plans_differ(self) -> None:
        self._publish_status(beyond_peek=True)
        message = self._store.read(f"error/{self._registration.pass_key}")
        if message is None:
            message = self._compare_with_missing_member()
        if message is not None:
            self._registration.publish(None)
            raise ValueError(message)

    def _compare_with_missing_member(self) -> str | None:
        """The error message if that member runs another plan. It is written to the store for both."""
        other = self._missing_member()
        theirs: _RankStatus | None = self._store.read(f"unmet/{other}")
        if theirs is None or self._store.read(f"error/{theirs['pass_key']}") is not None:
            return None
        # A rank that waits in a collective cannot update its status, so its time is measured here too.
        now = time.monotonic()
        seconds_seen = now - self._first_seen.setdefault(theirs["pass_key"], now)
        if not theirs["beyond_peek"] and seconds_seen < _PEEK_SECONDS:
            return None
        # Either of the two may have moved on since that status was published.
        if self._is_registered(self._ranks.member, theirs["meeting_keys"]):
            return None
        if self._is_registered(other, self._registration.meeting_keys):
            return None

        # Theirs has been through JSON, which turns tuples into lists.
        own = json.loads(json.dumps(self._description))
        differences = list_differences(
            own, theirs["description"], f"on rank {self._ranks.member}", f"on rank {other}"
        )
        message = (
            "The ranks are running different plans, so some samples would come twice and others never:\n"
            f"{differences or '  the batches: not the same, though the sizes and options are'}\n"
            f"Give all ranks the same {_WHAT_MUST_AGREE}. Do not add the rank to the seed, and find the "
            "sizes once for all ranks:\n"
            '  ab.save_sizes(ab.find_sizes(dataset), "sizes.npz")\n'
            "If a rank has a dataset of its own, or runs this loader alone:\n  world_size=1"
        )
        for pass_key in (self._registration.pass_key, theirs["pass_key"]):
            self._store.write(f"error/{pass_key}", message)
        return message


class StepCheck:
    """The check of one pass over a stream whose number of batches depends on its samples' sizes.

    Each rank reads a stream of its own, so all that can be compared is how many steps they took. An endless
    stream never gets there, and needs no check.
    """

    def __init__(self, ranks: Ranks, description: Mapping[str, object]) -> None:
        self._ranks = ranks
        self._store = StoreClient(ranks)
        stream_key = f"stream/{zlib.crc32(json.dumps(description).encode())}"
        self._finished_key = f"{stream_key}/finished_by/{ranks.process}/{ranks.member}"
        self._pass_key = f"{stream_key}/{self._store.count(self._finished_key)}"
        if self._store.add(f"{self._pass_key}/begun/{ranks.member}") == 1:
            self._store.add(f"{self._pass_key}/begun")

    def at_end(self, steps: int) -> None:
        with suppress(StoreClosedError):  # Process 0 has ended, so it is not waiting for this rank.
            self._compare(steps)

    def _compare(self, steps: int) -> None:
        store = self._store
        ended_key = f"{self._pass_key}/ended"
        ended_alike_key = f"{self._pass_key}/ended_at/{steps}"
        store.add(self._finished_key)
        store.add(ended_alike_key)
        store.add(ended_key)
        if store.count(f"{self._pass_key}/begun") == 1:
            return  # No rank can be waiting for this one. Any that comes later will compare.
        for _ in poll(self._ranks, "for the other ranks to reach the end of their streams"):
            if store.count(ended_alike_key) >= self._ranks.members:
                return
            # Read in the opposite order to the writes above, so that a rank half way through them is not counted.
            if store.count(ended_key) > store.count(ended_alike_key):
                break
        raise uneven_steps(
            f"Rank {self._ranks.member}'s stream ended after {steps:,} steps, unlike another's"
        )


def uneven_steps(finding: str) -> ValueError:
    return ValueError(
        f"{finding}. With budget, pack or mixing=0 the number of batches follows the samples' sizes, so the "
        "ranks would take different numbers of steps and wait for each other for ever. Choose one of:\n"
        "  batch_size=BATCH_SIZE, bucket=True  # in their place: as many steps as the stock loader takes\n"
        "  world_size=1  # if the ranks need not keep in step\n"
        "Or repeat the stream without end, and stop after a fixed number of steps."
    )
