"""Photographs with an EXIF rotation, and whether their annotations lie the same way.

A phone stores the sensor's pixels and a tag that says how to turn them. Annotation tools and OpenCV obey
the tag, and Pillow does not. Two things decide whether a sample is right:

                          annotated upright    annotated as stored
    loaded as stored      wrong                right
    loaded upright        right                wrong

How it was annotated shows in the size of the label's file or of the COCO record, unless the photograph is
square, upside down or mirrored. How it is loaded shows in the pixels, which are compared with the file's.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from anybatch._backends import Shape
from anybatch._core import Array, import_optional
from anybatch._doctor import _fixes as fixes
from anybatch._doctor._context import CheckContext, Descriptions
from anybatch._doctor._results import Severity, Skipped
from anybatch._doctor._scanning import ScannedField, small_rgb
from anybatch._doctor._sources import CocoDataset, refuse_huge_images, size_on_record
from anybatch._sizes import ImageHeader

PixelOrientation: TypeAlias = Literal["stored", "upright", "unknown"]

_WORDS = {
    2: "mirrored",
    3: "upside down",
    4: "mirrored and upside down",
    5: "mirrored and on its side",
    6: "on its side",
    7: "mirrored and on its side",
    8: "on its side",
}
_TURN = (
    "Pillow ignores the EXIF rotation of a photograph, while OpenCV and annotation tools apply it. Turn each "
    "image as it is opened, before any resize. Labels and boxes that were drawn upright stay as they are:"
)
_DO_NOT_TURN = "Their annotations fit the image as stored, so do not turn it. Pillow does not. With OpenCV:"
_SAVE_UPRIGHT = "PaddleSeg turns an image by its tag, and never a label. Save both upright, with no tag."
_COMPARED, _READS = 4, 8
"""This many rotated samples are compared with their files, and each is read this many times."""
_GIVE_UP = 16
"""After this many samples, the search for files that the dataset does not list is given up."""
_SIDE = 16
_ALIKE, _MARGIN = 0.6, 0.1
"""Two images, shrunk to `_SIDE` pixels, match if they correlate this well, and by this much more than the others."""
_MIRRORED = 2


class _SwapCause(NamedTuple):
    reason: str
    advice: str
    fix: str


def report_swapped(
    context: CheckContext, field: ScannedField, rows: Array, message: str, seen: Descriptions
) -> None:
    """Annotations whose height and width are the image's width and height, with the fix for each cause."""
    image = context.image or field
    sizes = image.sides()
    causes: dict[_SwapCause, list[int]] = {}
    for position, row in enumerate(rows.tolist()):
        # Reading a sample again for its file names is slow, and the first ones speak for the rest.
        header, label_header = _headers(context, row, load=position < _GIVE_UP)
        if header is None and causes:
            cause = next(iter(causes))
        else:
            cause = _cause_of_swap(header, label_header, tuple(sizes[row]))
        causes.setdefault(cause, []).append(row)
    for (reason, advice, fix), own_rows in causes.items():
        if fix and context.is_read_by_toolkit:
            advice, fix = _SAVE_UPRIGHT, ""
        context.report(
            "exif",
            "warning",
            field.path,
            own_rows,
            f"{message} in {context.share(own_rows)}. {reason}",
            advice=advice,
            fix=fix,
            seen=seen,
            file=lambda row: context.file(row, image.path),
            leave_out=True,
        )


def _headers(context: CheckContext, row: int, *, load: bool) -> tuple[ImageHeader | None, ImageHeader | None]:
    """The headers of a sample's image file and of its label file."""
    files = context.files_on_disk(row, load=load)
    image = context.header(files[0]) if files else None
    label = context.header(files[-1]) if len(files) > 1 else None
    return image, label


def _cause_of_swap(image: ImageHeader | None, label: ImageHeader | None, loaded_size: Shape) -> _SwapCause:
    if image is None:
        return _SwapCause("An EXIF rotation is the usual cause.", _TURN, fixes.upright())
    if _is_on_its_side(image) and loaded_size == image.upright:
        return _SwapCause("The dataset applies the images' EXIF rotation.", _DO_NOT_TURN, fixes.as_stored())
    if _is_on_its_side(image):
        return _SwapCause("The image files have an EXIF rotation.", _TURN, fixes.upright())
    if label is not None and _is_on_its_side(label):
        advice = "Turn each label as it is opened:"
        return _SwapCause("The label files have an EXIF rotation.", advice, fixes.upright("label"))
    advice = (
        "It may have been stripped after they were annotated, or height and width were written in the "
        "wrong order. Look at each with its annotations to see which way it must turn."
    )
    return _SwapCause("The image files have no EXIF rotation.", advice, "")


