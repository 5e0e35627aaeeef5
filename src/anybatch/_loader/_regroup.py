"""Grouping samples after they are loaded: for streams, and for sizes that change on every read.

No plan can be made from sizes that are not known yet. So each worker fills a buffer with loaded samples, and
batches those of similar size:

    >>> import numpy as np
    >>> stream = (np.ones(length, np.float32) for length in (5, 90, 6, 91))
    >>> regroup = Regroup(Collate(), {"batch_size": 2, "shuffle": False}, buffer_size=4)
    >>> sorted(sorted(fetched.indices) for fetched in regroup.from_stream(stream, Share()))
    [[0, 2], [1, 3]]

A dataset with indices is first divided among the ranks and workers in random batches. With a fixed batch size, a
buffer of those is regrouped into the same number of batches. `len` is then exact, and all ranks keep in step.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from anybatch._collate import Pack
from anybatch._core import BatchError, Path, PathSpec, Tree, first_few, format_path, parse_path
from anybatch._loader._caller import Fetched
from anybatch._loader._collate_fn import Collate
from anybatch._loader._epochs import Share
from anybatch._loader._fitting import no_packed_field
from anybatch._loader._planned_fields import fields_by_path
from anybatch._loader._streams import count_batches
from anybatch._plan import Planner, PlanOptions, StreamBuckets, check_integer, stack_sizes
from anybatch._sizes import (
    Axes,
    MapDataset,
    MeasuredField,
    ShapeSurvey,
    measure_sample,
    planned_size,
    read_batch,
)

# By default a buffer is full at this many samples or elements, but never with fewer than this many batches.
_BUFFER_SAMPLES = 1024
_BUFFER_ELEMENTS = 1 << 28
_BUFFER_BATCHES = 4

_LARGEST_SIZES = "the largest size that each sample can have after its transforms:\n  sizes=LARGEST_SIZES"


@dataclass(frozen=True, slots=True)
class _LoadedSample:
    index: Hashable
    sample: Tree
    fields: dict[Path, MeasuredField]

    def count_elements(self) -> int:
        return sum(prod(field.shape) for field in self.fields.values())


class Regroup:
    """Yields batches of samples that are ready for `collator`. It is pickled, and runs in each worker.

    Args:
        options: Those of a `BatchSampler`, less its sizes and ranks.
        count: The length of a dataset with indices.
        reason: Why samples are grouped after loading, for errors to say.
        bucket_by: The fields to group by, in place of all large ones.

    Attributes:
        planner: Divides a dataset with indices among the ranks. None for a stream.
    """

    def __init__(
        self,
        collator: Collate,
        options: Mapping[str, Any],
        buffer_size: int | None,
        *,
        count: int | None = None,
        reason: str = "The dataset is a stream",
        bucket_by: Sequence[PathSpec] = (),
    ) -> None:
        _refuse_options_that_need_sizes(options, reason, has_indices=bool(count))
        plan_options = dict(options)
        weights = plan_options.pop("weights", None)
        self.options = PlanOptions(**plan_options)
        if buffer_size is not None:
            buffer_size = check_integer("buffer_size", buffer_size, self.options.batch_size or 1)
        self.buffer_size = buffer_size
        self.collator = collator
        if self.options.pack is not None:
            self.collator = self._with_rows(collator)
        self.planner: Planner | None = None
        if count:
            self.planner = self._random_planner(count, weights)
        self._reason = reason
        self._bucket_by = bucket_by

    @property
    def has_fixed_batch_size(self) -> bool:
        """If not, the number of batches depends on the samples' sizes."""
        return self.options.budget is None and self.options.pack is None and self.options.mixing != 0

    def check_ranks(self, world_size: int) -> None:
        if self.planner is not None and not self.has_fixed_batch_size and world_size > 1:
            raise ValueError(
                f"{self._reason}, so the ranks would take different numbers of steps and wait for each other "
                f"for ever. Use batch_size with bucket=True, or give {_LARGEST_SIZES}"
            )

    def length(self, dataset: object, *, world_size: int, workers: int = 0) -> int:
        """The number of batches. Raises TypeError where that is not certain."""
        if not self.has_fixed_batch_size:
            raise TypeError(f"{self._reason}, so the number of batches is not known beforehand.")
        if self.planner is not None:
            return self.planner.steps(world_size)
        batch_size = self.options.batch_size or 1
        return count_batches(dataset, batch_size, drop_last=self.options.drop_last, workers=workers)

    def from_stream(self, samples: Iterable[Tree], share: Share, *, full: bool = True) -> Iterator[Fetched]:
        """The batches of one worker's stream. The indices are positions in it.

        With `full` and a fixed batch size, only the last batch is short. Without, short ones may come at any time.
        """
        loaded = (self._measure(position, sample) for position, sample in enumerate(samples))
        buffer_multiple = 1
        if full and self.has_fixed_batch_size:
            buffer_multiple = self.options.batch_size or 1
        return self._bucket(loaded, share, buffer_multiple)

    def from_dataset(
        self, dataset: MapDataset, share: Share, *, worker: int = 0, workers: int = 1
    ) -> Iterator[Fetched]:
        """One worker's part of this rank's batches."""
        assert self.planner is not None
        plan = self.planner.plan(share.epoch, share.world_size, share.seed)
        steps = range(worker, len(plan.slots), workers)
        batches = (self._load(dataset, plan.indices(step, share.rank)) for step in steps)
        if not self.has_fixed_batch_size:
            yield from self._bucket(chain.from_iterable(batches), share, buffer_multiple=1)
            return

        rng = np.random.default_rng([share.seed, share.epoch, worker])
        buffer: list[_LoadedSample] = []
        batch_count = 0
        elements = 0
        for batch in batches:
            buffer += batch
            batch_count += 1
            elements += sum(loaded.count_elements() for loaded in batch)
            if self._is_full(len(buffer), elements):
                yield from self._regroup(buffer, batch_count, rng)
                buffer = []
                batch_count = 0
                elements = 0
        if buffer:
            yield from self._regroup(buffer, batch_count, rng)

    def _random_planner(self, count: int, weights: ArrayLike | None) -> Planner:
        """A planner that takes all samples for equal, so that its batches are random."""
        options = PlanOptions(
            batch_size=self.options.batch_size if self.has_fixed_batch_size else 1,
            mixing=1,
            shuffle=self.options.shuffle,
            drop_last=self.options.drop_last,
            seed=self.options.seed,
        )
        return Planner(np.ones(count, np.uint8), options, weights)

    def _with_rows(self, collator: Collate) -> Collate:
        """The collator with the length and the number of rows in each `Pack` layout."""
        layouts = dict(collator.layouts or {})
        packed = {spec: layout for spec, layout in layouts.items() if isinstance(layout, Pack)}
        if not packed:
            raise no_packed_field()
        truncate = self.options.oversize == "truncate"
        for spec, layout in packed.items():
            capacity = self.options.pack
            if isinstance(capacity, Mapping):
                capacity = capacity.get(format_path(parse_path(spec)))
            layouts[spec] = replace(layout, length=capacity, rows=self.options.batch_size, truncate=truncate)
        return replace(collator, layouts=layouts)

    def _load(self, dataset: MapDataset, indices: list[int]) -> list[_LoadedSample]:
        samples = read_batch(dataset, indices)
        if not isinstance(samples, list) or len(samples) != len(indices):
            # Its `__getitems__` gives a finished batch, which cannot be taken apart.
            samples = [dataset[index] for index in indices]
        return list(map(self._measure, indices, samples))

    def _measure(self, index: Hashable, sample: Tree) -> _LoadedSample:
        fields = measure_sample(self.collator, sample, index)
        if not fields:
            # The layouts keep every array as it is, for a model that pads its inputs itself.
            fields = measure_sample(Collate(), sample, index)
        return _LoadedSample(index, sample, fields)

    def _is_full(self, samples: int, elements: int, multiple: int = 1) -> bool:
        """Whether a buffer that must hold a multiple of `multiple` samples can take no more."""
        if samples % multiple:
            return False
        if self.buffer_size:
            return samples + multiple > self.buffer_size
        if samples < _BUFFER_BATCHES * (self.options.batch_size or 1):
            return False
        return samples >= _BUFFER_SAMPLES or elements >= _BUFFER_ELEMENTS

    def _choose_fields(self, buffer: list[_LoadedSample]) -> tuple[dict[Path, Axes], PlanOptions]:
        """The fields to group by, as a buffer of samples shows them, and the options with their multiples."""
        survey = ShapeSurvey.of([loaded.fields for loaded in buffer], [loaded.index for loaded in buffer])
        packs = self.options.pack is not None
        if self._bucket_by:
            axes_by_path = survey.named(self._bucket_by)
        elif packs:
            axes_by_path = survey.choose(minor=True, only=Pack)
        else:
            axes_by_path = survey.choose(minor=self.options.cost is not None)
        if not axes_by_path:
            raise BatchError(
                "The samples hold no arrays, images or lists of numbers to take sizes from. Group them "
                "in the dataset, where SIZE_OF gives the size that a sample will be padded from:\n"
                "  ab.bucket(samples, key=SIZE_OF, batch_size=BATCH_SIZE)"
            )
        if packs:
            return axes_by_path, self.options
        multiples = {field.name: field.multiples() for field in fields_by_path(survey, axes_by_path)}
        return axes_by_path, replace(self.options, multiple_of=multiples)

    def _bucket(
        self, stream: Iterator[_LoadedSample], share: Share, buffer_multiple: int
    ) -> Iterator[Fetched]:
        """Batches from a buffer that is filled again as they leave. The first fill decides its size."""
        first_fill: list[_LoadedSample] = []
        elements = 0
        is_full = False
        for loaded in stream:
            first_fill.append(loaded)
            elements += loaded.count_elements()
            is_full = self._is_full(len(first_fill), elements, buffer_multiple)
            if is_full:
                break
        if not first_fill:
            return
        buffer_size = len(first_fill)
        if not is_full:
            buffer_size += 1  # The stream has ended, and all of it is to be batched at once.

        axes_by_path, options = self._choose_fields(first_fill)
        seed = int(np.random.SeedSequence([share.seed, share.epoch]).generate_state(1)[0])
        options = replace(options, seed=seed)
        # Popped, so that the first samples are not kept alive for the whole pass.
        replayed = (first_fill.pop(0) for _ in range(len(first_fill)))
        size_of = partial(_size_of, axes_by_path)
        for batch in StreamBuckets(chain(replayed, stream), size_of, options, buffer_size):
            if not options.drop_last or len(batch) == options.batch_size:
                yield _as_fetched(batch)

    def _regroup(
        self, buffer: list[_LoadedSample], batch_count: int, rng: np.random.Generator
    ) -> Iterator[Fetched]:
        """All of a buffer's samples, in exactly `batch_count` batches."""
        axes_by_path, options = self._choose_fields(buffer)
        sizes = stack_sizes([_size_of(axes_by_path, loaded) for loaded in buffer])
        planner = Planner(sizes, replace(options, mixing=options.mixing or 1))
        batches = planner.batches_of(planner.usable(), rng).split_to(batch_count)
        order = rng.permutation(batch_count) if options.shuffle else np.arange(batch_count)
        for number in order.tolist():
            yield _as_fetched([buffer[position] for position in batches[number].tolist()])


def _refuse_options_that_need_sizes(options: Mapping[str, object], reason: str, *, has_indices: bool) -> None:
    impossible = ["max_shapes", "worst_first", "groups", "multiple_of"]
    if has_indices:
        fix = f"Leave that out, or give {_LARGEST_SIZES}"
    else:
        impossible.append("weights")
        fix = "Leave that out."
    refused = [name for name in impossible if name in options]
    if refused:
        raise ValueError(
            f"{reason}, so {first_few(refused)} cannot be planned. {fix}\n"
            "Multiples and static shapes can go in a field's layout, where AXES are those of one sample "
            "that get padded, such as height and width but not channels:\n"
            "  Pad(axes=AXES, multiple_of=MULTIPLE)\n  Pad(axes=AXES, shapes=SHAPES)"
        )


def _size_of(axes_by_path: Mapping[Path, Axes], loaded: _LoadedSample) -> Mapping[Hashable, tuple[int, ...]]:
    return planned_size(loaded.fields, axes_by_path, loaded.index)


def _as_fetched(batch: list[_LoadedSample]) -> Fetched:
    return Fetched([loaded.sample for loaded in batch], [loaded.index for loaded in batch])
