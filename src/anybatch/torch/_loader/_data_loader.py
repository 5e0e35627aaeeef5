"""The public `DataLoader`: its options, its epochs and its state."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.utils.data as torch_data

from anybatch._collate import Layout
from anybatch._core import Tree
from anybatch._loader import (
    BatchCounter,
    BatchSampler,
    Collate,
    LoaderRequest,
    LoadingSetup,
    Pass,
    Progress,
    RankSource,
    count_batches,
    has_own_collator_options,
    prepare_loading,
    refuse_gathered_evaluation,
    suggests_option_names,
    wants_plan,
    warn_of_stock_order,
)
from anybatch._sizes import PROBE_SAMPLE_COUNT, DatasetCopy
from anybatch.torch._loader._fetch import LoaderCollate, SharedStreamEpoch, copy_for_iterator
from anybatch.torch._loader._generator import TorchGenerator
from anybatch.torch._loader._regrouped import RegroupedDataset
from anybatch.torch._loader._samplers import CurrentBatches, NoIndices, PlannedIndices

if TYPE_CHECKING:
    from multiprocessing.context import BaseContext

    from numpy.typing import ArrayLike

    from anybatch._plan import CostFunction, Multiples, Oversize, Sizes

_Sample = TypeVar("_Sample", covariant=True)


class _TorchDefaultBatchSize(int):
    """PyTorch's default of 1. Unlike a 1 that the user gives, it does not limit the batches of a budget."""


_DEFAULT_BATCH_SIZE = _TorchDefaultBatchSize(1)

_FITTED_COLLATOR = "_fitted_collate"
"""To predict, Lightning calls the constructor again with the first arguments, less the batch size, and a
copy of the first loader's batch sampler. This attribute of it holds the collator that matches its plan."""


