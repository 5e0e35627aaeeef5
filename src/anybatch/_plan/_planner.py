"""From sizes and options to one epoch's batches, for all ranks."""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from anybatch._core import Array, BatchError
from anybatch._plan import _group
from anybatch._plan._batches import IndexBatches
from anybatch._plan._draw import check_groups, check_weights, draw
from anybatch._plan._limits import EXACT_UP_TO, make_limits
from anybatch._plan._options import PlanOptions
from anybatch._plan._pack import pack_rows
from anybatch._plan._shapes import choose_shapes, first_fit
from anybatch._plan._steps import Plan, deal, worst_first
from anybatch._plan._table import Naming, Sizes, dataset_indices, read_table, round_up

_ATTEMPTS = 12
_TRIAL_SAMPLES = 200_000
_MOST_TRIALS = 6
_OPENINGS = 5

# Independent random streams of one epoch.
_BATCHING, _ORDERING = 0, 1


class Planner:
    """A pure function from epoch and world size to a plan.

    `real` holds the sizes as given, and `rounded` those rounded up to their multiples. `padded` holds the least
    that each sample is padded to: rounded up, or its static shape, or cut to the row when packing truncates.
    """

    def __init__(
        self,
        sizes: Sizes,
        options: PlanOptions,
        weights: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        *,
        name: Naming = dataset_indices,
    ) -> None:
        self.options = options
        self.schema, self.real = read_table(sizes, name)
        self.count = self.real.shape[1]
        self.padded = round_up(self.real, self.schema.per_axis(options.multiple_of, "multiple_of", default=1))
        self.limits = make_limits(self.schema, self.padded, options.batch_size, options.budget, options.cost)
        self.capacity = self._row_capacity()
        self.too_large = self._find_oversize(name)
        self.weights = check_weights(weights, self.count, shuffle=options.shuffle)
        self.groups = check_groups(groups, self.count)

        self.rounded = self.padded
        self.static: Array | None = None
        if options.max_shapes is not None:
            self.require_samples()
            drawn = np.concatenate([samples for samples, _ in self.members])
            self.static = choose_shapes(self.padded[:, drawn], options.max_shapes, self.limits)
            self.padded = self.static.take(first_fit(self.padded, self.static), axis=1, mode="clip")
        if self.capacity is not None and options.oversize == "truncate":
            self.padded = np.minimum(self.padded, self.capacity[:, None]).astype(self.padded.dtype)

        self._ceilings: dict[int, int] = {}
        self._first: dict[int, IndexBatches] = {}
        self._openings: dict[tuple[int, int], tuple[float, int]] = {}

    def usable(self) -> Array:
        """The samples that are not skipped."""
        samples = np.arange(self.count, dtype=np.int32 if self.count < 2**31 else np.int64)
        return samples[~self.too_large] if self.options.oversize == "skip" else samples

    def require_samples(self) -> None:
        samples = self.usable()
        if not (len(samples) if self.weights is None else self.weights[samples].any()):
            raise BatchError("Every sample is too large and was skipped. Raise the limit: budget, or pack.")

    def steps(self, world_size: int) -> int:
        return sum(self._steps(group, world_size) for group in range(len(self.members)))

    def plan(self, epoch: int, world_size: int, seed: int | None = None) -> Plan:
        """One epoch's batches. A `seed` in place of the options' own changes the order, and not `steps`."""
        if seed is None:
            seed = self.options.seed
        if not (self.options.worst_first and self.options.shuffle and self.capacity is None):
            return self._plan(seed, epoch, world_size)
        # A run that survives its first batch must meet no costlier one. So epoch 0 takes the worst of a
        # few plans, and a later epoch is drawn again in the rare case that it would go higher.
        if (seed, world_size) not in self._openings:
            peaks = ((self._peak(self._plan(seed, key, world_size)), key) for key in range(_OPENINGS))
            self._openings[seed, world_size] = max(peaks)
        peak, opening = self._openings[seed, world_size]
        for key in range(epoch * _ATTEMPTS, (epoch + 1) * _ATTEMPTS) if epoch else ():
            if self._peak(plan := self._plan(seed, key, world_size)) <= peak:
                return plan
        return self._plan(seed, opening, world_size)

    def reseeded(self, seed: int) -> Planner:
        """The planner that these sizes would have under another `seed` option."""
        other = copy.copy(self)
        other.options = replace(self.options, seed=seed)
        other._ceilings, other._first, other._openings = {}, {}, {}
        return other

    def _peak(self, plan: Plan) -> float:
        return float(self.costs(plan.batches).max())

    def _plan(self, seed: int, epoch: int, world_size: int) -> Plan:
        options = self.options
        rng = self._rng(seed, epoch, _ORDERING)
        parts = [self._exactly(group, seed, epoch, world_size, rng) for group in range(len(self.members))]
        batches = IndexBatches.join(parts)
        if not len(batches):
            raise BatchError(
                f"drop_last leaves nothing: the samples do not make one full batch of {options.batch_size} "
                f"for each of {world_size} ranks. Lower batch_size, or leave drop_last out."
            )
        costs = self.costs(batches)
        slots = deal(costs, [len(part) for part in parts], world_size, rng if options.shuffle else None)
        if options.worst_first:
            slots = worst_first(slots, self.worst(batches))
        return Plan(batches, slots)

    def rows(self, batches: IndexBatches) -> Array:
        """The length of each batch's first axis, filler rows included."""
        if self.capacity is not None:
            return np.full(len(batches), self.options.batch_size or 1)
        return batches.counts if self.static is None else self.static_rows(batches.tops(self.padded))

    def static_rows(self, shapes: Array) -> Array:
        # A budget may allow more rows than there are samples.
        return self.limits.capacity(shapes).clip(max=self.options.batch_size or self.count)

    def costs(self, batches: IndexBatches) -> Array:
        if self.capacity is not None:
            return batches.sums(self.schema.elements(self.padded))
        tops = batches.tops(self.padded)
        costs = self.limits.cost(batches.counts if self.static is None else self.static_rows(tops), tops)
        budget = self.options.budget
        if budget is not None and (over := (costs > budget) & (batches.counts > 1)).any():
            raise ValueError(
                f"cost must not fall as a count or a size grows, but it does around "
                f"{self.schema.as_given(tops[:, over.argmax()].tolist())}, so the budget cannot be kept."
            )
        return costs

    def worst(self, batches: IndexBatches) -> list[int]:
        """The batch that is largest by each of several measures, since any of them may drive memory."""
        tops, rows = batches.tops(self.padded).astype(np.float64), self.rows(batches)
        measures = [self.costs(batches)]
        for volume in self.schema.volumes(tops):
            measures += [rows * volume, rows * volume**2]
        measures += [*tops, *(rows * tops), *(batches.sums(axis) for axis in self.real), batches.counts]
        # Among batches that tie on a measure, the costliest.
        ties = [np.flatnonzero(measure == measure.max()) for measure in measures]
        return list(dict.fromkeys(int(tied[measures[0][tied].argmax()]) for tied in ties))

    def batches_of(self, samples: Array, rng: np.random.Generator) -> IndexBatches:
        """Batch these samples, which are in random order if the plan is."""
        options, alone = self.options, samples[:0]
        if options.oversize == "alone":
            alone, samples = samples[self.too_large[samples]], samples[~self.too_large[samples]]
        if not len(samples):
            parts = []
        elif self.capacity is not None:
            rows = pack_rows(self.padded, samples, self.capacity, rng)
            rows = rows.take(rng.permutation(len(rows)))
            firsts = np.arange(0, len(rows), options.batch_size or 1)
            parts = [IndexBatches(rows.samples, np.add.reduceat(rows.counts, firsts))]
        elif self.static is not None and options.mixing == 0:
            parts = [_group.equal(np.vstack((self.padded, self.rounded)), samples, self.limits)]
        elif self.static is not None or options.mixing == 0:
            parts = [_group.equal(self.padded, samples, self.limits)]
        else:
            parts = [
                _group.similar(self.padded, samples, self.limits, options.mixing if options.shuffle else 1)
            ]
        return IndexBatches.join([*parts, IndexBatches(alone, np.ones_like(alone))] if len(alone) else parts)

    def _rng(self, seed: int, epoch: int, *stream: int) -> np.random.Generator:
        if not self.options.shuffle:
            return np.random.default_rng(0)
        return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(epoch, *stream)))

    def _row_capacity(self) -> Array | None:
        if self.options.pack is None:
            return None
        if any(field.ndim > 1 for field in self.schema.fields):
            raise ValueError("pack needs one length a sample for each field: sizes as [N], or {path: [N]}.")
        return self.schema.per_axis(self.options.pack, "pack", default=None)

    def _find_oversize(self, name: Naming) -> Array:
        elements = self.schema.elements(self.padded)
        if elements.max() > EXACT_UP_TO:
            at = int(elements.argmax())
            raise BatchError(
                f"The sample at {name([at])}, of size {self._size(at)}, has {elements[at]:.3g} "
                "elements, more than can be counted exactly (2**53) or held in any memory."
            )
        if self.capacity is not None:
            too_large = np.asarray((self.padded > self.capacity[:, None]).any(axis=0))
        elif self.options.budget is not None:
            too_large = self.limits.cost(1, self.padded) > self.options.budget
        else:
            too_large = np.zeros(self.count, np.bool_)
        if too_large.any() and self.options.oversize == "raise":
            raise self._oversize_error(np.flatnonzero(too_large), name)
        return too_large

    def _oversize_error(self, indices: Array, name: Naming) -> BatchError:
        largest = int(indices[self.limits.cost(1, self.padded[:, indices]).argmax()])
        if self.capacity is not None:
            longest = np.maximum(self.padded.max(axis=1), self.capacity).tolist()
            limit, fix = f"a row of {self.options.pack}", f"pack={self.schema.as_given(longest)}"
            choices = [fix, "oversize='truncate'  # cut them to the row; stats() counts what is lost"]
        else:
            needed = math.ceil(self.limits.cost(1, self.padded[:, [largest]])[0])
            limit, fix = f"the budget of {self.options.budget:,.10g}", f"budget={needed:_}"
            choices = [fix]
            if self.options.max_shapes is None:
                choices.append("oversize='alone'  # give each a batch of its own, over the budget")
        choices.append("oversize='skip'  # leave them out; stats() counts them")
        return BatchError(
            f"Too large for {limit}, even alone: {name(indices.tolist())}.\n"
            f"  largest: {name([largest])}, of size {self._size(largest)}\n"
            "Sizes must be those after any resize. If these are, choose one of:\n  " + "\n  ".join(choices)
        )

    def _size(self, index: int) -> object:
        return self.schema.as_given(self.real[:, index].tolist())

    @cached_property
    def members(self) -> list[tuple[Array, int]]:
        """For each group, the samples that can be drawn and how many are, each epoch."""
        samples = self.usable()
        drawn = len(samples)
        if self.weights is not None:
            samples = samples[self.weights[samples] > 0]
        if self.groups is None:
            return [(samples, drawn)]
        counts = np.bincount(self.groups[samples])
        members = list(
            IndexBatches(samples[np.argsort(self.groups[samples], kind="stable")], counts[counts > 0])
        )
        if self.weights is None:
            return [(group, len(group)) for group in members]
        shares = np.array([self.weights[group].sum() for group in members])
        return [(group, max(1, round(drawn * share))) for group, share in zip(members, shares / shares.sum())]

    def _attempt(
        self, group: int, seed: int, epoch: int, attempt: int, keep: int | None = None
    ) -> IndexBatches:
        if (seed, epoch, attempt, keep) == (self.options.seed, 0, 0, None) and group in self._first:
            return self._first.pop(group)
        rng = self._rng(seed, epoch, _BATCHING, group, attempt)
        samples, drawn = self.members[group]
        if self.options.shuffle or self.capacity is not None:
            samples = draw(samples, drawn, self.weights, rng)
        return self.batches_of(samples[:keep], rng)

    @property
    def _by_count_alone(self) -> bool:
        options = self.options
        return (
            options.budget is None and self.capacity is None and self.static is None and options.mixing != 0
        )

    def _ceiling(self, group: int) -> int:
        """The number of batches that every epoch is brought to.

        Under a budget the number that a plan needs depends on the shuffle. Trainers fix the length of
        an epoch beforehand, so it is set a little above the usual need, and plans are split up to it.
        """
        if group not in self._ceilings:
            drawn = self.members[group][1]
            options = self.options
            by_shape = self.static is not None or options.mixing == 0
            steady = not options.shuffle or (by_shape and self.weights is None)
            trials = 1 if steady else min(max(_TRIAL_SAMPLES // drawn, 1), _MOST_TRIALS)
            first = self._attempt(group, options.seed, 0, 0)
            needs = [self._need(first)]
            for trial in range(1, trials):
                needs.append(self._need(self._attempt(group, options.seed, 0, trial)))
            self._first[group] = first
            if options.drop_last:
                self._ceilings[group] = min(needs)
            else:
                margin = 0 if steady or trials > 3 else int(math.sqrt(needs[0]) / 3)
                self._ceilings[group] = max(needs) + margin
        return self._ceilings[group]

    def _need(self, batches: IndexBatches) -> int:
        return (
            int((batches.counts == self.options.batch_size).sum()) if self.options.drop_last else len(batches)
        )

    def _steps(self, group: int, world_size: int) -> int:
        drawn, size = self.members[group][1], self.options.batch_size or 1
        if self.options.drop_last:
            return (drawn // size if self._by_count_alone else self._ceiling(group)) // world_size
        batches = -(-drawn // size) if self._by_count_alone else min(self._ceiling(group), drawn)
        return -(-batches // world_size)

    def _exactly(
        self, group: int, seed: int, epoch: int, world_size: int, rng: np.random.Generator
    ) -> IndexBatches:
        """One batch for each rank at each step, unless there are too few samples."""
        wanted, options = self._steps(group, world_size) * world_size, self.options
        if options.drop_last and self._by_count_alone:
            return self._attempt(group, seed, epoch, 0, keep=wanted * (options.batch_size or 1))
        # The last resort is the first plan of all, which the number of steps was set to allow.
        for key in [*((seed, epoch, attempt) for attempt in range(_ATTEMPTS)), (options.seed, 0, 0)]:
            batches = self._attempt(group, *key)
            if options.drop_last and self._need(batches) >= wanted:
                return batches.take(
                    rng.permutation(np.flatnonzero(batches.counts == options.batch_size))[:wanted]
                )
            if not options.drop_last and len(batches) <= wanted:
                return batches.split_to(wanted)
        raise ValueError("cost gave different results for the same batch. It must be a pure function.")
