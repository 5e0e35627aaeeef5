"""What a field's key says about it. That may raise an error or word a fix, and never changes a batch."""

import re
from functools import lru_cache

from anybatch._core import Path

_WORDS = {
    "boxes": re.compile(r"(^|[^a-z])b?box(es)?$"),
    "label": re.compile(r"label|mask|seg|target|annot|class|categor|^gt|^y$"),
    "image": re.compile(r"image|img|pixel_values|photo|frames|video|rgb"),
}


@lru_cache(maxsize=4096)
def named(path: Path) -> str:
    """ "boxes", "label" or "image" if the field's key says so, "position" if it has none, and else nothing."""
    if not path or not isinstance(path[-1], str):
        return "position"
    return next((word for word, pattern in _WORDS.items() if pattern.search(path[-1].lower())), "")


@lru_cache(maxsize=4096)
def key_has(path: Path, pattern: str) -> bool:
    """Whether the field's own key matches a regular expression, in any letter case."""
    if not path or not isinstance(path[-1], str):
        return False
    return re.search(pattern, path[-1].lower()) is not None
