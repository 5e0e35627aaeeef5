"""Pillow images. The shape and dtype of one are those of `np.asarray(image)`."""

import numpy as np
from PIL import Image, ImageMode

from anybatch._backends import _host_images
from anybatch._backends._base import ImageBackend, Shape
from anybatch._backends._host_images import CHANNELS_FIRST, CanvasFill, HeightWidth
from anybatch._core import Array

# Pillow 13 interpolates these modes wrongly: it swaps the bytes of I;16B and I;16N, `transform` reads single
# bytes, and a cubic's overshoot is cut between the two passes or wraps around. So they are resized as
# arrays of these dtypes; tests/geometry/test_depth.py covers this.
_WIDE_INTEGER_MODES = {"I;16": "<u2", "I;16L": "<u2", "I;16B": ">u2", "I;16N": "=u2", "I": "=i4"}

# These are never interpolated: a value between two indices into a palette is no colour between the two.
_PALETTE_MODES = ("P", "PA")


class PillowBackend(ImageBackend):
    name = "pillow"

    def owns(self, value: object) -> bool:
        return isinstance(value, Image.Image)

    def dtype_name(self, array: Image.Image) -> str:
        return np.dtype(ImageMode.getmode(array.mode).typestr).name

    def static_shape(self, array: Image.Image) -> Shape:
        bands = len(ImageMode.getmode(array.mode).bands)
        if bands == 1:
            return array.height, array.width
        return array.height, array.width, bands

    def image_size(self, image: Image.Image, axis: int) -> HeightWidth:
        return image.height, image.width

    def declared_height_axis(self, image: Image.Image) -> int:
        return -len(self.static_shape(image))

    def from_numpy_like(self, values: Array, like: Image.Image) -> Array:
        return values

    def crop(self, image: Image.Image, axis: int, corner: HeightWidth, size: HeightWidth) -> Image.Image:
        top, left = corner
        height, width = size
        return image.crop((left, top, left + width, top + height))

    def interpolate(
        self, image: Image.Image, axis: int, size: HeightWidth, method: str, antialias: bool | None
    ) -> Image.Image:
        if image.mode in _PALETTE_MODES:
            return self.resize_nearest(image, axis, size)
        if image.mode in _WIDE_INTEGER_MODES:
            resized = _host_images.interpolate(_to_array(image), CHANNELS_FIRST, size, method, antialias)
            return _to_image(resized, image)
        return _host_images.interpolate_pillow_image(image, size, method, antialias)

    def resize_nearest(self, image: Image.Image, axis: int, size: HeightWidth) -> Image.Image:
        height, width = size
        return image.resize((width, height), Image.Resampling.NEAREST)

    def pad_to_canvas(
        self, image: Image.Image, axis: int, corner: HeightWidth, canvas: HeightWidth, fill: CanvasFill
    ) -> Image.Image:
        if image.mode in _WIDE_INTEGER_MODES:
            padded = _host_images.pad_to_canvas(_to_array(image), CHANNELS_FIRST, corner, canvas, fill)
            return _to_image(padded, image)
        top, left = corner
        height, width = canvas
        out = Image.new(image.mode, (width, height), _colour(fill, image))
        out.paste(image, (left, top))
        if image.palette is not None:
            out.putpalette(image.palette)
        out.info = dict(image.info)
        return out


def _colour(fill: CanvasFill, image: Image.Image) -> float | tuple[float, ...]:
    """A fill as `Image.new` takes it for the image's mode."""
    values = np.broadcast_to(fill, len(image.getbands())).astype(float if image.mode == "F" else int)
    if image.mode == "1":
        values = values * 255
    colour: list[float] = values.tolist()
    if len(colour) == 1:
        return colour[0]
    return tuple(colour)


def _to_array(image: Image.Image) -> Array:
    return np.frombuffer(image.tobytes(), _WIDE_INTEGER_MODES[image.mode]).reshape(image.height, image.width)


def _to_image(values: Array, like: Image.Image) -> Image.Image:
    height, width = values.shape
    image = Image.frombytes(like.mode, (width, height), values.tobytes())
    image.info = dict(like.info)
    return image


backend = PillowBackend()
