"""The batch sampler: a plan, seen from one rank and one position."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from anybatch._core import Filler, Shapes
from anybatch._loader._foreign import _accelerate, _lightning, _transformers
from anybatch._loader._foreign._stack import running_methods
from anybatch._loader._ranks import RankSource
from anybatch._loader._schedule import PlannedSchedule
from anybatch._plan import (
    CostFunction,
    Multiples,
    Oversize,
    Plan,
    Planner,
    PlanOptions,
    Sizes,
    Stats,
    measure_plan,
)

T = TypeVar("T")


class BatchSampler:
    """Yields lists of dataset indices, grouped so that batches need little padding.

    The plan depends only on the sizes, the options and the epoch: call `set_epoch` for a new one.
    Every sample comes once an epoch, and `len` is the same in every epoch and on every rank.

    Args:
        sizes: Each sample's length `[N]`, its shape `[N, D]`, or a mapping from field to either.
        batch_size: The most samples in a batch; with `pack`, the rows in a batch.
        budget: The most that a batch may cost: its count times its padded size, summed over fields.
        cost: `cost(count, size)` in place of that, where `size` is padded and looks like one entry of
            `sizes`: a number, a tuple or a dict. It must not fall as either grows.
        multiple_of: What the collator rounds axes up to: one number, one an axis, or either by field.
        max_shapes: Pad to at most this many static shapes, found in `shapes`.
        pack: Pack sequences into rows of this capacity, or of one capacity a field.
        oversize: For a sample over the budget or the row: "raise", "alone" (a batch of its own),
            "skip", or with `pack` "truncate". `stats` counts them.
        shuffle: False gives the tightest plan, costliest batch first. See `restore_order`.
        mixing: The number of random pools that are planned apart. More gives more random batch mates
            and more padding; 1 is tightest, and 0 batches equal shapes only. The default is 8, or
            fewer for a small dataset. With `max_shapes`, more pools would mix no better, so there is one.
        weights: Draw each epoch's N samples in proportion to these, with repeats.
        groups: A label for each sample. A step holds samples of one label, on all ranks.
        worst_first: Start each epoch with the batches most likely to run out of memory. No batch of a
            later epoch costs more than the first of epoch 0.
        drop_last: Leave out the few samples that do not make full batches of `batch_size` on all ranks.
        seed: Must be the same on all ranks. They check that they hold one plan.
        rank, world_size: By default the data-parallel ones of the job, or 0 and 1.

    Examples:
        >>> import anybatch as ab
        >>> sampler = ab.BatchSampler([(480, 640), (640, 480), (470, 640), (640, 460)], batch_size=2)
        >>> sorted(sorted(batch) for batch in sampler)
        [[0, 2], [1, 3]]
        >>> round(sampler.stats().padding, 3)
        0.016
    """

    # Accelerate and Lightning take a `batch_size` or `drop_last` attribute to mean batches of one size,
    # and then drop or regroup ours. This class must have neither.

    __module__ = "anybatch"

    def __init__(
        self,
        sizes: Sizes,
        *,
        batch_size: int | None = None,
        budget: float | None = None,
        cost: CostFunction | None = None,
        multiple_of: Multiples = 1,
        max_shapes: int | None = None,
        pack: Multiples | None = None,
        oversize: Oversize = "raise",
        shuffle: bool = True,
        mixing: int | None = None,
        weights: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        worst_first: bool = False,
        drop_last: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        options = PlanOptions(
            batch_size=batch_size,
            budget=budget,
            cost=cost,
            multiple_of=multiple_of,
            max_shapes=max_shapes,
            pack=pack,
            oversize=oversize,
            shuffle=shuffle,
            mixing=mixing,
            worst_first=worst_first,
            drop_last=drop_last,
            seed=seed,
        )
        ranks = RankSource(rank, world_size)
        planner = Planner(sizes, options, weights, groups)
        planner.require_samples()
        self._schedule = PlannedSchedule(planner, ranks)
        self._prepared_epochs = _accelerate.EpochCounter()

    @property
    def rank(self) -> int:
        return self._schedule.ranks.find().rank

    @property
    def world_size(self) -> int:
        return self._schedule.ranks.find().world_size

    @property
    def epoch(self) -> int:
        return self._schedule.epoch

    @property
    def sampler(self) -> BatchSampler:
        """This object. Lightning and Accelerate look for `set_epoch` on `batch_sampler.sampler`."""
        return self

    @property
    def shapes(self) -> Shapes | dict[Any, Shapes] | None:
        """The static shapes for `Pad(shapes=...)`, by field if `sizes` was; None without `max_shapes`."""
        static, schema = self._planner.static, self._planner.schema
        if static is None:
            return None
        rows = self._planner.static_rows(static)
        shapes = {field.name: Shapes(static[field.axes].T, rows) for field in schema.fields}
        return shapes if schema.named else shapes[None]

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Naming the epoch of a loaded state keeps its position."""
        prepared = _accelerate.find_prepared()
        if prepared is not None and self._schedule.ranks.find().processes > 1:
            _accelerate.refuse_dispatch(prepared)
        if prepared is not None and prepared.epoch is not None:
            self._prepared_epochs.expect_pass()
            return
        if prepared is not None and epoch != self.epoch:
            _accelerate.discard_early_pass(prepared)
        self._schedule.name_epoch(epoch)

    def __len__(self) -> int:
        if self._is_sharded_again(_accelerate.find_prepared()):
            return self._schedule.steps() * self.world_size
        return self._schedule.steps()

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, because loaders call iter() more than once and use only the last result.
        # Our own loaders take their batches from the schedule, so whoever calls here has told us nothing.
        schedule, prepared = self._schedule, _accelerate.find_prepared()
        sharded_again = self._is_sharded_again(prepared)
        if prepared is not None:
            _accelerate.check_wrapper(prepared, self, schedule.steps() if sharded_again else None)
            self._prepared_epochs.choose_epoch(schedule, prepared)
        if self.world_size > 1:
            _transformers.refuse_gathered_evaluation()

        loaded = any(running_methods("torch.utils.data.dataloader"))
        this_pass = schedule.begin_pass(loaded=loaded, repeatable=prepared is not None)
        plan, share = this_pass.plan, this_pass.share
        assert plan is not None
        # Whoever shards again gets the batches of all ranks in turn, and so keeps just this rank's.
        ranks = range(share.world_size) if sharded_again else [share.rank]
        for taken, step in enumerate(schedule.draw_steps(this_pass)):
            this_pass.before_batch(taken)
            self._prepared_epochs.drawn = taken + 1
            for rank in ranks:
                yield plan.indices(step, rank)
        this_pass.at_end(len(this_pass.steps))

    def stats(self) -> Stats:
        """Measure this epoch's plan over all ranks. Print the result, or read its attributes."""
        following = self._schedule.plan(later=1)
        return measure_plan(self._planner, self._plan(), following)

    def worst_batches(self) -> list[list[int]]:
        """This epoch's few batches, on any rank, that are most likely to run out of memory.

        They are the largest by cost (first), by each field's padded size and its square, by each
        axis, by real elements and by count.
        """
        batches = self._plan().batches
        return [batches[batch].tolist() for batch in self._planner.worst(batches)]

    def restore_order(self, *results: Iterable[T]) -> list[T | None]:
        """Put one result a sample, in the order this epoch yields them, back in dataset order.

        With several ranks, give each rank's results in turn. Results of fillers are dropped, and a
        sample that was left out gets None.

        Examples:
            >>> import anybatch as ab
            >>> sampler = ab.BatchSampler([5, 90, 6, 91], batch_size=2, shuffle=False)
            >>> sampler.restore_order(f"result {index}" for batch in sampler for index in batch)
            ['result 0', 'result 1', 'result 2', 'result 3']
        """
        plan = self._plan()
        ranks = plan.slots.shape[1]
        if len(results) != ranks:
            raise ValueError(
                f"restore_order takes the results of each of {ranks} ranks; got {len(results)}. "
                "Gather them, then call restore_order(*gathered)."
            )
        ordered: list[T | None] = [None] * self._planner.count
        for rank, values in enumerate(map(list, results)):
            indices = plan.share(rank)
            if len(values) != len(indices):
                raise ValueError(
                    f"Rank {rank} is given {len(indices):,} indices, but has {len(values):,} results. "
                    "Give one result an index: not one a batch, and none for a static shape's filler rows."
                )
            for index, value in zip(indices, values):
                if not isinstance(index, Filler):
                    ordered[index] = value
        return ordered

    def state_dict(self, *, consumed: int | None = None) -> dict[str, Any]:
        """The position, as JSON values. It is the same on every rank.

        A loader with workers draws batches ahead of training. Give `consumed`, the number that the
        loop has received in this pass, unless the loader keeps the state itself.
        """
        return self._schedule.state_dict(consumed)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position. No sample is loaded to get there."""
        self._schedule.load_state_dict(state)

    def __repr__(self) -> str:
        options, default = self._planner.options, PlanOptions(batch_size=1)
        given = {k: v for k, v in vars(options).items() if k == "batch_size" or v is not getattr(default, k)}
        shown = "".join(f", {name}={value!r}" for name, value in given.items() if value is not None)
        return f"BatchSampler({self._planner.count:,} samples{shown})"

    @property
    def _planner(self) -> Planner:
        return self._schedule.planner

    def _plan(self) -> Plan:
        return self._schedule.plan()

    def _is_sharded_again(self, prepared: _accelerate.Prepared | None) -> bool:
        """Whether Accelerate will divide what this sampler yields. If so, the sampler takes its ranks."""
        ranks = self._schedule.ranks
        if prepared is None or prepared.shard is None:
            if self.world_size > 1:
                _lightning.refuse_second_sharding()
            return False
        if ranks.given and self.world_size == 1 and prepared.shard.batch_sampler is not self:
            return False  # The user's wrapper has been promised the whole dataset, as one rank's.
        ranks.follow(prepared.shard.process_index, prepared.shard.num_processes)
        return True
