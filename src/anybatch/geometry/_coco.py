"""Raw COCO annotations as arrays."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from anybatch._backends import NativeArray, get_backend
from anybatch._core import Array, BatchError
from anybatch.geometry._arguments import parse_choice, parse_size
from anybatch.geometry._coordinates import from_xyxy, to_xyxy
from anybatch.geometry._numbers import describe_numbers, read_integer, read_numbers
from anybatch.geometry._record import BOX_FORMATS
from anybatch.geometry._segmentation import draw_mask

_LARGEST = float(np.finfo(np.float32).max) / 2
"""A corner and a length are added, and their sum must be a float32."""


def from_coco(
    annotations: Iterable[Mapping[str, object]],
    *,
    size: tuple[int, int] | None = None,
    box_format: str = "xyxy",
    normalized: bool = False,
    masks: bool = False,
    keypoints: int = 0,
    categories: Mapping[int, int] | None = None,
    framework: str = "numpy",
) -> dict[str, NativeArray]:
    """One image's annotations as arrays with a row each, typed and shaped even when there are none.

    Args:
        annotations: The list that `CocoDetection` or `COCO.loadAnns` gives. Nothing is left out:
            crowd regions are flagged, and boxes that have no area or leave the image are kept. Numbers
            written as text, such as `"12.5"`, are read as numbers.
        size: The image's `(height, width)`, which masks and normalised coordinates need.
        box_format: "xyxy", "xywh", "cxcywh" or "yxyx".
        normalized: Divide coordinates by the image's size.
        masks: Draw the polygons and decode the run lengths. Needs pycocotools.
        keypoints: How many keypoints an object has, 17 in COCO. An object without any gets zeros.
        categories: The label for each category id. By default the label is the id.
        framework: The library of the arrays.

    Returns:
        A dict of `boxes` float32 `[N, 4]`, `labels` int64 `[N]` and `iscrowd` bool `[N]`; where asked for,
            `masks` bool `[N, H, W]` and `keypoints` float32 `[N, K, 3]`.

    Raises:
        BatchError: For an annotation that is not valid, with its position and its `id`. A `bbox` must be 4 finite
            numbers with no negative length. Run lengths must be whole, not negative, and fill an image of
            `size`. Polygons must be finite pairs within 100,000 pixels of the image, and at least one must have
            3 points; `[]` gives an empty mask. `category_id` and `iscrowd` must be whole numbers.

    Examples:
        >>> from_coco([{"bbox": [10, 20, 30, 40], "category_id": 7}])["boxes"].tolist()
        [[10.0, 20.0, 40.0, 60.0]]
        >>> from_coco([])["boxes"].shape
        (0, 4)
    """
    box_format = parse_choice("box_format", box_format, BOX_FORMATS)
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
    height = width = 1
    if size is not None:
        height, width = parse_size("size", size)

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
            boxes[row] = _read_box(_required(item, "bbox"))
            arrays["labels"][row] = _read_label(_required(item, "category_id"), categories)
            arrays["iscrowd"][row] = read_integer(item.get("iscrowd") or 0, "iscrowd")
            if masks:
                arrays["masks"][row] = draw_mask(_required(item, "segmentation"), (height, width))
            if keypoints:
                points[row] = _read_keypoints(item.get("keypoints"), keypoints)
        except (TypeError, ValueError) as error:
            raise BatchError(f"Cannot read {_describe_annotation(item, row)}: {error}.") from error

    if normalized:
        boxes /= (width, height, width, height)
        points /= (width, height, 1)
    boxes = from_xyxy(to_xyxy(boxes, "xywh"), box_format)
    result = {"boxes": boxes.astype(np.float32, "C"), **arrays}
    if keypoints:
        result["keypoints"] = points.astype(np.float32)
    return {name: backend.from_numpy(array) for name, array in result.items()}


def _describe_annotation(item: Mapping[str, object], row: int) -> str:
    ids = [f"{key} {item[key]}" for key in ("id", "image_id") if key in item]
    if not ids:
        return f"annotation {row}"
    return f"annotation {row} ({', '.join(ids)})"


def _required(item: Mapping[str, object], key: str) -> object:
    if key not in item:
        raise BatchError(f"it has no {key!r}")
    return item[key]


def _read_box(given: object) -> Array:
    box = read_numbers(given)
    if box is None or box.squeeze().shape != (4,) or np.abs(box).max() > _LARGEST:
        raise BatchError(f"its bbox must be 4 finite numbers, but is {describe_numbers(given)}")
    box = box.reshape(4)
    for side, length in (("width", box[2]), ("height", box[3])):
        if length < 0:
            raise BatchError(
                f"a bbox is [x, y, width, height], and its {side} is negative in {describe_numbers(given)}. "
                "Fix the annotation or leave it out"
            )
    return box


def _read_keypoints(given: object, count: int) -> Array:
    numbers = read_numbers([] if given is None else given)
    if numbers is not None and not numbers.size:
        return np.zeros((count, 3))
    shapes = ((3 * count,), (count, 3))
    if numbers is None or numbers.squeeze().shape not in shapes or np.abs(numbers).max() > _LARGEST:
        raise BatchError(
            f"its keypoints must be {3 * count} finite numbers, an x, a y and a visibility for each of "
            f"keypoints={count}, but are {describe_numbers(given)}"
        )
    return numbers.reshape(count, 3)


def _read_label(category: object, categories: Mapping[Any, int] | None) -> int:
    if categories is None:
        return read_integer(category, "category_id")
    if category not in categories:
        raise BatchError(f"its category {category!r} is not in `categories`")
    return categories[category]
