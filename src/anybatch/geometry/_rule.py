"""The size that an image is resized to, written once for numbers, tables and graphs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from numbers import Integral
from typing import Any, overload

import numpy as np

from anybatch._core import Array, BatchError, first_few
from anybatch.geometry._libraries import HOST, Library, library_of
from anybatch.geometry._libraries._base import Size


@dataclass(frozen=True)
class Rule:
    """Limits on an image's size. The largest scale that meets them all is taken."""

    short: int | None
    long: int | None
    canvas: tuple[int, int] | None
    pixels: int | None
    upscale: bool

    def __post_init__(self) -> None:
        for name in ("short", "long", "pixels"):
            if (value := getattr(self, name)) is not None:
                if not _is_length(value):
                    raise ValueError(f"{name} must be a positive integer; got {value!r}.")
                object.__setattr__(self, name, int(value))
        if self.canvas is not None:
            object.__setattr__(self, "canvas", height_and_width(self.canvas, "canvas"))
        if not (self.short or self.long or self.canvas or self.pixels):
            raise ValueError(
                "Give a size to resize to: short=600, long=1024, canvas=(640, 640) or pixels=1_000_000."
            )
        if self.short and self.long and self.short > self.long:
            raise ValueError(
                f"short={self.short} exceeds long={self.long}. "
                f"Did you mean short={self.long}, long={self.short}?"
            )

    def apply(self, height: Any, width: Any, math: Library = HOST) -> Size:
        """The new height and width, as int32, of positive lengths of any shape."""
        xp, cast = math.xp, math.cast
        # Single precision and halves to even, as in `tf.image.resize`: doubles differ on one size in 8,000.
        h, w = cast(height, "float32"), cast(width, "float32")
        limits = (self.short, self.long, *(self.canvas or (None, None)))
        sides = (xp.minimum(h, w), xp.maximum(h, w), h, w)
        scales = [cast(limit, "float32") / side for limit, side in zip(limits, sides) if limit]
        if not self.upscale:
            scales.append(cast(1, "float32"))
        candidates = []
        if scales:
            scale = reduce(xp.minimum, scales)
            candidates.append([cast(xp.round(scale * side), "float64") for side in (h, w)])
        if self.pixels:
            # Rounded down, so that the budget holds even when the other side is raised to one pixel.
            h, w, pixels = (cast(value, "float64") for value in (height, width, self.pixels))
            candidates.append(
                [xp.minimum(xp.floor(xp.sqrt(pixels * a / b)), pixels) for a, b in ((h, w), (w, h))]
            )
        new_height, new_width = (
            cast(xp.maximum(reduce(xp.minimum, lengths), 1.0), "int32") for lengths in zip(*candidates)
        )
        return new_height, new_width

    def table(self, sizes: Any) -> Array:
        """The rule over `[..., 2]` sizes that a user gave."""
        values = _on_host(sizes)
        if values.shape == (0,):
            values = np.empty((0, 2), np.int64)
        if values.shape[-1:] != (2,):
            raise BatchError(
                f"Sizes are (height, width) pairs, but these have shape {values.shape}. "
                "Leave out the channels and other axes: sizes[..., -2:] if channels come first, "
                "or sizes[..., -3:-1] if they come last."
            )
        if values.dtype.kind not in "iuf":
            raise BatchError(f"Sizes are whole numbers, but these are {values.dtype}.")
        rows = values.reshape(-1, 2)
        valid = (rows > 0) & (rows < 2**31) & (np.floor(rows) == rows if rows.dtype.kind == "f" else True)
        if not valid.all():
            bad = np.flatnonzero(~valid.all(1))
            listed = first_few([f"{row}: {tuple(rows[row].tolist())}" for row in bad[:5]] + list(bad[5:]))
            raise BatchError(
                f"An image's height and width are positive whole numbers. Rows that are not: {listed}.\n"
                "Mend those images or leave them out."
            )
        return np.stack(self.apply(values[..., 0], values[..., 1]), -1).astype(np.int64)


def _on_host(sizes: Any) -> Array:
    """A framework's shape object, such as `torch.Size`, is no array of its library."""
    library = library_of(sizes) if hasattr(sizes, "dtype") else None
    return library.to_numpy(sizes) if library else np.asarray(sizes)


def _is_length(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def height_and_width(value: Any, name: str) -> tuple[int, int]:
    """Check an option that is a size."""
    if library_of(value):
        value = _on_host(value).tolist()
    if not isinstance(value, Sequence) or len(value) != 2 or not all(map(_is_length, value)):
        raise ValueError(f"{name} must be two positive integers, (height, width); got {value!r}.")
    return int(value[0]), int(value[1])


@overload
def resized_size(
    size: tuple[int, int],
    *,
    short: int | None = None,
    long: int | None = None,
    canvas: tuple[int, int] | None = None,
    pixels: int | None = None,
    upscale: bool = True,
) -> tuple[int, int]: ...
@overload
def resized_size(
    size: Array | Sequence[Sequence[int]],
    *,
    short: int | None = None,
    long: int | None = None,
    canvas: tuple[int, int] | None = None,
    pixels: int | None = None,
    upscale: bool = True,
) -> Array: ...
def resized_size(
    size: Any,
    *,
    short: int | None = None,
    long: int | None = None,
    canvas: tuple[int, int] | None = None,
    pixels: int | None = None,
    upscale: bool = True,
) -> Any:
    """The largest size of the same aspect ratio that meets every limit given.

    One `(height, width)` gives a tuple, and a table `[N, 2]` gives an integer array. No side is
    ever 0. The limits are those of `Resize`; with `canvas`, the result is the picture's size on it.

    Examples:
        >>> resized_size((400, 500), short=600, long=1024)
        (600, 750)
        >>> resized_size([(500, 333), (100, 1000)], short=600, long=1024).tolist()
        [[901, 600], [102, 1024]]
    """
    return as_given(Rule(short, long, canvas, pixels, upscale).table(size))


def as_given(sizes: Array) -> Any:
    """A tuple for one size, and the array for a table."""
    return tuple(sizes.tolist()) if sizes.ndim == 1 else sizes
