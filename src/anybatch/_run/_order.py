"""What a loader's batch sampler tells of which samples can share a batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

_SHUFFLING = {"RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler"}
_SEQUENTIAL = {"SequentialSampler", "SequenceSampler"}
_DISTRIBUTED = {"DistributedSampler", "DistributedBatchSampler"}


@dataclass(frozen=True)
class Order:
    batch_size: int
    shuffles: bool
    is_sequential: bool
    any_may_meet: bool

    @classmethod
    def of(cls, batch_sampler: Any) -> Order:
        """For one of the frameworks' own batch samplers, which cut a sequence of indices into batches."""
        sampler = getattr(batch_sampler, "sampler", batch_sampler)
        name = type(sampler).__name__
        shuffles = name in _SHUFFLING or bool(getattr(sampler, "shuffle", False))
        return cls(batch_sampler.batch_size, shuffles, name in _SEQUENTIAL, name in _SHUFFLING | _DISTRIBUTED)
