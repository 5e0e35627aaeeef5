"""A call's arguments, taken apart into batches, shared arrays and a template that holds the rest.

    exact(model.apply)(params, {"image": images, "gain": 2.0}, ("shared", {"image": sizes}))

    batches    images
    shared     every array in params
    template   {"kernel": <shared 0>, ...}, {"image": <batch 0>, "gain": 2.0}

A trace of the model depends on the template, and not on what fills it.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from anybatch._core import WILDCARD, Array, BatchError, Children, Path, Tree, is_dataclass
from anybatch._exact._arguments._containers import ArrayConventions, with_items
from anybatch._exact._arguments._given_sizes import EACH, SHARED, GivenSizes, no_batch_error, take_sizes
from anybatch._exact._arguments._left_padding import (
    known_starts,
    moved_by_known_starts,
    moved_by_traced_starts,
)
from anybatch._exact._arguments._misreading import refuse_misread
from anybatch._exact._arguments._real_rows import REAL_ROWS, checked_real_rows
from anybatch._exact._arguments._tables import (
    checked_shapes,
    is_table_for,
    left_padding_without_sizes,
    may_be_equal,
    not_a_table,
    wrong_table_shape,
)
from anybatch._exact._ir import Arrays, Tensor

_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, slice, range, np.generic, np.dtype)


class _ArrayPlaceholder(NamedTuple):
    """In the template, the place of one entry of `batches` or of `shared`."""

    is_shared: bool
    position: int


class _ContainerTemplate(NamedTuple):
    """In the template, a container. `like` is of the type that it gets back."""

    like: Tree
    items: dict[Hashable, "_Template"]


class _ConstantTemplate:
    """In the template, any other value. Plain values are equal if they print alike, and objects if identical."""

    __slots__ = ("_identity", "value")

    def __init__(self, value: object) -> None:
        # Holding an object keeps its id from being used again.
        self.value = value
        self._identity: object = id(value)
        if isinstance(value, _PLAIN):
            # Unlike ==, this tells 1 from True and 0.0 from -0.0, and finds NaN equal to itself.
            self._identity = (type(value), repr(value))

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ConstantTemplate) and self._identity == other._identity


_Template = _ArrayPlaceholder | _ContainerTemplate | _ConstantTemplate


class Arguments:
    """The arguments of one call of `exact`, sizes included, checked against each other."""

    def __init__(self, args: tuple[Tree, ...], kwargs: dict[str, Tree], arrays: Arrays) -> None:
        kwargs = dict(kwargs)
        real_rows = kwargs.pop(REAL_ROWS, None)
        args, kwargs, given = take_sizes(args, kwargs)
        self.batches: list[Tensor] = []
        """The framework's arrays with a row for each sample, padded at the end of their axes."""
        self.tables: list[Array | Tensor | None] = []
        """For each batch, the `[B, ndim]` shapes of its samples: checked int64 NumPy, traced, or None if unpadded."""
        self.names: list[str] = []
        """What messages call each batch."""
        self.shared: list[Tensor] = []
        """The framework's arrays that go to every sample as they are."""
        self.objects: list[object] = []
        """The values that are neither arrays, containers nor plain. `key` holds them by identity."""

        self._conventions = ArrayConventions(arrays)
        self._sizes = sizes = GivenSizes(args, kwargs, given, self._conventions)
        self._refuse_each()
        self._tables = {path: self._table(path) for path in sizes.tables}
        self._starts: dict[Path, Array] = {}
        self._unsized: dict[Path, Tensor] = {}
        self._unchecked: set[Path] = set()
        """The batches whose left padding is traced, so that their contents cannot be checked against it."""
        self.rows: int | None = self._count_rows()
        """The number of samples, filler rows included. None where a trace leaves it open."""
        self.real_rows: Array | Tensor | None = None
        """Which rows of size 0 hold a sample, if the caller has said so."""
        if real_rows is not None:
            self.real_rows = checked_real_rows(real_rows, self.rows, self._conventions)
        self._args = [self._template(value, (position,)) for position, value in enumerate(args)]
        self._kwargs = {name: self._template(value, (name,)) for name, value in kwargs.items()}
        if not self.batches:
            raise no_batch_error()
        self._refuse_misread()
        keyword_keys = tuple((name, _key(template)) for name, template in self._kwargs.items())
        self.key: Hashable = (tuple(map(_key, self._args)), keyword_keys)
        """Equal for two calls that differ only in the arrays of `batches` and `shared`."""

    def holding(
        self, batches: Sequence[Tree], shared: Sequence[Tree]
    ) -> tuple[tuple[Tree, ...], dict[str, Tree]]:
        """The model's arguments, in fresh containers, with other values in the places of the arrays."""

        def filled(template: _Template) -> Tree:
            if isinstance(template, _ConstantTemplate):
                return template.value
            if isinstance(template, _ContainerTemplate):
                return with_items(template.like, {key: filled(item) for key, item in template.items.items()})
            if template.is_shared:
                return shared[template.position]
            return batches[template.position]

        args = tuple(map(filled, self._args))
        kwargs = {name: filled(template) for name, template in self._kwargs.items()}
        return args, kwargs

    def _table(self, path: Path) -> Array | Tensor:
        conventions = self._conventions
        entry = self._sizes.tables[path]
        if not conventions.is_traced(entry.value):
            return checked_shapes(self._sizes, path)
        name = self._sizes.name(path)
        table = conventions.as_table(entry.value)
        if table is None:
            raise not_a_table(entry.value, name)
        shape = conventions.shape(entry.tensor)
        given_shape = conventions.shape(table)
        if len(given_shape) == 1 and len(shape) == 2:
            table = conventions.arrays.reshape(table, (-1, 1))
        if not is_table_for(conventions.shape(table), shape):
            raise wrong_table_shape(given_shape, shape, name)
        return table

    def _count_rows(self) -> int | None:
        """From what has sizes, or else from the first array that is not shared."""
        conventions = self._conventions
        arrays = []
        for path, table in self._tables.items():
            arrays += [table, self._sizes.tables[path].tensor]
        if not arrays:
            for path, leaf in conventions.leaves_with_paths(self._sizes.arguments):
                if conventions.is_batch(leaf) and not self._sizes.is_shared(path):
                    arrays.append(leaf)
        for array in arrays:
            rows: int | None = conventions.shape(array)[0]
            if rows is not None:
                return rows
        return None

    def _template(self, node: Tree, path: Path, is_shared: bool = False) -> _Template:
        """`node` with placeholders. The arrays that they stand for are appended to `batches` and `shared`."""
        conventions = self._conventions
        is_shared = is_shared or self._sizes.lists.get(path) == SHARED
        if conventions.is_tensor(node):
            if is_shared or not conventions.shape(node):
                self.shared.append(self._converted(node))
                return _ArrayPlaceholder(True, len(self.shared) - 1)
            return self._add_batch(node, path)
        if not is_shared:
            self._refuse_if_per_sample(node, path)
        items = conventions.children(node)
        # Shared dataclasses, such as the state of a training run, may depend on their constructors.
        if items is None or (is_shared and is_dataclass(node) and not isinstance(node, dict)):
            if not isinstance(node, _PLAIN):
                self.objects.append(node)
            return _ConstantTemplate(node)
        templates = {key: self._template(item, (*path, key), is_shared) for key, item in items.items()}
        # Without its arrays, the template can be kept.
        return _ContainerTemplate(_emptied(node, items), templates)

    def _converted(self, array: Tensor) -> Tensor:
        if isinstance(array, np.ndarray):
            return self._conventions.arrays.asarray(array)
        return array

    def _add_batch(self, array: Tensor, path: Path) -> _ArrayPlaceholder:
        conventions = self._conventions
        sizes = self._sizes
        shape = conventions.shape(array)
        if not may_be_equal(shape[0], self.rows) or self.rows == 0:
            raise self._no_row_for_each(path, shape)
        batch = self._converted(array)
        table = self._tables.get(path)
        if table is None:
            if path in sizes.left_padding:
                raise left_padding_without_sizes(sizes.name(path))
            if None not in shape:
                self._unsized[path] = array
        elif path in sizes.left_padding:
            starts = known_starts(conventions, sizes, path, table)
            if starts is None:
                self._unchecked.add(path)
                batch = moved_by_traced_starts(conventions, sizes, path, batch, table)
            else:
                self._starts[path] = starts
                batch = moved_by_known_starts(conventions, batch, starts)
        self.batches.append(batch)
        self.tables.append(table)
        self.names.append(sizes.name(path))
        return _ArrayPlaceholder(False, len(self.batches) - 1)

    def _refuse_misread(self) -> None:
        known = {}
        for path, table in self._tables.items():
            shape = self._conventions.shape(self._sizes.tables[path].tensor)
            if isinstance(table, np.ndarray) and None not in shape and path not in self._unchecked:
                known[path] = table
        refuse_misread(self._sizes, known, self._starts, self._unsized)

    def _refuse_each(self) -> None:
        for path, word in self._sizes.lists.items():
            if word == EACH:
                raise BatchError(
                    f"Only in PyTorch can exact give each sample its own entry of the list {self._sizes.name(path)}. "
                    "Pad that field into an array, or leave it out of the arguments."
                )

    def _refuse_if_per_sample(self, node: Tree, path: Path) -> None:
        """Raise for a list that may have an entry for each sample, since every sample would get all of it."""
        is_list = isinstance(node, list) or (isinstance(node, np.ndarray) and node.ndim > 0)
        if not is_list or len(node) != self.rows or self.rows == 1 or path in self._sizes.structures:
            return
        sizes = self._sizes
        message = (
            f"Cannot tell whether the {len(node)} entries of the list {sizes.name(path)} belong to "
            f"{len(node)} samples.\n"
            "If each sample has its own entry, pad that field into an array, or leave it out of the arguments.\n"
        )
        if not any(self._conventions.is_batch(leaf) for _, leaf in self._conventions.leaves_with_paths(node)):
            fix = sizes.fix({path: f'"{SHARED}"'})
            raise BatchError(f"{message}If every sample gets all {len(node)}, pass:\n{fix}")
        # A list of arrays is structure, except in a collated batch, where `Keep()` makes one of the samples' own.
        if sizes.by_path and len(path) > 1:
            fix = sizes.fix({(*path, WILDCARD): "None"})
            raise BatchError(f"{message}If each entry is a batch with a row for each sample, pass:\n{fix}")

    def _no_row_for_each(self, path: Path, shape: tuple[int | None, ...]) -> BatchError:
        sizes = self._sizes
        # Weights are shared as a whole: the argument, unless something in it has sizes.
        shared = path
        for length in range(len(path), 0, -1):
            if not any(padded[:length] == path[:length] for padded in sizes.tables):
                shared = path[:length]
        fix = sizes.fix({shared: f'"{SHARED}"'})
        return BatchError(
            f"Every array needs a row for each sample, but {sizes.name(path)} has shape {shape} in a batch of "
            f"{self.rows}.\nIf all samples share {sizes.name(shared)}, bind it to the model with "
            f"functools.partial, or pass:\n{fix}"
        )


def _emptied(node: Tree, items: Children) -> Tree:
    """A container of the same type, with None in place of each item."""
    return with_items(node, dict.fromkeys(items))


def _key(template: _Template) -> object:
    if not isinstance(template, _ContainerTemplate):
        return template
    items = tuple((_ConstantTemplate(key), _key(item)) for key, item in template.items.items())
    return type(template.like), items
