"""Reading how each field of a finished batch is laid out, from its `sizes` and its layouts.

A batch is only containers and arrays, so it does not say which array is packed or which one is another's mask.
`CollatedBatch` matches the values of a container with their layouts and sizes, and attaches to each field the
siblings that its layout added:

    >>> import anybatch as ab
    >>> collate = ab.Collate({"0": ab.Pack(offsets="offsets")})
    >>> batch = CollatedBatch(collate([([5], "a"), ([6, 7], "b")]), None, collate.layouts)
    >>> ids, names = batch.entries(batch.root)
    >>> ids.is_packed, ids.siblings["offsets"].location, ids.packed_bounds().tolist()
    (True, (2,), [0, 1, 3])

This is the inverse of `assemble_batch` in `_batch.py`. It reads only what is certain. Where sizes or layouts are
missing, `uncollate` and `BatchSlicer` each decide what they can safely assume.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from anybatch._backends import NativeArray, backend_of
from anybatch._collate._layouts import Drop, Fields, Keep, Layout, Pack, Pad
from anybatch._collate._rules import LayoutRules
from anybatch._collate._size_tables import DROPPED_BEFORE, LEFT_PADDING, is_placement
from anybatch._core import (
    Array,
    Children,
    Path,
    PathSpec,
    Tree,
    TreeWalker,
    check_depth,
    children,
    is_namedtuple,
    parse_path,
    path_matches,
)


class _AllListsWalker(TreeWalker):
    def children(self, node: Tree) -> Children | None:
        if isinstance(node, list):
            return dict(enumerate(node))
        return children(node)


ALL_LISTS_WALKER: TreeWalker = _AllListsWalker()
"""Walks a batch and enters every list, even one of numbers: it may have an entry for each sample."""


def to_host(array: NativeArray) -> Array:
    backend = backend_of(array)
    if backend is None:
        return np.asarray(array)
    return backend.to_numpy(array)


def slice_axis(array: NativeArray, axis: int, start: int, stop: int) -> NativeArray:
    return array[(slice(None),) * axis + (slice(int(start), int(stop)),)]


def cumulative_bounds(lengths: Array) -> Array:
    """Where each of consecutive samples starts, and then the total."""
    return np.cumsum([0, *lengths.tolist()])


def is_positional(value: object) -> bool:
    return isinstance(value, (list, tuple)) and not is_namedtuple(value)


@dataclass(eq=False)
class BatchNode:
    """A container or a field of a batch."""

    value: Tree
    location: Path
    """Where it is in the batch."""
    path: Path
    """Where it was in a sample. Layouts and sizes go by this. It differs after `Drop()`, and for a bare array."""
    layout: Layout | None
    sizes: Array | None
    """`[B, rank]`, each sample's own shape."""
    siblings: dict[str, "BatchNode"] = field(default_factory=dict)
    """The masks, offsets, positions and segments of this field, by the name that its layout gives them."""

    @property
    def sibling_names(self) -> tuple[str, ...]:
        return self.layout._siblings if self.layout else ()

    @property
    def is_packed(self) -> bool:
        """Whether its layout says so, or its sizes show that the array has no batch axis."""
        if not backend_of(self.value) or getattr(self.value, "is_nested", False):
            return False
        if isinstance(self.layout, Pack):
            return True
        return self.sizes is not None and len(self.value.shape) == self.sizes.shape[1]

    def packing_sibling(self, option: str) -> "BatchNode | None":
        """The sibling that `Pack` added for its option "offsets", "positions" or "segments"."""
        return self.siblings.get(getattr(self.layout, option, ""))

    def packed_bounds(self) -> Array | None:
        """Where each sample starts along the packed axis, and then the total. None if nothing records that."""
        if self.sizes is not None and self.sizes.shape[1]:
            return cumulative_bounds(self.sizes[:, getattr(self.layout, "axis", 0)])
        if offsets := self.packing_sibling("offsets"):
            return to_host(offsets.value).astype(np.int64)
        if segments := self.packing_sibling("segments"):
            owners = to_host(segments.value).astype(np.int64)
            return cumulative_bounds(np.bincount(owners[owners >= 0]))
        return None


