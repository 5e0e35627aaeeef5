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
    ImageSize,
    annotation_name,
    as_box,
    flaws_beside_the_box,
)

_COCO_KEYS = frozenset({"category_id", "image_id", "iscrowd", "segmentation", "bbox_mode"})
_OVERHANG = 0.05
"""Real boxes often reach a little beyond the edge."""


def flaws_of_boxes(value: Any, size: ImageSize | None, turned: bool, coco: Any) -> Iterator[Flaw]:
    """`size` is the image's, and `turned` says that it has an EXIF rotation. `coco` is the dataset's index."""
    made_for = getattr(value, "canvas_size", None)
    reach: list[BoxNumbers] = []
    orders: tuple[str, ...] = ("",)
    are_records = isinstance(value, list) and isinstance(value[0], Mapping)
    if are_records and not _follow_coco(value):
        value, are_records = [entry["bbox"] for entry in value], False
    if are_records:
        made_for = made_for or _size_on_record(value[0], coco)
        yield from _annotations(value, made_for, reach)
    else:
        malformed: list[Flaw] = []
        boxes = _rows(value, malformed)
        yield from malformed
        if made_for is not None:
            yield from _typed(boxes, value.format.name.lower(), reach)
        else:
            orders = ("-xy", "-yx")
            yield from _untyped(boxes, size, reach)
    if size is None:
        return
    height, width = size
    if made_for is not None and tuple(made_for) != size:
        topic = "swapped" if tuple(made_for) == (width, height) else "stale"
        yield Flaw(topic, f"annotated at {made_for[0]} x {made_for[1]}, but the image is {height} x {width}")
    elif reach:
        yield from _outside(reach, size, turned, orders)


def _follow_coco(entries: list[Any]) -> bool:
    """Whether a "bbox" is a corner and a size. Other toolkits' records, such as MMDetection's, hold two corners."""
    if isinstance(entries, CocoAnnotations):
        return True
    plain = all(isinstance(entry, Mapping) and "bbox" in entry for entry in entries)
    return not plain or not _COCO_KEYS.isdisjoint(entries[0]) or len(entries[0]) == 1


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


def _size_on_record(entry: Mapping[str, Any], coco: Any) -> ImageSize | None:
    """The size that the box was drawn for, if the dataset has left it as the file has it."""
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        stored = coco.anns[entry["id"]]
        if list(stored["bbox"]) == list(entry["bbox"]):
            image = coco.imgs[stored["image_id"]]
            return int(image["height"]), int(image["width"])
    return None


def _annotations(entries: list[Any], made_for: ImageSize | None, reach: list[BoxNumbers]) -> Iterator[Flaw]:
    from_file = isinstance(entries, CocoAnnotations)
    for entry in entries:
        if not isinstance(entry, Mapping):
            yield Flaw("malformed", f"an annotation is {short_repr(entry)}")
            continue
        yield from flaws_beside_the_box(entry, made_for)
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
            if not topic and from_file and max(box) <= 1 and made_for and min(made_for) > 1:
                topic = "fractions"
            if not topic:
                reach.append(corners)
        if topic:
            yield Flaw(topic, f'{annotation_name(entry)} has the "bbox" {short_repr(entry["bbox"])}')


def _typed(boxes: list[BoxNumbers], box_format: str, reach: list[BoxNumbers]) -> Iterator[Flaw]:
    for box in boxes:
        corners = _corners(box, box_format)
        if topic := _shape_flaw(corners):
            yield Flaw(topic, f"{_format_box(box)} as {box_format}")
        else:
            reach.append(corners)


def _untyped(boxes: list[BoxNumbers], size: ImageSize | None, reach: list[BoxNumbers]) -> Iterator[Flaw]:
    if not boxes:
        return
    firsts, seconds, thirds, fourths = zip(*boxes)
    # In every format, the boxes reach at least this far.
    right, bottom = max(*firsts, *thirds), max(*seconds, *fourths)
    left, top = min(firsts), min(seconds)
    # A corner may lie a little before the image, or far if the box has been moved with a crop.
    far_out = size is not None and min(left, top) < -max(size)
    reach.append((left, top, right, bottom) if far_out else (0, 0, right, bottom))
    limit = 0.0
    if max(right, bottom) <= 1 + _OVERHANG:
        limit = 1 + _OVERHANG
    elif size is not None:
        limit = max(size) * (1 + _OVERHANG) + 1
    margin = -_OVERHANG * limit
    not_from_a_corner = not_from_a_centre = False
    for box in boxes:
        a, b, c, d = box
        if c < 0 or d < 0:
            yield Flaw("negative", _format_box(box))
        elif c < a or d < b:
            yield Flaw("backwards", _format_box(box))
        elif c <= limit and d <= limit:
            not_from_a_corner = not_from_a_corner or a + c > limit or b + d > limit
            if not not_from_a_centre:
                starts_early = a - c / 2 < margin or b - d / 2 < margin
                not_from_a_centre = starts_early or a + c / 2 > limit or b + d / 2 > limit
    if not_from_a_corner:
        yield Flaw("not-from-a-corner", "")
    if not_from_a_centre:
        yield Flaw("not-from-a-centre", "")


def _outside(reach: list[BoxNumbers], size: ImageSize, turned: bool, orders: Sequence[str]) -> Iterator[Flaw]:
    lefts, tops, rights, bottoms = zip(*reach)
    left, top, right, bottom = min(lefts), min(tops), max(rights), max(bottoms)
    height, width = size

    def fits(x: float, y: float) -> bool:
        return x <= width * (1 + _OVERHANG) + 1 and y <= height * (1 + _OVERHANG) + 1

    image = f"in an image {width} wide and {height} high"
    if left < -width * _OVERHANG - 1 or top < -height * _OVERHANG - 1:
        yield Flaw("outside", f"they start at x={left:.0f}, y={top:.0f} {image}")
        return
    for order, x, y in zip(orders, (right, bottom), (bottom, right)):
        if not fits(x, y):
            topic = "swapped" if turned and not order and fits(y, x) else f"outside{order}"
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
