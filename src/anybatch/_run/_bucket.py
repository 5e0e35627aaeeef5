"""`--bucket`: the samples that a loader's own sampler draws, grouped by size.

The sampler still decides which samples a rank gets in an epoch, so distributed, weighted and subset
samplers go on working, and `len(loader)` stays right.

It leaves alone, and says so, a loader that does not shuffle, a stream, a batch sampler of the program's own, and
samples whose sizes change on every read.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from anybatch._core import Array, BatchError
from anybatch._patching import Patcher
from anybatch._plan import Planner, PlanOptions
from anybatch._run._order import SamplingOrder, StockBatchSampler
from anybatch._run._per_loader import PerLoader
from anybatch._sizes import find_sizes

_SizeTables: TypeAlias = dict[Any, Array]

_sizes: PerLoader[_SizeTables] = PerLoader()


class BucketedBatches:
    """A batch sampler that sorts another one's indices into batches of similar sizes."""

    def __init__(self, batch_sampler: StockBatchSampler, sizes: _SizeTables) -> None:
        self._batch_sampler = batch_sampler
        self._sizes = sizes

    def __len__(self) -> int:
        return len(self._batch_sampler)

    def __iter__(self) -> Iterator[list[int]]:
        # The sampler may be endless, so it is read a dataset's worth at a time.
        any_table = next(iter(self._sizes.values()))
        at_a_time = len(any_table) // self._batch_sampler.batch_size + 1
        drawn = iter(self._batch_sampler)
        while batches := list(islice(drawn, at_a_time)):
            yield from self._regroup(batches)

    def _regroup(self, batches: list[list[int]]) -> Iterator[list[int]]:
        batch_size = self._batch_sampler.batch_size
        full = [batch for batch in batches if len(batch) == batch_size]
        if full:
            indices = np.array(full, np.int64).ravel()
            sizes = {name: table[indices] for name, table in self._sizes.items()}
            # The sampler's own order is the seed, so the program's seed and epoch decide ours.
            options = PlanOptions(batch_size=batch_size, drop_last=True, seed=zlib.crc32(indices.tobytes()))
            plan = Planner(sizes, options).plan(epoch=0, world_size=1)
            for step in range(len(full)):
                yield indices[plan.indices(step, rank=0)].tolist()
        for batch in batches:
            if len(batch) != batch_size:
                yield batch


def bucket_if_asked(
    loader: Any, batch_sampler: StockBatchSampler, order: SamplingOrder | None, patcher: Patcher
) -> Iterable[list[int]]:
    """The batch sampler to use. `order` is None for a stream, and for a batch sampler of the program's own."""
    if not patcher.options.bucket:
        return batch_sampler
    dataset = loader.dataset
    name = type(dataset).__name__
    if order is None:
        patcher.notify_once(f"not bucketing {name}, which is a stream or has a batch sampler of its own")
        return batch_sampler
    if order.batch_size == 1:
        return batch_sampler
    if not order.shuffles:
        patcher.notify_once(
            f"not bucketing a loader of {name} that does not shuffle, since its order may matter"
        )
        return batch_sampler

    sizes = _sizes.get(loader, (patcher, dataset), partial(_find_sizes, dataset, patcher))
    # A dataset that has grown since has samples with no size.
    if not sizes or any(len(table) != len(dataset) for table in sizes.values()):
        return batch_sampler
    return BucketedBatches(batch_sampler, sizes)


def _find_sizes(dataset: Any, patcher: Patcher) -> _SizeTables:
    """The tables of the fields that vary. There are none if sizes are equal, or cannot be known beforehand."""
    name = type(dataset).__name__
    try:
        sizes = find_sizes(dataset, layouts=patcher.options.read_layouts())
    except BatchError as error:
        patcher.notify_once(f"not bucketing {name}. {str(error).splitlines()[0]}")
        return {}
    sizes = {field: table for field, table in sizes.items() if (table != table[:1]).any()}
    if sizes:
        patcher.notify_once(f"grouping the samples of {name} by size")
    return sizes
