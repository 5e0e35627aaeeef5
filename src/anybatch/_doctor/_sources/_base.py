"""What every file format shares: the base class of its dataset, and an image file that is decoded only on demand."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO

from anybatch._core import import_optional
from anybatch._doctor._results import DatasetRemark, Skipped
from anybatch._sizes import ImageHeader

if TYPE_CHECKING:
    from PIL.Image import Image

_ENDINGS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND", "GIF": b"\x00;"}
"""A whole file of each format has these bytes among its last `_TAIL`."""
_TAIL = 32
_PNG_DEPTH = 24
"""The byte of a PNG file that holds its bits a channel."""


@dataclass(slots=True)
class LazyImage:
    """An image file. Its header is read, and its pixels only if `decode` asks or it seems cut short."""

    path: str
    decode: bool = False

    def header(self) -> ImageHeader:
        with self._opened() as image:
            header = ImageHeader.of(image)
        if self.decode or not self._ends_with(_ENDINGS.get(header.format or "", b"")):
            self.open()
        return header

    def open(self) -> Image:
        """The decoded image. A file that is cut short raises."""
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
    def _opened(self) -> Iterator[Image]:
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


class FileDataset:
    """A dataset that the doctor makes from a path. The user's code cannot refer to it, so fixes name files.

    A subclass adds `__len__`, and a `__getitem__` that returns a dict.
    """

    title: str
    """The report's name."""
    root: str
    """The folder of the images, or nothing if they were not found."""
    decode: bool
    unused: tuple[str, ...] = ()
    """Label files that belong to no image."""
    unpaired: frozenset[str] = frozenset()
    """Files that seem to be labels, and are read as images."""
    skipped: tuple[Skipped, ...] = ()
    """The files beside the dataset that are no part of it."""
    remarks: tuple[DatasetRemark, ...] = ()
    framework: str | None = None
    """The framework that this format belongs to."""
    caution = ""
    """What whoever pads these samples must know, for a comment in the loader call."""
    has_one_size = True
    """Whether a few samples that miss the size of all others are suspect."""
    is_read_by_toolkit = False
    """Whether the user has no loading code to change, so that a fix must change the files."""

    def files(self, index: int) -> list[str]:
        """The sample's image file, and its label file if it has one."""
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


@contextmanager
def refuse_huge_images() -> Iterator[None]:
    """Refuse an image that Pillow finds too large, before it is decoded."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Image size .* could be decompression bomb")
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="anybatch")
        yield
