"""Putting batches of unlike samples through a reader's own batch transforms and collator."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from anybatch._core import Tree
from anybatch._doctor import CheckContext
from anybatch._toolkits.configs._size_cause import unlike_pair
from anybatch._toolkits.configs._toolkit import describe_error

if TYPE_CHECKING:
    from ppdet.data.reader import BaseDataLoader, BatchCompose

TrialBatches: TypeAlias = Sequence[list[Tree]]

_MOST_PAIRS = 6
_READS_OF_A_PAIR = 3
"""A random crop may happen to leave both samples with as many boxes."""


@dataclass(frozen=True)
class ReaderTrial:
    """What a reader made of the trial batches.

    Attributes:
        ragged_keys: The keys that it could not stack.
        error: Any other error that it raised.
        failed_step: The position of the batch transform that raised that error, if one did.
    """

    ragged_keys: tuple[str, ...] = ()
    error: str = ""
    failed_step: int | None = None

    @property
    def stacks(self) -> bool:
        return not self.ragged_keys and not self.error


def read_trial_batches(context: CheckContext) -> TrialBatches:
    batches = []
    for rows in _unlike_pairs(context) * _READS_OF_A_PAIR:
        batch = [context.sample(row) for row in rows]
        if all(sample is not None for sample in batch):
            batches.append(batch)
    return batches


def _unlike_pairs(context: CheckContext) -> list[tuple[int, int]]:
    """Pairs of valid samples that between them differ in every field that ever does."""
    valid = np.flatnonzero(~context.faulty)
    pairs = []
    for field in context.fields:
        pair = unlike_pair(context, field)
        if pair:
            pairs.append(pair)
        has_field = field.rows()[valid]
        if has_field.any() and not has_field.all():
            pairs.append((int(valid[has_field][0]), int(valid[~has_field][0])))
    if len(valid):
        pairs.append((int(valid[0]), int(valid[-1])))
    return list(dict.fromkeys(pairs))[:_MOST_PAIRS]


def try_reader(reader: BaseDataLoader, batches: TrialBatches) -> ReaderTrial:
    compose = reader._batch_transforms
    ragged_keys: list[str] = []
    for batch in batches:
        try:
            compose(copy.deepcopy(batch))
        except Exception as error:
            trial = _locate_failure(compose, copy.deepcopy(batch), describe_error(error))
            if trial.error:
                return trial
            ragged_keys += trial.ragged_keys
    return ReaderTrial(tuple(dict.fromkeys(ragged_keys)))


def _locate_failure(compose: BatchCompose, samples: list[Tree], failure: str) -> ReaderTrial:
    """Run a batch that has failed one transform at a time, and then stack it one key at a time."""
    for position, step in enumerate(compose.transforms_cls):
        try:
            samples = step(samples)
        except Exception as error:
            return ReaderTrial(error=describe_error(error), failed_step=position)
    if not all(isinstance(sample, Mapping) for sample in samples):
        return ReaderTrial(error=failure)

    stack = copy.copy(compose)
    stack.transforms_cls = []
    ragged_keys = []
    for key in samples[0]:
        try:
            # A key that only some samples have may be one that the collator drops, such as `flipped`.
            stack([{key: sample[key]} if key in sample else {} for sample in samples])
        except TypeError:
            return ReaderTrial(error=f"{failure} ({key!r})")
        except Exception:
            ragged_keys.append(key)
    return ReaderTrial(tuple(ragged_keys))
