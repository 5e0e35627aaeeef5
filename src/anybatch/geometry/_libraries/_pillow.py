"""Pillow images, whose shape is that of the array they would give."""

from typing import Any

import numpy as np
from PIL import Image, ImageMode

from anybatch._core import Array
from anybatch.geometry._libraries._base import Fill, Library, Size
from anybatch.geometry._libraries._numpy import library as host

_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}

# Pillow 13 interpolates these wrongly: it swaps the bytes of I;16B and I;16N, `transform` reads single
# bytes, and a cubic's overshoot is cut between the two passes or wraps around. So they are resized as
# arrays; tests/geometry/test_depth.py covers this.
_WIDE_INTEGERS = {"I;16": "<u2", "I;16L": "<u2", "I;16B": ">u2", "I;16N": "=u2", "I": "=i4"}

_INDEXED = ("P", "PA")
"""A value between two indices into a palette is no colour between the two."""


class PillowLibrary(Library):
    def shape(self, array: Any) -> tuple[Any, ...]:
        bands = len(ImageMode.getmode(array.mode).bands)
        return (array.height, array.width) if bands == 1 else (array.height, array.width, bands)

    def size(self, array: Any, axis: int) -> Size:
        return array.height, array.width

    def declared_axis(self, array: Any) -> int | None:
        return -len(self.shape(array))

    def dtype_name(self, array: Any) -> str:
        return np.dtype(ImageMode.getmode(array.mode).typestr).name

    def to_numpy(self, array: Any) -> Array:
        return np.asarray(array)

    def from_numpy(self, values: Array, like: Any) -> Any:
        return values

    def crop(self, array: Any, axis: int, corner: Size, size: Size) -> Any:
        return array.crop((corner[1], corner[0], corner[1] + size[1], corner[0] + size[0]))

    def resample(self, array: Any, axis: int, size: Size, method: str, antialias: bool | None) -> Any:
        if array.mode in _INDEXED:
            return self.nearest(array, axis, size)
        if array.mode in _WIDE_INTEGERS:
            return _to_image(host.resample(_to_array(array), -2, size, method, antialias), array)
        if antialias is False and (size[0] < array.height or size[1] < array.width):
            # `resize` always widens its filter when it shrinks; `transform` never does.
            return array.transform(size[::-1], Image.Transform.EXTENT, (0, 0, *array.size), _FILTERS[method])
        return array.resize(size[::-1], _FILTERS[method])

    def nearest(self, array: Any, axis: int, size: Size) -> Any:
        return array.resize(size[::-1], Image.Resampling.NEAREST)

    def place(self, array: Any, axis: int, corner: Size, canvas: Size, fill: Fill) -> Any:
        if array.mode in _WIDE_INTEGERS:
            return _to_image(host.place(_to_array(array), -2, corner, canvas, fill), array)
        values = np.broadcast_to(fill, len(array.getbands())).astype(float if array.mode == "F" else int)
        if array.mode == "1":
            values = values * 255
        out = Image.new(
            array.mode, canvas[::-1], values.item() if values.size == 1 else tuple(values.tolist())
        )
        out.paste(array, corner[::-1])
        if array.palette is not None:
            out.putpalette(array.palette)
        out.info = dict(array.info)
        return out


def _to_array(image: Image.Image) -> Array:
    return np.frombuffer(image.tobytes(), _WIDE_INTEGERS[image.mode]).reshape(image.height, image.width)


def _to_image(values: Array, like: Image.Image) -> Image.Image:
    image = Image.frombytes(like.mode, (values.shape[1], values.shape[0]), values.tobytes())
    image.info = dict(like.info)
    return image


library = PillowLibrary()
