"""Iterating over a stock PyTorch loader that has no collator of its own."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch.utils.data as stock

from anybatch._patching import Patches
from anybatch._run._bucket import bucket_if_asked
from anybatch._run._order import Order
from anybatch._run._per_loader import PerLoader
from anybatch._run._reading import IndexedCollate, IndexedDataset, WorkerInit
from anybatch._run._stock_collate import StockCollate
from anybatch._transport import torch_allocator

_collators: PerLoader[StockCollate] = PerLoader()


def iterate(loader: Any, stock_iter: Callable[[Any], Iterator[Any]], patches: Patches) -> Iterator[Any]:
    if loader.collate_fn is not stock.default_collate or loader.batch_sampler is None:
        return stock_iter(loader)
    dataset = loader.dataset
    is_stream = isinstance(dataset, stock.IterableDataset)
    innermost = loader.batch_sampler
    while _is_accelerates(innermost):
        innermost = innermost.batch_sampler
    order = Order.of(innermost) if type(innermost) is stock.BatchSampler and not is_stream else None

    make_collator = partial(
        StockCollate.of,
        dataset,
        order,
        patches.options,
        stock.default_collate,
        framework="torch",
        new_allocator=torch_allocator,
    )
    stand_ins = {
        "dataset": dataset if is_stream else IndexedDataset(dataset),
        "batch_sampler": _around(loader.batch_sampler, bucket_if_asked(loader, innermost, order, patches)),
        "collate_fn": IndexedCollate(_collators.get(loader, (patches, dataset), make_collator), dataset),
        "worker_init_fn": WorkerInit(stock.get_worker_info, loader.worker_init_fn),
    }

    # The iterator takes these from the loader as it starts. The loader refuses them by assignment.
    attributes = vars(loader)
    originals = {name: attributes[name] for name in stand_ins}
    attributes.update(stand_ins)
    try:
        return stock_iter(loader)
    finally:
        attributes.update(originals)


def _is_accelerates(batch_sampler: Any) -> bool:
    """Accelerate wraps a batch sampler to share its batches among the ranks, and to skip some when resuming."""
    return type(batch_sampler).__module__.startswith("accelerate.") and hasattr(
        batch_sampler, "batch_sampler"
    )


def _around(batch_sampler: Any, innermost: Any) -> Any:
    """The same wrappers around another batch sampler."""
    if not _is_accelerates(batch_sampler):
        return innermost
    wrapper = copy.copy(batch_sampler)
    wrapper.batch_sampler = _around(batch_sampler.batch_sampler, innermost)
    return wrapper
