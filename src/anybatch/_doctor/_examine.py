"""The examination from start to finish."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod
from numbers import Integral
from typing import Any

import numpy as np

from anybatch._collate import Layout, Pad, refuse_table, source
from anybatch._core import BatchError, Path, format_path, import_optional
from anybatch._doctor._case import Case
from anybatch._doctor._check_boxes import check_boxes
from anybatch._doctor._check_forms import check_forms
from anybatch._doctor._check_masks import check_masks
from anybatch._doctor._check_order import check_axis_order, check_lists_of_samples
from anybatch._doctor._check_pairs import check_counts, check_labels, check_volumes
from anybatch._doctor._check_reading import check_failures, check_gaps, check_structure
from anybatch._doctor._check_records import check_records
from anybatch._doctor._check_rotation import check_rotation
from anybatch._doctor._check_sizes import check_sizes, note_ragged
from anybatch._doctor._check_values import check_values
from anybatch._doctor._cost import Cost, as_planned, at_random
from anybatch._doctor._coverage import what_was_checked, what_was_skipped
from anybatch._doctor._exhibits import Exhibits
from anybatch._doctor._finding import SEVERITIES
from anybatch._doctor._inspect import Inspector
from anybatch._doctor._layouts import Layouts, choose_layouts
from anybatch._doctor._ledger import BRANCHES
from anybatch._doctor._listing import Location
from anybatch._doctor._masks import WHITE
from anybatch._doctor._names import annotations_of, inherited
from anybatch._doctor._open import is_location, open_source
from anybatch._doctor._pipeline import Pipeline
from anybatch._doctor._prescribe import (
    check_layouts,
    choose_framework,
    loader_call,
    sound_samples,
    with_fixes,
)
from anybatch._doctor._report import FieldSummary, Report
from anybatch._doctor._scan import is_stream, length_of, scan, stand_in
from anybatch._doctor._skipped import Skipped
from anybatch._doctor._track import Track
from anybatch._doctor._videos import Videos
from anybatch._loader import Collate
from anybatch._sizes import Axes

_CHECKS = (
    check_failures,
    check_records,
    check_lists_of_samples,
    check_structure,
    check_gaps,
    check_axis_order,
    check_forms,
    check_labels,
    check_volumes,
    check_rotation,
    check_counts,
    check_values,
    check_masks,
    check_boxes,
    check_sizes,
)
"""In order: each may flag samples as faulty, which later ones then leave aside."""

USUAL_BATCH_SIZE = 16
_WORTH_BUCKETING = 0.02
_MOST_UNBATCHABLE = 4
_FEWEST_UNTRIED = 12


@dataclass(frozen=True)
class Options:
    """The arguments of `anybatch.doctor`, checked. `batch_size` is None if the caller gave none."""

    collator: Collate
    layouts: Mapping[Any, Layout] | None
    batch_size: int | None
    ignore_index: int | None
    framework: str | None
    labels: Location | None
    images: Location | None
    decode: bool
    limit: int | None
    workers: int
    progress: bool

    def call_on(self, first: str) -> str:
        """The source of a call that reads `first` as these options do."""
        arguments = [first]
        for key, folder in (("labels", self.labels), ("images", self.images)):
            if folder:
                arguments.append(f"{key}={source(os.fspath(folder))}")
        if self.decode:
            arguments.append("decode=True")
        if self.layouts:
            entries = [f"{source(path)}: ab.{layout!r}" for path, layout in self.layouts.items()]
            arguments.append(f"layouts={{{', '.join(entries)}}}")
        return f"ab.doctor({', '.join(arguments)})"


@contextmanager
def scanned(
    dataset: Any, options: Options, again: str, *, split: str = "", judge_labels: bool = True
) -> Iterator[Case]:
    """Read the dataset. It may be read again inside the block, after which its random state is put back."""
    stream = is_stream(dataset) or length_of(dataset) is None
    ignore_index = options.ignore_index
    if ignore_index is None and isinstance(own := inherited(dataset, "ignore_index"), Integral):
        ignore_index = int(own)
    ignored = WHITE if ignore_index is None else ignore_index

    pipeline, twin = Pipeline(dataset), stand_in(dataset)
    inspector = Inspector(options.collator, annotations_of(dataset), judge_labels=judge_labels)
    with pipeline.untouched():
        found = scan(twin, inspector, limit=options.limit, workers=options.workers, progress=options.progress)
        if not found.ledger.count and found.stopped == "interrupted":
            raise KeyboardInterrupt
        if not found.ledger.count:
            raise BatchError("The dataset has no samples.")
        is_known = ignore_index is not None
        yield Case(twin, found, stream, pipeline, options.collator, ignored, is_known, again, split)


def run_checks(case: Case) -> None:
    for check in _CHECKS:
        check(case)


def examine(dataset: Any, options: Options) -> Report:
    """The report on a dataset, or on the files at a path."""
    if is_location(dataset):
        is_one = isinstance(dataset, (str, os.PathLike))
        first = source(os.fspath(dataset) if is_one else list(map(os.fspath, dataset)))
        dataset = open_source(dataset, options.labels, options.images, options.decode, options.limit)
        if not isinstance(dataset, Videos):
            import_optional("PIL.Image")
        name = dataset.title
    elif options.decode or options.labels or options.images:
        raise TypeError("labels, images and decode go with the path of a folder or of a file.")
    else:
        first, name = "dataset", type(dataset).__name__
    if isinstance(dataset, Mapping) and dataset and 0 not in dataset:
        raise TypeError(
            "This is a mapping, not a dataset. Pass one of its values:\n"
            f"  ab.doctor(dataset[{source(next(iter(dataset)))}])"
        )
    refuse_table(dataset)
    with scanned(dataset, options, options.call_on(first)) as case:
        run_checks(case)
        if case.source and case.image and choose_framework(case, options.framework) == "tensorflow":
            # There an image is a tensor of integers, which gets no fill by default.
            case.changes.setdefault(case.image.path, {})["fill"] = 0
        for _ in range(_MOST_UNBATCHABLE):
            kept = len(case.kept)
            samples = sound_samples(case)
            check_layouts(case, choose_layouts(case, samples).by_path, samples)
            if len(case.kept) == kept:
                break
        if not case.source and choose_framework(case) == "tensorflow":
            case.skipped.append(
                Skipped("check", "A trial of the loader call, which is not made for tf.data.")
            )
        elif not case.source and case.count > _FEWEST_UNTRIED:
            message = (
                "A trial of the loader call on every sample. Only a few of each type and size were batched."
            )
            case.skipped.append(Skipped("check", message))
        note_ragged(case)
        chosen = choose_layouts(case, samples)
    return _conclude(case, chosen, name, options.batch_size or USUAL_BATCH_SIZE, options.framework)


def _conclude(case: Case, layouts: Layouts, name: str, batch_size: int, framework: str | None) -> Report:
    survey = case.survey()
    planned = survey.choose(only=Pad) if survey.tables else {}
    sizes = survey.sizes(planned)
    del survey
    costs: tuple[Cost, ...] = ()
    if sizes:
        costs = (
            at_random(f"{batch_size} at random", sizes, batch_size),
            as_planned(f"{batch_size} as planned", sizes, batch_size=batch_size),
        )
        costs = tuple(_in_full(case, planned, cost) for cost in costs)
    worth = bool(costs) and costs[0].padding - costs[1].padding > _WORTH_BUCKETING
    loader = loader_call(
        case,
        layouts,
        framework=choose_framework(case, framework),
        batch_size=batch_size,
        bucket_by=next(iter(planned)) if worth and not case.flattens else None,
    )
    findings = sorted(with_fixes(case, loader), key=lambda finding: SEVERITIES.index(finding.severity))
    return Report(
        name,
        tuple(findings),
        summarise(case),
        costs,
        loader,
        tuple(np.flatnonzero(case.faulty).tolist()),
        case.count,
        case.scan.total,
        case.scan.stopped,
        what_was_checked(case),
        what_was_skipped(case),
        {"": Exhibits(case, planned, batch_size)},
    )


def _in_full(case: Case, planned: Mapping[Path, Axes], cost: Cost) -> Cost:
    """With the largest batch's fixed axes too, which the planner leaves out."""
    shapes = []
    for (path, axes), padded in zip(planned.items(), cost.largest_shape):
        lengths = dict(enumerate(high for _, high in case.all_tracks[path].extent(~case.faulty)))
        shapes.append(tuple((lengths | dict(zip(axes, padded))).values()))
    elements = cost.largest_count * sum(map(prod, shapes))
    return replace(cost, largest_shape=tuple(shapes), largest_elements=elements)


def summarise(case: Case) -> tuple[FieldSummary, ...]:
    leaves = [track for track in case.tracks if track.usual.kind not in BRANCHES or track.path in case.kept]
    return tuple(_summary(case, track) for track in leaves)


def _summary(case: Case, track: Track) -> FieldSummary:
    usual, extent = track.usual, track.extent(~case.faulty)

    def linked(axis: int) -> tuple[tuple[str | Path, int], ...]:
        groups = (group for group in case.links if (track.path, axis) in group)
        return tuple((format_path(path), at) for group in groups for path, at in group if path != track.path)

    names = {"picture": f"{usual.mode} image", "entries": "list", "empty": "list", "none": "None"}
    names["sparse"] = f"sparse {usual.dtype}"
    kind = names.get(usual.kind) or usual.dtype or usual.mode or usual.kind
    return FieldSummary(track.spelling, kind, extent, tuple(map(linked, range(len(extent)))))
