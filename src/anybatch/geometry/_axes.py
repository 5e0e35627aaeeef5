"""Which two axes of an array are its height and width. The answer is the height's axis: -2 or -3."""

from typing import Any

from anybatch._core import BatchError
from anybatch.geometry._libraries import Library
from anybatch.geometry._libraries._base import Size

AXES = {"first": -2, "last": -3}
_USUAL_CHANNELS = (1, 3, 4)
_MANY_CHANNELS = 16


def image_axis(image: Any, library: Library, channels: str | None) -> int:
    if (declared := library.declared_axis(image)) is not None:
        return declared
    shape = library.shape(image)
    if len(shape) < 2:
        raise BatchError(f"an image has a height and a width, but its shape is {shape}")
    if len(shape) == 2:
        return -2
    first, last = shape[-3] in _USUAL_CHANNELS, shape[-1] in _USUAL_CHANNELS
    if channels is None:
        first |= not last and len(shape) > 3 and shape[-4] in _USUAL_CHANNELS  # Video as [C, T, H, W].
        if first == last:
            raise BatchError(
                f"its channel order is ambiguous in shape {shape}. Say which it is: "
                'channels="first" for [..., H, W], or channels="last" for [..., H, W, C]'
            )
        return -2 if first else -3
    count, other = (shape[0], last) if channels == "first" else (shape[-1], first)
    if len(shape) == 3 and other and (count or 0) > _MANY_CHANNELS:
        raise BatchError(
            f'channels="{channels}" gives shape {shape} {count} channels. '
            f'Did you mean channels="{"last" if channels == "first" else "first"}"? '
            "If it does have so many, give it a leading axis of length 1"
        )
    return AXES[channels]


def matching_axis(array: Any, library: Library, size: Size) -> int:
    """The axes of a mask that have the image's size: `[..., H, W]` before `[..., H, W, C]`."""
    shape = library.shape(array)
    if len(shape) < 2:
        raise BatchError(f"a mask has a height and a width, but its shape is {shape}")
    declared = library.declared_axis(array)
    axes = [declared] if declared else [-2, -3][: len(shape) - 1]
    known = [length if isinstance(length, int) else None for length in size]
    if len(axes) == 2 and None in (*known, *shape[-3:]) and shape[-1] is not None and shape[-2] is None:
        axes.reverse()  # A graph that knows the last length and not the one before: that is a channel count.
    elif len(axes) == 2 and None in known and shape[-1] in _USUAL_CHANNELS:
        axes.reverse()
    for axis in axes:
        if all(None in pair or pair[0] == pair[1] for pair in zip(shape[axis:], known)):
            return axis
    swapped = any(shape[axis:][:2] == tuple(known[::-1]) for axis in axes)
    advice = (
        "Height and width are swapped, as when one of the two ignores the EXIF rotation: "
        "see PIL.ImageOps.exif_transpose"
        if swapped
        else "They must have one size before they are resized; check that the files belong together"
    )
    raise BatchError(
        f"its shape {shape} does not match the image, which is {known[0]} x {known[1]}. {advice}"
    )
