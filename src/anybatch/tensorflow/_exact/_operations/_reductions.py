"""Operations along axes: reductions, softmax, sorting, cross entropies and fused BatchNorm."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from anybatch._exact import Dim, Expr, product, rules, traced
from anybatch.tensorflow._exact._arrays import ARRAYS
from anybatch.tensorflow._exact._operations._pointwise import along_axis
from anybatch.tensorflow._exact._operations._shapes import shape_in_graph
from anybatch.tensorflow._exact._replay import Replay
from anybatch.tensorflow._exact._walk import Computed, Known, Operand, Operation, Tensor, reads


@reads("Sum Mean Prod Max Min Any All")
def reduce(operation: Operation) -> Computed:
    x, how = operation.tensor(0), operation.op.type.lower()
    axes = sorted(set(operation.axes(1, x.rank)))
    if not axes:
        return x
    # TensorFlow's mean of integers is rounded towards zero.
    operation.require(how != "mean" or x.category != "int")
    return traced.reduce_axes(operation.builder, x, how, axes, keepdim=operation.attribute("keep_dims"))


@reads("EuclideanNorm")
def norm(operation: Operation) -> Computed:
    x = operation.tensor(0)
    operation.require(x.category == "float")
    axes, keepdim = operation.axes(1, x.rank), operation.attribute("keep_dims")
    return operation.builder.apply(rules.vector_norm, x, axes, order=2, keepdim=keepdim)


@reads("L2Loss")
def half_of_squares(operation: Operation) -> Computed:
    squares = operation.builder.pointwise("square", lambda x: x * x / 2, operation.inputs)
    return operation.builder.apply(rules.reduce, squares, None, how="sum", keepdim=False)


@reads("ArgMax ArgMin")
def extreme_index(operation: Operation) -> Computed:
    builder, x, dtype = operation.builder, operation.tensor(0), operation.dtype
    options = {"largest": operation.op.type == "ArgMax", "keepdim": False, "dtype": tf.int32}
    index = builder.apply(rules.extremum_index, x, *operation.axes(1, x.rank), **options)
    return builder.pointwise("cast", lambda index: tf.cast(index, dtype), [index], dtype)


@reads("Softmax LogSoftmax")
def softmax(operation: Operation) -> Computed:
    return operation.builder.apply(rules.softmax, operation.tensor(0), -1, log=operation.op.type != "Softmax")


@reads("Cumsum Cumprod")
def running_total(operation: Operation) -> Computed:
    x = operation.tensor(0)
    neutral = int(operation.op.type == "Cumprod")
    (axis,) = operation.axes(1, x.rank)
    return operation.builder.apply(
        rules.scan, x, axis, neutral=neutral, options={}, function=Replay(operation.op).one
    )


@reads("TopKV2")
def top(operation: Operation) -> list[Computed]:
    x, (count,) = operation.tensor(0), operation.lengths(1)
    operation.require(operation.op.outputs[1].dtype == tf.int32)
    return operation.builder.apply_several(rules.top, [x.dtype, tf.int32], x, x.rank - 1, count, True, True)


def _on_lines(
    operation: Operation,
    operands: Sequence[Computed],
    outer: int,
    shapes: Sequence[Sequence[Dim]],
    *args: Any,
) -> list[Computed]:
    """Run the operation with the samples and the first `outer` axes of the operands as its one first axis."""
    replay = Replay(operation.op)

    def run(tensors: list[Tensor], physical: list[list[Any]], *shared: Tensor) -> list[Tensor]:
        lines = [ARRAYS.reshape(x, [-1, *x.shape[outer + 1 :]]) for x in tensors]
        rows = ARRAYS.shape(tensors[0])[0]
        return [ARRAYS.reshape(x, [rows, *shape]) for x, shape in zip(replay(*lines, *shared), physical)]

    dtypes = [tensor.dtype for tensor in operation.op.outputs]
    return operation.builder.apply_several(
        rules.each_position, dtypes, operands, outer, shapes, *args, function=run
    )


@reads("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
def cross_entropy(operation: Operation) -> list[Computed]:
    logits, labels = operation.tensor(0), operation.tensor(1)
    rows, classes = logits.shape
    if isinstance(classes, Expr):
        return [_over_ragged_classes(operation, logits, labels)]
    # The logits of tokens or pixels come flattened. As they were before, their elements need not move.
    source = operation.walk.unreshaped.get(logits.number)
    if source is not None and source.shape[-1:] == (classes,):
        logits = source
        labels = operation.reshape(labels, [*logits.shape[:-1], *labels.shape[1:]])
    losses, gradients = _on_lines(operation, [logits, labels], logits.rank - 1, [[], [classes]])
    return [operation.reshape(losses, [rows]), operation.reshape(gradients, [rows, classes])]


def _over_ragged_classes(operation: Operation, logits: Computed, labels: Computed) -> Computed:
    """As where a model points at one of a sample's tokens."""
    builder = operation.builder
    operation.require(not operation.op.outputs[1].consumers())
    logarithms = builder.apply(rules.softmax, logits, 1, log=True)
    if labels.rank == 1:
        terms = builder.apply(rules.gather, logarithms, 1, builder.apply(rules.unsqueeze, labels, 1))
    else:
        terms = builder.pointwise("mul", tf.multiply, [logarithms, labels])
    total = builder.apply(rules.reduce, terms, [1], how="sum", keepdim=False)
    return builder.pointwise("neg", tf.negative, [total])