def check_rotation(context: CheckContext) -> None:
    for path, topic, rows, examples in context.log.marked("flaw"):
        if topic == "swapped" and path in context.all_fields:
            field = context.all_fields[path]
            message = f"{field.name} was annotated with height and width swapped"
            report_swapped(context, field, rows, message, examples)
    if context.image is None:
        return
    swapped: set[int] = set()
    for finding in context.findings:
        if finding.kind == "exif":
            swapped.update(finding.indices)
    orientations = _orientations(context)
    turned = {row: orientations[row] for row in sorted(orientations.keys() - swapped)}
    if turned:
        _report_turned(context, context.image, turned, some_are_swapped=bool(swapped))


def _report_turned(
    context: CheckContext, image: ScannedField, turned: dict[int, int], *, some_are_swapped: bool
) -> None:
    """Rotated images whose sizes agree with their annotations. `turned` has their orientations by index."""
    loaded = _how_loaded(context, image, turned)

    def report(severity: Severity, rows: Sequence[int], problem: str, advice: str, fix: str) -> None:
        if rows:
            context.report(
                "exif",
                severity,
                image.path,
                rows,
                f"The image has an EXIF rotation in {context.share(rows)}. {problem}",
                advice=advice,
                fix=fix,
                seen=lambda row: f"EXIF orientation {turned[row]}: stored {_WORDS[turned[row]]}",
                leave_out=severity == "warning",
            )

    drawn: dict[PixelOrientation, list[int]] = {"stored": [], "upright": [], "unknown": []}
    not_annotated = []
    is_annotated = _annotated(context)
    for row in turned:
        if is_annotated[row]:
            drawn[_how_drawn(context, row)].append(row)
        else:
            not_annotated.append(row)
    some_are_upright = bool(drawn["upright"]) or some_are_swapped
    if drawn["stored"] and not some_are_upright:
        # One tool made all of them, and it ignores the tag.
        drawn["stored"] = sorted(drawn["stored"] + drawn["unknown"])
        drawn["unknown"] = []

    if loaded == "upright":
        report("warning", drawn["stored"], "The dataset applies it.", _DO_NOT_TURN, fixes.as_stored())
        return
    depends_on_reader = "Which way up it is depends on who opens it."
    if some_are_upright:
        advice = "These were annotated as stored, and others upright. Turn only the others."
        report("note", drawn["stored"], depends_on_reader, advice, "")
    else:
        report("note", drawn["stored"], depends_on_reader, _DO_NOT_TURN, fixes.as_stored())
    if loaded == "stored":
        problem = "It was annotated upright, and the dataset loads it as stored."
        report("warning", drawn["upright"], problem, _TURN, fixes.upright())
        problem = (
            "Its size cannot show which way it was annotated. Most tools show it upright, and then the "
            "annotations do not fit the pixels as they are stored."
        )
        report("warning", drawn["unknown"], problem, _TURN, fixes.upright())
    else:
        problem = "The doctor could not tell whether the dataset applies it."
        report("note", sorted(drawn["upright"] + drawn["unknown"]), problem, _TURN, fixes.upright())
    if not drawn["stored"]:
        report("note", not_annotated, depends_on_reader, _TURN, fixes.upright())


def _is_on_its_side(header: ImageHeader) -> bool:
    return header.upright != (header.height, header.width)


def _orientations(context: CheckContext) -> dict[int, int]:
    """The orientation of each image that has one, from the scan and from the files that the dataset lists."""
    found: dict[int, int] = {}
    for _, orientation, rows, _ in context.log.marked("turned"):
        found.update(dict.fromkeys(rows.tolist(), int(orientation)))
    if context.file_dataset:
        return found
    opened = 0
    listed = 0 if context.stream else context.count
    for row in range(listed):
        files = context.files_on_disk(row, load=False)
        header = context.header(files[0]) if files else None
        if header:
            opened += 1
            if header.orientation != 1:
                found[row] = header.orientation
        elif row >= _GIVE_UP and not opened:
            break
    if opened < context.count and not found and _annotated(context).any() and not context.files_on_disk(0):
        message = "The EXIF rotation of the image files, as the dataset lists none that can be found."
        context.skipped.append(Skipped("check", message))
    return found


