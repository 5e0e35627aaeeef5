"""Reading and replacing fields by path, into lists and through wildcards, on a copy of the sample."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from anybatch._core import (
    WILDCARD,
    BatchError,
    Path,
    PathSpec,
    children,
    format_path,
    is_dataclass,
    leaves,
    no_such_path,
    parse_path,
    rebuild,
)

Spellings = PathSpec | list[PathSpec] | None


def parse_all(spellings: Spellings) -> tuple[Path, ...]:
    if spellings is None:
        return ()
    return tuple(map(parse_path, spellings if isinstance(spellings, list) else [spellings]))


def _inside(node: Any) -> Mapping[Hashable, Any] | None:
    return dict(enumerate(node)) if isinstance(node, list) else children(node)


def edit(
    sample: Any,
    pattern: Path,
    change: Callable[[Path, Any], Any],
    *,
    optional: bool = False,
    advice: str = "",
) -> Any:
    """A shallow copy of the sample with `change(path, value)` wherever `pattern` leads.

    `advice` ends the error for a pattern that leads nowhere.
    """
    try:
        return _descend(sample, (), pattern, change, optional)
    except _Absent:
        error = no_such_path(pattern, [known for known, _ in leaves(sample)])
        raise BatchError(f"{error}{advice}") from None


class _Absent(Exception):
    """The sample lacks a step of the pattern."""


def _descend(node: Any, path: Path, pattern: Path, change: Callable[[Path, Any], Any], optional: bool) -> Any:
    # As a closure this would be a reference cycle, and keep every image until the collector runs.
    if len(path) == len(pattern):
        return None if node is None and optional else change(path, node)
    step, inside = pattern[len(path)], _inside(node)
    if inside is not None:
        keys = list(inside) if step == WILDCARD else [key for key in (step, str(step)) if key in inside][:1]
        if keys or step == WILDCARD:
            changed = {key: _descend(inside[key], (*path, key), pattern, change, optional) for key in keys}
            return rebuild(node, {**inside, **changed})
    if optional:
        return node
    raise _Absent


def add(sample: Any, path: Path, value: Any) -> Any:
    """The sample with one more field: a new key, the next position, or a field that held None."""
    key = path[-1]

    def put(_: Path, parent: Any) -> Any:
        inside = _inside(parent)
        if inside is not None and inside.get(key) is not None:
            raise BatchError(
                f"The sample already has a field {format_path(path)!r}, which the record would overwrite. "
                "Give the record another name; after two resizes, restore with each record in turn."
            )
        if isinstance(parent, Mapping) or (inside is not None and key in inside):
            return rebuild(parent, {**(inside or {}), key: value})
        if type(parent) in (tuple, list) and key == len(parent):
            return type(parent)([*parent, value])
        if type(parent) in (tuple, list):
            fix = f"Add it at the end: record={format_path((*path[:-1], len(parent)))!r}"
        elif is_dataclass(parent) or inside is not None:
            fix = f"Declare a field {key!r} that defaults to None"
        else:
            fix = 'Make the sample a dict, such as {"image": image}'
        raise BatchError(f"Cannot add the record {format_path(path)!r} to a {type(parent).__name__}. {fix}.")

    return edit(sample, path[:-1], put)
