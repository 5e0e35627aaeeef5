"""A Python dataset's batches by epoch and step, for TensorFlow and JAX.

Their pipelines have no batch sampler. They map a function over a range of steps, in several threads or processes,
and resume at any step. So each batch must be loadable by itself:

    >>> dataset = [np.ones(length, np.float32) for length in (5, 90, 6, 91)]
    >>> with DatasetCopy(dataset) as copy:
    ...     steps = BatchSource(copy, Collate(), LoaderRequest(options={"bucket": True}, batch_size=2))
    >>> len(steps), steps.fetch(epoch=0, step=1).collate(steps.collator).shape
    (2, (2, 6))

That is not possible for a stream, or for sizes that change on every read. `groups` yields their batches in turn.
"""

from __future__ import annotations

import copy as copying
import json
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from anybatch._collate import with_inferred_hints
from anybatch._core import BatchError, Tree
from anybatch._loader._caller import Fetched
from anybatch._loader._collate_fn import Collate
from anybatch._loader._epochs import Pass, Share, require_length
from anybatch._loader._fillers import (
    RANK_LEFT_OVER,
    SPLIT_FOR_RANKS,
    UNKNOWN_COUNTS,
    decide_fillers,
    warn_of_cost_without_fillers,
    warn_of_more_shapes,
    with_needed_fillers,
)
from anybatch._loader._options import LoaderRequest, wants_plan
from anybatch._loader._planning import prepare_loading
from anybatch._loader._ranks import PlanCheck, RankSource
from anybatch._loader._streams import PeekableStream, chunk_stream, count_batches
from anybatch._plan import IndexBatches, Plan, check_integer, full_batch_first
from anybatch._sizes import (
    PROBE_SAMPLE_COUNT,
    CannotCopyError,
    DatasetCopy,
    MapDataset,
    load_sample,
    read_evenly_spaced,
)

# In TensorFlow and JAX, these also apply to batches that are not planned.
_ORDER_OPTIONS = ("seed", "rank", "world_size")
_MOST_EXAMPLE_CANDIDATES = 1024

_planning_lock = threading.Lock()


@dataclass(frozen=True)
class Chunks:
    """Batches of consecutive samples, in dataset order or in a seeded random one.

    With `split`, the last few batches are divided where a rank would otherwise get a filler at the last step.
    """

    batch_size: int
    shuffle: bool
    drop_last: bool
    seed: int
    split: bool = False

    def steps(self, count: int, world_size: int) -> int:
        full, rest = divmod(count, self.batch_size * world_size)
        if rest and not self.drop_last:
            return full + 1
        return full

    def plan(self, count: int, epoch: int, world_size: int) -> Plan:
        rng = np.random.default_rng([self.seed, epoch])
        samples = rng.permutation(count) if self.shuffle else np.arange(count)
        batches = IndexBatches.chunks(samples, np.array([count]), np.array([self.batch_size]))
        slots = np.arange(self.steps(count, world_size) * world_size).reshape(-1, world_size)
        if self.split:
            from_the_end = IndexBatches(samples, batches.counts[::-1]).split_to(slots.size)
            batches = IndexBatches(samples, from_the_end.counts[::-1])
        return Plan(batches, np.where(slots < len(batches), slots, -1))


