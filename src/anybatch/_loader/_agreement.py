"""Checking that all ranks run the same plan, with no collective and no hang.

Each rank takes its part of a plan that it has worked out alone. If their plans differ, or one rank runs
the loader by itself, samples are lost and nothing shows it. So a rank signs in under the checksum of its
plan when it begins a pass, and looks at the count of signatures until it is full:

    rank 0   sign in, batch, batch (all are here: no more looking), batch, ...
    rank 1          sign in (all are here), batch, batch, ...

The key is the plan itself, not a serial number, so one rank may look at a first batch or run loaders of its
own in between. A rank that is merely late must not be taken for a missing one, so nobody waits before the
last batch. By then ranks that train together have met long ago.

Ranks on different plans would each wait for the other. A rank that is well into its pass therefore posts
what its plan is made of, and the first to see two such posts raises, for both, with their differences.
"""

from __future__ import annotations

import json
import time
import zlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

from anybatch._loader._messages import Messages, polls, run_alone
from anybatch._loader._ranks import Ranks
from anybatch._loader._state import list_differences

_SECONDS_OF_A_LOOK = 5.0
"""A pass that is shorter than this after its second batch may be one rank's look at the data."""

# This process's passes, by key and member.
_begun: Counter[tuple[str, int]] = Counter()
_finished: Counter[tuple[str, int]] = Counter()


class PlanCheck:
    """One pass of one rank.

    Args:
        plan: The checksum of the batches of all ranks.
        description: What the plan is made of, as JSON values. Only its "position" must be equal.
        own_loader: Whether a loader of ours runs the pass. A bare sampler may also be listed just to look
            at it, so there it is enough that the other ranks have begun this plan at some time.
        optional: Whether to go on if another rank never begins.
    """

    def __init__(
        self,
        ranks: Ranks,
        plan: int,
        description: Mapping[str, Any],
        *,
        own_loader: bool = True,
        optional: bool = False,
    ) -> None:
        self._ranks, self._description, self._optional = ranks, description, optional
        self._messages = Messages(ranks)
        self._key = f"plan/{plan}/{ranks.world_size}/{ranks.members}/{description['position']}"
        self._own = self._key, ranks.member
        _begun[self._own] += 1
        self._this_pass = f"{self._key}/{_begun[self._own]}"
        self._needed = f"{self._key}/{_finished[self._own] + 1 if own_loader else 1}"
        # With `rank` given, several processes may be the same member.
        if self._messages.add(f"{self._this_pass}/{ranks.member}") == 1:
            self._messages.add(self._this_pass)
        self._agreed = self._posted = self._ended = False
        self._second_batch_at: float | None = None
        self._first_absent = 0

    def before_batch(self, taken: int, *, last: bool) -> None:
        """Call this before each batch, with the number that the pass has given so far."""
        if self._ended:
            return
        if last:
            self._wait_for_all()
            self._ended = True
            _finished[self._own] += 1
        elif taken and not self._all_have_begun():
            self._second_batch_at = self._second_batch_at or time.monotonic()
            if time.monotonic() - self._second_batch_at > _SECONDS_OF_A_LOOK:
                self._raise_if_plans_differ()

    def _wait_for_all(self) -> None:
        started = time.monotonic()
        for _ in polls(self._ranks, "for the other ranks to begin this loader"):
            if self._all_have_begun():
                return
            self._raise_if_plans_differ()
            if self._optional and time.monotonic() - started > _SECONDS_OF_A_LOOK:
                break
        self._withdraw()
        if not self._optional:
            consequence = (
                f"or to begin it with the same {_WHAT_MUST_AGREE}. Its own batches are only "
                f"1 of {self._ranks.world_size} shares"
            )
            raise run_alone(self._ranks, self._absent_member(), consequence)

    def _all_have_begun(self) -> bool:
        if not self._agreed and self._messages.count(self._needed) >= self._ranks.members:
            self._agreed = True
            self._withdraw()
        return self._agreed

    def _absent_member(self) -> int:
        last = self._ranks.members - 1
        while self._first_absent < last and self._messages.count(f"{self._needed}/{self._first_absent}"):
            self._first_absent += 1
        return self._first_absent

    def _raise_if_plans_differ(self) -> None:
        if not self._posted:
            own = {"needed": self._needed, "pass": self._this_pass, "description": self._description}
            self._messages.post(f"waiting/{self._ranks.member}", own)
            self._posted = True
        refusal = self._messages.read(f"refusal/{self._this_pass}") or self._compare_with_absent_member()
        if refusal is not None:
            self._withdraw()
            raise ValueError(refusal)

    def _compare_with_absent_member(self) -> str | None:
        other = self._absent_member()
        theirs = self._messages.read(f"waiting/{other}")
        if theirs is None or self._messages.read(f"refusal/{theirs['pass']}") is not None:
            return None
        # Either of the two may have moved on since it was last looked at.
        in_theirs = self._messages.count(f"{theirs['needed']}/{self._ranks.member}")
        if in_theirs or self._messages.count(f"{self._needed}/{other}"):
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
        for this_pass in (self._this_pass, theirs["pass"]):
            self._messages.post(f"refusal/{this_pass}", refusal)
        return refusal

    def _withdraw(self) -> None:
        if self._posted:
            self._messages.post(f"waiting/{self._ranks.member}", None)
            self._posted = False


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
        self._own = key, ranks.member
        self._key = f"{key}/{_finished[self._own]}"
        if self._messages.add(f"{self._key}/begun/{ranks.member}") == 1:
            self._messages.add(f"{self._key}/begun")

    def at_end(self, steps: int) -> None:
        messages, members = self._messages, self._ranks.members
        _finished[self._own] += 1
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
        "  batch_size=16, bucket=True  # as many steps as the stock loader takes\n"
        "  world_size=1  # if the ranks need not keep in step\n"
        "Or repeat the stream without end, and stop after a fixed number of steps."
    )
