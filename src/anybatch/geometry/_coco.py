"""Raw COCO annotations as arrays. pycocotools draws the masks, so they are the ones it scores."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from anybatch._backends import get_backend
from anybatch._dtypes import Array
from anybatch._errors import BatchError, require
from anybatch.geometry._coordinates import from_corners, to_corners
from anybatch.geometry._frame import BOX_FORMATS, choice
from anybatch.geometry._libraries._base import Size
from anybatch.geometry._rule import height_and_width


def from_coco(
    annotations: Iterable[Mapping[str, Any]],
    *,
    size: tuple[int, int] | None = None,
    box_format: str = "xyxy",
    normalized: bool = False,
    masks: bool = False,
    keypoints: int = 0,
    categories: Mapping[int, int] | None = None,
    framework: str = "numpy",
) -> dict[str, Any]:
    """One image's annotations as arrays with a row each, typed and shaped even when there are none.

    Args:
        annotations: The list that `CocoDetection` or `COCO.loadAnns` gives. Nothing is left out:
            crowd regions are flagged, and boxes of no area are kept.
        size: The image's `(height, width)`, which masks and normalised coordinates need.
        box_format: "xyxy", "xywh", "cxcywh" or "yxyx".
        normalized: Divide coordinates by the image's size.
        masks: Draw the polygons and decode the run lengths. Needs pycocotools.
        keypoints: How many keypoints an object has, 17 in COCO. An object without any gets zeros.
        categories: The label for each category id. By default the label is the id.
        framework: The library of the arrays.

    Returns:
        `boxes` float32 `[N, 4]`, `labels` int64 `[N]` and `iscrowd` bool `[N]`; where asked for,
        `masks` bool `[N, H, W]` and `keypoints` float32 `[N, K, 3]`.

    Examples:
        >>> from_coco([{"bbox": [10, 20, 30, 40], "category_id": 7}])["boxes"].tolist()
        [[10.0, 20.0, 40.0, 60.0]]
        >>> from_coco([])["boxes"].shape
        (0, 4)
    """
    box_format = choice("box_format", box_format, BOX_FORMATS)
    backend = get_backend(framework)
    if size is None and (masks or normalized):
        raise ValueError("Masks and normalised coordinates need the image's size: size=(height, width).")
    if isinstance(keypoints, bool) or keypoints < 0:
        raise ValueError(f"keypoints is their number for each object, 17 in COCO; got {keypoints!r}.")
    if isinstance(annotations, Mapping):
        raise BatchError(
            f"from_coco takes the list of one image's annotations, not a dict of {list(annotations)[:6]}. "
            "With pycocotools that is coco.imgToAnns[image_id]."
        )
    height, width = (1, 1) if size is None else height_and_width(size, "size")
    objects = list(annotations)
    boxes = np.zeros((len(objects), 4))
    points = np.zeros((len(objects), keypoints, 3))
    arrays = {"labels": np.zeros(len(objects), np.int64), "iscrowd": np.zeros(len(objects), bool)}
    if masks:
        arrays["masks"] = np.zeros((len(objects), height, width), bool)
    for row, item in enumerate(objects):
        if not isinstance(item, Mapping):
            raise BatchError(f"Annotation {row} is a {type(item).__name__}, not a dict with a 'bbox'.")
        try:
            boxes[row] = _numbers(item["bbox"], 4, "bbox")
            arrays["labels"][row] = _label(item["category_id"], categories)
            arrays["iscrowd"][row] = int(item.get("iscrowd") or 0)
            if masks:
                arrays["masks"][row] = draw(item["segmentation"], (height, width))
            if keypoints and len(item.get("keypoints", ())):
                points[row] = _numbers(item["keypoints"], 3 * keypoints, "keypoints").reshape(-1, 3)
        except (KeyError, TypeError, ValueError) as error:
            ids = ", ".join(f"{key} {item[key]}" for key in ("id", "image_id") if key in item)
            reason = f"it has no {error}" if isinstance(error, KeyError) else error
            raise BatchError(
                f"Cannot read annotation {row}{f' ({ids})' if ids else ''}: {reason}."
            ) from error
    if normalized:
        boxes /= (width, height, width, height)
        points /= (width, height, 1)
    result = {"boxes": from_corners(to_corners(boxes, "xywh"), box_format).astype(np.float32, "C"), **arrays}
    if keypoints:
        result["keypoints"] = points.astype(np.float32)
    return {name: backend.from_numpy(array) for name, array in result.items()}


def _numbers(value: Any, count: int, name: str) -> Array:
    numbers = np.asarray(value, np.float64)
    if numbers.size != count or not np.isfinite(numbers).all():
        raise BatchError(f"its {name} must be {count} finite numbers, but is {value!r}")
    return numbers.reshape(-1)


def _label(category: Any, categories: Mapping[int, int] | None) -> int:
    if categories is None:
        return int(category)
    if category not in categories:
        raise BatchError(f"its category {category!r} is not in `categories`")
    return categories[category]


def draw(segmentation: Any, size: Size) -> Array:
    """Polygons, or run lengths in either encoding, as a bool `[H, W]`."""
    if isinstance(segmentation, Mapping):
        if tuple(segmentation["size"]) != size:
            swapped = tuple(segmentation["size"]) == size[::-1]
            hint = (
                ". Pillow's image.size is (width, height), and EXIF rotation swaps them too"
                if swapped
                else ""
            )
            raise BatchError(f"its mask is {tuple(segmentation['size'])}, but the image is {size}{hint}")
        if isinstance(segmentation["counts"], (str, bytes)):
            return _decode(dict(segmentation))
        counts = np.asarray(segmentation["counts"], np.int64)
        if counts.sum() != size[0] * size[1]:
            raise BatchError(f"its run lengths cover {counts.sum():,} pixels, not {size[0]} x {size[1]}")
        return np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(size, order="F")
    if len(segmentation) and np.isscalar(segmentation[0]):
        segmentation = [segmentation]
    polygons = [np.asarray(polygon, np.float64).reshape(-1) for polygon in segmentation]
    if any(len(polygon) % 2 or not np.isfinite(polygon).all() for polygon in polygons):
        raise BatchError("one of its polygons is not a list of finite x, y pairs")
    # Under three points enclose nothing, and pycocotools would read two of them as a box.
    outlines = [polygon.tolist() for polygon in polygons if len(polygon) >= 6]
    if not outlines:
        return np.zeros(size, bool)
    tools = require("pycocotools.mask", extra="coco")
    return _decode(tools.merge(tools.frPyObjects(outlines, *size)))


def _decode(runs: dict[str, Any]) -> Array:
    with warnings.catch_warnings():
        # pycocotools 2.0.11 predates NumPy 2's `__array__(copy=)`; tests/geometry/test_coco.py covers this.
        warnings.filterwarnings("ignore", "__array__ implementation", DeprecationWarning)
        mask: Array = require("pycocotools.mask", extra="coco").decode(runs)
    return mask.view(bool)


def encode(mask: Array, like: Mapping[str, Any]) -> dict[str, Any]:
    """A bool `[H, W]` as run lengths, in the encoding of `like`."""
    counts: Any
    if isinstance(like["counts"], (str, bytes)):
        counts = require("pycocotools.mask", extra="coco").encode(np.asfortranarray(mask, np.uint8))["counts"]
        counts = counts.decode() if isinstance(like["counts"], str) else counts
    else:
        edges = np.flatnonzero(np.diff(mask.ravel("F"), prepend=False))
        counts = np.diff(edges, prepend=0, append=mask.size).tolist()
    return {**like, "size": list(mask.shape), "counts": counts}
