"""Walking a model's arguments and outputs. Unlike a batch, they keep their exact container types."""

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping
from inspect import isroutine
from types import ModuleType
from typing import Any

import torch

from anybatch._core import Path, children, rebuild

IMMUTABLE_TYPES: tuple[type, ...] = (
    type(None),
    type(...),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    torch.dtype,
    torch.device,
)
IMMUTABLE_TYPES += (torch.memory_format, torch.layout)
"""Values that are safe to remember, because they cannot change."""
_DEEPEST_OBJECT = 4
_LEAVES = (torch.Tensor, torch.nn.Module, type, *IMMUTABLE_TYPES)


class OpenedObject(dict[str, Any]):
    """The attributes of an object that holds tensors, such as a cache of keys and values."""

    original: Any


def children_of(node: Any) -> Mapping[Hashable, Any] | None:
    """What a container holds, by key. None for a leaf."""
    if isinstance(node, _LEAVES):
        return None
    if isinstance(node, list):
        # The stand-in for a list of the samples' entries passes for one, and is a leaf.
        return dict(enumerate(node)) if type(node) is list else None
    return children(node)


def map_nested(function: Callable[[Any], Any], node: Any) -> Any:
    """A copy of `node` with `function(leaf)` in place of each leaf."""
    if isinstance(node, _LEAVES):
        return function(node)
    kind = type(node)
    if kind is tuple or kind is list:
        return kind([map_nested(function, item) for item in node])
    if kind is dict:
        return {key: map_nested(function, item) for key, item in node.items()}
    if kind is slice:
        return slice(*(map_nested(function, item) for item in (node.start, node.stop, node.step)))
    entries = children_of(node)
    if entries is None:
        return function(node)
    return rebuild_like(node, {key: map_nested(function, item) for key, item in entries.items()})


def rebuild_like(node: Any, items: dict[Hashable, Any]) -> Any:
    """A container of the same type as `node` that holds `items`."""
    kind = type(node)
    if kind is not dict and isinstance(node, MutableMapping):
        twin = copy.copy(node)
        for key, item in items.items():
            twin[key] = item
        return twin
    if kind is torch.Size and all(isinstance(item, int) for item in items.values()):
        return kind(list(items.values()))
    if hasattr(kind, "n_sequence_fields"):
        return kind(list(items.values()))
    return rebuild(node, items)


def leaves_with_paths(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every leaf with its path, in the order of `map_nested`."""
    if type(node) is slice:
        node = (node.start, node.stop, node.step)
    entries = children_of(node)
    if entries is None:
        yield path, node
    else:
        for key, item in entries.items():
            yield from leaves_with_paths(item, (*path, key))


def flatten(node: Any) -> list[Any]:
    return [leaf for _, leaf in leaves_with_paths(node)]


def with_leaves(node: Any, leaves: Iterable[Any]) -> Any:
    """`node` with other leaves."""
    remaining = iter(leaves)
    return map_nested(lambda _: next(remaining), node)


def are_identical(a: Any, b: Any) -> bool:
    """Whether no model could tell two values apart. Tensors and unknown objects must be the same one."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, IMMUTABLE_TYPES):
        return repr(a) == repr(b)
    first, second = children_of(a), children_of(b)
    if first is None or second is None or list(first) != list(second):
        return False
    return all(map(are_identical, first.values(), second.values()))


def open_objects(node: Any, around: tuple[int, ...] = ()) -> Any:
    """`node` with a container in place of each object that holds tensors, so that `walk` reaches them."""

    def opened(leaf: Any) -> Any:
        is_closed = isinstance(leaf, (*_LEAVES, ModuleType, list)) or isroutine(leaf)
        if is_closed or id(leaf) in around or len(around) == _DEEPEST_OBJECT:
            return leaf
        attributes = OpenedObject(open_objects(dict(getattr(leaf, "__dict__", {})), (*around, id(leaf))))
        attributes.original = leaf
        return attributes if any(isinstance(item, torch.Tensor) for item in flatten(attributes)) else leaf

    return map_nested(opened, node)


def close_objects(node: Any) -> Any:
    """The inverse of `open_objects`. The objects are copies."""
    if isinstance(node, OpenedObject):
        twin = copy.copy(node.original)
        vars(twin).update(close_objects(dict(node)))
        return twin
    entries = children_of(node)
    if entries is None or not has_objects(node):
        return node
    return rebuild_like(node, {key: close_objects(item) for key, item in entries.items()})


def has_objects(node: Any) -> bool:
    return isinstance(node, OpenedObject) or any(map(has_objects, (children_of(node) or {}).values()))


def paths_in_objects(node: Any, path: Path = ()) -> Iterator[Path]:
    """The paths of the leaves that are inside an opened object."""
    if isinstance(node, OpenedObject):
        yield from (found for found, _ in leaves_with_paths(node, path))
    else:
        for key, item in (children_of(node) or {}).items():
            yield from paths_in_objects(item, (*path, key))


def tensors_in(node: Any) -> list[torch.Tensor]:
    """Those in objects too."""
    return [leaf for leaf in flatten(open_objects(node)) if isinstance(leaf, torch.Tensor)]
