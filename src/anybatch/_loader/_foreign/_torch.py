"""PyTorch's own loader, which does not tell its `collate_fn` the dataset indices.

They are read from a local of its private fetcher (torch 2.13 and 2.14; test_errors_name_dataset_indices).
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from types import FrameType

from torch.utils.data import get_worker_info

from anybatch._loader._caller import Caller, Indices, as_indices
from anybatch._transport import torch_allocator


@dataclass(frozen=True)
class StockFetch:
    """A batch that the stock loader is collating. `direct` says that no other function stands between."""

    indices: Indices | None
    direct: bool


def find_caller(collator: object) -> Caller | None:
    fetch = find_fetch(collator)
    if fetch is not None:
        return Caller(fetch.indices, torch_allocator, in_order=fetch.direct)
    if get_worker_info() is not None:
        return Caller(None, torch_allocator)
    return None


def find_fetch(collate_fn: object) -> StockFetch | None:
    """The fetch during which `collate_fn` is being called, if there is one."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "fetch" and frame.f_globals.get("__name__") == _FETCHER_MODULE:
            return _read_fetch(frame, collate_fn)
        frame = frame.f_back
    return None


_FETCHER_MODULE = "torch.utils.data._utils.fetch"


def _read_fetch(frame: FrameType, collate_fn: object) -> StockFetch | None:
    names = frame.f_locals
    if "data" not in names:
        return None  # The dataset is still being read, and is itself the one that collates.
    fetcher = names["self"]
    direct = fetcher.collate_fn is collate_fn
    if hasattr(fetcher, "dataset_iter"):
        return StockFetch(None, direct)
    return StockFetch(as_indices(names["possibly_batched_index"]), direct)
