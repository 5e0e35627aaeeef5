"""Operations along axes: reductions, softmax, sorting, cross entropies and fused BatchNorm."""

from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from anybatch._exact import Dim, Expr, product, rules, traced
from anybatch.tensorflow._exact._arrays import ARRAYS
from anybatch.tensorflow._exact._operations._pointwise import along_axis
from anybatch.tensorflow._exact._operations._shapes import shape_in_graph
from anybatch.tensorflow._exact._raw_ops import RawOp
from anybatch.tensorflow._exact._walk import Computed, GraphOp, Known, Operand, Tensor, reads


@reads("Sum Mean Prod Max Min Any All")
def reduce(operation: GraphOp) -> Computed:
    x = operation.tensor(0)
    how = operation.op.type.lower()
    axes = sorted(set(operation.axes(1, x.rank)))
    if not axes:
        return x
    # TensorFlow's mean of integers is rounded towards zero.
    operation.require(how != "mean" or x.category != "int")
    return traced.reduce_axes(operation.builder, x, how, axes, keepdim=operation.attribute("keep_dims"))


@reads("EuclideanNorm")
def norm(operation: GraphOp) -> Computed:
    x = operation.tensor(0)
    operation.require(x.category == "float")
    axes = operation.axes(1, x.rank)
    keepdim = operation.attribute("keep_dims")
    return operation.builder.apply(rules.vector_norm, x, axes, order=2, keepdim=keepdim)


@reads("L2Loss")
def half_of_squares(operation: GraphOp) -> Computed:
    squares = operation.builder.pointwise("square", lambda x: x * x / 2, operation.inputs)
    return operation.builder.apply(rules.reduce, squares, None, how="sum", keepdim=False)


@reads("ArgMax ArgMin")
def extreme_index(operation: GraphOp) -> Computed:
    builder = operation.builder
    x = operation.tensor(0)
    dtype = operation.dtype
    options = {"largest": operation.op.type == "ArgMax", "keepdim": False, "dtype": tf.int32}
    index = builder.apply(rules.extremum_index, x, *operation.axes(1, x.rank), **options)
    return builder.pointwise("cast", lambda index: tf.cast(index, dtype), [index], dtype)


@reads("Softmax LogSoftmax")
def softmax(operation: GraphOp) -> Computed:
    return operation.builder.apply(rules.softmax, operation.tensor(0), -1, log=operation.op.type != "Softmax")


@reads("Cumsum Cumprod")
def running_total(operation: GraphOp) -> Computed:
    x = operation.tensor(0)
    neutral = 1 if operation.op.type == "Cumprod" else 0
    (axis,) = operation.axes(1, x.rank)
    return operation.builder.apply(
        rules.scan, x, axis, neutral=neutral, options={}, function=RawOp(operation.op).first
    )


@reads("TopKV2")
def top(operation: GraphOp) -> list[Computed]:
    x = operation.tensor(0)
    (count,) = operation.lengths(1)
    operation.require(operation.op.outputs[1].dtype == tf.int32)
    return operation.builder.apply_several(rules.top, [x.dtype, tf.int32], x, x.rank - 1, count, True, True)


def _run_on_flattened(
    operation: GraphOp,
    operands: Sequence[Computed],
    outer: int,
    shapes: Sequence[Sequence[Dim]],
    *args: object,
) -> list[Computed]:
    """Run the operation with the samples and the first `outer` axes of the operands as its one first axis."""
    raw_op = RawOp(operation.op)

    def run(tensors: list[Tensor], physical: list[list[traced.Length]], *shared: Tensor) -> list[Tensor]:
        flattened = [ARRAYS.reshape(x, [-1, *x.shape[outer + 1 :]]) for x in tensors]
        rows = ARRAYS.shape(tensors[0])[0]
        return [ARRAYS.reshape(x, [rows, *shape]) for x, shape in zip(raw_op(*flattened, *shared), physical)]

    dtypes = [tensor.dtype for tensor in operation.op.outputs]
    return operation.builder.apply_several(
        rules.each_position, dtypes, operands, outer, shapes, *args, function=run
    )


