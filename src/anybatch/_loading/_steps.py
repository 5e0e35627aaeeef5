"""A Python dataset's batches by epoch and step, for frameworks whose loaders map a function over a range."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from anybatch._collate import Collate
from anybatch._collate._learn import learn
from anybatch._errors import BatchError
from anybatch._hosts import Fetched
from anybatch._loading._arguments import any_may_meet
from anybatch._loading._planning import Loading, plan_loading, wants_plan
from anybatch._loading._probe import PROBED, probe, read_spread
from anybatch._plan._batches import Batches
from anybatch._plan._options import whole
from anybatch._plan._sampler import find_ranks
from anybatch._plan._steps import Plan
from anybatch._random import preserved_random_state

_DEALING = ("seed", "rank", "world_size")
_PLANNING = threading.Lock()


def is_stream(dataset: Any) -> bool:
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return not indexed or any(base.__name__ == "IterableDataset" for base in type(dataset).__mro__)


@dataclass(frozen=True)
class Order:
    """Batches of consecutive samples, in dataset order or in a seeded random one."""

    batch_size: int
    shuffle: bool
    drop_last: bool
    seed: int

    def steps(self, count: int, world_size: int) -> int:
        full, rest = divmod(count, self.batch_size * world_size)
        return full + bool(rest and not self.drop_last)

    def plan(self, count: int, epoch: int, world_size: int) -> Plan:
        rng = np.random.default_rng([self.seed, epoch])
        samples = rng.permutation(count) if self.shuffle else np.arange(count)
        batches = Batches.chunks(samples, np.array([count]), np.array([self.batch_size]))
        slots = np.arange(self.steps(count, world_size) * world_size).reshape(-1, world_size)
        return Plan(batches, np.where(slots < len(batches), slots, -1))


class Steps:
    """One rank's batches. If `indexed`, any of them can be loaded by itself; if not, `groups` yields them.

    Args:
        dataset: Anything with `len` and indexing, an iterable, or a function that returns one.
        options: A `Planning`.
    """

    def __init__(
        self,
        dataset: Any,
        collator: Collate,
        options: Mapping[str, Any],
        *,
        batch_size: int | None,
        shuffle: bool,
        drop_last: bool,
        num_workers: int = 0,
    ) -> None:
        self.dataset, self.stream = dataset, is_stream(dataset)
        planned = wants_plan({name: value for name, value in options.items() if name not in _DEALING})
        if self.stream:
            _check_stream(dataset, options, unordered=shuffle and not planned)
            with preserved_random_state():
                self.examples = dict(enumerate(islice(self._samples(), PROBED)))
            collator = learn(collator, list(self.examples.values()))
        else:
            self.examples = read_spread(dataset, PROBED)
            if len(dataset) and not self.examples:
                self.examples = {0: dataset[0]}
            mixed = any_may_meet(options, batch_size=batch_size, shuffle=shuffle)
            collator = probe(dataset, collator, mixed=mixed)
        if not self.examples:
            raise BatchError("The dataset is empty, so there is nothing to batch.")
        self.rank, self.world_size = find_ranks(options.get("rank"), options.get("world_size"))
        size = 1 if batch_size is None else whole("batch_size", batch_size, 1)
        self.order = Order(size, shuffle, drop_last, whole("seed", options.get("seed") or 0, 0))
        loading = Loading(collator)
        if planned:
            given: dict[str, Any] = {"batch_size": batch_size, "shuffle": shuffle, "drop_last": drop_last}
            loading = plan_loading(
                dataset,
                collator,
                options,
                **given,
                stream=self.stream,
                num_workers=num_workers,
                context="spawn",
            )
        self.collator, self.sampler, self.regroup = loading.collator, loading.sampler, loading.regroup
        self.indexed = not self.stream and self.regroup is None
        self._plans: dict[int, Plan] = {}

    def __len__(self) -> int:
        """The batches in an epoch. Raises TypeError where that is not known beforehand."""
        if self.regroup is not None:
            return self.regroup.length(self.dataset)
        if self.sampler is not None:
            return len(self.sampler)
        return self.order.steps(len(self.dataset), 1 if self.stream else self.world_size)

    def plan(self, epoch: int) -> Plan:
        # Threads read ahead across the end of an epoch, so two plans are kept.
        with _PLANNING:
            if epoch not in self._plans:
                self._plans = dict(list(self._plans.items())[-1:])
                if self.sampler is None:
                    self._plans[epoch] = self.order.plan(len(self.dataset), epoch, self.world_size)
                else:
                    self._plans[epoch] = self.sampler._planner.plan(epoch, self.world_size)
            return self._plans[epoch]

    def example(self) -> Fetched:
        """One sample that a batch could hold: not None, and not one that the plan leaves out."""
        found: Iterable[tuple[int, Any]] = self.examples.items()
        if self.sampler is not None:
            found = ((index, self.dataset[index]) for index in map(int, self.plan(0).batches.samples))
        with preserved_random_state():
            for index, sample in found:
                if sample is not None:
                    return Fetched([sample], [index])
        raise BatchError("The samples that were read to learn their structure are all None.")

    def fetch(self, epoch: int, step: int, offset: int = 0) -> Fetched:
        """The samples of one batch. `offset` is added to each index when reading."""
        indices = self.plan(epoch).indices(step, self.rank)
        samples = []
        for index in indices:
            try:
                samples.append(self.dataset[offset + int(index)])
            except StopIteration as error:
                raise BatchError(
                    f"Dataset index {index} raised StopIteration, which would end the epoch."
                ) from error
        return Fetched(samples, indices)

    def groups(self, epoch: int) -> Iterator[Fetched]:
        """The samples of each batch in turn, where they are not `indexed`."""
        if self.regroup is not None:
            if self.stream:
                found = self.regroup.from_stream(self._samples(), epoch)
            else:
                found = self.regroup.from_dataset(self.dataset, epoch, ranks=(self.rank, self.world_size))
            yield from (Fetched(samples, indices) for indices, samples in found)
            return
        samples, size, start = iter(self._samples()), self.order.batch_size, 0
        while (group := list(islice(samples, size))) and (len(group) == size or not self.order.drop_last):
            yield Fetched(group, range(start, start + len(group)))
            start += size

    def _samples(self) -> Iterable[Any]:
        samples: Iterable[Any] = self.dataset if hasattr(self.dataset, "__iter__") else self.dataset()
        return samples


def _check_stream(dataset: Any, options: Mapping[str, Any], *, unordered: bool) -> None:
    if isinstance(dataset, Iterator) or not (hasattr(dataset, "__iter__") or callable(dataset)):
        raise TypeError(
            f"The dataset must be readable more than once, and a {type(dataset).__name__} is not. Give one "
            "with len() and indexing, or the function that makes the stream:\n  batch(generate_samples, ...)"
        )
    if unordered or options.get("rank") or options.get("world_size"):
        raise ValueError("A stream has no indices to shuffle or to share out. Do that before batching.")
