"""PyTorch's DataLoader, for samples of any shape."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import torch.utils.data as stock

from anybatch._collate import Collate, Layout
from anybatch._loading._arguments import any_may_meet, is_configured, warn_of_stock_order
from anybatch._loading._planning import Planning, plan_loading, wants_plan
from anybatch._loading._probe import PROBED
from anybatch._loading._probe import probe as probe_dataset
from anybatch._loading._progress import Progress
from anybatch._plan import BatchSampler
from anybatch._plan._sampler import find_ranks
from anybatch.torch._loader_collate import LoaderCollate
from anybatch.torch._loader_sampler import NoIndices, PlannedIndices
from anybatch.torch._loader_stream import Regrouped

if TYPE_CHECKING:
    from anybatch._plan._table import Sizes

_Sample = TypeVar("_Sample", covariant=True)


class _NotGiven(int):
    """The stock batch size of 1, which must not cap the batches of a budget."""


_ONE = _NotGiven(1)

_FITTED = "_fitted_collate"
"""To predict, Lightning calls the constructor again with the first arguments, less the batch size, and a
copy of the first loader's batch sampler. This attribute of it holds the collator that matches its plan."""


class DataLoader(stock.DataLoader[_Sample]):
    """`torch.utils.data.DataLoader` with every stock argument, for samples of any shape.

    Args:
        layouts: As in `Collate`, and so are `fill`, `with_sizes`, `real` and `skip_none`. Batches hold tensors.
        probe: How many samples to read at once, to learn dtypes and empty shapes and to raise early.
            0 leaves the dataset untouched until iteration.
        bucket: Group samples of similar size. `budget`, `sizes`, `max_shapes` and `pack` imply it.
            Each pass then has the next epoch's plan, and each rank gets its own share.
        budget: The most padded elements in a batch, counted over the axes that vary.
        sizes: The samples' sizes, or a file from `save_sizes`. By default they are found.
        **kwargs: The other stock arguments; the other options of `BatchSampler`; and `buffer_size`,
            the samples held for grouping when the dataset is iterable or its sizes change.

    Examples:
        >>> import torch
        >>> from anybatch.torch import DataLoader
        >>> clips = [{"frames": torch.ones(3, length, 10, 10)} for length in (90, 211, 370)]
        >>> next(iter(DataLoader(clips, batch_size=3)))["frames"].shape
        torch.Size([3, 3, 370, 10, 10])
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = _ONE,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        *args: Any,
        layouts: Mapping[Any, Layout] | None = None,
        fill: float | Sequence[float] | str | None = None,
        with_sizes: bool = False,
        real: str | None = None,
        skip_none: bool | str = False,
        probe: int = PROBED,
        bucket: bool = False,
        budget: float | None = None,
        sizes: Sizes | None = None,
        **kwargs: Any,
    ) -> None:
        own = Collate(layouts, fill=fill, with_sizes=with_sizes, real=real, skip_none=skip_none)
        asked = is_configured(own, collate_fn)
        options = {name: kwargs.pop(name) for name in Planning.__annotations__ if name in kwargs}
        options |= {"bucket": bucket, "budget": budget, "sizes": sizes}
        planned = wants_plan(options)
        if planned and not isinstance(batch_sampler, BatchSampler) and hasattr(batch_sampler, _FITTED):
            planned, collate_fn = False, getattr(batch_sampler, _FITTED)
        if planned and (sampler is not None or batch_sampler is not None):
            raise ValueError(
                "bucket, budget and sizes choose the batches, so they cannot go with sampler or batch_sampler. "
                "Leave that out:\n"
                "  DistributedSampler: ranks get their shares anyway (in Lightning, use_distributed_sampler=False)\n"
                "  WeightedRandomSampler: pass weights=...\n"
                "  SubsetRandomSampler: pass Subset(dataset, indices) and shuffle=True"
            )
        batching = planned or batch_size is not None or batch_sampler is not None
        stream = isinstance(dataset, stock.IterableDataset)
        if isinstance(collate_fn, LoaderCollate):
            collate_fn = collate_fn.collate
        elif collate_fn is None and (batching or asked):
            collate_fn = replace(own, framework="torch")
        if isinstance(collate_fn, Collate) and batching and not stream:
            mixed = any_may_meet(options, batch_size=batch_size, shuffle=shuffle)
            collate_fn = probe_dataset(dataset, collate_fn, count=probe, mixed=mixed)
        if planned:
            if options.get("seed") is None and kwargs.get("generator") is not None:
                # Ranks need one seed, and often give their generators different ones.
                alone = find_ranks(options.get("rank"), options.get("world_size"))[1] == 1
                options["seed"] = kwargs["generator"].initial_seed() if alone else 0
            loading = plan_loading(
                dataset,
                collate_fn if isinstance(collate_fn, Collate) else Collate(),
                options,
                batch_size=None if isinstance(batch_size, _NotGiven) else batch_size,
                shuffle=bool(shuffle),
                drop_last=drop_last,
                stream=stream,
                probe=probe > 0,
                num_workers=num_workers,
                context=kwargs.get("multiprocessing_context"),
            )
            collate_fn = loading.collator if isinstance(collate_fn, Collate) else collate_fn
            batch_size, shuffle, drop_last, batch_sampler = 1, None, False, loading.sampler
            if loading.regroup is None:
                setattr(batch_sampler, _FITTED, collate_fn)
            else:
                dataset, batch_size = Regrouped(dataset, loading.regroup), None
        self._progress = Progress(batch_sampler if isinstance(batch_sampler, BatchSampler) else None)
        wrapped = collate_fn and LoaderCollate(collate_fn, pin=pin_memory and num_workers == 0)
        super().__init__(
            dataset,
            1 if isinstance(batch_size, _NotGiven) else batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            wrapped,
            pin_memory,
            drop_last,
            *args,
            **kwargs,
        )
        if isinstance(batch_sampler, BatchSampler):
            vars(self)["sampler"] = PlannedIndices(batch_sampler)
        elif isinstance(dataset, Regrouped):
            vars(self)["sampler"] = NoIndices(self._progress)

    def __iter__(self) -> Any:
        return self._progress.track(self._start, self.__len__) if self._planned else super().__iter__()

    def __len__(self) -> int:
        if isinstance(self.dataset, Regrouped):
            return self.dataset._regroup.length(self.dataset)
        return super().__len__()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next planned pass. Without this, each pass takes the next one."""
        self._progress.set_epoch(epoch)
        for part in (self.sampler, self.batch_sampler):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)  # type: ignore[union-attr]

    def state_dict(self) -> dict[str, Any]:
        """The epoch and the batches that the loop has received, as JSON values. The same on all ranks."""
        state = self._progress.state_dict()
        part_way = self._progress.sampler is not None and 0 < state["position"] < len(self)
        if part_way and not self.in_order and self.num_workers > 1:
            raise ValueError("With in_order=False a count does not say which batches were received.")
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position. Only planned batches have one."""
        self._progress.load_state_dict(state)
        if not self._planned:
            warn_of_stock_order()

    @property
    def _planned(self) -> bool:
        return self._progress.sampler is not None or isinstance(self.dataset, Regrouped)

    def _start(self) -> Iterator[Any]:
        if isinstance(self.dataset, Regrouped):
            self.dataset._begin(self._progress.epoch)
        return super().__iter__()
