"""Iterating over a Paddle loader through one of ours with the same settings.

An error in Paddle's own loader ends its reader thread, and the program then waits for ever. Ours raises the error.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial

import paddle
from paddle.io.dataloader.collate import default_collate_fn

from anybatch._core import Children, Tree, TreeWalker, is_dataclass, is_sequence
from anybatch._loader import Fetched, call_collate_fn, private_memory
from anybatch._patching import Batching, Patcher
from anybatch._run._bucket import bucket_if_asked
from anybatch._run._order import SamplingOrder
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


def iterate(
    loader: paddle.io.DataLoader,
    stock_iter: Callable[[paddle.io.DataLoader], Iterator[Tree]],
    patcher: Patcher,
) -> Iterator[Tree]:
    is_ours = getattr(type(loader.dataset), "catches_errors", False)
    if is_ours or loader.batch_sampler is None or len(loader.places) > 1:
        return stock_iter(loader)

    dependencies = (patcher, loader.dataset, loader.batch_sampler, loader.collate_fn)
    batching = _batchings.get(loader, dependencies, partial(_choose_batching, loader, patcher))
    # Private in Paddle 3.3: test_persistent_workers_live_through_the_epochs.
    if loader._persistent_workers:
        make_loader = partial(_our_loader, loader, batching, patcher, persistent=True)
        ours = _with_persistent_workers.get(loader, dependencies, make_loader)
    else:
        ours = _our_loader(loader, batching, patcher, persistent=False)
    batches: Iterator[Tree] = map(partial(map_nested, _unwrap), iter(ours))
    if batching.finish is not None:
        batches = batching.finish(batches)
    return _SizedIterator(batches, loader)


def _choose_batching(loader: paddle.io.DataLoader, patcher: Patcher) -> Batching:
    for batching_for in patcher.toolkit_batchings:
        batching = batching_for(loader)
        if batching is not None:
            return batching
    if loader.collate_fn not in (None, default_collate_fn):
        return Batching(partial(call_collate_fn, loader.collate_fn, new_allocator=private_memory))
    collate = StockCollate.of(
        loader.dataset,
        _order(loader),
        patcher.options,
        default_collate_fn,
        framework="numpy",
        new_allocator=private_memory,
    )
    return Batching(collate)


def _order(loader: paddle.io.DataLoader) -> SamplingOrder | None:
    is_paddles = type(loader.batch_sampler) in (paddle.io.BatchSampler, paddle.io.DistributedBatchSampler)
    return SamplingOrder.of(loader.batch_sampler) if is_paddles else None


def _our_loader(
    loader: paddle.io.DataLoader, batching: Batching, patcher: Patcher, *, persistent: bool
) -> DataLoader:
    settings = {name: getattr(loader, name) for name in _SETTINGS}
    if isinstance(loader.dataset, paddle.io.IterableDataset):
        settings.update(dataset=loader.dataset, batch_size=loader.batch_size, drop_last=loader.drop_last)
    else:
        batch_sampler = batching.batch_sampler
        if batch_sampler is None:
            batch_sampler = bucket_if_asked(loader, loader.batch_sampler, _order(loader), patcher)
        settings.update(dataset=IndexedDataset(loader.dataset), batch_sampler=batch_sampler)
    return DataLoader(
        collate_fn=IndexedCollate(partial(_collate, batching.collate), loader.dataset),
        worker_init_fn=WorkerInit(paddle.io.get_worker_info, loader.worker_init_fn),
        persistent_workers=persistent,
        **settings,
    )


def _collate(collate: Callable[[Fetched], Tree], fetched: Fetched) -> Tree:
    return _AS_PADDLE_DELIVERS.map(_deliver_leaf, collate(fetched))


class _PaddleLoaderWalker(TreeWalker):
    """Paddle's loader turns every mapping into a dict and every sequence into a list."""

    def children(self, node: Tree) -> Children | None:
        if isinstance(node, Mapping):
            return node
        return dict(enumerate(node)) if is_sequence(node) else None

    def rebuild(self, like: Tree, items: dict[Hashable, Tree]) -> Tree:
        return items if isinstance(like, Mapping) else list(items.values())


_AS_PADDLE_DELIVERS = _PaddleLoaderWalker()


def _deliver_leaf(leaf: object) -> object:
    """Paddle's loader detaches tensors, and does not look into a dataclass."""
    if isinstance(leaf, paddle.Tensor):
        return leaf.detach()
    return _Opaque(leaf) if is_dataclass(leaf) else leaf


class _Opaque:
    """Hides a value from our loader, which would turn the arrays inside it into tensors."""

    def __init__(self, value: object) -> None:
        self.value = value


def _unwrap(_: object, leaf: object) -> object:
    return leaf.value if isinstance(leaf, _Opaque) else leaf


class _SizedIterator(Iterator[Tree]):
    """Paddle's iterator has a length."""

    def __init__(self, batches: Iterator[Tree], loader: paddle.io.DataLoader) -> None:
        self._batches = batches
        self._loader = loader

    def __len__(self) -> int:
        if isinstance(self._loader.dataset, paddle.io.IterableDataset):
            raise TypeError("A stream has no length.")
        return len(self._loader)

    def __next__(self) -> Tree:
        return next(self._batches)
