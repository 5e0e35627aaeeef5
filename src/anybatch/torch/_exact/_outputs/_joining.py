"""The outputs of the groups that a batch ran in, joined into one output or split into one for each sample.

Each tensor is kept as `[samples, *shape]`, where `shape` is what a sample would get alone, batch axis included.
Joining puts the samples in place of that batch axis:

    logits [1, 10]         stacked [B, 1, 10]        joined [B, 10]
    LSTM state [2, 1, H]   stacked [B, 2, 1, H]      joined [2, B, H]
    boxes [n, 4]           stacked [B, N, 4]         joined [B, N, 4]
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anybatch._core import Array, BatchError, Path, Tree, format_path
from anybatch._exact import BATCH, Rows
from anybatch.torch._exact._batch_axis import BatchAxes
from anybatch.torch._exact._kernels import crop, on_device, pad_to
from anybatch.torch._exact._nested import (
    are_identical,
    close_objects,
    leaves_with_paths,
    open_objects,
    paths_in_objects,
    with_leaves,
)
from anybatch.torch._exact._stand_ins import register_carried

ASK_FOR_A_LIST = "Ask for a list with one output for each sample:\n  exact(model).per_sample(batch, sizes)"


class StackedOutput(NamedTuple):
    """One output of several samples: the tensors they would get alone, padded and stacked on a new axis."""

    tensor: Tensor
    shapes: Array


class PerSampleEntries(list[Tree]):
    """Each sample's entry of a list that the model got as a list of one, and returned."""


@dataclass
class GroupOutput:
    """The output of some samples that ran together."""

    rows: Rows
    structure: Tree
    """The output's containers. Only the places of its leaves matter."""
    leaves: dict[Path, Tree]
    """Each is a `StackedOutput`, or a list with a value for each sample."""
    axes: BatchAxes | None
    """None while the batch axes are not known."""
    plain_output: list[Tree] = field(default_factory=list)
    """If the group is one sample that ran as a plain call, a list of what the model returned."""
    tracked: BatchAxes | None = None
    """The batch axes as far as the rules tracked them, for use if a probe cannot find them."""

    def tensor_paths(self) -> set[Path]:
        return {path for path, leaf in self.leaves.items() if not isinstance(leaf, list)}

    def in_objects(self) -> set[Path]:
        return paths_in_objects(self.structure)


def plain_call_output(row: int, output: Tree, axes: BatchAxes | None) -> GroupOutput:
    """The group of one sample that ran as a plain call. `axes` are those that a discarded run tracked."""
    structure = open_objects(output)
    in_objects = paths_in_objects(structure)
    leaves: dict[Path, Tree] = {}
    for path, leaf in leaves_with_paths(structure):
        is_dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested
        if is_dense and not (path in in_objects and is_setting(leaf)):
            leaves[path] = StackedOutput(leaf.as_subclass(Tensor)[None], np.array([leaf.shape], np.int64))
        else:
            leaves[path] = [leaf]
    part = GroupOutput((row,), structure, leaves, None, [output])
    if axes is not None and part.tensor_paths() <= axes.keys():
        part.axes = axes
    return part


def is_setting(tensor: Tensor) -> bool:
    """Whether a real tensor inside an object, such as a cache's window, is a setting that gains no axis."""
    return (tensor.ndim == 0 and not tensor.is_floating_point()) or tuple(tensor.shape) == (0,)


def split_outputs(parts: Sequence[GroupOutput]) -> list[Tree]:
    """Each sample's output, in order."""
    outputs = {}
    for part in parts:
        if part.plain_output:
            outputs[part.rows[0]] = part.plain_output[0]
            continue
        columns = [_split_leaf(leaf) for leaf in part.leaves.values()]
        for index, row in enumerate(part.rows):
            outputs[row] = close_objects(with_leaves(part.structure, (column[index] for column in columns)))
    return [outputs[row] for row in sorted(outputs)]


