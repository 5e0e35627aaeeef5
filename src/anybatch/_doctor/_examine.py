"""The examination from start to finish."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from numbers import Integral
from typing import Any

import numpy as np

from anybatch._backends import FRAMEWORKS
from anybatch._collate import Layout, Pad, refuse_table
from anybatch._collate._layouts import source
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
from anybatch._doctor._open import open_source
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
from anybatch._errors import BatchError, require
from anybatch._loader import Collate
from anybatch._paths import Path, spell
from anybatch._plan._options import whole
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

_WORTH_BUCKETING = 0.02
_MOST_UNBATCHABLE = 4
_FEWEST_UNTRIED = 12


def doctor(
    dataset: Any,
    *,
    batch_size: int = 16,
    layouts: Mapping[Any, Layout] | None = None,
    fill: float | Sequence[float] | str | None = None,
    ignore_index: int | None = None,
    framework: str | None = None,
    labels: Location | None = None,
    images: Location | None = None,
    decode: bool = False,
    limit: int | None = None,
    num_workers: int = 0,
    progress: bool = True,
) -> Report:
    """Read a dataset, and say which field, which files and which transform break its batches.

    A sample that raises is a finding, and Ctrl-C gives the report so far. `report.skipped` lists what was
    not read. The dataset and the random generators are left as they were, except that an iterator is used up.

    Args:
        dataset: Anything that can be indexed or iterated, a folder of images, or a COCO file.
        batch_size: For the costs and the loader call.
        layouts: The layouts that you batch with, and `fill` your fill. What they settle is not reported.
        ignore_index: The class that your loss ignores in masks. By default the dataset's own, or 255.
        framework: Which one to write the loader call for. By default the dataset's.
        labels: With a folder of images, the folder of their label files.
        images: With a COCO file, the folder of its images.
        decode: With a folder or a COCO file, decode every image instead of reading its header.
        limit: Read only the first this many samples. A stream of unknown length has a default.
        num_workers: Processes that read a dataset with indices.
        progress: Show a bar during a long scan, in a terminal or a notebook.

    Examples:
        >>> import numpy as np, anybatch as ab
        >>> dataset = [{"image": np.zeros((1 if index == 7 else 3, 32, 32))} for index in range(10)]
        >>> report = ab.doctor(dataset)
        >>> report.ok, [(finding.kind, finding.path, finding.indices) for finding in report.findings]
        (False, [('channels', 'image', (7,))])
    """
    batch_size, workers = whole("batch_size", batch_size, 1), whole("num_workers", num_workers, 0)
    limit = None if limit is None else whole("limit", limit, 1)
    if framework not in (None, *FRAMEWORKS):
        raise ValueError(f"framework must be one of {FRAMEWORKS}; got {framework!r}.")
    collator = Collate(layouts, fill=fill)
    folders = {"labels": labels, "images": images}
    if isinstance(dataset, (str, os.PathLike)):
        require("PIL.Image", extra="images")
        first, dataset = source(os.fspath(dataset)), open_source(dataset, labels, images, decode)
        name = dataset.title
    elif decode or any(folders.values()):
        raise TypeError("labels, images and decode go with the path of a folder or of a COCO file.")
    else:
        first, name = "dataset", type(dataset).__name__
    if isinstance(dataset, Mapping) and dataset and 0 not in dataset:
        raise TypeError(
            "This is a mapping, not a dataset. Pass one of its values:\n"
            f"  ab.doctor(dataset[{source(next(iter(dataset)))}])"
        )
    refuse_table(dataset)
    stream = is_stream(dataset) or length_of(dataset) is None
    if ignore_index is None and isinstance(own := inherited(dataset, "ignore_index"), Integral):
        ignore_index = int(own)
    ignored = WHITE if ignore_index is None else whole("ignore_index", ignore_index, -(2**63))

    pipeline, twin = Pipeline(dataset), stand_in(dataset)
    with pipeline.untouched():
        found = scan(
            twin,
            Inspector(collator, annotations_of(dataset), judge_labels=True),
            limit=limit,
            workers=workers,
            progress=progress,
        )
        if not found.ledger.count:
            raise (
                KeyboardInterrupt
                if found.stopped == "interrupted"
                else BatchError("The dataset has no samples.")
            )
        case = Case(twin, found, stream, pipeline, collator, ignored, ignore_index is not None)
        for check in _CHECKS:
            check(case)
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
    options = [f"{key}={source(os.fspath(folder))}" for key, folder in folders.items() if folder]
    options += ["decode=True"] * decode
    if layouts:
        options.append(
            f"layouts={{{', '.join(f'{source(path)}: ab.{layout!r}' for path, layout in layouts.items())}}}"
        )
    return _conclude(case, chosen, name, batch_size, framework, f"ab.doctor({', '.join([first, *options])})")


def _conclude(
    case: Case, layouts: Layouts, name: str, batch_size: int, framework: str | None, again: str
) -> Report:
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
        again=again,
    )
    findings = sorted(with_fixes(case, loader, again), key=lambda finding: SEVERITIES.index(finding.severity))
    fields = [_summary(case, t) for t in case.tracks if t.usual.kind not in BRANCHES or t.path in case.kept]
    return Report(
        name,
        tuple(findings),
        tuple(fields),
        costs,
        loader,
        tuple(np.flatnonzero(case.faulty).tolist()),
        case.count,
        case.scan.total,
        case.scan.stopped,
        what_was_checked(case),
        what_was_skipped(case),
        Exhibits(case, planned, batch_size),
    )


def _in_full(case: Case, planned: Mapping[Path, Axes], cost: Cost) -> Cost:
    """With the largest batch's fixed axes too, which the planner leaves out."""
    shapes = []
    for (path, axes), padded in zip(planned.items(), cost.largest_shape):
        lengths = dict(enumerate(high for _, high in case.all_tracks[path].extent(~case.faulty)))
        shapes.append(tuple((lengths | dict(zip(axes, padded))).values()))
    elements = cost.largest_count * sum(map(prod, shapes))
    return replace(cost, largest_shape=tuple(shapes), largest_elements=elements)


def _summary(case: Case, track: Track) -> FieldSummary:
    usual, extent = track.usual, track.extent(~case.faulty)

    def linked(axis: int) -> tuple[tuple[str | Path, int], ...]:
        groups = (group for group in case.links if (track.path, axis) in group)
        return tuple((spell(path), at) for group in groups for path, at in group if path != track.path)

    names = {"picture": f"{usual.mode} image", "entries": "list", "empty": "list", "none": "None"}
    names["sparse"] = f"sparse {usual.dtype}"
    kind = names.get(usual.kind) or usual.dtype or usual.mode or usual.kind
    return FieldSummary(track.spelling, kind, extent, tuple(map(linked, range(len(extent)))))
