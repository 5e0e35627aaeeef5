"""Turns any image, mask or volume into a small 8-bit colour image, to compare or to show."""

from __future__ import annotations

from typing import Any

import numpy as np

from anybatch._backends import backend_of
from anybatch._core import Array, decode_raw
from anybatch._doctor._scanning._roles import spatial_axes
from anybatch._doctor._sources import LazyImage

THUMBNAIL_SIDE = 160


_CLASS_COLOURS = np.array(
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


def small_rgb(value: Any, *, is_mask: bool = False) -> Array:
    """An array, a PIL image or a `LazyImage` as uint8 `[height, width, 3]`. A volume gives its middle slice."""
    if isinstance(value, LazyImage):
        value = value.open()
    if backend := backend_of(value):
        values = decode_raw(backend.to_numpy(value), backend.dtype_name(value))
    elif is_mask or value.mode[0] in "IF":
        values = np.asarray(value)  # convert() would clip these, or replace classes by their colours.
    else:
        values = np.asarray(value.convert("RGB"))

    values = np.moveaxis(values, spatial_axes(values.shape), (0, 1))
    step = max(max(values.shape[:2]) // (2 * THUMBNAIL_SIDE), 1)
    values = values[::step, ::step]
    while values.ndim > 3:
        # An axis of length 3 is probably the colours, so another one goes first.
        axis = 2 + int(np.argmax([length != 3 for length in values.shape[2:]]))
        values = values.take(values.shape[axis] // 2, axis)
    values = np.atleast_3d(values)
    if is_mask:
        classes = np.unique(values.max(axis=2), return_inverse=True)[1].reshape(values.shape[:2])
        return _CLASS_COLOURS[classes % len(_CLASS_COLOURS)]

    channels = values.shape[2]
    if channels in (3, 4):
        values = values[..., :3]
    else:
        shown = channels // 2 if channels > 4 else 0
        values = values[..., [shown, shown, shown]]
    if values.dtype != np.uint8:
        values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
        values = (values - values.min()) * (255 / (np.ptp(values) or 1))
    return np.ascontiguousarray(values, np.uint8)
