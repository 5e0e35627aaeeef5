"""A call's results: padded batches, and what each sample's part of them is."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anybatch._core import Array, BatchError, Tree, format_path
from anybatch._exact._ir import Tensor
from anybatch._exact._traced._kernels import Kernels
from anybatch._exact._traced._reader import OutputStructure


@dataclass(frozen=True)
class BatchOutput:
    """One array of the model's output, for the whole batch."""

    tensor: Tensor
    """With zeros in its padding and in filler rows."""
    axis: int | None
    """The axis along which it holds the samples. None if they share it."""
    has_batch_axis: bool = False
    """Whether the model's own output has that axis. If not, it was added in front."""
    shapes: Array | Tensor | None = None
    """Each sample's shape without that axis: a NumPy table if the sizes were on the host."""

    def index_of(self, row: int, *, keep_batch_axis: bool) -> tuple[int | slice, ...]:
        """The index of one sample's real elements. It needs a batch axis, and sizes on the host."""
        assert self.axis is not None
        assert isinstance(self.shapes, np.ndarray)
        index: list[int | slice] = [slice(0, length) for length in self.shapes[row].tolist()]
        if keep_batch_axis and self.has_batch_axis:
            index.insert(self.axis, slice(row, row + 1))
        else:
            index.insert(self.axis, row)
        return tuple(index)


@dataclass(frozen=True)
class BatchOutputs:
    """The model's whole output, for a batch or for a group of its rows."""

    leaves: Sequence[BatchOutput]
    structure: OutputStructure

    def whole(self) -> Tree:
        """The padded batches in the model's own containers."""
        return self.structure.rebuild([leaf.tensor for leaf in self.leaves])

    def sizes(self, kernels: Kernels) -> dict[Hashable, Tensor]:
        """The table of each batch's shapes, by path."""
        tables: dict[Hashable, Tensor] = {}
        for path, leaf in zip(self.structure.paths, self.leaves):
            if leaf.axis is not None:
                tables[format_path(path)] = kernels.integers(leaf.shapes)
        return tables

    def of_sample(self, row: int, *, keep_batch_axis: bool = True) -> Tree:
        """What the model gives for one sample as a batch of one. It needs sizes on the host."""
        tensors = []
        for leaf in self.leaves:
            if leaf.axis is None:
                tensors.append(leaf.tensor)
            else:
                tensors.append(leaf.tensor[leaf.index_of(row, keep_batch_axis=keep_batch_axis)])
        return self.structure.rebuild(tensors)


def join_outputs(kernels: Kernels, parts: Sequence[tuple[Array, BatchOutputs]], count: int) -> BatchOutputs:
    """The outputs of some groups of rows as those of the batch. Rows that are in no group get zeros."""
    first_rows, first = parts[0]
    for rows, part in parts:
        if _signature(part) != _signature(first) or not _have_equal_values(kernels, part, first):
            raise BatchError(
                f"The outputs of batch items {first_rows[0]} and {rows[0]} make no batch: they differ in structure, "
                "rank or type, or in a value without a batch axis. To get each sample's own output, use "
                "exact(model).per_sample(batch, sizes)."
            )
    # The groups are concatenated, with a row of zeros after them. `order` picks each row of the batch from those.
    concatenated_rows = np.concatenate([rows for rows, _ in parts])
    order = np.full(count, len(concatenated_rows))
    order[concatenated_rows] = np.arange(len(concatenated_rows))
    leaves = []
    for same_leaf in zip(*[part.leaves for _, part in parts]):
        leaves.append(_join_leaf(kernels, same_leaf, order))
    return BatchOutputs(leaves, first.structure)


def _join_leaf(kernels: Kernels, parts: Sequence[BatchOutput], order: Array) -> BatchOutput:
    arrays = kernels.arrays
    axis = parts[0].axis
    if axis is None:
        return parts[0]
    tables = [np.asarray(part.shapes) for part in parts]
    shapes = np.concatenate([*tables, np.zeros_like(tables[0][:1])])[order]
    pieces = []
    for part in parts:
        piece = kernels.moved_axis(part.tensor, axis, 0)
        for own_axis, length in enumerate(shapes.max(0).tolist(), start=1):
            piece = kernels.fit(piece, own_axis, length)
        pieces.append(piece)
    with_zeros = kernels.pad_axis(arrays.concatenate(pieces, 0), 0, 0, 1, 0)
    ordered = arrays.take(with_zeros, kernels.integers(order), 0)
    return replace(parts[0], tensor=kernels.moved_axis(ordered, 0, axis), shapes=shapes)


def _signature(outputs: BatchOutputs) -> list[Hashable]:
    leaves = zip(outputs.structure.paths, outputs.leaves)
    return [(path, leaf.axis, len(leaf.tensor.shape), leaf.tensor.dtype) for path, leaf in leaves]


def _have_equal_values(kernels: Kernels, one: BatchOutputs, other: BatchOutputs) -> bool:
    """In the leaves that hold no row for each sample."""
    for own, others in zip(one.leaves, other.leaves):
        if own.axis is None:
            a = kernels.arrays.on_host(own.tensor)
            b = kernels.arrays.on_host(others.tensor)
            if own.tensor.shape != others.tensor.shape or not _are_equal(a, b):
                return False
    ours = one.structure.others
    theirs = other.structure.others
    return len(ours) == len(theirs) and all(map(_are_equal, ours, theirs))


def _are_equal(a: object, b: Any) -> bool:
    is_plain = isinstance(a, (int, float, complex, str, bytes, list, np.generic, np.ndarray))
    return a is b or (is_plain and np.array_equal(np.asarray(a), b))
