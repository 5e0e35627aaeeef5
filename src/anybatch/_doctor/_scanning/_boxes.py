"""Looking at one sample's boxes.

Four numbers do not say whether they are two corners, or a corner or a centre with a size. COCO annotations
and torchvision's `BoundingBoxes` do. Of other boxes, this marks what is impossible in every format, and
what each shows about the format. In an image 100 wide:

    (10, 10, -5, 20)   a negative size, or a far corner outside: wrong in any format
    (60, 10, 90, 20)   90 is no size from a corner: the box would end at 150
    (10, 10, 50, 20)   50 is no size around a centre: the box would start at -15
    (60, 10, 30, 20)   "backwards": wrong if the dataset's other boxes rule out both kinds of size
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from math import isfinite
from typing import Any

from anybatch._backends import backend_of
from anybatch._core import decode_raw
from anybatch._doctor._results import Flaw, short_repr
from anybatch._doctor._sources import (
    BoxNumbers,
    CocoAnnotations,
    CocoIndex,
    ImageSize,
    annotation_name,
    as_box,
    flaws_apart_from_box,
)

_COCO_KEYS = frozenset({"category_id", "image_id", "iscrowd", "segmentation", "bbox_mode"})
_OVERHANG = 0.05
"""Real boxes often reach a little beyond the edge."""


def flaws_of_boxes(
    value: Any, size: ImageSize | None, is_on_its_side: bool, coco: CocoIndex | None
) -> Iterator[Flaw]:
    """`value` is an array of boxes, or a list of boxes or of annotations.

    `size` is the image's, and `is_on_its_side` says that its EXIF rotation swaps height and width.
    """
    annotated_size = getattr(value, "canvas_size", None)
    # The helpers add to this the corners of the boxes that they find well-formed.
    corners: list[BoxNumbers] = []
    order_is_known = True
    are_annotations = isinstance(value, list) and isinstance(value[0], Mapping)
    if are_annotations and _follow_coco(value):
        annotated_size = annotated_size or _size_on_record(value[0], coco)
        yield from _annotations(value, annotated_size, corners)
    else:
        if are_annotations:
            value = [entry["bbox"] for entry in value]
        malformed: list[Flaw] = []
        boxes = _rows(value, malformed)
        yield from malformed
        if annotated_size is not None:
            yield from _typed(boxes, value.format.name.lower(), corners)
        else:
            order_is_known = False
            yield from _untyped(boxes, size, corners)
    if size is None:
        return
    height, width = size
    if annotated_size is not None and tuple(annotated_size) != size:
        topic = "swapped" if tuple(annotated_size) == (width, height) else "stale"
        yield Flaw(
            topic,
            f"annotated at {annotated_size[0]} x {annotated_size[1]}, but the image is {height} x {width}",
        )
    elif corners:
        yield from _outside(corners, size, is_on_its_side, order_is_known)


def _follow_coco(entries: list[Mapping[str, object]]) -> bool:
    """Whether a "bbox" is a corner and a size. Other toolkits' records, such as MMDetection's, hold two corners."""
    if isinstance(entries, CocoAnnotations):
        return True
    all_have_boxes = all(isinstance(entry, Mapping) and "bbox" in entry for entry in entries)
    return not all_have_boxes or not _COCO_KEYS.isdisjoint(entries[0]) or len(entries[0]) == 1


def _rows(value: Any, flaws: list[Flaw]) -> list[BoxNumbers]:
    """The boxes that are four finite numbers, apart from padding. The malformed ones go to `flaws`."""
    boxes: list[BoxNumbers] = []
    if backend := backend_of(value):
        values = decode_raw(backend.to_numpy(value), backend.dtype_name(value))
        # NaN in an array has a finding of its own.
        boxes = [tuple(row) for row in values.reshape(-1, 4).tolist() if isfinite(sum(row))]
    else:
        for row in value:
            if box := as_box(row):
                boxes.append(box)
            else:
                flaws.append(Flaw("malformed", f"one is {short_repr(row)}"))
    # Datasets that pad boxes themselves fill whole rows with 0 or -1.
    return [box for box in boxes if not box[0] == box[1] == box[2] == box[3] <= 0]


def _size_on_record(entry: Mapping[str, Any], coco: CocoIndex | None) -> ImageSize | None:
    """The size that the box was drawn for, if the dataset has left it as the file has it."""
    if coco is None:
        return None
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        stored = coco.anns[entry["id"]]
        if list(stored["bbox"]) == list(entry["bbox"]):
            image = coco.imgs[stored["image_id"]]
            return int(image["height"]), int(image["width"])
    return None


def _annotations(
    entries: Sequence[object], annotated_size: ImageSize | None, well_formed: list[BoxNumbers]
) -> Iterator[Flaw]:
    from_file = isinstance(entries, CocoAnnotations)
    for entry in entries:
        if not isinstance(entry, Mapping):
            yield Flaw("malformed", f"an annotation is {short_repr(entry)}")
            continue
        yield from flaws_apart_from_box(entry, annotated_size)
        if "bbox" not in entry:
            if not from_file:  # A file's keys are compared across all of its images.
                yield Flaw("key", f'{annotation_name(entry)} has no "bbox"')
            continue
        box = as_box(entry["bbox"])
        topic = "malformed"
        if box is not None:
            # Detectron2 numbers its formats, and 0 is two corners.
            corners = _corners(box, "xyxy" if entry.get("bbox_mode") == 0 else "xywh")
            topic = _shape_flaw(corners)
            if not topic and from_file and max(box) <= 1 and annotated_size and min(annotated_size) > 1:
                topic = "fractions"
            if not topic:
                well_formed.append(corners)
        if topic:
            yield Flaw(topic, f'{annotation_name(entry)} has the "bbox" {short_repr(entry["bbox"])}')


def _typed(boxes: list[BoxNumbers], box_format: str, well_formed: list[BoxNumbers]) -> Iterator[Flaw]:
    for box in boxes:
        corners = _corners(box, box_format)
        if topic := _shape_flaw(corners):
            yield Flaw(topic, f"{_format_box(box)} as {box_format}")
        else:
            well_formed.append(corners)


def _untyped(
    boxes: list[BoxNumbers], size: ImageSize | None, well_formed: list[BoxNumbers]
) -> Iterator[Flaw]:
    """Boxes of unknown format. The third and fourth numbers are a far corner, or a width and a height."""
    if not boxes:
        return
    firsts, seconds, thirds, fourths = zip(*boxes)
    # In every format, the boxes reach at least this far.
    right, bottom = max(*firsts, *thirds), max(*seconds, *fourths)
    left, top = min(firsts), min(seconds)
    # A corner may lie a little before the image, or far if the box has been moved with a crop.
    far_out = size is not None and min(left, top) < -max(size)
    well_formed.append((left, top, right, bottom) if far_out else (0, 0, right, bottom))
    # No coordinate can exceed the limit. Without an image, boxes in pixels show nothing about their format.
    limit = 0.0
    if max(right, bottom) <= 1 + _OVERHANG:
        limit = 1 + _OVERHANG
    elif size is not None:
        limit = max(size) * (1 + _OVERHANG) + 1
    margin = -_OVERHANG * limit
    not_from_a_corner = not_from_a_centre = False
    for box in boxes:
        x, y, third, fourth = box
        if third < 0 or fourth < 0:
            yield Flaw("negative", _format_box(box))
        elif third < x or fourth < y:
            yield Flaw("backwards", _format_box(box))
        elif third <= limit and fourth <= limit:
            not_from_a_corner = not_from_a_corner or x + third > limit or y + fourth > limit
            if not not_from_a_centre:
                starts_early = x - third / 2 < margin or y - fourth / 2 < margin
                not_from_a_centre = starts_early or x + third / 2 > limit or y + fourth / 2 > limit
    if not_from_a_corner:
        yield Flaw("not-from-a-corner", "")
    if not_from_a_centre:
        yield Flaw("not-from-a-centre", "")


def _outside(
    corners: list[BoxNumbers], size: ImageSize, is_on_its_side: bool, order_is_known: bool
) -> Iterator[Flaw]:
    """Boxes of unknown order are tried both as x, y and as y, x. `check_boxes` takes the order that fits better."""
    lefts, tops, rights, bottoms = zip(*corners)
    left, top, right, bottom = min(lefts), min(tops), max(rights), max(bottoms)
    height, width = size

    def fits(x: float, y: float) -> bool:
        return x <= width * (1 + _OVERHANG) + 1 and y <= height * (1 + _OVERHANG) + 1

    image = f"in an image {width} wide and {height} high"
    if left < -width * _OVERHANG - 1 or top < -height * _OVERHANG - 1:
        yield Flaw("outside", f"they start at x={left:.0f}, y={top:.0f} {image}")
        return
    if not order_is_known:
        readings = [("outside-xy", right, bottom), ("outside-yx", bottom, right)]
    elif is_on_its_side and fits(bottom, right):
        readings = [("swapped", right, bottom)]
    else:
        readings = [("outside", right, bottom)]
    for topic, x, y in readings:
        if not fits(x, y):
            yield Flaw(topic, f"they reach x={x:.0f}, y={y:.0f} {image}")


def _corners(box: BoxNumbers, box_format: str) -> BoxNumbers:
    x, y, width, height = box
    if box_format == "xywh":
        return x, y, x + width, y + height
    if box_format == "cxcywh":
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return box


def _shape_flaw(corners: BoxNumbers) -> str:
    left, top, right, bottom = corners
    if right < left or bottom < top:
        return "negative"
    if right == left or bottom == top:
        return "flat"
    return ""


def _format_box(box: BoxNumbers) -> str:
    return "({:g}, {:g}, {:g}, {:g})".format(*box)
