"""Resizing and padding NumPy images, in any dtype and with any leading axes.

NumPy cannot interpolate, so Pillow does it, and is imported only then. Pillow has few pixel formats, so an array
takes one of three routes:

    uint8 with 3 or 4 channels last     one Pillow image for each `[H, W, C]`
    integers that float32 would round   each `[H, W]` plane in float64, with Pillow's weights computed here
    everything else                     each `[H, W]` plane as a uint8 or float32 Pillow image

Nearest-neighbour resizing and padding are plain indexing, so they keep every value:

    >>> labels = resize_nearest(np.array([[1, 2]]), CHANNELS_FIRST, (2, 4))
    >>> pad_to_canvas(labels, CHANNELS_FIRST, corner=(0, 1), canvas=(2, 6), fill=9).tolist()
    [[9, 1, 1, 2, 2, 9], [9, 1, 1, 2, 2, 9]]
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from types import EllipsisType, ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from anybatch._core import Array, import_optional

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image

CHANNELS_FIRST = -2
"""The position of the height in `[..., H, W]`."""

CHANNELS_LAST = -3
"""The position of the height in `[..., H, W, C]`."""

Length: TypeAlias = Any
"""An integer, or a scalar tensor while a TensorFlow graph is being traced."""

HeightWidth = tuple[Length, Length]

CanvasFill = float | Sequence[float]
"""One number, or one for each channel."""

_Writable = TypeVar("_Writable", Array, "torch.Tensor")

# Not RGBA for four channels: Pillow would take the fourth for opacity, and multiply the others by it.
_MODE_BY_CHANNELS = {3: "RGB", 4: "CMYK"}

# Up to here, float32 interpolates integers to a small fraction of 1.
_SAFE_IN_FLOAT32 = 2**20

# How many pixels each filter reads on either side.
_FILTER_RADIUS = {"bilinear": 1, "bicubic": 2}


def image_index(axis: int, rows: slice, columns: slice) -> tuple[EllipsisType | slice, ...]:
    """The index that selects rows and columns of an image whose height is at `axis`."""
    if axis == CHANNELS_LAST:
        return ..., rows, columns, slice(None)
    return ..., rows, columns


def with_image_size(shape: Sequence[Length], axis: int, size: HeightWidth) -> tuple[Length, ...]:
    """The shape with another height and width."""
    after_width = len(shape) + axis + 2
    return (*shape[:axis], *size, *shape[after_width:])


def integer_range(dtype: str) -> tuple[float, float]:
    """The doubles to clip to before a cast. The largest 64-bit integer would round up, and then wrap around."""
    limits = np.iinfo(dtype)
    highest = float(limits.max)
    if highest > limits.max:
        highest = float(np.nextafter(highest, 0))
    return float(limits.min), highest


def nearest_indices(old: int, new: int) -> Array:
    """The old pixel under the centre of each new one. Integer arithmetic gives every library the same answer."""
    return np.arange(old, 2 * new * old, 2 * old) // (2 * new)


def resize_nearest(image: Array, axis: int, size: HeightWidth) -> Array:
    steps = [(axis, size[0]), (axis + 1, size[1])]
    if size[0] > image.shape[axis]:
        # Rows are copied whole but columns one by one, so columns are picked while there are fewer rows.
        steps.reverse()
    for along, length in steps:
        image = image.take(nearest_indices(image.shape[along], length), along, mode="clip")
    return image


def pad_to_canvas(
    image: Array, axis: int, corner: HeightWidth, canvas: HeightWidth, fill: CanvasFill
) -> Array:
    out = np.empty(with_image_size(image.shape, axis, canvas), image.dtype)
    write_on_canvas(out, image, axis, corner, np.asarray(fill).astype(image.dtype))
    return out


def write_on_canvas(
    canvas: _Writable, image: _Writable, axis: int, corner: HeightWidth, fill: _Writable
) -> None:
    """Write `image` into an uninitialised canvas, and `fill` only around it."""
    top, left = corner
    bottom = top + image.shape[axis]
    right = left + image.shape[axis + 1]
    if axis == CHANNELS_FIRST and fill.ndim:
        fill = fill[:, None, None]
    image_rows = slice(top, bottom)
    canvas[image_index(axis, image_rows, slice(left, right))] = image
    canvas[image_index(axis, slice(0, top), slice(None))] = fill
    canvas[image_index(axis, slice(bottom, None), slice(None))] = fill
    canvas[image_index(axis, image_rows, slice(0, left))] = fill
    canvas[image_index(axis, image_rows, slice(right, None))] = fill


def interpolate(image: Array, axis: int, size: HeightWidth, method: str, antialias: bool | None) -> Array:
    """Resize with Pillow's "bilinear" or "bicubic" filter, keeping the dtype."""
    is_colour = axis == CHANNELS_LAST and image.dtype == np.uint8 and image.shape[-1] in _MODE_BY_CHANNELS
    if is_colour and image.ndim == 3:
        return np.array(_interpolate_colour(image, size, method, antialias))

    out = np.empty(with_image_size(image.shape, axis, size), image.dtype)
    if is_colour:
        for index in np.ndindex(image.shape[:-3]):
            out[index] = np.asarray(_interpolate_colour(image[index], size, method, antialias))
        return out

    planes, out_planes = image, out
    if axis == CHANNELS_LAST:
        planes = np.moveaxis(image, -1, 0)
        out_planes = np.moveaxis(out, -1, 0)
    for index in np.ndindex(planes.shape[:-2]):
        out_planes[index] = _interpolate_plane(planes[index], size, method, antialias)
    return out


