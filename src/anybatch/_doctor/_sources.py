"""Folders as datasets whose images are not decoded."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from anybatch._core import BatchError, first_few, import_optional
from anybatch._doctor._annotations import brief
from anybatch._doctor._coco_file import load_coco, pixels
from anybatch._doctor._flaws import Remark
from anybatch._doctor._listing import Listing, Location, list_folder, unopened
from anybatch._doctor._skipped import Skipped
from anybatch._sizes import IMAGE_SUFFIXES, Header

_ENDINGS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND", "GIF": b"\x00;"}
_LABEL_NAME = re.compile(
    r"(?<![a-z])(mask|label|segmentation|annotation|trimap|gt(?![a-z])|gtfine)", re.IGNORECASE
)
_TAIL = 32
_PNG_DEPTH = 24
"""The byte of a PNG file that holds its bits a channel."""
_LABEL_FOLDERS = ("labels", "masks", "annotations")


@dataclass(slots=True)
class OnDisk:
    """An image file. Its header is read, and its pixels only if `decode` asks or it seems cut short."""

    path: str
    decode: bool = False

    def header(self) -> Header:
        with self._opened() as image:
            header = Header.of(image)
        if self.decode or not self._ends_with(_ENDINGS.get(header.format or "", b"")):
            self.open()
        return header

    def open(self) -> Any:
        # Importing PaddleDetection has Pillow accept a file that is cut short.
        settings: Any = import_optional("PIL.ImageFile")
        is_lenient, settings.LOAD_TRUNCATED_IMAGES = settings.LOAD_TRUNCATED_IMAGES, False
        try:
            with self._opened() as image:
                return image.copy()
        finally:
            settings.LOAD_TRUNCATED_IMAGES = is_lenient

    def stream(self) -> BinaryIO:
        return open(self.path, "rb")

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        pillow = import_optional("PIL.Image")
        with self.stream() as stream:
            try:
                image = pillow.open(stream)
            except pillow.UnidentifiedImageError:
                raise pillow.UnidentifiedImageError("cannot identify image file") from None
            with image:
                yield image

    def _ends_with(self, ending: bytes) -> bool:
        with self.stream() as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL, 0))
            return ending in file.read(_TAIL)


def is_8_bit_png(file: str) -> bool:
    with open(file, "rb") as stream:
        head = stream.read(_PNG_DEPTH + 1)
    return head.startswith(b"\x89PNG") and head[_PNG_DEPTH:] == b"\x08"


class Source:
    """A dataset of our own making, which the user's code cannot refer to."""

    title: str
    root: str
    """The folder of the images, or nothing if they were not found."""
    decode: bool
    unused: tuple[str, ...] = ()
    """Label files that belong to no image."""
    unpaired: frozenset[str] = frozenset()
    """Files that seem to be labels, and are read as images."""
    skipped: tuple[Skipped, ...] = ()
    """The files beside the dataset that are no part of it."""
    remarks: tuple[Remark, ...] = ()
    framework: str | None = None
    """The framework that this format belongs to."""
    caution = ""
    """What whoever pads these samples must know, for a comment in the loader call."""
    has_one_size = True
    """Whether a few samples that miss the size of all others are suspect."""
    is_read_by_toolkit = False
    """Whether the user has no loading code to mend, so that a fix must change the files."""

    def files(self, index: int) -> list[str]:
        raise NotImplementedError

    def checked(self, count: int) -> list[str]:
        """What is looked at in the first `count` samples."""
        return [f"the {'pixels' if self.decode else 'headers'} of the image files"]

    def not_decoded(self) -> str:
        """What is missed without `decode`."""
        return "The pixels of the images, so damage inside a file may be missed."

    def leave_out(self, rows: Sequence[int]) -> str | None:
        """How to do without these samples, in words. None if they are files that the user's code can filter."""
        return None


