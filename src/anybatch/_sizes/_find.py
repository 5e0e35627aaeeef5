"""Finding the sizes of a dataset's samples, with as little loading as will give the right answer."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from anybatch._collate import Collator, Layout, options_of
from anybatch._core import Array, BatchError, Path, format_path, worker_died
from anybatch._plan import check_integer
from anybatch._sizes._copy import READ_IT_HERE, CannotCopy, DatasetCopy, load_sample
from anybatch._sizes._fork import Died
from anybatch._sizes._measure import Axes, Seen, Survey, look, ranks_differ, shapes_in, tabulate
from anybatch._sizes._probe import PROBED
from anybatch._sizes._records import stored_sizes

PROGRESS_DELAY = 2.0

_CHUNK = 256
_RECORDS_CHUNK = 8192
_MOST_REREAD = 256
_WORTH_PROCESSES = 2.0
"""Seconds of loading below which starting workers would save nothing."""

_PROBE, _SCAN, _AGAIN = range(3)


def progress_bar(total: int | None, title: str) -> Any:
    """It appears only if the work takes long."""
    from tqdm.auto import tqdm

    return tqdm(total=total, desc=title, delay=PROGRESS_DELAY, leave=False)


def find_sizes(
    dataset: Any,
    *,
    layouts: Mapping[Any, Layout] | None = None,
    all_fields: bool = False,
    load_all: bool = False,
    num_workers: int | None = None,
) -> dict[Any, Array]:
    """The sizes that a loader would plan from, as `{path: [N, padded axes]}`.

    They come from COCO annotations or image headers if a few loaded samples bear those out. Otherwise
    every sample is loaded once. Fields with under 1% of the elements are left out, unless `all_fields`
    asks for them, as static shapes and a cost by box count need. The reads go to a copy of the dataset.

    Args:
        dataset: Anything with `len` and integer indexing.
        layouts: The collator's layouts, which say what is padded.
        load_all: Load every sample, for a dataset that resizes a few images which the others do not reveal.
        num_workers: Processes for a long scan. By default one a core, up to 8. With 0 the samples are read
            in this process, and from the dataset itself if it cannot be copied.

    Examples:
        >>> import numpy as np, anybatch as ab
        >>> dataset = [{"image": np.zeros((3, height, 2 * height)), "label": 1} for height in (20, 30)]
        >>> {path: sizes.tolist() for path, sizes in ab.find_sizes(dataset).items()}
        {'image': [[20, 40], [30, 60]]}
    """
    workers = (
        min(os.cpu_count() or 1, 8) if num_workers is None else check_integer("num_workers", num_workers, 0)
    )
    try:
        with DatasetCopy(dataset, here=workers == 0) as copy:
            survey, fields = Reader(copy, Collator(layouts)).find(
                workers, minor=all_fields, load_all=load_all
            )
    except SizesChange as change:
        raise BatchError(
            f"{change}, so they cannot be listed beforehand.\n"
            "Pass bucket=True or budget= to the loader with no sizes: it then groups the loaded samples."
        ) from None
    return survey.sizes(fields)


class SizesChange(Exception):
    """Two reads of one sample gave different sizes. The message says which."""


class Reader:
    """Loads samples from a copy of the dataset to learn their shapes. `probed` holds what the first few showed.

    `all_kept` says that the collator keeps every array as it is, for a model that pads its inputs itself.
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
        self._collator = Collator(**options_of(collator))
        self.count = copy.call(len)
        if not self.count:
            raise BatchError("The dataset is empty, so there is nothing to batch.")
        # Not evenly spaced, which could fall in step with a pattern in the dataset.
        spread = np.random.default_rng(0).choice(self.count, min(self.count, PROBED), replace=False)
        self.indices: list[int] = sorted(spread.tolist())
        started = time.perf_counter()
        self.looks = self._look(self.indices)
        self._seconds_each = (time.perf_counter() - started) / len(self.indices)
        self.all_kept = not any(self.looks) and bool(collator.layouts)
        if self.all_kept:
            self._collator = Collator()
            self.looks = self._look(self.indices)
        self.probed = Survey.of(self.looks, self.indices)

    def find(
        self, workers: int, *, minor: bool, only: type | None = None, load_all: bool = False
    ) -> tuple[Survey, dict[Path, Axes]]:
        """Every sample's shapes, and the fields to plan over. May raise `SizesChange`."""
        tables = None if load_all or self.count <= PROBED else self._from_records(minor, only)
        if tables is None:
            self._check_steady(self.probed.tables, self.indices, minor, only)
            tables = self._scan(workers)
            # More samples now, for a transform that resizes only now and then.
            more = np.random.default_rng(1).choice(self.count, min(self.count // 10, _MOST_REREAD))
            indices = self.indices + more.tolist()
            self._check_steady({p: table[indices] for p, table in tables.items()}, indices, minor, only)
        survey = Survey(tables, self.probed.examples)
        if not (fields := survey.choose(minor=minor, only=only)):
            raise BatchError(
                "The samples hold no arrays, images or lists of numbers to take sizes from. "
                "Give the sizes yourself, as they are when a sample is padded: its number of tokens, or its "
                "height and width after any resize:\n  sizes=SIZES"
            )
        return survey, fields

    def _check_steady(
        self, first: Mapping[Path, Array], indices: list[int], minor: bool, only: type | None
    ) -> None:
        again = self._copy.call(_read_shapes, indices, self._collator, _AGAIN)
        both = {
            p: np.vstack((first[p], again[p]))
            for p in first
            if p in again and first[p].shape == again[p].shape
        }
        for path in Survey(both, self.probed.examples).choose(minor=minor, only=only):
            before, after = np.split(both[path].clip(min=0), 2)
            if (differ := (before != after).any(axis=1)).any():
                at = int(differ.argmax())
                raise SizesChange(
                    f"The sizes of {format_path(path)!r} change between reads: dataset index {indices[at]} "
                    f"was {tuple(before[at].tolist())} and then {tuple(after[at].tolist())}"
                )

    def _look(self, indices: list[int]) -> list[dict[Path, Seen]]:
        return self._copy.call(_look_at, indices, self._collator)

    def _from_records(self, minor: bool, only: type | None) -> dict[Path, Array] | None:
        few = self._copy.call(_read_records, self.indices)
        if few is None or not any(_explain(self.probed, few[:, way], minor, only) for way in (0, 1)):
            return None
        if (stored := self._all_records()) is None:
            return None
        # A transform that treats some images differently is most likely to show on the extreme ones.
        height, width = stored[:, 0].T
        measures = (height, width, height * width, height / width, (stored[:, 0] != stored[:, 1]).any(axis=1))
        extremes = sorted(
            {int(pick(m)) for m in measures for pick in (np.argmin, np.argmax)} - {*self.indices}
        )
        indices = self.indices + extremes
        survey = Survey.of(self.looks + self._look(extremes), indices)
        for sizes in (stored[:, 0], stored[:, 1]):
            if found := _explain(survey, sizes[indices], minor, only):
                tables = {path: np.tile(survey.tables[path].max(axis=0), (self.count, 1)) for path in found}
                for path, axes in found.items():
                    tables[path][:, axes] = sizes
                return tables
        return None

    def _all_records(self) -> Array | None:
        parts = []
        tasks = [(chunk,) for chunk in self._chunks(_RECORDS_CHUNK)]
        with progress_bar(self.count, "Reading stored sizes") as bar:
            for part in self._copy.scan(_read_records, tasks, workers=1):
                if part is None:
                    return None
                parts.append(part)
                bar.update(len(part))
        return np.concatenate(parts)

    def _chunks(self, size: int) -> list[range]:
        return [range(start, min(start + size, self.count)) for start in range(0, self.count, size)]

    def _scan(self, workers: int) -> dict[Path, Array]:
        tables: dict[Path, Array] = {}
        chunks = self._chunks(int(np.clip(0.2 / max(self._seconds_each, 1e-6), 1, _CHUNK)))
        tasks = [(chunk, self._collator, _SCAN) for chunk in chunks]
        if self._seconds_each * self.count < _WORTH_PROCESSES:
            workers = 1
        with progress_bar(self.count, "Finding sizes") as bar:
            results = self._copy.scan(_read_shapes, tasks, workers)
            for chunk in chunks:
                found = _next_chunk(results, chunk)
                for path, shapes in found.items():
                    if path not in tables:
                        tables[path] = np.full((self.count, shapes.shape[1]), -1)
                    if tables[path].shape[1] != shapes.shape[1]:
                        parts = ((0, tables[path]), (chunk.start, shapes))
                        firsts = [(start, int((table[:, 0] >= 0).argmax()), table) for start, table in parts]
                        raise ranks_differ(path, [(s + at, tuple(t[at].tolist())) for s, at, t in firsts])
                    tables[path][chunk.start : chunk.stop] = shapes
                bar.update(len(chunk))
        return tables


def _next_chunk(results: Iterator[dict[Path, Array]], chunk: range) -> dict[Path, Array]:
    try:
        return next(results)
    except CannotCopy as error:
        if not isinstance(error.__cause__, Died):
            raise
        raise worker_died(chunk.start) from error


def _explain(survey: Survey, sizes: Array, minor: bool, only: type | None) -> dict[Path, Axes] | None:
    """The axes that `sizes` describe in each field to be planned, if they describe all that vary."""
    found = {}
    for path in survey.choose(minor=minor, only=only):
        axes = survey.axes_equal_to(path, sizes)
        if axes is None or not set(survey.padded_axes(path)) <= set(axes):
            return None
        found[path] = axes
    return found


def _load(dataset: Any, index: int, reading: int) -> Any:
    try:
        return load_sample(dataset, index, seed=3 * index + reading)
    except Exception as error:
        raise BatchError(
            f"Loading dataset index {index}, to find its size, raised {error!r}.\n"
            "To find every such sample: print(anybatch.doctor(dataset))\n"
            "A dataset that can be read only inside the loader's workers needs the sizes given that its "
            "samples have after their transforms: sizes=SIZES\n"
            f"One that uses an open connection or pipe cannot be read in a copy:\n  {READ_IT_HERE}"
        ) from error


def _look_at(dataset: Any, indices: Sequence[int], collator: Collator) -> list[dict[Path, Seen]]:
    return [look(collator, _load(dataset, index, _PROBE), index) for index in indices]


def _read_shapes(dataset: Any, indices: Sequence[int], collator: Collator, reading: int) -> dict[Path, Array]:
    rows = [shapes_in(collator, _load(dataset, index, reading), index) for index in indices]
    return tabulate(rows, indices)


def _read_records(dataset: Any, indices: Sequence[int]) -> Array | None:
    return stored_sizes(dataset, np.array(indices))
