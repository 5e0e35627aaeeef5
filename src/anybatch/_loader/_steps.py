"""A Python dataset's batches by epoch and step, for frameworks whose loaders map a function over a range."""

from __future__ import annotations

import copy as copying
import json
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from itertools import islice
from typing import Any

import numpy as np

from anybatch._collate import learn
from anybatch._core import BatchError
from anybatch._loader import _fillers
from anybatch._loader._agreement import PlanCheck
from anybatch._loader._arguments import wants_plan
from anybatch._loader._caller import Fetched
from anybatch._loader._collate_fn import Collate
from anybatch._loader._passes import Pass, Share
from anybatch._loader._planning import Request, prepare_loading
from anybatch._loader._ranks import RankSource
from anybatch._loader._schedule import require_length
from anybatch._loader._streams import Stream, count_batches
from anybatch._plan import IndexBatches, Plan, check_integer, full_batch_first
from anybatch._sizes import PROBED, CannotCopy, DatasetCopy, load_sample, read_spread

_DEALING = ("seed", "rank", "world_size")
_MOST_CANDIDATES = 1024
_PLANNING = threading.Lock()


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
        return full + bool(rest and not self.drop_last)

    def plan(self, count: int, epoch: int, world_size: int) -> Plan:
        rng = np.random.default_rng([self.seed, epoch])
        samples = rng.permutation(count) if self.shuffle else np.arange(count)
        batches = IndexBatches.chunks(samples, np.array([count]), np.array([self.batch_size]))
        slots = np.arange(self.steps(count, world_size) * world_size).reshape(-1, world_size)
        if self.split:
            from_the_end = IndexBatches(samples, batches.counts[::-1]).split_to(slots.size)
            batches = IndexBatches(samples, from_the_end.counts[::-1])
        return Plan(batches, np.where(slots < len(batches), slots, -1))


