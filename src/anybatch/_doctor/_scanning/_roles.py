"""Guesses which fields are images, masks and boxes, from their keys, shapes and dtypes.

A guess decides which checks a field gets and what is suggested. It never changes a batch.

    >>> role_of(("label",), (512, 512), "uint8", picture=False, after_image=True)
    'mask'
    >>> role_of((1,), (7, 4), "float32", picture=False, after_image=True)
    'boxes'
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from anybatch._backends import Shape
from anybatch._collate import MAX_CHANNELS, MIN_IMAGE_SIDE, key_matches, role_from_key
from anybatch._core import Path, dtype_kind


def spatial_axes(shape: Sequence[int]) -> tuple[int, int]:
    """The height and width axes of an image, a mask or a video, of rank 2 or more."""
    rank = len(shape)
    has_channels_last = rank > 2 and shape[-1] <= MAX_CHANNELS and shape[-1] <= shape[-3]
    if has_channels_last:
        return rank - 3, rank - 2
    return rank - 2, rank - 1


@lru_cache(maxsize=4096)
def role_of(path: Path, shape: Shape, dtype: str, *, picture: bool, after_image: bool) -> str:
    """One of "image", "mask", "boxes" and "". `after_image` says that the sample has shown an image already."""
    rank = len(shape)
    name = role_from_key(path)
    if rank < 2:
        return ""
    has_rows_of_four = shape[1:] == (4,)
    if name == "boxes":
        return "boxes" if has_rows_of_four else ""

    height_axis, width_axis = spatial_axes(shape)
    is_large = picture or min(shape[height_axis], shape[width_axis]) >= MIN_IMAGE_SIDE
    is_integer = dtype_kind(dtype) in "biu"
    if rank == 2:
        channels = 1
    elif width_axis < rank - 1:
        channels = shape[-1]
    else:
        channels = shape[-3]

    if name == "label":
        is_map = channels == 1 and (rank > 2 or key_matches(path, "mask|seg"))
        return "mask" if is_large and (is_integer or is_map) else ""
    if name == "image":
        return "image" if is_large or (rank == 3 and channels in (1, 3)) else ""
    if not after_image:
        looks_like_image = (
            picture or (rank == 3 and channels in (1, 3, 4)) or (rank == 2 and dtype == "uint8")
        )
        return "image" if is_large and looks_like_image else ""
    is_in_tuple = name == "position"
    if is_in_tuple and is_large and is_integer and channels == 1:
        return "mask"
    if picture:
        return "image"
    return "boxes" if is_in_tuple and has_rows_of_four else ""
