"""Checking that all ranks run the same plan, with no collective and no hang.

Each rank takes its part of a plan that it has worked out alone. If their plans differ, or one rank runs
the loader by itself, samples are lost and nothing shows it. So a rank signs in under the checksum of its
plan when it begins a pass, and looks at the count of signatures until it is full:

    rank 0   sign in, batch, batch (all are here: no more looking), batch, ...
    rank 1          sign in (all are here), batch, batch, ...

The key is the plan itself, not a serial number, so one rank may look at a first batch or run loaders of its
own in between. A rank that is merely late must not be taken for a missing one, so nobody waits before the
last batch. By then ranks that train together have met long ago.

One plan may be run many times, as a validation loader's is. A pass therefore has two numbers, and the ranks
have met if they all reach either: its place among the passes begun, which a look by one rank upsets, and
among those not left early, which ranks that leave at different times upset.

Ranks on different plans would each wait for the other. A rank that has not been met therefore posts what its
plan is made of, and the first to see that neither is just looking raises, for both, with their differences.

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
from typing import Any

from anybatch._loader._messages import Messages, StoreClosedError, polls, run_alone
from anybatch._loader._ranks import Ranks
from anybatch._loader._state import list_differences

_SECONDS_OF_A_LOOK = 5.0
"""A pass that is shorter than this after its second batch may be one rank's look at the data."""

# Summed over passes, so that epochs which are cut short add up to more than a look.
_seconds_unmet = 0.0


class _Signature:
    """One process's mark in the two lists of a pass, and its post. It can outlive the check that made it."""

    def __init__(self, ranks: Ranks, key: str, *, every_pass: bool) -> None:
        self.messages, self._member = Messages(ranks), ranks.member
        self._finished = f"{key}/finished_by/{ranks.process}/{ranks.member}"
        begun = self.messages.add(f"{key}/begun_by/{ranks.process}/{ranks.member}")
        self.this_pass = f"{key}/begun/{begun}"
        self._kept = f"{key}/kept/{self.messages.count(self._finished) + 1}"
        self.lists = [self.this_pass, self._kept] if every_pass else [f"{key}/begun/1"]
        self.posted: dict[str, Any] | None = None
        self._pid = os.getpid()
        self._stopped_looking = False
        for name in (self.this_pass, self._kept):
            self.messages.add(f"{name}/unaware")
        self._sign(self.this_pass, 1)
        self._sign(self._kept, 1)

    def post(self, value: dict[str, Any] | None) -> None:
        if value != self.posted:
            self.messages.post(f"unmet/{self._member}", value)
            self.posted = value

    def stop_looking(self) -> None:
        """This rank has seen the others, or no longer needs to."""
        if not self._stopped_looking:
            self._stopped_looking = True
            self.post(None)
            for name in (self.this_pass, self._kept):
                self.messages.add(f"{name}/unaware", -1)

    def finish(self) -> None:
        self.stop_looking()
        self.messages.add(self._finished)

    def leave(self) -> None:
        """The loop has left the pass early. The job may have ended, or this may be a forked worker."""
        if os.getpid() == self._pid:
            with suppress(Exception):
                self._sign(self._kept, -1)
                self.stop_looking()

    def _sign(self, name: str, amount: int) -> None:
        # With `rank` given, several processes may be the same member. It counts once.
        if self.messages.add(f"{name}/{self._member}", amount) == max(amount, 0):
            self.messages.add(name, amount)


