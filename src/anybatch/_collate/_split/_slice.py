"""Slicing a batch into smaller batches, as `accumulate` does when one runs out of memory.

    >>> slicer = BatchSlicer({"x": np.arange(6).reshape(3, 2), "name": ["a", "b", "c"], "task": "tag"}, None)
    >>> slicer.count, slicer.take(2, 3)
    (3, {'x': array([[4, 5]]), 'name': ['c'], 'task': 'tag'})

Padded fields keep their padding, so that the slices give the results that the whole would have.

The batch may come from any collator, with no sizes and no layouts. The hard case is then a list or a tuple:
`[a, b]` may be two fields or two samples. It is set aside until the arrays have shown the number of samples.
A batch that can still be read in two ways is refused.
"""

from collections import UserDict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from anybatch._backends import NativeArray, backend_of
from anybatch._collate._layouts import Keep, Layout, Pack
from anybatch._collate._size_tables import DROPPED_BEFORE, is_placement
from anybatch._collate._split._collated import (
    ALL_LISTS_WALKER,
    BatchNode,
    CollatedBatch,
    is_positional,
    to_host,
)
from anybatch._collate._split._slice_packed import (
    SliceFunctions,
    cannot_slice,
    plan_packed_slices,
    plan_row_slices,
)
from anybatch._core import Path, PathSpec, Tree, children, format_path, parse_path, rebuild

_PACKING_KEY_PARTS = ("offset", "seqlen", "segment", "position", "seq_idx", "edge_index", "batch", "ptr")
_AMBIGUOUS_SEQUENCE = "could hold either samples or fields"


