"""The size that an image is resized to.

`Resize` needs it for one image, in Python or in a TensorFlow graph. The planner needs it for a whole table of
sizes, before any image is decoded. They must agree to the pixel, so it is computed in one place:

    >>> limits = SizeLimits(short=600, long=1024, canvas=None, pixels=None, upscale=True)
    >>> limits.apply_to_table([(400, 500), (100, 1000)]).tolist()
    [[600, 750], [102, 1024]]
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import overload

import numpy as np

from anybatch._backends import Backend, HeightWidth, NativeArray
from anybatch._core import Array, BatchError, first_few
from anybatch.geometry._arguments import NUMPY, is_positive_integer, parse_size, to_host

_ROWS_SHOWN = 5


@dataclass(frozen=True)
class SizeLimits:
    """Limits on an image's size. The largest scale that meets them all is taken."""

    short: int | None
    long: int | None
    canvas: tuple[int, int] | None
    pixels: int | None
    upscale: bool

    def __post_init__(self) -> None:
        for name in ("short", "long", "pixels"):
            value = getattr(self, name)
            if value is None:
                continue
            if not is_positive_integer(value):
                raise ValueError(f"{name} must be a positive integer; got {value!r}.")
            object.__setattr__(self, name, int(value))
        if self.canvas is not None:
            object.__setattr__(self, "canvas", parse_size("canvas", self.canvas))
        if not (self.short or self.long or self.canvas or self.pixels):
            raise ValueError(
                "Give a size to resize to: short=600, long=1024, canvas=(640, 640) or pixels=1_000_000."
            )
        if self.short and self.long and self.short > self.long:
            raise ValueError(
                f"short={self.short} exceeds long={self.long}. "
                f"Did you mean short={self.long}, long={self.short}?"
            )

    def apply(self, height: NativeArray, width: NativeArray, ops: Backend = NUMPY) -> HeightWidth:
        """The new height and width, as int32, for positive lengths or arrays of them."""
        candidates = []
        within_sides = self._within_side_limits(height, width, ops)
        if within_sides is not None:
            candidates.append(within_sides)
        if self.pixels:
            candidates.append(self._within_pixel_limit(height, width, ops))

        new_size = []
        for lengths in zip(*candidates):
            smallest = reduce(ops.module.minimum, lengths)
            new_size.append(ops.asarray(ops.module.maximum(smallest, 1.0), "int32"))
        return new_size[0], new_size[1]

    def _within_side_limits(
        self, height: NativeArray, width: NativeArray, ops: Backend
    ) -> HeightWidth | None:
        """The size under every limit but `pixels`, or None if there is no such limit."""
        # Single precision and halves to even, as in `tf.image.resize`: doubles differ on one size in 8,000.
        height = ops.asarray(height, "float32")
        width = ops.asarray(width, "float32")
        limited_sides = [
            (self.short, ops.module.minimum(height, width)),
            (self.long, ops.module.maximum(height, width)),
        ]
        if self.canvas:
            limited_sides += zip(self.canvas, (height, width))
        scales = [ops.asarray(limit, "float32") / side for limit, side in limited_sides if limit]
        if not self.upscale:
            scales.append(ops.asarray(1, "float32"))
        if not scales:
            return None
        scale = reduce(ops.module.minimum, scales)
        new_height = ops.asarray(ops.module.round(scale * height), "float64")
        new_width = ops.asarray(ops.module.round(scale * width), "float64")
        return new_height, new_width

    def _within_pixel_limit(self, height: NativeArray, width: NativeArray, ops: Backend) -> HeightWidth:
        height = ops.asarray(height, "float64")
        width = ops.asarray(width, "float64")
        pixels = ops.asarray(self.pixels, "float64")

        def longest(side: NativeArray, other_side: NativeArray) -> NativeArray:
            length = ops.module.floor(ops.module.sqrt(pixels * side / other_side))
            # The limit must hold even when the other side is raised to one pixel.
            return ops.module.minimum(length, pixels)

        return longest(height, width), longest(width, height)

    def apply_to_table(self, sizes: object) -> Array:
        """Check `[..., 2]` sizes that a user gave, and return their new sizes."""
        table = to_host(sizes)
        if table.shape == (0,):
            table = np.empty((0, 2), np.int64)
        _check_sizes(table)
        return np.stack(self.apply(table[..., 0], table[..., 1]), -1).astype(np.int64)


def _check_sizes(table: Array) -> None:
    if table.shape[-1:] != (2,):
        raise BatchError(
            f"Sizes are (height, width) pairs, but these have shape {table.shape}. "
            "Leave out the channels and other axes: sizes[..., -2:] if channels come first, "
            "or sizes[..., -3:-1] if they come last."
        )
    if table.dtype.kind not in "iuf":
        raise BatchError(f"Sizes are whole numbers, but these are {table.dtype}.")
    rows = table.reshape(-1, 2)
    valid = (rows > 0) & (rows < 2**31)
    if rows.dtype.kind == "f":
        valid &= np.floor(rows) == rows
    if valid.all():
        return
    invalid = np.flatnonzero(~valid.all(1)).tolist()
    described = [f"{row}: {tuple(rows[row].tolist())}" for row in invalid[:_ROWS_SHOWN]]
    listed = first_few([*described, *invalid[_ROWS_SHOWN:]], _ROWS_SHOWN)
    raise BatchError(
        "An image's height and width are positive whole numbers. "
        f"Rows that are not: {listed}.\nFix those images or leave them out."
    )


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
    size: object,
    *,
    short: int | None = None,
    long: int | None = None,
    canvas: tuple[int, int] | None = None,
    pixels: int | None = None,
    upscale: bool = True,
) -> tuple[int, ...] | Array:
    """The largest size of the same aspect ratio that meets every limit given.

    The limits are those of `Resize`, and no side is ever 0.

    Args:
        size: One `(height, width)`, or a table `[N, 2]` of them.
        short: A limit on the shorter side.
        long: A limit on the longer side.
        canvas: A `(height, width)` to fit inside. The result is the image's size on that canvas.
        pixels: A limit on height times width.
        upscale: Whether small images are enlarged.

    Returns:
        A tuple for one size, and an int64 array for a table.

    Examples:
        >>> resized_size((400, 500), short=600, long=1024)
        (600, 750)
        >>> resized_size([(500, 333), (100, 1000)], short=600, long=1024).tolist()
        [[901, 600], [102, 1024]]
    """
    limits = SizeLimits(short, long, canvas, pixels, upscale)
    return tuple_if_one_size(limits.apply_to_table(size))


def tuple_if_one_size(sizes: Array) -> tuple[int, ...] | Array:
    return tuple(sizes.tolist()) if sizes.ndim == 1 else sizes
