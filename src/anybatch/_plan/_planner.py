"""From sizes and options to one epoch's batches, for all ranks.

Each group of samples is drawn, shuffled and batched on its own. Then all batches are assigned to steps and ranks.

The hard part is the length of an epoch. Trainers ask for it beforehand, and every rank must take the same number
of steps. But under a budget, the number of batches depends on the shuffle. So a few trial shuffles fix a number
that is a little above the usual need. An epoch that needs fewer has its fullest batches split, and one that needs
more is shuffled again:

    >>> planner = Planner(range(1, 101), PlanOptions(budget=400))
    >>> steps = planner.steps(world_size=2)
    >>> all(len(planner.plan(epoch, world_size=2).batches) == 2 * steps for epoch in range(5))
    True
"""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from anybatch._core import Array, BatchError
from anybatch._plan._batches import IndexBatches, Plan, assign_to_ranks
from anybatch._plan._grouping import group_equal, group_similar
from anybatch._plan._limits import EXACT_UP_TO, make_batch_limits
from anybatch._plan._options import PlanOptions
from anybatch._plan._pack import pack_rows
from anybatch._plan._sampling import SampleGroup, check_groups, check_weights, draw_samples, split_into_groups
from anybatch._plan._shapes import choose_shapes, first_fitting_shape
from anybatch._plan._table import (
    RowNamer,
    Sizes,
    ceil_div,
    name_dataset_indices,
    read_size_table,
    round_up_sizes,
)

# How many shuffles an epoch tries before it falls back on one that is known to do.
_ATTEMPTS = 12

# The trial shuffles that fix the length of an epoch batch about this many samples in all. Up to `_FEW_TRIALS` say
# too little of the spread, so a margin is added.
_TRIAL_SAMPLES = 200_000
_MOST_TRIALS = 6
_FEW_TRIALS = 3

# Under `worst_first`, epoch 0 takes the costliest of this many plans.
_FIRST_EPOCH_CANDIDATES = 5

# Independent random streams of one epoch.
_BATCHING = 0
_ORDERING = 1


class _FirstEpoch(NamedTuple):
    """The plan that epoch 0 takes under `worst_first`."""

    peak_cost: float
    shuffle: int


