"""Which epoch comes next, in which order, on which rank and from which step. Every loader has a schedule.

A plan is never stored. It follows from the planner, the seed and the epoch, so a position in it is three numbers:

    >>> from anybatch._plan import PlanOptions
    >>> planner = Planner([5, 90, 6, 91], PlanOptions(batch_size=2, shuffle=False))
    >>> schedule = PlannedSchedule(planner, RankSource(None, None))
    >>> sorted(next(schedule.draw_batches(schedule.begin_pass())))
    [1, 3]
    >>> resumed = PlannedSchedule(planner, RankSource(None, None))
    >>> resumed.load_state_dict(schedule.state_dict())
    >>> [sorted(batch) for batch in resumed.draw_batches(resumed.begin_pass())]
    [[0, 2]]
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator, Mapping, Sized
from dataclasses import asdict
from typing import Any

from anybatch._core import BatchError, BatchWarning
from anybatch._loader._epochs._pass import Pass, Share
from anybatch._loader._epochs._seeds import RandomSource, SeedChooser
from anybatch._loader._foreign import fabric_is_setting_epoch
from anybatch._loader._ranks import PlanCheck, Ranks, RankSource, StepCheck, uneven_steps
from anybatch._loader._state import (
    STATE_VERSION,
    LoaderState,
    ShuffleOrder,
    check_options,
    other_plan_error,
    plan_identity,
    read_order,
    read_position,
    read_seed,
)
from anybatch._plan import Plan, Planner, check_integer


class Schedule:
    """The schedule of a stream, or of batches in the framework's order. Only its epoch can be restored.

    Args:
        seed: The seed of the order, unless a `generator` is to choose it.
        uneven_stream: The options of a stream whose ranks may take different numbers of steps.
        finite: Whether that stream is known to end.
    """

    def __init__(
        self,
        ranks: RankSource,
        *,
        seed: int = 0,
        generator: RandomSource | None = None,
        uneven_stream: Mapping[str, object] | None = None,
        finite: bool = False,
    ) -> None:
        self.ranks = ranks
        self.epoch = 0
        self._epoch_is_chosen = True
        """Whether the epoch has been chosen since the last pass began."""
        self._stayed_after_peek = False
        self._seed = seed
        self._seeds = None if generator is None else SeedChooser(generator, type(self).__name__)
        self._uneven_stream = uneven_stream
        self._finite = finite
        self._has_loaded_state = False
        self._fabric_offset: int | None = None

    def set_epoch(self, epoch: int) -> None:
        """The program, or its trainer, has chosen the epoch of the next pass."""
        epoch = check_integer("epoch", epoch, 0)
        if self._has_loaded_state and fabric_is_setting_epoch():
            # Fabric counts from 0 in every run, so its count goes on from the state's epoch.
            if self._fabric_offset is None:
                self._fabric_offset = self.epoch - epoch
            epoch += self._fabric_offset
        self._warn_if_state_is_discarded(epoch)
        self._move_to(epoch)
        if self._seeds is not None:
            self._seeds.note_set_epoch()

    def advance(self, *, peeked: bool, at_least: int = 0) -> None:
        """Go on to the next epoch, unless one has been chosen. `peeked` says that the last pass gave one batch.

        One rank alone may peek at a first batch, and that must not put it an epoch ahead of the others. But a
        loop that takes `next(iter(loader))` at every step must get on, so only the first peek in a row stays.
        """
        if not peeked:
            self._stayed_after_peek = False
        if self._epoch_is_chosen:
            epoch = self.epoch
        elif peeked and not self._stayed_after_peek and self.ranks.find().members > 1:
            epoch = self.epoch
            self._stayed_after_peek = True
        else:
            epoch = self.epoch + 1
        self._move_to(max(epoch, at_least))

    def begin_pass(self, *, by_loader: bool = True, resumes_by_skipping: bool = False) -> Pass:
        """Begin a pass over the current epoch.

        Args:
            by_loader: Whether a loader runs the pass. If not, the program is listing the sampler.
            resumes_by_skipping: Whether a trainer may resume the pass in another run, by skipping batches.
        """
        ranks = self.ranks.find()
        step_check = self.begin_step_check(ranks)
        share = self._begin(ranks, resumes_by_skipping)
        return Pass(share, seeds=self._seeds, ranks=ranks, step_check=step_check)

    def begin_step_check(self, ranks: Ranks) -> StepCheck | None:
        """The check that all ranks' streams end after the same number of steps, if they might not."""
        if self._uneven_stream is None or ranks.store is None or ranks.world_size == 1:
            return None
        if self._finite:
            raise uneven_steps("The stream has a length, and so an end")
        return StepCheck(ranks, self._uneven_stream)

    def save_epoch(self, position: int) -> dict[str, Any]:
        """A state from which the epoch starts over."""
        order = ShuffleOrder(self._seed) if self._seeds is None else self._seeds.order
        return {
            "version": STATE_VERSION,
            "epoch": self.epoch,
            "position": position,
            "options": None,
            "order": None if order is None else asdict(order),
        }

    def load_epoch(self, state: LoaderState) -> None:
        epoch, _ = read_position(state)
        self.set_epoch(epoch)
        order = read_order(state)
        if self._seeds is not None and order is not None:
            self._seeds.restore(order)
        self._has_loaded_state = True
        self._fabric_offset = None

    def _warn_if_state_is_discarded(self, epoch: int) -> None:
        """Without a plan there is no position to lose."""

    def _move_to(self, epoch: int) -> None:
        self.epoch = epoch
        self._epoch_is_chosen = True

    def _begin(self, ranks: Ranks, resumes_by_skipping: bool) -> Share:
        if self._seeds is not None:
            self._seeds.begin(self.epoch, ranks, self._loader_key(), resumes_by_skipping=resumes_by_skipping)
        order = self._order(ranks)
        self._epoch_is_chosen = False
        return Share(order.plan_epoch(self.epoch), order.seed, ranks.rank, ranks.world_size)

    def _loader_key(self) -> str:
        """The same text for loaders that were built alike."""
        return "a stream"

    def _order(self, ranks: Ranks) -> ShuffleOrder:
        if self._seeds is None:
            return ShuffleOrder(self._seed)
        return self._seeds.expected(ranks)


