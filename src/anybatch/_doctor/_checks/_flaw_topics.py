"""The wording of the finding for each `Flaw.topic`."""

from __future__ import annotations

from typing import NamedTuple

from anybatch._core import Array, Path
from anybatch._doctor._context import CheckContext
from anybatch._doctor._results import Severity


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
