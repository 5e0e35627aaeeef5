"""Constants, shapes, new tensors, and operations that rearrange axes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np
import tensorflow as tf

from anybatch._exact import BATCH, UNIT, Dim, Expr, is_float_size, product, respec, rules, traced
from anybatch.tensorflow._exact._folding import fold, is_knowable, known
from anybatch.tensorflow._exact._walk import (
    STRUCTURAL,
    Computed,
    GraphOp,
    Known,
    Operand,
    Tensor,
    reads,
    run_once,
    static_shape,
)


@reads("Const", STRUCTURAL)
def constant(operation: GraphOp) -> Operand:
    value = tf.make_ndarray(operation.attribute("value"))
    if is_knowable(operation.op.outputs[0].shape, operation.dtype):
        return known(value, operation.dtype)
    return operation.builder.constant(value, operation.dtype)


@reads("Identity Snapshot PlaceholderWithDefault", STRUCTURAL)
def identity(operation: GraphOp) -> object:
    operation.require_own_gradient()
    return operation.inputs[0]


@reads("EnsureShape")
def ensure_shape(operation: GraphOp) -> Computed:
    """The walk holds every result to the shape that TensorFlow has inferred."""
    return operation.tensor(0)


def shape_in_graph(x: Operand, tensor: Tensor) -> list[Dim]:
    """An axis that has a length in the graph does not hold the samples, though it may have the length 1."""
    numbers = traced.shape_numbers(x)
    for axis, length in enumerate(static_shape(tensor)):
        if length is not None:
            numbers[axis] = length
    return numbers


@reads("Shape ShapeN", STRUCTURAL)
def shape(operation: GraphOp) -> list[Known]:
    pairs = zip(operation.inputs, operation.op.inputs)
    return [Known(shape_in_graph(x, tensor), operation.dtype) for x, tensor in pairs]


@reads("Size", STRUCTURAL)
def size(operation: GraphOp) -> Known:
    return Known(product(shape_in_graph(operation.inputs[0], operation.op.inputs[0])), operation.dtype)


@reads("Rank", STRUCTURAL)
def rank(operation: GraphOp) -> Known:
    return Known(operation.inputs[0].rank, operation.dtype)


@reads("BroadcastArgs")
def broadcast_shapes(operation: GraphOp) -> Known:
    first = operation.known(0).numbers.tolist()
    second = operation.known(1).numbers.tolist()
    aligned = list(zip_longest(first[::-1], second[::-1], fillvalue=1))
    lengths = []
    for a, b in reversed(aligned):
        if a != 1 and b != 1:
            operation.require_equal(traced.for_one_sample(a), traced.for_one_sample(b))
        lengths.append(b if a == 1 else a)
    return Known(lengths, operation.dtype)


@reads("Fill")
def fill(operation: GraphOp) -> Computed:
    value = operation.inputs[1]
    if isinstance(value, Known):
        (number,) = value.lengths()
        return operation.builder.apply(rules.full, operation.lengths(0), number, dtype=operation.dtype)
    return operation.builder.apply(rules.expand, value, operation.lengths(0))


@reads("ZerosLike OnesLike", STRUCTURAL)
def fill_like(operation: GraphOp) -> Operand:
    """Only the shape is read, so a sum of such a tensor may serve as a count."""
    x = operation.inputs[0]
    number = 1 if operation.op.type == "OnesLike" else 0
    if isinstance(x, Known):
        return known(np.full(x.shape, number), x.dtype)
    operation.require(isinstance(x, Computed))
    if x.shared:
        return run_once(operation)[0]
    result = operation.builder.apply(rules.full, x.shape, number, dtype=x.dtype)
    return replace(result, holds_batch=x.holds_batch, source=traced.Dependency.SIZES)


@reads("Range", STRUCTURAL)
def range_of_numbers(operation: GraphOp) -> Operand | Sequence[Operand]:
    builder = operation.builder
    dtype = operation.dtype
    if all(x.shared for x in operation.inputs):
        folded = None
        if all(isinstance(x, Known) for x in operation.inputs):
            folded = fold(operation.op, operation.inputs)
        return folded or run_once(operation)
    numbers: list[Any] = [operation.lengths(index)[0] for index in range(3)]
    for index, number in enumerate(numbers):
        if isinstance(number, float) and number.is_integer():
            numbers[index] = int(number)
    operation.require(not any(map(is_float_size, numbers)))
    integers = builder.apply(rules.arange, *numbers, exact_up_to=None, dtype=tf.int32)
    if dtype == tf.int32:
        return integers
    return builder.pointwise("cast", lambda x: tf.cast(x, dtype), [integers], dtype)


@reads("Reshape")
def reshape(operation: GraphOp) -> Computed:
    """An axis that has a length in the graph does not hold the samples, as the first of `[1, b * t, c]` does not."""
    result = operation.reshape(operation.inputs[0], operation.lengths(1))
    static = operation.op.outputs[0].shape
    if not static.rank:
        return result
    shape = list(result.shape)
    for axis, length in enumerate(static):
        if shape[axis] is BATCH and length is not None:
            shape[axis] = 1 if axis else UNIT
    holds_batch = result.holds_batch and static[0] is None
    return replace(result, spec=respec(result.spec, shape=shape), holds_batch=holds_batch)


@reads("Transpose")
def transpose(operation: GraphOp) -> Computed:
    x = operation.tensor(0)
    order = operation.axes(1, x.rank)
    if order == sorted(order):
        return x
    return operation.builder.apply(rules.permute, x, order)


@reads("ExpandDims")
def expand_dims(operation: GraphOp) -> Computed:
    x = operation.tensor(0)
    return operation.builder.apply(rules.unsqueeze, x, *operation.axes(1, x.rank + 1))


@reads("Squeeze")
def squeeze(operation: GraphOp) -> Computed:
    x = operation.tensor(0)
    axes = [axis % x.rank for axis in operation.attribute("squeeze_dims")]
    for axis in axes:
        operation.require_equal(x.shape[axis], 1)
    return operation.builder.apply(rules.squeeze, x, axes or range(x.rank))


@reads("BroadcastTo")
def broadcast(operation: GraphOp) -> Computed:
    return operation.builder.apply(rules.expand, operation.inputs[0], operation.lengths(1))


def _with_batch_first(result: Computed, source: Computed) -> Computed:
    """Say that the first axis of the result is made of that of the source, which may hold the samples."""
    holds = source.holds_batch or source.shape[0] is BATCH
    if holds and result.shape[0] is not BATCH:
        return replace(result, holds_batch=True)
    return result


@reads("Tile")
def tile(operation: GraphOp) -> Computed:
    x = operation.tensor(0)
    counts = operation.lengths(1)
    if not all(count == 1 or length == 1 for count, length in zip(counts, x.shape)):
        return _with_batch_first(operation.builder.apply(rules.tile, x, counts), x)
    # Only axes of length 1 are repeated, so this is a broadcast.
    shape = [length if count == 1 and count is not BATCH else count for count, length in zip(counts, x.shape)]
    return _with_batch_first(operation.builder.apply(rules.expand, x, shape), x)


@reads("ConcatV2")
def concatenate(operation: GraphOp) -> Computed:
    pieces = [operation.builder.tensor(x) for x in operation.inputs[:-1]]
    (axis,) = operation.axes(-1, pieces[0].rank)
    return _with_batch_first(operation.builder.apply(rules.concatenate, pieces, axis), pieces[0])


@reads("Pack")
def stack(operation: GraphOp) -> Computed:
    builder = operation.builder
    axis = operation.attribute("axis") % (operation.inputs[0].rank + 1)
    pieces = [builder.apply(rules.unsqueeze, x, axis) for x in operation.inputs]
    return builder.apply(rules.concatenate, pieces, axis)


def _with_length(operation: GraphOp, x: Computed, axis: int, length: int) -> Computed:
    return operation.builder.conform(x, [*x.shape[:axis], length, *x.shape[axis + 1 :]])


@reads("Unpack")
def unstack(operation: GraphOp) -> list[Computed]:
    x = operation.tensor(0)
    count = operation.attribute("num")
    axis = operation.attribute("axis") % x.rank
    x = _with_length(operation, x, axis, count)
    return operation.builder.apply_several(rules.unbind, [x.dtype] * count, x, axis)


def _split(operation: GraphOp, x: Computed, axis: int, lengths: list[Dim]) -> list[Computed]:
    builder = operation.builder
    operation.require_equal(sum(lengths), x.shape[axis])
    if not any(isinstance(length, Expr) for length in (x.shape[axis], *lengths)):
        return builder.apply_several(rules.split, [x.dtype] * len(lengths), x, axis, [*map(int, lengths)])  # type: ignore[arg-type]
    pieces = []
    start: Dim = 0
    for length in lengths:
        pieces.append(builder.apply(rules.narrow, x, axis, start, length))
        start += length
    return pieces


@reads("Split")
def split_evenly(operation: GraphOp) -> list[Computed]:
    x = operation.tensor(1)
    count = operation.attribute("num_split")
    (axis,) = operation.axes(0, x.rank)
    return _split(operation, x, axis, [x.shape[axis] // count] * count)


@reads("SplitV")
def split(operation: GraphOp) -> list[Computed]:
    x = operation.tensor(0)
    lengths = operation.lengths(1)
    (axis,) = operation.axes(2, x.rank)
    if -1 in lengths:
        # That piece takes the rest. The sum includes its -1.
        lengths[lengths.index(-1)] = x.shape[axis] - sum(lengths) - 1
    return _split(operation, x, axis, lengths)


@reads("Pad PadV2 MirrorPad")
def pad(operation: GraphOp) -> Computed:
    x = operation.tensor(0)
    amounts = operation.lengths(1)
    operation.require(all(operation.at_least(amount, 0) for amount in amounts))
    sides = dict(enumerate(zip(amounts[::2], amounts[1::2])))
    mode = operation.attribute("mode", "constant").lower()
    number: Any = 0
    if operation.op.type == "PadV2":
        (number,) = operation.lengths(2)
        operation.require(not isinstance(number, Expr))
    if mode == "symmetric":
        for axis, pair in sides.items():
            operation.require(all(operation.at_least(x.shape[axis], amount) for amount in pair))
    return operation.builder.apply(rules.pad, x, sides, mode, number)


@reads("ReverseV2")
def reverse(operation: GraphOp) -> Computed:
    x = operation.tensor(0)
    return operation.builder.apply(rules.flip, x, operation.axes(1, x.rank))


@reads("Roll")
def roll(operation: GraphOp) -> Computed:
    x = operation.tensor(0)
    return operation.builder.apply(rules.roll, x, operation.lengths(1), operation.axes(2, x.rank))


@reads("DepthToSpace SpaceToDepth")
def shuffle_pixels(operation: GraphOp) -> Computed:
    builder = operation.builder
    x = operation.tensor(0)
    block = operation.attribute("block_size")
    operation.require(operation.attribute("data_format") == "NHWC")
    rows, height, width, channels = x.shape
    if operation.op.type == "DepthToSpace":
        split_shape = [rows, height, width, block, block, channels // block**2]
        shape = [rows, height * block, width * block, channels // block**2]
    else:
        x = builder.conform(x, [rows, height // block * block, width // block * block, channels])
        split_shape = [rows, height // block, block, width // block, block, channels]
        shape = [rows, height // block, width // block, channels * block**2]
    swapped = builder.apply(rules.permute, operation.reshape(x, split_shape), [0, 1, 3, 2, 4, 5])
    return operation.reshape(swapped, shape)


@reads("SpaceToBatchND")
def space_to_batch(operation: GraphOp) -> Computed:
    """With `BatchToSpaceND`, this is how TensorFlow dilates a convolution or a pooling."""
    builder = operation.builder
    x = operation.tensor(0)
    blocks = operation.integers(1)
    amounts = operation.lengths(2)
    count = len(blocks)
    x = builder.apply(rules.pad, x, dict(enumerate(zip(amounts[::2], amounts[1::2]), start=1)), "constant")
    rows = x.shape[0]
    rest = x.shape[count + 1 :]
    coarse = [length // block for length, block in zip(x.shape[1:], blocks)]
    # [rows, h, w, c] is split into [rows, h / 2, 2, w / 2, 2, c], and the blocks' axes go in front.
    split_shape: list[Dim] = []
    for length, block in zip(coarse, blocks):
        split_shape += [length, block]
    block_axes = range(2, 2 * count + 1, 2)
    coarse_axes = range(1, 2 * count, 2)
    order = [*block_axes, 0, *coarse_axes, *range(2 * count + 1, x.rank + count)]
    moved = builder.apply(rules.permute, operation.reshape(x, [rows, *split_shape, *rest]), order)
    return _with_batch_first(operation.reshape(moved, [product(blocks) * rows, *coarse, *rest]), x)


@reads("BatchToSpaceND")
def batch_to_space(operation: GraphOp) -> Computed:
    builder = operation.builder
    x = operation.tensor(0)
    blocks = operation.integers(1)
    crops = operation.lengths(2)
    count = len(blocks)
    rows = x.shape[0] // product(blocks)
    if rows == 1 and x.holds_batch:
        rows = BATCH
    # [2, 2, rows, h, w, c] becomes [rows, h, 2, w, 2, c].
    order = [count]
    for axis in range(count):
        order += [count + 1 + axis, axis]
    order += range(2 * count + 1, x.rank + count)
    moved = builder.apply(rules.permute, operation.reshape(x, [*blocks, rows, *x.shape[1:]]), order)
    fine = [length * block for length, block in zip(x.shape[1:], blocks)]
    result = operation.reshape(moved, [rows, *fine, *x.shape[count + 1 :]])
    for axis, (length, before, after) in enumerate(zip(fine, crops[::2], crops[1::2]), start=1):
        result = builder.apply(rules.narrow, result, axis, before, length - before - after)
    return _with_batch_first(result, x)