def _annotated(context: CheckContext) -> Array:
    """A flag for each sample that has a mask, boxes or points."""
    flags = np.zeros(context.count, bool)
    for field in context.fields:
        for group in field.groups:
            if group.form.role in ("mask", "boxes") or "point" in str(field.path[-1:]):
                flags[group.rows[group.shapes.all(axis=1)]] = True
    return flags


def _how_drawn(context: CheckContext, row: int) -> PixelOrientation:
    """Which way a sample was annotated, by the size of its label file or of its COCO record."""
    header, label = _headers(context, row, load=False)
    if header is None:
        return "unknown"
    if label is not None and label.orientation == header.orientation:
        return "stored" if context.file_dataset else "unknown"  # It was saved with the photograph's tag.
    if not _is_on_its_side(header):
        return "unknown"
    size: tuple[int, ...] | None = None
    if label is not None:
        size = label.height, label.width
    elif isinstance(context.file_dataset, CocoDataset):
        size = context.file_dataset.records[row].size
    elif not context.stream:
        size = size_on_record(context.dataset, row)
    if size == header.upright:
        return "upright"
    return "stored" if size == (header.height, header.width) else "unknown"


def _how_loaded(context: CheckContext, image: ScannedField, turned: dict[int, int]) -> PixelOrientation:
    """What the first few rotated samples agree on. They are read several times, since a flip may be random."""
    if context.file_dataset:
        return "stored"
    votes: set[PixelOrientation] = set()
    rows = [row for row in turned if image.has_shape[row]]
    # A mirror image cannot be told from a random flip, so the others go first.
    rows.sort(key=lambda row: turned[row] == _MIRRORED)
    for row in rows[:_COMPARED]:
        if turned[row] == _MIRRORED and votes - {"unknown"}:
            break
        files = context.files_on_disk(row)
        own: set[PixelOrientation] = set()
        for _ in range(_READS if files else 0):
            with suppress(Exception), refuse_huge_images(), np.errstate(all="ignore"):
                own.add(_compare(context.value(row, image.path), files[0], turned[row]))
        # Under a random crop, one mirrored read may match by chance.
        if turned[row] != _MIRRORED or len(own) == 1:
            votes |= own
    votes.discard("unknown")
    context.note_partial_check(rows, _COMPARED, "Whether the dataset applies an EXIF rotation")
    if len(votes) == 1:
        return votes.pop()
    # Pillow drops the tag from a picture that it has turned.
    still_tagged = any(path == image.path for path, *_ in context.log.marked("turned"))
    return "stored" if still_tagged and not votes else "unknown"


def _compare(value: object, file: str, orientation: int) -> PixelOrientation:
    """Which way a loaded image lies, by its likeness to its file as stored and upright. It may be flipped too."""
    pillow = import_optional("PIL.Image")
    operations = import_optional("PIL.ImageOps")
    with pillow.open(file) as stored:
        stored.draft(None, (8 * _SIDE, 8 * _SIDE))  # A JPEG then decodes at a fraction of its size.
        ways = {
            "stored": small_rgb(stored),
            "upright": small_rgb(operations.exif_transpose(stored)),
        }

    def shrink(pixels: Array) -> Array:
        grey = pillow.fromarray(pixels.mean(axis=2, dtype=np.float32))
        return np.asarray(grey.resize((_SIDE, _SIDE), pillow.Resampling.BOX))

    seen = shrink(small_rgb(value)).ravel()
    scores = {}
    for way, pixels in ways.items():
        small = shrink(pixels)
        views = [small] if orientation == _MIRRORED else [small, small[:, ::-1]]
        scores[way] = max(np.corrcoef(seen, view.ravel())[0, 1] for view in views)
    if scores["stored"] >= max(_ALIKE, scores["upright"] + _MARGIN):
        return "stored"
    if scores["upright"] >= max(_ALIKE, scores["stored"] + _MARGIN):
        return "upright"
    return "unknown"
