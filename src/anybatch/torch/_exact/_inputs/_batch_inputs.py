"""A call's arguments, taken apart into what belongs to each sample and what all samples share.

    fast(pixel_values=images, labels=[{"boxes": a}, {"boxes": b}], names=["x", "y"], gain=2.0, sizes=...)

    tensors    images, and a and b padded into one batch
    lists      ["x", "y"], which no tensor can hold
    the rest   pixel_values=<tensor 0>, labels=[{"boxes": <tensor 1>}], names=<list 0>, gain=2.0

The rest is a template. Filled with stand-ins or with one sample's own values, it gives the model's arguments.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from anybatch._core import Array, BatchError, Path, Tree
from anybatch._exact import arguments
from anybatch.torch._exact._inputs._conventions import CONVENTIONS, refuse_unpadded
from anybatch.torch._exact._inputs._lists import (
    ambiguous_list_error,
    can_batch_entries,
    is_per_sample,
    is_stackable,
    pad_and_stack,
)
from anybatch.torch._exact._nested import (
    IMMUTABLE_TYPES,
    Arguments,
    children_of,
    flatten,
    map_nested,
    rebuild_like,
    tensor_leaves,
    with_leaves,
)

_TENSORS, _SCALARS, _LISTS = range(3)


class _InputPlaceholder:
    """Marks where an entry of `tensors`, `scalars` or `lists` goes in the template."""

    __slots__ = ("group", "index")

    def __init__(self, group: int, index: int) -> None:
        self.group = group
        self.index = index


class BatchInputs:
    """The arguments of one call, checked against their sizes."""

    def __init__(self, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> None:
        args, kwargs, given = arguments.take_sizes(args, kwargs)
        self.tensors: list[Tensor] = []
        """Each is `[B, ...]`, padded at the end of its axes."""
        self.shapes: list[Array] = []
        """For each tensor, the int64 `[B, tensor.ndim - 1]` shapes of its samples."""
        self.has_batch_axis: list[bool] = []
        """For each tensor, whether the model sees a sample as `[1, *shape]`, rather than as `shape`."""
        self.scalars: list[Tensor] = []
        """The tensors without axes, which go to every sample as they are."""

        self._lists: list[tuple[str, Sequence[Tree]]] = []
        sizes = arguments.GivenSizes(args, kwargs, given, CONVENTIONS)
        self._sizes = sizes
        self._tables: dict[Path, Array] = {}
        """The checked shapes of each tensor that was given sizes."""
        for path, entry in sizes.tables.items():
            refuse_unpadded(entry.tensor, sizes.name(path))
            self._tables[path] = arguments.checked_shapes(sizes, path)
        self._starts: dict[Path, Array] = {}
        """Where each sample starts, for the tensors that are padded on the left."""
        self._unsized: dict[Path, Tensor] = {}
        """The tensors that were given no sizes."""
        self.rows, device = _batch_size_and_device(sizes)
        self._args = [self._make_template(value, (position,)) for position, value in enumerate(args)]
        self._kwargs = {name: self._make_template(value, (name,)) for name, value in kwargs.items()}
        if device is None:
            if not self.tensors:
                raise arguments.no_batch_error()
            device = self.tensors[0].device
        self.device: torch.device = device
        arguments.refuse_misread(sizes, self._tables, self._starts, self._unsized)

    @property
    def lists(self) -> list[tuple[str, list[Tree]]]:
        """The name and the B entries of each per-sample list that could not become tensors.

        The entries' containers and tensors are fresh copies, since a run of the model may edit them.
        """
        return [(name, map_nested(_clone_if_tensor, list(entries))) for name, entries in self._lists]

    def fill_template(
        self, tensors: Sequence[Tensor], scalars: Sequence[Tensor], lists: Sequence[Sequence[Tree]]
    ) -> Arguments:
        """The model's arguments, in new containers. Each object in `lists` takes the place of a whole list."""
        groups = (tensors, scalars, lists)

        def fill(leaf: object) -> object:
            if type(leaf) is _InputPlaceholder:
                return groups[leaf.group][leaf.index]
            return leaf

        args = tuple([map_nested(fill, value) for value in self._args])
        kwargs = {name: map_nested(fill, value) for name, value in self._kwargs.items()}
        return args, kwargs

    def arguments_of_sample(self, row: int) -> Arguments:
        """One sample as a batch of one, with contiguous copies of its tensors. Gradients flow back."""
        tensors = []
        for tensor, shapes, has_batch_axis in zip(self.tensors, self.shapes, self.has_batch_axis):
            region = tuple(map(slice, shapes[row].tolist()))
            sample = tensor[row][region]
            if has_batch_axis:
                sample = sample[None]
            tensors.append(sample.clone(memory_format=torch.contiguous_format))
        lists = [[map_nested(_clone_if_tensor, entries[row])] for _, entries in self._lists]
        return self.fill_template(tensors, self.scalars, lists)

    def objects(self) -> list[object]:
        """The arguments that are neither tensors nor plain values. Every sample gets these very ones."""
        leaves = flatten((self._args, self._kwargs))
        return [leaf for leaf in leaves if not isinstance(leaf, (_InputPlaceholder, *IMMUTABLE_TYPES))]

    def keyword(self, name: str) -> tuple[Tensor, Array] | None:
        """The batch that is given under this keyword, with its shapes."""
        placeholder = self._kwargs.get(name)
        if type(placeholder) is not _InputPlaceholder or placeholder.group != _TENSORS:
            return None
        return self.tensors[placeholder.index], self.shapes[placeholder.index]

    def describe(self, row: int) -> str:
        """A sample as errors name it."""
        shapes = [str(tuple(table[row].tolist())) for table in self.shapes]
        description = f"batch item {row}, of shape {' and '.join(shapes)}"
        has_only_zeros = all(table.size and not table[row].any() for table in self._tables.values())
        if self._tables and has_only_zeros:
            description += " (if it is a filler row, leave it out of every tensor and of the sizes)"
        return description

    def _make_template(self, node: Tree, path: Path) -> Tree:
        """`node` with placeholders. The values that they replace are added to `tensors`, `scalars` and `lists`."""
        if isinstance(node, Tensor):
            if node.ndim:
                return self._add_batch(node, path)
            self.scalars.append(node)
            return _InputPlaceholder(_SCALARS, len(self.scalars) - 1)
        if isinstance(node, (list, tuple)) and is_per_sample(node, path, self.rows, self._sizes):
            return self._add_list(node, path)
        items = children_of(node)
        if items is None:
            return node
        return rebuild_like(
            node, {key: self._make_template(item, (*path, key)) for key, item in items.items()}
        )

    def _add_batch(self, tensor: Tensor, path: Path) -> _InputPlaceholder:
        shapes = self._tables.get(path)
        if shapes is None:
            refuse_unpadded(tensor, self._sizes.name(path))
        if tensor.shape[0] != self.rows or not self.rows:
            raise BatchError(
                f"Every tensor needs a row for each sample, but {self._sizes.name(path)} has shape "
                f"{tuple(tensor.shape)} in a batch of {self.rows}.\n"
                "Repeat a tensor that all samples share, for example:\n"
                "  shared.expand(len(batch), *shared.shape)"
            )
        left_padding = self._sizes.left_padding.get(path)
        if shapes is None:
            if left_padding is not None:
                raise arguments.left_padding_without_sizes(self._sizes.name(path))
            self._unsized[path] = tensor
            shapes = np.empty((self.rows, tensor.ndim - 1), np.int64)
            shapes[:] = tensor.shape[1:]
        elif left_padding is not None:
            self._starts[path] = arguments.checked_starts(self._sizes, path, shapes, left_padding)
            tensor = _moved_to_start(tensor, self._starts[path])
        return self._add_tensor(tensor, shapes, has_batch_axis=True)

    def _add_list(self, entries: Sequence[Tree], path: Path) -> Tree:
        """Batch the tensors in a per-sample list if its entries allow that. Otherwise keep the list whole."""
        if not can_batch_entries(entries):
            self._lists.append((self._sizes.name(path), entries))
            return _InputPlaceholder(_LISTS, len(self._lists) - 1)
        leaves = []
        for column in zip(*map(flatten, entries)):
            if is_stackable(column[0]):
                leaves.append(self._add_tensor(*pad_and_stack(column), has_batch_axis=False))
            else:
                leaves.append(column[0])
        return [with_leaves(entries[0], leaves)]

    def _add_tensor(self, tensor: Tensor, shapes: Array, *, has_batch_axis: bool) -> _InputPlaceholder:
        self.tensors.append(tensor)
        self.shapes.append(shapes)
        self.has_batch_axis.append(has_batch_axis)
        return _InputPlaceholder(_TENSORS, len(self.tensors) - 1)


