"""From a dataset and a loader's options to a way of loading and the collator that matches it, in any framework.

There are three ways of loading:

    no planning option                     the framework's own order
    sizes that are known, or can be found  a `BatchSampler` plans batches of indices
    a stream, or sizes that change         a `Regroup` groups the samples after they are loaded

    >>> import numpy as np
    >>> dataset = [np.ones(length, np.float32) for length in (5, 90, 6, 91)]
    >>> request = LoaderRequest(options={"bucket": True, "multiple_of": 8}, batch_size=2)
    >>> with DatasetCopy(dataset) as copy:
    ...     loading = prepare_loading(copy, Collate(), request)
    >>> [loading.collator([dataset[index] for index in batch]).shape for batch in loading.sampler]
    [(2, 96), (2, 8)]
"""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass, replace
from typing import Any

from anybatch._collate import Layout, Pack, Pad, refuse_table
from anybatch._core import BatchError, BatchWarning
from anybatch._loader._caller import CollateFn
from anybatch._loader._collate_fn import Collate
from anybatch._loader._epochs import PlannedSchedule, RandomSource, Schedule
from anybatch._loader._fitting import fit_collator, no_packed_field
from anybatch._loader._options import LoaderRequest, given_options, wants_plan
from anybatch._loader._planned_fields import PlannedField, fields_by_path, find_multiples, match_fields
from anybatch._loader._ranks import RankSource
from anybatch._loader._regroup import Regroup
from anybatch._loader._sampler import BatchSampler
from anybatch._loader._streams import has_length
from anybatch._plan import ShortBatches, check_integer, fit_short_batches, read_size_table
from anybatch._sizes import (
    PROBE_SAMPLE_COUNT,
    READ_IN_PROCESS,
    DatasetCopy,
    SizeFinder,
    SizesChangeError,
    load_sizes,
    read_hints,
)


@dataclass(frozen=True)
class LoadingSetup:
    """How to load: by a `sampler`, by a `regroup`, or with neither in the framework's own order."""

    collator: Any
    """Our collator, fitted to the plan. A `collate_fn` of the user's, or None, comes back as it was given."""
    schedule: Schedule
    sampler: BatchSampler | None = None
    regroup: Regroup | None = None
    short_batches: ShortBatches | None = None
    """How `max_shapes` was kept without filler rows, if it had to be."""


def prepare_loading(copy: DatasetCopy, collate_fn: CollateFn | None, request: LoaderRequest) -> LoadingSetup:
    """Probe the dataset for a collator of ours, and plan if the options ask for that."""
    check_integer("probe", request.probe, 0)
    refuse_table(copy.dataset)
    if isinstance(collate_fn, Collate) and not request.stream:
        collate_fn = probe_dataset(copy, collate_fn, count=request.probe, mixed=request.any_two_may_meet)
    elif request.probe not in (0, PROBE_SAMPLE_COUNT):
        raise ValueError("probe teaches anybatch's own collator about a dataset with indices. Leave it out.")

    if not wants_plan(request.options):
        return LoadingSetup(collate_fn, Schedule(RankSource(None, 1, request.find_job)))
    if isinstance(collate_fn, Collate):
        return plan_loading(copy, collate_fn, request)
    if request.options.get("max_shapes") is not None:
        raise ValueError(
            "max_shapes needs a collator that can be given the shapes, which a function cannot. Pass "
            "anybatch.Collate(...) as collate_fn. Or plan apart, and pad to sampler.shapes in your function. "
            "SIZES are then those after the dataset's transforms:\n"
            "  batch_sampler=ab.BatchSampler(SIZES, batch_size=BATCH_SIZE, max_shapes=MAX_SHAPES)"
        )
    return replace(plan_loading(copy, Collate(), request), collator=collate_fn)


def probe_dataset(
    copy: DatasetCopy, collator: Collate, *, count: int = PROBE_SAMPLE_COUNT, mixed: bool = False
) -> Collate:
    """A collator that knows the dtypes and empty shapes of `count` samples of a dataset with indices.

    `mixed` says that any two samples may share a batch, so an error in batching these is raised now.
    If no sample can be read, the collator asks for `dtype=` where it would have needed a sample.
    """
    if not count or not hasattr(copy.dataset, "__len__"):
        return collator
    hints = read_hints(copy, collator, count, mixed)
    if hints is None:
        return replace(collator, _probe_failed=True)
    return replace(collator, _hints=hints)