class BatchSource:
    """One rank's batches.

    Args:
        copy: A copy of anything with `len` and indexing, of an iterable, or of a function that returns one.

    Attributes:
        indexed: Whether `fetch` can load any batch by itself. If not, `groups` yields them.
        examples: A few samples by index. A stream has none before `learn_from_head`, and a dataset that
            cannot be copied has none before `read_one_early`.
        example: One sample that a batch could hold, known at the same time.
        chunks: The batches if there is neither a `sampler` nor a `regroup`.
    """

    def __init__(self, copy: DatasetCopy, collator: Collate, request: LoaderRequest) -> None:
        self.dataset = copy.dataset
        self._request = request
        self._fillers_forbidden = collator._fillers is False
        self._plans: dict[int, Plan] = {}
        self._read_early: dict[int, Tree] = {}
        self.stream: PeekableStream | None = None
        self.count = 0
        if request.stream:
            self.stream = PeekableStream(self.dataset)
        else:
            self.count = len(self.dataset)
            if not self.count:
                raise _empty_dataset()

        planning = {name: value for name, value in request.options.items() if name not in _ORDER_OPTIONS}
        planned = wants_plan(planning)
        self._ranks = _rank_source(request, planned)
        ranks = self._ranks.find()
        self.rank = ranks.rank
        self.world_size = ranks.world_size
        self.chunks = _chunks(request)

        self.examples: dict[int, Tree] = {}
        if self.stream is None:
            with suppress(CannotCopyError):
                self.examples = copy.call(read_evenly_spaced, PROBE_SAMPLE_COUNT)
        collator = self._decide_fillers(collator)
        request = replace(request, fillers=collator._fillers is not False)
        if not planned:
            request = replace(request, options=planning)
        loading = prepare_loading(copy, collator, request)
        self.collator: Collate = loading.collator
        self.sampler = loading.sampler
        self.regroup = loading.regroup
        self.short_batches = loading.short_batches
        self._schedule = loading.schedule
        self.indexed = self.stream is None and self.regroup is None
        if self.collator._fillers is False:
            self._do_without_fillers()
        self.example = self._find_example(copy)

    @property
    def avoids_fillers(self) -> bool:
        """Whether the plan differs from the one that it would be with filler rows."""
        return self.short_batches is not None or self.chunks.split

    def __len__(self) -> int:
        """The batches in an epoch. Raises TypeError where that is not known beforehand."""
        if self.regroup is not None:
            return self.regroup.length(self.dataset, world_size=self.world_size)
        if self.sampler is not None:
            return self.sampler._planner.steps(self.world_size)
        if self.stream is not None:
            return count_batches(self.dataset, self.chunks.batch_size, drop_last=self.chunks.drop_last)
        return self.chunks.steps(self.count, self.world_size)

    def with_current_length(self) -> BatchSource:
        """These steps for the dataset as it is now. Only batches with no plan can follow one that has grown."""
        if not self.indexed or self.sampler is not None or len(self.dataset) == self.count:
            return self
        steps = copying.copy(self)
        steps.count = len(self.dataset)
        steps._plans = {}
        return steps

    def plan(self, epoch: int) -> Plan:
        with _planning_lock:
            if epoch not in self._plans:
                # Threads read ahead across the end of an epoch, so the latest plan is kept too.
                self._plans = dict(list(self._plans.items())[-1:])
                self._plans[epoch] = self._make_plan(epoch)
            return self._plans[epoch]

    def identity(self) -> dict[str, Any]:
        """What decides the batches of an epoch, as JSON values. It is the same on all ranks."""
        if self.sampler is not None:
            identity = self.sampler._schedule.identity()
            if self.short_batches is not None:
                identity["fillers"] = False
            return identity
        identity = {"samples": self.count, **vars(self.chunks), "world_size": self.world_size}
        if not self.chunks.split:
            del identity["split"]  # Version 1 checkpoints hold the checksum of an identity without it.
        if self.regroup is not None:
            identity["buffer_size"] = self.regroup.buffer_size
            for option in fields(self.regroup.options):
                value = getattr(self.regroup.options, option.name)
                identity[option.name] = "a function" if callable(value) else repr(value)
        return identity

    def fingerprint(self) -> int:
        """The checksum of `identity`."""
        return zlib.crc32(json.dumps(self.identity(), sort_keys=True).encode())

    def begin_pass(self, epoch: int, first_step: int) -> Pass:
        """The checks that the ranks agree on an epoch, or for a stream on all of its epochs together."""
        ranks = self._ranks.find()
        share = self._share(epoch)
        if self.stream is not None:
            return Pass(share, step_check=self._schedule.begin_step_check(ranks))
        if ranks.store is None or ranks.members == 1:
            return Pass(share)
        plan = self.plan(epoch)
        check = PlanCheck(ranks, plan.checksum, {**self.identity(), "epoch": epoch, "position": first_step})
        return Pass(share, plan, range(first_step, len(plan.slots)), plan_check=check)

    def fetch(self, epoch: int, step: int, offset: int = 0) -> Fetched:
        """The samples of one batch. `offset` is added to each index when reading."""
        if step == 0:
            require_length(self.dataset, self.count)
        indices = self.plan(epoch).indices(step, self.rank)
        return Fetched([self._read(offset + int(index)) for index in indices], indices)

    def groups(self, epoch: int, *, full: bool = True) -> Iterator[Fetched]:
        """The samples of each batch in turn, where they are not `indexed`. `full` is as in `Regroup`."""
        if self.stream is None:
            assert self.regroup is not None
            require_length(self.dataset, self.count)
            yield from self.regroup.from_dataset(self.dataset, self._share(epoch))
            return
        if not self.examples:
            self.learn_from_head()
        samples = self.stream.open()
        if self.regroup is not None:
            yield from self.regroup.from_stream(samples, self._share(epoch), full=full)
            return
        start = 0
        for chunk in chunk_stream(samples, self.chunks.batch_size, drop_last=self.chunks.drop_last):
            yield Fetched(chunk, range(start, start + len(chunk)))
            start += self.chunks.batch_size

    def learn_from_head(self) -> None:
        """Infer dtypes from a stream's first samples, which its next pass will still yield."""
        assert self.stream is not None
        self.examples = dict(enumerate(self.stream.peek(PROBE_SAMPLE_COUNT)))
        if not self.examples:
            raise _empty_dataset()
        self.example = _first_present(self.examples)
        self.collator = with_inferred_hints(self.collator, list(self.examples.values()))
        if self.regroup is not None:
            self.regroup.collator = self.collator

    def read_one_early(self) -> None:
        """Take the example from the dataset itself. Its first batch gets that sample, and does not read it again."""
        for index in self._example_candidates():
            self._read_early[index] = self.dataset[index]
            if self._read_early[index] is not None:
                break
        self.examples = dict(self._read_early)
        self.example = _first_present(self.examples)
        if self.collator._fillers is None:
            self.collator = self._decide_fillers(self.collator)
            if self.collator._fillers is False:
                self._do_without_fillers()

    def _make_plan(self, epoch: int) -> Plan:
        if self.sampler is not None:
            plan = self.sampler._planner.plan(epoch, self.world_size)
            if self.short_batches is not None:
                return full_batch_first(self.sampler._planner, plan)
            return plan
        if self.regroup is not None and self.regroup.planner is not None:
            return self.regroup.planner.plan(epoch, self.world_size)
        return self.chunks.plan(self.count, epoch, self.world_size)

    def _decide_fillers(self, collator: Collate) -> Collate:
        first = _first_present(self.examples)
        return decide_fillers(
            collator,
            None if first is None else first.samples[0],
            max_shapes=self._request.options.get("max_shapes"),
            drop_last=self._request.drop_last,
            one_shape=self._request.one_shape_a_step and self.world_size > 1,
        )

    def _do_without_fillers(self) -> None:
        """Warn of what the plan cannot promise without filler rows, and give every rank real samples."""
        if self.short_batches is not None:
            warn_of_cost_without_fillers(self.short_batches)
        if self._request.options.get("max_shapes") is not None and self.collator.skip_none:
            warn_of_more_shapes(UNKNOWN_COUNTS)
        if self.stream is not None or self.world_size == 1 or self._request.drop_last:
            return

        if self.sampler is None and self.regroup is None and not self._request.one_shape_a_step:
            batch_count = self.chunks.steps(self.count, world_size=1)
            self.chunks = replace(self.chunks, split=batch_count % self.world_size > 0)
        plan = self.plan(0)
        has_idle_rank = (plan.slots < 0).any()
        if has_idle_rank:
            self.collator = with_needed_fillers(
                self.collator, RANK_LEFT_OVER, forbidden=self._fillers_forbidden
            )
        elif self.short_batches is not None and self.sampler is not None:
            was_split = len(plan.batches) > self.sampler._planner.steps(1)
            if was_split:
                self.short_batches = replace(self.short_batches, bounded=False, rows=None)
                warn_of_more_shapes(SPLIT_FOR_RANKS)

    def _find_example(self, copy: DatasetCopy) -> Fetched | None:
        if not self.examples or self.sampler is None:
            return _first_present(self.examples)
        # The plan may leave out a sample that is too large.
        try:
            return _first_present(copy.call(_read_until_present, self._example_candidates()))
        except CannotCopyError:
            return None

    def _example_candidates(self) -> Sequence[int]:
        """Some indices that a batch holds."""
        if self.sampler is None:
            return range(min(self.count, _MOST_EXAMPLE_CANDIDATES))
        indices: list[int] = self.plan(0).batches.samples[:_MOST_EXAMPLE_CANDIDATES].tolist()
        return indices

    def _read(self, index: int) -> Tree:
        if index in self._read_early:
            return self._read_early.pop(index)
        try:
            return self.dataset[index]
        except StopIteration as error:
            raise BatchError(
                f"Dataset index {index} raised StopIteration, which would end the epoch."
            ) from error

    def _share(self, epoch: int) -> Share:
        return Share(epoch, self.chunks.seed, self.rank, self.world_size)