def join_outputs(parts: Sequence[GroupOutput]) -> tuple[Tree, dict[str | Path, Tensor]]:
    """The model's usual output, and each tensor's sizes by path."""
    first = parts[0]
    rows: list[int] = []
    for part in parts:
        if part.leaves.keys() != first.leaves.keys():
            raise _incompatible_outputs(first, part, "have different structures")
        rows += part.rows
    order = np.argsort(rows).tolist()
    in_objects = first.in_objects()

    leaves: list[Tree] = []
    sizes = {}
    for path in first.leaves:
        column = _compatible_leaves(parts, path)
        if isinstance(column[0], StackedOutput):
            axes = [(part.axes or {}).get(path) for part in parts]
            tensor, sizes[format_path(path)] = join_tensors(column, order, axes)
            if path in in_objects and None not in axes:
                # An object such as a cache may come back as an argument of the next call.
                register_carried(tensor, shapes_in_order(column, order), axes[0])
            leaves.append(tensor)
        else:
            unordered = list(itertools.chain.from_iterable(column))
            values = [unordered[index] for index in order]
            if isinstance(column[0], PerSampleEntries):
                leaves.append(values)
            else:
                leaves.append(_join_values(values, path in in_objects))
    return close_objects(with_leaves(first.structure, leaves)), sizes


def _compatible_leaves(parts: Sequence[GroupOutput], path: Path) -> list[Tree]:
    """Each group's leaf at this path. Raises unless they are all tensors of one rank and dtype, or none is."""
    column = [part.leaves[path] for part in parts]
    if any(isinstance(leaf, StackedOutput) for leaf in column):
        column = [_as_stacked(leaf) for leaf in column]
    for part, leaf in zip(parts, column):
        if _rank_and_dtype(leaf) != _rank_and_dtype(column[0]):
            raise _incompatible_outputs(parts[0], part, f"differ in type or rank at {format_path(path)!r}")
    return column


def _as_stacked(leaf: object) -> object:
    """A tensor that is a setting in one group's object may be the samples' own in another's."""
    if isinstance(leaf, list) and isinstance(leaf[0], Tensor) and leaf[0].layout == torch.strided:
        return StackedOutput(torch.stack(leaf), np.array([tensor.shape for tensor in leaf], np.int64))
    return leaf


def _join_values(values: list[Tree], in_object: bool) -> object:
    """One value if the samples agree, and otherwise their list."""
    first = values[0]
    if in_object:
        # An object's numbers, such as the length of a cache, must fit its padded tensors.
        if first is BATCH:
            return len(values)
        if all(type(value) is int for value in values):
            return max(values)
        if isinstance(first, Tensor) and all(torch.equal(value, first) for value in values):
            return first
    if all(are_identical(value, first) for value in values):
        return _plain_length(first)
    return values


def _plain_length(value: object) -> object:
    """`BATCH` marks the length of the batch axis, which is 1 for a sample alone."""
    return 1 if value is BATCH else value


def join_tensors(
    column: list[StackedOutput], order: list[int], axes: list[int | None]
) -> tuple[Tensor, Tensor]:
    """One batch from each group's tensor, and its sizes. `axes` has the batch axis that each group found."""
    shapes = shapes_in_order(column, order)
    tensor = column[0].tensor
    if len(column) > 1:
        largest = np.max([leaf.tensor.shape[1:] for leaf in column], axis=0).tolist()
        tensor = torch.cat([pad_to(leaf.tensor, [len(leaf.tensor), *largest]) for leaf in column])
        if order != sorted(order):
            tensor = tensor[on_device(np.array(order), tensor.device)]
    for axis in axes:
        if axis is not None and axis < shapes.shape[1] and (shapes[:, axis] == 1).all():
            if tensor.shape[axis + 1] > 1:
                tensor = tensor.narrow(axis + 1, 0, 1)
            batch = tensor.squeeze(axis + 1).movedim(0, axis)
            return batch, torch.from_numpy(np.delete(shapes, axis, axis=1))
    return tensor, torch.from_numpy(shapes)


def shapes_in_order(column: list[StackedOutput], order: list[int]) -> Array:
    """Every sample's shape, in the order of the batch."""
    return np.concatenate([leaf.shapes for leaf in column])[order]


def _split_leaf(leaf: StackedOutput | list[Tree]) -> list[Tree]:
    if isinstance(leaf, PerSampleEntries):
        return [[entry] for entry in leaf]
    if not isinstance(leaf, StackedOutput):
        return [_plain_length(value) for value in leaf]
    # Copies, so that one can be edited or kept without the others.
    return [crop(row, shape).clone() for row, shape in zip(leaf.tensor.unbind(), leaf.shapes.tolist())]


def _rank_and_dtype(leaf: object) -> tuple[int, torch.dtype] | None:
    return (leaf.tensor.ndim, leaf.tensor.dtype) if isinstance(leaf, StackedOutput) else None


def _incompatible_outputs(a: GroupOutput, b: GroupOutput, how: str) -> BatchError:
    return BatchError(
        f"The outputs for batch items {a.rows[0]} and {b.rows[0]} {how}, so they make no batch.\n{ASK_FOR_A_LIST}"
    )
