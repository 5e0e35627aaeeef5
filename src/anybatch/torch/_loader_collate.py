"""The `collate_fn` of our loader. It holds the loader's way with a batch, so that this survives a rebuild."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import get_worker_info

from anybatch._core import BatchError
from anybatch._loader import Collate, Fetched, call_collate_fn, find_fetch
from anybatch._transport import Parcel, torch_allocator
from anybatch.torch._loader_pinning import ToPin


@dataclass(frozen=True)
class LoaderCollate:
    """Tells our collator its context, and gives a user's own function the same way out of a worker."""

    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> Any:
        """For a stock loader that a trainer has built from the parts of ours, and which tells us nothing."""
        fetch = find_fetch(self)
        # Only PyTorch's fetcher sends its result straight to the queue; a wrapper needs the batch itself.
        if fetch is not None and fetch.direct:
            fetched = samples if isinstance(samples, Fetched) else Fetched(samples, fetch.indices)
            return self.for_queue(fetched, pin=False)
        return self.collate(samples)

    def for_queue(self, samples: Any, *, pin: bool) -> Any:
        """The batch as PyTorch's iterator is to take it. `pin` says that the iterator will pin it."""
        fetched = samples if isinstance(samples, Fetched) else Fetched(samples, None)
        new_allocator = partial(torch_allocator, pin=pin)
        if isinstance(self.collate, Collate):
            batch = call_collate_fn(self.collate, fetched, new_allocator)
        else:
            batch = self._call_users_function(fetched, new_allocator)
        return ToPin(batch) if pin else batch

    def _call_users_function(self, fetched: Fetched, new_allocator: Callable[[], Any]) -> Any:
        try:
            batch = call_collate_fn(self.collate, fetched, new_allocator)
        except StopIteration as error:
            raise BatchError(
                f"collate_fn raised StopIteration on {fetched.describe()}, which would end the epoch."
            ) from error
        except Exception as error:
            if fetched.indices is not None and hasattr(error, "add_note"):
                error.add_note(f"The batch held {fetched.describe()}, in that order.")
            raise
        if get_worker_info() is None:
            return batch
        try:
            return Parcel(batch)
        except Exception as error:
            raise BatchError(
                f"What collate_fn returned for {fetched.describe()} cannot be pickled, so it cannot leave the "
                f"worker: {error}"
            ) from error
