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
from anybatch._doctor._checks import check_layouts, note_ragged, run_checks, trial_samples
from anybatch._doctor._context import CheckContext
from anybatch._doctor._coverage import list_checked, list_skipped
from anybatch._doctor._fixes import ChosenLayouts, choose_framework, choose_layouts, loader_call, with_fixes
from anybatch._doctor._rendering import Previews
from anybatch._doctor._report import Report
from anybatch._doctor._results import SEVERITIES, Cost, FieldSummary, Skipped, planned_cost, random_cost
from anybatch._doctor._scanning import CONTAINER_KINDS, WHITE, SampleInspector, ScannedField, scan
from anybatch._doctor._sources import (
    FilePath,
    VideoFiles,
    annotations_of,
    dataset_attribute,
    is_path_or_shards,
    is_stream,
    length_of,
    open_file_dataset,
    shallow_copy,
)
from anybatch._doctor._transforms import TransformPipeline
from anybatch._loader import Collate
from anybatch._sizes import Axes

USUAL_BATCH_SIZE = 16
_WORTH_BUCKETING = 0.02
_MOST_UNBATCHABLE = 4
_FEWEST_UNTRIED = 12


@dataclass(frozen=True)
class DoctorOptions:
    """The arguments of `anybatch.doctor`, checked. `batch_size` is None if the caller gave none."""

    collator: Collate
    layouts: Mapping[Any, Layout] | None
    batch_size: int | None
    ignore_index: int | None
    framework: str | None
    labels: FilePath | None
    images: FilePath | None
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
def scan_dataset(
    dataset: Any, options: DoctorOptions, doctor_call: str, *, split: str = "", judge_labels: bool = True
) -> Iterator[CheckContext]:
    """Read the dataset. It may be read again inside the block, after which its random state is put back."""
    stream = is_stream(dataset) or length_of(dataset) is None
    ignore_index = options.ignore_index
    if ignore_index is None and isinstance(own := dataset_attribute(dataset, "ignore_index"), Integral):
        ignore_index = int(own)
    ignored = WHITE if ignore_index is None else ignore_index

    pipeline, copy = TransformPipeline(dataset), shallow_copy(dataset)
    inspector = SampleInspector(options.collator, annotations_of(dataset), judge_labels=judge_labels)
    with pipeline.preserved_state():
        found = scan(copy, inspector, limit=options.limit, workers=options.workers, progress=options.progress)
        if not found.log.count and found.stopped == "interrupted":
            raise KeyboardInterrupt
        if not found.log.count:
            raise BatchError("The dataset has no samples.")
        is_known = ignore_index is not None
        yield CheckContext(
            copy, found, stream, pipeline, options.collator, ignored, is_known, doctor_call, split
        )


def examine(dataset: Any, options: DoctorOptions) -> Report:
    """The report on a dataset, or on the files at a path."""
    if is_path_or_shards(dataset):
        is_one = isinstance(dataset, (str, os.PathLike))
        first = source(os.fspath(dataset) if is_one else list(map(os.fspath, dataset)))
        dataset = open_file_dataset(dataset, options.labels, options.images, options.decode, options.limit)
        if not isinstance(dataset, VideoFiles):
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
    with scan_dataset(dataset, options, options.call_on(first)) as context:
        run_checks(context)
        if (
            context.file_dataset
            and context.image
            and choose_framework(context, options.framework) == "tensorflow"
        ):
            # There an image is a tensor of integers, which gets no fill by default.
            context.layout_changes.setdefault(context.image.path, {})["fill"] = 0
        for _ in range(_MOST_UNBATCHABLE):
            kept = len(context.kept)
            samples = trial_samples(context)
            check_layouts(context, choose_layouts(context, samples).by_path, samples)
            if len(context.kept) == kept:
                break
        if not context.file_dataset and choose_framework(context) == "tensorflow":
            context.skipped.append(
                Skipped("check", "A trial of the loader call, which is not made for tf.data.")
            )
        elif not context.file_dataset and context.count > _FEWEST_UNTRIED:
            message = (
                "A trial of the loader call on every sample. Only a few of each type and size were batched."
            )
            context.skipped.append(Skipped("check", message))
        note_ragged(context)
        chosen = choose_layouts(context, samples)
    return _conclude(context, chosen, name, options.batch_size or USUAL_BATCH_SIZE, options.framework)


def _conclude(
    context: CheckContext, layouts: ChosenLayouts, name: str, batch_size: int, framework: str | None
) -> Report:
    survey = context.survey()
    planned = survey.choose(only=Pad) if survey.tables else {}
    sizes = survey.sizes(planned)
    del survey
    costs: tuple[Cost, ...] = ()
    if sizes:
        costs = (
            random_cost(f"{batch_size} at random", sizes, batch_size),
            planned_cost(f"{batch_size} as planned", sizes, batch_size=batch_size),
        )
        costs = tuple(_in_full(context, planned, cost) for cost in costs)
    worth = bool(costs) and costs[0].padding - costs[1].padding > _WORTH_BUCKETING
    loader = loader_call(
        context,
        layouts,
        framework=choose_framework(context, framework),
        batch_size=batch_size,
        bucket_by=next(iter(planned)) if worth and not context.flattens else None,
    )
    findings = sorted(with_fixes(context, loader), key=lambda finding: SEVERITIES.index(finding.severity))
    return Report(
        name,
        tuple(findings),
        summarise_fields(context),
        costs,
        loader,
        tuple(np.flatnonzero(context.faulty).tolist()),
        context.count,
        context.scan.total,
        context.scan.stopped,
        list_checked(context),
        list_skipped(context),
        {"": Previews(context, planned, batch_size)},
    )


def _in_full(context: CheckContext, planned: Mapping[Path, Axes], cost: Cost) -> Cost:
    """With the largest batch's fixed axes too, which the planner leaves out."""
    shapes = []
    for (path, axes), padded in zip(planned.items(), cost.largest_shape):
        lengths = dict(enumerate(high for _, high in context.all_fields[path].extent(~context.faulty)))
        shapes.append(tuple((lengths | dict(zip(axes, padded))).values()))
    elements = cost.largest_count * sum(map(prod, shapes))
    return replace(cost, largest_shape=tuple(shapes), largest_elements=elements)


def summarise_fields(context: CheckContext) -> tuple[FieldSummary, ...]:
    leaves = [
        field
        for field in context.fields
        if field.usual.kind not in CONTAINER_KINDS or field.path in context.kept
    ]
    return tuple(_summary(context, field) for field in leaves)


def _summary(context: CheckContext, field: ScannedField) -> FieldSummary:
    usual, extent = field.usual, field.extent(~context.faulty)

    def linked(axis: int) -> tuple[tuple[str | Path, int], ...]:
        groups = (group for group in context.linked_axes if (field.path, axis) in group)
        return tuple(
            (format_path(path), position)
            for group in groups
            for path, position in group
            if path != field.path
        )

    names = {"picture": f"{usual.mode} image", "entries": "list", "empty": "list", "none": "None"}
    names["sparse"] = f"sparse {usual.dtype}"
    kind = names.get(usual.kind) or usual.dtype or usual.mode or usual.kind
    return FieldSummary(field.path_spec, kind, extent, tuple(map(linked, range(len(extent)))))
