"""One rank's pass over one epoch, and the checks that go with it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from anybatch._loader._agreement import PlanCheck, StepCheck
from anybatch._loader._seeds import Seeds
from anybatch._plan import Plan


class Share(NamedTuple):
    """All that a worker needs to know to find this rank's batches."""

    epoch: int = 0
    seed: int = 0
    rank: int = 0
    world_size: int = 1


@dataclass
class Pass:
    """`steps` are the steps of `plan` that are left. A stream has neither."""

    share: Share
    plan: Plan | None = None
    steps: range = range(0)
    seeds: Seeds | None = None
    plan_check: PlanCheck | None = None
    step_check: StepCheck | None = None

    def before_batch(self, taken: int) -> None:
        """Call this before the loop gets a batch, with the number that it has had in this pass."""
        last = taken == len(self.steps) - 1
        if self.seeds is not None:
            self.seeds.before_batch(taken, last=last)
        if self.plan_check is not None:
            self.plan_check.before_batch(taken, last=last)

    def at_end(self, taken: int) -> None:
        """Call this when the batches have run out."""
        if self.seeds is not None:
            self.seeds.before_batch(taken, last=True)
        check, self.step_check = self.step_check, None
        if check is not None:
            check.at_end(taken)
