"""The values that surround an image or a mask on a canvas."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from anybatch._core import BatchError, Path, PathSpec, format_path, parse_path, path_matches
from anybatch.geometry._libraries._base import Fill

MaskFill = float | Mapping[PathSpec, float] | None


def find_mask_fill(given: MaskFill, patterns: Sequence[Path], path: Path, dtype: str) -> float:
    """The fill for the mask at `path`, which one of `patterns` has led to."""
    if isinstance(given, Mapping):
        fill = next((value for name, value in given.items() if path_matches(parse_path(name), path)), None)
    elif dtype == "bool" and given not in (0, 1):
        fill = None  # One number is for the label maps; instance masks beside them stay empty.
    else:
        fill = given
    if fill is None and "int" in dtype:
        raise _no_mask_fill(given, patterns, path, dtype)
    return fill or 0


def _no_mask_fill(given: MaskFill, patterns: Sequence[Path], path: Path, dtype: str) -> BatchError:
    # The fix replaces the option, so it keeps the fills that are there, and covers all that a wildcard finds.
    entries = []
    if isinstance(given, Mapping):
        entries = [f"{name!r}: {value}" for name, value in given.items()]
    pattern = next((each for each in patterns if path_matches(each, path)), path)
    entries.append(f"{format_path(pattern)!r}: IGNORE_INDEX")
    limits = np.iinfo(dtype)
    return BatchError(
        "it holds integers, and any value on the canvas may be a real class. Give the value that your loss "
        f"ignores, which must be no class and lie in {dtype}'s {limits.min} to {limits.max}:\n"
        f"  mask_fill={{{', '.join(entries)}}}\n"
        "If it marks objects with 0 and 1, convert it to bool, and the canvas holds no object"
    )


@lru_cache(maxsize=64)
def check_fill(fill: Fill, dtype: str, channels: int | None) -> None:
    if isinstance(fill, tuple) and channels not in (None, len(fill)):
        raise BatchError(f"it has {channels} channels, and fill={fill} has {len(fill)} values")
    values = np.ravel(fill).tolist()
    if dtype == "float16":
        highest = float(np.finfo(np.float16).max)
        if any(highest < abs(value) < np.inf for value in values):
            raise BatchError(f"the fill {fill} does not fit its float16. Convert it to float32 first")
    elif dtype == "bool" or "int" in dtype:
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not all(low <= value <= high and value == int(value) for value in values):
            raise BatchError(
                f"the fill {fill} does not fit its {dtype}, which holds whole numbers from {low} to {high}. "
                "Convert it first to a dtype that holds the fill, or choose another fill"
            )
