"""The one walker of nested containers: samples, batches, and a model's arguments and outputs.

Every walk visits the leaves in the same order and gives them the same paths. Walks differ only in which values they
take for containers. In a sample, a list is one field, such as the boxes of an image. In a batch, a list may hold
the samples' values, so the walk enters it:

    >>> tree = {"words": ["a", "b"], "size": (3, 4)}
    >>> list(leaves(tree))
    [(('words',), ['a', 'b']), (('size', 0), 3), (('size', 1), 4)]
    >>> BATCH_WALKER.leaves(tree)
    ['a', 'b', 3, 4]

For another choice, subclass `TreeWalker` and override `children`, and `rebuild` if container types must be kept.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any, TypeAlias

import numpy as np

from anybatch._core._errors import BatchError
from anybatch._core._paths import Path, format_path, nearest_path, path_matches

MAX_DEPTH = 32
_MOST_FIELDS_SHOWN = 20

Tree: TypeAlias = Any
"""A leaf, or mappings, tuples, lists and dataclasses nested around leaves."""

Children: TypeAlias = Mapping[Hashable, Tree]
"""What a container holds, by key, attribute name or position."""


def is_number(value: object) -> bool:
    return isinstance(value, (Number, np.bool_))


def is_sequence(value: object) -> bool:
    """What the stock collators transpose."""
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes))


def is_namedtuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def is_dataclass(value: object) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def children(node: Tree, *, lists: bool = False) -> Children | None:
    """The values inside a container, or None for a leaf.

    With `lists`, a list is a container too, unless it holds only numbers.
    """
    if isinstance(node, Mapping):
        return node
    if is_namedtuple(node):
        return dict(zip(node._fields, node))
    if isinstance(node, tuple) or (lists and _is_list_of_fields(node)):
        return dict(enumerate(node))
    if is_dataclass(node):
        names = [field.name for field in dataclasses.fields(node)]
        return {name: getattr(node, name) for name in names if hasattr(node, name)}
    return None


def _is_list_of_fields(node: object) -> bool:
    return isinstance(node, list) and not all(map(is_number, node))


def rebuild(like: Tree, items: dict[Hashable, Tree]) -> Tree:
    """A container of the same kind as `like` that holds `items`.

    A mapping becomes a plain dict. So does a named tuple or a dataclass whose fields are not the keys of `items`.
    """
    if isinstance(like, Mapping):
        return items
    if is_namedtuple(like):
        if tuple(items) != like._fields:
            return items
        return like._make(items.values())
    if isinstance(like, tuple):
        return tuple(items.values())
    if isinstance(like, list):
        return list(items.values())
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


class TreeWalker:
    """Lists or replaces the leaves of a tree. As it stands, it walks a batch."""

    limits_depth = True
    """Whether a walk with paths refuses a tree that is deeper than `MAX_DEPTH`, as one that holds itself is."""

    def children(self, node: Tree) -> Children | None:
        """The values inside a container, or None for a leaf."""
        return children(node, lists=True)

    def rebuild(self, like: Tree, items: dict[Hashable, Tree]) -> Tree:
        """A container like `like` that holds `items`."""
        return rebuild(like, items)

    def leaves_with_paths(self, node: Tree, path: Path = ()) -> Iterator[tuple[Path, Any]]:
        if self.limits_depth:
            check_depth(path)
        items = self.children(node)
        if items is None:
            yield path, node
            return
        for key, item in items.items():
            yield from self.leaves_with_paths(item, (*path, key))

    def leaves(self, node: Tree) -> list[Any]:
        return [leaf for _, leaf in self.leaves_with_paths(node)]

    def map_with_paths(self, function: Callable[[Path, Any], Any], node: Tree, path: Path = ()) -> Tree:
        """A copy of the tree with `function(path, leaf)` in place of each leaf."""
        if self.limits_depth:
            check_depth(path)
        items = self.children(node)
        if items is None:
            return function(path, node)
        mapped = {key: self.map_with_paths(function, item, (*path, key)) for key, item in items.items()}
        return self.rebuild(node, mapped)

    def map(self, function: Callable[[Any], Any], node: Tree) -> Tree:
        """A copy of the tree with `function(leaf)` in place of each leaf."""
        items = self.children(node)
        if items is None:
            return function(node)
        return self.rebuild(node, {key: self.map(function, item) for key, item in items.items()})

    def with_leaves(self, node: Tree, new_leaves: Iterable[Any]) -> Tree:
        """A copy of the tree with `new_leaves` in the order of `leaves`."""
        remaining = iter(new_leaves)
        return self.map(lambda _: next(remaining), node)


class _SampleWalker(TreeWalker):
    """Takes every list for one field. `leaves` and `map_leaves` make an exception of a list at the root."""

    def children(self, node: Tree) -> Children | None:
        return children(node)


BATCH_WALKER = TreeWalker()
_SAMPLE_WALKER = _SampleWalker()


def leaves(sample: Tree) -> Iterator[tuple[Path, Any]]:
    """Every field of a sample, with its path."""
    if _is_list_of_fields(sample):
        sample = tuple(sample)
    return _SAMPLE_WALKER.leaves_with_paths(sample)


def map_leaves(function: Callable[[Path, Any], Any], sample: Tree) -> Tree:
    """A copy of a sample with `function(path, value)` in place of each field."""
    if _is_list_of_fields(sample):
        return list(_SAMPLE_WALKER.map_with_paths(function, tuple(sample)))
    return _SAMPLE_WALKER.map_with_paths(function, sample)


def get_field(sample: Tree, path: Path) -> Any:
    """The value at `path`. A path that is not there raises with the nearest one that is."""
    node = sample
    for step in path:
        inside, key = _step(node, step, sample, path)
        node = inside[key]
    return node


def replace_field(sample: Tree, path: Path, value: object) -> Tree:
    """A copy of the structure with `value` at `path`. The last key of a mapping may be new."""

    def descend(node: Tree, rest: Path) -> Tree:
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
    message = f"The samples have no field {format_path(path)!r}."
    guess = nearest_path(path, known)
    if guess is not None:
        message += f" Did you mean {format_path(guess)!r}?"
    fields = [repr(format_path(field)) for field in known[:_MOST_FIELDS_SHOWN]]
    if len(known) > _MOST_FIELDS_SHOWN:
        fields.append("...")
    return BatchError(f"{message}\nTheir fields: {', '.join(fields)}")


def _step(node: Tree, step: Hashable, sample: Tree, path: Path) -> tuple[Children, Hashable]:
    """The children of `node`, and the key among them that one step of `path` names."""
    items: Children
    if isinstance(node, list):
        items = dict(enumerate(node))
    else:
        items = children(node) or {}
    for key in (step, str(step)):
        if key in items:
            return items, key
    raise no_such_path(path, [field for field, _ in leaves(sample)])
