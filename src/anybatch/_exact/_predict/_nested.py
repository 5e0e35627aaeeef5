"""Walking a sample's arguments and a model's output, which keep their container types."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

from anybatch._core import Path, check_depth, children, is_dataclass
from anybatch._exact._arguments import with_items


def inside(node: Any) -> Mapping[Hashable, Any] | None:
    """What a container holds, by key. None for a leaf, which a list of numbers is, and a module."""
    if is_dataclass(node) and callable(node):
        return None
    return children(node, lists=True)


def walk(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every leaf with its path, in the order of `map_nested`."""
    check_depth(path)
    items = inside(node)
    if items is None:
        yield path, node
    else:
        for key, item in items.items():
            yield from walk(item, (*path, key))


def map_nested(function: Callable[[Any], Any], node: Any) -> Any:
    """A copy of `node` with `function(leaf)` in place of each leaf."""
    items = inside(node)
    if items is None:
        return function(node)
    return with_items(node, {key: map_nested(function, item) for key, item in items.items()})


def refill(node: Any, leaves: Iterable[Any]) -> Any:
    """`node` with other leaves."""
    supply = iter(leaves)
    return map_nested(lambda _: next(supply), node)
