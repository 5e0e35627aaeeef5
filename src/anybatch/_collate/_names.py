"""What a field's key suggests about its contents.

This is a guess. It may raise an error or word a fix, and it never changes a batch.
"""

import re
from functools import lru_cache

from anybatch._core import Path

INDEX_KEYS = r"edge_?index|^edges$|^faces?$|triangles|senders|receivers|(^|_)(index|indices|idxs?)$"
"""The keys of fields that hold indices into another field."""

_KEYS_BY_ROLE = {
    "boxes": re.compile(r"(^|[^a-z])b?box(es)?$"),
    "label": re.compile(r"label|mask|seg|target|annot|class|categor|^gt|^y$"),
    "image": re.compile(r"image|img|pixel_values|photo|frames|video|rgb"),
}


@lru_cache(maxsize=4096)
def role_from_key(path: Path) -> str:
    """The role that a key suggests: "boxes", "label", "image" or "". A field with no key gives "position"."""
    if not path or not isinstance(path[-1], str):
        return "position"
    key = path[-1].lower()
    for role, pattern in _KEYS_BY_ROLE.items():
        if pattern.search(key):
            return role
    return ""


@lru_cache(maxsize=4096)
def key_matches(path: Path, pattern: str) -> bool:
    """Whether the field's own key matches a regular expression, in any letter case."""
    if not path or not isinstance(path[-1], str):
        return False
    return re.search(pattern, path[-1].lower()) is not None
