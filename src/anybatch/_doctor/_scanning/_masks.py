"""What one label mask holds: nothing, two values, classes, or noise.

A class map is flat, and steps from one class straight to the next. JPEG and smooth resizing treat the
class numbers as brightness, and leave values along each edge that nobody drew:

    drawn      0  0  0  0    9  9  9  9
    bilinear   0  0  0  2    7  9  9  9     a ramp: pixels that lie between their neighbours
    JPEG       0  1  0  1    8 10  9  9     ripples: short runs a few levels from their neighbours

Counting values cannot tell these from a map with many classes, so the steps along rows and columns are
counted instead. Thin lines, an outline in the ignore index and small objects make neither ramps nor ripples.

    >>> mask_content(np.array([[0, 0, 255, 255]] * 4, "uint8"))
    'white'

A mask of 0 and 1 that went through JPEG is found only while it is still a JPEG file. A smooth resize between
neighbouring class numbers leaves no trace.
"""

from __future__ import annotations

from typing import Literal, TypeAlias

import numpy as np

from anybatch._collate import MAX_CHANNELS
from anybatch._core import Array
from anybatch._doctor._scanning._roles import spatial_axes

WHITE = 255

MaskContent: TypeAlias = Literal[
    "zeros", "ones", "white", "noisy-white", "noisy", "rough", "classes", "picture"
]
"""Only 0; 0 and 1; 0 and 255; those with noise; other classes with noise; perhaps so; clean classes; or
nothing flat, as in a photograph or a depth map that is used as a target.

One "rough" mask may be a crowded scene at a small size. A dataset of them is noisy.
"""

_FEWEST_SUSPECTS = 12
_ROUGH_SHARE, _NOISY_SHARE = 0.12, 0.3
"""Of the steps in a mask, the share that ramps or ripples make up."""
_NOISY_LEVELS = 4
_FLAT_RUN = 6
_FLAT_SHARE = 0.35
_MOSTLY_FLAT = 0.6
_TILE = 8
_COLUMNS = 32


