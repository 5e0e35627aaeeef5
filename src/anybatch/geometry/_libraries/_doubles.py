"""Pillow's interpolation in double precision, for integers that float32 would round.

Pillow has no mode wider than 32 bits, and its 32-bit integers wrap around where a cubic overshoots. So
large integers are interpolated here, one axis after the other, with the same weights as Pillow uses.
"""

import math

import numpy as np

from anybatch._core import Array
from anybatch.geometry._libraries._base import Size

_REACH = {"bilinear": 1, "bicubic": 2}
"""How many pixels a filter sees on each side."""


def resample_doubles(plane: Array, size: Size, method: str, antialias: bool | None) -> Array:
    """A `[H, W]` plane at another size, as float64."""
    shrinks = size[0] < plane.shape[0] or size[1] < plane.shape[1]
    as_transform = antialias is False and shrinks
    values = plane.astype(np.float64)
    for length in size:
        values = _resample_rows(values, length, method, as_transform).T
    return values


def _resample_rows(values: Array, new: int, method: str, as_transform: bool) -> Array:
    """`as_transform` follows `Image.transform`, which has a fixed reach, a sharper cubic and repeated edges."""
    old = len(values)
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    stretch = 1.0 if as_transform else max(old / new, 1.0)
    reach = math.ceil(_REACH[method] * stretch)
    rows = np.floor(centres).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    distances = np.abs(rows - centres[:, None]) / stretch
    if method == "bilinear":
        weights = np.maximum(1 - distances, 0)
    else:
        weights = _cubic(distances, slope=-1.0 if as_transform else -0.5)
    if not as_transform:
        weights[(rows < 0) | (rows >= old)] = 0
    weights /= weights.sum(axis=1, keepdims=True)

    result = np.zeros((new, values.shape[1]))
    for tap in range(2 * reach):
        result += weights[:, tap, None] * values.take(rows[:, tap], axis=0, mode="clip")
    return result


def _cubic(distance: Array, slope: float) -> Array:
    """Keys' kernel, which has this slope at a distance of 1."""
    near = ((slope + 2) * distance - (slope + 3)) * distance**2 + 1
    far = slope * (((distance - 5) * distance + 8) * distance - 4)
    weights: Array = np.select([distance < 1, distance < 2], [near, far])
    return weights
