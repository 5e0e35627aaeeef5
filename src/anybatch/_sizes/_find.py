"""Finding the sizes of a dataset's samples, with as little loading as will give the right answer.

1. Eight samples are loaded, which shows the fields and the axes that get padded.
2. If COCO annotations or image headers agree with those samples, and with the most extreme images too, all sizes
   are taken from there.
3. Otherwise every sample is loaded once. Some are loaded twice, under different seeds, to see whether a transform
   resizes at random. If one does, there is no table of sizes to find, and `SizesChangeError` is raised.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np

from anybatch._collate import Collator, Layout, collator_options
from anybatch._core import Array, BatchError, Path, Tree, format_path, worker_died
from anybatch._plan import check_integer
from anybatch._sizes._copy import READ_IN_PROCESS, CannotCopyError, DatasetCopy
from anybatch._sizes._fork import ForkDiedError
from anybatch._sizes._measure import (
    Axes,
    MeasuredField,
    ShapeSurvey,
    measure_sample,
    measure_shapes,
    ranks_differ,
    tabulate,
)
from anybatch._sizes._probe import PROBE_SAMPLE_COUNT
from anybatch._sizes._read import MapDataset, load_sample
from anybatch._sizes._records import stored_sizes

if TYPE_CHECKING:
    from tqdm.auto import tqdm

PROGRESS_DELAY = 2.0

_MOST_DEFAULT_WORKERS = 8
_SECONDS_WORTH_WORKERS = 2.0
"""For less loading than this, starting workers would save nothing."""
_SECONDS_PER_TASK = 0.2
_MOST_SAMPLES_PER_TASK = 256
_RECORDS_PER_TASK = 8192
# After a scan, one sample in this many is loaded again, up to a limit.
_REREAD_ONE_IN = 10
_MOST_REREAD = 256


class _Purpose(IntEnum):
    """Why a sample is loaded. Each purpose has seeds of its own, so that a random transform shows."""

    PROBE = 0
    SCAN = 1
    REREAD = 2


_PURPOSE_COUNT = len(_Purpose)


def progress_bar(total: int | None, title: str) -> tqdm[Any]:
    """A progress bar that appears only if the work takes long."""
    from tqdm.auto import tqdm

    return tqdm(total=total, desc=title, delay=PROGRESS_DELAY, leave=False)


def find_sizes(
    dataset: MapDataset,
    *,
    layouts: Mapping[Any, Layout] | None = None,
    all_fields: bool = False,
    load_all: bool = False,
    num_workers: int | None = None,
) -> dict[Any, Array]:
    """The sizes that a loader would plan from, as `{path: [N, padded axes]}`.

    They come from COCO annotations or image headers if a few loaded samples agree with those. Otherwise
    every sample is loaded once. The reads go to a copy of the dataset.

    Args:
        dataset: Anything with `len` and integer indexing.
        layouts: The collator's layouts, which say what is padded.
        all_fields: Include the fields with under 1% of the elements. Static shapes need them, and so does a
            cost that counts boxes.
        load_all: Load every sample, for a dataset that resizes a few images which the others do not reveal.
        num_workers: Processes for a long scan. By default one for each core, up to 8. With 0 the samples
            are read in this process, and from the dataset itself if it cannot be copied.

    Examples:
        >>> import numpy as np, anybatch as ab
        >>> dataset = [{"image": np.zeros((3, height, 2 * height)), "label": 1} for height in (20, 30)]
        >>> {path: sizes.tolist() for path, sizes in ab.find_sizes(dataset).items()}
        {'image': [[20, 40], [30, 60]]}
    """
    if num_workers is None:
        workers = min(os.cpu_count() or 1, _MOST_DEFAULT_WORKERS)
    else:
        workers = check_integer("num_workers", num_workers, 0)
    try:
        with DatasetCopy(dataset, in_process=workers == 0) as copy:
            reader = SizeFinder(copy, Collator(layouts))
            survey, fields = reader.find(workers, minor=all_fields, load_all=load_all)
    except SizesChangeError as change:
        raise BatchError(
            f"{change}, so they cannot be listed beforehand.\n"
            "Pass bucket=True or budget= to the loader with no sizes: it then groups the loaded samples."
        ) from None
    return survey.sizes(fields)


class SizesChangeError(Exception):
    """Two reads of one sample gave different sizes. The message says which."""


class SizeFinder:
    """Loads samples from a copy of the dataset to find their shapes. The constructor loads the first few.

    Attributes:
        count: The length of the dataset.
        indices: The indices of those few samples.
        probed: Their shapes.
        all_kept: Whether the collator keeps every array as it is, for a model that pads its inputs itself.
            The shapes are then those that a collator without layouts sees.
    """

    def __init__(self, copy: DatasetCopy, collator: Collator) -> None:
        if not (hasattr(copy.dataset, "__getitem__") and hasattr(copy.dataset, "__len__")):
            raise TypeError(
                f"Sizes can be found for a dataset with len() and indexing, which {type(copy.dataset).__name__} "
                "lacks. Group a stream as it is read, where SIZE_OF gives the size that a sample will be "
                "padded from:\n  ab.bucket(stream, key=SIZE_OF, batch_size=BATCH_SIZE)"
            )
        self._copy = copy
        self._collator = Collator(**collator_options(collator))
        self.count = copy.call(len)
        if not self.count:
            raise BatchError("The dataset is empty, so there is nothing to batch.")
        # Not evenly spaced, which could fall in step with a pattern in the dataset.
        spread = np.random.default_rng(0).choice(
            self.count, min(self.count, PROBE_SAMPLE_COUNT), replace=False
        )
        self.indices: list[int] = sorted(spread.tolist())
        started = time.perf_counter()
        self._probed_samples = self._measure(self.indices)
        self._seconds_per_sample = (time.perf_counter() - started) / len(self.indices)
        self.all_kept = not any(self._probed_samples) and bool(collator.layouts)
        if self.all_kept:
            self._collator = Collator()
            self._probed_samples = self._measure(self.indices)
        self.probed = ShapeSurvey.of(self._probed_samples, self.indices)

    def find(
        self, workers: int, *, minor: bool, only: type | None = None, load_all: bool = False
    ) -> tuple[ShapeSurvey, dict[Path, Axes]]:
        """Every sample's shapes, and the fields to plan over. May raise `SizesChangeError`.

        `minor` and `only` choose those fields, as in `ShapeSurvey.choose`.
        """
        tables = None
        if not load_all and self.count > PROBE_SAMPLE_COUNT:
            tables = self._from_records(minor, only)
        if tables is None:
            tables = self._from_samples(workers, minor, only)
        survey = ShapeSurvey(tables, self.probed.examples)
        fields = survey.choose(minor=minor, only=only)
        if not fields:
            raise BatchError(
                "The samples hold no arrays, images or lists of numbers to take sizes from. "
                "Give the sizes yourself, as they are when a sample is padded: its number of tokens, or its "
                "height and width after any resize:\n  sizes=SIZES"
            )
        return survey, fields

    def _measure(self, indices: list[int]) -> list[dict[Path, MeasuredField]]:
        return self._copy.call(_measure_samples, indices, self._collator)

    def _chunks(self, size: int) -> list[range]:
        return [range(start, min(start + size, self.count)) for start in range(0, self.count, size)]

    def _from_records(self, minor: bool, only: type | None) -> dict[Path, Array] | None:
        """Every sample's shapes from annotations or headers. None if the loaded samples contradict those."""
        few = self._copy.call(_read_records, self.indices)
        if few is None:
            return None
        if not any(_axes_described(self.probed, sizes, minor, only) for sizes in _stored_and_upright(few)):
            return None
        records = self._all_records()
        if records is None:
            return None

        # A transform that treats some images differently is most likely to show on the extreme ones.
        extremes = sorted(_extreme_indices(records) - set(self.indices))
        indices = self.indices + extremes
        survey = ShapeSurvey.of(self._probed_samples + self._measure(extremes), indices)
        for sizes in _stored_and_upright(records):
            described = _axes_described(survey, sizes[indices], minor, only)
            if not described:
                continue
            tables = {}
            for path, axes in described.items():
                # The other axes do not vary.
                tables[path] = np.tile(survey.tables[path].max(axis=0), (self.count, 1))
                tables[path][:, axes] = sizes
            return tables
        return None

    def _all_records(self) -> Array | None:
        parts = []
        tasks = [(chunk,) for chunk in self._chunks(_RECORDS_PER_TASK)]
        with progress_bar(self.count, "Reading stored sizes") as bar:
            for part in self._copy.scan(_read_records, tasks, workers=1):
                if part is None:
                    return None
                parts.append(part)
                bar.update(len(part))
        return np.concatenate(parts)

    def _from_samples(self, workers: int, minor: bool, only: type | None) -> dict[Path, Array]:
        self._check_sizes_are_stable(self.probed.tables, self.indices, minor, only)
        tables = self._scan(workers)
        # More samples now, for a transform that resizes only now and then.
        reread_count = min(self.count // _REREAD_ONE_IN, _MOST_REREAD)
        indices = self.indices + np.random.default_rng(1).choice(self.count, reread_count).tolist()
        scanned = {path: table[indices] for path, table in tables.items()}
        self._check_sizes_are_stable(scanned, indices, minor, only)
        return tables

    def _check_sizes_are_stable(
        self, first_read: Mapping[Path, Array], indices: list[int], minor: bool, only: type | None
    ) -> None:
        """Load these samples again, and raise if a field that would be planned over has changed its size."""
        second_read = self._copy.call(_read_shapes, indices, self._collator, _Purpose.REREAD)
        both_reads = {}
        for path, table in first_read.items():
            if path in second_read and table.shape == second_read[path].shape:
                both_reads[path] = np.vstack((table, second_read[path]))
        for path in ShapeSurvey(both_reads, self.probed.examples).choose(minor=minor, only=only):
            before = first_read[path].clip(min=0)
            after = second_read[path].clip(min=0)
            changed = (before != after).any(axis=1)
            if changed.any():
                row = int(changed.argmax())
                raise SizesChangeError(
                    f"The sizes of {format_path(path)!r} change between reads: dataset index {indices[row]} "
                    f"was {tuple(before[row].tolist())} and then {tuple(after[row].tolist())}"
                )

    def _scan(self, workers: int) -> dict[Path, Array]:
        """Load every sample once."""
        samples_per_task = _SECONDS_PER_TASK / max(self._seconds_per_sample, 1e-6)
        chunks = self._chunks(int(np.clip(samples_per_task, 1, _MOST_SAMPLES_PER_TASK)))
        tasks = [(chunk, self._collator, _Purpose.SCAN) for chunk in chunks]
        if self._seconds_per_sample * self.count < _SECONDS_WORTH_WORKERS:
            workers = 1

        tables: dict[Path, Array] = {}
        with progress_bar(self.count, "Finding sizes") as bar:
            results = self._copy.scan(_read_shapes, tasks, workers)
            for chunk in chunks:
                for path, shapes in _next_chunk(results, chunk).items():
                    rank = shapes.shape[1]
                    if path not in tables:
                        tables[path] = np.full((self.count, rank), -1)
                    if tables[path].shape[1] != rank:
                        examples = [_first_shape(tables[path], 0), _first_shape(shapes, chunk.start)]
                        raise ranks_differ(path, examples)
                    tables[path][chunk.start : chunk.stop] = shapes
                bar.update(len(chunk))
        return tables


def _first_shape(table: Array, first_index: int) -> tuple[int, tuple[int, ...]]:
    """The dataset index and the shape of the first sample that has the table's field."""
    row = int((table[:, 0] >= 0).argmax())
    return first_index + row, tuple(table[row].tolist())


def _stored_and_upright(records: Array) -> tuple[Array, Array]:
    """A dataset may give its images as they are stored, or turned by their EXIF orientation."""
    return records[:, 0], records[:, 1]


def _extreme_indices(records: Array) -> set[int]:
    stored, upright = _stored_and_upright(records)
    height, width = stored.T
    is_turned = (stored != upright).any(axis=1)
    indices = set()
    for measure in (height, width, height * width, height / width, is_turned):
        indices.add(int(measure.argmin()))
        indices.add(int(measure.argmax()))
    return indices


def _next_chunk(results: Iterator[dict[Path, Array]], chunk: range) -> dict[Path, Array]:
    try:
        return next(results)
    except CannotCopyError as error:
        if not isinstance(error.__cause__, ForkDiedError):
            raise
        raise worker_died(chunk.start) from error


def _axes_described(
    survey: ShapeSurvey, sizes: Array, minor: bool, only: type | None
) -> dict[Path, Axes] | None:
    """The axes that `sizes` describe in each field to be planned, if they describe all that vary."""
    found = {}
    for path in survey.choose(minor=minor, only=only):
        axes = survey.axes_equal_to(path, sizes)
        if axes is None or not set(survey.padded_axes(path)) <= set(axes):
            return None
        found[path] = axes
    return found


# The rest runs on the copy of the dataset.


def _load(dataset: MapDataset, index: int, purpose: _Purpose) -> Tree:
    try:
        return load_sample(dataset, index, seed=_PURPOSE_COUNT * index + purpose)
    except Exception as error:
        raise BatchError(
            f"Loading dataset index {index}, to find its size, raised {error!r}.\n"
            "To find every such sample: print(anybatch.doctor(dataset))\n"
            "A dataset that can be read only inside the loader's workers needs the sizes given that its "
            "samples have after their transforms: sizes=SIZES\n"
            f"One that uses an open connection or pipe cannot be read in a copy:\n  {READ_IN_PROCESS}"
        ) from error


def _measure_samples(
    dataset: MapDataset, indices: Sequence[int], collator: Collator
) -> list[dict[Path, MeasuredField]]:
    return [measure_sample(collator, _load(dataset, index, _Purpose.PROBE), index) for index in indices]


def _read_shapes(
    dataset: MapDataset, indices: Sequence[int], collator: Collator, purpose: _Purpose
) -> dict[Path, Array]:
    rows = [measure_shapes(collator, _load(dataset, index, purpose), index) for index in indices]
    return tabulate(rows, indices)


def _read_records(dataset: MapDataset, indices: Sequence[int]) -> Array | None:
    return stored_sizes(dataset, np.array(indices))
