"""`--bucket`: the samples that a loader's own sampler draws, grouped by size.

The sampler keeps its say in which samples a rank gets in an epoch, so distributed, weighted and subset
samplers go on working, and `len(loader)` stays right.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from anybatch._dtypes import Array
from anybatch._errors import BatchError
from anybatch._patching import Patches
from anybatch._plan import Options as PlanOptions
from anybatch._plan import Planner
from anybatch._sizes import find_sizes

_SHUFFLING_SAMPLERS = {"RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler"}

_sizes_of_loader: WeakKeyDictionary[Any, dict[Any, Array]] = WeakKeyDictionary()


class BucketedBatches:
    def __init__(self, batch_sampler: Any, sizes: dict[Any, Array]) -> None:
        self._batch_sampler = batch_sampler
        self._sizes = sizes

    def __len__(self) -> int:
        return len(self._batch_sampler)

    def __iter__(self) -> Iterator[list[int]]:
        batches = [np.asarray(batch, np.int64) for batch in self._batch_sampler]
        batch_size = max(map(len, batches), default=0)
        full = [batch for batch in batches if len(batch) == batch_size]
        if full:
            indices = np.concatenate(full)
            sizes = {name: table[indices] for name, table in self._sizes.items()}
            # The sampler's own order is the seed, so the program's seed and epoch decide ours.
            options = PlanOptions(batch_size=batch_size, drop_last=True, seed=zlib.crc32(indices.tobytes()))
            plan = Planner(sizes, options).plan(epoch=0, world_size=1)
            for step in range(len(full)):
                yield indices[plan.indices(step, rank=0)].tolist()
        for batch in batches:
            if len(batch) < batch_size:
                yield batch.tolist()


def bucket_if_asked(loader: Any, plain_sampler: Any, patches: Patches) -> Iterable[list[int]]:
    """The batch sampler to use. `plain_sampler` is the loader's own, if that only cuts a sequence of indices."""
    own: Iterable[list[int]] = loader.batch_sampler
    if not patches.options.bucket:
        return own
    name = type(loader.dataset).__name__
    if plain_sampler is None:
        patches.tell_once(f"not bucketing {name}, which is a stream or has a batch sampler of its own")
        return own
    if plain_sampler.batch_size == 1:
        return own
    if not _shuffles(plain_sampler):
        patches.tell_once(
            f"not bucketing a loader of {name} that does not shuffle, since its order may matter"
        )
        return own

    if loader not in _sizes_of_loader:
        _sizes_of_loader[loader] = _find_sizes(loader.dataset, patches)
    sizes = _sizes_of_loader[loader]
    return BucketedBatches(own, sizes) if sizes else own


def _shuffles(batch_sampler: Any) -> bool:
    sampler = getattr(batch_sampler, "sampler", batch_sampler)
    return type(sampler).__name__ in _SHUFFLING_SAMPLERS or bool(getattr(sampler, "shuffle", False))


def _find_sizes(dataset: Any, patches: Patches) -> dict[Any, Array]:
    """Nothing if the samples have one size, or none that can be known beforehand."""
    name = type(dataset).__name__
    try:
        sizes = find_sizes(dataset, layouts=patches.options.read_layouts())
    except BatchError as error:
        patches.tell_once(f"not bucketing {name}. {str(error).splitlines()[0]}")
        return {}
    sizes = {field: table for field, table in sizes.items() if (table != table[:1]).any()}
    if sizes:
        patches.tell_once(f"grouping the samples of {name} by size")
    return sizes
