"""Reading a COCO file into one record for each image, with what is wrong between the records.

Only a file that is no COCO file at all raises. Faults inside one annotation are left to the scan.
"""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from anybatch._core import BatchError
from anybatch._doctor._results import Flaw, short_repr
from anybatch._doctor._sources._coco_annotations import ImageSize, annotation_name
from anybatch._doctor._sources._listing import FilePath

CocoId: TypeAlias = int | float | str

_NEEDED = ("id", "bbox", "category_id")
"""Keys that every annotation needs once any has them."""
_USUAL = ("area", "iscrowd", "segmentation")
"""Keys that a program may count on where most annotations have them."""


@dataclass
class ImageRecord:
    """`name` is empty, and `size` is None, where the file gives none that can be used."""

    id: CocoId | None = None
    name: str = ""
    size: ImageSize | None = None
    annotations: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    flaws: list[Flaw] = dataclasses.field(default_factory=list)


@dataclass
class CocoFile:
    """`records` are in the order of their ids, as torchvision has them."""

    records: list[ImageRecord]
    orphans: list[str]
    """A line for each annotation that belongs to no image."""
    absent: list[str]
    """Keys that programs need, and that no annotation or image has."""
    has_objects: bool
    """False for captions, panoptic segments and lists of test images."""


def load_coco(file: FilePath) -> dict[str, Any]:
    name = os.fspath(file)
    try:
        content = json.loads(Path(file).read_bytes())
    except (ValueError, RecursionError) as error:
        raise BatchError(f"{name} is not valid JSON in UTF-8: {error}") from error
    images = content.get("images") if isinstance(content, dict) else None
    if not isinstance(images, list) or not any(isinstance(image, dict) for image in images):
        raise BatchError(f'{name} is not a COCO file: it has no "images" list with entries.')
    if not isinstance(content.get("annotations") or [], list):
        raise BatchError(f'{name}: "annotations" must be a list.')
    return dict(content)


def _whole_pixels(value: object) -> int | None:
    """A height or a width, also where it is written as 480.0 or "480"."""
    text = str(value).strip()
    if re.fullmatch(r"[1-9]\d{0,8}(\.0)?", text, re.ASCII):
        return int(float(text))
    return None


def parse_coco(file: FilePath) -> CocoFile:
    content = load_coco(file)
    records = [_image_record(position, image) for position, image in enumerate(content["images"])]
    annotations = content.get("annotations") or []
    by_id = _index_by_id(records)
    orphans = _attach_annotations(annotations, by_id)

    keys: Counter[str] = Counter()
    for entry in annotations:
        if isinstance(entry, dict):
            if entry.get("segmentation", ()) is None:
                del entry["segmentation"]  # Some tools write null for an object that has only a box.
            keys.update(entry.keys())
    has_objects = any(keys[key] for key in ("bbox", "segmentation", "category_id", "keypoints"))
    expected = [key for key in _NEEDED if keys[key]]
    expected += [key for key in _USUAL if 2 * keys[key] > len(annotations)]
    absent = [key for key in _NEEDED if has_objects and not keys[key]]
    _check_annotations(records, expected, _category_ids(content))

    if not any(record.name for record in records):
        absent.append("file_name")
        for record in records:
            record.flaws = [flaw for flaw in record.flaws if flaw.topic != "name"]
    records.sort(key=_sort_key)
    return CocoFile(records, orphans, absent, has_objects)


def _sort_key(record: ImageRecord) -> tuple[int, CocoId]:
    """Numbers first, then text, then records with no id."""
    if record.id is None:
        return 2, 0
    return int(isinstance(record.id, str)), record.id


def _is_id(value: object) -> bool:
    return type(value) in (int, float, str) and value == value  # NaN differs from itself.