@reads("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
def cross_entropy(operation: GraphOp) -> list[Computed]:
    logits = operation.tensor(0)
    labels = operation.tensor(1)
    rows, classes = logits.shape
    if isinstance(classes, Expr):
        return [_over_ragged_classes(operation, logits, labels)]
    # The logits of tokens or pixels come flattened. As they were before, their elements need not move.
    source = operation.walk.reshape_sources.get(logits.number)
    if source is not None and source.shape[-1:] == (classes,):
        logits = source
        labels = operation.reshape(labels, [*logits.shape[:-1], *labels.shape[1:]])
    losses, gradients = _run_on_flattened(operation, [logits, labels], logits.rank - 1, [[], [classes]])
    return [operation.reshape(losses, [rows]), operation.reshape(gradients, [rows, classes])]


def _over_ragged_classes(operation: GraphOp, logits: Computed, labels: Computed) -> Computed:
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
def normalise_responses(operation: GraphOp) -> Computed:
    x = operation.tensor(0)
    raw_op = RawOp(operation.op)
    operation.require(not x.is_ragged(3) and operation.attribute("bias") > 0)
    return operation.builder.apply(rules.windows, x, {}, function=lambda batch, sides: raw_op.first(batch))


@reads("FFT IFFT RFFT IRFFT")
def fourier_transform(operation: GraphOp) -> list[Computed]:
    x = operation.tensor(0)
    length = operation.op.outputs[0].shape[-1] or x.shape[-1]
    operation.require(operation.op.outputs[0].shape[-1] or len(operation.inputs) == 1)
    return _run_on_flattened(operation, [x], x.rank - 1, [[length]], *operation.inputs[1:])


@reads("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def fused_batch_norm(operation: GraphOp) -> list[Computed]:
    """Keras 2 uses it for BatchNorm and, with positions in the place of channels, for LayerNorm."""
    builder = operation.builder
    x = operation.tensor(0)
    scale, offset, running_mean, running_variance = map(operation.tensor, range(1, 5))
    operation.require(not any(tensor.consumers() for tensor in operation.op.outputs[3:]))
    if not operation.attribute("is_training"):
        raw_op = RawOp(operation.op)
        statistics = scale, offset, running_mean, running_variance
        result = builder.apply(
            rules.windows, x, {}, *statistics, function=lambda x, _, *rest: raw_op.first(x, *rest)
        )
        return [result, running_mean, running_variance]
    return _batch_norm_in_training(operation, x, scale, offset, running_mean, running_variance)


def _batch_norm_in_training(
    operation: GraphOp,
    x: Computed,
    scale: Computed,
    offset: Computed,
    running_mean: Computed,
    running_variance: Computed,
) -> list[Computed]:
    """The fused kernel would count the padding, so this spells it out as arithmetic."""
    builder = operation.builder
    channel_axis = 1 if operation.attribute("data_format").startswith("NC") else x.rank - 1
    others = [axis for axis in range(x.rank) if axis != channel_axis]
    epsilon = operation.attribute("epsilon")
    dtype = x.dtype

    def for_channels(vector: Computed) -> Computed:
        return along_axis(operation, vector, channel_axis, x.rank)

    wide = builder.pointwise("cast", lambda x: tf.cast(x, scale.dtype), [x], scale.dtype)
    mean = traced.reduce_axes(builder, wide, "mean", others, keepdim=False)
    centred = builder.pointwise("sub", tf.subtract, [wide, for_channels(mean)])
    squares = builder.pointwise("square", tf.square, [centred])
    variance = traced.reduce_axes(builder, squares, "mean", others, keepdim=False)
    factor = builder.pointwise(
        "rsqrt", lambda variance, s: s * tf.math.rsqrt(variance + epsilon), [variance, scale]
    )
    operands = [centred, for_channels(factor), for_channels(offset)]
    result = builder.pointwise("mul", lambda x, a, b: tf.cast(x * a + b, dtype), operands, dtype)

    lengths = shape_in_graph(x, operation.op.inputs[0])
    count = Known(product(lengths[axis] for axis in others), scale.dtype)

    def bessel_correction(operands: list[Operand]) -> list[Computed]:
        return [builder.pointwise("mul", lambda variance, n: variance * n / tf.maximum(n - 1, 1), operands)]

    (unbiased,) = traced.read_operation(builder, builder.place, [variance, count], bessel_correction)
    update_rate = operation.attribute("exponential_avg_factor")
    updated = []
    for old, new in ((running_mean, mean), (running_variance, unbiased)):
        if update_rate != 1:
            new = builder.pointwise(
                "add", lambda old, new: old * (1 - update_rate) + new * update_rate, [old, new]
            )
        updated.append(replace(builder.tensor(new), pooled=mean.pooled))
    return [result, *updated]
