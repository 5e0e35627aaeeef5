"""Slices, and reading or writing by indices."""

from typing import Any

import numpy as np
import tensorflow as tf

from anybatch._exact import Dim, rules
from anybatch.tensorflow._exact._walk import Computed, GraphOp, Known, Tensor, reads

_WHOLE = slice(None, None, 1)
_MASKS = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")


def _index_elements(operation: GraphOp, index: int) -> list[Any]:
    """The elements of an input. In `x[:, i]` it is packed from a constant and a computed `i`."""
    if isinstance(operation.inputs[index], Known):
        return operation.lengths(index)
    source = operation.op.inputs[index].op
    if source.type != "Pack":
        return _coordinates(operation, operation.tensor(index))
    items = [operation.walk.items[tensor.name] for tensor in source.inputs]
    return [item.lengths()[0] if isinstance(item, Known) else item for item in items]


def _slice_index(operation: GraphOp, rank: int) -> list[Any]:
    """The index of a strided slice, with an entry for each axis."""
    begins = _index_elements(operation, 1)
    ends = _index_elements(operation, 2)
    entries: list[Any] = []
    for position, (begin, end, step) in enumerate(zip(begins, ends, operation.integers(3))):
        # Each mask has a bit for each entry.
        flags = {name for name in _MASKS if (operation.attribute(f"{name}_mask") >> position) & 1}
        if "ellipsis" in flags:
            entries.append(...)
        elif "new_axis" in flags:
            entries.append(None)
        elif "shrink_axis" in flags:
            entries.append(begin)
        else:
            start = None if "begin" in flags else begin
            stop = None if "end" in flags else end
            operation.require(not isinstance(start, Computed) and not isinstance(stop, Computed))
            entries.append(slice(start, stop, step))
    if ... not in entries:
        entries.append(...)
    ellipsis = entries.index(...)
    indexed_axes = len(entries) - entries.count(None) - 1
    return [*entries[:ellipsis], *[_WHOLE] * (rank - indexed_axes), *entries[ellipsis + 1 :]]


@reads("StridedSlice")
def strided_slice(operation: GraphOp) -> Computed:
    builder = operation.builder
    x = operation.tensor(0)
    entries = []
    axis = 0
    for entry in _slice_index(operation, x.rank):
        if isinstance(entry, Computed):
            x = builder.apply(rules.lookup, x, [axis], [entry])
            continue
        if isinstance(entry, slice) and entry.step < 0:
            # Element i is element -1 - i of the flipped axis, whichever end i counts from.
            x = builder.apply(rules.flip, x, [axis])
            start = None if entry.start is None else -1 - entry.start
            stop = None if entry.stop is None else -1 - entry.stop
            entry = slice(start, stop, -entry.step)
        entries.append(entry)
        if entry is not None:
            axis += 1
    return builder.apply(rules.read_slice, x, entries)


@reads("TensorStridedSliceUpdate")
def update_slice(operation: GraphOp) -> Computed:
    x = operation.tensor(0)
    entries = _slice_index(operation, x.rank)
    operation.require(not any(isinstance(entry, Computed) for entry in entries))
    return operation.builder.apply(rules.write_slice, x, entries, operation.tensor(4))


@reads("Slice")
def plain_slice(operation: GraphOp) -> Computed:
    x = operation.tensor(0)
    for axis, (start, length) in enumerate(zip(operation.lengths(1), operation.lengths(2))):
        operation.require(operation.at_least(start, 0))
        if length == -1:
            length = x.shape[axis] - start
        if (start, length) != (0, x.shape[axis]):
            x = operation.builder.apply(rules.narrow, x, axis, start, length)
    return x


def _positions_along(operation: GraphOp, x: Computed, count: int, rank: int) -> list[Computed]:
    """0, 1, 2 ... along each of the first axes of `x`, to broadcast against indices of this rank."""
    positions = []
    for axis in range(count):
        line = operation.builder.apply(rules.arange, 0, x.shape[axis], 1, exact_up_to=None, dtype=tf.int32)
        shape: list[Dim] = [1] * rank
        shape[axis] = x.shape[axis]
        positions.append(operation.reshape(line, shape))
    return positions


