"""Faulty records in the formats that the doctor reads, and malformed boxes and annotations in any dataset."""

from __future__ import annotations

import os
from typing import NamedTuple

import numpy as np

from anybatch._core import Array, Path, first_few
from anybatch._doctor import _fixes as fixes
from anybatch._doctor._context import CheckContext
from anybatch._doctor._results import DatasetRemark, Severity, pluralize
from anybatch._doctor._sources import CocoDataset, annotations_of


class FlawTopic(NamedTuple):
    """`problem` is followed by "in 2 of 50 samples". `leave_out` is false where the sample itself is sound."""

    kind: str
    severity: Severity
    problem: str
    advice: str
    leave_out: bool = True


FLAW_TOPICS = {
    "malformed": FlawTopic(
        "boxes", "error", "A box is not four finite numbers", "Correct or remove these boxes."
    ),
    "negative": FlawTopic(
        "boxes",
        "warning",
        "A box is inside out, with a negative width or height,",
        "Some tools write that for a box drawn from right to left or upwards. Put its corners in order.",
    ),
    "flat": FlawTopic(
        "boxes",
        "warning",
        "A box has no width or no height",
        "A stray click leaves one, and so does a crop. Remove it, together with its class and its mask.",
    ),
    "fractions": FlawTopic(
        "boxes",
        "warning",
        "A box lies within the first pixel",
        "It seems to be in fractions of the image, as YOLO has them. COCO takes left, top, width and height in pixels.",
    ),
    "segmentation": FlawTopic(
        "segmentation",
        "error",
        "A segmentation cannot be drawn",
        "It must be a list of polygons of three points or more, or run lengths that cover the image once.",
    ),
    "no-pixel": FlawTopic(
        "blank", "warning", "An object's mask has nothing in it", "Draw it again, or remove the annotation."
    ),
    "value": FlawTopic(
        "record",
        "warning",
        "An annotation has a value of the wrong kind",
        '"area" is a number from 0, "iscrowd" is 0 or 1, and "keypoints" are triples of x, y and visibility.',
    ),
    "key": FlawTopic(
        "record", "error", "An annotation lacks a key that others have", "Add it, or remove the annotation."
    ),
    "usual-key": FlawTopic(
        "record",
        "warning",
        "An annotation lacks a key that most have",
        "Add it if your dataset or your evaluation reads it.",
        leave_out=False,
    ),
    "category": FlawTopic(
        "record",
        "error",
        "An annotation has a category that the file does not list",
        'Give it the "id" of an entry of "categories", of the same type.',
    ),
    "annotation-id": FlawTopic(
        "record",
        "error",
        "An annotation has no id of its own",
        "pycocotools looks annotations up by id, and gives one image the objects of another. Number them afresh.",
    ),
    "image-id": FlawTopic(
        "record",
        "error",
        "An image has no id of its own",
        "Give each image its own, and its annotations the same. Merging two files is the usual cause.",
    ),
    "id-type": FlawTopic(
        "record",
        "error",
        "An id is text in one place and a number in another",
        "pycocotools finds no annotations for these images. Write ids with one type.",
    ),
    "name": FlawTopic("record", "error", "An image has no file name", "Add it, or remove the image."),
    "size": FlawTopic(
        "record",
        "error",
        "An image has no height and width in whole pixels",
        "Put in those of its file. Masks are drawn at that size.",
    ),
    "size-as-text": FlawTopic(
        "record",
        "warning",
        "An image's height or width is text",
        "Write it as a number. pycocotools cannot draw masks otherwise.",
        leave_out=False,
    ),
    "other-size": FlawTopic(
        "record",
        "warning",
        "An image's file has another size than its record",
        "Put in the file's. These images have no annotations to scale.",
        leave_out=False,
    ),
    "path": FlawTopic(
        "path",
        "error",
        "A file name does not open as it is written, though the file is here,",
        'It has the slashes, the folders or the letter case of another machine. Apply this to each "file_name":',
        leave_out=False,
    ),
    "foreign-path": FlawTopic(
        "path",
        "warning",
        "A file name has backslashes or an absolute path",
        "It will not open on other machines. Write it relative to the images' folder, with forward slashes.",
        leave_out=False,
    ),
    "feature": FlawTopic(
        "record",
        "error",
        "A feature is not what the Object Detection API's decoder parses",
        "Write it with the type that is named.",
    ),
    "lengths": FlawTopic(
        "record",
        "error",
        "The lists that describe the objects have different lengths",
        "Give every list under image/object one entry for each object.",
    ),
    "format": FlawTopic(
        "record",
        "error",
        "An image is not JPEG, PNG, GIF or BMP, which the Object Detection API decodes,",
        "Convert it to JPEG. A file's suffix does not say what is in it.",
    ),
    "stated-size": FlawTopic(
        "record",
        "warning",
        "The height and width on record are not the image's",
        "Put in the image's own. Boxes that were divided by the wrong size miss their objects.",
    ),
    "background": FlawTopic(
        "record",
        "warning",
        "A class is below 1",
        "The Object Detection API keeps 0 for the background. Number the classes from 1, as in the label map.",
    ),
    "not-fractions": FlawTopic(
        "boxes",
        "warning",
        "A box lies outside 0 to 1",
        "Divide x by the image's width and y by its height, and clip what is cut off by the edge.",
    ),
    "frame-size": FlawTopic(
        "size",
        "error",
        "The frames change their size",
        "Such frames cannot be stacked into one clip. Encode the video again at one size.",
    ),
    "turned-video": FlawTopic(
        "exif",
        "note",
        "A video has a rotation tag",
        "OpenCV and players turn its frames, and PyAV does not. The sizes here are as stored.",
        leave_out=False,
    ),
}

