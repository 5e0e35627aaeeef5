"""Iterating over a stock Paddle loader, through one of ours with the same settings, so that no error hangs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import paddle
from paddle.io.dataloader.collate import default_collate_fn

from anybatch._core import is_dataclass, is_sequence
from anybatch._loader import Fetched, call_collate_fn, private_memory
from anybatch._patching import Batching, Patches
from anybatch._run._bucket import bucket_if_asked
from anybatch._run._order import Order
from anybatch._run._per_loader import PerLoader
from anybatch._run._reading import IndexedCollate, IndexedDataset, WorkerInit
from anybatch._run._stock_collate import StockCollate
from anybatch._transport import map_nested
from anybatch.paddle import DataLoader

_SETTINGS = (
    "feed_list",
    "places",
    "return_list",
    "num_workers",
    "use_buffer_reader",
    "prefetch_factor",
    "use_shared_memory",
    "timeout",
)


_batchings: PerLoader[Batching] = PerLoader()
_with_persistent_workers: PerLoader[DataLoader] = PerLoader()


def iterate(loader: Any, stock_iter: Callable[[Any], Iterator[Any]], patches: Patches) -> Iterator[Any]:
    is_ours = getattr(type(loader.dataset), "catches_errors", False)
    if is_ours or loader.batch_sampler is None or len(loader.places) > 1:
        return stock_iter(loader)

    parts = (patches, loader.dataset, loader.batch_sampler, loader.collate_fn)
    batching = _batchings.get(loader, parts, partial(_choose_batching, loader, patches))
    # Private in Paddle 3.3: test_persistent_workers_live_through_the_epochs.
    if loader._persistent_workers:
        ours = _with_persistent_workers.get(
            loader, parts, partial(_our_loader, loader, batching, patches, True)
        )
    else:
        ours = _our_loader(loader, batching, patches, False)
    batches = map(partial(map_nested, _unbox), iter(ours))
    return _Batches(batches if batching.finish is None else batching.finish(batches), loader)


def _choose_batching(loader: Any, patches: Patches) -> Batching:
    for toolkit in patches.toolkits:
        batching = toolkit(loader)
        if batching is not None:
            return batching
    if loader.collate_fn not in (None, default_collate_fn):
        return Batching(partial(call_collate_fn, loader.collate_fn, new_allocator=private_memory))
    collate = StockCollate.of(
        loader.dataset,
        _order(loader),
        patches.options,
        default_collate_fn,
        framework="numpy",
        new_allocator=private_memory,
    )
    return Batching(collate)


def _order(loader: Any) -> Order | None:
    is_paddles = type(loader.batch_sampler) in (paddle.io.BatchSampler, paddle.io.DistributedBatchSampler)
    return Order.of(loader.batch_sampler) if is_paddles else None


def _our_loader(loader: Any, batching: Batching, patches: Patches, persistent: bool) -> DataLoader:
    settings = {name: getattr(loader, name) for name in _SETTINGS}
    if isinstance(loader.dataset, paddle.io.IterableDataset):
        settings.update(dataset=loader.dataset, batch_size=loader.batch_size, drop_last=loader.drop_last)
    else:
        batch_sampler = batching.batch_sampler
        if batch_sampler is None:
            batch_sampler = bucket_if_asked(loader, loader.batch_sampler, _order(loader), patches)
        settings.update(dataset=IndexedDataset(loader.dataset), batch_sampler=batch_sampler)
    return DataLoader(
        collate_fn=IndexedCollate(partial(_collate, batching.collate), loader.dataset),
        worker_init_fn=WorkerInit(paddle.io.get_worker_info, loader.worker_init_fn),
        persistent_workers=persistent,
        **settings,
    )


def _collate(collate: Callable[[Fetched], Any], fetched: Fetched) -> Any:
    return _as_paddle_delivers(collate(fetched))


def _as_paddle_delivers(node: Any) -> Any:
    """Paddle's loader turns mappings into dicts and sequences into lists, detaches tensors, and skips a dataclass."""
    if isinstance(node, paddle.Tensor):
        return node.detach()
    if isinstance(node, Mapping):
        return {key: _as_paddle_delivers(value) for key, value in node.items()}
    if is_sequence(node):
        return [_as_paddle_delivers(value) for value in node]
    return _Box(node) if is_dataclass(node) else node


class _Box:
    """Hides a value from our loader, which would turn the arrays inside it into tensors."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _unbox(_: object, leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, _Box) else leaf


class _Batches(Iterator[Any]):
    """Paddle's iterator has a length."""

    def __init__(self, batches: Iterator[Any], loader: Any) -> None:
        self._batches = batches
        self._loader = loader

    def __len__(self) -> int:
        if isinstance(self._loader.dataset, paddle.io.IterableDataset):
            raise TypeError("A stream has no length.")
        return len(self._loader)

    def __next__(self) -> Any:
        return next(self._batches)
