"""Turns any image, mask or volume into a small 8-bit colour image, to compare or to show."""

from __future__ import annotations

from typing import Any

import numpy as np

from anybatch._backends import backend_of
from anybatch._core import Array, decode_raw
from anybatch._doctor._scanning._roles import spatial_axes
from anybatch._doctor._sources import LazyImage

THUMBNAIL_SIDE = 160


_CLASSES = np.array(
    [
        (30, 34, 46),
        (86, 180, 233),
        (230, 159, 0),
        (0, 158, 115),
        (240, 228, 66),
        (204, 121, 167),
        (213, 94, 0),
    ],
    np.uint8,
)


def small_rgb(value: Any, mask: bool) -> Array:
    """An image, a mask or a slice of a volume as 8-bit colour, small enough to work on."""
    value = value.open() if isinstance(value, LazyImage) else value
    if backend := backend_of(value):
        values = decode_raw(backend.to_numpy(value), backend.dtype_name(value))
    else:
        values = np.asarray(value if mask or value.mode[0] in "IF" else value.convert("RGB"))
    values = np.moveaxis(values, spatial_axes(values.shape), (0, 1))
    step = max(max(values.shape[:2]) // (2 * THUMBNAIL_SIDE), 1)
    values = values[::step, ::step]
    while values.ndim > 3:
        longest = 2 + int(np.argmax([length != 3 for length in values.shape[2:]]))
        values = values.take(values.shape[longest] // 2, longest)
    values = np.atleast_3d(values)
    if mask:
        classes = np.unique(values.max(axis=2), return_inverse=True)[1].reshape(values.shape[:2])
        return _CLASSES[classes % len(_CLASSES)]
    values = (
        values[..., :3]
        if values.shape[2] in (3, 4)
        else values[..., [values.shape[2] // 2 * (values.shape[2] > 4)] * 3]
    )
    if values.dtype != np.uint8:
        values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
        values = (values - values.min()) * (255 / (np.ptp(values) or 1))
    return np.ascontiguousarray(values, np.uint8)
