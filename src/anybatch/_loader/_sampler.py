"""The public batch sampler: a plan, seen from one rank and one position.

Our own loaders take their batches straight from its schedule. Whoever iterates over the sampler itself is
therefore a framework's loader or a trainer, and the sampler must find out what that caller will do with them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from anybatch._core import Filler, Shapes
from anybatch._loader._epochs import AccelerateEpochs, PlannedSchedule
from anybatch._loader._foreign import (
    AccelerateCall,
    find_accelerate_call,
    refuse_gathered_evaluation,
    refuse_second_sharding,
    running_methods,
)
from anybatch._loader._ranks import RankSource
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
        budget: The most that a batch may cost. By default the cost is its number of samples times its padded
            size, summed over the fields.
        cost: `cost(count, size)` in place of that, where `size` is padded and looks like one entry of
            `sizes`: a number, a tuple or a dict. It must not fall as either grows.
        multiple_of: What the collator rounds axes up to: one number, one for each axis, or either by field.
        max_shapes: Pad to at most this many static shapes. The attribute `shapes` lists them.
        pack: Pack sequences into rows of this capacity, or of one capacity for each field.
        oversize: What to do with a sample over the budget or the row: "raise", "alone" (a batch of its own),
            "skip", or with `pack` "truncate". `stats` counts them.
        shuffle: False gives the tightest plan, with the costliest batch first. See `restore_order`.
        mixing: The number of random pools that are planned separately. More pools give more random batches
            and more padding. With 1 the plan is tightest, and with 0 only equal shapes share a batch. The
            default is 8, or fewer for a small dataset. With `max_shapes` there is one pool, since more would
            mix no better.
        weights: Draw each epoch's N samples in proportion to these, with repeats.
        groups: A label for each sample. A step then holds samples of one label, on all ranks.
        worst_first: Start each epoch with the batches most likely to run out of memory. No batch of a
            later epoch costs more than the first of epoch 0.
        drop_last: Leave out the few samples that do not make full batches of `batch_size` on all ranks.
        seed: The seed of the plan. It must be the same on all ranks, and they check that it is.
        rank: Which share of the batches this process gets. By default its data-parallel rank in
            `torch.distributed`, or 0. In a job of another framework, give both this and `world_size`.
        world_size: The number of shares. By default that of `torch.distributed`, or 1.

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
        self._accelerate_epochs = AccelerateEpochs()

    @property
    def rank(self) -> int:
        """The share that this process gets."""
        return self._schedule.ranks.find().rank

    @property
    def world_size(self) -> int:
        """The number of shares."""
        return self._schedule.ranks.find().world_size

    @property
    def epoch(self) -> int:
        """The epoch whose plan the sampler yields."""
        return self._schedule.epoch

    @property
    def sampler(self) -> BatchSampler:
        """This object. Lightning and Accelerate look for `set_epoch` on `batch_sampler.sampler`."""
        return self

    @property
    def shapes(self) -> Shapes | dict[Any, Shapes] | None:
        """The static shapes for `Pad(shapes=...)`, by field if `sizes` was; None without `max_shapes`."""
        static = self._planner.static
        schema = self._planner.schema
        if static is None:
            return None
        rows = self._planner.static_rows(static)
        shapes = {field.name: Shapes(static[field.axes].T, rows) for field in schema.fields}
        return shapes if schema.named else shapes[None]

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Choosing the epoch of a loaded state keeps its position."""
        accelerate = find_accelerate_call()
        if accelerate is not None:
            if self._schedule.ranks.find().processes > 1:
                accelerate.refuse_dispatch()
            if accelerate.epoch is not None:
                self._accelerate_epochs.expect_pass()
                return
            if epoch != self.epoch:
                accelerate.discard_early_pass()
        self._schedule.set_epoch(epoch)

    def __len__(self) -> int:
        if self._is_sharded_again(find_accelerate_call()):
            return self._schedule.steps() * self.world_size
        return self._schedule.steps()

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, because loaders call iter() more than once and use only the last result.
        schedule = self._schedule
        accelerate = find_accelerate_call()
        sharded_again = self._is_sharded_again(accelerate)
        if accelerate is not None:
            accelerate.check_wrapper(self, schedule.steps() if sharded_again else None)
            self._accelerate_epochs.choose_epoch(schedule, accelerate)
        if self.world_size > 1:
            refuse_gathered_evaluation()

        by_loader = any(running_methods("torch.utils.data.dataloader"))
        this_pass = schedule.begin_pass(by_loader=by_loader, resumes_by_skipping=accelerate is not None)
        assert this_pass.plan is not None
        ranks = [this_pass.share.rank]
        if sharded_again:
            # Accelerate gets the batches of all ranks in turn, and so keeps just this rank's.
            ranks = list(range(this_pass.share.world_size))
        for taken, step in enumerate(schedule.draw_steps(this_pass)):
            this_pass.before_batch(taken)
            self._accelerate_epochs.steps_drawn = taken + 1
            for rank in ranks:
                yield this_pass.plan.indices(step, rank)
        this_pass.at_end(len(this_pass.steps))

    def stats(self) -> Stats:
        """Measure this epoch's plan over all ranks. Print the result, or read its attributes."""
        next_plan = self._schedule.plan(epochs_ahead=1)
        return measure_plan(self._planner, self._plan(), next_plan)

    def worst_batches(self) -> list[list[int]]:
        """This epoch's few batches, on any rank, that are most likely to run out of memory.

        They are the largest by cost (first), by each field's padded size and its square, by each
        axis, by real elements and by count.
        """
        batches = self._plan().batches
        return [batches[batch].tolist() for batch in self._planner.worst(batches)]

    def restore_order(self, *results: Iterable[T]) -> list[T | None]:
        """Put results back in dataset order.

        Give one result for each index, in the order that this epoch yields them. With several ranks, give each
        rank's results in turn. Results of fillers are dropped, and a sample that was left out gets None.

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
        defaults = PlanOptions(batch_size=1)
        parts = [f"{self._planner.count:,} samples"]
        for name, value in vars(self._planner.options).items():
            is_default = name != "batch_size" and value is getattr(defaults, name)
            if value is not None and not is_default:
                parts.append(f"{name}={value!r}")
        return f"BatchSampler({', '.join(parts)})"

    @property
    def _planner(self) -> Planner:
        return self._schedule.planner

    def _plan(self) -> Plan:
        return self._schedule.plan()

    def _is_sharded_again(self, accelerate: AccelerateCall | None) -> bool:
        """Whether Accelerate will divide what this sampler yields. If so, the sampler takes Accelerate's ranks."""
        if accelerate is None or accelerate.shard is None:
            if self.world_size > 1:
                refuse_second_sharding()
            return False
        ranks = self._schedule.ranks
        shard = accelerate.shard
        if ranks.given and self.world_size == 1 and shard.batch_sampler is not self:
            return False  # The user's wrapper expects the whole dataset, as one rank's.
        ranks.follow_trainer(shard.process_index, shard.num_processes)
        return True
