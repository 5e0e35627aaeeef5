"""Paddle's DataLoader, for samples of any shape."""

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
from anybatch._loader import (
    BatchSampler,
    Collate,
    Progress,
    Request,
    Share,
    count_batches,
    is_configured,
    prepare_loading,
    suggests_option_names,
    wants_plan,
    warn_of_stock_order,
)
from anybatch._loader import Pass as PlannedPass
from anybatch._sizes import PROBED, DatasetCopy
from anybatch.paddle._fetch import Fetch, Turn
from anybatch.paddle._job import NumpyGenerator, paddle_job
from anybatch.paddle._pass import Engine, Pass

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from anybatch._plan import CostFunction, Multiples, Oversize, Sizes

_NOT_GIVEN: Any = ...
"""In place of the stock batch size of 1, which must not cap the batches of a budget."""

_HAS_READER_BUFFER_SIZE = "reader_buffer_size" in inspect.signature(paddle.io.DataLoader).parameters

_passes = count()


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

    An error in the dataset, the sampler or `collate_fn` is raised by the loop, in its turn, with or without
    workers. Batches with empty arrays, or none at all, arrive like any other.

    Args:
        layouts: A layout for some fields, by path, as in `Collate`. This option and the next four configure the
            loader's own collator, so they cannot go with `collate_fn`.
        fill: The fill for every field whose layout gives none.
        with_sizes: Yield `(batch, sizes)`, where `sizes` holds each sample's shape before padding.
        real: The key for a boolean `[B]` at the root of the batch, False on filler rows.
        skip_none: Leave out samples that are None, and log how many. A key stores that count in the batch.
        probe: How many samples the constructor reads from a copy of the dataset, to infer dtypes and empty
            shapes. If batches are shuffled, an error among them is raised at once. With 0 it reads none.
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
        max_shapes: Pad all batches to at most this many static shapes.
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
        feed_list: Sequence[Any] | None = None,
        places: Any = None,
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
        probe: int = PROBED,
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
        planned, stream = wants_plan(options), isinstance(dataset, paddle.io.IterableDataset)
        if planned and batch_sampler is not None:
            raise ValueError(
                "bucket, budget and sizes choose the batches, so they cannot go with batch_sampler. Leave that "
                "out: each rank gets its share without a DistributedBatchSampler, and weights=... draws by weight."
            )
        size = 1 if batch_size is _NOT_GIVEN else batch_size
        batching = planned or size is not None or batch_sampler is not None
        own = Collate(layouts, fill=fill, with_sizes=with_sizes, real=real, skip_none=skip_none)
        asked = is_configured(own, collate_fn)
        if collate_fn is None and batching:
            collate_fn = own
        elif collate_fn is None and asked:
            raise ValueError("With batch_size=None nothing is collated, so layouts and fill have no effect.")
        request = Request(
            options=options,
            batch_size=None if batch_size is _NOT_GIVEN else batch_size,
            shuffle=shuffle,
            drop_last=drop_last,
            stream=stream,
            probe=probe if batching else 0,
            num_workers=num_workers,
            find_job=paddle_job,
            generator=NumpyGenerator(),
        )
        with DatasetCopy(dataset) as copy:
            loading = prepare_loading(copy, collate_fn, request)
        collate_fn, self._regroup = loading.collator, loading.regroup
        if planned:
            batch_sampler, size, shuffle, drop_last = loading.sampler, 1, False, False
        if isinstance(batch_sampler, BatchSampler):
            self._progress = Progress(batch_sampler._schedule, batch_sampler._schedule)
        else:
            self._progress = Progress(loading.schedule, None, dataset if stream else None)
        if self._planned and in_auto_data_parallel_mode():
            raise ValueError(
                "Automatic data parallelism replaces the batch sampler, so batches cannot be planned. Leave out "
                "bucket, budget and sizes, or train with paddle.DataParallel, where each rank gets its share."
            )
        self._engine: Engine | None = None
        stock = feed_list, places, return_list, batch_sampler, size, shuffle, drop_last, collate_fn
        newer_arguments = {}
        if _HAS_READER_BUFFER_SIZE:
            newer_arguments["reader_buffer_size"] = reader_buffer_size
        super().__init__(
            dataset,
            *stock,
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

    def __iter__(self) -> Iterator[Any]:
        return self._progress.track(self._start, self.__len__) if self._planned else self._start()

    def __len__(self) -> int:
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
        if not self._planned and hasattr(self.batch_sampler, "set_epoch"):
            self.batch_sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The epoch and the batches that the loop has received, as JSON values. The same on all ranks."""
        return self._progress.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position. Only planned batches have one."""
        self._progress.load_state_dict(state)
        if not self._planned:
            warn_of_stock_order()

    @property
    def _planned(self) -> bool:
        return self._progress.planned is not None or self._regroup is not None

    def _start(self, planned: PlannedPass | None = None) -> Pass:
        dynamic = paddle.in_dynamic_mode()
        engine = self._engine
        if engine is None or not engine.reusable():
            fetch = Fetch(
                self.dataset,
                self.collate_fn,
                batched=self.auto_collate_batch,
                stream_batches=(self.batch_size, self.drop_last),
                regroup=self._regroup,
                worker_init_fn=self.worker_init_fn,
                queued=not (dynamic and self.places[0].is_cpu_place()),
                shared_memory=self.use_shared_memory,
                stream_epoch=self._progress.stream_epoch,
            )
            engine = Engine(vars(self) | {"_engine": None}, fetch)
            self._engine = engine if engine.persistent else None
        source: Iterable[Any] | Turn
        if self._regroup is not None or isinstance(self.dataset, paddle.io.IterableDataset):
            share = Share() if planned is None else planned.share
            source = Turn(next(_passes), share, self._progress.stream_epoch)
        elif planned is not None and self._progress.planned is not None:
            source = self._progress.planned.draw_batches(planned)
        else:
            source = self.batch_sampler if self.auto_collate_batch else range(len(self.dataset))
        named = not (dynamic or self.return_list)
        return Pass(engine, source, self.__len__, [each.name for each in self.feed_list] if named else None)
