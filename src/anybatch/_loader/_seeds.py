"""The seed that shuffles a loader which was given none.

The stock loader draws from its framework's global generator at each pass. Doing just that would give ranks
different plans, and a run that resumes by `set_epoch` another plan than the one that it left. So:

    torch.manual_seed(5)
    loader = DataLoader(...)     epochs 0, 1, 2, ... of seed 5, however much else has been drawn
    again = DataLoader(...)      a seed drawn from the generator, so that epoch 0 is not repeated
    third = DataLoader(...)
    third.set_epoch(2)           epoch 2 of seed 5: a named epoch means the same in every run

A named epoch takes the seed under which the loader was built, because by its first pass a checkpoint may
have put another in the generator. Only a program that seeds directly before its passes overrides that.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from anybatch._loader._ranks import Ranks
from anybatch._loader._shared_seed import Choice, SharedSeed

# By loader: the generator's seed, and the draw of the first such loader that began under it.
_first_draws: dict[str, tuple[int, int]] = {}
# By loader: how many such have finished a pass over all the samples, in a job of several processes.
_finished_apart: Counter[str] = Counter()


class Generator(Protocol):
    """The source of randomness that a framework's stock loader follows."""

    def draw(self) -> int:
        """The next number, which advances the generator."""

    def seed(self) -> int | None:
        """What it started from, if it can tell."""

    def was_seeded(self) -> bool:
        """Whether the program chose that seed, so that a later run will have it too."""

    def is_among_first(self, draw: int) -> bool:
        """Whether hardly anything was drawn between the seeding and this number."""


@dataclass(frozen=True)
class Order:
    """A seed, and the loader's epoch at which the seed's own epoch 0 came."""

    seed: int
    first_epoch: int = 0

    def plan_epoch(self, epoch: int) -> int:
        return epoch - self.first_epoch if epoch >= self.first_epoch else epoch


@dataclass(frozen=True)
class _Start:
    """How things stand when a pass begins."""

    epoch: int
    draw: int
    loader: str
    first: bool
    """Whether the loader has no settled order yet."""
    reseeded: bool
    repeatable: bool


class Seeds:
    """Chooses `order` when a pass begins. `kind` sets streams apart from plans when ranks share a seed."""

    def __init__(self, generator: Generator, kind: str) -> None:
        self.order: Order | None = None
        self.shared = SharedSeed(kind)
        self._generator = generator
        self._built_under = generator.seed() if generator.was_seeded() else None
        self._restored = self._was_named = self._provisional = self._seeded_each_pass = False
        self._last_seed: int | None = None
        self._members: int | None = None
        self._passes_by_draw: dict[int, Order] = {}
        self._apart: str | None = None

    def restore(self, order: Order) -> None:
        """Go on with the order of a saved state, whatever the generator holds."""
        self.order, self._restored = order, True

    def expected(self, ranks: Ranks) -> Order:
        """The order of the pass under way or, as far as can be told without drawing, of the first."""
        if self.order is not None:
            return self.order
        if ranks.store is None and not ranks.alone:
            return Order(0)
        return Order((self._lasting_seed() if self._was_named else self._generator.seed()) or 0)

    def note_naming(self) -> None:
        self._was_named = True

    def begin(self, epoch: int, ranks: Ranks, loader: str, *, repeatable: bool = False) -> None:
        """Choose the order of a pass that begins now.

        Args:
            loader: The same text for loaders that were built alike.
            repeatable: Whether a trainer may resume the pass by skipping batches.
        """
        draw, seed = self._generator.draw(), self._generator.seed()
        if self._restored:
            return
        regrouped, reseeded = self._members != ranks.members, self._last_seed != seed
        self._members, self._last_seed = ranks.members, seed
        start = _Start(epoch, draw, loader, regrouped or self._provisional, reseeded, repeatable)

        # All ranks must take the same branch, so nothing of their own generators may decide it.
        if self._was_named:
            if start.first or epoch == 0 or self._seeded_each_pass:
                choice = self._choose(start, ranks)
                self.order, self._provisional = Order(choice.named), False
                self._seeded_each_pass = choice.seeded_each_pass
            return
        if ranks.alone and draw in self._passes_by_draw:
            # The generator is back where it was at an earlier pass, and the stock loader would repeat that.
            earlier = self._passes_by_draw[draw]
            self.order = Order(earlier.seed, epoch - earlier.first_epoch)
        elif regrouped or (ranks.alone and reseeded):
            self.order = Order(self._choose(start, ranks).counted, 0 if regrouped else epoch)
            self._provisional = True
        assert self.order is not None
        self._passes_by_draw[draw] = Order(self.order.seed, self.order.plan_epoch(epoch))

    def note_last_batch(self) -> None:
        """Naming an epoch now keeps the order that the counted ones had."""
        self._provisional = False
        if self._apart is not None and not self._was_named:
            _finished_apart[self._apart] += 1
        self._apart = None

    def _choose(self, start: _Start, ranks: Ranks) -> Choice:
        if ranks.alone:
            return self._own_choice(start)
        if ranks.store is not None and ranks.members > 1:
            return self.shared.agree(ranks, partial(self._own_choice, start))
        # Other processes may be counting on the same plan, and their generators may differ from this one.
        if ranks.world_size > 1:
            return Choice(named=0, counted=0, seeded_each_pass=False)
        self._apart = start.loader
        return Choice(named=0, counted=_finished_apart[start.loader], seeded_each_pass=False)

    def _own_choice(self, start: _Start) -> Choice:
        just_seeded = self._generator.was_seeded() and self._generator.is_among_first(start.draw)
        each_pass = just_seeded if start.first else self._seeded_each_pass
        return Choice(self._named_seed(start, just_seeded), self._counted_seed(start), each_pass)

    def _named_seed(self, start: _Start, just_seeded: bool) -> int:
        seed = self._generator.seed()
        if seed is not None and just_seeded:
            return seed
        if start.first or self.order is None:
            lasting = self._lasting_seed()
            return start.draw if lasting is None else lasting
        if seed is not None and start.epoch == 0 and start.reseeded:
            return seed  # The program has begun another run with the same loader.
        return self.order.seed

    def _counted_seed(self, start: _Start) -> int:
        seed = self._generator.seed()
        if seed is None:
            return start.draw
        if start.loader not in _first_draws or _first_draws[start.loader][0] != seed:
            _first_draws[start.loader] = seed, start.draw
        if _first_draws[start.loader][1] != start.draw:
            return start.draw
        return 0 if start.repeatable and not self._generator.was_seeded() else seed

    def _lasting_seed(self) -> int | None:
        """A seed that a run which resumes this one will find again."""
        if self._built_under is not None:
            return self._built_under
        seed = self._generator.seed()
        return seed if seed is None or self._generator.was_seeded() else 0
