"""The examination from start to finish: open, scan, check, choose layouts, and assemble the report."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod
from numbers import Integral
from typing import Any

import numpy as np

from anybatch._collate import Layout, Pad, refuse_table, to_source
from anybatch._core import BatchError, Path, format_path, import_optional
from anybatch._doctor._checks import note_ragged, run_checks, try_collating
from anybatch._doctor._context import CheckContext
from anybatch._doctor._coverage import list_checked, list_skipped
from anybatch._doctor._fixes import ChosenLayouts, choose_framework, choose_layouts, loader_call, with_fixes
from anybatch._doctor._rendering import Previews
from anybatch._doctor._report import Report
from anybatch._doctor._results import SEVERITIES, Cost, FieldSummary, planned_cost, random_cost
from anybatch._doctor._scanning import CONTAINER_KINDS, WHITE, SampleInspector, scan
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
"""The loader call gets `bucket=True` if planning saves more than this share of padding."""


@dataclass(frozen=True)
class DoctorOptions:
    """The arguments of `anybatch.doctor`, checked. `batch_size` is None if the caller gave none."""

    collator: Collate
    layouts: Mapping[Any, Layout] | None = None
    batch_size: int | None = None
    ignore_index: int | None = None
    framework: str | None = None
    labels: FilePath | None = None
    images: FilePath | None = None
    decode: bool = False
    limit: int | None = None
    workers: int = 0
    progress: bool = True

    def call_on(self, first: str) -> str:
        """The source of a call that reads `first` as these options do."""
        arguments = [first]
        for key, folder in (("labels", self.labels), ("images", self.images)):
            if folder:
                arguments.append(f"{key}={to_source(os.fspath(folder))}")
        if self.decode:
            arguments.append("decode=True")
        if self.layouts:
            entries = [f"{to_source(path)}: ab.{layout!r}" for path, layout in self.layouts.items()]
            arguments.append(f"layouts={{{', '.join(entries)}}}")
        return f"ab.doctor({', '.join(arguments)})"


def examine(dataset: Any, options: DoctorOptions) -> Report:
    """The report on a dataset, or on the files at a path."""
    if is_path_or_shards(dataset):
        is_one_path = isinstance(dataset, (str, os.PathLike))
        argument = to_source(os.fspath(dataset) if is_one_path else list(map(os.fspath, dataset)))
        dataset = open_file_dataset(dataset, options.labels, options.images, options.decode, options.limit)
        if not isinstance(dataset, VideoFiles):
            import_optional("PIL.Image")
        name = dataset.title
    else:
        _check_dataset(dataset, options)
        argument = "dataset"
        name = type(dataset).__name__

    with scan_dataset(dataset, options, options.call_on(argument)) as context:
        run_checks(context)
        if (
            context.file_dataset
            and context.image
            and choose_framework(context, options.framework) == "tensorflow"
        ):
            # There an image is a tensor of integers, which gets no fill by default.
            context.layout_changes.setdefault(context.image.path, {})["fill"] = 0
        samples = try_collating(context)
        note_ragged(context)
        layouts = choose_layouts(context, samples)
    return _assemble_report(context, layouts, name, options)


def _check_dataset(dataset: object, options: DoctorOptions) -> None:
    if options.decode or options.labels or options.images:
        raise TypeError("labels, images and decode go with the path of a folder or of a file.")
    if isinstance(dataset, Mapping) and dataset and 0 not in dataset:
        raise TypeError(
            "This is a mapping, not a dataset. Pass one of its values:\n"
            f"  ab.doctor(dataset[{to_source(next(iter(dataset)))}])"
        )
    refuse_table(dataset)


@contextmanager
def scan_dataset(
    dataset: object, options: DoctorOptions, doctor_call: str, *, split: str = "", judge_labels: bool = True
) -> Iterator[CheckContext]:
    """Read the dataset. It may be read again inside the block, after which its random state is put back."""
    stream = is_stream(dataset) or length_of(dataset) is None
    ignore_index = options.ignore_index
    if ignore_index is None:
        attribute = dataset_attribute(dataset, "ignore_index")
        if isinstance(attribute, Integral):
            ignore_index = int(attribute)

    pipeline = TransformPipeline(dataset)
    copy = shallow_copy(dataset)
    inspector = SampleInspector(options.collator, annotations_of(dataset), judge_labels=judge_labels)
    with pipeline.preserved_state():
        result = scan(
            copy, inspector, limit=options.limit, workers=options.workers, progress=options.progress
        )
        if not result.log.count and result.stopped == "interrupted":
            raise KeyboardInterrupt
        if not result.log.count:
            raise BatchError("The dataset has no samples.")
        yield CheckContext(
            dataset=copy,
            scan=result,
            stream=stream,
            pipeline=pipeline,
            collator=options.collator,
            ignore_index=WHITE if ignore_index is None else ignore_index,
            ignore_index_is_known=ignore_index is not None,
            doctor_call=doctor_call,
            split=split,
        )


def _assemble_report(
    context: CheckContext, layouts: ChosenLayouts, name: str, options: DoctorOptions
) -> Report:
    batch_size = options.batch_size or USUAL_BATCH_SIZE
    survey = context.survey()
    planned = survey.choose(only=Pad) if survey.tables else {}
    sizes = survey.sizes(planned)
    del survey  # It may hold a copy of every shape, and planning needs the memory.

    costs: tuple[Cost, ...] = ()
    bucket_by = None
    if sizes:
        at_random = random_cost(f"{batch_size} at random", sizes, batch_size)
        as_planned = planned_cost(f"{batch_size} as planned", sizes, batch_size=batch_size)
        costs = _with_fixed_axes(context, planned, at_random), _with_fixed_axes(context, planned, as_planned)
        if at_random.padding - as_planned.padding > _WORTH_BUCKETING and not context.flattens:
            bucket_by = next(iter(planned))

    framework = choose_framework(context, options.framework)
    loader = loader_call(context, layouts, framework=framework, batch_size=batch_size, bucket_by=bucket_by)
    findings = sorted(with_fixes(context, loader), key=lambda finding: SEVERITIES.index(finding.severity))
    return Report(
        name=name,
        findings=tuple(findings),
        fields=summarise_fields(context),
        costs=costs,
        loader=loader,
        faulty=tuple(np.flatnonzero(context.faulty).tolist()),
        read=context.count,
        total=context.scan.total,
        stopped=context.scan.stopped,
        checked=list_checked(context),
        skipped=list_skipped(context),
        _previews={"": Previews(context, planned, batch_size)},
    )


def _with_fixed_axes(context: CheckContext, planned: Mapping[Path, Axes], cost: Cost) -> Cost:
    """The cost with the largest batch's fixed axes too, such as the channels, which the planner leaves out."""
    shapes = []
    for (path, axes), padded in zip(planned.items(), cost.largest_shape):
        shape = [high for _, high in context.extent(context.all_fields[path])]
        for axis, length in zip(axes, padded):
            shape[axis] = length
        shapes.append(tuple(shape))
    elements = cost.largest_count * sum(map(prod, shapes))
    return replace(cost, largest_shape=tuple(shapes), largest_elements=elements)


def summarise_fields(context: CheckContext) -> tuple[FieldSummary, ...]:
    summaries = []
    for field in context.fields:
        if field.usual.kind in CONTAINER_KINDS and field.path not in context.kept:
            continue
        extent = context.extent(field)
        moves_with = tuple(_linked_to(context, field.path, axis) for axis in range(len(extent)))
        summaries.append(FieldSummary(field.path_spec, field.usual.type_name, extent, moves_with))
    return tuple(summaries)


def _linked_to(context: CheckContext, path: Path, axis: int) -> tuple[tuple[str | Path, int], ...]:
    linked = []
    for group in context.linked_axes:
        if (path, axis) in group:
            linked += [(format_path(other), other_axis) for other, other_axis in group if other != path]
    return tuple(linked)