class Folder(Source):
    """Every image under a folder in sorted order, each with the label file of the same name.

    `rest` is all else that the folders hold. `listing` is the folder's, if it has been made already.
    """

    def __init__(
        self, root: Location, labels: Location | None, decode: bool, listing: Listing | None = None
    ) -> None:
        self.title, self.root, self.decode = os.fspath(root), os.fspath(root), decode
        listing = listing or list_folder(root)
        _need_images(root, listing)
        self.images = listing.images
        self.labels: dict[str, str] = {}
        label_listing = Listing()
        if labels is not None:
            label_listing = list_folder(labels)
            _need_images(labels, label_listing)
        elif inner := _under(Path(root, "images"), listing.images):
            for name in _LABEL_FOLDERS:
                found = _under(Path(root, name), listing.images)
                if _pair(inner, Path(root, "images"), found, Path(root, name)):
                    root, labels = Path(root, "images"), Path(root, name)
                    self.images, label_listing.images = inner, found
                    break
        label_files = set(label_listing.images)
        self.images = [file for file in self.images if file not in label_files]
        if not self.images:
            raise BatchError(f"The images and the labels are the same files, in {root}. Give two folders.")
        if labels is not None:
            self.labels = _pair(self.images, root, label_listing.images, labels)
            if not self.labels:
                raise BatchError(
                    "No label file has the name of an image, so they cannot be paired.\n"
                    f"  images: {first_few(self.images, 3)}\n  labels: {first_few(label_listing.images, 3)}"
                )
            self.unused = tuple(sorted(label_files - set(self.labels.values())))
        used = label_files.union(self.images)
        self.rest = Listing(
            [file for file in listing.images if file not in used],
            list(dict.fromkeys(listing.others + label_listing.others)),
            list(dict.fromkeys(listing.closed + label_listing.closed)),
        )

    def like_labels(self) -> list[str]:
        """The files that are read as images though their names say label, unless all of them do."""
        found = []
        for file in self.images:
            if _LABEL_NAME.search(file.removeprefix(os.fspath(Path(self.root)))):
                found.append(file)
        return found if len(found) < len(self.images) else []

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> dict[str, OnDisk]:
        return {key: OnDisk(file, self.decode) for key, file in zip(("image", "label"), self.files(index))}

    def files(self, index: int) -> list[str]:
        image = self.images[index]
        if image in self.labels:
            return [image, self.labels[image]]
        return [image]


def read_coco(file: Location) -> tuple[dict[int, dict[str, int]], list[Any]]:
    """The `height` and `width` of every image by its place, and the annotations. A bad size raises."""
    content = load_coco(file)
    images: dict[int, dict[str, int]] = {}
    for at, record in enumerate(content["images"]):
        images[at] = {}
        for side in ("height", "width"):
            written = record.get(side) if isinstance(record, dict) else None
            length = pixels(written)
            if length is None:
                raise BatchError(
                    f'{os.fspath(file)}: images[{at}] needs a "{side}" in whole pixels; it has {brief(written)}.'
                )
            images[at][side] = length
    return images, content.get("annotations") or []


def _under(folder: Path, files: list[str]) -> list[str]:
    start = os.path.join(folder, "")
    return [file for file in files if file.removeprefix(os.curdir + os.sep).startswith(start)]


def _need_images(root: Location, listing: Listing) -> None:
    if listing.images:
        return
    lines = [f"There are no images under {os.fspath(root)}. Looked for: {' '.join(IMAGE_SUFFIXES)}"]
    for entry in unopened(root, listing.others, listing.closed):
        lines.append(f"It holds {entry.message}")
    raise BatchError("\n".join(lines))


def _pair(images: list[str], root: Location, labels: list[str], label_root: Location) -> dict[str, str]:
    """Each image's label: the one of the same name, or of that name with an ending such as "_mask"."""

    def stem(file: str, under: Location) -> str:
        return os.path.splitext(os.path.relpath(file, under))[0].casefold()

    by_stem = {stem(file, label_root): file for file in labels}
    shortened = {re.sub(r"[_.-][a-z]+$", "", name): file for name, file in by_stem.items()}
    partners = {}
    for image in images:
        name = stem(image, root)
        if label := by_stem.get(name) or shortened.get(name):
            partners[image] = label
    return partners
