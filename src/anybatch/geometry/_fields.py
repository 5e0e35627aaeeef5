"""Replacing and adding fields by path, on a copy of the sample.

A pattern may hold wildcards and lead into lists. Only the containers on its way are copied, so this is not a
walk of the whole tree:

    >>> sample = {"objects": [{"area": 1}, {"area": 2}], "id": 7}
    >>> update_fields(sample, ("objects", "*", "area"), lambda path, area: 10 * area)
    {'objects': [{'area': 10}, {'area': 20}], 'id': 7}
"""

from collections.abc import Callable, Hashable, Mapping

from anybatch._core import (
    WILDCARD,
    BatchError,
    Children,
    Path,
    PathSpec,
    Tree,
    children,
    format_path,
    leaves,
    no_such_path,
    parse_path,
    rebuild,
)

PathOption = PathSpec | list[PathSpec] | None
"""An option that names one path, several or none."""

_Update = Callable[[Path, Tree], Tree]


class _MissingField(Exception):
    """The sample lacks a step of the pattern."""


def parse_paths(option: PathOption) -> tuple[Path, ...]:
    if option is None:
        return ()
    if isinstance(option, list):
        return tuple(map(parse_path, option))
    return (parse_path(option),)


def update_fields(
    sample: Tree, pattern: Path, update: _Update, *, optional: bool = False, advice: str = ""
) -> Tree:
    """A copy of the sample with `update(path, value)` in place of each field that `pattern` matches.

    With `optional`, a field may be missing or None. Otherwise a missing field raises, and `advice` ends the message.
    """
    try:
        return _update_below(sample, (), pattern, update, optional)
    except _MissingField:
        error = no_such_path(pattern, [known for known, _ in leaves(sample)])
        raise BatchError(f"{error}{advice}") from None


def _update_below(node: Tree, path: Path, pattern: Path, update: _Update, optional: bool) -> Tree:
    # As a closure this would be a reference cycle, and keep every image until the collector runs.
    if len(path) == len(pattern):
        if node is None and optional:
            return None
        return update(path, node)

    items = _children(node)
    keys = _matching_keys(items, pattern[len(path)])
    if items is None or keys is None:
        if optional:
            return node
        raise _MissingField
    updated = dict(items)
    for key in keys:
        updated[key] = _update_below(items[key], (*path, key), pattern, update, optional)
    return rebuild(node, updated)


def _children(node: Tree) -> Children | None:
    """As `children`, but a path can lead into any list."""
    if isinstance(node, list):
        return dict(enumerate(node))
    return children(node)


def _matching_keys(items: Children | None, step: Hashable) -> list[Hashable] | None:
    """The keys that one step of a pattern names, or None if the step is missing."""
    if items is None:
        return None
    if step == WILDCARD:
        return list(items)
    for key in (step, str(step)):
        if key in items:
            return [key]
    return None


def add_record(sample: Tree, path: Path, record: object) -> Tree:
    """A copy of the sample with the record at a new key, at the next position, or in a field that held None."""
    key = path[-1]

    def add_to(_: Path, parent: Tree) -> Tree:
        items = _children(parent)
        if items is None:
            fix = 'Make the sample a dict, such as {"image": image}'
        elif items.get(key) is not None:
            raise BatchError(
                f"The sample already has a field {format_path(path)!r}, which the record would overwrite. "
                "Give the record another name; after two resizes, restore with each record in turn."
            )
        elif isinstance(parent, Mapping) or key in items:
            return rebuild(parent, {**items, key: record})
        elif type(parent) not in (tuple, list):
            fix = f"Declare a field {key!r} that defaults to None"
        elif key == len(parent):
            return type(parent)([*parent, record])
        else:
            fix = f"Add it at the end: record={format_path((*path[:-1], len(parent)))!r}"
        raise BatchError(f"Cannot add the record {format_path(path)!r} to a {type(parent).__name__}. {fix}.")

    return update_fields(sample, path[:-1], add_to)