class DataLoader(torch_data.DataLoader[_Sample]):
    """`torch.utils.data.DataLoader` for samples of any shape. Its batches hold tensors.

    The arguments up to `in_order` are PyTorch's own, with the same meanings, positions and defaults. Without a
    plan, the samples come in the same order as from PyTorch's loader.

    A `BatchError` reads the same with and without workers, and has the worker's traceback as its cause. A value
    that cannot be pickled is such an error, where PyTorch's loader would hang. So is a `StopIteration` from the
    dataset or `collate_fn`, which would end the epoch. `pin_memory` also pins the tensors in a dataclass.

    Args:
        layouts: A layout for some fields, by path, as in `Collate`. This option and the next four configure the
            loader's own collator, so they cannot go with `collate_fn`.
        fill: The fill for every field whose layout gives none.
        with_sizes: Yield `(batch, sizes)`, where `sizes` holds each sample's shape before padding.
        real: The key for a boolean `[B]` at the root of the batch, False on filler rows.
        skip_none: Leave out samples that are None, and log how many. A key stores that count in the batch.
        probe: How many samples the constructor reads from a copy of the dataset, to infer dtypes and empty
            shapes. If batches are shuffled, an error among them is raised at once. With 0 it reads none.
            The default is 8.
        bucket: Plan the batches, so that each holds samples of similar size. `budget`, `sizes`, `max_shapes`
            and `pack` imply it, and the options after `sizes` need it. Each pass then takes the next epoch's
            plan, and each rank gets its own share. A plan replaces any sampler.
        budget: The most padded elements in a batch, counted over the axes that vary. `batch_size` then
            limits the number of samples only if you give it.
        sizes: The samples' sizes as for `BatchSampler`, or a file from `save_sizes`. By default the loader
            finds them, as `find_sizes` does.
        buffer_size: How many loaded samples are held for grouping, if the dataset is iterable or its sizes
            change on every read. By default 1,024, or fewer if they are large.
        cost: `cost(count, size)`, the cost of a batch in place of its padded elements. See `BatchSampler`.
        multiple_of: Round padded axes up to this: one number, one for each axis, or either by field.
        max_shapes: Pad all batches to at most this many static shapes. A `collate_fn` must then be a
            `Collate`, so that it can be given the shapes.
        pack: Pack the fields with a `Pack` layout into rows of this capacity, or of one capacity for each field.
        oversize: What to do with a sample over the budget or the row: "raise" (the default), "alone" (a batch
            of its own), "skip", or with `pack` "truncate".
        mixing: The number of random pools that are planned separately. More pools give more random batches
            and more padding. With 1 the plan is tightest, and with 0 only equal shapes share a batch.
        weights: Draw each epoch's samples in proportion to these, with repeats.
        groups: A label for each sample. A step then holds samples of one label, on all ranks.
        worst_first: Start each epoch with the batches most likely to run out of memory.
        seed: The seed of the plan, which must be the same on all ranks. Without one, a shuffled plan follows
            `generator`, or else `torch.manual_seed`.
        rank: Which share of the batches this process gets. By default its data-parallel rank.
        world_size: The number of shares. By default the job's. Pass 1 for a loader that one rank runs alone.

    Examples:
        >>> import torch
        >>> from anybatch.torch import DataLoader
        >>> clips = [{"frames": torch.ones(3, length, 10, 10)} for length in (90, 211, 370)]
        >>> next(iter(DataLoader(clips, batch_size=3)))["frames"].shape
        torch.Size([3, 3, 370, 10, 10])
    """

    @suggests_option_names
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = _DEFAULT_BATCH_SIZE,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        layouts: Mapping[Any, Layout] | None = None,
        fill: float | Sequence[float] | str | None = None,
        with_sizes: bool = False,
        real: str | None = None,
        skip_none: bool | str = False,
        probe: int = PROBE_SAMPLE_COUNT,
        bucket: bool = False,
        budget: float | None = None,
        sizes: Sizes | str | os.PathLike[str] | None = None,
        buffer_size: int | None = None,
        cost: CostFunction | None = None,
        multiple_of: Multiples | None = None,
        max_shapes: int | None = None,
        pack: Multiples | None = None,
        oversize: Oversize | None = None,
        mixing: int | None = None,
        weights: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        worst_first: bool = False,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        own_collator = Collate(layouts, fill=fill, with_sizes=with_sizes, real=real, skip_none=skip_none)
        has_collator_options = has_own_collator_options(own_collator, collate_fn)
        options = {
            "bucket": bucket,
            "sizes": sizes,
            "buffer_size": buffer_size,
            "budget": budget,
            "cost": cost,
            "multiple_of": multiple_of,
            "max_shapes": max_shapes,
            "pack": pack,
            "oversize": oversize,
            "mixing": mixing,
            "weights": weights,
            "groups": groups,
            "worst_first": worst_first,
            "seed": seed,
            "rank": rank,
            "world_size": world_size,
        }
        planned = wants_plan(options)
        rebuilt_to_predict = hasattr(batch_sampler, _FITTED_COLLATOR) and not isinstance(
            batch_sampler, BatchSampler
        )
        if planned and rebuilt_to_predict:
            planned = False
            options = {}
            collate_fn = LoaderCollate(getattr(batch_sampler, _FITTED_COLLATOR))
        if planned and (sampler is not None or batch_sampler is not None):
            raise ValueError(
                "bucket, budget and sizes choose the batches, so they cannot go with sampler or batch_sampler. "
                "Leave that out:\n"
                "  DistributedSampler: ranks get their shares anyway (in Lightning, use_distributed_sampler=False)\n"
                "  WeightedRandomSampler: pass weights=...\n"
                "  SubsetRandomSampler: pass Subset(dataset, indices) and shuffle=True"
            )

        makes_batches = planned or batch_size is not None or batch_sampler is not None
        if not makes_batches:
            probe = 0
        if isinstance(collate_fn, LoaderCollate):
            # It comes from a loader that is being rebuilt, and has probed the dataset already.
            collate_fn = collate_fn.collate
            probe = 0
        elif collate_fn is None and (makes_batches or has_collator_options):
            collate_fn = replace(own_collator, framework="torch")
        request = LoaderRequest(
            options=options,
            batch_size=None if isinstance(batch_size, _TorchDefaultBatchSize) else batch_size,
            shuffle=bool(shuffle),
            drop_last=drop_last,
            stream=isinstance(dataset, torch_data.IterableDataset),
            probe=probe,
            num_workers=num_workers,
            generator=TorchGenerator(generator),
            default_seed=_default_seed(generator, rank, world_size) if planned else 0,
        )
        with DatasetCopy(dataset) as copy:
            loading = prepare_loading(copy, collate_fn, request)

        if planned:
            # The plan has taken these over, and PyTorch wants them at their defaults.
            batch_size, shuffle, drop_last = 1, None, False
            batch_sampler = loading.sampler
        elif isinstance(batch_size, _TorchDefaultBatchSize):
            batch_size = 1
        self._progress = _progress_of(dataset, batch_sampler, loading)
        if loading.sampler is not None:
            setattr(loading.sampler, _FITTED_COLLATOR, loading.collator)
        elif loading.regroup is not None:
            dataset = RegroupedDataset(dataset, loading.regroup, self._progress, num_workers)
            batch_size = None
        self._current_batches = CurrentBatches()
        self._stream_epoch: SharedStreamEpoch | None = None
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            None if loading.collator is None else LoaderCollate(loading.collator),
            pin_memory,
            drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        # Not by assignment, which PyTorch's loader refuses once it has been built.
        if isinstance(batch_sampler, BatchSampler):
            vars(self)["sampler"] = PlannedIndices(batch_sampler)
        elif isinstance(dataset, RegroupedDataset):
            vars(self)["sampler"] = NoIndices(self._progress)
        if self.persistent_workers and self._progress.stream is not None:
            self._stream_epoch = SharedStreamEpoch(self._progress.stream)

    def __iter__(self) -> Any:
        if self._is_planned:
            return _PlannedTorchIterator(self)
        return self._torch_iterator()

    def __len__(self) -> int:
        """The number of batches in an epoch. Raises TypeError for a stream where that is not certain."""
        if isinstance(self.dataset, RegroupedDataset):
            return self.dataset._count_batches(self.num_workers)
        if self._progress.planned is not None:
            return self._progress.planned.steps()
        if isinstance(self.dataset, torch_data.IterableDataset):
            size = self.batch_size or 1
            return count_batches(self.dataset, size, drop_last=self.drop_last, workers=self.num_workers)
        return super().__len__()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next planned pass. Without this, each pass takes the next one.

        The call is passed on to a sampler or an iterable dataset that has a `set_epoch` of its own.
        """
        self._progress.set_epoch(epoch)
        if self._is_planned:
            return
        for sampler in (self.sampler, self.batch_sampler):
            set_epoch = getattr(sampler, "set_epoch", None)
            if set_epoch is not None:
                set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The epoch and the number of batches that the loop has received, as JSON values.

        It is the same on all ranks. After an error, such as a killed worker, it resumes with the batch that
        failed, unless the loop has received a later one. With `in_order=False` and several workers, a count
        does not say which batches were received, so saving in the middle of an epoch raises.
        """
        state = self._progress.state_dict()
        mid_epoch = self._progress.planned is not None and 0 < state["position"] < len(self)
        if mid_epoch and not self.in_order and self.num_workers > 1:
            raise ValueError("With in_order=False a count does not say which batches were received.")
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position. Without a plan, it starts the saved epoch again.

        Calling `set_epoch` with the state's own epoch keeps the position. A state is refused if the sizes, the
        options or the world size have changed, or if this version of NumPy would shuffle its epoch differently.
        """
        self._progress.load_state_dict(state)
        if not self._is_planned:
            warn_of_stock_order()

    @property
    def _is_planned(self) -> bool:
        return self._progress.planned is not None or isinstance(self.dataset, RegroupedDataset)

    def _start_planned(self, this_pass: Pass) -> Iterator[Tree]:
        if isinstance(self.dataset, RegroupedDataset):
            self.dataset._begin_pass(this_pass.share)
        elif self._progress.planned is not None:
            if this_pass.share.world_size > 1:
                refuse_gathered_evaluation()
            self._current_batches.draw = partial(self._progress.planned.draw_batches, this_pass)
        return self._torch_iterator()

    def _torch_iterator(self) -> Iterator[Tree]:
        if self._stream_epoch is not None:
            self._stream_epoch.publish(self._progress.stream_epoch)
        return super().__iter__()

    def _get_iterator(self) -> Any:
        """PyTorch's hook for making an iterator, private in 2.14: tests/loader/test_context.py."""
        batch_sampler = None if self._progress.planned is None else self._current_batches
        return torch_data.DataLoader._get_iterator(copy_for_iterator(self, batch_sampler, self._stream_epoch))


