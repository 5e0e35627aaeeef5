"""Guessing which fields are images, masks and boxes. A guess shapes what is checked and suggested."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from anybatch._collate import MOST_CHANNELS, SMALLEST_SIDE, key_has, named
from anybatch._core import Path, dtype_kind


def spatial_axes(shape: Sequence[int]) -> tuple[int, int]:
    """The height and width axes of an image, a mask or a video, of rank 2 or more."""
    rank = len(shape)
    last = rank > 2 and shape[-1] <= MOST_CHANNELS and shape[-1] <= shape[-3]
    return (rank - 3, rank - 2) if last else (rank - 2, rank - 1)


@lru_cache(maxsize=4096)
def role_of(path: Path, shape: tuple[int, ...], dtype: str, *, picture: bool, after_image: bool) -> str:
    """`after_image` says that the sample has shown an image already."""
    rank, name = len(shape), named(path)
    if rank < 2:
        return ""
    if name == "boxes":
        return "boxes" if rank == 2 and shape[1] == 4 else ""
    height, width = spatial_axes(shape)
    large = picture or min(shape[height], shape[width]) >= SMALLEST_SIDE
    channels = 1 if rank == 2 else shape[-1] if width < rank - 1 else shape[-3]
    whole = dtype_kind(dtype) in "biu"
    if name == "label":
        is_map = channels == 1 and (rank > 2 or key_has(path, "mask|seg"))
        return "mask" if large and (whole or is_map) else ""
    if name == "image":
        return "image" if large or (rank == 3 and channels in (1, 3)) else ""
    if after_image:
        if name == "position" and large and whole and channels == 1:
            return "mask"
        return "image" if picture else "boxes" if name == "position" and shape[1:] == (4,) else ""
    looks = picture or (rank == 3 and channels in (1, 3, 4)) or (rank == 2 and dtype == "uint8")
    return "image" if large and looks else ""
