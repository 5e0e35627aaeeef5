"""PyTorch's own loader, which does not pass its `collate_fn` the dataset indices.

They are read from a local variable of its private fetcher (torch 2.13 and 2.14; test_errors_name_dataset_indices).
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from types import FrameType

from torch.utils.data import get_worker_info

from anybatch._loader._caller import Caller, Indices, as_indices
from anybatch._transport import torch_allocator

_FETCHER_MODULE = "torch.utils.data._utils.fetch"


@dataclass(frozen=True)
class TorchFetch:
    """A batch that PyTorch's loader is collating. `direct` says that no function of the user's stands between."""

    indices: Indices | None
    direct: bool


def find_torch_caller(collator: object) -> Caller | None:
    fetch = find_torch_fetch(collator)
    if fetch is not None:
        return Caller(fetch.indices, torch_allocator, in_order=fetch.direct)
    if get_worker_info() is not None:
        return Caller(None, torch_allocator)
    return None


def find_torch_fetch(collate_fn: object) -> TorchFetch | None:
    """The fetch during which `collate_fn` is being called, if there is one."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "fetch" and frame.f_globals.get("__name__") == _FETCHER_MODULE:
            return _read_fetch(frame, collate_fn)
        frame = frame.f_back
    return None


def _read_fetch(frame: FrameType, collate_fn: object) -> TorchFetch | None:
    variables = frame.f_locals
    if "data" not in variables:
        return None  # The dataset is still being read, and is itself the one that collates.
    fetcher = variables["self"]
    direct = fetcher.collate_fn is collate_fn
    if hasattr(fetcher, "dataset_iter"):
        return TorchFetch(None, direct)
    return TorchFetch(as_indices(variables["possibly_batched_index"]), direct)
