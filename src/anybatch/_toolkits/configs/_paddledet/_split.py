"""Examining one dataset of a PaddleDetection config: its samples, their classes, and the reader's batches."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from anybatch._collate import to_source
from anybatch._core import BatchError
from anybatch._doctor import (
    CheckContext,
    DatasetRemark,
    DoctorOptions,
    Skipped,
    check_failures,
    check_values,
    list_skipped,
    pluralize,
    scan_dataset,
)
from anybatch._toolkits.configs._paddledet._batches import ReaderCheck
from anybatch._toolkits.configs._paddledet._reader import (
    DetSections,
    IsolatedSamples,
    annotation_file,
    build_dataset,
    build_reader,
    coco_doctor_call,
    has_json_annotations,
)
from anybatch._toolkits.configs._split_report import RAISES_ADVICE, SplitJobs, SplitReport
from anybatch._toolkits.configs._toolkit import building
from anybatch._toolkits.configs._yaml import YamlMapping

if TYPE_CHECKING:
    from ppdet.data.source.dataset import DetDataset

SPLITS = ("TrainDataset", "EvalDataset")


def split_jobs(file: str, config: YamlMapping, options: DoctorOptions, *, is_compression: bool) -> SplitJobs:
    """`is_compression` says that `file` is an auto-compression config, and `config` its reader_config."""
    # Auto-compression reads the training set through EvalReader, and has no use for a TrainReader.
    trains = any(key in config for key in ("TrainReader", "SemiTrainReader", "architecture"))
    calibrates = is_compression or not trains
    readers = {"TrainDataset": "EvalReader" if calibrates else "TrainReader", "EvalDataset": "EvalReader"}
    jobs: SplitJobs = {}
    for dataset_name, reader_name in readers.items():
        if config.get(dataset_name) and isinstance(config.get(reader_name), YamlMapping):
            sections = DetSections(file, config, dataset_name, reader_name, calibrates, is_compression)
            jobs[dataset_name] = partial(_examine, sections, options)
    if not jobs:
        raise BatchError(f"{file} has no TrainReader or EvalReader. Give the file that you train with.")
    return jobs


def _examine(sections: DetSections, options: DoctorOptions) -> SplitReport:
    with _collecting_warnings() as warnings:
        with building(sections.reader_title):
            reader = build_reader(sections)
        try:
            with building(sections.dataset_title):
                dataset = build_dataset(sections, reader)
        except BatchError as error:
            if not warnings:
                raise
            raise BatchError(f"{error}. Its first warning: {warnings[0]}") from error
        dropped_records = warnings.copy()

        doctor_call = options.call_on(to_source(sections.file))
        samples = IsolatedSamples(dataset)
        with scan_dataset(
            samples, options, doctor_call, split=sections.dataset_name, judge_labels=False
        ) as context:
            check_failures(context)
            check_values(context)
            for position, finding in enumerate(context.findings):
                if finding.kind == "raises":
                    context.findings[position] = replace(finding, advice=RAISES_ADVICE)
            _check_classes(sections, context, dataset)
            commands = ReaderCheck(sections, reader, context, options.batch_size).run()

    if dropped_records:
        message = (
            f"PaddleDetection leaves out images or boxes, with {pluralize(len(dropped_records), 'warning')}."
        )
        advice = "Correct these records, or remove them."
        context.remark(DatasetRemark("record", "warning", message, advice, dropped_records))
    skipped = [entry for entry in list_skipped(context) if entry.kind != "field"]
    if has_json_annotations(dataset) and hasattr(dataset, "catid2clsid"):
        message = f"The boxes against their images. Use {coco_doctor_call(dataset)}."
        skipped.append(Skipped("annotations", message, files=(annotation_file(dataset),)))
    checked = f"the samples after the transforms of {sections.reader_name}, and a few batches of unlike ones"
    return SplitReport(context, context.findings, checked, skipped, commands)


def _check_classes(sections: DetSections, context: CheckContext, dataset: DetDataset) -> None:
    """Report classes beyond the config's `num_classes`."""
    classes = sections.config.get("num_classes")
    if not isinstance(classes, int) or sections.calibrates or not hasattr(dataset, "cname2cid"):
        return
    seen = {}
    for row, record in enumerate(dataset.roidbs[: context.count]):
        highest = np.max(record.get("gt_class", 0), initial=0)
        if highest >= classes:
            seen[row] = f"class {highest}"
    if not seen:
        return
    rows = list(seen)
    line = sections.config.lines["num_classes"]
    message = f"'gt_class' goes beyond the num_classes of {classes} ({line}) in {context.share(rows)}."
    advice = f"Classes are numbered as the annotations list them. Put this in {sections.file}:"
    fix = f"num_classes: {len(dataset.cname2cid)}"
    context.report("class", "error", ("gt_class",), rows, message, advice=advice, fix=fix, seen=seen)


@contextmanager
def _collecting_warnings() -> Iterator[list[str]]:
    """Collect the toolkit's warnings about records, and print nothing. It logs a traceback for each faulty sample."""
    messages: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and ".source" in record.name:
            messages.append(record.getMessage())
        return False

    with ExitStack() as undo:
        for name in list(logging.root.manager.loggerDict):
            if name.startswith("ppdet.data") or name == "reader":
                logger = logging.getLogger(name)
                logger.addFilter(collect)
                undo.callback(logger.removeFilter, collect)
        yield messages
