"""Cutting a collated batch into runs of its samples.

Padded fields keep their padding, so that the pieces give the results that the whole would have.
A batch is only containers and arrays; where they could be read in two ways, it is refused.
"""

from collections import UserDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from anybatch._backends import backend_of
from anybatch._collate import Fields, Keep, Layout, Pack, Rules, is_placement
from anybatch._core import Path, check_depth, children, format_path, is_namedtuple, parse_path, rebuild
from anybatch.torch._training._cut_packed import Packed, cut_rows, plan_packed, refusal

Take = Callable[[int, int], Any]

_PACKING_WORDS = ("offset", "seqlen", "segment", "position", "seq_idx", "edge_index", "batch", "ptr")


def inside(node: Any) -> Mapping[Hashable, Any] | None:
    return dict(enumerate(node)) if isinstance(node, list) else children(node)


def walk(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every value of a batch that is no container, with its path."""
    check_depth(path)
    if (items := inside(node)) is None:
        yield path, node
    for key, value in (items or {}).items():
        yield from walk(value, (*path, key))


class Cutter:
    """Knows how each field of one batch is laid out. `take(start, stop)` is a batch of those samples."""

    def __init__(self, batch: Any, layouts: Mapping[Any, Layout] | None) -> None:
        self._rules, self._told = Rules(layouts or {}, {}), layouts is not None
        self._arrays: dict[Path, Any] = {}
        self._sequences: dict[Path, Any] = {}
        self._packed: dict[Path, Packed] = {}
        self._takes: dict[Path, Take] = {}
        self._whole, self._tables = batch, _sizes_of(batch)
        self._batch = batch if self._tables is None else batch[0]
        self._sizes = {
            parse_path(path): np.array(table.tolist()) for path, table in (self._tables or {}).items()
        }
        self._survey(self._batch, (), root=True)
        self.unit = "row" if any(field.layout.rows for field in self._packed.values()) else "item"
        self.count = self._count_rows() if self.unit == "row" else self._count_samples()

    def take(self, start: int, stop: int) -> Any:
        def visit(node: Any, path: Path) -> Any:
            if path in self._takes:
                return self._takes[path](start, stop)
            if (items := inside(node)) is None:
                return node
            parts = {key: visit(value, (*path, key)) for key, value in items.items()}
            # `loss_fn` may count on the type, as with a tokeniser's `batch.to(device)`.
            return type(node)(parts) if isinstance(node, UserDict) else rebuild(node, parts)

        piece = visit(self._batch, ())
        if self._tables is None:
            return piece
        return rebuild(self._whole, {0: piece, 1: {key: t[start:stop] for key, t in self._tables.items()}})

    def _survey(self, node: Any, path: Path, *, root: bool = False) -> None:
        """Sort the values under `node` into arrays, packed fields, and sequences that may be either."""
        check_depth(path)
        items = inside(node)
        if items is None:
            if backend_of(node) and node.shape:
                self._arrays[path] = node
            elif node is not None and not isinstance(node, (str, bool)):
                raise refusal(path, f"is one {type(node).__name__} for the whole batch")
        elif _is_sequence(node) and not self._is_structure(node, path, root):
            self._sequences[path] = node
        else:
            taken = self._find_packed(node, items, path)
            for key, value in items.items():
                if key not in taken:
                    self._survey(value, (*path, key))
        if root and path in self._arrays and (layout := self._pack_layout(path, node)):
            self._packed[path] = Packed(path, self._arrays.pop(path), layout, {})

    def _is_structure(self, node: Any, path: Path, root: bool) -> bool:
        layout = self._rules.layout(path)
        if isinstance(layout, Keep):
            return False
        named = (*self._sizes, *self._rules.layouts)
        if isinstance(layout, Fields) or any(other[: len(path)] == path != other for other in named):
            return True
        if not root:
            # Collators keep samples in lists, so where one built the batch, a tuple of arrays is structure.
            return self._told and isinstance(node, tuple) and _equally_long(node)
        if not (isinstance(node, list) and _alike(node)):
            return True
        if not self._told and _equally_long(node) and node[0].ndim == 3 and len(node[0]) in (1, 3):
            raise refusal(path, "could hold either images or fields")
        return not all(children(item) for item in node)

    def _pack_layout(self, path: Path, value: Any) -> Pack | None:
        layout = self._rules.layout(path)
        if not backend_of(value) or getattr(value, "is_nested", False):
            return None
        if isinstance(layout, Pack):
            return layout
        if path in self._sizes and len(value.shape) == self._sizes[path].shape[1]:
            raise refusal(path, "is packed, and nothing says which other fields describe it")
        return None

    def _find_packed(self, node: Any, items: Mapping[Hashable, Any], path: Path) -> set[Hashable]:
        """Note the packed fields of one container, and return their keys and those of their siblings."""
        # A bare array comes first in a tuple with its siblings, and its path is the root.
        bare = not path and _is_sequence(node) and (() in self._sizes or () in self._rules.layouts)
        paths = {key: () if bare and key == 0 else (*path, key) for key in items}
        names = [name for own in paths.values() for name in getattr(self._rules.layout(own), "_siblings", ())]
        keys: list[Hashable] = list(names)
        if names and _is_sequence(node):
            flags = not path and backend_of(node[-1]) and node[-1].ndim == 1 and "bool" in str(node[-1].dtype)
            keys = list(items)[: -1 if flags else None][-len(names) :]
        where, taken = dict(zip(names, keys)), set[Hashable]()
        for key, own in paths.items():
            if key not in keys and (layout := self._pack_layout(own, items[key])):
                roles = {
                    role: where.get(getattr(layout, role)) for role in ("offsets", "positions", "segments")
                }
                siblings = {role: ((*path, at), items[at]) for role, at in roles.items() if at in items}
                self._packed[own] = Packed((*path, key), items[key], layout, siblings)
                taken |= {key, *roles.values()}
        return taken

    def _count_rows(self) -> int:
        others = [path for path, field in self._packed.items() if not field.layout.rows]
        for path in (*self._arrays, *self._sequences, *others, *self._sizes):
            raise refusal(path, "has an entry for each sample, while other fields are packed in rows")
        self._takes = {
            path: take for field in self._packed.values() for path, take in cut_rows(field).items()
        }
        return len(next(iter(self._packed.values())).array)

    def _count_samples(self) -> int:
        known = [len(table) for table in self._sizes.values()] + [a.shape[0] for a in self._arrays.values()]
        if self._packed:
            known, self._takes = plan_packed(self._packed, self._sizes, self._arrays, known)
        zipped = not known
        if zipped:
            if not self._sequences:
                raise refusal((), "has no field with an entry for each sample")
            known = [len(next(iter(self._sequences.values())))]
            entries = [entry for sequence in self._sequences.values() for entry in sequence]
            kept = any(isinstance(self._rules.layout(path), Keep) for path in self._sequences)
            if _equally_long(entries) and not kept:
                raise refusal(next(iter(self._sequences)), "could hold either samples or fields")
        count = int(known[0])
        while self._sequences:
            path, node = self._sequences.popitem()
            if len(node) == count and (zipped or self._holds_samples(node, path)):
                self._takes[path] = partial(_slice, node)
            elif zipped:
                raise refusal(path, f"has {len(node)} entries, where the batch has {count} samples")
            else:
                for at, value in enumerate(node):
                    self._survey(value, (*path, at))
        for path, array in self._arrays.items():
            if array.shape[0] != count:
                raise refusal(path, f"has {array.shape[0]} rows, where the batch has {count} samples")
            if not self._told and path not in self._sizes and _describes_packing(path, array):
                raise refusal(path, "seems to describe packed samples (pass layouts={} if it does not)")
            self._takes[path] = partial(
                _slice_nested if getattr(array, "is_nested", False) else _slice, array
            )
        return count

    def _holds_samples(self, node: Any, path: Path) -> bool:
        """Whether a sequence as long as the batch has an entry a sample, rather than being structure."""
        columns = _equally_long(node) and node[0].shape[0] == len(node)
        if isinstance(self._rules.layout(path), Keep) or not columns:
            return isinstance(node, list) or not any(isinstance(item, list) for item in node)
        if not _alike(node) or (isinstance(node, tuple) and self._sizes):
            return False
        if self._sizes or len(node) == 1:
            return isinstance(node, list)
        raise refusal(path, "could hold either samples or fields")


def _is_sequence(node: Any) -> bool:
    return isinstance(node, (list, tuple)) and not is_namedtuple(node)


def _equally_long(items: Any) -> bool:
    """Whether these are arrays that could be the fields of one batch."""
    arrays = all(backend_of(item) and item.shape for item in items)
    return arrays and len({item.shape[0] for item in items}) == 1


def _alike(items: Any) -> bool:
    def outline(item: Any) -> Any:
        if backend_of(item):
            return item.ndim, item.dtype
        return {key: outline(value) for key, value in (children(item) or {}).items()} or type(item)

    return all(isinstance(item, Mapping) for item in items) or all(
        outline(item) == outline(items[0]) for item in items
    )


def _sizes_of(batch: Any) -> Mapping[Any, Any] | None:
    """The second half of `(batch, sizes)`, if that is what `batch` is."""
    if not (_is_sequence(batch) and len(batch) == 2 and isinstance(batch[1], Mapping)):
        return None
    fields = {path: value for path, value in walk(batch[0]) if backend_of(value)}
    if (0,) in fields:
        fields[()] = fields[(0,)]
    paths = {parse_path(spelling) for spelling in batch[1] if isinstance(spelling, (str, tuple))}
    for spelling, table in batch[1].items():
        if isinstance(spelling, (str, tuple)) and is_placement(parse_path(spelling), paths):
            continue
        field = fields.get(parse_path(spelling)) if isinstance(spelling, (str, tuple)) else None
        if field is None or not backend_of(table) or table.ndim != 2 or "int" not in str(table.dtype):
            return None
        if field.ndim - table.shape[1] not in (0, 1):
            return None
        # Two samples with the same keys look much the same, but their values are no shapes of one another.
        padded = field.shape[field.ndim - table.shape[1] :]
        if any(isinstance(most, int) and (table[:, at] > most).any() for at, most in enumerate(padded)):
            return None
    return batch[1]


def _describes_packing(path: Path, array: Any) -> bool:
    """Whether the name and the values both suggest that rows are parts of samples."""
    name = str(format_path(path[-1:])).lower()
    if array.ndim != 1 or "int" not in str(array.dtype) or not any(word in name for word in _PACKING_WORDS):
        return False
    values = np.array(array.tolist())
    steps = np.diff(values[values >= 0])
    return bool((steps >= 0).all() or ((steps == 1) | (values[values >= 0][1:] == 0)).all())


def _slice(values: Any, start: int, stop: int) -> Any:
    piece = values[start:stop]
    if type(values).__module__.startswith("torchvision."):  # Indexing a `tv_tensor` gives a plain tensor.
        from torchvision.tv_tensors import wrap

        return wrap(piece, like=values)
    return piece


def _slice_nested(array: Any, start: int, stop: int) -> Any:
    axis = next(axis for axis, length in enumerate(array.shape) if not isinstance(length, int))
    offsets = array.offsets()[start : stop + 1]
    values = array.values().narrow(axis - 1, int(offsets[0]), int(offsets[-1] - offsets[0]))
    return torch.nested.nested_tensor_from_jagged(values, offsets - offsets[0], jagged_dim=axis)
