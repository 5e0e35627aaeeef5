"""Addresses of fields within a sample, and how users spell them."""

from collections.abc import Hashable, Iterable

Path = tuple[Hashable, ...]
"""The keys and positions from the root of a sample down to one field."""

PathSpec = str | int | Path
"""A path as users write it: `"target.boxes"`, `"1.*"`, `("a.b", 0)`, or `""` for the root."""

WILDCARD = "*"


def parse_path(spelling: PathSpec) -> Path:
    """Turn a user's spelling into a path, which may hold wildcards."""
    if isinstance(spelling, tuple):
        return spelling
    if isinstance(spelling, int):
        return (spelling,)
    if not isinstance(spelling, str):
        raise TypeError(f'A path is a string such as "target.boxes", or a tuple of keys; got {spelling!r}.')
    if not spelling:
        return ()
    return tuple(int(part) if _is_position(part) else part for part in spelling.split("."))


def format_path(path: Path) -> str | Path:
    """Write a path so that `parse_path` reads it back: dotted where possible, else as a tuple."""
    dotted = ".".join(map(str, path))
    return dotted if parse_path(dotted) == path else path


def path_matches(pattern: Path, path: Path) -> bool:
    """Whether `pattern` addresses `path`. A position also addresses a key of the same digits."""
    return len(pattern) == len(path) and all(
        want in (WILDCARD, key) or (isinstance(want, int) and str(want) == key)
        for want, key in zip(pattern, path)
    )


def nearest_path(pattern: Path, paths: Iterable[Path]) -> Path | None:
    """The existing path that a mistyped one most likely meant."""
    from difflib import SequenceMatcher

    def likeness(path: Path) -> tuple[bool, float]:
        ratio = SequenceMatcher(
            None, str(format_path(pattern)).lower(), str(format_path(path)).lower()
        ).ratio()
        return path[-1:] == pattern[-1:], ratio

    return max(paths, key=likeness, default=None)


def _is_position(part: str) -> bool:
    return part.isascii() and part.isdigit() and str(int(part)) == part
