"""Inferring a dataset's `element_spec` from a few samples.

Every later batch must fit the spec, so it fixes only the lengths that cannot change. Two clips that both have 5
frames of 80 features give `[None, None, None]`, and under `Pad(axes=0)` they give `[None, None, 80]`.
"""

from collections.abc import Collection

import tensorflow as tf

from anybatch._collate import MAX_CHANNELS, Batch, Column, Nested, Pack, Stack, column_extents
from anybatch._core import Array, Path, Tree, map_leaves
from anybatch._loader import BatchSource
from anybatch.tensorflow._signature import PartialShape, common_length, output_shapes, sampler_rows


def infer_spec(steps: BatchSource, samples: Batch, example: Tree, text_paths: Collection[Path]) -> Tree:
    """The structure of the collated `example`, with a spec in place of each array.

    Args:
        samples: All samples that were read, by field.
        text_paths: The fields that are kept as strings.
    """
    collator = steps.collator
    rows = _constant_rows(steps, samples)
    batch, sizes = example if collator.with_sizes else (example, None)
    shapes = _shapes_from_layouts(samples, rows)
    if () in shapes and isinstance(batch, tuple):
        # A bare array that has gained a mask or a flag comes first in a tuple.
        shapes[(0,)] = shapes[()]

    def spec_of(path: Path, value: Array | tf.Tensor | tf.RaggedTensor) -> tf.TypeSpec:
        if isinstance(value, tf.RaggedTensor):
            shape = (None, *value.shape[1:])
            return tf.RaggedTensorSpec(shape, value.dtype, value.ragged_rank, value.row_splits.dtype)
        if path in shapes:
            return tf.TensorSpec(shapes[path], value.dtype)
        if len(value.shape) == 1 and (path in text_paths or path == (collator.real,)):
            return tf.TensorSpec([rows], value.dtype)
        return tf.TensorSpec([None] * len(value.shape), value.dtype)

    batch_spec = map_leaves(spec_of, batch)
    if sizes is None:
        return batch_spec
    sizes_spec = {name: tf.TensorSpec((rows, table.shape[1]), tf.int64) for name, table in sizes.items()}
    return batch_spec, sizes_spec


def _constant_rows(steps: BatchSource, samples: Batch) -> int | None:
    """The number of rows, if every batch has the same."""
    for column in samples.columns:
        static_rows = sampler_rows(column)
        if static_rows and samples.fillers:
            return common_length(static_rows)
    if steps.collator.skip_none or steps.collator._rules.flattens:
        return None
    if steps.short_batches is not None:
        return steps.short_batches.rows
    if steps.chunks.drop_last:
        return steps.chunks.batch_size
    return None


def _shapes_from_layouts(samples: Batch, rows: int | None) -> dict[Path, PartialShape]:
    """The shape in the batch of each dense field, and of the masks and offsets beside it."""
    shapes = {}
    for column in samples.columns:
        field = column.field
        if isinstance(field.layout, Nested):
            continue
        shapes[field.path], *sibling_shapes = output_shapes(column, _sample_shape(column), rows)
        for name, shape in zip(field.layout._siblings, sibling_shapes):
            shapes[(*field.path[:-1], name)] = shape
    return shapes


def _sample_shape(column: Column) -> PartialShape:
    """What the layout fixes. Lengths that merely agree in a few samples stay unknown, except channels."""
    layout = column.field.layout
    largest, ragged_axes = column_extents(column)
    if isinstance(layout, Stack):
        return largest

    shape: list[int | None] = [None] * len(largest)
    declared_axes = [layout.axis] if isinstance(layout, Pack) else layout.axes
    if declared_axes is not None:
        varying_axes = {*column.absolute_axes(declared_axes), *ragged_axes}
        for axis, length in enumerate(largest):
            if axis not in varying_axes and length > 0:
                shape[axis] = length
        return tuple(shape)

    last = len(largest) - 1
    if last > 0 and last not in ragged_axes and 0 < largest[last] <= MAX_CHANNELS:
        shape[last] = largest[last]
    return tuple(shape)
