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
from typing import Literal, TypeAlias

import numpy as np

from anybatch._core import Array, import_optional
from anybatch._doctor import _fixes as fixes
from anybatch._doctor._context import CheckContext, Descriptions
from anybatch._doctor._results import Severity, Skipped
from anybatch._doctor._scanning import ScannedField, small_rgb
from anybatch._doctor._sources import CocoDataset, refuse_huge_images, size_on_record
from anybatch._sizes import Header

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
_GIVE_UP = 16
_SIDE = 16
_ALIKE, _MARGIN = 0.6, 0.1


def report_swapped(
    context: CheckContext, field: ScannedField, rows: Array, message: str, seen: Descriptions
) -> None:
    """Annotations whose height and width are the image's width and height, with the fix for each cause."""
    image = context.image or field
    sizes = image.sides()
    causes: dict[tuple[str, str, str], list[int]] = {}
    for row in rows.tolist():
        # Reading a sample again for its file names is slow, and the first ones speak for the rest.
        files = context.files_on_disk(row, load=sum(map(len, causes.values())) < _GIVE_UP)
        header = context.header(files[0]) if files else None
        label = context.header(files[-1]) if len(files) > 1 else None
        if header is None and causes:
            cause = next(iter(causes))
        elif header is None:
            cause = "An EXIF rotation is the usual cause.", _TURN, fixes.upright()
        elif _is_on_its_side(header) and tuple(sizes[row]) == header.upright:
            cause = "The dataset applies the images' EXIF rotation.", _DO_NOT_TURN, fixes.as_stored()
        elif _is_on_its_side(header):
            cause = "The image files have an EXIF rotation.", _TURN, fixes.upright()
        elif label is not None and _is_on_its_side(label):
            cause = (
                "The label files have an EXIF rotation.",
                "Turn each label as it is opened:",
                fixes.upright("label"),
            )
        else:
            advice = (
                "It may have been stripped after they were annotated, or height and width were written in the "
                "wrong order. Look at each with its annotations to see which way it must turn."
            )
            cause = "The image files have no EXIF rotation.", advice, ""
        causes.setdefault(cause, []).append(row)
    for (reason, advice, fix), own in causes.items():
        if fix and context.is_read_by_toolkit:
            advice, fix = _SAVE_UPRIGHT, ""
        context.report(
            "exif",
            "warning",
            field.path,
            own,
            f"{message} in {context.share(own)}. {reason}",
            advice=advice,
            fix=fix,
            seen=seen,
            file=lambda row: context.file(row, image.path),
            leave_out=True,
        )


def check_rotation(context: CheckContext) -> None:
    for path, topic, rows, examples in context.log.marked("flaw"):
        if topic == "swapped" and (field := context.all_fields.get(path)):
            report_swapped(
                context, field, rows, f"{field.name} was annotated with height and width swapped", examples
            )
    image = context.image
    if image is None:
        return
    reported = {row for finding in context.findings if finding.kind == "exif" for row in finding.indices}
    turned = {row: way for row, way in sorted(_orientations(context).items()) if row not in reported}
    if not turned:
        return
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

    drawn: dict[PixelOrientation | None, list[int]] = {"stored": [], "upright": [], "unknown": [], None: []}
    annotated = _annotated(context)
    for row in turned:
        drawn[_how_drawn(context, row) if annotated[row] else None].append(row)
    if drawn["stored"] and not drawn["upright"] and not reported:
        # One tool made all of them, and it ignores the tag.
        drawn["stored"], drawn["unknown"] = sorted(drawn["stored"] + drawn["unknown"]), []

    if loaded == "upright":
        report("warning", drawn["stored"], "The dataset applies it.", _DO_NOT_TURN, fixes.as_stored())
        return
    advice, fix = _DO_NOT_TURN, fixes.as_stored()
    if drawn["upright"] or reported:
        advice, fix = "These were annotated as stored, and others upright. Turn only the others.", ""
    report("note", drawn["stored"], "Which way up it is depends on who opens it.", advice, fix)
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
        report("note", drawn[None], "Which way up it is depends on who opens it.", _TURN, fixes.upright())


def _is_on_its_side(header: Header) -> bool:
    return header.upright != (header.height, header.width)


def _orientations(context: CheckContext) -> dict[int, int]:
    """The orientation of each image that has one, from the scan and from the files that the dataset lists."""
    found: dict[int, int] = {}
    for _, orientation, rows, _ in context.log.marked("turned"):
        found.update(dict.fromkeys(rows.tolist(), int(orientation)))
    if context.file_dataset:
        return found
    opened = 0
    for row in range(0 if context.stream else context.count):
        files = context.files_on_disk(row, load=False)
        if header := context.header(files[0]) if files else None:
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
    files = context.files_on_disk(row, load=False)
    header = context.header(files[0]) if files else None
    label = context.header(files[-1]) if len(files) > 1 else None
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
    rows.sort(key=lambda row: turned[row] == 2)
    for row in rows[:_COMPARED]:
        if turned[row] == 2 and votes - {"unknown"}:
            break
        files = context.files_on_disk(row)
        own: set[PixelOrientation] = set()
        for _ in range(_READS if files else 0):
            with suppress(Exception), refuse_huge_images(), np.errstate(all="ignore"):
                own.add(_compare(context.value(row, image.path), files[0], turned[row]))
        # Under a random crop, one mirrored read may match by chance.
        if turned[row] != 2 or len(own) == 1:
            votes |= own
    votes.discard("unknown")
    context.note_partial_check(rows, _COMPARED, "Whether the dataset applies an EXIF rotation")
    if len(votes) == 1:
        return votes.pop()
    # Pillow drops the tag from a picture that it has turned.
    still_tagged = any(path == image.path for path, *_ in context.log.marked("turned"))
    return "stored" if still_tagged and not votes else "unknown"


def _compare(value: object, file: str, orientation: int) -> PixelOrientation:
    pillow, operations = import_optional("PIL.Image"), import_optional("PIL.ImageOps")
    with pillow.open(file) as stored:
        stored.draft(None, (8 * _SIDE, 8 * _SIDE))  # A JPEG then decodes at a fraction of its size.
        ways = {
            "stored": small_rgb(stored, False),
            "upright": small_rgb(operations.exif_transpose(stored), False),
        }

    def sketch(pixels: Array) -> Array:
        grey = pillow.fromarray(pixels.mean(axis=2, dtype=np.float32))
        return np.asarray(grey.resize((_SIDE, _SIDE), pillow.Resampling.BOX))

    seen = sketch(small_rgb(value, False)).ravel()
    scores = {}
    for way, pixels in ways.items():
        small = sketch(pixels)
        views = [small] if orientation == 2 else [small, small[:, ::-1]]
        scores[way] = max(np.corrcoef(seen, view.ravel())[0, 1] for view in views)
    if scores["stored"] >= max(_ALIKE, scores["upright"] + _MARGIN):
        return "stored"
    if scores["upright"] >= max(_ALIKE, scores["stored"] + _MARGIN):
        return "upright"
    return "unknown"
