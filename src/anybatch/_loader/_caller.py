"""How a loader tells the collator its context, though a function of the user's may stand between them.

    def own_collate(samples):
        samples.sort(key=len)
        return collate(samples)

A `collate_fn` takes one argument, so the loader announces itself in a context variable for the length of
the call. The collator then recognises the samples that it gets by identity, in whatever order they come.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from anybatch._collate import PRIVATE_MEMORY, Allocator, Collator, Context, collate_samples
from anybatch._core import BatchError, Filler, first_few

Indices = Sequence[Hashable]

_announced: ContextVar[Caller | None] = ContextVar("anybatch_caller", default=None)


@dataclass(slots=True)
class Fetched:
    """What a dataset gave for one batch, usually a list of samples, with the indices that were asked for."""

    samples: Any
    indices: Indices | None

    def describe(self) -> str:
        """What an error calls these samples."""
        return "a batch" if self.indices is None else f"dataset indices {first_few(self.indices, 16)}"

    def collate(self, collator: Collator) -> Any:
        """The batch in private memory, for a loader that takes no `collate_fn`."""
        return collate_samples(collator, self.samples, Context(self.indices, _fillers(self.indices)))


def private_memory() -> Allocator:
    return PRIVATE_MEMORY


class Caller:
    """A loader that is calling its `collate_fn`.

    Args:
        indices: The dataset indices that it has fetched, if the dataset has any.
        new_allocator: Gives the memory for one batch.
        in_order: Whether the collator is known to get the samples as they were fetched.
        originals: The samples as they were fetched, by which to recognise them otherwise.
    """

    def __init__(
        self,
        indices: Indices | None,
        new_allocator: Callable[[], Allocator] = private_memory,
        *,
        in_order: bool = False,
        originals: Sequence[object] = (),
    ) -> None:
        self._indices = indices
        self._new_allocator = new_allocator
        self._in_order = in_order
        self._originals = originals

    def context(self, samples: list[Any], *, needs_fillers: bool) -> Context:
        """The context of the samples that have reached the collator."""
        allocator = self._new_allocator()
        indices = self._indices_of(samples)
        if indices is not None:
            return Context(indices, _fillers(indices), allocator)

        # The samples are new objects. The planner's fillers come in a batch of their own, so that is no loss.
        fetched_fillers = _fillers(self._indices)
        if not fetched_fillers:
            return Context(allocator=allocator)
        if len(fetched_fillers) == len(self._indices or ()):
            return Context(None, frozenset(range(len(samples))), allocator)
        if needs_fillers:
            raise BatchError(
                "This batch has fillers among real samples, and collate_fn hands the collator samples that "
                "cannot be told apart. Give the loader the collator itself as collate_fn, and change the "
                "samples in the dataset."
            )
        return Context(allocator=allocator)

    def deliver(self, batch: Any) -> Any:
        """What the collator returns for a finished batch."""
        return batch

    def fail(self, error: Exception) -> Any:
        """What the collator does with an error."""
        raise error

    def _indices_of(self, samples: list[Any]) -> Indices | None:
        indices, originals = self._indices, self._originals
        if indices is None:
            return None
        if len(samples) == len(indices):
            untouched = len(originals) == len(samples) and all(map(operator.is_, samples, originals))
            if self._in_order or untouched:
                return indices
        index_by_identity = dict(zip(map(id, originals), indices))
        # One object may stand at several indices, as a small integer does.
        if len(index_by_identity) < len(indices):
            return None
        if not all(id(sample) in index_by_identity for sample in samples):
            return None
        return [index_by_identity[id(sample)] for sample in samples]


def call_collate_fn(
    collate_fn: Callable[[Any], Any], fetched: Fetched, new_allocator: Callable[[], Allocator]
) -> Any:
    """`collate_fn(samples)`, during which any collator of ours is told the samples' context."""
    if isinstance(collate_fn, Collator):
        caller = Caller(fetched.indices, new_allocator, in_order=True)
    else:
        # A copy, since the function may sort its list in place.
        originals = tuple(fetched.samples) if isinstance(fetched.samples, list) else ()
        caller = Caller(fetched.indices, new_allocator, originals=originals)
    token = _announced.set(caller)
    try:
        return collate_fn(fetched.samples)
    finally:
        _announced.reset(token)


def announced_caller() -> Caller | None:
    """The loader of ours that is calling its `collate_fn` in this thread, if one is."""
    return _announced.get()


def as_indices(request: Any) -> Indices | None:
    """What a sampler has yielded, as a list of dataset indices. None if it is not one."""
    if isinstance(request, (str, bytes)) or not hasattr(request, "__len__"):
        return None
    if getattr(request, "ndim", 1) != 1:
        return None
    indices: Indices = request.tolist() if hasattr(request, "tolist") else list(request)
    return indices


def _fillers(indices: Indices | None) -> frozenset[int]:
    if indices is None or Filler not in map(type, indices):
        return frozenset()
    return frozenset(position for position, index in enumerate(indices) if type(index) is Filler)
