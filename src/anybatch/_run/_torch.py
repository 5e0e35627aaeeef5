"""Iterating over a stock PyTorch loader that has no collator of its own."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch.utils.data as stock

from anybatch._patching import Patches
from anybatch._run._bucket import bucket_if_asked
from anybatch._run._reading import IndexedCollate, IndexedDataset, WorkerInit
from anybatch._run._stock_collate import StockCollate
from anybatch._transport import torch_allocator

_stand_ins: WeakKeyDictionary[Any, tuple[Patches, Any]] = WeakKeyDictionary()
"""The copy that each loader's last pass went through. It holds the collator, and any persistent workers."""


def iterate(loader: Any, stock_iter: Callable[[Any], Iterator[Any]], patches: Patches) -> Iterator[Any]:
    if loader.collate_fn is not stock.default_collate or loader.batch_sampler is None:
        return stock_iter(loader)
    is_stream = isinstance(loader.dataset, stock.IterableDataset)
    # Accelerate wraps the batch sampler, to share its batches among the ranks.
    plain_sampler = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
    if is_stream or type(plain_sampler) is not stock.BatchSampler:
        plain_sampler = None

    made_under, previous = _stand_ins.get(loader, (None, None))
    if previous is None or made_under is not patches:
        any_may_meet = plain_sampler is not None and plain_sampler.batch_size > 1
        collate = StockCollate.of(
            loader.dataset,
            patches.options,
            stock.default_collate,
            framework="torch",
            new_allocator=torch_allocator,
            any_may_meet=any_may_meet,
        )
        collate_fn = IndexedCollate(collate, loader.dataset)
    elif loader.persistent_workers:
        return stock_iter(previous)
    else:
        collate_fn = previous.collate_fn

    stand_in = copy.copy(loader)
    # Not by assignment, which the stock loader refuses once it has been built.
    vars(stand_in).update(
        dataset=loader.dataset if is_stream else IndexedDataset(loader.dataset),
        batch_sampler=bucket_if_asked(loader, plain_sampler, patches),
        collate_fn=collate_fn,
        worker_init_fn=WorkerInit(stock.get_worker_info, loader.worker_init_fn),
        _iterator=None,
    )
    _stand_ins[loader] = patches, stand_in
    return stock_iter(stand_in)
