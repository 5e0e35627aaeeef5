"""The `collate_fn` of our loader. It holds all of the loader's behaviour, so it survives a rebuild."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from anybatch._collate import Collate
from anybatch._collate._walk import as_samples
from anybatch._errors import BatchError, some
from anybatch._hosts import Fetched
from anybatch._hosts._outbound import Parcel
from anybatch._hosts._torch import fetcher_call


@dataclass(frozen=True)
class LoaderCollate:
    """Tells our collator the dataset indices, and gives a user's own the same way out of a worker."""

    collate: Callable[[Any], Any]
    pin: bool = False

    def __call__(self, samples: Any) -> Any:
        direct, indices = fetcher_call(self)
        if isinstance(samples, Fetched):
            samples, indices = list(samples), samples.indices
        if isinstance(self.collate, Collate):
            columns = isinstance(samples, Mapping)
            return self.collate(Fetched(as_samples(samples) if columns else samples, indices, pin=self.pin))
        who = "a batch" if indices is None else f"dataset indices {some(indices, 16)}"
        try:
            batch = self.collate(samples)
        except StopIteration as error:
            raise BatchError(
                f"collate_fn raised StopIteration on {who}, which would end the epoch."
            ) from error
        except Exception as error:
            if indices is not None and hasattr(error, "add_note"):
                error.add_note(f"The batch held {who}, in that order.")
            raise
        # Only PyTorch's fetcher sends its result straight to the queue; a wrapper needs the batch itself.
        if get_worker_info() is None or not direct:
            return batch
        try:
            return Parcel(batch)
        except Exception as error:
            raise BatchError(
                f"What collate_fn returned for {who} cannot be pickled, so it cannot leave the worker: {error}"
            ) from error
