"""Which epoch comes next, in which order, on which rank and from which step. Every loader has one of these."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator, Mapping, Sized
from typing import Any

from anybatch._core import BatchError, BatchWarning
from anybatch._loader import _state
from anybatch._loader._agreement import PlanCheck, StepCheck, uneven_steps
from anybatch._loader._passes import Pass, Share
from anybatch._loader._ranks import Ranks, RankSource
from anybatch._loader._seeds import Generator, Order, Seeds
from anybatch._plan import Plan, Planner, check_integer


class Schedule:
    """The schedule of a loader that has no plan: a stream, or the stock order. Only its epoch can be restored.

    Args:
        seed: The seed of the order, unless a `generator` is to choose it.
        uneven: Describes a stream whose ranks may take different numbers of steps.
        finite: Whether that stream is known to end.
    """

    def __init__(
        self,
        ranks: RankSource,
        *,
        seed: int = 0,
        generator: Generator | None = None,
        uneven: Mapping[str, Any] | None = None,
        finite: bool = False,
    ) -> None:
        self.ranks = ranks
        self.epoch = 0
        self.chosen = True
        """Whether the epoch has been chosen since the last pass began."""
        self._seed = seed
        self._seeds = None if generator is None else Seeds(generator, type(self).__name__)
        self._stayed = False
        self._uneven, self._finite = uneven, finite

    def name_epoch(self, epoch: int) -> None:
        """What `set_epoch` does."""
        self.move_to(check_integer("epoch", epoch, 0))
        if self._seeds is not None:
            self._seeds.note_naming()

    def move_to(self, epoch: int) -> None:
        """Choose the epoch of the next pass, as a loader that counts its own passes does."""
        self.epoch, self.chosen = epoch, True

    def advance(self, *, looked: bool, at_least: int = 0) -> None:
        """Go on to the next epoch, unless one has been chosen. `looked` says that the last pass gave one batch.

        One rank alone may look at a first batch. That must not put it an epoch ahead of the others. But a loop
        that takes `next(iter(loader))` at every step must get on, so only the first look in a row stays.
        """
        self._stayed = looked and self._stayed
        stays = self.chosen
        if looked and not stays and not self._stayed and self.ranks.find().members > 1:
            stays = self._stayed = True
        self.move_to(max(self.epoch if stays else self.epoch + 1, at_least))

    def begin_pass(self, *, loaded: bool = True, repeatable: bool = False) -> Pass:
        """`loaded` says that a loader runs the pass, and `repeatable` that a trainer may resume it by skipping."""
        ranks = self.ranks.find()
        step_check = self.check_steps(ranks)
        share = self._begin(ranks, repeatable)
        return Pass(share, seeds=self._seeds, ranks=ranks, step_check=step_check)

    def check_steps(self, ranks: Ranks) -> StepCheck | None:
        if self._uneven is None or ranks.store is None or ranks.world_size == 1:
            return None
        if self._finite:
            raise uneven_steps("The stream has a length, and so an end")
        return StepCheck(ranks, self._uneven)

    def save_epoch(self, position: int) -> dict[str, Any]:
        """A state from which the epoch starts over."""
        state = {"version": _state.VERSION, "epoch": self.epoch, "position": position, "options": None}
        return state | {"order": self._saved_order()}

    def load_epoch(self, state: Mapping[str, Any]) -> None:
        self.name_epoch(_state.read_position(state)[0])
        order = _state.read_order(state)
        if self._seeds is not None and order is not None:
            self._seeds.restore(Order(*order))

    def _begin(self, ranks: Ranks, repeatable: bool) -> Share:
        if self._seeds is not None:
            self._seeds.begin(self.epoch, ranks, self._describe(), repeatable=repeatable)
        order, self.chosen = self._order(ranks), False
        return Share(order.plan_epoch(self.epoch), order.seed, ranks.rank, ranks.world_size)

    def _describe(self) -> str:
        return "a stream"

    def _order(self, ranks: Ranks) -> Order:
        return Order(self._seed) if self._seeds is None else self._seeds.expected(ranks)

    def _saved_order(self) -> dict[str, int] | None:
        order = Order(self._seed) if self._seeds is None else self._seeds.order
        return None if order is None else {"seed": order.seed, "first_epoch": order.first_epoch}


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
        generator: Generator | None = None,
        dataset: Sized | None = None,
    ) -> None:
        super().__init__(ranks, seed=planner.options.seed, generator=generator)
        self.planner = planner
        self.began_at = self.position = 0
        self.resuming = False
        """Whether the next pass goes on from `position`."""
        self._current: Share | None = None
        """That of the pass which `position` follows. Each pass has an object of its own."""
        self._dataset = dataset
        self._just_loaded = self._ever_loaded = False
        self._identity: dict[str, Any] | None = None
        self._cached: tuple[tuple[int, int, int], Plan] | None = None

    def steps(self) -> int:
        world_size = self._find_ranks().world_size
        return self.planner.steps(world_size)

    def plan(self, later: int = 0) -> Plan:
        """This epoch's plan for all ranks, or that of a `later` one."""
        ranks = self._find_ranks()
        order = self._order(ranks)
        return self._plan_of(order.seed, order.plan_epoch(self.epoch) + later, ranks.world_size)

    def name_epoch(self, epoch: int) -> None:
        if self._just_loaded and check_integer("epoch", epoch, 0) < self.epoch:
            warnings.warn(
                f"set_epoch({epoch}) discards the state just loaded, which is in epoch {self.epoch}. To go on "
                f"from there:\n  loader.set_epoch({self.epoch})\n"
                "Fabric counts from 0 in every run, so leave the loader out of setup_dataloaders.",
                BatchWarning,
                stacklevel=3,
            )
        super().name_epoch(epoch)

    def move_to(self, epoch: int) -> None:
        """Choosing the epoch of a loaded state keeps its position."""
        if epoch != self.epoch:
            self._go_to(epoch, 0)
        self.chosen = True

    def choose_order(self) -> None:
        """Settle the order of the first pass now, for a caller that lists its samples."""
        if self._seeds is not None and self._seeds.order is None:
            self._seeds.begin(self.epoch, self._find_ranks(), self._describe())

    def begin_pass(self, *, loaded: bool = True, repeatable: bool = False) -> Pass:
        if self._dataset is not None:
            require_length(self._dataset, self.planner.count)
        ranks = self._find_ranks()
        # Listing a loader's sampler must not use up the epoch that was named for the loader.
        stays_chosen = self.chosen and not loaded
        self._go_to(self.epoch, self.position if self.resuming else 0)
        self._current = share = self._begin(ranks, repeatable)
        self.resuming, self.chosen = False, stays_chosen
        plan = self._plan_of(share.seed, share.epoch, share.world_size)
        this_pass = Pass(share, plan, range(self.position, len(plan.slots)), self._seeds, ranks)
        if ranks.store is not None and ranks.members > 1:
            place = {"seed": share.seed, "epoch": self.epoch, "position": self.position}
            # A sampler that is given its share may be one of several that a process is inspecting.
            optional = self.ranks.given and not loaded
            this_pass.plan_check = PlanCheck(
                ranks, plan.checksum, self.identity() | place, loaded=loaded, optional=optional
            )
        return this_pass

    def draw_steps(self, this_pass: Pass) -> Iterator[int]:
        """The steps of a pass. `position` follows them, until the schedule is sent elsewhere."""
        for step in this_pass.steps:
            if self._current is this_pass.share:
                self.position = step + 1
            yield step
        if self._current is this_pass.share:
            self.position = 0

    def draw_batches(self, this_pass: Pass) -> Iterator[list[int]]:
        """This rank's dataset indices at each of those steps."""
        assert this_pass.plan is not None
        for step in self.draw_steps(this_pass):
            yield this_pass.plan.indices(step, this_pass.share.rank)

    def identity(self) -> dict[str, Any]:
        """Everything but the epoch and its order that decides a plan, as JSON values."""
        world_size = self._find_ranks().world_size
        if self._identity is None:
            self._identity = _state.identity(self.planner)
        return {**self._identity, "seed": self.planner.options.seed, "world_size": world_size}

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        position = (
            self.position if consumed is None else self.began_at + check_integer("consumed", consumed, 0)
        )
        if position > self.steps():
            raise ValueError(
                f"consumed={consumed}, but this pass has {self.steps() - self.began_at} batches."
            )
        checksum = self.plan().checksum if position else None
        return self.save_epoch(position) | {"options": self.identity(), "plan": checksum}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        epoch, position = _state.read_position(state)
        saved_order, expected, planner = _state.read_order(state), self.identity(), self.planner
        if self._seeds is not None:
            # This loader was given no seed, so the state's own holds.
            expected["seed"] = _state.read_seed(state)
            if expected["seed"] != planner.options.seed:
                planner = planner.reseeded(expected["seed"])
        _state.check_options(state, expected, planner.steps(expected["world_size"]))
        order = Order(self._seed) if saved_order is None else Order(*saved_order)
        if self._seeds is None and planner.options.shuffle and order != Order(self._seed):
            reason = f"by a loader that was given no seed, and this one has seed={self._seed}."
            raise _state.other_plan(reason, epoch)
        if position:
            plan = planner.plan(order.plan_epoch(epoch), expected["world_size"], order.seed)
            if plan.checksum != state.get("plan"):
                raise _state.other_plan("with a version of anybatch or NumPy that plans differently.", epoch)
        self.planner, self._cached, self._just_loaded = planner, None, False
        self.load_epoch(state)
        self._go_to(epoch, position)
        self._just_loaded = self._ever_loaded = True

    def _describe(self) -> str:
        return json.dumps(self.identity())

    def _find_ranks(self) -> Ranks:
        ranks = self.ranks.find()
        if self._seeds is not None and self.planner.options.seed and not (ranks.alone or self._ever_loaded):
            # That seed came from this process's generator before the job began, and other ranks have their own.
            self.planner, self._cached = self.planner.reseeded(0), None
        return ranks

    def _go_to(self, epoch: int, position: int) -> None:
        self.epoch, self.began_at, self.position = epoch, position, position
        self.resuming, self.chosen, self._just_loaded, self._current = True, True, False, None

    def _plan_of(self, seed: int, epoch: int, world_size: int) -> Plan:
        key = (seed, epoch, world_size) if self.planner.options.shuffle else (0, 0, world_size)
        if self._cached is None or self._cached[0] != key:
            self._cached = None  # Free the old plan before making the new one.
            self._cached = key, self.planner.plan(key[1], world_size, seed)
        return self._cached[1]


def require_length(dataset: Sized, planned: int) -> None:
    """Refuse a dataset that has grown or shrunk since its batches were counted."""
    if len(dataset) != planned:
        raise BatchError(
            f"The dataset has {len(dataset):,} samples, but had {planned:,} when its batches were planned. "
            "Build the loader again whenever the dataset changes."
        )