class BatchSlicer:
    """Takes runs of samples out of a batch, or out of `(batch, sizes)`. Raises `CannotSlice` when it is built.

    Attributes:
        unit: What `take` counts: "item", or "row" if the samples are packed in rows.
        count: How many of those the batch has.
    """

    def __init__(self, batch: Tree, layouts: Mapping[Any, Layout] | None) -> None:
        self._whole = batch
        self._size_tables = None
        if _is_batch_and_sizes(batch):
            batch, self._size_tables = batch
        self._batch = CollatedBatch(batch, self._size_tables, layouts)
        if self._batch.has_dropped_positions and layouts is None:
            self._batch = CollatedBatch(
                batch, None, None
            )  # Only layouts could match the sizes to their fields.

        self._arrays: list[BatchNode] = []
        self._packed: dict[BatchNode, Pack] = {}
        self._sequences: list[BatchNode] = []
        self._classify(self._batch.root)

        self._functions: SliceFunctions = {}
        if any(layout.rows for layout in self._packed.values()):
            self.unit = "row"
            self.count = self._plan_rows()
        else:
            self.unit = "item"
            self.count = self._plan_items()

    def take(self, start: int, stop: int) -> Tree:
        """The batch of the samples, or rows, `start:stop`."""
        part = self._take(self._batch.root.value, (), start, stop)
        if self._size_tables is None:
            return part
        sizes = {key: table[start:stop] for key, table in self._size_tables.items()}
        return rebuild(self._whole, {0: part, 1: sizes})

    def slice_samples(self, values: NativeArray | Sequence[Tree], start: int, stop: int) -> Tree:
        """Slice a value that has one row or entry for each sample. A framework overrides this for its own types."""
        return values[start:stop]

    def _take(self, value: Tree, location: Path, start: int, stop: int) -> Tree:
        if location in self._functions:
            return self._functions[location](start, stop)
        items = ALL_LISTS_WALKER.children(value)
        if items is None:
            return value
        parts = {key: self._take(item, (*location, key), start, stop) for key, item in items.items()}
        if isinstance(value, UserDict):
            return type(value)(
                parts
            )  # The caller may count on the type, as with a tokenizer's `batch.to(device)`.
        return rebuild(value, parts)

    def _classify(self, node: BatchNode) -> None:
        """Sort the values under `node` into arrays, packed fields, and sequences that may hold samples or fields."""
        value = node.value
        if node.is_packed:
            if not isinstance(node.layout, Pack):
                raise cannot_slice(node.path, "is packed, and nothing says which other fields describe it")
            self._packed[node] = node.layout
        elif is_positional(value) and not self._is_known_to_hold_fields(node):
            self._sequences.append(node)
        elif ALL_LISTS_WALKER.children(value) is not None:
            self._classify_entries(node)
        elif _has_batch_axis(value):
            self._arrays.append(node)
        elif value is not None and not isinstance(value, (str, bool)):
            # An option such as `use_cache=False` holds for any slice. A number may be a total over the batch.
            raise cannot_slice(node.location, f"is one {type(value).__name__} for the whole batch")

    def _classify_entries(self, container: BatchNode) -> None:
        entries = self._batch.entries(container)
        for entry in entries:
            self._classify(entry)
        for entry in entries:
            if entry not in self._packed:
                for mask in entry.siblings.values():
                    self._classify(mask)

    def _is_known_to_hold_fields(self, node: BatchNode) -> bool:
        """Whether a list or a tuple can be told to hold fields before the number of samples is known."""
        holds_fields = self._batch.holds_fields(node)
        if holds_fields is not None:
            return holds_fields
        depth = len(node.path)
        if any(
            len(pattern) > depth and pattern[:depth] == node.path for pattern in self._batch.rules.layouts
        ):
            return True
        items = node.value
        if node.location:
            # Collators keep samples in lists, so where one built the batch, a tuple of arrays holds fields.
            return self._batch.has_layouts and isinstance(items, tuple) and _are_equally_long_arrays(items)

        # The root holds samples only if it is a list of containers that are alike, as `collate_fn=list` gives.
        if not isinstance(items, list) or not _are_alike(items):
            return True
        may_be_images = _are_equally_long_arrays(items) and items[0].ndim == 3 and len(items[0]) in (1, 3)
        if may_be_images and not self._batch.has_layouts:
            raise cannot_slice((), "could hold either images or fields")
        return not all(children(item) for item in items)

    def _plan_rows(self) -> int:
        per_sample = [node.location for node in (*self._arrays, *self._sequences)]
        per_sample += [node.path for node, layout in self._packed.items() if not layout.rows]
        per_sample += self._batch.sizes
        if per_sample:
            raise cannot_slice(
                per_sample[0], "has an entry for each sample, while other fields are packed in rows"
            )
        for node in self._packed:
            self._functions.update(plan_row_slices(node))
        return len(next(iter(self._packed)).value)

    def _plan_items(self) -> int:
        count = self._count_from_arrays()
        if self._packed:
            count, self._functions = plan_packed_slices(self._batch, self._packed, count)
        if count is None:
            return self._plan_only_sequences()

        # A sequence that holds fields may add further sequences and arrays.
        while self._sequences:
            node = self._sequences.pop()
            if len(node.value) == count and self._holds_samples(node):
                self._functions[node.location] = partial(self.slice_samples, node.value)
            else:
                self._classify_entries(node)
        for node in self._packed:
            if node.location not in self._functions:
                raise cannot_slice(node.path, "is packed, inside a list that may hold samples")
        for node in self._arrays:
            rows = node.value.shape[0]
            if rows != count:
                raise cannot_slice(node.location, f"has {rows} rows, where the batch has {count} samples")
            if not self._batch.has_layouts and node.sizes is None and _seems_to_describe_packing(node):
                problem = "seems to describe packed samples (pass layouts={} if it does not)"
                raise cannot_slice(node.location, problem)
            self._functions[node.location] = partial(self.slice_samples, node.value)
        return count

    def _count_from_arrays(self) -> int | None:
        if self._size_tables:
            return len(next(iter(self._size_tables.values())))
        if self._arrays:
            return int(self._arrays[0].value.shape[0])
        return None

    def _plan_only_sequences(self) -> int:
        """With no array outside the sequences, each must have an entry a sample, as in `tuple(zip(*samples))`."""
        if not self._sequences:
            raise cannot_slice((), "has no field with an entry for each sample")
        first = self._sequences[0]
        entries = [entry for node in self._sequences for entry in node.value]
        is_kept = any(isinstance(node.layout, Keep) for node in self._sequences)
        if _are_equally_long_arrays(entries) and not is_kept:
            raise cannot_slice(first.location, _AMBIGUOUS_SEQUENCE)
        count = len(first.value)
        for node in reversed(self._sequences):
            if len(node.value) != count:
                problem = f"has {len(node.value)} entries, where the batch has {count} samples"
                raise cannot_slice(node.location, problem)
            self._functions[node.location] = partial(self.slice_samples, node.value)
        return count

    def _holds_samples(self, node: BatchNode) -> bool:
        """Whether a sequence that is as long as the batch has an entry for each sample, rather than fields."""
        items = node.value
        is_list = isinstance(items, list)
        may_be_fields = _are_equally_long_arrays(items) and items[0].shape[0] == len(items)
        if isinstance(node.layout, Keep) or not may_be_fields:
            return is_list or not any(isinstance(item, list) for item in items)
        if not _are_alike(items):
            return False
        # Sizes show that our collator built the batch, and it keeps samples in lists.
        if self._batch.sizes or len(items) == 1:
            return is_list
        raise cannot_slice(node.location, _AMBIGUOUS_SEQUENCE)