class _PlannedTorchIterator(Iterator[Tree]):
    """Counts the batches of PyTorch's iterator. It is no generator, since it must go on after a batch that raised."""

    _counter: BatchCounter

    def __init__(self, loader: DataLoader[Tree]) -> None:
        self._loader = loader
        self._batches: Iterator[Tree] | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Tree:
        if self._batches is None:
            self._counter = self._loader._progress.begin_pass(self._loader.__len__)
            self._batches = self._loader._start_planned(self._counter.this_pass.without_checks())
        with self._counter:
            return next(self._batches)


def _progress_of(dataset: object, batch_sampler: object, loading: LoadingSetup) -> Progress:
    if isinstance(batch_sampler, BatchSampler):
        return Progress(batch_sampler._schedule, planned=batch_sampler._schedule)
    if isinstance(dataset, RegroupedDataset):
        return dataset._progress  # A trainer is rebuilding a loader.
    if isinstance(dataset, torch_data.IterableDataset):
        return Progress(loading.schedule, stream=dataset)
    return Progress(loading.schedule)


def _default_seed(generator: torch.Generator | None, rank: int | None, world_size: int | None) -> int:
    """In one process, a generator's seed plans just as `seed=` would. Ranks often give theirs different ones."""
    if generator is None or RankSource(rank, world_size).find().world_size > 1:
        return 0
    return generator.initial_seed()