class CollatedBatch:
    """A batch, with what its sizes and layouts say about it.

    Attributes:
        sizes: The tables of shapes by path, in NumPy.
        placements: The other tables of `sizes`. `_size_tables.py` describes them.
        has_layouts: Whether the caller gave layouts. `{}` says that our collator built the batch with none.
    """

    def __init__(
        self,
        batch: Tree,
        sizes: Mapping[PathSpec, NativeArray] | None,
        layouts: Mapping[Any, Layout] | None,
    ) -> None:
        self.rules = LayoutRules(layouts or {}, {})
        self.has_layouts = layouts is not None
        self.sizes: dict[Path, Array] = {}
        self.placements: dict[Path, Array] = {}
        tables = {parse_path(spec): table for spec, table in (sizes or {}).items()}
        for path, table in tables.items():
            if is_placement(path, tables):
                self.placements[path] = to_host(table)
            else:
                self.sizes[path] = to_host(table)
        self.root = self._node(batch, (), ())

    @property
    def has_dropped_positions(self) -> bool:
        """Whether the sizes say that `Drop()` has moved a field of a tuple."""
        return any(path[-1] == DROPPED_BEFORE for path in self.placements)

    def is_bare(self, node: BatchNode) -> bool:
        """Whether this is the tuple around a sample that is one field: that field, its siblings and any flag."""
        if node.location or not is_positional(node.value):
            return False
        if isinstance(node.layout, Keep):
            return isinstance(node.value, tuple)
        return node.sizes is not None or isinstance(node.layout, Pack) or bool(node.sibling_names)

    def is_left_padded(self, node: BatchNode) -> bool:
        if isinstance(node.layout, Pad) and node.layout.side == "left":
            return True
        return bool(np.any(self.placements.get((*node.path, LEFT_PADDING), False)))

    def holds_fields(self, node: BatchNode) -> bool | None:
        """Whether a list or tuple holds fields, rather than an entry for each sample. None if nothing says."""
        if isinstance(node.layout, Keep):
            return False
        depth = len(node.path)
        has_sizes_inside = any(len(path) > depth and path[:depth] == node.path for path in self.sizes)
        if has_sizes_inside or isinstance(node.layout, Fields):
            return True
        return None

    def entries(self, container: BatchNode) -> list[BatchNode]:
        """The values in a container, in order. A sibling is not listed, but attached to its field."""
        check_depth(container.location)
        items = ALL_LISTS_WALKER.children(container.value) or {}
        paths = self._paths_in_sample(container, list(items))
        nodes = [self._node(items[key], (*container.location, key), path) for key, path in zip(items, paths)]

        # A wildcard's layout also matches the mask that it added, and would name it twice.
        layout_by_name = {name: node.layout for node in nodes for name in node.sibling_names}
        if not layout_by_name:
            return nodes
        if is_positional(container.value):
            unattached = self._siblings_by_position(container, nodes, layout_by_name)
        else:
            unattached = {name: node for name, node in zip(items, nodes) if name in layout_by_name}
        siblings = set(unattached.values())
        for node in nodes:
            if node in siblings:
                node.layout = None
                continue
            for name in node.sibling_names:
                if name in unattached:
                    node.siblings[name] = unattached.pop(name)
        return [node for node in nodes if node not in siblings or node in unattached.values()]

    def find(self, path: Path) -> BatchNode | None:
        """The field that a layout's path addresses."""
        node = self.root
        while self.is_bare(node) or not path_matches(path, node.path):
            for entry in self.entries(node):
                if path_matches(path[: len(entry.path)], entry.path):
                    node = entry
                    break
            else:
                return None
        return node

    def index_shifts(self, layout: Pack) -> Array | None:
        """What `shift_by` added to each sample's indices, and then the total. None if nothing records that."""
        assert layout.shift_by is not None
        indexed = self.find(parse_path(layout.shift_by))
        if indexed is None:
            return None
        bounds = indexed.packed_bounds()
        holds_counts = backend_of(indexed.value) and len(indexed.value.shape) == 1 and not indexed.is_packed
        if bounds is None and holds_counts:
            return cumulative_bounds(to_host(indexed.value))
        return bounds

    def _node(self, value: Tree, location: Path, path: Path) -> BatchNode:
        return BatchNode(value, location, path, self.rules.layout(path), self.sizes.get(path))

    def _paths_in_sample(self, container: BatchNode, keys: list[Hashable]) -> list[Path]:
        if self.is_bare(container):
            return [(key,) if key else () for key in keys]
        path = container.path
        dropped = self._dropped_positions(container)
        if dropped:
            positions = range(len(keys) + len(dropped))
            return [(*path, position) for position in positions if position not in dropped]
        return [(*path, key) for key in keys]

    def _dropped_positions(self, container: BatchNode) -> list[int]:
        """The positions of a sample's tuple that the batch lacks, up to the last that a layout names."""
        if not is_positional(container.value):
            return []
        named = [key for key in self.rules.named_keys(container.path) if isinstance(key, int)]
        positions = range(max(named, default=-1) + 1)
        return [
            position
            for position in positions
            if isinstance(self.rules.layout((*container.path, position)), Drop)
        ]

    def _siblings_by_position(
        self, container: BatchNode, nodes: list[BatchNode], layout_by_name: Mapping[str, Layout | None]
    ) -> dict[Hashable, BatchNode]:
        """In a tuple, siblings follow the fields. At the root, `real` and the count of `skip_none` come last."""
        mask_names = [name for name, layout in layout_by_name.items() if isinstance(layout, Pad)]
        # The tables of masks are numbered after those of all fields.
        sized = sorted(path for path in self.sizes if path and path[:-1] == container.path)
        mask_paths = sized[len(sized) - len(mask_names) :]

        end = len(nodes)
        if not container.location:
            if _has_rank(nodes[end - 1].value, 0):
                end -= 1
            # The mask of a field of numbers looks like the flag.
            has_mask_like_flag = any(not self.sizes[path].shape[1] for path in mask_paths)
            if end and _is_flag(nodes[end - 1].value) and not has_mask_like_flag:
                end -= 1
        siblings: dict[Hashable, BatchNode] = dict(zip(layout_by_name, nodes[:end][-len(layout_by_name) :]))

        if self._dropped_positions(container):
            # A mask's table may now have the number that a field without sizes had in the sample.
            for node in nodes:
                if node.path in mask_paths:
                    node.sizes = None
            for name, path in zip(mask_names, mask_paths):
                if name in siblings:
                    siblings[name].path = path
        return siblings


def _has_rank(value: Tree, rank: int) -> bool:
    return backend_of(value) is not None and len(value.shape) == rank


def is_boolean_array(value: object) -> bool:
    backend = backend_of(value)
    return backend is not None and backend.dtype_name(value) == "bool"


def _is_flag(value: Tree) -> bool:
    return _has_rank(value, 1) and is_boolean_array(value)
