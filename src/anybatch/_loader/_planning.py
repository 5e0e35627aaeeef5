"""From a dataset and a loader's options to a schedule and the collator that matches it, in any framework."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anybatch._collate import Pack, Pad, refuse_table
from anybatch._core import BatchError, BatchWarning, PathSpec, format_path
from anybatch._loader._arguments import any_may_meet, given_options, wants_plan
from anybatch._loader._collate_fn import Collate
from anybatch._loader._fitting import find_multiples, fit_collator, link_field, match_fields
from anybatch._loader._pack_advice import no_packed_field
from anybatch._loader._ranks import FindJob, RankSource, torch_job
from anybatch._loader._regroup import Regroup
from anybatch._loader._sampler import BatchSampler
from anybatch._loader._schedule import PlannedSchedule, Schedule
from anybatch._loader._seeds import Generator
from anybatch._loader._streams import has_length
from anybatch._plan import ShortBatches, check_integer, fit_short_batches, read_table
from anybatch._sizes import PROBED, READ_IT_HERE, DatasetCopy, Reader, SizesChange, load_sizes, probe

CollateFn = Callable[[Any], Any]


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a loader has been asked for, apart from its dataset and its collator."""

    options: Mapping[str, Any]
    """A `Planning`. None stands for an option that was not given."""
    batch_size: int | None
    """None if the user gave none, so that a budget alone decides."""
    shuffle: bool = False
    drop_last: bool = False
    stream: bool = False
    """Whether the dataset is to be iterated, not indexed."""
    probe: int = PROBED
    """With 0, no sample is read if sizes are given and no layout has to be fitted to them."""
    num_workers: int = 0
    """Processes to use, should every sample have to be loaded."""
    bucket_by: Sequence[PathSpec] = ()
    find_job: FindJob = torch_job
    generator: Generator | None = None
    """What shuffles where no seed is given. Without one that seed is 0."""
    counting_seed: int = 0
    """The seed that then fixes the number of steps."""
    fillers: bool = True
    """Whether short batches get filler rows. If not, their shapes count towards `max_shapes`."""
    one_shape_a_step: bool = False
    """Whether the ranks run one program, whose arrays have the same shapes on all of them."""


@dataclass(frozen=True)
class Loading:
    """How to load: by a `sampler` of index batches, by a `regroup` of loaded samples, or in the stock order."""

    collator: Any
    schedule: Schedule
    sampler: BatchSampler | None = None
    regroup: Regroup | None = None
    short_batches: ShortBatches | None = None
    """How `max_shapes` was kept without filler rows, if it had to be."""


def prepare_loading(copy: DatasetCopy, collate_fn: CollateFn | None, request: Request) -> Loading:
    """Probe the dataset for a collator of ours, and plan if the options ask for that."""
    check_integer("probe", request.probe, 0)
    refuse_table(copy.dataset)
    if isinstance(collate_fn, Collate) and not request.stream:
        mixed = any_may_meet(request.options, batch_size=request.batch_size, shuffle=request.shuffle)
        collate_fn = probe(copy, collate_fn, count=request.probe, mixed=mixed)
    elif request.probe not in (0, PROBED):
        raise ValueError("probe teaches anybatch's own collator about a dataset with indices. Leave it out.")

    if not wants_plan(request.options):
        return Loading(collate_fn, Schedule(RankSource(None, 1, request.find_job)))
    if isinstance(collate_fn, Collate):
        return plan_loading(copy, collate_fn, request)
    if request.options.get("max_shapes") is not None:
        raise ValueError(
            "max_shapes needs a collator that can be given the shapes, which a function cannot. Pass "
            "anybatch.Collate(...) as collate_fn. Or plan apart, and pad to sampler.shapes in your function. "
            "SIZES are then those after the dataset's transforms:\n"
            "  batch_sampler=ab.BatchSampler(SIZES, batch_size=BATCH_SIZE, max_shapes=MAX_SHAPES)"
        )
    loading = plan_loading(copy, Collate(), request)
    return Loading(collate_fn, loading.schedule, loading.sampler, loading.regroup)


def plan_loading(copy: DatasetCopy, collator: Collate, request: Request) -> Loading:
    """Find the sizes, plan, and fit the collator's layouts to the plan."""
    counted = [name for name in ("budget", "max_shapes", "pack") if request.options.get(name) is not None]
    if collator._rules.flattens and counted:
        raise ValueError(
            f"{counted[0]} counts the dataset's items, and under Flatten() each is several samples. Use batch_size."
        )
    planning = _Planning(copy, collator, request)
    if request.stream:
        return planning.for_stream()
    return planning.for_indices()


