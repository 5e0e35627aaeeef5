"""Iterating over a PyTorch loader that has no collator of its own.

PyTorch's own iterator does the work. While it starts, the loader holds our wrappers in place of four attributes.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch.utils.data as stock

from anybatch._core import Tree
from anybatch._patching import Patcher
from anybatch._run._bucket import bucket_if_asked
from anybatch._run._order import SamplingOrder
from anybatch._run._per_loader import PerLoader
from anybatch._run._reading import IndexedCollate, IndexedDataset, WorkerInit
from anybatch._run._stock_collate import StockCollate
from anybatch._transport import torch_allocator

_collators: PerLoader[StockCollate] = PerLoader()


def iterate(loader: Any, stock_iter: Callable[[object], Iterator[Tree]], patcher: Patcher) -> Iterator[Tree]:
    if loader.collate_fn is not stock.default_collate or loader.batch_sampler is None:
        return stock_iter(loader)
    dataset = loader.dataset
    is_stream = isinstance(dataset, stock.IterableDataset)
    innermost = loader.batch_sampler
    while _is_accelerate_wrapper(innermost):
        innermost = innermost.batch_sampler
    order = None
    if type(innermost) is stock.BatchSampler and not is_stream:
        order = SamplingOrder.of(innermost)

    make_collator = partial(
        StockCollate.of,
        dataset,
        order,
        patcher.options,
        stock.default_collate,
        framework="torch",
        new_allocator=torch_allocator,
    )
    wrappers = {
        "dataset": dataset if is_stream else IndexedDataset(dataset),
        "batch_sampler": _rewrap(loader.batch_sampler, bucket_if_asked(loader, innermost, order, patcher)),
        "collate_fn": IndexedCollate(_collators.get(loader, (patcher, dataset), make_collator), dataset),
        "worker_init_fn": WorkerInit(stock.get_worker_info, loader.worker_init_fn),
    }

    # The iterator takes these from the loader as it starts. The loader refuses them by assignment.
    attributes = vars(loader)
    originals = {name: attributes[name] for name in wrappers}
    attributes.update(wrappers)
    try:
        return stock_iter(loader)
    finally:
        attributes.update(originals)


def _is_accelerate_wrapper(batch_sampler: object) -> bool:
    """Accelerate wraps a batch sampler to share its batches among the ranks, and to skip some when resuming."""
    is_from_accelerate = type(batch_sampler).__module__.startswith("accelerate.")
    return is_from_accelerate and hasattr(batch_sampler, "batch_sampler")


def _rewrap(batch_sampler: Any, innermost: object) -> object:
    """The same wrappers around another batch sampler."""
    if not _is_accelerate_wrapper(batch_sampler):
        return innermost
    wrapper = copy.copy(batch_sampler)
    wrapper.batch_sampler = _rewrap(batch_sampler.batch_sampler, innermost)
    return wrapper
