"""Folders and COCO files as datasets whose images are not decoded."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from anybatch._errors import BatchError, require, some
from anybatch._sizes import IMAGE_SUFFIXES, Header, is_image_path, read_header

Location: TypeAlias = str | os.PathLike[str]

_ENDINGS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND", "GIF": b"\x00;"}
_TAIL = 32
_LABEL_FOLDERS = ("labels", "masks", "annotations")


@dataclass(slots=True)
class OnDisk:
    """An image file. Its header is read, and its pixels only if `decode` asks or it seems cut short."""

    path: str
    decode: bool = False

    def header(self) -> Header:
        header = read_header(self.path)
        if self.decode or not self._ends_with(_ENDINGS.get(header.format or "", b"")):
            self.open()
        return header

    def open(self) -> Any:
        with require("PIL.Image", extra="images").open(self.path) as image:
            return image.copy()

    def _ends_with(self, ending: bytes) -> bool:
        with open(self.path, "rb", buffering=0) as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL, 0))
            return ending in file.read(_TAIL)


class Source:
    """A dataset of our own making, which the user's code cannot refer to."""

    title: str
    root: str
    unused: tuple[str, ...] = ()
    """Label files that belong to no image."""

    def files(self, index: int) -> list[str]:
        raise NotImplementedError


class Folder(Source):
    """Every image under a folder in sorted order, each with the label file of the same name."""

    def __init__(self, root: Location, labels: Location | None, decode: bool) -> None:
        self.title, self.root, self.decode = os.fspath(root), os.fspath(root), decode
        if labels is None and Path(root, "images").is_dir():
            beside = (Path(root, name) for name in _LABEL_FOLDERS)
            if labels := next((folder for folder in beside if _images_in(folder)), None):
                root = Path(root, "images")
        self._labels = None if labels is None else _listing(labels)
        others = set(self._labels or ())
        self._images = [file for file in _listing(root) if file not in others]
        if not self._images:
            raise BatchError(f"The images and the labels are the same files, in {root}. Give two folders.")
        self._partners: list[str | None] = []
        if labels is not None and self._labels:
            self._partners = _pair(self._images, root, self._labels, labels)
            self.unused = tuple(sorted(others - {*self._partners}))

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> dict[str, OnDisk]:
        return {key: OnDisk(file, self.decode) for key, file in zip(("image", "label"), self.files(index))}

    def files(self, index: int) -> list[str]:
        label = self._partners[index] if self._partners else None
        return [self._images[index], label] if label else [self._images[index]]


class Coco(Source):
    """The images of a COCO file with their annotations, in the order of their ids, as torchvision has them.

    Without the image files, the sizes on record stand in for them.
    """

    def __init__(self, file: Location, images: Location | None, decode: bool) -> None:
        self.title, self.decode = os.fspath(file), decode
        self.imgs, annotations = read_coco(file)
        self.anns = {entry.get("id"): entry for entry in annotations}
        if len(self.anns) < len(annotations):
            self.anns = {}
        self._ids = sorted(self.imgs, key=lambda key: (isinstance(key, str), key))
        self._objects: dict[Any, list[Any]] = {key: [] for key in self._ids}
        for entry in annotations:
            self._objects[entry["image_id"]].append(entry)
        if images is None:
            name, home = str(self.imgs[self._ids[0]].get("file_name", "")), Path(file).parent
            usual = (home / "images", home, home.parent / Path(file).stem.rpartition("_")[2])
            images = next((folder for folder in usual if (folder / name).is_file()), None)
        elif not os.path.isdir(images):
            raise BatchError(f"There is no folder {os.fspath(images)}.")
        self.root = "" if images is None else os.fspath(images)
        if not self.root:
            self.title += " (sizes on record; the image files were not found)"

    @property
    def coco(self) -> Coco:
        return self

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> dict[str, Any]:
        record = self.imgs[self._ids[index]]
        stated = Header(record["height"], record["width"], "RGB", None)
        image = OnDisk(self.files(index)[0], self.decode) if self.root else stated
        return {"image": image, "annotations": self._objects[self._ids[index]]}

    def files(self, index: int) -> list[str]:
        return [os.path.join(self.root, str(self.imgs[self._ids[index]].get("file_name", "")))]