class Steps:
    """One rank's batches. If `indexed`, any of them can be loaded by itself; if not, `groups` yields them.

    `examples` are a few samples by index, and `example` is one that a batch could hold. For a stream they
    are known after `learn_from_head`. A dataset that cannot be copied has none until `read_one_early`.

    Args:
        copy: Of anything with `len` and indexing, an iterable, or a function that returns one.
    """

    def __init__(self, copy: DatasetCopy, collator: Collate, request: Request) -> None:
        self.dataset, options = copy.dataset, request.options
        self.stream = Stream(self.dataset) if request.stream else None
        self.count = 0 if request.stream else len(self.dataset)
        if not request.stream and not self.count:
            raise _empty()
        planning = {name: value for name, value in options.items() if name not in _DEALING}
        planned = wants_plan(planning)
        rank, world_size = options.get("rank"), options.get("world_size")
        if request.stream and ((request.shuffle and not planned) or rank or world_size not in (None, 1)):
            raise ValueError("A stream has no indices to shuffle or to share out. Do that before batching.")
        self._ranks = RankSource(rank, world_size, request.find_job)
        ranks = self._ranks.find()
        self.rank, self.world_size = ranks.rank, ranks.world_size

        size = 1 if request.batch_size is None else check_integer("batch_size", request.batch_size, 1)
        seed = check_integer("seed", options.get("seed") or 0, 0)
        self.chunks = Chunks(size, request.shuffle, request.drop_last, seed)
        self.examples: dict[int, Any] = {}
        if self.stream is None:
            with suppress(CannotCopy):
                self.examples = copy.call(read_spread, PROBED)
        self._request, self._fillers_forbidden = request, collator._fillers is False
        collator = self._decide_fillers(collator)
        request = replace(request, fillers=collator._fillers is not False)
        loading = prepare_loading(copy, collator, request if planned else replace(request, options=planning))
        self.collator: Collate = loading.collator
        self.sampler, self.regroup, self._schedule = loading.sampler, loading.regroup, loading.schedule
        self.indexed = self.stream is None and self.regroup is None
        self._plans: dict[int, Plan] = {}
        self._read_early: dict[int, Any] = {}
        self.short_batches = loading.short_batches
        if self.collator._fillers is False:
            self._do_without_fillers()
        self.example: Fetched | None = None
        if self.examples:
            self._copy_example(copy)

    @property
    def avoids_fillers(self) -> bool:
        """Whether the plan is another than it would be with filler rows."""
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

    def with_current_length(self) -> Steps:
        """These steps for the dataset as it is now. Only batches with no plan can follow one that has grown."""
        if not self.indexed or self.sampler is not None or len(self.dataset) == self.count:
            return self
        steps = copying.copy(self)
        steps.count, steps._plans = len(self.dataset), {}
        return steps

    def plan(self, epoch: int) -> Plan:
        # Threads read ahead across the end of an epoch, so two plans are kept.
        with _PLANNING:
            if epoch not in self._plans:
                self._plans = dict(list(self._plans.items())[-1:])
                if self.sampler is not None:
                    plan = self.sampler._planner.plan(epoch, self.world_size)
                    if self.short_batches is not None:
                        plan = full_batch_first(self.sampler._planner, plan)
                    self._plans[epoch] = plan
                elif self.regroup is not None and self.regroup.planner is not None:
                    self._plans[epoch] = self.regroup.planner.plan(epoch, self.world_size)
                else:
                    self._plans[epoch] = self.chunks.plan(self.count, epoch, self.world_size)
            return self._plans[epoch]

    def identity(self) -> dict[str, Any]:
        """What decides the batches of an epoch, as JSON values. It is the same on all ranks."""
        if self.sampler is not None:
            identity = self.sampler._schedule.identity()
            return identity if self.short_batches is None else identity | {"fillers": False}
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
        ranks, share = self._ranks.find(), self._share(epoch)
        if self.stream is not None:
            return Pass(share, step_check=self._schedule.check_steps(ranks))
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
        size, start = self.chunks.batch_size, 0
        while (group := list(islice(samples, size))) and (len(group) == size or not self.chunks.drop_last):
            yield Fetched(group, range(start, start + len(group)))
            start += size

    def learn_from_head(self) -> None:
        """Learn dtypes from a stream's first samples, which its next pass will still yield."""
        assert self.stream is not None
        self.examples = dict(enumerate(self.stream.peek(PROBED)))
        if not self.examples:
            raise _empty()
        self.example = _first_present(self.examples)
        self.collator = learn(self.collator, list(self.examples.values()))
        if self.regroup is not None:
            self.regroup.collator = self.collator

    def read_one_early(self) -> None:
        """Take the example from the dataset itself. Its first batch gets that sample, and does not read it again."""
        for index in self._candidates():
            self._read_early[index] = self.dataset[index]
            if self._read_early[index] is not None:
                break
        self.examples = dict(self._read_early)
        self.example = _first_present(self.examples)
        if self.collator._fillers is None:
            self.collator = self._decide_fillers(self.collator)
            if self.collator._fillers is False:
                self._do_without_fillers()

    def _decide_fillers(self, collator: Collate) -> Collate:
        first = _first_present(self.examples)
        return _fillers.decide_fillers(
            collator,
            None if first is None else first.samples[0],
            max_shapes=self._request.options.get("max_shapes"),
            drop_last=self._request.drop_last,
            one_shape=self._request.one_shape_a_step and self.world_size > 1,
        )

    def _do_without_fillers(self) -> None:
        """Give every rank real samples at each step, and warn of what the plan cannot promise."""
        request = self._request
        short, most = self.short_batches, request.options.get("max_shapes")
        if short is not None:
            _fillers.warn_of_price(short)
        if most is not None and self.collator.skip_none:
            _fillers.warn_of_more_shapes(_fillers.UNKNOWN_COUNTS)
        if self.stream is not None or self.world_size == 1 or request.drop_last:
            return
        if self.sampler is None and self.regroup is None and not request.one_shape_a_step:
            uneven = -(-self.count // self.chunks.batch_size) % self.world_size > 0
            self.chunks = replace(self.chunks, split=uneven)
        plan = self.plan(0)
        if (plan.slots < 0).any():
            self.collator = _fillers.with_needed_fillers(
                self.collator, _fillers.RANK_LEFT_OVER, forbidden=self._fillers_forbidden
            )
        elif (
            short is not None
            and self.sampler is not None
            and len(plan.batches) > self.sampler._planner.steps(1)
        ):
            self.short_batches = replace(short, bounded=False, rows=None)
            _fillers.warn_of_more_shapes(_fillers.SPLIT_FOR_RANKS)

    def _copy_example(self, copy: DatasetCopy) -> None:
        try:
            found = self.examples
            if self.sampler is not None:
                # The plan may leave out a sample that is too large.
                found = copy.call(_read_until_present, self._candidates())
        except CannotCopy:
            return
        self.example = _first_present(found)

    def _candidates(self) -> Sequence[int]:
        """Some indices that a batch holds."""
        if self.sampler is None:
            return range(min(self.count, _MOST_CANDIDATES))
        indices: list[int] = self.plan(0).batches.samples[:_MOST_CANDIDATES].tolist()
        return indices

    def _read(self, index: int) -> Any:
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


def _read_until_present(dataset: Any, indices: Sequence[int]) -> dict[int, Any]:
    for index in indices:
        sample = load_sample(dataset, index, seed=index)
        if sample is not None:
            return {index: sample}
    return {}


def _first_present(samples: dict[int, Any]) -> Fetched | None:
    for index, sample in samples.items():
        if sample is not None:
            return Fetched([sample], [index])
    return None


def _empty() -> BatchError:
    return BatchError("The dataset is empty, so there is nothing to batch.")
