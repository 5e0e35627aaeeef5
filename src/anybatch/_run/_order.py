"""How a loader's batch sampler draws, which decides the samples that can share a batch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

_SHUFFLING = {"RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler"}
_SEQUENTIAL = {"SequentialSampler", "SequenceSampler"}
_DISTRIBUTED = {"DistributedSampler", "DistributedBatchSampler"}


class StockBatchSampler(Protocol):
    """One of PyTorch's or Paddle's own batch samplers, which cut a sequence of indices into batches."""

    batch_size: int

    def __iter__(self) -> Iterator[list[int]]: ...

    def __len__(self) -> int: ...


@dataclass(frozen=True)
class SamplingOrder:
    """For a sampler of the program's own, `is_sequential` and `mixes_freely` are both False.

    Attributes:
        batch_size: The samples in a full batch.
        shuffles: Whether the order is random, and so may be changed.
        is_sequential: Whether each batch holds neighbours in the dataset.
        mixes_freely: Whether any two samples may come to share a batch.
    """

    batch_size: int
    shuffles: bool
    is_sequential: bool
    mixes_freely: bool

    @classmethod
    def of(cls, batch_sampler: StockBatchSampler) -> SamplingOrder:
        sampler = getattr(batch_sampler, "sampler", batch_sampler)
        name = type(sampler).__name__
        return cls(
            batch_size=batch_sampler.batch_size,
            shuffles=name in _SHUFFLING or bool(getattr(sampler, "shuffle", False)),
            is_sequential=name in _SEQUENTIAL,
            mixes_freely=name in _SHUFFLING or name in _DISTRIBUTED,
        )
