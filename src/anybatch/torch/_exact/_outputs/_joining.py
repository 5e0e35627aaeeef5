"""The results of the groups that a batch ran in, joined into one output or split into one for each sample."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anybatch._core import Array, BatchError, Path, format_path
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


class StackedOutput(NamedTuple):
    """One output of several samples: the tensors they would get alone, padded and stacked on a new axis."""

    tensor: Tensor
    shapes: Array


class PerSampleEntries(list[Any]):
    """Each sample's entry of a list that the model got as a list of one, and returned."""


@dataclass
class GroupOutput:
    """The output of some samples. Each leaf is `StackedOutput`, or a list with a value for each sample."""

    rows: Rows
    structure: Any
    leaves: dict[Path, Any]
    axes: BatchAxes | None
    """None where the batch axes are not known yet."""
    plain_output: list[Any] = field(default_factory=list)
    """What a plain call returned, if it was one."""
    tracked: BatchAxes | None = None
    """The axes as far as the reader could follow them."""

    def tensor_paths(self) -> set[Path]:
        return {path for path, leaf in self.leaves.items() if not isinstance(leaf, list)}

    def in_objects(self) -> set[Path]:
        return set(paths_in_objects(self.structure))


def plain_call_output(row: int, output: Any, axes: BatchAxes | None) -> GroupOutput:
    structure = open_objects(output)
    in_objects = set(paths_in_objects(structure))
    leaves: dict[Path, Any] = {}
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


def split_outputs(parts: Sequence[GroupOutput]) -> list[Any]:
    """Each sample's output, in order."""
    outputs = {}
    for part in parts:
        if part.plain_output:
            outputs[part.rows[0]] = part.plain_output[0]
            continue
        columns = [_samples(leaf) for leaf in part.leaves.values()]
        for index, row in enumerate(part.rows):
            outputs[row] = close_objects(with_leaves(part.structure, (column[index] for column in columns)))
    return [outputs[row] for row in sorted(outputs)]


def join_outputs(parts: Sequence[GroupOutput]) -> tuple[Any, dict[Any, Tensor]]:
    """The model's usual output, and each tensor's sizes by path."""
    first = parts[0]
    for part in parts:
        if part.leaves.keys() != first.leaves.keys():
            raise _incompatible_outputs(first, part, "have different structures")
    order = np.argsort([row for part in parts for row in part.rows]).tolist()
    in_objects = first.in_objects()
    leaves: list[Any] = []
    sizes = {}
    for path in first.leaves:
        column = [part.leaves[path] for part in parts]
        if any(isinstance(entry, StackedOutput) for entry in column):
            column = [_as_stacked(entry) for entry in column]
        for part, entry in zip(parts, column):
            if _kind(entry) != _kind(column[0]):
                raise _incompatible_outputs(first, part, f"differ in type or rank at {format_path(path)!r}")
        leaf = column[0]
        if isinstance(leaf, StackedOutput):
            axes = [(part.axes or {}).get(path) for part in parts]
            tensor, sizes[format_path(path)] = joined_tensor(column, order, axes)
            if path in in_objects and None not in axes:
                register_carried(tensor, np.concatenate([entry.shapes for entry in column])[order], axes[0])
            leaves.append(tensor)
        else:
            values = [value for values in column for value in values]
            values = [values[index] for index in order]
            leaves.append(
                values if isinstance(leaf, PerSampleEntries) else _value(values, path in in_objects)
            )
    return close_objects(with_leaves(first.structure, leaves)), sizes


def _as_stacked(leaf: Any) -> Any:
    """A tensor that is a setting in one group's object may be the samples' own in another's."""
    if isinstance(leaf, list) and isinstance(leaf[0], Tensor) and leaf[0].layout == torch.strided:
        return StackedOutput(torch.stack(leaf), np.array([tensor.shape for tensor in leaf], np.int64))
    return leaf


def _value(values: list[Any], in_object: bool) -> Any:
    """One value if the samples agree, and else their list. An object's numbers are to fit its padded tensors."""
    first = values[0]
    if in_object and first is BATCH:
        return len(values)
    if in_object and all(type(value) is int for value in values):
        return max(values)
    if in_object and isinstance(first, Tensor) and all(torch.equal(value, first) for value in values):
        return first
    return _unmarked(first) if all(are_identical(value, first) for value in values) else values


def _unmarked(value: Any) -> Any:
    return 1 if value is BATCH else value


def joined_tensor(
    column: list[StackedOutput], order: list[int], axes: list[int | None]
) -> tuple[Tensor, Tensor]:
    shapes, tensor = np.concatenate([leaf.shapes for leaf in column])[order], column[0].tensor
    if len(column) > 1:
        shape = np.max([leaf.tensor.shape for leaf in column], axis=0).tolist()
        tensor = torch.cat([pad_to(leaf.tensor, [len(leaf.tensor), *shape[1:]]) for leaf in column])
        if order != sorted(order):
            tensor = tensor[on_device(np.array(order), tensor.device)]
    for axis in axes:
        if axis is not None and axis < shapes.shape[1] and (shapes[:, axis] == 1).all():
            batch = (
                tensor.narrow(axis + 1, 0, 1).squeeze(axis + 1)
                if tensor.shape[axis + 1] > 1
                else tensor.squeeze(axis + 1)
            )
            return batch.movedim(0, axis), torch.from_numpy(np.delete(shapes, axis, axis=1))
    return tensor, torch.from_numpy(shapes)


def _samples(leaf: Any) -> list[Any]:
    if isinstance(leaf, PerSampleEntries):
        return [[entry] for entry in leaf]
    if not isinstance(leaf, StackedOutput):
        return [_unmarked(value) for value in leaf]
    # Copies, so that one can be edited or kept without the others.
    return [crop(row, shape).clone() for row, shape in zip(leaf.tensor.unbind(), leaf.shapes.tolist())]


def _kind(leaf: Any) -> Any:
    return (leaf.tensor.ndim, leaf.tensor.dtype) if isinstance(leaf, StackedOutput) else None


def _incompatible_outputs(a: GroupOutput, b: GroupOutput, how: str) -> BatchError:
    return BatchError(
        f"The outputs for batch items {a.rows[0]} and {b.rows[0]} {how}, so they make no batch.\n{ASK_FOR_A_LIST}"
    )


ASK_FOR_A_LIST = "Ask for a list with one output for each sample:\n  exact(model).per_sample(batch, sizes)"
