"""Walking a model's arguments and outputs. Unlike a batch, they keep their exact container types."""

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

from anybatch._paths import Path
from anybatch._tree import children, rebuild

PLAIN: tuple[type, ...] = (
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
PLAIN += (torch.memory_format, torch.layout)
"""Values that are safe to remember, because they cannot change."""


def inside(node: Any) -> Mapping[Hashable, Any] | None:
    """What a container holds, by key. None for a leaf."""
    if isinstance(node, (torch.Tensor, torch.nn.Module, type, *PLAIN)):
        return None
    return dict(enumerate(node)) if type(node) is list else children(node)


def map_nested(function: Callable[[Any], Any], node: Any) -> Any:
    """A copy of `node` with `function(leaf)` in place of each leaf."""
    if isinstance(node, (torch.Tensor, *PLAIN)):
        return function(node)
    kind = type(node)
    if kind is tuple or kind is list:
        return kind([map_nested(function, item) for item in node])
    if kind is slice:
        return slice(*(map_nested(function, item) for item in (node.start, node.stop, node.step)))
    entries = inside(node)
    if entries is None:
        return function(node)
    items = {key: map_nested(function, item) for key, item in entries.items()}
    if kind is not dict and isinstance(node, MutableMapping):
        twin = copy.copy(node)
        for key, item in items.items():
            twin[key] = item
        return twin
    if hasattr(kind, "n_sequence_fields"):
        return kind(list(items.values()))
    return rebuild(node, items)


def walk(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every leaf with its path, in the order of `map_nested`."""
    if type(node) is slice:
        node = (node.start, node.stop, node.step)
    entries = inside(node)
    if entries is None:
        yield path, node
    else:
        for key, item in entries.items():
            yield from walk(item, (*path, key))


def flatten(node: Any) -> list[Any]:
    return [leaf for _, leaf in walk(node)]


def refill(node: Any, leaves: Iterable[Any]) -> Any:
    """`node` with other leaves."""
    supply = iter(leaves)
    return map_nested(lambda _: next(supply), node)