def interpolate_pillow_image(image: Image, size: HeightWidth, method: str, antialias: bool | None) -> Image:
    """Resize an image in a mode that Pillow interpolates correctly."""
    pillow = _pillow()
    height, width = size
    resample = pillow.Resampling[method.upper()]
    if antialias is False and (height < image.height or width < image.width):
        # `resize` always widens its filter when it shrinks; `transform` never does.
        return image.transform((width, height), pillow.Transform.EXTENT, (0, 0, *image.size), resample)
    return image.resize((width, height), resample)


@cache
def _pillow() -> ModuleType:
    return import_optional("PIL.Image")


def _interpolate_colour(pixels: Array, size: HeightWidth, method: str, antialias: bool | None) -> Image:
    height, width, channels = pixels.shape
    mode = _MODE_BY_CHANNELS[channels]
    image = _pillow().frombuffer(mode, (width, height), np.ascontiguousarray(pixels), "raw", mode, 0, 1)
    return interpolate_pillow_image(image, size, method, antialias)


def _interpolate_plane(plane: Array, size: HeightWidth, method: str, antialias: bool | None) -> Array:
    """A `[H, W]` plane at another size, with values that its own dtype can hold."""
    if plane.dtype == np.uint8:
        return np.asarray(interpolate_pillow_image(_pillow().fromarray(plane), size, method, antialias))
    holds_integers = plane.dtype.kind in "iu"
    if holds_integers and _exceeds_float32(plane):
        result = _interpolate_in_float64(plane, size, method, antialias)
    else:
        image = _pillow().fromarray(plane.astype(np.float32, copy=False))
        result = np.asarray(interpolate_pillow_image(image, size, method, antialias))
    if holds_integers:
        result = np.clip(np.rint(result, dtype=np.float64), *integer_range(plane.dtype.name))
    return result


def _exceeds_float32(integers: Array) -> bool:
    if integers.itemsize <= 2:
        return False
    return max(int(integers.max()), -int(integers.min())) > _SAFE_IN_FLOAT32


def _interpolate_in_float64(plane: Array, size: HeightWidth, method: str, antialias: bool | None) -> Array:
    """Pillow has no mode wider than 32 bits, and its 32-bit integers wrap around where a cubic overshoots."""
    shrinks = size[0] < plane.shape[0] or size[1] < plane.shape[1]
    as_transform = antialias is False and shrinks
    values = plane.astype(np.float64)
    for length in size:
        values = _interpolate_rows(values, length, method, as_transform).T
    return values


def _interpolate_rows(values: Array, new: int, method: str, as_transform: bool) -> Array:
    """`as_transform` follows `Image.transform`, which has a fixed radius, a sharper cubic and repeated edges."""
    old = len(values)
    if as_transform:
        stretch, slope = 1.0, -1.0
    else:
        stretch, slope = max(old / new, 1.0), -0.5
    radius = math.ceil(_FILTER_RADIUS[method] * stretch)

    # For each new row: the old rows under the filter, and their weights.
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    rows = np.floor(centres).astype(np.int64)[:, None] + np.arange(1 - radius, radius + 1)
    distances = np.abs(rows - centres[:, None]) / stretch
    if method == "bilinear":
        weights = np.maximum(1 - distances, 0)
    else:
        weights = _cubic(distances, slope)
    if not as_transform:
        weights[(rows < 0) | (rows >= old)] = 0
    weights /= weights.sum(axis=1, keepdims=True)

    result = np.zeros((new, values.shape[1]))
    for tap in range(2 * radius):
        result += weights[:, tap, None] * values.take(rows[:, tap], axis=0, mode="clip")
    return result


def _cubic(distance: Array, slope: float) -> Array:
    """Keys' kernel, which has this slope at a distance of 1."""
    near = ((slope + 2) * distance - (slope + 3)) * distance**2 + 1
    far = slope * (((distance - 5) * distance + 8) * distance - 4)
    weights: Array = np.select([distance < 1, distance < 2], [near, far])
    return weights
