"""Which values of a sample are structure, and how to walk and rebuild it."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from anybatch._core._errors import BatchError
from anybatch._core._paths import Path, format_path, nearest_path, path_matches

MAX_DEPTH = 32


def is_number(value: object) -> bool:
    return isinstance(value, (Number, np.bool_))


def is_sequence(value: object) -> bool:
    """What the stock collators transpose."""
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes))


def is_namedtuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def is_dataclass(value: object) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def children(node: Any, *, lists: bool = False) -> Mapping[Hashable, Any] | None:
    """The values inside a structure, by key, or None for a field.

    Lists are structure only at the root of a sample, or in a batch: `lists` says so.
    """
    if isinstance(node, Mapping):
        return node
    if is_namedtuple(node):
        return dict(zip(node._fields, node))
    if isinstance(node, tuple) or (lists and isinstance(node, list) and not all(map(is_number, node))):
        return dict(enumerate(node))
    if is_dataclass(node):
        names = (field.name for field in dataclasses.fields(node))
        return {name: getattr(node, name) for name in names if hasattr(node, name)}
    return None


def rebuild(like: Any, items: dict[Hashable, Any]) -> Any:
    """A structure of the same kind as `like` that holds `items`. Mappings become plain dicts."""
    if isinstance(like, Mapping):
        return items
    if is_namedtuple(like):
        return like._make(items.values()) if tuple(items) == like._fields else items
    if isinstance(like, (tuple, list)):
        return tuple(items.values()) if isinstance(like, tuple) else list(items.values())
    if items.keys() != (children(like) or {}).keys():
        return items
    # The constructor is bypassed: its checks are written for one sample.
    record = object.__new__(type(like))
    for name, value in items.items():
        object.__setattr__(record, str(name), value)
    return record


def check_depth(path: Path) -> None:
    if len(path) > MAX_DEPTH:
        raise BatchError(
            f"The sample contains itself, or is nested more than {MAX_DEPTH} levels deep, "
            f"under {format_path(path[:1])!r}.\nLeave that field out, for example:\n"
            f"  Collate({{{format_path(path[:1])!r}: Drop()}})"
        )


def leaves(sample: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every field of a sample, with its path."""
    check_depth(path)
    inside = children(sample, lists=not path)
    if inside is None:
        yield path, sample
    else:
        for key, value in inside.items():
            yield from leaves(value, (*path, key))


def map_leaves(function: Callable[[Path, Any], Any], sample: Any, path: Path = ()) -> Any:
    """A copy of the structure with `function(path, value)` in place of each field."""
    check_depth(path)
    inside = children(sample, lists=not path)
    if inside is None:
        return function(path, sample)
    return rebuild(sample, {key: map_leaves(function, value, (*path, key)) for key, value in inside.items()})


def get_field(sample: Any, path: Path) -> Any:
    """The value at `path`. A path that is not there raises with the nearest one that is."""
    node = sample
    for step in path:
        inside, key = _step(node, step, sample, path)
        node = inside[key]
    return node


def replace_field(sample: Any, path: Path, value: Any) -> Any:
    """A copy of the structure with `value` at `path`. The last key of a mapping may be new."""

    def descend(node: Any, rest: Path) -> Any:
        if not rest:
            return value
        if (
            len(rest) == 1
            and isinstance(node, Mapping)
            and not any(path_matches(rest, (key,)) for key in node)
        ):
            return {**node, rest[0]: value}
        inside, key = _step(node, rest[0], sample, path)
        return rebuild(node, {**inside, key: descend(inside[key], rest[1:])})

    return descend(sample, path)


def no_such_path(path: Path, known: list[Path]) -> BatchError:
    """The error for a path that addresses nothing."""
    guess = nearest_path(path, known)
    advice = "" if guess is None else f" Did you mean {format_path(guess)!r}?"
    fields = ", ".join(repr(format_path(field)) for field in known[:20]) + (
        ", ..." if len(known) > 20 else ""
    )
    return BatchError(f"The samples have no field {format_path(path)!r}.{advice}\nTheir fields: {fields}")


def _step(node: Any, step: Hashable, sample: Any, path: Path) -> tuple[Mapping[Hashable, Any], Hashable]:
    inside: Mapping[Any, Any] = dict(enumerate(node)) if isinstance(node, list) else children(node) or {}
    for key in (step, str(step)):
        if key in inside:
            return inside, key
    raise no_such_path(path, [field for field, _ in leaves(sample)])
