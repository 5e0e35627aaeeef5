"""Getting samples through `padded_batch` together with their shapes.

Each sample becomes a flat tuple: one vector of shapes, and then the fields' dense tensors.

    {"image": <20, 30, 3>, "boxes": <5, 4>, "label": <>}    ->    ([20, 30, 3, 5, 4], image, boxes, label)

`padded_batch` stacks the vectors into a table, from which each field's `[B, rank]` sizes are cut. There is one vector
for all fields, and it leaves out shapes that the graph knows, since each operation on a single sample costs
microseconds.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from anybatch._core import Array, Path, Tree
from anybatch.tensorflow._graph._fields import GraphField, dense_parts
from anybatch.tensorflow._graph._tensors import PADDED_BATCH_RANK, shape_of, unflatten
from anybatch.tensorflow._tf_data import map_elements, without_autograph

FlatSample = tuple[tf.Tensor, ...]


class PaddedPart(NamedTuple):
    """One dense tensor of a field, batched and padded at the end of each axis."""

    values: tf.Tensor
    sizes: tf.Tensor
    """`[B, rank]`: each sample's shape before padding."""


class _PartSpec(NamedTuple):
    path: Path
    spec: tf.TensorSpec
    columns: slice | None
    """Where its shape is in the vector. None if the graph knows that shape."""


class FlatSamples:
    """A dataset's samples as flat tuples, which are in `dataset`."""

    def __init__(self, dataset: tf.data.Dataset, fields: Sequence[GraphField]) -> None:
        self._source: tf.data.Dataset | None = dataset
        self._fields = fields
        self._parts: list[_PartSpec] = []
        self.dataset = map_elements(dataset, self._flatten)

    def read_from(self, dataset: tf.data.Dataset) -> None:
        """Take the flat samples from another dataset."""
        self._source = None
        self.dataset = dataset

    def with_key(self, key: Callable[[tf.Tensor], tf.Tensor]) -> tf.data.Dataset:
        """`dataset` with `key(vector)` at the end of each tuple.

        The key is computed here because `group_by_window` skips the call of a function that only picks an element.
        """

        def add_key(*flat: tf.Tensor) -> FlatSample:
            return *flat, key(flat[0])

        if self._source is None:
            return self.dataset.map(without_autograph(add_key))
        return map_elements(self._source, lambda sample: add_key(*self._flatten(sample)))

    def _flatten(self, sample: Tree) -> FlatSample:
        self._parts = []
        tensors = []
        shapes = []
        start = 0
        for field in self._fields:
            for tensor in dense_parts(field, sample):
                columns = None
                if not tensor.shape.is_fully_defined():
                    columns = slice(start, start + tensor.shape.rank)
                    start = columns.stop
                    shapes.append(shape_of(tensor))
                self._parts.append(_PartSpec(field.path, tf.TensorSpec(tensor.shape, tensor.dtype), columns))
                tensors.append(tf.reshape(tensor, [-1]) if _has_too_many_axes(tensor) else tensor)
        vector = tf.concat(shapes, 0) if shapes else tf.zeros(0, tf.int64)
        return vector, *tensors

    def vector_columns(self, field: GraphField, axes: Sequence[int]) -> list[int]:
        """Where some axes of a field of unknown shape are in the vector."""
        first_part = next(part for part in self._parts if part.path == field.path)
        assert first_part.columns is not None
        return [first_part.columns.start + axis for axis in axes]

    def padded_batch(
        self,
        dataset: tf.data.Dataset,
        batch_size: int | tf.Tensor,
        fills: Mapping[Path, Array],
        *,
        drop_last: bool,
        targets: Mapping[Path, Mapping[int, tf.Tensor]] | None = None,
    ) -> tf.data.Dataset:
        """Pad flat samples to the largest of each batch, or to `targets`, which has lengths by field and axis."""
        shapes = [spec.shape for spec in dataset.element_spec]
        for position, part in enumerate(self._parts, start=1):
            if targets and part.path in targets and not _has_too_many_axes(part.spec):
                shapes[position] = _target_shape(part.spec, targets[part.path])

        padding_values = [np.int64(0), *self._fill_of_each_part(fills)]
        has_key = len(shapes) > len(padding_values)
        if has_key:
            padding_values.append(np.int64(0))
        return dataset.padded_batch(
            batch_size, tuple(shapes), tuple(padding_values), drop_remainder=drop_last
        )

    def split_by_field(self, batch: FlatSample, fills: Mapping[Path, Array]) -> dict[Path, list[PaddedPart]]:
        """The parts of each field, from an element of `padded_batch`."""
        vectors, *tensors = batch
        by_field: dict[Path, list[PaddedPart]] = {}
        for part, padded, fill in zip(self._parts, tensors, self._fill_of_each_part(fills)):
            sizes = _sizes_of(part, vectors)
            if _has_too_many_axes(part.spec):
                padded = unflatten(padded, sizes, fill)
            by_field.setdefault(part.path, []).append(PaddedPart(padded, sizes))
        return by_field

    def _fill_of_each_part(self, fills: Mapping[Path, Array]) -> list[tf.Tensor]:
        """A field's first part takes its fill. The others hold lengths or indices, and take 0."""
        unused = dict(fills)
        return [tf.constant(unused.pop(part.path, 0), part.spec.dtype) for part in self._parts]


def _has_too_many_axes(tensor: tf.Tensor | tf.TensorSpec) -> bool:
    """Such a tensor goes through `padded_batch` as a vector."""
    return bool(tensor.shape.rank > PADDED_BATCH_RANK)


def _target_shape(spec: tf.TensorSpec, targets: Mapping[int, tf.Tensor]) -> tf.Tensor:
    """For `padded_batch`, where -1 stands for the longest in the batch."""
    lengths = []
    for axis, length in enumerate(spec.shape):
        if length is None:
            length = targets.get(axis, -1)
        lengths.append(tf.cast(length, tf.int64))
    return tf.stack(lengths)


def _sizes_of(part: _PartSpec, vectors: tf.Tensor) -> tf.Tensor:
    if part.columns is not None:
        return vectors[..., part.columns]
    shape = tf.constant(part.spec.shape.as_list(), tf.int64)
    return tf.tile(shape[None], [shape_of(vectors)[0], 1])