class _Planning:
    """`options` are those of a `BatchSampler`, less its sizes and ranks."""

    def __init__(self, copy: DatasetCopy, collator: Collate, request: Request) -> None:
        self.copy, self.collator, self.request = copy, collator, request
        options = given_options(request.options)
        options.pop("bucket", None)
        self.sizes = options.pop("sizes", None)
        self.buffer_size = options.pop("buffer_size", None)
        self.rank, self.world_size = options.pop("rank", None), options.pop("world_size", None)

        self.generator = None
        if "seed" not in options:
            options["seed"] = request.counting_seed
            self.generator = request.generator if request.shuffle else None
        batch_size = request.batch_size
        if batch_size is None and not options.keys() & {"budget", "pack"}:
            batch_size = 1
        self.options: dict[str, Any] = options | {
            "batch_size": batch_size,
            "shuffle": request.shuffle,
            "drop_last": request.drop_last,
        }

    def for_stream(self) -> Loading:
        if self.sizes is not None:
            raise ValueError(
                "sizes needs a dataset with indices. A stream is grouped as it is read: bucket=True"
            )
        if self.rank or self.world_size not in (None, 1):
            raise ValueError(
                "The dataset is a stream, so rank and world_size cannot be planned. Share it out in the dataset."
            )
        regroup = Regroup(self.collator, self.options, self.buffer_size, bucket_by=self.request.bucket_by)
        uneven = None
        if not regroup.counted:
            uneven = {
                name: repr(self.options.get(name)) for name in ("batch_size", "budget", "pack", "shuffle")
            }
        schedule = Schedule(
            self._ranks(),
            seed=regroup.options.seed,
            generator=self.generator,
            uneven=uneven,
            finite=has_length(self.copy.dataset),
        )
        return Loading(regroup.collator, schedule, regroup=regroup)

    def for_indices(self) -> Loading:
        options, ranks = self.options, self._ranks()
        if self.sizes is not None:
            self._read_given_sizes()
        reader = self._reader()
        if reader is None:
            sampler = self._sampler(ranks)
            return Loading(self.collator, sampler._schedule, sampler)

        only = Pack if "pack" in options else Pad if "max_shapes" in options else None
        if only is Pack and not reader.probed.choose(only=Pack):
            raise no_packed_field(reader.probed)
        if only is Pad and reader.all_kept:
            raise ValueError("max_shapes pads to static shapes, but the layouts keep every array as it is.")
        if self.sizes is None:
            try:
                minor = only is not None or "cost" in options
                survey, fields = reader.find(self.request.num_workers, minor=minor, only=only)
            except SizesChange as change:
                return self._after_loading(ranks, reader.count, change)
            self.sizes = survey.sizes(fields)
            schema, columns = read_table(self.sizes)
            links = [link_field(survey, format_path(path), path, axes) for path, axes in fields.items()]
        else:
            survey = reader.probed
            schema, columns = read_table(self.sizes)
            links = match_fields(survey, schema, columns[:, reader.indices])
        if "pack" in options and options["batch_size"] is None:
            rows = [link.layout.rows for link in links if isinstance(link.layout, Pack)]
            options["batch_size"] = rows[0] if rows else None

        multiples = find_multiples(schema, columns, links, survey, options.pop("multiple_of", 1))
        by_field = {field.name: multiples[field.axes].tolist() for field in schema.fields}
        if (multiples > 1).any():
            options["multiple_of"] = by_field if schema.named else by_field[None]
        sampler, collator, short = self._sampler(ranks), self.collator, None
        if "max_shapes" in options and not (self.request.fillers or self.request.drop_last):
            short = fit_short_batches(sampler._planner)
            if short.options != sampler._planner.options:
                options |= {"max_shapes": short.options.max_shapes, "batch_size": short.options.batch_size}
                sampler = self._sampler(ranks)
        if not reader.all_kept:
            collator = fit_collator(collator, sampler, links, by_field, survey)
        return Loading(collator, sampler._schedule, sampler, short_batches=short)

    def _ranks(self) -> RankSource:
        return RankSource(self.rank, self.world_size, self.request.find_job)

    def _read_given_sizes(self) -> None:
        if isinstance(self.sizes, (str, os.PathLike)):
            self.sizes = load_sizes(self.sizes)
        rows, dataset = read_table(self.sizes)[1].shape[1], self.copy.dataset
        if hasattr(dataset, "__len__") and rows != len(dataset):
            raise BatchError(
                f"sizes has {rows:,} rows, but the dataset has {len(dataset):,} samples. For a "
                "subset take its rows, or find them again, with the loader's layouts if it has any:\n"
                "  sizes=ab.find_sizes(dataset)"
            )

    def _reader(self) -> Reader | None:
        """None if the plan can do without reading a sample, and either may not or cannot read one."""
        if self.sizes is None:
            return Reader(self.copy, self.collator)
        fitted = sorted(self.options.keys() & {"multiple_of", "max_shapes", "pack"})
        if not fitted and not self.request.probe:
            return None
        try:
            return Reader(self.copy, self.collator)
        except (BatchError, TypeError) as error:
            # If the dataset is at fault, and not just unreadable outside a worker, loading will say so.
            if not fitted:
                return None
            if isinstance(error, TypeError):
                raise
            raise BatchError(
                f"{fitted[0]} is fitted to a few samples, which could not be read from a copy of the dataset. "
                f"{str(error).splitlines()[0]}\n"
                "Open connections and start threads on first use, not in the dataset's constructor. Or have "
                f"the dataset itself read:\n  {READ_IT_HERE}"
            ) from error

    def _sampler(self, ranks: RankSource) -> BatchSampler:
        if self.buffer_size is not None:
            raise ValueError(
                "buffer_size is for a stream, or for sizes that change on every read. These batches are "
                "planned from a table of sizes, so leave it out."
            )
        sampler = BatchSampler(self.sizes, **self.options, rank=0, world_size=1)
        dataset = self.copy.dataset if hasattr(self.copy.dataset, "__len__") else None
        sampler._schedule = PlannedSchedule(
            sampler._planner, ranks, generator=self.generator, dataset=dataset
        )
        return sampler

    def _after_loading(self, ranks: RankSource, count: int, change: SizesChange) -> Loading:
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
        return Loading(regroup.collator, schedule, regroup=regroup)