def _gather_along(operation: GraphOp, x: Computed, index: Computed, axis: int, batch_dims: int) -> Computed:
    """`tf.gather`, where `x` and the index have their first `batch_dims` axes in common."""
    builder = operation.builder
    if x.shared and not axis and not batch_dims:
        return builder.apply(rules.embedding, index, x, function=_rows_of, dtype=x.dtype)
    index = builder.conform(index, [*x.shape[:batch_dims], *index.shape[batch_dims:]])
    indices = [*_positions_along(operation, x, batch_dims, index.rank), index]
    picked = builder.apply(rules.lookup, x, [*range(batch_dims), axis], indices, wraps=False)
    if not batch_dims or axis == batch_dims:
        return picked
    # The lookup puts the index's axes first, and `tf.gather` puts them where the indexed axis was.
    between = range(index.rank, index.rank + axis - batch_dims)
    order = [*range(batch_dims), *between, *range(batch_dims, index.rank), *range(between.stop, picked.rank)]
    return builder.apply(rules.permute, picked, order)


def _rows_of(indices: Tensor, table: Tensor) -> Tensor:
    return tf.gather(table, indices)


@reads("GatherV2")
def gather(operation: GraphOp) -> Computed:
    x = operation.tensor(0)
    index = operation.tensor(1)
    batch_dims = operation.attribute("batch_dims")
    if batch_dims < 0:
        batch_dims += index.rank
    return _gather_along(operation, x, index, operation.axes(2, x.rank)[0], batch_dims)


def _coordinates(operation: GraphOp, index: Computed) -> list[Computed]:
    count = index.shape[-1]
    operation.require(isinstance(count, int) and count > 0)
    return operation.builder.apply_several(rules.unbind, [index.dtype] * count, index, index.rank - 1)  # type: ignore[operator]


@reads("GatherNd")
def gather_elements(operation: GraphOp) -> Computed:
    indices = _coordinates(operation, operation.tensor(1))
    return operation.builder.apply(
        rules.lookup, operation.tensor(0), range(len(indices)), indices, wraps=False
    )


@reads("OneHot")
def one_hot(operation: GraphOp) -> Computed:
    builder = operation.builder
    index = operation.tensor(0)
    (depth,) = operation.lengths(1)
    classes = builder.apply(rules.arange, 0, depth, 1, exact_up_to=None, dtype=tf.int32)

    def choose(index: Tensor, classes: Tensor, on: Tensor, off: Tensor) -> Tensor:
        return tf.where(tf.cast(index, tf.int64) == tf.cast(classes, tf.int64), on, off)

    operands = [builder.apply(rules.unsqueeze, index, index.rank), classes, *operation.inputs[2:]]
    result = builder.pointwise("where", choose, operands, operation.dtype)
    order = list(range(index.rank))
    order.insert(operation.attribute("axis") % result.rank, index.rank)
    if order == sorted(order):
        return result
    return builder.apply(rules.permute, result, order)


@reads("ReverseSequence")
def reverse_sequences(operation: GraphOp) -> Computed:
    builder = operation.builder
    x = operation.tensor(0)
    lengths = operation.tensor(1)
    first = [operation.attribute(name) % x.rank for name in ("batch_dim", "seq_dim")]
    order = first + [axis for axis in range(x.rank) if axis not in first]
    x = builder.apply(rules.permute, x, order)
    positions = builder.apply(rules.arange, 0, x.shape[1], 1, exact_up_to=None, dtype=tf.int32)

    def source(positions: Tensor, lengths: Tensor) -> Tensor:
        lengths = tf.cast(lengths, tf.int32)
        return tf.where(positions < lengths, lengths - 1 - positions, positions)

    index = builder.pointwise("where", source, [positions, builder.apply(rules.unsqueeze, lengths, 1)])
    reversed_x = _gather_along(operation, x, index, axis=1, batch_dims=1)
    return builder.apply(rules.permute, reversed_x, np.argsort(order).tolist())