_ANNOTATIONS: Path = ("annotations",)
_OF_THE_IMAGE = ("image-id", "name", "size", "size-as-text", "other-size", "path", "foreign-path")


def check_records(context: CheckContext) -> None:
    if isinstance(context.file_dataset, CocoDataset):
        _flaws_of_the_file(context, context.file_dataset)
        _remarks_on_the_file(context, context.file_dataset)
    else:
        _lost_in_the_index(context)
    for remark in context.file_dataset.remarks if context.file_dataset else ():
        context.remark(remark)
    for path, topic, rows, examples in context.log.marked("flaw"):
        # Four numbers in a field without a name are boxes only if most of them could be.
        has_name = bool(path) and isinstance(path[-1], str)
        is_coco = "annotation" in next(iter(examples.values()))
        if (
            topic in FLAW_TOPICS
            and path in context.all_fields
            and (has_name or is_coco or 2 * len(rows) <= context.count)
        ):
            report_topic(context, topic, path, rows, examples)


def report_topic(
    context: CheckContext, name: str, path: Path, rows: Array, seen: dict[int, str], fix: str = ""
) -> None:
    topic = FLAW_TOPICS[name]
    message = f"{topic.problem} in {context.share(rows)}."
    context.report(
        topic.kind,
        topic.severity,
        path,
        rows,
        message,
        advice=topic.advice,
        fix=fix,
        seen=seen,
        leave_out=topic.leave_out,
    )


def _lost_in_the_index(context: CheckContext) -> None:
    """Annotations that a dataset's pycocotools index has dropped, which no sample can show."""
    coco = annotations_of(context.dataset)
    content = getattr(coco, "dataset", None)
    if not isinstance(content, dict):
        return
    lost = len(content.get("annotations") or ()) - len(coco.anns)
    if lost > 0:
        message = f"In the dataset's COCO file, another annotation has taken the id of {pluralize(lost, 'annotation')}."
        advice = f"{FLAW_TOPICS['annotation-id'].advice} ab.doctor on the file names their images."
        context.report("record", "error", (), (), message, advice=advice, seen={})


def _flaws_of_the_file(context: CheckContext, coco: CocoDataset) -> None:
    found: dict[str, dict[int, str]] = {}
    image = context.all_fields.get(("image",))
    sizes = np.zeros((context.count, 2), np.int64)
    for group in image.groups if image else ():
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
