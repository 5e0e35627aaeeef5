"""The sizes of image files, read without decoding them."""

from __future__ import annotations

import os
from dataclasses import dataclass

from anybatch._errors import require

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif")

_ORIENTATION_TAG = 0x0112


@dataclass(frozen=True, slots=True)
class Header:
    """`height` and `width` are as Pillow decodes them, which is before any EXIF rotation."""

    height: int
    width: int
    mode: str
    format: str | None
    orientation: int = 1

    @property
    def upright(self) -> tuple[int, int]:
        """The height and width that viewers, OpenCV and `ImageOps.exif_transpose` give."""
        return (self.width, self.height) if 5 <= self.orientation <= 8 else (self.height, self.width)


def is_image_path(value: object) -> bool:
    return isinstance(value, (str, os.PathLike)) and str(value).lower().endswith(IMAGE_SUFFIXES)


def read_header(path: str | os.PathLike[str]) -> Header:
    """Raises what `PIL.Image.open` does: OSError for a missing or broken file, or DecompressionBombError."""
    with require("PIL.Image", extra="images").open(path) as image:
        # Asking a PNG for EXIF data that is not in its header would decode it. Pillow turns TIFFs itself.
        orientation = image.getexif().get(_ORIENTATION_TAG) if "exif" in image.info else None
        known = orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1
        return Header(image.height, image.width, image.mode, image.format, known)
