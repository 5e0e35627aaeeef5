"""The seed that shuffles a loader which was given none.

A framework's own loader draws from the global generator at each pass. Doing just that would give the ranks
different plans, and would give a run that resumes by `set_epoch` another plan than the one that it left. So:

    torch.manual_seed(5)
    loader = DataLoader(...)     epochs 0, 1, 2, ... of seed 5, however much else has been drawn
    again = DataLoader(...)      a seed drawn from the generator, so that epoch 0 is not repeated
    third = DataLoader(...)
    third.set_epoch(2)           epoch 2 of seed 5: after set_epoch, the order is the same in every run

After `set_epoch`, the loader takes the seed under which it was built, because by its first pass a checkpoint may
have put another in the generator. Only a program that seeds directly before its passes overrides that.

In a job of several ranks, the first rank makes these choices for all.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from anybatch._loader._ranks import Ranks, SeedChoice, SharedSeed
from anybatch._loader._state import ShuffleOrder


class RandomSource(Protocol):
    """The generator that a framework's own loader shuffles by."""

    def draw(self) -> int:
        """The next number, which advances the generator."""

    def seed(self) -> int | None:
        """The seed that it started from, if it keeps that."""

    def was_seeded(self) -> bool:
        """Whether the program chose that seed, so that a later run will have it too."""

    def is_among_first(self, draw: int) -> bool:
        """Whether hardly anything was drawn between the seeding and this number."""


class _FirstDraw(NamedTuple):
    """A seed of the generator, and the number drawn by the first loader that began under it."""

    seed: int
    draw: int


# Both are keyed by `_PassStart.loader_key`, so they count the loaders that were built alike.
_first_draws: dict[str, _FirstDraw] = {}
_finished_unsharded: Counter[str] = Counter()
"""How many have finished a pass over all the samples, in a job of several processes."""


@dataclass(frozen=True)
class _PassStart:
    """How things stand when a pass begins."""

    epoch: int
    draw: int
    loader_key: str
    is_first: bool
    """Whether the loader has no final order yet."""
    reseeded: bool
    """Whether the generator's seed has changed since the last pass."""
    resumes_by_skipping: bool


