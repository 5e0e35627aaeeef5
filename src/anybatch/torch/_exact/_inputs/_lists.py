"""Lists among the model's arguments that are as long as the batch.

Such a list may have an entry for each sample, as DETR's labels do. Or its length is chance: `scales=[1, 2]` in a
batch of two. The first is split among the samples and the second is not, so where both readings are possible,
the user has to say which is meant.
"""

from collections.abc import Mapping, Sequence
from typing import TypeGuard

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch._core import Array, BatchError, Path, Tree
from anybatch._exact import arguments
from anybatch.torch._exact._nested import IMMUTABLE_TYPES, children_of, tensor_leaves


def is_per_sample(node: Sequence[Tree], path: Path, rows: int, sizes: arguments.GivenSizes) -> bool:
    """Whether a list or tuple has an entry for each sample. Raises if that cannot be known."""
    declared = sizes.lists.get(path)
    if declared == arguments.EACH and len(node) != rows:
        raise BatchError(
            f"sizes says that {sizes.name(path)} has an entry for each sample, but it has {len(node)} in a "
            f"batch of {rows}."
        )
    if declared is not None:
        return declared == arguments.EACH
    if not isinstance(node, list) or len(node) != rows or path in sizes.structures:
        return False
    if _are_mappings(node):
        return True
    # `Fields()` makes a list of columns, which looks like a list of samples if it is square.
    is_square = rows > 1 and all(_may_be_column(entry, rows) for entry in node)
    if _is_in_collated_batch(path, sizes) and not is_square:
        return True
    lengths = {tensor.shape[0] for tensor in tensor_leaves(node) if tensor.ndim}
    if lengths - {rows}:
        # A tensor without a row for each sample cannot be a batch, so it belongs to one sample.
        return True
    if rows == 1 and not lengths:
        # Both readings give the model this very list.
        return False
    raise ambiguous_list_error(path, rows, sizes)


def ambiguous_list_error(path: Path, length: int, sizes: arguments.GivenSizes) -> BatchError:
    each = sizes.fix({path: f'"{arguments.EACH}"'})
    shared = sizes.fix({path: f'"{arguments.SHARED}"'})
    return BatchError(
        f"Cannot tell whether the {length} entries of the list {sizes.name(path)} belong to {length} samples.\n"
        f"If each sample has its own entry, pass:\n{each}\n"
        f"If every sample gets all {length}, with its own row of any tensor among them, pass:\n{shared}"
    )


def _are_mappings(entries: Sequence[object]) -> bool:
    """None stands for a filler row, or for a sample that lacks the field."""
    present = [entry for entry in entries if entry is not None]
    return bool(present) and all(isinstance(entry, Mapping) for entry in present)


def _is_in_collated_batch(path: Path, sizes: arguments.GivenSizes) -> bool:
    """Whether the argument around a list holds padded tensors, and so is no dict of options."""
    if len(path) == 1:
        return False
    is_mapping = isinstance(sizes.arguments[path[0]], Mapping)
    is_whole_batch = sizes.by_path and sizes.one_argument and path[0] == 0
    if not sizes.tables:
        return is_mapping and is_whole_batch
    holds_padded = any(padded[0] == path[0] for padded in sizes.tables)
    return holds_padded and (is_mapping or is_whole_batch)


def _may_be_column(entry: Tree, rows: int) -> bool:
    """Whether an entry has a value for each sample, as a field of a collated batch does."""
    if isinstance(entry, Tensor):
        return entry.ndim > 0 and entry.shape[0] == rows
    if isinstance(entry, list):
        return len(entry) == rows
    items = children_of(entry)
    if not items:
        return False
    return all(_may_be_column(item, rows) for item in items.values())


def can_batch_entries(entries: Sequence[Tree]) -> bool:
    """Whether entries differ only in the values and lengths of their tensors."""
    first = _batching_key(entries[0])
    return all(_batching_key(entry) == first for entry in entries[1:])


def _batching_key(node: Tree) -> object:
    """What must be equal among the entries of a list for their tensors to be batched."""
    if is_stackable(node):
        return node.ndim, node.dtype, node.device
    if isinstance(node, IMMUTABLE_TYPES):
        # Unlike ==, this tells 1 from True and 0.0 from -0.0, and finds NaN equal to itself.
        return type(node), repr(node)
    items = children_of(node)
    if items is None:
        return id(node)
    return type(node), tuple((key, _batching_key(item)) for key, item in items.items())


def is_stackable(leaf: object) -> TypeGuard[Tensor]:
    """Whether it is a plain dense tensor. A subclass has attributes that stacking its values would lose."""
    return type(leaf) is Tensor and leaf.layout == torch.strided and not (leaf.is_nested or leaf.is_quantized)


def pad_and_stack(tensors: Sequence[Tensor]) -> tuple[Tensor, Array]:
    """One tensor a sample as a batch with zeros in its padding, and their shapes. Gradients flow back."""
    shapes = np.array([tuple(tensor.shape) for tensor in tensors], np.int64)
    largest = tuple(shapes.max(axis=0).tolist())
    padded = []
    for tensor in tensors:
        if tensor.shape != largest:
            margins: list[int] = []
            for length, full in zip(tensor.shape, largest):
                margins = [0, full - length, *margins]
            tensor = F.pad(tensor, margins)
        padded.append(tensor)
    return torch.stack(padded), shapes