def plan_loading(copy: DatasetCopy, collator: Collate, request: LoaderRequest) -> LoadingSetup:
    """Find the sizes, plan, and fit the collator's layouts to the plan."""
    for name in ("budget", "max_shapes", "pack"):
        if collator._rules.flattens and request.options.get(name) is not None:
            raise ValueError(
                f"{name} counts the dataset's items, and under Flatten() each is several samples. Use batch_size."
            )
    builder = _LoadingBuilder(copy, collator, request)
    if request.stream:
        return builder.for_stream()
    return builder.for_indexed_dataset()


class _LoadingBuilder:
    """Completes the user's options step by step. `options` are a `BatchSampler`'s, less its sizes and ranks."""

    def __init__(self, copy: DatasetCopy, collator: Collate, request: LoaderRequest) -> None:
        self.copy = copy
        self.collator = collator
        self.request = request

        options = given_options(request.options)
        options.pop("bucket", None)
        self.sizes = options.pop("sizes", None)
        self.buffer_size = options.pop("buffer_size", None)
        self.rank = options.pop("rank", None)
        self.world_size = options.pop("world_size", None)

        self.generator: RandomSource | None = None
        if "seed" not in options:
            options["seed"] = request.default_seed
            if request.shuffle:
                self.generator = request.generator
        batch_size = request.batch_size
        if batch_size is None and "budget" not in options and "pack" not in options:
            batch_size = 1
        options.update(batch_size=batch_size, shuffle=request.shuffle, drop_last=request.drop_last)
        self.options = options

    def for_stream(self) -> LoadingSetup:
        if self.sizes is not None:
            raise ValueError(
                "sizes needs a dataset with indices. A stream is grouped as it is read: bucket=True"
            )
        if self.rank or self.world_size not in (None, 1):
            raise ValueError(
                "The dataset is a stream, so rank and world_size cannot be planned. Share it out in the dataset."
            )
        regroup = Regroup(self.collator, self.options, self.buffer_size, bucket_by=self.request.bucket_by)
        uneven_stream = None
        if not regroup.has_fixed_batch_size:
            compared = ("batch_size", "budget", "pack", "shuffle")
            uneven_stream = {name: repr(self.options.get(name)) for name in compared}
        schedule = Schedule(
            self._ranks(),
            seed=regroup.options.seed,
            generator=self.generator,
            uneven_stream=uneven_stream,
            finite=has_length(self.copy.dataset),
        )
        return LoadingSetup(regroup.collator, schedule, regroup=regroup)

    def for_indexed_dataset(self) -> LoadingSetup:
        ranks = self._ranks()
        if self.sizes is not None:
            self._read_given_sizes()
        reader = self._reader()
        if reader is None:
            sampler = self._sampler(ranks)
            return LoadingSetup(self.collator, sampler._schedule, sampler)

        planned_layout = self._planned_layout(reader)
        if self.sizes is not None:
            survey = reader.probed
            schema, columns = read_size_table(self.sizes)
            fields = match_fields(survey, schema, columns[:, reader.indices])
        else:
            # Rows, static shapes and a cost function depend on small fields too.
            minor = planned_layout is not None or "cost" in self.options
            try:
                survey, axes_by_path = reader.find(self.request.num_workers, minor=minor, only=planned_layout)
            except SizesChangeError as change:
                return self._for_changing_sizes(ranks, reader.count, change)
            self.sizes = survey.sizes(axes_by_path)
            schema, columns = read_size_table(self.sizes)
            fields = fields_by_path(survey, axes_by_path)

        self._take_rows_from_layouts(fields)
        multiples = find_multiples(schema, columns, fields, survey, self.options.pop("multiple_of", 1))
        multiples_by_name = {entry.name: multiples[entry.axes].tolist() for entry in schema.fields}
        if (multiples > 1).any():
            self.options["multiple_of"] = multiples_by_name if schema.named else multiples_by_name[None]

        sampler, short_batches = self._sampler_within_max_shapes(ranks)
        collator = self.collator
        if not reader.all_kept:
            collator = fit_collator(collator, sampler, fields, multiples_by_name, survey)
        return LoadingSetup(collator, sampler._schedule, sampler, short_batches=short_batches)

    def _for_changing_sizes(self, ranks: RankSource, count: int, change: SizesChangeError) -> LoadingSetup:
        regroup = Regroup(
            self.collator,
            self.options,
            self.buffer_size,
            count=count,
            reason=str(change),
            bucket_by=self.request.bucket_by,
        )
        regroup.check_ranks(ranks.find().world_size)
        message = f"{change}. Samples are grouped after loading instead, a buffer at a time."
        warnings.warn(message, BatchWarning, stacklevel=7)
        assert regroup.planner is not None
        schedule = PlannedSchedule(
            regroup.planner, ranks, generator=self.generator, dataset=self.copy.dataset
        )
        return LoadingSetup(regroup.collator, schedule, regroup=regroup)

    def _ranks(self) -> RankSource:
        return RankSource(self.rank, self.world_size, self.request.find_job)

    def _read_given_sizes(self) -> None:
        if isinstance(self.sizes, (str, os.PathLike)):
            self.sizes = load_sizes(self.sizes)
        _, columns = read_size_table(self.sizes)
        rows = columns.shape[1]
        dataset = self.copy.dataset
        if hasattr(dataset, "__len__") and rows != len(dataset):
            raise BatchError(
                f"sizes has {rows:,} rows, but the dataset has {len(dataset):,} samples. For a "
                "subset take its rows, or find them again, with the loader's layouts if it has any:\n"
                "  sizes=ab.find_sizes(dataset)"
            )

    def _reader(self) -> SizeFinder | None:
        """None if the plan needs no sample, and either `probe=0` forbids reading one or none can be read."""
        if self.sizes is None:
            return SizeFinder(self.copy, self.collator)
        options_needing_samples = sorted(self.options.keys() & {"multiple_of", "max_shapes", "pack"})
        if not options_needing_samples and not self.request.probe:
            return None
        try:
            return SizeFinder(self.copy, self.collator)
        except (BatchError, TypeError) as error:
            # If the dataset is broken, and not just unreadable outside a worker, loading it will raise.
            if not options_needing_samples:
                return None
            if isinstance(error, TypeError):
                raise
            raise BatchError(
                f"{options_needing_samples[0]} is fitted to a few samples, which could not be read from a copy of "
                f"the dataset. {str(error).splitlines()[0]}\n"
                "Open connections and start threads on first use, not in the dataset's constructor. Or have "
                f"the dataset itself read:\n  {READ_IN_PROCESS}"
            ) from error

    def _planned_layout(self, reader: SizeFinder) -> type[Layout] | None:
        """The only kind of field that these options can plan over. None if they can plan over any."""
        if "pack" in self.options:
            if not reader.probed.choose(only=Pack):
                raise no_packed_field(reader.probed)
            return Pack
        if "max_shapes" in self.options:
            if reader.all_kept:
                raise ValueError(
                    "max_shapes pads to static shapes, but the layouts keep every array as it is."
                )
            return Pad
        return None

    def _take_rows_from_layouts(self, fields: list[PlannedField]) -> None:
        """With `pack` and no `batch_size`, the first packed field's `Pack(rows=...)` stands for it."""
        if "pack" not in self.options or self.options["batch_size"] is not None:
            return
        for field in fields:
            if isinstance(field.layout, Pack):
                self.options["batch_size"] = field.layout.rows
                return

    def _sampler_within_max_shapes(self, ranks: RankSource) -> tuple[BatchSampler, ShortBatches | None]:
        """Without filler rows a short batch has a shape of its own, for which the plan must leave room."""
        sampler = self._sampler(ranks)
        if "max_shapes" not in self.options or self.request.fillers or self.request.drop_last:
            return sampler, None
        short_batches = fit_short_batches(sampler._planner)
        fitted = short_batches.options
        if fitted != sampler._planner.options:
            self.options.update(max_shapes=fitted.max_shapes, batch_size=fitted.batch_size)
            sampler = self._sampler(ranks)
        return sampler, short_batches

    def _sampler(self, ranks: RankSource) -> BatchSampler:
        if self.buffer_size is not None:
            raise ValueError(
                "buffer_size is for a stream, or for sizes that change on every read. These batches are "
                "planned from a table of sizes, so leave it out."
            )
        sampler = BatchSampler(self.sizes, **self.options, rank=0, world_size=1)
        # The public constructor knows only PyTorch's ranks, and takes no generator.
        dataset = self.copy.dataset if hasattr(self.copy.dataset, "__len__") else None
        sampler._schedule = PlannedSchedule(
            sampler._planner, ranks, generator=self.generator, dataset=dataset
        )
        return sampler
