"""Slices, and reading or writing by indices."""

from typing import Any

import numpy as np
import tensorflow as tf

from anybatch._exact import Dim, rules
from anybatch.tensorflow._exact._walk import Computed, Known, Operation, Tensor, reads

_WHOLE = slice(None, None, 1)


def _parts(operation: Operation, index: int) -> list[Any]:
    """The elements of an input. In `x[:, i]` it is packed from a constant and a computed `i`."""
    if isinstance(operation.inputs[index], Known):
        return operation.lengths(index)
    source = operation.op.inputs[index].op
    if source.type != "Pack":
        return _coordinates(operation, operation.tensor(index))
    items = [operation.walk.items[tensor.name] for tensor in source.inputs]
    return [item.lengths()[0] if isinstance(item, Known) else item for item in items]


def _entries(operation: Operation, rank: int) -> list[Any]:
    """The index of a strided slice, with an entry for each axis."""
    masks = {}
    for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis"):
        masks[name] = operation.attribute(f"{name}_mask")
    entries: list[Any] = []
    for place, (begin, end, step) in enumerate(
        zip(_parts(operation, 1), _parts(operation, 2), operation.integers(3))
    ):
        flags = {name for name, mask in masks.items() if mask >> place & 1}
        if "ellipsis" in flags:
            entries.append(...)
        elif "new_axis" in flags:
            entries.append(None)
        elif "shrink_axis" in flags:
            entries.append(begin)
        else:
            entry = slice(None if "begin" in flags else begin, None if "end" in flags else end, step)
            operation.require(not isinstance(entry.start, Computed) and not isinstance(entry.stop, Computed))
            entries.append(entry)
    if ... not in entries:
        entries.append(...)
    at = entries.index(...)
    named = sum(entry is not None for entry in entries) - 1
    return [*entries[:at], *[_WHOLE] * (rank - named), *entries[at + 1 :]]


@reads("StridedSlice")
def strided_slice(operation: Operation) -> Computed:
    builder, x = operation.builder, operation.tensor(0)
    entries = []
    axis = 0
    for entry in _entries(operation, x.rank):
        if isinstance(entry, Computed):
            x = builder.apply(rules.lookup, x, [axis], [entry])
            continue
        if isinstance(entry, slice) and entry.step < 0:
            # Element i is element -1 - i of the flipped axis, whichever end i counts from.
            x = builder.apply(rules.flip, x, [axis])
            start, stop = (None if at is None else -1 - at for at in (entry.start, entry.stop))
            entry = slice(start, stop, -entry.step)
        entries.append(entry)
        axis += entry is not None
    return builder.apply(rules.read_slice, x, entries)


@reads("TensorStridedSliceUpdate")
def update_slice(operation: Operation) -> Computed:
    x = operation.tensor(0)
    entries = _entries(operation, x.rank)
    operation.require(not any(isinstance(entry, Computed) for entry in entries))
    return operation.builder.apply(rules.write_slice, x, entries, operation.tensor(4))


@reads("Slice")
def plain_slice(operation: Operation) -> Computed:
    x = operation.tensor(0)
    for axis, (start, length) in enumerate(zip(operation.lengths(1), operation.lengths(2))):
        operation.require(operation.at_least(start, 0))
        if length == -1:
            length = x.shape[axis] - start
        if (start, length) != (0, x.shape[axis]):
            x = operation.builder.apply(rules.narrow, x, axis, start, length)
    return x


def _places_before(operation: Operation, x: Computed, count: int, rank: int) -> list[Computed]:
    """0, 1, 2 ... along each of the first axes of `x`, to broadcast against indices of this rank."""
    places = []
    for axis in range(count):
        line = operation.builder.apply(rules.arange, 0, x.shape[axis], 1, exact_up_to=None, dtype=tf.int32)
        shape: list[Dim] = [1] * rank
        shape[axis] = x.shape[axis]
        places.append(operation.reshape(line, shape))
    return places


def _gather_along(operation: Operation, x: Computed, index: Computed, axis: int, common: int) -> Computed:
    """`tf.gather`, where `x` and the index have their first `common` axes in common."""
    builder = operation.builder
    if x.shared and not axis and not common:
        return builder.apply(rules.embedding, index, x, function=_rows_of, dtype=x.dtype)
    index = builder.conform(index, [*x.shape[:common], *index.shape[common:]])
    indices = [*_places_before(operation, x, common, index.rank), index]
    picked = builder.apply(rules.lookup, x, [*range(common), axis], indices, wraps=False)
    if not common or axis == common:
        return picked
    between = range(index.rank, index.rank + axis - common)
    order = [*range(common), *between, *range(common, index.rank), *range(between.stop, picked.rank)]
    return builder.apply(rules.permute, picked, order)


def _rows_of(indices: Tensor, table: Tensor) -> Tensor:
    return tf.gather(table, indices)


@reads("GatherV2")
def gather(operation: Operation) -> Computed:
    x, index = operation.tensor(0), operation.tensor(1)
    common = operation.attribute("batch_dims")
    if common < 0:
        common += index.rank
    return _gather_along(operation, x, index, operation.axes(2, x.rank)[0], common)


def _coordinates(operation: Operation, index: Computed) -> list[Computed]:
    count = index.shape[-1]
    operation.require(isinstance(count, int) and count > 0)
    return operation.builder.apply_several(rules.unbind, [index.dtype] * count, index, index.rank - 1)  # type: ignore[operator]


@reads("GatherNd")
def gather_elements(operation: Operation) -> Computed:
    indices = _coordinates(operation, operation.tensor(1))
    return operation.builder.apply(
        rules.lookup, operation.tensor(0), range(len(indices)), indices, wraps=False
    )


@reads("OneHot")
def one_hot(operation: Operation) -> Computed:
    builder, index = operation.builder, operation.tensor(0)
    (depth,) = operation.lengths(1)
    classes = builder.apply(rules.arange, 0, depth, 1, exact_up_to=None, dtype=tf.int32)

    def choose(index: Tensor, classes: Tensor, on: Tensor, off: Tensor) -> Tensor:
        return tf.where(tf.cast(index, tf.int64) == tf.cast(classes, tf.int64), on, off)

    operands = [builder.apply(rules.unsqueeze, index, index.rank), classes, *operation.inputs[2:]]
    result = builder.pointwise("where", choose, operands, operation.dtype)
    order = list(range(index.rank))
    order.insert(operation.attribute("axis") % result.rank, index.rank)
    return result if order == sorted(order) else builder.apply(rules.permute, result, order)


@reads("ReverseSequence")
def reverse_sequences(operation: Operation) -> Computed:
    builder, x, lengths = operation.builder, operation.tensor(0), operation.tensor(1)
    first = [operation.attribute(name) % x.rank for name in ("batch_dim", "seq_dim")]
    order = first + [axis for axis in range(x.rank) if axis not in first]
    x = builder.apply(rules.permute, x, order)
    places = builder.apply(rules.arange, 0, x.shape[1], 1, exact_up_to=None, dtype=tf.int32)

    def source(places: Tensor, lengths: Tensor) -> Tensor:
        lengths = tf.cast(lengths, tf.int32)
        return tf.where(places < lengths, lengths - 1 - places, places)

    index = builder.pointwise("where", source, [places, builder.apply(rules.unsqueeze, lengths, 1)])
    return builder.apply(rules.permute, _gather_along(operation, x, index, 1, 1), np.argsort(order).tolist())
