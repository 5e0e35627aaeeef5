"""Faulty records in the formats that the doctor reads, and malformed boxes and annotations in any dataset."""

from __future__ import annotations

import os

import numpy as np

from anybatch._core import Path, first_few
from anybatch._doctor import _fixes as fixes
from anybatch._doctor._checks._flaw_topics import FLAW_TOPICS, report_topic
from anybatch._doctor._context import CheckContext
from anybatch._doctor._results import DatasetRemark, pluralize
from anybatch._doctor._sources import CocoDataset, annotations_of

_ANNOTATIONS: Path = ("annotations",)
_OF_THE_IMAGE = ("image-id", "name", "size", "size-as-text", "other-size", "path", "foreign-path")


def check_records(context: CheckContext) -> None:
    dataset = context.file_dataset
    if isinstance(dataset, CocoDataset):
        _flaws_of_the_file(context, dataset)
        _remarks_on_the_file(context, dataset)
    else:
        _lost_in_the_index(context)
    if dataset:
        for remark in dataset.remarks:
            context.remark(remark)
    for path, topic, rows, examples in context.log.marked("flaw"):
        if topic not in FLAW_TOPICS or path not in context.all_fields:
            continue
        # Four numbers in a field without a name are boxes only if most of them could be.
        has_name = bool(path) and isinstance(path[-1], str)
        is_coco = "annotation" in next(iter(examples.values()))
        if has_name or is_coco or 2 * len(rows) <= context.count:
            report_topic(context, topic, path, rows, examples)


def _lost_in_the_index(context: CheckContext) -> None:
    """Annotations that a dataset's pycocotools index has dropped, which no sample can show."""
    coco = annotations_of(context.dataset)
    content = getattr(coco, "dataset", None)
    if coco is None or not isinstance(content, dict):
        return
    lost = len(content.get("annotations") or ()) - len(coco.anns)
    if lost > 0:
        message = f"In the dataset's COCO file, another annotation has taken the id of {pluralize(lost, 'annotation')}."
        advice = f"{FLAW_TOPICS['annotation-id'].advice} ab.doctor on the file names their images."
        context.report("record", "error", (), (), message, advice=advice, seen={})


def _flaws_of_the_file(context: CheckContext, coco: CocoDataset) -> None:
    found: dict[str, dict[int, str]] = {}

    sizes = np.zeros((context.count, 2), np.int64)
    if image := context.all_fields.get(("image",)):
        for group in image.groups:
            sizes[group.rows] = group.shapes[:, :2]
    for row, record in enumerate(coco.records[: context.count]):
        for flaw in record.flaws:
            found.setdefault(flaw.topic, {}).setdefault(row, flaw.seen)
        actual = tuple(sizes[row].tolist())
        if record.size and all(actual) and actual != record.size and not record.annotations:
            header = context.header(coco.files(row)[0])
            if header is None or header.upright != record.size:
                seen = "on record {} x {}, the file {} x {}".format(*record.size, *actual)
                found.setdefault("other-size", {})[row] = seen
    for topic, examples in found.items():
        path = ("image",) if topic in _OF_THE_IMAGE else _ANNOTATIONS
        fix = fixes.local_name(coco.root) if topic == "path" else ""
        report_topic(context, topic, path, np.array(list(examples)), examples, fix)


def _remarks_on_the_file(context: CheckContext, coco: CocoDataset) -> None:
    if orphans := coco.content.orphans:
        message = f"No image in the file owns {pluralize(len(orphans), 'annotation')}."
        advice = "Loaders pass over them, so their objects are lost. Add their images, or remove them."
        context.remark(DatasetRemark("record", "warning", message, advice, orphans), _ANNOTATIONS)
    if coco.content.absent:
        keys = first_few([f'"{key}"' for key in coco.content.absent])
        advice = "pycocotools and most detection datasets read these keys. Add them if yours does."
        context.report("record", "note", _ANNOTATIONS, (), f"No record has {keys}.", advice=advice, seen={})
    if coco.unlisted:
        first = len(coco) - len(coco.unlisted)
        message = f"{os.path.basename(coco.file)} does not list {pluralize(len(coco.unlisted), 'image')} in the folder."
        advice = "A dataset that reads the file never sees them. Here they come last, with no annotations."
        context.report(
            "unused", "note", ("image",), range(first, context.count), message, advice=advice, seen={}
        )