def mask_content(mask: Array) -> MaskContent:
    filled = np.count_nonzero(mask)
    if not filled:
        return "zeros"
    top = mask.max()
    if top in (1, WHITE) and np.count_nonzero(mask == top) == filled:
        return "ones" if top == 1 else "white"
    if mask.ndim == 3 and mask.shape[-1] <= MAX_CHANNELS:
        mask = mask[..., 0]
    if mask.dtype.kind == "f" and not (np.isfinite(top) and (mask == np.rint(mask)).all()):
        return "classes"  # Soft targets and heat maps are smooth on purpose.
    texture = _texture(mask, specks_count=True)
    if texture == "classes" and mask.ndim == 2:
        # Rows do not cross a level edge, such as a horizon. A few columns do.
        columns = mask[:, :: mask.shape[1] // _COLUMNS + 1]
        texture = _texture(columns.T, specks_count=False)
    if texture == "picture" or top < WHITE // 2:
        return texture
    # JPEG at its best quality moves a few pixels by one level, which is enough to hide two classes.
    palest = WHITE - 1 if texture == "classes" else WHITE // 2
    if ((mask >= palest) & (mask < WHITE)).any():
        if _is_black_and_white(mask):
            return "noisy-white"
        return "rough" if texture == "classes" and top == WHITE else texture
    if top == WHITE and _has_only_specks_beside_white(mask):
        return "noisy-white"
    return texture


def channels_agree(mask: Array) -> bool:
    """Whether the first channel of a mask of rank 3 says all that the mask does."""
    if spatial_axes(mask.shape) == (0, 1):
        mask = np.moveaxis(mask, -1, 0)
    if len(mask) in (2, 4):
        # Painting tools export the mask in the alpha channel, over one plain colour.
        mask, alpha = mask[:-1], mask[-1]
        if alpha.min() != alpha.max() and (alpha != mask[0]).any():
            return False
    return bool((mask == mask[0]).all())


def _texture(mask: Array, *, specks_count: bool) -> MaskContent:
    flat = mask.ravel()
    starts = np.flatnonzero(flat[1:] != flat[:-1]) + 1
    if len(starts) < _FEWEST_SUSPECTS:
        return "classes"
    lengths = np.diff(starts, prepend=0, append=flat.size)
    if lengths[lengths >= _FLAT_RUN].sum() < _FLAT_SHARE * flat.size:
        return "picture"
    short = lengths[1:-1] <= 2
    if np.count_nonzero(short) < _FEWEST_SUSPECTS:
        return "classes"
    values = np.concatenate([flat[:1], flat[starts]]).astype(np.int64)
    steps = np.diff(values)
    into, out_of = steps[:-1], steps[1:]

    ramps = short & (np.sign(into) == np.sign(out_of))
    ripples = short & (np.abs(into) <= 2) & (np.abs(out_of) <= 2)
    specks = ripples & (np.abs(into) == 1) & (into == -out_of)
    if specks_count and _are_speckled(flat, mask.shape[-1], starts[:-1][specks], len(steps)):
        return "noisy"
    # A thin line has one background on both sides. Ripples come one after another.
    ripples[1:] &= short[:-1]
    suspects = values[1:-1][ramps | ripples]
    if len(suspects) < max(_ROUGH_SHARE * len(steps), _FEWEST_SUSPECTS):
        return "classes"
    counts = np.unique(suspects, return_counts=True)[1]
    if counts.max() > 0.8 * len(suspects):
        return "classes"  # An outline around each object, as a class of its own.
    if len(suspects) >= _NOISY_SHARE * len(steps) and len(counts) >= _NOISY_LEVELS:
        return "noisy"
    drawn = values != 0
    if lengths[drawn & (lengths >= _FLAT_RUN)].sum() < _MOSTLY_FLAT * lengths[drawn].sum():
        return "classes"  # Lines of several classes, side by side.
    return "rough"


def _are_speckled(flat: Array, width: int, places: Array, steps: int) -> bool:
    """Whether lone pixels lie one level above flat areas and one below, as JPEG leaves at its best quality."""
    places = places[(places > width) & (places < flat.size - width - 1)]
    if len(places) < _FEWEST_SUSPECTS:
        return False
    around = np.array([-width - 1, -width, -width + 1, 1, width - 1, width, width + 1])
    ground = flat[places - 1]
    lone = (flat[places[:, None] + around] == ground[:, None]).all(axis=1)
    above = np.count_nonzero(lone & (flat[places] > ground))
    below = np.count_nonzero(lone) - above
    return bool(min(above, below) >= max(_FEWEST_SUSPECTS / 2, steps / 100))


def _has_only_specks_beside_white(mask: Array) -> bool:
    """Whether all that is not 0 or 255 is lone pixels of 1, in JPEG blocks that an edge of the white crosses."""
    if mask.ndim != 2 or ((mask > 1) & (mask < WHITE)).any():
        return False
    specks = mask == 1
    if 4 * np.count_nonzero(specks[:, 1:] & specks[:, :-1]) > np.count_nonzero(specks):
        return False
    for row, column in np.argwhere(specks) // _TILE * _TILE:
        if mask[row : row + _TILE, column : column + _TILE].max() != WHITE:
            return False
    return True


def _is_black_and_white(mask: Array) -> bool:
    """Whether every flat area is 0 or about 255, so that a threshold loses no class."""
    if mask.min() < 0 or not WHITE * 0.8 <= mask.max() <= WHITE:
        return False
    rows = mask.reshape(-1, mask.shape[-1])
    height, width = rows.shape[0] // _TILE, rows.shape[1] // _TILE
    tiles = rows[: height * _TILE, : width * _TILE].reshape(height, _TILE, width, _TILE)
    lowest = tiles.min(axis=(1, 3))
    levels = lowest[lowest == tiles.max(axis=(1, 3))]
    return not ((levels > 0) & (levels < WHITE - 3)).any()