def _has_batch_axis(value: Tree) -> bool:
    return backend_of(value) is not None and len(value.shape) > 0


def _are_equally_long_arrays(items: Sequence[Tree]) -> bool:
    """Whether these could be the fields of one batch."""
    return all(map(_has_batch_axis, items)) and len({item.shape[0] for item in items}) == 1


def _are_alike(items: Sequence[Tree]) -> bool:
    """Whether these could be the samples of one dataset."""
    if all(isinstance(item, Mapping) for item in items):
        return True
    signatures = list(map(_signature, items))
    return all(signature == signatures[0] for signature in signatures)


def _signature(value: Tree) -> object:
    """What a sample shares with the others: its structure, and the rank and dtype of its arrays."""
    if backend_of(value):
        return value.ndim, value.dtype
    items = children(value)
    if not items:
        return type(value)
    return {key: _signature(item) for key, item in items.items()}


def _is_integer_array(value: Tree, rank: int) -> bool:
    return backend_of(value) is not None and value.ndim == rank and "int" in str(value.dtype)


def _seems_to_describe_packing(node: BatchNode) -> bool:
    """Whether both the key and the values suggest offsets, segments or positions."""
    key = str(format_path(node.location[-1:])).lower()
    if not _is_integer_array(node.value, 1) or not any(part in key for part in _PACKING_KEY_PARTS):
        return False
    values = to_host(node.value).astype(np.int64)
    values = values[values >= 0]
    steps = np.diff(values)
    never_falls = (steps >= 0).all()
    counts_from_zero = ((steps == 1) | (values[1:] == 0)).all()
    return bool(never_falls or counts_from_zero)


def _is_batch_and_sizes(pair: Tree) -> bool:
    """Whether this is what `with_sizes=True` returns. A batch of two samples or two fields may look much the same."""
    if not (is_positional(pair) and len(pair) == 2 and isinstance(pair[1], Mapping)):
        return False
    batch = pair[0]
    sizes: Mapping[PathSpec, Tree] = pair[1]
    if not all(isinstance(key, (str, tuple)) for key in sizes):
        return False
    tables = {parse_path(key): table for key, table in sizes.items()}
    placements = [path for path in tables if is_placement(path, tables)]
    if any(path[-1] == DROPPED_BEFORE for path in placements):
        return True  # Only our collator writes this key. The other paths are then not those of the batch.

    values = dict(ALL_LISTS_WALKER.leaves_with_paths(batch))
    if (0,) in values:
        values[()] = values[(0,)]  # A bare array comes first in a tuple with its siblings.
    return all(path in placements or _are_sizes_of(table, values.get(path)) for path, table in tables.items())


def _are_sizes_of(table: Tree, array: Tree) -> bool:
    if not backend_of(array) or not _is_integer_array(table, 2):
        return False
    leading_axes = array.ndim - table.shape[1]  # A padded array has a batch axis, and a packed one has none.
    if leading_axes not in (0, 1):
        return False
    for column, length in enumerate(array.shape[leading_axes:]):
        # The ragged axis of a nested tensor has a symbolic length.
        if isinstance(length, int) and (table[:, column] > length).any():
            return False
    return True
