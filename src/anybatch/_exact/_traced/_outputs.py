"""A call's results: padded batches, and what each sample's part of them is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anybatch._core import Array, BatchError, format_path
from anybatch._exact._ir import Tensor
from anybatch._exact._traced._kernels import Kernels
from anybatch._exact._traced._reader import Structure


@dataclass(frozen=True)
class Output:
    tensor: Tensor
    """With zeros in its padding and in filler rows."""
    axis: int | None
    """The axis along which it holds the samples. None if they share it."""
    has_batch_axis: bool = False
    """Whether the model's own output has that axis. If not, it was added in front."""
    shapes: Array | Tensor | None = None
    """Each sample's shape without that axis: a NumPy table if the sizes were on the host."""


@dataclass(frozen=True)
class Outputs:
    leaves: Sequence[Output]
    structure: Structure

    def whole(self) -> Any:
        return self.structure.rebuild([leaf.tensor for leaf in self.leaves])

    def sizes(self, kernels: Kernels) -> dict[Any, Tensor]:
        tables = {}
        for path, leaf in zip(self.structure.paths, self.leaves):
            if leaf.axis is not None:
                tables[format_path(path)] = kernels.integers(leaf.shapes)
        return tables

    def of_sample(self, row: int, *, keep_batch_axis: bool = True) -> Any:
        """What the model gives for one sample as a batch of one. It needs sizes on the host."""
        tensors = []
        for leaf in self.leaves:
            if leaf.axis is None:
                tensors.append(leaf.tensor)
                continue
            assert isinstance(leaf.shapes, np.ndarray)
            index: list[int | slice] = [slice(0, length) for length in leaf.shapes[row].tolist()]
            index.insert(leaf.axis, slice(row, row + 1) if keep_batch_axis and leaf.has_batch_axis else row)
            tensors.append(leaf.tensor[tuple(index)])
        return self.structure.rebuild(tensors)


def join_outputs(kernels: Kernels, parts: Sequence[tuple[Array, Outputs]], count: int) -> Outputs:
    """The outputs of some groups of rows as those of the batch. Rows that are in no group get zeros."""
    arrays = kernels.arrays
    first_rows, first = parts[0]
    for rows, part in parts:
        if _forms(part) != _forms(first) or not _have_equal_values(kernels, part, first):
            raise BatchError(
                f"The outputs of batch items {first_rows[0]} and {rows[0]} make no batch: they differ in structure, "
                "rank or type, or in a value without a batch axis. To get each sample's own output, use "
                "exact(model).per_sample(batch, sizes)."
            )
    places = np.concatenate([rows for rows, _ in parts])
    order = np.full(count, len(places))
    order[places] = np.arange(len(places))
    leaves = []
    for column in zip(*[part.leaves for _, part in parts]):
        axis = column[0].axis
        if axis is None:
            leaves.append(column[0])
            continue
        tables: list[Any] = [leaf.shapes for leaf in column]
        shapes = np.concatenate([*tables, np.zeros_like(tables[0][:1])])[order]
        pieces = []
        for leaf in column:
            piece = kernels.moved_axis(leaf.tensor, axis, 0)
            for own_axis, length in enumerate(shapes.max(0).tolist(), start=1):
                piece = kernels.fit(piece, own_axis, length)
            pieces.append(piece)
        stacked = kernels.pad_axis(arrays.concatenate(pieces, 0), 0, 0, 1, 0)
        tensor = kernels.moved_axis(arrays.take(stacked, kernels.integers(order), 0), 0, axis)
        leaves.append(replace(column[0], tensor=tensor, shapes=shapes))
    return Outputs(leaves, first.structure)


def _forms(outputs: Outputs) -> list[tuple[Any, ...]]:
    leaves = zip(outputs.structure.paths, outputs.leaves)
    return [(path, leaf.axis, len(leaf.tensor.shape), leaf.tensor.dtype) for path, leaf in leaves]


def _have_equal_values(kernels: Kernels, one: Outputs, other: Outputs) -> bool:
    """In the leaves that hold no row for each sample."""
    for own, others in zip(one.leaves, other.leaves):
        if own.axis is None:
            a, b = kernels.arrays.on_host(own.tensor), kernels.arrays.on_host(others.tensor)
            if own.tensor.shape != others.tensor.shape or not _are_equal(a, b):
                return False
    ours, theirs = one.structure.others, other.structure.others
    return len(ours) == len(theirs) and all(map(_are_equal, ours, theirs))


def _are_equal(a: object, b: Any) -> bool:
    is_plain = isinstance(a, (int, float, complex, str, bytes, list, np.generic, np.ndarray))
    return a is b or (is_plain and np.array_equal(np.asarray(a), b))
