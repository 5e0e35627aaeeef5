"""The tree walker for a model's arguments and outputs, and for the arguments of each PyTorch call.

Unlike a batch, these keep their exact container types, and every list is a container, even one of numbers:

    >>> map_nested(lambda n: 2 * n, {"size": torch.Size([3, 4]), "index": [slice(1, 5, 1)]})
    {'size': torch.Size([6, 8]), 'index': [slice(2, 10, 2)]}

Other objects are leaves. `open_objects` makes containers of those that hold tensors, such as a key-value cache.
"""

import copy
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from inspect import isroutine
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from anybatch._core import Children, Path, Tree, TreeWalker, children, rebuild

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
    torch.memory_format,
    torch.layout,
)
"""Values that are safe to cache, because they cannot change."""

Arguments = tuple[tuple[Tree, ...], dict[str, Tree]]
"""The `(args, kwargs)` of a call."""

_DEEPEST_OBJECT = 4
_LEAVES = (Tensor, torch.nn.Module, type, *IMMUTABLE_TYPES)


class OpenedObject(dict[str, Tree]):
    """The attributes of an object that holds tensors, such as a cache of keys and values."""

    original: object


class ModelWalker(TreeWalker):
    """Keeps container types. `map` and `leaves_with_paths` also enter slices, whose bounds may be symbolic sizes.

    It runs for every operation of the model, so tensors and built-in containers take short cuts.
    """

    limits_depth = False

    def children(self, node: Tree) -> Children | None:
        if isinstance(node, _LEAVES):
            return None
        if type(node) is list:
            return dict(enumerate(node))
        if isinstance(node, list):
            # A `SampleList` passes for a list, and looking inside it would split the batch.
            return None
        return children(node)

    def rebuild(self, like: Tree, items: dict[Hashable, Tree]) -> Tree:
        kind = type(like)
        if kind is not dict and isinstance(like, MutableMapping):
            mapping = copy.copy(like)
            for key, item in items.items():
                mapping[key] = item
            return mapping
        if kind is torch.Size and all(isinstance(item, int) for item in items.values()):
            return kind(list(items.values()))
        if hasattr(kind, "n_sequence_fields"):
            # A struct sequence, such as the values and indices that `torch.max` returns.
            return kind(list(items.values()))
        return rebuild(like, items)

    def map(self, function: Callable[[Any], Any], node: Tree) -> Tree:
        if isinstance(node, _LEAVES):
            return function(node)
        kind = type(node)
        if kind is tuple or kind is list:
            return kind([self.map(function, item) for item in node])
        if kind is dict:
            return {key: self.map(function, item) for key, item in node.items()}
        if kind is slice:
            return slice(*self.map(function, (node.start, node.stop, node.step)))
        return super().map(function, node)

    def leaves_with_paths(self, node: Tree, path: Path = ()) -> Iterator[tuple[Path, Any]]:
        if type(node) is slice:
            node = (node.start, node.stop, node.step)
        items = self.children(node)
        if items is None:
            yield path, node
            return
        for key, item in items.items():
            yield from self.leaves_with_paths(item, (*path, key))


class _UpToObjects(ModelWalker):
    """Takes each opened object for a leaf."""

    def children(self, node: Tree) -> Children | None:
        if isinstance(node, OpenedObject):
            return None
        return super().children(node)


MODEL_WALKER = ModelWalker()

_UP_TO_OBJECTS = _UpToObjects()

children_of = MODEL_WALKER.children

rebuild_like = MODEL_WALKER.rebuild

map_nested = MODEL_WALKER.map

leaves_with_paths = MODEL_WALKER.leaves_with_paths

flatten = MODEL_WALKER.leaves

with_leaves = MODEL_WALKER.with_leaves


def tensor_leaves(node: Tree) -> list[Tensor]:
    """The tensors among the leaves."""
    return [leaf for _, leaf in leaves_with_paths(node) if isinstance(leaf, Tensor)]


def are_identical(a: Tree, b: Tree) -> bool:
    """Whether no model could tell two values apart. Tensors and unknown objects must be the same object."""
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


def open_objects(node: Tree, enclosing: tuple[int, ...] = ()) -> Tree:
    """`node` with an `OpenedObject` in place of each object that holds tensors, so that a walk reaches them.

    `enclosing` has the ids of the objects that are being opened around `node`, which ends cycles.
    """

    def open_leaf(leaf: object) -> object:
        is_opaque = isinstance(leaf, (*_LEAVES, ModuleType, list)) or isroutine(leaf)
        if is_opaque or id(leaf) in enclosing or len(enclosing) == _DEEPEST_OBJECT:
            return leaf
        attributes = dict(getattr(leaf, "__dict__", {}))
        opened = OpenedObject(open_objects(attributes, (*enclosing, id(leaf))))
        opened.original = leaf
        return opened if tensor_leaves(opened) else leaf

    return map_nested(open_leaf, node)


def close_objects(node: Tree) -> Tree:
    """The inverse of `open_objects`. The objects are copies, and containers without any are not rebuilt."""
    if isinstance(node, OpenedObject):
        closed = copy.copy(node.original)
        vars(closed).update(close_objects(dict(node)))
        return closed
    items = children_of(node)
    if items is None or not _has_objects(node):
        return node
    return rebuild_like(node, {key: close_objects(item) for key, item in items.items()})


def _has_objects(node: Tree) -> bool:
    return any(isinstance(leaf, OpenedObject) for leaf in _UP_TO_OBJECTS.leaves(node))


def paths_in_objects(node: Tree) -> set[Path]:
    """The paths of the leaves that are inside an opened object."""
    paths = set()
    for object_path, leaf in _UP_TO_OBJECTS.leaves_with_paths(node):
        if isinstance(leaf, OpenedObject):
            for path, _ in leaves_with_paths(leaf, object_path):
                paths.add(path)
    return paths


def tensors_in(node: Tree) -> list[Tensor]:
    """The tensors among the leaves, and those inside objects."""
    return tensor_leaves(open_objects(node))
