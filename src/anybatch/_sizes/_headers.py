"""The sizes of image files, read without decoding them."""

from __future__ import annotations

import os
import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from anybatch._core import import_optional

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif")

_ORIENTATION_TAG = 0x0112
_QUARTER_TURNS = (5, 6, 7, 8)
"""The EXIF orientations that swap height and width."""


@dataclass(frozen=True, slots=True)
class ImageHeader:
    """`height` and `width` are as Pillow decodes them, which is before any EXIF rotation."""

    height: int
    width: int
    mode: str
    format: str | None
    orientation: int = 1
    has_frames: bool = False
    """Whether more pictures follow the first, as in an animation or a stack of slices."""

    @classmethod
    def of(cls, image: Image) -> ImageHeader:
        """The header of a Pillow image, which need not be loaded."""
        # Asking a PNG for EXIF data that is not in its header would decode it. Pillow turns TIFFs itself.
        orientation = None
        if "exif" in image.info:
            with suppress(SyntaxError, ValueError, struct.error):  # Viewers show such a file as it is stored.
                orientation = image.getexif().get(_ORIENTATION_TAG)
        if not isinstance(orientation, int) or not 1 <= orientation <= 8:
            orientation = 1
        if image.format == "GIF":
            has_frames = "loop" in image.info  # Counting its frames would read them.
        else:
            # The second picture in a phone's MPO file is a preview or a depth map.
            has_frames = image.format != "MPO" and getattr(image, "is_animated", False)
        return cls(image.height, image.width, image.mode, image.format, orientation, has_frames)

    @property
    def upright(self) -> tuple[int, int]:
        """The height and width that viewers, OpenCV and `ImageOps.exif_transpose` give."""
        if self.orientation in _QUARTER_TURNS:
            return self.width, self.height
        return self.height, self.width


def is_image_path(value: object) -> bool:
    return isinstance(value, (str, os.PathLike)) and str(value).lower().endswith(IMAGE_SUFFIXES)


def read_header(path: str | os.PathLike[str]) -> ImageHeader:
    """Raises what `PIL.Image.open` does: OSError for a missing or broken file, or DecompressionBombError."""
    with import_optional("PIL.Image").open(path) as image:
        return ImageHeader.of(image)