@reads("LRN")
def normalise_responses(operation: Operation) -> Computed:
    x, replay = operation.tensor(0), Replay(operation.op)
    operation.require(not x.is_ragged(3) and operation.attribute("bias") > 0)
    return operation.builder.apply(rules.windows, x, {}, function=lambda batch, sides: replay.one(batch))


@reads("FFT IFFT RFFT IRFFT")
def fourier_transform(operation: Operation) -> list[Computed]:
    x = operation.tensor(0)
    length = operation.op.outputs[0].shape[-1] or x.shape[-1]
    operation.require(operation.op.outputs[0].shape[-1] or len(operation.inputs) == 1)
    return _on_lines(operation, [x], x.rank - 1, [[length]], *operation.inputs[1:])


@reads("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def fused_batch_norm(operation: Operation) -> list[Computed]:
    """Keras 2 uses it for BatchNorm and, with positions in the place of channels, for LayerNorm."""
    builder, x = operation.builder, operation.tensor(0)
    scale, offset, running_mean, running_variance = map(operation.tensor, range(1, 5))
    operation.require(not any(tensor.consumers() for tensor in operation.op.outputs[3:]))
    if not operation.attribute("is_training"):
        replay = Replay(operation.op)
        statistics = scale, offset, running_mean, running_variance
        result = builder.apply(
            rules.windows, x, {}, *statistics, function=lambda x, _, *rest: replay.one(x, *rest)
        )
        return [result, running_mean, running_variance]

    channels = 1 if operation.attribute("data_format").startswith("NC") else x.rank - 1
    others = [axis for axis in range(x.rank) if axis != channels]
    epsilon, dtype = operation.attribute("epsilon"), x.dtype

    def for_channels(vector: Computed) -> Computed:
        return along_axis(operation, vector, channels, x.rank)

    wide = builder.pointwise("cast", lambda x: tf.cast(x, scale.dtype), [x], scale.dtype)
    mean = traced.reduce_axes(builder, wide, "mean", others, keepdim=False)
    centred = builder.pointwise("sub", tf.subtract, [wide, for_channels(mean)])
    variance = traced.reduce_axes(
        builder, builder.pointwise("square", tf.square, [centred]), "mean", others, keepdim=False
    )
    factor = builder.pointwise(
        "rsqrt", lambda spread, s: s * tf.math.rsqrt(spread + epsilon), [variance, scale]
    )
    operands = [centred, for_channels(factor), for_channels(offset)]
    result = builder.pointwise("mul", lambda x, a, b: tf.cast(x * a + b, dtype), operands, dtype)

    lengths = shape_in_graph(x, operation.op.inputs[0])
    count = Known(product(lengths[axis] for axis in others), scale.dtype)

    def without_bias(operands: list[Operand]) -> list[Computed]:
        return [builder.pointwise("mul", lambda spread, n: spread * n / tf.maximum(n - 1, 1), operands)]

    (unbiased,) = traced.read_operation(builder, builder.place, [variance, count], without_bias)
    share = operation.attribute("exponential_avg_factor")
    moved = []
    for old, new in ((running_mean, mean), (running_variance, unbiased)):
        if share != 1:
            new = builder.pointwise("add", lambda old, new: old * (1 - share) + new * share, [old, new])
        moved.append(replace(builder.tensor(new), pooled=mean.pooled))
    return [result, *moved]
