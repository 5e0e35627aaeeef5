"""The public `DataLoader`: its options, its epochs and its state."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

import paddle

from anybatch._backends import in_auto_data_parallel_mode
from anybatch._collate import Layout
from anybatch._core import Tree
from anybatch._loader import (
    BatchCounter,
    BatchSampler,
    Collate,
    LoaderRequest,
    Pass,
    Progress,
    Share,
    count_batches,
    has_own_collator_options,
    prepare_loading,
    suggests_option_names,
    wants_plan,
    warn_of_stock_order,
)
from anybatch._sizes import PROBE_SAMPLE_COUNT, DatasetCopy
from anybatch.paddle._loader._fetch import BatchFetcher, StreamRequest
from anybatch.paddle._loader._iterator import InnerLoader, PassIterator
from anybatch.paddle._loader._job import NumpyGenerator, paddle_job

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from anybatch._plan import CostFunction, Multiples, Oversize, Sizes

_NOT_GIVEN: Any = ...
"""Stands for Paddle's default batch size of 1. Unlike a 1 that the user gives, it does not limit a budget's batches."""

_HAS_READER_BUFFER_SIZE = "reader_buffer_size" in inspect.signature(paddle.io.DataLoader).parameters

_pass_numbers = count()


def _with_installed_positions(init: Callable[..., None]) -> Callable[..., None]:
    """On a Paddle without `reader_buffer_size`, such as 2.6, the later arguments come one position earlier."""
    if _HAS_READER_BUFFER_SIZE:
        return init
    signature = inspect.signature(init)
    parameters = dict(signature.parameters)
    del parameters["reader_buffer_size"]
    older_signature = signature.replace(parameters=list(parameters.values()))

    @functools.wraps(init)
    def init_by_name(*args: object, **kwargs: object) -> None:
        init(**older_signature.bind(*args, **kwargs).arguments)

    vars(init_by_name)["__signature__"] = older_signature
    return init_by_name


class DataLoader(paddle.io.DataLoader):  # type: ignore[misc]
    """`paddle.io.DataLoader` for samples of any shape. Its batches hold tensors.

    The arguments up to `persistent_workers` are Paddle's own, with the meanings and positions that they have
    in the installed version. Older versions have no `reader_buffer_size`.

    Every array that Paddle can hold arrives as a tensor, also from kept lists and from your own `collate_fn`. On
    the CPU, tensors view the memory that the collator wrote. Tuples and dataclasses keep their types. Batches with
    empty arrays, or with none at all, arrive like any other.

    An error in the dataset, the sampler, `collate_fn` or `worker_init_fn` is raised by the loop, after the batches
    before it, with its own type and traceback. The iterator can then go on. A worker that dies ends the pass with
    a RuntimeError, and the next pass starts new workers. A `break` ends the workers too. Without workers, it
    waits up to five seconds for the sample that is being read.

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
            `np.random.seed`, as Paddle's own sampler does.
        rank: Which share of the batches this process gets. By default its rank in `paddle.distributed`.
        world_size: The number of shares. By default the job's. Pass 1 for a loader that one rank runs alone.

    Examples:
        >>> import numpy as np
        >>> from anybatch.paddle import DataLoader
        >>> samples = [{"boxes": np.ones((count, 4), "float32")} for count in (1, 3, 0, 0)]
        >>> [list(batch["boxes"].shape) for batch in DataLoader(samples, batch_size=2)]
        [[2, 3, 4], [2, 0, 4]]
    """

    @suggests_option_names
    @_with_installed_positions
    def __init__(
        self,
        dataset: Any,
        feed_list: Sequence[paddle.Tensor] | None = None,
        places: object = None,
        return_list: bool = True,
        batch_sampler: Iterable[Any] | None = None,
        batch_size: int | None = _NOT_GIVEN,
        shuffle: bool = False,
        drop_last: bool = False,
        collate_fn: Callable[[Any], Any] | None = None,
        num_workers: int = 0,
        use_buffer_reader: bool = True,
        reader_buffer_size: int = 2,
        prefetch_factor: int = 2,
        use_shared_memory: bool = True,
        timeout: int = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        persistent_workers: bool = False,
        *,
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
        if planned and batch_sampler is not None:
            raise ValueError(
                "bucket, budget and sizes choose the batches, so they cannot go with batch_sampler. Leave that "
                "out: each rank gets its share without a DistributedBatchSampler, and weights=... draws by weight."
            )
        makes_batches = planned or batch_size is not None or batch_sampler is not None
        own_collator = Collate(layouts, fill=fill, with_sizes=with_sizes, real=real, skip_none=skip_none)
        has_collator_options = has_own_collator_options(own_collator, collate_fn)
        if has_collator_options and not makes_batches:
            raise ValueError("With batch_size=None nothing is collated, so layouts and fill have no effect.")
        if collate_fn is None and makes_batches:
            collate_fn = own_collator
        request = LoaderRequest(
            options=options,
            batch_size=None if batch_size is _NOT_GIVEN else batch_size,
            shuffle=shuffle,
            drop_last=drop_last,
            stream=isinstance(dataset, paddle.io.IterableDataset),
            probe=probe if makes_batches else 0,
            num_workers=num_workers,
            find_job=paddle_job,
            generator=NumpyGenerator(),
        )
        with DatasetCopy(dataset) as copy:
            loading = prepare_loading(copy, collate_fn, request)

        if planned:
            # The plan has taken these over, and Paddle wants them at their defaults.
            batch_size, shuffle, drop_last = 1, False, False
            batch_sampler = loading.sampler
        elif batch_size is _NOT_GIVEN:
            batch_size = 1
        self._regroup = loading.regroup
        if isinstance(batch_sampler, BatchSampler):
            self._progress = Progress(batch_sampler._schedule, planned=batch_sampler._schedule)
        else:
            self._progress = Progress(loading.schedule, stream=dataset if request.stream else None)
        if self._is_planned and in_auto_data_parallel_mode():
            raise ValueError(
                "Automatic data parallelism replaces the batch sampler, so batches cannot be planned. Leave out "
                "bucket, budget and sizes, or train with paddle.DataParallel, where each rank gets its share."
            )
        self._persistent_inner: InnerLoader | None = None
        newer_arguments = {}
        if _HAS_READER_BUFFER_SIZE:
            newer_arguments["reader_buffer_size"] = reader_buffer_size
        super().__init__(
            dataset,
            feed_list=feed_list,
            places=places,
            return_list=return_list,
            batch_sampler=batch_sampler,
            batch_size=batch_size,
            shuffle=shuffle,
            drop_last=drop_last,
            collate_fn=loading.collator,
            num_workers=num_workers,
            use_buffer_reader=use_buffer_reader,
            prefetch_factor=prefetch_factor,
            use_shared_memory=use_shared_memory,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            persistent_workers=persistent_workers,
            **newer_arguments,
        )
        if len(self.places) > 1:
            raise ValueError("A loader feeds one device: places=places[0]. Start a process for each other.")

    def __iter__(self) -> Iterator[Tree]:
        if self._is_planned:
            return _PlannedPaddleIterator(self)
        return self._start(None)

    def __len__(self) -> int:
        """The number of batches in an epoch. Raises TypeError for a stream where that is not certain."""
        # For a stream, Paddle's ValueError would stop `list(loader)`, which asks for a length first.
        if self._regroup is not None:
            world_size = self._progress.schedule.ranks.find().world_size
            return self._regroup.length(self.dataset, world_size=world_size, workers=self.num_workers)
        if isinstance(self.dataset, paddle.io.IterableDataset):
            size = self.batch_size if self.auto_collate_batch else 1
            return count_batches(self.dataset, size, drop_last=self.drop_last, workers=self.num_workers)
        return int(super().__len__())

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next planned pass, of a `DistributedBatchSampler`, or of a streaming dataset."""
        self._progress.set_epoch(epoch)
        if not self._is_planned and hasattr(self.batch_sampler, "set_epoch"):
            self.batch_sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The epoch and the number of batches that the loop has received, as JSON values, alike on all ranks."""
        return self._progress.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position. Without a plan, it starts the saved epoch again."""
        self._progress.load_state_dict(state)
        if not self._is_planned:
            warn_of_stock_order()

    @property
    def _is_planned(self) -> bool:
        return self._progress.planned is not None or self._regroup is not None

    def _start(self, planned_pass: Pass | None) -> PassIterator:
        inner = self._inner_loader()
        requests = self._requests(planned_pass)
        feed_names = None
        if not paddle.in_dynamic_mode() and not self.return_list:
            feed_names = [variable.name for variable in self.feed_list]
        return PassIterator(inner, requests, self.__len__, feed_names)

    def _inner_loader(self) -> InnerLoader:
        """The one whose workers have persisted from the last pass, or else a new one."""
        if self._persistent_inner is not None and self._persistent_inner.is_reusable():
            return self._persistent_inner
        makes_cpu_tensors = paddle.in_dynamic_mode() and self.places[0].is_cpu_place()
        fetcher = BatchFetcher(
            self.dataset,
            self.collate_fn,
            makes_batches=self.auto_collate_batch,
            batch_size=self.batch_size,
            drop_last=self.drop_last,
            regroup=self._regroup,
            worker_init_fn=self.worker_init_fn,
            uses_queue=not makes_cpu_tensors,
            uses_shared_memory=self.use_shared_memory,
            stream_epoch=self._progress.stream_epoch,
        )
        inner = InnerLoader(vars(self) | {"_persistent_inner": None}, fetcher)
        self._persistent_inner = inner if inner.is_persistent else None
        return inner

    def _requests(self, planned_pass: Pass | None) -> Iterable[object] | StreamRequest:
        """What the fetcher is asked for in this pass."""
        if self._regroup is not None or isinstance(self.dataset, paddle.io.IterableDataset):
            share = Share() if planned_pass is None else planned_pass.share
            return StreamRequest(next(_pass_numbers), share, self._progress.stream_epoch)
        if planned_pass is not None and self._progress.planned is not None:
            return self._progress.planned.draw_batches(planned_pass)
        if not self.auto_collate_batch:
            return range(len(self.dataset))
        batch_sampler: Iterable[object] = self.batch_sampler
        return batch_sampler


class _PlannedPaddleIterator(Iterator[Tree]):
    """Counts the batches of a pass. It is no generator, since it must go on after a batch that raised."""

    _counter: BatchCounter

    def __init__(self, loader: DataLoader) -> None:
        self._loader = loader
        self._batches: PassIterator | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Tree:
        if self._batches is None:
            self._counter = self._loader._progress.begin_pass(self._loader.__len__)
            self._batches = self._loader._start(self._counter.this_pass.without_checks())
        with self._counter:
            return next(self._batches)