class PlannedSchedule(Schedule):
    """A schedule with a plan for each epoch, and a position in it.

    The planner's own seed fixes the number of steps. A generator's seed changes only the order, because
    trainers ask for the length before the first pass has chosen that seed.

    Args:
        dataset: The dataset that was planned, which must keep its length.
    """

    def __init__(
        self,
        planner: Planner,
        ranks: RankSource,
        *,
        generator: RandomSource | None = None,
        dataset: Sized | None = None,
    ) -> None:
        super().__init__(ranks, seed=planner.options.seed, generator=generator)
        self.planner = planner
        self.resuming = False
        """Whether the next pass goes on from `_position`."""
        self._position = 0
        self._first_step = 0
        """The position at which the last pass began."""
        self._current_share: Share | None = None
        """Identifies the pass that `_position` follows, since each pass has an object of its own."""
        self._dataset = dataset
        self._state_is_unused = False
        self._planner_is_from_state = False
        self._identity: dict[str, object] | None = None
        self._cached_plan: Plan | None = None
        self._cached_plan_key: tuple[int, int, int] | None = None

    def steps(self) -> int:
        world_size = self._find_ranks().world_size
        return self.planner.steps(world_size)

    def plan(self, epochs_ahead: int = 0) -> Plan:
        """This epoch's plan for all ranks, or that of a later epoch."""
        ranks = self._find_ranks()
        order = self._order(ranks)
        return self._plan_of(order.seed, order.plan_epoch(self.epoch) + epochs_ahead, ranks.world_size)

    def choose_order(self) -> None:
        """Choose the order of the first pass now, for a caller that lists its samples."""
        if self._seeds is not None and self._seeds.order is None:
            self._seeds.begin(self.epoch, self._find_ranks(), self._loader_key())

    def begin_pass(self, *, by_loader: bool = True, resumes_by_skipping: bool = False) -> Pass:
        if self._dataset is not None:
            require_length(self._dataset, self.planner.count)
        ranks = self._find_ranks()
        # Listing a loader's sampler must not use up the epoch that was chosen for the loader.
        stays_chosen = self._epoch_is_chosen and not by_loader
        self._seek(self.epoch, self._position if self.resuming else 0)
        share = self._begin(ranks, resumes_by_skipping)
        self._current_share = share
        self.resuming = False
        self._epoch_is_chosen = stays_chosen

        plan = self._plan_of(share.seed, share.epoch, share.world_size)
        this_pass = Pass(share, plan, range(self._position, len(plan.slots)), self._seeds, ranks)
        if ranks.store is not None and ranks.members > 1:
            place = {"seed": share.seed, "epoch": self.epoch, "position": self._position}
            # A sampler that is given its share may be one of several that a process is inspecting.
            optional = self.ranks.given and not by_loader
            this_pass.plan_check = PlanCheck(
                ranks, plan.checksum, self.identity() | place, by_loader=by_loader, optional=optional
            )
        return this_pass

    def draw_steps(self, this_pass: Pass) -> Iterator[int]:
        """The steps of a pass. The position follows them, until an epoch is set or a state is loaded."""
        for step in this_pass.steps:
            if self._current_share is this_pass.share:
                self._position = step + 1
            yield step
        if self._current_share is this_pass.share:
            self._position = 0

    def draw_batches(self, this_pass: Pass) -> Iterator[list[int]]:
        """This rank's dataset indices at each of those steps."""
        assert this_pass.plan is not None
        for step in self.draw_steps(this_pass):
            yield this_pass.plan.indices(step, this_pass.share.rank)

    def identity(self) -> dict[str, Any]:
        """Everything but the epoch and its order that decides a plan, as JSON values."""
        world_size = self._find_ranks().world_size
        if self._identity is None:
            self._identity = plan_identity(self.planner)
        return {**self._identity, "seed": self.planner.options.seed, "world_size": world_size}

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """The state after `consumed` batches of the last pass. By default, after all that have been drawn."""
        position = self._position
        if consumed is not None:
            position = self._first_step + check_integer("consumed", consumed, 0)
        if position > self.steps():
            raise ValueError(
                f"consumed={consumed}, but this pass has {self.steps() - self._first_step} batches."
            )
        checksum = self.plan().checksum if position else None
        return self.save_epoch(position) | {"options": self.identity(), "plan": checksum}

    def load_state_dict(self, state: LoaderState) -> None:
        epoch, position = read_position(state)
        self.planner = self._planner_of_state(state, epoch, position)
        self._planner_is_from_state = True
        self._cached_plan = None
        self._state_is_unused = False
        self.load_epoch(state)
        self._seek(epoch, position)
        self._state_is_unused = True

    def _planner_of_state(self, state: LoaderState, epoch: int, position: int) -> Planner:
        """The planner that makes the state's plan. Raises if this loader's data and options cannot."""
        own_order = ShuffleOrder(self._seed)
        order = read_order(state) or own_order
        expected = self.identity()
        planner = self.planner
        if self._seeds is not None:
            # This loader was given no seed, so the state's own holds.
            expected["seed"] = read_seed(state)
            if expected["seed"] != planner.options.seed:
                planner = planner.reseeded(expected["seed"])
        world_size = expected["world_size"]
        check_options(state, expected, planner.steps(world_size))
        if self._seeds is None and planner.options.shuffle and order != own_order:
            reason = f"by a loader that was given no seed, and this one has seed={self._seed}."
            raise other_plan_error(reason, epoch)
        if position:
            plan = planner.plan(order.plan_epoch(epoch), world_size, order.seed)
            if plan.checksum != state.get("plan"):
                raise other_plan_error("with a version of anybatch or NumPy that plans differently.", epoch)
        return planner

    def _warn_if_state_is_discarded(self, epoch: int) -> None:
        if self._state_is_unused and epoch < self.epoch:
            warnings.warn(
                f"set_epoch({epoch}) discards the state just loaded, which is in epoch {self.epoch}. To go on "
                f"from there:\n  loader.set_epoch({self.epoch})",
                BatchWarning,
                stacklevel=4,
            )

    def _move_to(self, epoch: int) -> None:
        """Choosing the epoch of a loaded state keeps its position."""
        if epoch != self.epoch:
            self._seek(epoch, 0)
        self._epoch_is_chosen = True

    def _seek(self, epoch: int, position: int) -> None:
        """Make the next pass begin here."""
        self.epoch = epoch
        self._first_step = position
        self._position = position
        self.resuming = True
        self._epoch_is_chosen = True
        self._state_is_unused = False
        self._current_share = None

    def _loader_key(self) -> str:
        return json.dumps(self.identity())

    def _find_ranks(self) -> Ranks:
        ranks = self.ranks.find()
        seeded_by_generator = self._seeds is not None and self.planner.options.seed != 0
        if seeded_by_generator and not ranks.alone and not self._planner_is_from_state:
            # That seed came from this process's generator before the job began, and other ranks have their own.
            self.planner = self.planner.reseeded(0)
            self._cached_plan = None
        return ranks

    def _plan_of(self, seed: int, epoch: int, world_size: int) -> Plan:
        if self.planner.options.shuffle:
            key = seed, epoch, world_size
        else:
            epoch = 0
            key = 0, 0, world_size
        if self._cached_plan is None or self._cached_plan_key != key:
            self._cached_plan = None  # Free the old plan before making the new one.
            self._cached_plan = self.planner.plan(epoch, world_size, seed)
            self._cached_plan_key = key
        return self._cached_plan


def require_length(dataset: Sized, planned: int) -> None:
    """Refuse a dataset that has grown or shrunk since its batches were counted."""
    if len(dataset) != planned:
        raise BatchError(
            f"The dataset has {len(dataset):,} samples, but had {planned:,} when its batches were planned. "
            "Build the loader again whenever the dataset changes."
        )
