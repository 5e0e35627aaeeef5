"""COCO segmentations as masks: polygons, and run lengths in a list or a string.

Run lengths count pixels down the columns, starting with background:

    >>> draw_mask({"size": [2, 3], "counts": [1, 2, 3]}, (2, 3)).astype(int).tolist()
    [[0, 1, 0], [1, 0, 0]]

pycocotools does not check that run lengths fill the image, and leaves the rest of the mask undefined, so they are
decoded here. It does draw the polygons, so that the masks are the ones it scores.
"""

import reprlib
from collections.abc import Mapping

import numpy as np

from anybatch._core import Array, BatchError, Tree, import_optional
from anybatch.geometry._numbers import describe_numbers, read_numbers

_FARTHEST = 100_000
"""Pixels outside the image. pycocotools stores every point of an outline, and crashes on one far too long."""

# A character of compressed run lengths is offset from "0". It holds five bits of a number, of which the highest
# is the sign in a number's last character, and a sixth bit that says whether more characters follow.
_ZERO = ord("0")
_DIGITS = 0x1F
_SIGN = 0x10
_MORE = 0x20
_MOST_BITS = 65


def draw_mask(segmentation: Tree, size: tuple[int, int]) -> Array:
    """Polygons, or run lengths in either encoding, as a bool `[H, W]`."""
    if isinstance(segmentation, Mapping):
        return _draw_runs(segmentation, size)
    if isinstance(segmentation, (str, bytes)) or not hasattr(segmentation, "__len__"):
        raise BatchError(
            f"its segmentation must be polygons or a dict of run lengths, but is {reprlib.repr(segmentation)}"
        )
    if len(segmentation) and np.isscalar(segmentation[0]):
        segmentation = [segmentation]
    outlines = []
    for position, polygon in enumerate(segmentation):
        outlines.append(_read_polygon(polygon, position, size))
    # Fewer than three points enclose nothing, and pycocotools would read two of them as a box.
    enclosing = [outline for outline in outlines if len(outline) >= 6]
    if enclosing:
        tools = import_optional("pycocotools.mask")
        run_lengths = tools.merge(tools.frPyObjects(enclosing, *size))
        return _draw_runs(run_lengths, size)
    if any(outlines):
        longest = max(outlines, key=len)
        raise BatchError(
            f"a polygon needs at least 3 points, but its longest is {longest}. "
            "An object without an outline has the segmentation []"
        )
    return np.zeros(size, bool)


def encode_mask(mask: Array, like: Mapping[str, object]) -> dict[str, object]:
    """A bool `[H, W]` as run lengths, in the encoding of `like`."""
    if isinstance(like["counts"], (str, bytes)):
        counts = import_optional("pycocotools.mask").encode(np.asfortranarray(mask, np.uint8))["counts"]
        if isinstance(like["counts"], str):
            counts = counts.decode()
    else:
        edges = np.flatnonzero(np.diff(mask.ravel("F"), prepend=False))
        counts = np.diff(edges, prepend=0, append=mask.size).tolist()
    return {**like, "size": list(mask.shape), "counts": counts}


def _read_polygon(polygon: object, position: int, size: tuple[int, int]) -> list[float]:
    numbers = read_numbers(polygon)
    if numbers is None or numbers.size % 2 or (numbers.ndim > 1 and numbers.shape[-1] != 2):
        raise BatchError(
            f"its polygon {position} must be finite x, y pairs, but is {describe_numbers(polygon)}"
        )
    farthest = np.abs(numbers).max(initial=0)
    if farthest > max(size) + _FARTHEST:
        raise BatchError(
            f"its polygon {position} reaches {farthest:g} pixels, far outside the {size[0]} x {size[1]} image"
        )
    outline: list[float] = numbers.reshape(-1).tolist()
    return outline


def _draw_runs(runs: Mapping[str, object], size: tuple[int, int]) -> Array:
    if "size" not in runs or "counts" not in runs:
        raise BatchError(f"run lengths have a 'size' and 'counts', but its segmentation has {list(runs)}")
    _check_size(runs["size"], size)
    given = runs["counts"]
    if isinstance(given, (str, bytes)):
        counts = read_numbers(decode_run_lengths(given))
    else:
        counts = read_numbers(given)
    if counts is None or counts.ndim != 1:
        raise BatchError(
            f"its run lengths must be a list of numbers or a string, but are {describe_numbers(given)}"
        )
    impossible = np.flatnonzero((counts < 0) | (counts != counts.round()))
    if len(impossible):
        first = impossible[0]
        raise BatchError(f"its run lengths count pixels, but run {first} has the length {counts[first]:g}")
    pixels = size[0] * size[1]
    if counts.sum() != pixels:
        raise BatchError(
            f"its run lengths cover {counts.sum():,.0f} pixels, but {size[0]} x {size[1]} is {pixels:,}"
        )
    foreground = np.arange(len(counts)) % 2 == 1
    return np.repeat(foreground, counts.astype(np.int64)).reshape(size, order="F")


def _check_size(given: object, size: tuple[int, int]) -> None:
    numbers = read_numbers(given)
    if numbers is None or numbers.shape != (2,):
        raise BatchError(f"the size of its mask must be [height, width], but is {describe_numbers(given)}")
    height, width = numbers.tolist()
    if (height, width) == size:
        return
    message = f"its mask is ({height:g}, {width:g}), but the image is {size}"
    if (width, height) == size:
        message += ". Pillow's image.size is (width, height), and EXIF rotation swaps them too"
    raise BatchError(message)


def decode_run_lengths(text: str | bytes) -> list[int]:
    """Signed numbers, lowest bits first. From the fourth on, each is relative to the run two before it."""
    codes = map(ord, text) if isinstance(text, str) else text
    counts: list[int] = []
    number = bits = 0
    for position, code in enumerate(codes):
        group = code - _ZERO
        if not 0 <= group < 2 * _MORE or bits >= _MOST_BITS:
            raise BatchError(
                f"its compressed run lengths are corrupt at character {position}, {chr(code)!r}, "
                f"of {reprlib.repr(text)}"
            )
        number |= (group & _DIGITS) << bits
        bits += 5
        if group & _MORE:
            continue
        if group & _SIGN:
            number -= 1 << bits
        if len(counts) > 2:
            number += counts[-2]
        counts.append(number)
        number = bits = 0
    if bits:
        raise BatchError(f"its compressed run lengths stop in the middle of a number: {reprlib.repr(text)}")
    return counts