def open_source(location: Location, labels: Location | None, images: Location | None, decode: bool) -> Source:
    if os.path.isdir(location):
        if images is not None:
            raise BatchError("images goes with a COCO file. For a folder of images, give that folder first.")
        return Folder(location, labels, decode)
    if not os.path.exists(location):
        raise BatchError(f"There is no file or folder {os.fspath(location)}.")
    if not os.fspath(location).lower().endswith(".json"):
        raise BatchError(f"{os.fspath(location)} is neither a folder of images nor a COCO file (.json).")
    if labels is not None:
        raise BatchError("labels goes with a folder of images. A COCO file holds its own.")
    return Coco(location, images, decode)


def read_coco(file: Location) -> tuple[dict[Any, dict[str, Any]], list[dict[str, Any]]]:
    """The images by id, each with a whole `height` and `width`, and the annotations."""
    name = os.fspath(file)
    try:
        content = json.loads(Path(file).read_bytes())
    except (ValueError, RecursionError) as error:
        raise BatchError(f"{name} is not valid JSON in UTF-8: {error}") from error
    records = content.get("images") if isinstance(content, dict) else None
    if not isinstance(records, list) or not records:
        raise BatchError(f'{name} is not a COCO file: it has no "images" list with entries.')
    images: dict[Any, dict[str, Any]] = {}
    for at, record in enumerate(records):
        key = record.get("id") if isinstance(record, dict) else None
        if not isinstance(key, (int, float, str)) or key in images:
            raise BatchError(f'{name}: images[{at}] needs an "id" that no other image has; it has {key!r}.')
        for side in ("height", "width"):
            if not re.fullmatch(r"[1-9]\d{0,8}(\.0)?", text := str(record.get(side)).strip(), re.ASCII):
                found = repr(record[side])[:40] if side in record else "none"
                raise BatchError(f'{name}: images[{at}] needs a "{side}" in whole pixels; it has {found}.')
            record[side] = int(float(text))
        images[key] = record
    annotations = content.get("annotations") or []
    if not isinstance(annotations, list):
        raise BatchError(f'{name}: "annotations" must be a list.')
    for at, entry in enumerate(annotations):
        key = entry.get("image_id") if isinstance(entry, dict) else None
        if not isinstance(key, (int, float, str)) or key not in images:
            raise BatchError(f'{name}: annotations[{at}] has the "image_id" {key!r}, which no image has.')
        if not isinstance(entry.get("id"), (int, float, str, type(None))):
            raise BatchError(f'{name}: the "id" of annotations[{at}] must be a number.')
        box = entry.get("bbox") or [0] * 4
        if not isinstance(box, list) or len(box) != 4 or not {*map(type, box)} <= {int, float}:
            raise BatchError(
                f'{name}: the "bbox" of annotations[{at}] must be four numbers; it is {box!r:.60}.'
            )
    return images, annotations


def _images_in(root: Location) -> list[str]:
    found, visited = [], set()
    for folder, folders, names in os.walk(Path(root), followlinks=True):
        fresh = (real := os.path.realpath(folder)) not in visited
        visited.add(real)
        # Hidden files include the "._name.jpg" that macOS leaves in archives, which are not images.
        folders[:] = sorted(name for name in folders if fresh and name[0] != ".")
        found += [
            os.path.join(folder, n) for n in sorted(names) if fresh and n[0] != "." and is_image_path(n)
        ]
    return found


def _listing(root: Location) -> list[str]:
    if not os.path.isdir(root):
        raise BatchError(f"There is no folder {os.fspath(root)}.")
    if not (files := _images_in(root)):
        raise BatchError(
            f"There are no images under {os.fspath(root)}. Looked for: {' '.join(IMAGE_SUFFIXES)}"
        )
    return files


def _pair(images: list[str], root: Location, labels: list[str], label_root: Location) -> list[str | None]:
    """Each image's label: the one of the same name, or of that name with an ending such as "_mask"."""

    def stem(file: str, under: Location) -> str:
        return os.path.splitext(os.path.relpath(file, under))[0].casefold()

    stems = [stem(file, root) for file in images]
    by_stem = {stem(file, label_root): file for file in labels}
    shortened = {re.sub(r"[_.-][a-z]+$", "", name): file for name, file in by_stem.items()}
    partners = [by_stem.get(name) or shortened.get(name) for name in stems]
    if not any(partners):
        raise BatchError(
            "No label file has the name of an image, so they cannot be paired.\n"
            f"  images: {some(images, 3)}\n  labels: {some(labels, 3)}"
        )
    return partners