def _batch_size_and_device(sizes: arguments.GivenSizes) -> tuple[int, torch.device | None]:
    """The number of samples, and the device of the tensor that shows that number, if one does."""
    for entry in sizes.tables.values():
        return entry.tensor.shape[0], entry.tensor.device
    if sizes.each_counts:
        if not sizes.each_counts[0]:
            raise arguments.no_batch_error()
        return sizes.each_counts[0], None
    undecided_lists: list[tuple[Path, int]] = []
    tensor = _first_batch_tensor(sizes.arguments, (), sizes, undecided_lists)
    if tensor is not None:
        return tensor.shape[0], tensor.device
    if undecided_lists:
        raise ambiguous_list_error(*undecided_lists[0], sizes)
    raise arguments.no_batch_error()


def _first_batch_tensor(
    node: Tree, path: Path, sizes: arguments.GivenSizes, undecided_lists: list[tuple[Path, int]]
) -> Tensor | None:
    """The first tensor that must be a batch. Lists of tensors that may be samples go into `undecided_lists`."""
    if isinstance(node, Tensor) and node.ndim:
        return node
    if isinstance(node, list) and path not in sizes.structures and path not in sizes.lists:
        if tensor_leaves(node):
            undecided_lists.append((path, len(node)))
        return None
    for key, item in (children_of(node) or {}).items():
        tensor = _first_batch_tensor(item, (*path, key), sizes, undecided_lists)
        if tensor is not None:
            return tensor
    return None


def _moved_to_start(tensor: Tensor, starts: Array) -> Tensor:
    """Roll each sample to the start of its axes. That permutes the elements, so gradients find their way back."""
    for column in np.flatnonzero(starts.any(axis=0)).tolist():
        axis = column + 1
        full = tensor.shape[axis]
        sources = (np.arange(full) + starts[:, column, None]) % full
        shape = [1] * tensor.ndim
        shape[0], shape[axis] = sources.shape
        index = torch.from_numpy(sources).to(tensor.device, non_blocking=True)
        tensor = tensor.gather(axis, index.view(shape).expand(tensor.shape))
    return tensor


def _clone_if_tensor(leaf: object) -> object:
    if isinstance(leaf, Tensor):
        return leaf.clone()
    return leaf
