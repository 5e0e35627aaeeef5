"""What can be wrong inside one COCO annotation. Any JSON value may stand where a number should."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import isfinite
from typing import Any

from anybatch._core import BatchError
from anybatch._doctor._results import Flaw, short_repr
from anybatch.geometry import decode_run_lengths

BoxNumbers = tuple[float, float, float, float]
ImageSize = tuple[int, int]

_NO_PIXEL = "has run lengths of background alone"


def are_numbers(values: Any) -> bool:
    """Whether this is a flat sequence of finite numbers."""
    if isinstance(values, (str, bytes, Mapping)):
        return False
    try:
        return isfinite(sum(values))
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False


def as_box(values: Any) -> BoxNumbers | None:
    if not are_numbers(values) or len(values) != 4 or bool in map(type, values):
        return None
    first, second, third, fourth = map(float, values)
    return first, second, third, fourth


def annotation_name(entry: Mapping[str, Any]) -> str:
    if "id" in entry:
        return f"annotation {short_repr(entry['id'])}"
    return "an annotation"


def flaws_apart_from_box(entry: Mapping[str, Any], size: ImageSize | None) -> Iterator[Flaw]:
    """`size` is the image's height and width on record, if it is known."""
    if problem := _segmentation_problem(entry.get("segmentation", []), size):
        yield Flaw(
            "no-pixel" if problem == _NO_PIXEL else "segmentation", f"{annotation_name(entry)} {problem}"
        )
    area = entry.get("area", 0)
    if not are_numbers([area]) or area < 0:
        yield Flaw("value", f'{annotation_name(entry)} has the "area" {short_repr(area)}')
    crowd = entry.get("iscrowd", 0)
    if not are_numbers([crowd]) or crowd not in (0, 1):
        yield Flaw("value", f'{annotation_name(entry)} has the "iscrowd" {short_repr(crowd)}')
    points = entry.get("keypoints", [])
    if isinstance(points, (list, str)) and not (are_numbers(points) and len(points) % 3 == 0):
        yield Flaw(
            "value", f'{annotation_name(entry)} has "keypoints" that are not triples: {short_repr(points)}'
        )


def _segmentation_problem(segmentation: Any, size: ImageSize | None) -> str | None:
    if isinstance(segmentation, Mapping):
        return _run_length_problem(segmentation, size)
    if segmentation is None or hasattr(segmentation, "shape"):
        return None  # The object has only a box, or the dataset has drawn the mask.
    if not isinstance(segmentation, (list, tuple)):
        return f"has the segmentation {short_repr(segmentation)}"
    for polygon in segmentation:
        if hasattr(polygon, "shape") and polygon.shape:
            continue
        if not isinstance(polygon, (list, tuple)):
            return f"has {short_repr(segmentation)}, which is not a list of polygons"
        if not are_numbers(polygon):
            return f"has a polygon that is not a flat list of numbers: {short_repr(polygon)}"
        if len(polygon) % 2:
            return f"has a polygon with an odd number of coordinates, {len(polygon)}"
        if len(polygon) < 6:
            return f"has a polygon with fewer than three points: {short_repr(polygon)}"
    return None


def _run_length_problem(runs: Mapping[str, Any], size: ImageSize | None) -> str | None:
    own, counts = runs.get("size"), runs.get("counts")
    if not are_numbers(own) or own is None or len(own) != 2:
        return f'has run lengths with the "size" {short_repr(own)}'
    if size is not None and tuple(own) != size:
        return f"has run lengths for {own[0]} x {own[1]}, in an image of {size[0]} x {size[1]}"
    if isinstance(counts, (str, bytes)):
        try:
            counts = decode_run_lengths(counts)
        except BatchError:
            counts = None
    if counts is None or not are_numbers(counts) or min(counts, default=0) < 0:
        return f'has run lengths with the "counts" {short_repr(runs.get("counts"))}'
    if sum(counts) != own[0] * own[1]:
        return f"has run lengths that cover {sum(counts):,} of {own[0] * own[1]:,} pixels"
    return None if any(counts[1::2]) else _NO_PIXEL
