"""One rank's pass over one epoch, and the checks that go with it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from anybatch._loader._epochs._seeds import SeedChooser
from anybatch._loader._ranks import PlanCheck, Ranks, StepCheck
from anybatch._plan import Plan


class Share(NamedTuple):
    """All that a worker needs to know to find this rank's batches."""

    epoch: int = 0
    seed: int = 0
    rank: int = 0
    world_size: int = 1


@dataclass(eq=False)
class Pass:
    """`steps` are the steps of `plan` that are left. A stream has neither.

    Only the training loop's iterator may hold this object. When it is collected, the other ranks learn that the
    loop has left the pass.
    """

    share: Share
    plan: Plan | None = None
    steps: range = range(0)
    seeds: SeedChooser | None = None
    ranks: Ranks = field(default_factory=Ranks)
    plan_check: PlanCheck | None = None
    step_check: StepCheck | None = None

    def __post_init__(self) -> None:
        if self.seeds is not None:
            self.seeds.shared.register_open_pass(self)

    def without_checks(self) -> Pass:
        """A copy that may be pickled, or kept after the loop has left."""
        return Pass(self.share, self.plan, self.steps)

    def before_batch(self, taken: int) -> None:
        """Call this before the loop gets a batch, with the number that it has had in this pass."""
        # A first batch may be no more than one rank's peek at the data, even if it is the only one.
        if not taken:
            return
        if taken == len(self.steps) - 1:
            self._finish()
            return
        if self.seeds is not None:
            self.seeds.shared.consume_slot(self.ranks)
        if self.plan_check is not None:
            self.plan_check.check_without_waiting()

    def at_end(self, taken: int) -> None:
        """Call this when the batches have run out. A second call does nothing."""
        self._finish()
        step_check = self.step_check
        self.step_check = None
        if step_check is not None:
            step_check.at_end(taken)

    def _finish(self) -> None:
        if self.seeds is not None:
            self.seeds.shared.consume_slot(self.ranks)
            self.seeds.note_last_batch()
        if self.plan_check is not None:
            self.plan_check.finish()
