"""Addresses of fields within a sample, and how users write them.

>>> parse_path("1.boxes")
(1, 'boxes')
>>> path_matches(parse_path("1.*"), (1, "boxes"))
True
>>> format_path((1, "boxes")), format_path(("a.b", 0))
('1.boxes', ('a.b', 0))
"""

from collections.abc import Hashable, Iterable

Path = tuple[Hashable, ...]
"""The keys and positions from the root of a sample down to one field."""

PathSpec = str | int | Path
"""A path as users write it: `"target.boxes"`, `"1.*"`, `("a.b", 0)`, or `""` for the root."""

WILDCARD = "*"


def parse_path(spec: PathSpec) -> Path:
    """Turn what a user wrote into a path, which may hold wildcards."""
    if isinstance(spec, tuple):
        return spec
    if isinstance(spec, int):
        return (spec,)
    if not isinstance(spec, str):
        raise TypeError(f'A path is a string such as "target.boxes", or a tuple of keys; got {spec!r}.')
    if not spec:
        return ()
    return tuple(map(_parse_step, spec.split(".")))


def _parse_step(text: str) -> str | int:
    """Digits are a position, unless they have a leading zero: "007" is a key."""
    if text.isascii() and text.isdigit() and str(int(text)) == text:
        return int(text)
    return text


def format_path(path: Path) -> str | Path:
    """Write a path so that `parse_path` reads it back: with dots where possible, else as a tuple."""
    dotted = ".".join(map(str, path))
    if parse_path(dotted) == path:
        return dotted
    return path


def path_matches(pattern: Path, path: Path) -> bool:
    """Whether `pattern` addresses `path`. A position also addresses a key of the same digits."""
    if len(pattern) != len(path):
        return False
    for step, key in zip(pattern, path):
        if step in (WILDCARD, key):
            continue
        if not isinstance(step, int) or str(step) != key:
            return False
    return True


def nearest_path(pattern: Path, paths: Iterable[Path]) -> Path | None:
    """The existing path that a mistyped one most likely meant."""
    from difflib import SequenceMatcher

    typed = str(format_path(pattern)).lower()

    def similarity(path: Path) -> tuple[bool, float]:
        has_same_last_key = path[-1:] == pattern[-1:]
        return has_same_last_key, SequenceMatcher(None, typed, str(format_path(path)).lower()).ratio()

    return max(paths, key=similarity, default=None)