def _rank_source(request: LoaderRequest, planned: bool) -> RankSource:
    rank = request.options.get("rank")
    world_size = request.options.get("world_size")
    shuffles_indices = request.shuffle and not planned
    shards_indices = rank or world_size not in (None, 1)
    if request.stream and (shuffles_indices or shards_indices):
        raise ValueError("A stream has no indices to shuffle or to share out. Do that before batching.")
    return RankSource(rank, world_size, request.find_job)


def _chunks(request: LoaderRequest) -> Chunks:
    batch_size = 1
    if request.batch_size is not None:
        batch_size = check_integer("batch_size", request.batch_size, 1)
    seed = check_integer("seed", request.options.get("seed") or 0, 0)
    return Chunks(batch_size, request.shuffle, request.drop_last, seed)


def _read_until_present(dataset: MapDataset, indices: Sequence[int]) -> dict[int, Tree]:
    for index in indices:
        sample = load_sample(dataset, index, seed=index)
        if sample is not None:
            return {index: sample}
    return {}


def _first_present(samples: dict[int, Tree]) -> Fetched | None:
    """The first sample that is not None."""
    for index, sample in samples.items():
        if sample is not None:
            return Fetched([sample], [index])
    return None


def _empty_dataset() -> BatchError:
    return BatchError("The dataset is empty, so there is nothing to batch.")
