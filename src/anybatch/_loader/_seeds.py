"""The seed that shuffles a loader which was given none.

The stock loader draws from its framework's global generator at each pass. Doing just that would give ranks
different plans, and a run that resumes by `set_epoch` another plan than the one that it left. So:

    torch.manual_seed(5)
    loader = DataLoader(...)     epochs 0, 1, 2, ... of seed 5, however much else has been drawn
    again = DataLoader(...)      a seed drawn from the generator, so that epoch 0 is not repeated
    third = DataLoader(...)
    third.set_epoch(2)           epoch 2 of seed 5: a named epoch means the same in every run

On several ranks, the first process chooses for all. Where it cannot tell the others, the seed is 0.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Protocol

from anybatch._loader._messages import Messages, polls, run_alone
from anybatch._loader._ranks import Ranks

# The draw of the first loader that began unnamed, by the generator's seed and the number of samples.
_first_draws: dict[tuple[int, int], int] = {}
# How many loaders have used up a seed that the ranks shared, by member.
_shared_seeds: Counter[int] = Counter()


class Generator(Protocol):
    """The source of randomness that a framework's stock loader follows."""

    def draw(self) -> int:
        """The next number, which advances the generator."""

    def seed(self, *, repeatable: bool) -> int | None:
        """What it was seeded with, if it can tell. A `repeatable` one is the same in a later run."""


@dataclass(frozen=True)
class Order:
    """A seed, and the loader's epoch at which the seed's own epoch 0 came."""

    seed: int
    first_epoch: int = 0

    def plan_epoch(self, epoch: int) -> int:
        return epoch - self.first_epoch if epoch >= self.first_epoch else epoch


class Seeds:
    """Chooses `order` when a pass begins, and then keeps it unless the program seeds its generator again."""

    def __init__(self, generator: Generator, samples: int) -> None:
        self.order: Order | None = None
        self._generator, self._samples = generator, samples
        self._restored = self._was_named = self._provisional = False
        self._chosen_under: tuple[int | None, int] | None = None
        self._passes_by_draw: dict[int, Order] = {}
        self._slot: int | None = None
        self._member = 0

    def restore(self, order: Order) -> None:
        """Go on with the order of a saved state, whatever the generator holds."""
        self.order, self._restored = order, True

    def expected(self, ranks: Ranks) -> Order:
        """The order of the pass under way or, as far as can be told without drawing, of the first."""
        if self.order is not None:
            return self.order
        if ranks.store is None and not ranks.alone:
            return Order(0)
        return Order(self._generator.seed(repeatable=self._was_named) or 0)

    def note_naming(self) -> None:
        self._was_named = True

    def begin(self, epoch: int, ranks: Ranks, *, repeatable: bool = False) -> Order:
        """The order of a pass that begins now. `repeatable` says that a trainer may resume it by skipping."""
        draw = self._generator.draw()
        if self._restored:
            assert self.order is not None
            return self.order
        under = self._generator.seed(repeatable=False), ranks.members
        reseeded = self._chosen_under != under
        regrouped = self._chosen_under is None or self._chosen_under[1] != ranks.members
        if self._was_named:
            if regrouped or self._provisional or (reseeded and epoch == 0):
                self.order = Order(self._choose(draw, ranks, repeatable=True))
                self._chosen_under, self._provisional = under, False
        elif ranks.alone and draw in self._passes_by_draw:
            # The generator is back where it was at an earlier pass, and the stock loader would repeat that.
            earlier = self._passes_by_draw[draw]
            self.order = Order(earlier.seed, epoch - earlier.first_epoch)
            self._chosen_under = under
        elif regrouped or (ranks.alone and reseeded):
            self.order = Order(self._choose(draw, ranks, repeatable=repeatable), 0 if regrouped else epoch)
            self._chosen_under, self._provisional = under, True
        assert self.order is not None
        if not self._was_named:
            self._passes_by_draw[draw] = Order(self.order.seed, self.order.plan_epoch(epoch))
        return self.order

    def before_batch(self, taken: int, *, last: bool) -> None:
        """A first batch may be no more than one rank's look at the data, so it settles nothing."""
        if self._slot is not None and (taken or last):
            _shared_seeds[self._member] += 1
            self._slot = None
        if last:
            self._provisional = False

    def _choose(self, draw: int, ranks: Ranks, *, repeatable: bool) -> int:
        if ranks.alone:
            return self._own_choice(draw, repeatable)
        if ranks.store is None or ranks.members == 1:
            return 0
        self._slot, self._member = _shared_seeds[ranks.member], ranks.member
        key = f"seed/{ranks.members}/{self._slot}/{'named' if self._was_named else 'counted'}"
        messages = Messages(ranks)
        if ranks.member == 0 and messages.add(f"{key}/chosen") == 1:
            messages.post(key, self._own_choice(draw, repeatable))
        for _ in polls(ranks, "for rank 0 to begin this loader"):
            if (seed := messages.read(key)) is not None:
                return int(seed)
        raise run_alone(ranks, 0, "since rank 0 chooses the order unless seed= is given")

    def _own_choice(self, draw: int, repeatable: bool) -> int:
        seed = self._generator.seed(repeatable=repeatable)
        if seed is None:
            return draw
        if self._was_named or _first_draws.setdefault((seed, self._samples), draw) == draw:
            return seed
        return draw
