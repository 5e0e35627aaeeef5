"""Replacing the arrays in a finished batch, without changing the containers of the parts that hold none.

>>> from collections import OrderedDict
>>> batch = {"image": np.zeros(2), "meta": OrderedDict(name="a")}
>>> mapped = map_nested(lambda path, leaf: leaf.shape if path == ("image",) else leaf, batch)
>>> mapped["image"], mapped["meta"] is batch["meta"]
((2,), True)
"""

import operator
from collections.abc import Hashable, Iterable

import numpy as np

from anybatch._core import Children, Tree, TreeWalker, children, rebuild


class SharingWalker(TreeWalker):
    """Walks a batch. A container in which nothing has changed is shared with the result, and so keeps its type."""

    def children(self, node: Tree) -> Children | None:
        if isinstance(node, np.ndarray):
            return None  # The commonest leaf, which is spared the checks for containers.
        return children(node, lists=True)

    def rebuild(self, like: Tree, items: dict[Hashable, Tree]) -> Tree:
        originals: Iterable[Tree]
        if isinstance(like, (list, tuple)):
            originals = like
        else:
            originals = (children(like) or {}).values()
        if all(map(operator.is_, items.values(), originals)):
            return like
        return rebuild(like, items)


map_nested = SharingWalker().map_with_paths