class Planner:
    """A pure function from epoch and world size to a plan.

    Attributes:
        count: The number of samples.
        real: The sizes as given, `[axes, count]`.
        rounded: Those sizes rounded up to `multiple_of`.
        padded: The least that each sample is padded to: its rounded size or its static shape. Where packing
            truncates, it is cut to the row.
        static: Under `max_shapes`, the static shapes as `[axes, k]`, cheapest first.
        capacity: Under `pack`, the length of a row in each field.
        too_large: Whether each sample is over the budget, or longer than a row.
        weights, groups: One weight, and one small integer label, for each sample.
    """

    def __init__(
        self,
        sizes: Sizes,
        options: PlanOptions,
        weights: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        *,
        name: RowNamer = name_dataset_indices,
    ) -> None:
        self.options = options
        self.schema, self.real = read_size_table(sizes, name)
        self.count = self.real.shape[1]
        multiples = self.schema.per_axis(options.multiple_of, "multiple_of", default=1)
        self.rounded = round_up_sizes(self.real, multiples)
        self.limits = make_batch_limits(
            self.schema, self.rounded, options.batch_size, options.budget, options.cost
        )
        self.capacity = self._row_capacity()
        self.too_large = self._find_oversize(name)
        self.weights = check_weights(weights, self.count, shuffle=options.shuffle)
        self.groups = check_groups(groups, self.count)

        self.padded = self.rounded
        self.static: Array | None = None
        if options.max_shapes is not None:
            self.require_samples()
            self.static = choose_shapes(
                self.rounded[:, self.drawable_samples()], options.max_shapes, self.limits
            )
            # A sample that is never drawn may fit no shape, and is given the last.
            self.padded = self.static.take(
                first_fitting_shape(self.rounded, self.static), axis=1, mode="clip"
            )
        if self.capacity is not None and options.oversize == "truncate":
            self.padded = np.minimum(self.padded, self.capacity[:, None]).astype(self.padded.dtype)
        self._clear_caches()

    def _clear_caches(self) -> None:
        """Forget all that depends on the seed."""
        self._batch_counts: dict[int, int] = {}  # By group.
        self._first_trials: dict[int, IndexBatches] = {}  # By group. Epoch 0 would compute the same again.
        self._first_epochs: dict[tuple[int, int], _FirstEpoch] = {}  # By seed and world size.

    def reseeded(self, seed: int) -> Planner:
        """The planner that these sizes would have under another `seed` option."""
        other = copy.copy(self)
        other.options = replace(self.options, seed=seed)
        other._clear_caches()
        return other

    # The samples.

    def usable(self) -> Array:
        """The samples that are not skipped."""
        samples = np.arange(self.count, dtype=np.int32 if self.count < 2**31 else np.int64)
        if self.options.oversize == "skip":
            return samples[~self.too_large]
        return samples

    def drawable_samples(self) -> Array:
        """The usable samples whose weight is not 0, group by group."""
        return np.concatenate([group.samples for group in self._sample_groups])

    def require_samples(self) -> None:
        samples = self.usable()
        if not len(samples) or (self.weights is not None and not self.weights[samples].any()):
            raise BatchError("Every sample is too large and was skipped. Raise the limit: budget, or pack.")

    @cached_property
    def _sample_groups(self) -> list[SampleGroup]:
        return split_into_groups(self.usable(), self.weights, self.groups)

    # Planning an epoch.

    def plan(self, epoch: int, world_size: int, seed: int | None = None) -> Plan:
        """One epoch's batches. A `seed` in place of the options' own changes the order, and not `steps`."""
        if seed is None:
            seed = self.options.seed
        if self.options.worst_first and self.options.shuffle and self.capacity is None:
            return self._plan_within_first_peak(seed, epoch, world_size)
        return self._plan(seed, epoch, world_size)

    def _plan_within_first_peak(self, seed: int, epoch: int, world_size: int) -> Plan:
        """A run that survives its first batch must meet no costlier one.

        So epoch 0 takes the worst of a few plans, and a later epoch is drawn again if it would go higher.
        """
        if (seed, world_size) not in self._first_epochs:
            candidates = []
            for shuffle in range(_FIRST_EPOCH_CANDIDATES):
                candidates.append(
                    _FirstEpoch(self._peak_cost(self._plan(seed, shuffle, world_size)), shuffle)
                )
            self._first_epochs[seed, world_size] = max(candidates)
        first_epoch = self._first_epochs[seed, world_size]
        if epoch:
            for attempt in range(_ATTEMPTS):
                plan = self._plan(seed, epoch * _ATTEMPTS + attempt, world_size)
                if self._peak_cost(plan) <= first_epoch.peak_cost:
                    return plan
        return self._plan(seed, first_epoch.shuffle, world_size)

    def _peak_cost(self, plan: Plan) -> float:
        return float(self.costs(plan.batches).max())

    def _plan(self, seed: int, epoch: int, world_size: int) -> Plan:
        options = self.options
        rng = self._rng(seed, epoch, _ORDERING)
        by_group = []
        for group in range(len(self._sample_groups)):
            by_group.append(self._batches_for_every_slot(group, seed, epoch, world_size, rng))
        batches = IndexBatches.join(by_group)
        if not len(batches):
            raise BatchError(
                f"drop_last leaves nothing: the samples do not make one full batch of {options.batch_size} "
                f"for each of {world_size} ranks. Lower batch_size, or leave drop_last out."
            )
        batches_per_group = [len(part) for part in by_group]
        slots = assign_to_ranks(
            self.costs(batches), batches_per_group, world_size, rng if options.shuffle else None
        )
        plan = Plan(batches, slots)
        if options.worst_first:
            return plan.starting_with(self.worst(batches))
        return plan

    def _batches_for_every_slot(
        self, group: int, seed: int, epoch: int, world_size: int, rng: np.random.Generator
    ) -> IndexBatches:
        """One batch for each rank at each of the group's steps, unless there are too few samples."""
        options = self.options
        wanted = self._group_steps(group, world_size) * world_size
        if options.drop_last and self._only_batch_size_limits:
            return self._draw_and_batch(group, seed, epoch, 0, keep=wanted * (options.batch_size or 1))

        shuffles = [(seed, epoch, attempt) for attempt in range(_ATTEMPTS)]
        # The last resort is the first trial, which the number of steps was set to allow.
        shuffles.append((options.seed, 0, 0))
        for shuffle in shuffles:
            batches = self._draw_and_batch(group, *shuffle)
            if options.drop_last:
                full = np.flatnonzero(batches.counts == options.batch_size)
                if len(full) >= wanted:
                    return batches.take(rng.permutation(full)[:wanted])
            elif len(batches) <= wanted:
                return batches.split_to(wanted)
        raise ValueError("cost gave different results for the same batch. It must be a pure function.")

    def _draw_and_batch(
        self, group: int, seed: int, epoch: int, attempt: int, keep: int | None = None
    ) -> IndexBatches:
        """One shuffle of a group, cut to `keep` samples, in as many batches as it needs."""
        is_first_trial = (seed, epoch, attempt, keep) == (self.options.seed, 0, 0, None)
        if is_first_trial and group in self._first_trials:
            return self._first_trials.pop(group)
        rng = self._rng(seed, epoch, _BATCHING, group, attempt)
        samples, draws = self._sample_groups[group]
        if self.options.shuffle or self.capacity is not None:
            samples = draw_samples(samples, draws, self.weights, rng)
        return self.batches_of(samples[:keep], rng)

    def batches_of(self, samples: Array, rng: np.random.Generator) -> IndexBatches:
        """Batch these samples, which are in random order if the plan is."""
        alone = samples[:0]
        if self.options.oversize == "alone":
            too_large = self.too_large[samples]
            alone = samples[too_large]
            samples = samples[~too_large]
        parts = []
        if len(samples):
            parts.append(self._group(samples, rng))
        if len(alone):
            parts.append(IndexBatches(alone, np.ones_like(alone)))
        return IndexBatches.join(parts)

    def _group(self, samples: Array, rng: np.random.Generator) -> IndexBatches:
        options = self.options
        if self.capacity is not None:
            rows = pack_rows(self.padded, samples, self.capacity, rng)
            rows = rows.take(rng.permutation(len(rows)))
            first_rows = np.arange(0, len(rows), options.batch_size or 1)
            return IndexBatches(rows.samples, np.add.reduceat(rows.counts, first_rows))
        if self.static is not None and options.mixing == 0:
            return group_equal(np.vstack((self.padded, self.rounded)), samples, self.limits)
        if self.static is not None or options.mixing == 0:
            return group_equal(self.padded, samples, self.limits)
        mixing = options.mixing if options.shuffle else 1
        return group_similar(self.padded, samples, self.limits, mixing)

    def _rng(self, seed: int, epoch: int, *stream: int) -> np.random.Generator:
        if not self.options.shuffle:
            return np.random.default_rng(0)
        return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(epoch, *stream)))

    # The length of an epoch.

    def steps(self, world_size: int) -> int:
        """The number of batches that each rank takes, in every epoch."""
        return sum(self._group_steps(group, world_size) for group in range(len(self._sample_groups)))

    def _group_steps(self, group: int, world_size: int) -> int:
        draws = self._sample_groups[group].draws
        batch_size = self.options.batch_size or 1
        if self.options.drop_last:
            if self._only_batch_size_limits:
                return draws // batch_size // world_size
            return self._batch_count(group) // world_size
        if self._only_batch_size_limits:
            batches = ceil_div(draws, batch_size)
        else:
            batches = min(self._batch_count(group), draws)
        return ceil_div(batches, world_size)

    @property
    def _only_batch_size_limits(self) -> bool:
        """Whether any samples may share a batch, so that the number of batches follows from their count."""
        options = self.options
        return (
            options.budget is None and self.capacity is None and self.static is None and options.mixing != 0
        )

    def _batch_count(self, group: int) -> int:
        """The number of batches that a group has in every epoch. With `drop_last`, the number of full ones."""
        if group not in self._batch_counts:
            self._batch_counts[group] = self._count_batches_in_trials(group)
        return self._batch_counts[group]

    def _count_batches_in_trials(self, group: int) -> int:
        options = self.options
        groups_equal_shapes = self.static is not None or options.mixing == 0
        count_is_fixed = not options.shuffle or (groups_equal_shapes and self.weights is None)
        trials = 1
        if not count_is_fixed:
            affordable = _TRIAL_SAMPLES // self._sample_groups[group].draws
            trials = min(max(affordable, 1), _MOST_TRIALS)

        counts = []
        for trial in range(trials):
            batches = self._draw_and_batch(group, options.seed, 0, trial)
            if trial == 0:
                self._first_trials[group] = batches
            if options.drop_last:
                counts.append(int((batches.counts == options.batch_size).sum()))
            else:
                counts.append(len(batches))

        if options.drop_last:
            return min(counts)
        if count_is_fixed or trials > _FEW_TRIALS:
            return max(counts)
        margin = int(math.sqrt(counts[0]) / 3)
        return max(counts) + margin

    # Measuring batches.

    def rows(self, batches: IndexBatches) -> Array:
        """The length of each batch's first axis, filler rows included."""
        if self.capacity is not None:
            return np.full(len(batches), self.options.batch_size or 1)
        if self.static is not None:
            return self.static_rows(batches.padded_shapes(self.padded))
        return batches.counts

    def static_rows(self, shapes: Array) -> Array:
        """The fixed batch size of each static shape."""
        # A budget may allow more rows than there are samples.
        return self.limits.capacity(shapes).clip(max=self.options.batch_size or self.count)

    def costs(self, batches: IndexBatches) -> Array:
        """The cost of each batch, filler rows included. Under `pack`, its elements that are not padding."""
        if self.capacity is not None:
            return batches.sums(self.schema.elements(self.padded))
        shapes = batches.padded_shapes(self.padded)
        rows = batches.counts if self.static is None else self.static_rows(shapes)
        costs = self.limits.cost(rows, shapes)
        if self.options.budget is not None:
            over_budget = (costs > self.options.budget) & (batches.counts > 1)
            if over_budget.any():
                size = self.schema.as_given(shapes[:, over_budget.argmax()].tolist())
                raise ValueError(
                    "cost must not fall as a count or a size grows, but it does around "
                    f"{size}, so the budget cannot be kept."
                )
        return costs

    def worst(self, batches: IndexBatches) -> list[int]:
        """The batch that is largest by each of several measures, since any of them may drive memory."""
        shapes = batches.padded_shapes(self.padded).astype(np.float64)
        rows = self.rows(batches)
        costs = self.costs(batches)
        measures = [costs]
        for volume in self.schema.volumes(shapes):
            measures.append(rows * volume)  # A field's padded elements.
            measures.append(rows * volume**2)  # Attention over them.
        measures.extend(shapes)  # Each padded axis.
        measures.extend(rows * shapes)
        measures.extend(batches.sums(axis) for axis in self.real)  # Each axis when it is packed.
        measures.append(batches.counts)

        worst = []
        for measure in measures:
            tied = np.flatnonzero(measure == measure.max())
            costliest = int(tied[costs[tied].argmax()])
            if costliest not in worst:
                worst.append(costliest)
        return worst

    # Samples that are too large.

    def _row_capacity(self) -> Array | None:
        if self.options.pack is None:
            return None
        if any(field.ndim > 1 for field in self.schema.fields):
            raise ValueError("pack needs one length a sample for each field: sizes as [N], or {path: [N]}.")
        return self.schema.per_axis(self.options.pack, "pack", default=None)

    def _find_oversize(self, name_rows: RowNamer) -> Array:
        elements = self.schema.elements(self.rounded)
        if elements.max() > EXACT_UP_TO:
            largest = int(elements.argmax())
            raise BatchError(
                f"The sample at {name_rows([largest])}, of size {self._size(largest)}, has {elements[largest]:.3g} "
                "elements, more than can be counted exactly (2**53) or held in any memory."
            )
        if self.capacity is not None:
            too_large = np.asarray((self.rounded > self.capacity[:, None]).any(axis=0))
        elif self.options.budget is not None:
            too_large = self.limits.cost(1, self.rounded) > self.options.budget
        else:
            too_large = np.zeros(self.count, np.bool_)
        if too_large.any() and self.options.oversize == "raise":
            raise self._oversize_error(np.flatnonzero(too_large), name_rows)
        return too_large

    def _oversize_error(self, indices: Array, name_rows: RowNamer) -> BatchError:
        costs = self.limits.cost(1, self.rounded[:, indices])
        largest = int(indices[costs.argmax()])
        if self.capacity is not None:
            limit = f"a row of {self.options.pack}"
            longest = np.maximum(self.rounded.max(axis=1), self.capacity).tolist()
            fixes = [
                f"pack={self.schema.as_given(longest)}",
                "oversize='truncate'  # cut them to the row; stats() counts what is lost",
            ]
        else:
            limit = f"the budget of {self.options.budget:,.10g}"
            fixes = [f"budget={math.ceil(costs.max()):_}"]
            if self.options.max_shapes is None:
                fixes.append("oversize='alone'  # give each a batch of its own, over the budget")
        fixes.append("oversize='skip'  # leave them out; stats() counts them")
        return BatchError(
            f"Too large for {limit}, even alone: {name_rows(indices.tolist())}.\n"
            f"  largest: {name_rows([largest])}, of size {self._size(largest)}\n"
            "Sizes must be those after any resize. If these are, choose one of:\n  " + "\n  ".join(fixes)
        )

    def _size(self, index: int) -> object:
        return self.schema.as_given(self.real[:, index].tolist())
