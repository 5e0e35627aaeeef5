"""What must be known about an image or a mask before it is resized: its axes, and the fill for its canvas.

An array does not say which two of its axes are the height and the width. An image's type or its channel count
decides, and a shape that could be read either way is refused. A mask must have its image's size:

    >>> from anybatch.geometry._arguments import NUMPY
    >>> find_image_axis(np.zeros((40, 50, 3)), NUMPY, channels=None) == CHANNELS_LAST
    True
    >>> find_matching_axis(np.zeros((7, 40, 50)), NUMPY, size=(40, 50)) == CHANNELS_FIRST
    True

The errors here continue a sentence that the caller begins with the field's name.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from anybatch._backends import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    CanvasFill,
    HeightWidth,
    ImageBackend,
    NativeImage,
)
from anybatch._core import BatchError, Path, PathSpec, format_path, parse_path, path_matches

HEIGHT_AXES = {"first": CHANNELS_FIRST, "last": CHANNELS_LAST}
"""The position of the height, by the value of the `channels` option."""

MaskFill = float | Mapping[PathSpec, float] | None

_USUAL_CHANNELS = (1, 3, 4)
_MANY_CHANNELS = 16


def find_image_axis(image: NativeImage, backend: ImageBackend, channels: str | None) -> int:
    """The position of an image's height."""
    declared = backend.declared_height_axis(image)
    if declared is not None:
        return declared
    shape = backend.static_shape(image)
    if len(shape) < 2:
        raise BatchError(f"an image has a height and a width, but its shape is {shape}")
    if len(shape) == 2:
        return CHANNELS_FIRST

    looks_first = shape[-3] in _USUAL_CHANNELS
    looks_last = shape[-1] in _USUAL_CHANNELS
    if channels is None:
        if not looks_last and len(shape) > 3 and shape[-4] in _USUAL_CHANNELS:
            looks_first = True  # A video as [C, T, H, W].
        if looks_first == looks_last:
            raise ambiguous_channels(shape)
        return CHANNELS_FIRST if looks_first else CHANNELS_LAST

    if channels == "first":
        count, other, looks_other = shape[0], "last", looks_last
    else:
        count, other, looks_other = shape[-1], "first", looks_first
    if len(shape) == 3 and looks_other and count is not None and count > _MANY_CHANNELS:
        raise BatchError(
            f'channels="{channels}" gives shape {shape} {count} channels. Did you mean channels="{other}"? '
            "If it does have so many, give it a leading axis of length 1"
        )
    return HEIGHT_AXES[channels]


def find_matching_axis(array: NativeImage, backend: ImageBackend, size: HeightWidth) -> int:
    """The position of the height in an array that has an image's size. `[..., H, W]` is tried first."""
    shape = backend.static_shape(array)
    if len(shape) < 2:
        raise BatchError(f"a mask has a height and a width, but its shape is {shape}")
    height, width = (length if isinstance(length, int) else None for length in size)
    declared = backend.declared_height_axis(array)
    axes = [declared] if declared else possible_height_axes(len(shape))
    if len(axes) == 2 and _probably_ends_in_channels(shape, size_is_known=None not in (height, width)):
        axes.reverse()
    for axis in axes:
        if _may_be_equal(shape[axis], height) and _may_be_equal(shape[axis + 1], width):
            return axis

    if any((shape[axis], shape[axis + 1]) == (width, height) for axis in axes):
        advice = (
            "Height and width are swapped, as when one of the two ignores the EXIF rotation: "
            "see PIL.ImageOps.exif_transpose"
        )
    else:
        advice = "They must have one size before they are resized; check that the files belong together"
    raise BatchError(f"its shape {shape} does not match the image, which is {height} x {width}. {advice}")


def possible_height_axes(rank: int) -> list[int]:
    return [axis for axis in (CHANNELS_FIRST, CHANNELS_LAST) if rank >= -axis]


def ambiguous_channels(shape: Sequence[int | None]) -> BatchError:
    return BatchError(
        f"its channel order is ambiguous in shape {shape}. Say which it is: "
        'channels="first" for [..., H, W], or channels="last" for [..., H, W, C]'
    )


def _probably_ends_in_channels(shape: Sequence[int | None], *, size_is_known: bool) -> bool:
    """In a graph, unknown lengths match either order. The graph checks the chosen one when it runs."""
    if shape[-1] is not None and shape[-2] is None:
        return True
    return not size_is_known and shape[-1] in _USUAL_CHANNELS


def _may_be_equal(one: int | None, other: int | None) -> bool:
    return one is None or other is None or one == other


def find_mask_fill(mask_fill: MaskFill, patterns: Sequence[Path], path: Path, dtype: str) -> float:
    """The fill for the mask at `path`, which one of `patterns` has matched."""
    if isinstance(mask_fill, Mapping):
        for name, fill in mask_fill.items():
            if path_matches(parse_path(name), path):
                return fill
    elif dtype == "bool" and mask_fill not in (0, 1):
        return 0  # A single number is meant for the label maps. Instance masks beside them stay empty.
    elif mask_fill is not None:
        return mask_fill
    if "int" in dtype:
        raise _no_mask_fill(mask_fill, patterns, path, dtype)
    return 0


def _no_mask_fill(mask_fill: MaskFill, patterns: Sequence[Path], path: Path, dtype: str) -> BatchError:
    # The fix replaces the option, so it keeps the fills that are there, and covers all that a wildcard finds.
    entries = []
    if isinstance(mask_fill, Mapping):
        entries = [f"{name!r}: {value}" for name, value in mask_fill.items()]
    matching = [pattern for pattern in patterns if path_matches(pattern, path)]
    pattern = matching[0] if matching else path
    entries.append(f"{format_path(pattern)!r}: IGNORE_INDEX")
    limits = np.iinfo(dtype)
    return BatchError(
        "it holds integers, and any value on the canvas may be a real class. Give the value that your loss "
        f"ignores, which must be no class and lie in {dtype}'s {limits.min} to {limits.max}:\n"
        f"  mask_fill={{{', '.join(entries)}}}\n"
        "If it marks objects with 0 and 1, convert it to bool, and the canvas holds no object"
    )


@lru_cache(maxsize=64)
def check_canvas_fill(fill: CanvasFill, dtype: str, channels: int | None) -> None:
    """Raise unless an image of this dtype and channel count can hold the fill."""
    if isinstance(fill, tuple) and channels not in (None, len(fill)):
        raise BatchError(f"it has {channels} channels, and fill={fill} has {len(fill)} values")
    values = np.ravel(fill).tolist()
    if dtype == "float16":
        highest = float(np.finfo(np.float16).max)
        if any(highest < abs(value) < np.inf for value in values):
            raise BatchError(f"the fill {fill} does not fit its float16. Convert it to float32 first")
        return
    if dtype == "bool":
        low, high = 0, 1
    elif "int" in dtype:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        return
    if not all(low <= value <= high and value == int(value) for value in values):
        raise BatchError(
            f"the fill {fill} does not fit its {dtype}, which holds whole numbers from {low} to {high}. "
            "Convert it first to a dtype that holds the fill, or choose another fill"
        )
