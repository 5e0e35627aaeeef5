"""How a loader passes the collator its context, though a function of the user's may stand between them.

The context is each sample's dataset index, for errors to name, which samples are fillers, and the memory to write
the batch into. A `collate_fn` takes only the samples, so the loader puts a `Caller` in a context variable for the
length of the call. The collator then recognises the samples by identity, in whatever order they reach it:

    >>> def longest_first(samples):
    ...     samples.sort(key=len, reverse=True)
    ...     return current_caller().context(samples, needs_fillers=False).indices
    >>> call_collate_fn(longest_first, Fetched([[1.0], [2.0, 3.0]], indices=[40, 41]), private_memory)
    [41, 40]
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from anybatch._collate import PRIVATE_MEMORY, Allocator, CollateContext, Collator, collate_samples
from anybatch._core import BatchError, Filler, Tree, first_few

Indices = Sequence[Hashable]
CollateFn = Callable[[Tree], Tree]
"""From what a dataset gave for one batch, usually a list of samples, to the batch."""

_MOST_INDICES_SHOWN = 16

_current_caller: ContextVar[Caller | None] = ContextVar("anybatch_caller", default=None)


@dataclass(slots=True)
class Fetched:
    """What a dataset gave for one batch, usually a list of samples, with the indices that were asked for."""

    samples: Tree
    indices: Indices | None

    def describe(self) -> str:
        """What an error calls these samples."""
        if self.indices is None:
            return "a batch"
        return f"dataset indices {first_few(self.indices, _MOST_INDICES_SHOWN)}"

    def collate(self, collator: Collator) -> Tree:
        """The batch in private memory, for a loader that takes no `collate_fn`."""
        return collate_samples(
            collator, self.samples, CollateContext(self.indices, _filler_positions(self.indices))
        )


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

    def context(self, samples: list[Tree], *, needs_fillers: bool) -> CollateContext:
        """The context of the samples that have reached the collator."""
        allocator = self._new_allocator()
        indices = self._indices_of(samples)
        if indices is not None:
            return CollateContext(indices, _filler_positions(indices), allocator)

        # The samples are new objects. The planner's fillers come in a batch of their own, so they are still known.
        fetched_fillers = _filler_positions(self._indices)
        if not fetched_fillers:
            return CollateContext(allocator=allocator)
        all_are_fillers = len(fetched_fillers) == len(self._indices or ())
        if all_are_fillers:
            return CollateContext(None, frozenset(range(len(samples))), allocator)
        if needs_fillers:
            raise BatchError(
                "This batch has fillers among real samples, and collate_fn hands the collator samples that "
                "cannot be told apart. Give the loader the collator itself as collate_fn, and change the "
                "samples in the dataset."
            )
        return CollateContext(allocator=allocator)

    def deliver(self, batch: Tree) -> Tree:
        """What the collator returns for a finished batch."""
        return batch

    def fail(self, error: Exception) -> Tree:
        """Raise the collator's error, or return a value that carries it to the training loop."""
        raise error

    def _indices_of(self, samples: list[Tree]) -> Indices | None:
        indices = self._indices
        originals = self._originals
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


def call_collate_fn(collate_fn: CollateFn, fetched: Fetched, new_allocator: Callable[[], Allocator]) -> Tree:
    """`collate_fn(samples)`, during which any collator of ours gets the samples' context."""
    if isinstance(collate_fn, Collator):
        caller = Caller(fetched.indices, new_allocator, in_order=True)
    else:
        # A copy, since the function may sort its list in place.
        originals = tuple(fetched.samples) if isinstance(fetched.samples, list) else ()
        caller = Caller(fetched.indices, new_allocator, originals=originals)
    token = _current_caller.set(caller)
    try:
        return collate_fn(fetched.samples)
    finally:
        _current_caller.reset(token)


def current_caller() -> Caller | None:
    """The loader of ours that is calling its `collate_fn` in this thread, if one is."""
    return _current_caller.get()


def as_indices(request: Any) -> Indices | None:
    """What a sampler has yielded, as a list of dataset indices. None if it is not one."""
    if isinstance(request, (str, bytes)) or not hasattr(request, "__len__"):
        return None
    if getattr(request, "ndim", 1) != 1:
        return None
    indices: Indices = request.tolist() if hasattr(request, "tolist") else list(request)
    return indices


def _filler_positions(indices: Indices | None) -> frozenset[int]:
    if indices is None or Filler not in map(type, indices):
        return frozenset()
    return frozenset(position for position, index in enumerate(indices) if type(index) is Filler)