class SeedChooser:
    """Chooses `order` when a pass begins. `kind` sets streams apart from plans when ranks share a seed."""

    def __init__(self, generator: RandomSource, kind: str) -> None:
        self.order: ShuffleOrder | None = None
        self.shared = SharedSeed(kind)
        self._generator = generator
        self._seed_when_built = generator.seed() if generator.was_seeded() else None
        self._restored = False
        self._uses_set_epoch = False
        self._provisional = False
        """Whether a later `set_epoch` may still replace `order`, as it may after a peek at the first batch."""
        self._seeded_each_pass = False
        self._last_seed: int | None = None
        self._last_members: int | None = None
        self._plans_by_draw: dict[int, tuple[int, int]] = {}
        """The seed and the plan's epoch of each earlier pass, by the number that it drew."""
        self._unsharded_key: str | None = None

    def restore(self, order: ShuffleOrder) -> None:
        """Go on with the order of a saved state, whatever the generator holds."""
        self.order = order
        self._restored = True

    def expected(self, ranks: Ranks) -> ShuffleOrder:
        """The order of the current pass, or the likeliest one for the first. This draws nothing."""
        if self.order is not None:
            return self.order
        if ranks.store is None and not ranks.alone:
            return ShuffleOrder(0)
        seed = self._reproducible_seed() if self._uses_set_epoch else self._generator.seed()
        return ShuffleOrder(seed or 0)

    def note_set_epoch(self) -> None:
        self._uses_set_epoch = True

    def note_last_batch(self) -> None:
        """From now on, `set_epoch` keeps the order that the passes without it had."""
        self._provisional = False
        if self._unsharded_key is not None and not self._uses_set_epoch:
            _finished_unsharded[self._unsharded_key] += 1
        self._unsharded_key = None

    def begin(self, epoch: int, ranks: Ranks, loader_key: str, *, resumes_by_skipping: bool = False) -> None:
        """Choose the order of a pass that begins now.

        Args:
            loader_key: The same text for loaders that were built alike.
            resumes_by_skipping: Whether a trainer may resume the pass in another run, by skipping batches.
        """
        # Every pass draws once, so that the generator advances alike in a run that has resumed.
        draw = self._generator.draw()
        seed = self._generator.seed()
        if self._restored:
            return
        ranks_changed = self._last_members != ranks.members
        start = _PassStart(
            epoch=epoch,
            draw=draw,
            loader_key=loader_key,
            is_first=ranks_changed or self._provisional,
            reseeded=self._last_seed != seed,
            resumes_by_skipping=resumes_by_skipping,
        )
        self._last_members = ranks.members
        self._last_seed = seed

        # All ranks must take the same branches from here on, so nothing of their own generators may decide one.
        if self._uses_set_epoch:
            self._begin_with_set_epoch(start, ranks)
        else:
            self._begin_without_set_epoch(start, ranks, ranks_changed)

    def _begin_with_set_epoch(self, start: _PassStart, ranks: Ranks) -> None:
        if start.is_first or start.epoch == 0 or self._seeded_each_pass:
            choice = self._choose(start, ranks)
            self.order = ShuffleOrder(choice.with_set_epoch)
            self._provisional = False
            self._seeded_each_pass = choice.seeded_each_pass

    def _begin_without_set_epoch(self, start: _PassStart, ranks: Ranks, ranks_changed: bool) -> None:
        if ranks.alone and start.draw in self._plans_by_draw:
            # The generator is back where it was at an earlier pass, which the framework's loader would repeat.
            seed, plan_epoch = self._plans_by_draw[start.draw]
            self.order = ShuffleOrder(seed, first_epoch=start.epoch - plan_epoch)
        elif ranks_changed or (ranks.alone and start.reseeded):
            seed = self._choose(start, ranks).without_set_epoch
            self.order = ShuffleOrder(seed, first_epoch=0 if ranks_changed else start.epoch)
            self._provisional = True
        assert self.order is not None
        self._plans_by_draw[start.draw] = self.order.seed, self.order.plan_epoch(start.epoch)

    def _choose(self, start: _PassStart, ranks: Ranks) -> SeedChoice:
        if ranks.alone:
            return self._own_choice(start)
        if ranks.store is not None and ranks.members > 1:
            return self.shared.agree(ranks, partial(self._own_choice, start))
        # Other processes may depend on the same plan, and their generators may differ from this one.
        if ranks.world_size > 1:
            return SeedChoice(with_set_epoch=0, without_set_epoch=0, seeded_each_pass=False)
        self._unsharded_key = start.loader_key
        earlier_loaders = _finished_unsharded[start.loader_key]
        return SeedChoice(with_set_epoch=0, without_set_epoch=earlier_loaders, seeded_each_pass=False)

    def _own_choice(self, start: _PassStart) -> SeedChoice:
        just_seeded = self._generator.was_seeded() and self._generator.is_among_first(start.draw)
        return SeedChoice(
            with_set_epoch=self._seed_with_set_epoch(start, just_seeded),
            without_set_epoch=self._seed_without_set_epoch(start),
            seeded_each_pass=just_seeded if start.is_first else self._seeded_each_pass,
        )

    def _seed_with_set_epoch(self, start: _PassStart, just_seeded: bool) -> int:
        seed = self._generator.seed()
        if seed is not None and just_seeded:
            return seed
        if start.is_first or self.order is None:
            reproducible = self._reproducible_seed()
            return start.draw if reproducible is None else reproducible
        if seed is not None and start.epoch == 0 and start.reseeded:
            return seed  # The program has begun another run with the same loader.
        return self.order.seed

    def _seed_without_set_epoch(self, start: _PassStart) -> int:
        seed = self._generator.seed()
        if seed is None:
            return start.draw
        first = _first_draws.get(start.loader_key)
        if first is None or first.seed != seed:
            first = _first_draws[start.loader_key] = _FirstDraw(seed, start.draw)
        if first.draw != start.draw:
            return start.draw  # A loader like this one has had the generator's own seed.
        if start.resumes_by_skipping and not self._generator.was_seeded():
            return 0  # The run that resumes would have another seed.
        return seed

    def _reproducible_seed(self) -> int | None:
        """A seed that a run which resumes this one will find again."""
        if self._seed_when_built is not None:
            return self._seed_when_built
        seed = self._generator.seed()
        if seed is None or self._generator.was_seeded():
            return seed
        return 0