def _image_record(position: int, image: object) -> ImageRecord:
    record = ImageRecord()
    if not isinstance(image, dict):
        record.flaws.append(Flaw("image-id", f"images[{position}] is {short_repr(image)}"))
        return record

    def describe(key: str) -> str:
        if key in image:
            return f'images[{position}] has the "{key}" {short_repr(image[key])}'
        return f'images[{position}] has no "{key}"'

    if _is_id(image.get("id")):
        record.id = image["id"]
    else:
        record.flaws.append(Flaw("image-id", describe("id")))

    name = image.get("file_name")
    if name is None and isinstance(image.get("coco_url"), str):
        name = image["coco_url"].rpartition("/")[2]  # LVIS has no other name.
    if isinstance(name, str) and name.strip() and "\0" not in name:
        record.name = name
    else:
        record.flaws.append(Flaw("name", describe("file_name")))

    height, width = _whole_pixels(image.get("height")), _whole_pixels(image.get("width"))
    if height is None or width is None:
        record.flaws.append(Flaw("size", describe("height" if height is None else "width")))
        return record
    record.size = height, width
    for side in ("height", "width"):
        if isinstance(image[side], str):
            record.flaws.append(Flaw("size-as-text", describe(side)))
    return record


def _index_by_id(records: list[ImageRecord]) -> dict[object, list[ImageRecord]]:
    by_id: dict[object, list[ImageRecord]] = {}
    for record in records:
        if record.id is not None:
            by_id.setdefault(record.id, []).append(record)
    for key, sharing in by_id.items():
        if len(sharing) > 1:
            for record in sharing:
                record.flaws.append(
                    Flaw("image-id", f'{len(sharing)} images have the "id" {short_repr(key)}')
                )
    return by_id


def _attach_annotations(annotations: list[object], by_id: dict[object, list[ImageRecord]]) -> list[str]:
    """Give each annotation to its image, and describe those that have none."""
    ids_by_text = {str(key): key for key in by_id}
    orphans = []
    for position, entry in enumerate(annotations):
        if not isinstance(entry, dict):
            orphans.append(f"annotations[{position}] is {short_repr(entry)}")
            continue
        key = entry.get("image_id")
        if _is_id(key) and key in by_id:
            # Of images that share an id, pycocotools keeps the last.
            by_id[key][-1].annotations.append(entry)
        elif "image_id" not in entry:
            orphans.append(f'annotations[{position}] has no "image_id"')
        elif str(key) in ids_by_text:
            image_id = ids_by_text[str(key)]
            seen = f'{annotation_name(entry)} has the "image_id" {short_repr(key)}'
            seen += f", and the image {short_repr(image_id)}"
            by_id[image_id][-1].flaws.append(Flaw("id-type", seen))
        else:
            orphans.append(f'annotations[{position}] has the "image_id" {short_repr(key)}')
    return orphans


def _category_ids(content: dict[str, Any]) -> set[CocoId]:
    categories = content.get("categories")
    if not isinstance(categories, list):
        return set()
    return {entry["id"] for entry in categories if isinstance(entry, dict) and _is_id(entry.get("id"))}


def _check_annotations(records: list[ImageRecord], expected: list[str], categories: set[CocoId]) -> None:
    uses: Counter[CocoId] = Counter()
    for record in records:
        uses.update(entry["id"] for entry in record.annotations if _is_id(entry.get("id")))
    for record in records:
        for entry in record.annotations:
            for key in expected:
                if key not in entry:
                    topic = "key" if key in _NEEDED else "usual-key"
                    record.flaws.append(Flaw(topic, f'{annotation_name(entry)} has no "{key}"'))
            if "id" in entry and not _is_id(entry["id"]):
                record.flaws.append(
                    Flaw("annotation-id", f'an annotation has the "id" {short_repr(entry["id"])}')
                )
            elif "id" in entry and uses[entry["id"]] > 1:
                seen = f'{uses[entry["id"]]} annotations have the "id" {short_repr(entry["id"])}'
                record.flaws.append(Flaw("annotation-id", seen))
            if "category_id" in entry:
                category = entry["category_id"]
                if not _is_id(category) or (categories and category not in categories):
                    seen = f'{annotation_name(entry)} has the "category_id" {short_repr(category)}'
                    record.flaws.append(Flaw("category", seen))


def read_coco_sizes(file: FilePath) -> list[ImageSize]:
    """The height and width of every image, in the file's order. A bad size raises."""
    sizes = []
    for position, record in enumerate(load_coco(file)["images"]):
        lengths = []
        for side in ("height", "width"):
            written = record.get(side) if isinstance(record, dict) else None
            length = _whole_pixels(written)
            if length is None:
                raise BatchError(
                    f'{os.fspath(file)}: images[{position}] needs a "{side}" in whole pixels; '
                    f"it has {short_repr(written)}."
                )
            lengths.append(length)
        sizes.append((lengths[0], lengths[1]))
    return sizes