class PlanCheck:
    """One pass of one rank.

    Args:
        plan: The checksum of the batches of all ranks.
        description: What the plan is made of, as JSON values. Only its "position" must be equal.
        loaded: Whether a loader runs the pass. A sampler may also be listed just to look at it, and there it
            is enough that the other ranks have begun this plan at some time.
        optional: Whether to go on if another rank never begins.
    """

    def __init__(
        self,
        ranks: Ranks,
        plan: int,
        description: Mapping[str, Any],
        *,
        loaded: bool = True,
        optional: bool = False,
    ) -> None:
        self._ranks, self._description, self._optional = ranks, description, optional
        key = f"plan/{plan}/{ranks.world_size}/{ranks.members}/{description['position']}"
        self._signature = _Signature(ranks, key, every_pass=loaded)
        self._messages = self._signature.messages
        self._on_leaving = weakref.finalize(self, self._signature.leave)
        self._on_leaving.atexit = False
        self._met_in: str | None = None
        self._finished = False
        self._last_look: float | None = None
        self._first_absent = 0
        self._first_seen: dict[str, float] = {}

    def look(self) -> None:
        """Call this before each batch but the first and the last. It does not wait."""
        global _seconds_unmet
        if self._all_have_begun():
            return
        now = time.monotonic()
        _seconds_unmet += now - (self._last_look or now)
        self._last_look = now
        if _seconds_unmet > _SECONDS_OF_A_LOOK:
            self._raise_if_plans_differ()
        else:
            self._post(in_earnest=False)

    def finish(self) -> None:
        """Call this before the last batch."""
        if not self._finished:
            self._wait_for_all()
            self._finished = True
            self._on_leaving.detach()
            with suppress(StoreClosedError):
                self._signature.finish()
            if self._ranks.process == 0:
                self._wait_until_seen()

    def _wait_until_seen(self) -> None:
        deadline = time.monotonic() + _SECONDS_OF_A_LOOK
        for _ in polls(self._ranks, "for the other ranks to see this one"):
            if self._met_in is None or not self._messages.count(f"{self._met_in}/unaware"):
                return
            if time.monotonic() > deadline:
                return

    def _wait_for_all(self) -> None:
        started = time.monotonic()
        for _ in polls(self._ranks, "for the other ranks to begin this loader"):
            if self._all_have_begun():
                return
            self._raise_if_plans_differ()
            if self._optional and time.monotonic() - started > _SECONDS_OF_A_LOOK:
                break
        self._signature.post(None)
        if not self._optional:
            consequence = (
                f"or to begin it with the same {_WHAT_MUST_AGREE}. Its own batches are only "
                f"1 of {self._ranks.world_size} shares"
            )
            raise run_alone(self._ranks, self._absent_member(), consequence)

    def _all_have_begun(self) -> bool:
        global _seconds_unmet
        if self._met_in is not None:
            return True
        for name in self._signature.lists:
            if self._messages.count(name) >= self._ranks.members:
                self._met_in, _seconds_unmet = name, 0.0
                with suppress(StoreClosedError):
                    self._signature.stop_looking()
                return True
        return False

    def _has_signed(self, member: int, lists: list[str]) -> bool:
        return any(self._messages.count(f"{name}/{member}") for name in lists)

    def _absent_member(self) -> int:
        last = self._ranks.members - 1
        while self._first_absent < last and self._has_signed(self._first_absent, self._signature.lists):
            self._first_absent += 1
        return self._first_absent

    def _post(self, *, in_earnest: bool) -> None:
        signature = self._signature
        own = {"lists": signature.lists, "pass": signature.this_pass, "description": self._description}
        signature.post(own | {"in_earnest": in_earnest})

    def _raise_if_plans_differ(self) -> None:
        self._post(in_earnest=True)
        this_pass = self._signature.this_pass
        refusal = self._messages.read(f"refusal/{this_pass}") or self._compare_with_absent_member()
        if refusal is not None:
            self._signature.post(None)
            raise ValueError(refusal)

    def _compare_with_absent_member(self) -> str | None:
        other = self._absent_member()
        theirs = self._messages.read(f"unmet/{other}")
        if theirs is None or self._messages.read(f"refusal/{theirs['pass']}") is not None:
            return None
        # A rank that waits in a collective cannot say that its look has lasted.
        now = time.monotonic()
        lasted = now - self._first_seen.setdefault(theirs["pass"], now)
        if not theirs["in_earnest"] and lasted < _SECONDS_OF_A_LOOK:
            return None
        # Either of the two may have moved on since it was last looked at.
        if self._has_signed(self._ranks.member, theirs["lists"]):
            return None
        if self._has_signed(other, self._signature.lists):
            return None

        own = json.loads(json.dumps(self._description))
        differences = list_differences(
            own, theirs["description"], f"on rank {self._ranks.member}", f"on rank {other}"
        )
        refusal = (
            "The ranks are running different plans, so some samples would come twice and others never:\n"
            f"{differences or '  the batches: not the same, though the sizes and options are'}\n"
            f"Give all ranks the same {_WHAT_MUST_AGREE}. Do not add the rank to the seed, and find the "
            "sizes once for all ranks:\n"
            '  ab.save_sizes(ab.find_sizes(dataset), "sizes.npz")\n'
            "If a rank has a dataset of its own, or runs this loader alone:\n  world_size=1"
        )
        for this_pass in (self._signature.this_pass, theirs["pass"]):
            self._messages.post(f"refusal/{this_pass}", refusal)
        return refusal


_WHAT_MUST_AGREE = "sizes, options, seed, epoch and state"


class StepCheck:
    """One pass over a stream whose number of batches depends on its samples' sizes.

    Each rank reads a stream of its own, so all that can be compared is how many steps they took. An endless
    stream never gets there, and needs no check.
    """

    def __init__(self, ranks: Ranks, description: Mapping[str, Any]) -> None:
        self._ranks = ranks
        self._messages = Messages(ranks)
        key = f"stream/{zlib.crc32(json.dumps(description).encode())}"
        self._finished = f"{key}/finished_by/{ranks.process}/{ranks.member}"
        self._key = f"{key}/{self._messages.count(self._finished)}"
        if self._messages.add(f"{self._key}/begun/{ranks.member}") == 1:
            self._messages.add(f"{self._key}/begun")

    def at_end(self, steps: int) -> None:
        with suppress(StoreClosedError):  # Process 0 has ended, so it is not waiting for this rank.
            self._compare(steps)

    def _compare(self, steps: int) -> None:
        messages, members = self._messages, self._ranks.members
        messages.add(self._finished)
        messages.add(f"{self._key}/ended_at/{steps}")
        messages.add(f"{self._key}/ended")
        if messages.count(f"{self._key}/begun") == 1:
            return  # No rank can be waiting for this one. Any that comes later will compare.
        for _ in polls(self._ranks, "for the other ranks to reach the end of their streams"):
            alike = messages.count(f"{self._key}/ended_at/{steps}")
            if alike >= members:
                return
            ended = messages.count(f"{self._key}/ended")
            if ended > messages.count(f"{self._key}/ended_at/{steps}"):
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
