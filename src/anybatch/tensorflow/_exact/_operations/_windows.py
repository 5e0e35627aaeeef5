"""Convolution and pooling. TensorFlow's own kernel runs on the whole batch."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from anybatch._exact import Dim, Expr, rules, symbols_in
from anybatch.tensorflow._exact._arrays import ARRAYS
from anybatch.tensorflow._exact._replay import Replay
from anybatch.tensorflow._exact._walk import Computed, Operation, Tensor, reads

Sides = Sequence[tuple[int, int]]

_FEWEST_SAFE_CHANNELS = 16


def _layout(operation: Operation, rank: int) -> tuple[range, int]:
    """The spatial axes, and that of the channels."""
    if operation.attribute("data_format", "NHWC").startswith("NC"):
        return range(2, rank), 1
    return range(1, rank - 1), rank - 1


def _sliding(operation: Operation, shape: Sequence[Dim], sizes: Sequence[Dim]) -> dict[int, rules.Window]:
    """The windows of these sizes, which are before dilation, along the spatial axes of this shape."""
    axes, _ = _layout(operation, len(shape))
    strides, padding = operation.attribute("strides"), operation.attribute("padding")
    dilations = operation.attribute("dilations") or operation.attribute("rates") or [1] * len(shape)
    operation.require(all(stride == 1 for axis, stride in enumerate(strides) if axis not in axes))
    sliding = {}
    for axis, size in zip(axes, sizes):
        assert isinstance(size, int)
        extent = (size - 1) * dilations[axis] + 1
        if padding == "SAME":
            sliding[axis] = rules.Window.same(shape[axis], extent, strides[axis])
        elif padding == "EXPLICIT":
            sides = operation.attribute("explicit_paddings")[2 * axis : 2 * axis + 2]
            sliding[axis] = rules.Window(extent, strides[axis], *sides)
        else:
            sliding[axis] = rules.Window(extent, strides[axis])
    return sliding


def _overruns_a_buffer(operation: Operation, weight: Computed) -> bool:
    """On a CPU, oneDNN's gradient for the weights of a strided 1x1 convolution of few channels corrupts the heap.

    That depends on the lengths, so a padded batch could meet it though no sample does.
    """
    *sizes, channels, _ = weight.shape
    is_strided = operation.op.type.startswith("Conv") and max(operation.attribute("strides")) > 1
    return is_strided and set(sizes) == {1} and isinstance(channels, int) and channels < _FEWEST_SAFE_CHANNELS


def _slide(
    operation: Operation,
    x: Computed,
    sliding: dict[int, rules.Window],
    *weights: Computed,
    channels: "Dim | None" = None,
    fill: float = 0,
    pads_itself: bool = True,
) -> Computed:
    """Without `pads_itself`, the operation never sees its own padding, but zeros in its place."""
    # Keras has XLA compile the convolutions that a CPU has no other kernel for.
    is_grouped = operation.op.type.startswith("Conv") and x.shape[-1] != weights[0].shape[-2]
    needs_xla = is_grouped or _layout(operation, x.rank)[1] != x.rank - 1
    replay = Replay(operation.op, compiled=operation.walk.compiled and needs_xla)
    own_sides = [(window.before, window.after) for window in sliding.values()]
    unpadded: dict[str, Any] = {"padding": "VALID"}
    if "explicit_paddings" in replay.attributes:
        unpadded["explicit_paddings"] = []

    skips = bool(weights) and _overruns_a_buffer(operation, weights[0])

    def run(batch: Tensor, sides: Sides, *weights: Tensor) -> Tensor:
        if pads_itself and list(sides) == own_sides and not skips:
            return replay.one(batch, *weights)
        if any(map(any, sides)):
            by_axis = dict(zip(sliding, sides))
            batch = ARRAYS.pad(batch, [by_axis.get(axis, (0, 0)) for axis in range(len(batch.shape))], fill)
        if skips:
            kept = tuple(slice(None, None, stride) for stride in replay.attributes["strides"])
            return replay.one(batch[kept], *weights, **unpadded, strides=[1] * len(kept))
        return replay.one(batch, *weights, **unpadded)

    lengths = {} if channels is None else {_layout(operation, x.rank)[1]: channels}
    return operation.builder.apply(
        rules.windows, x, sliding, *weights, fill=fill, lengths=lengths, function=run
    )


def _with_constant_channels(operation: Operation, x: Computed, expected: "Dim | None" = None) -> Computed:
    shape, (_, axis) = list(x.shape), _layout(operation, x.rank)
    if isinstance(shape[axis], Expr):
        # A convolution in groups has more channels than its weights say, so a real example is the better guide.
        if expected is None or operation.walk.made_up.isdisjoint(symbols_in([shape[axis]])):
            shape[axis] = operation.builder.guards.example(shape[axis])
        else:
            shape[axis] = expected
    return operation.builder.conform(x, shape)


@reads("Conv2D Conv3D DepthwiseConv2dNative")
def convolution(operation: Operation) -> Computed:
    weight = operation.tensor(1)
    operation.require(weight.shared)
    *sizes, inputs, outputs = weight.shape
    x = _with_constant_channels(operation, operation.tensor(0), inputs)
    if operation.op.type == "DepthwiseConv2dNative":
        outputs *= inputs
    return _slide(operation, x, _sliding(operation, x.shape, sizes), weight, channels=outputs)


@reads("ExtractImagePatches")
def patches(operation: Operation) -> Computed:
    x = _with_constant_channels(operation, operation.tensor(0))
    sizes = operation.attribute("ksizes")[1:3]
    return _slide(operation, x, _sliding(operation, x.shape, sizes), channels=math.prod(sizes) * x.shape[3])


@reads("MaxPool MaxPool3D AvgPool AvgPool3D")
def pool(operation: Operation) -> Computed:
    builder, x = operation.builder, operation.tensor(0)
    axes, channels = _layout(operation, x.rank)
    sizes = operation.attribute("ksize")
    operation.require(sizes[0] == sizes[channels] == 1 and x.category == "float")
    sliding = _sliding(operation, x.shape, [sizes[axis] for axis in axes])
    if all((window.before, window.after) == (0, 0) for window in sliding.values()):
        return _slide(operation, x, sliding)
    if operation.op.type.startswith("Max"):
        return _slide(operation, x, sliding, fill=-math.inf)
    # TensorFlow leaves its padding out of an average, so each window is divided by the share of it that is real.
    shape = [1 if axis == channels else length for axis, length in enumerate(x.shape)]
    ones = builder.apply(rules.full, shape, 1, dtype=x.dtype)
    parts = [_slide(operation, part, sliding, pads_itself=False) for part in (x, ones)]
    return builder.pointwise("div", tf.divide, parts)


@reads("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput")
def transposed_convolution(operation: Operation) -> Computed:
    """It is told the shape of its result, and undoes the windows that a convolution of that shape would have."""
    builder, wanted, weight = operation.builder, operation.lengths(0), operation.tensor(1)
    operation.require(weight.shared and len(wanted) == weight.rank)
    x = _with_constant_channels(operation, operation.tensor(2), weight.shape[-1])
    _, channels = _layout(operation, x.rank)
    operation.require_equal(wanted[0], x.shape[0])
    operation.require(isinstance(wanted[channels], int))
    forward = _sliding(operation, wanted, weight.shape[:-2])
    exact, whole = {}, {}
    for axis, window in forward.items():
        count = (wanted[axis] + window.before + window.after - window.size) // window.stride + 1
        operation.require_equal(count, x.shape[axis])
        reach = window.size - 1
        after = wanted[axis] + window.before - (x.shape[axis] - 1) * window.stride - 1
        exact[axis] = rules.Window(window.size, 1, reach - window.before, after, window.stride)
        whole[axis] = rules.Window(window.size, 1, reach, reach + window.stride - 1, window.stride)
    # Where samples differ in how much is cut off, nothing is cut until afterwards.
    is_alike = not any(isinstance(side, Expr) for window in exact.values() for side in window[2:4])
    replay = Replay(operation.op)
    changed: dict[str, Any] = {} if is_alike else {"padding": "VALID"}
    if not is_alike and "explicit_paddings" in replay.attributes:
        changed["explicit_paddings"] = []
    widens = _overruns_a_buffer(operation, weight) and wanted[channels] == weight.shape[-2]

    def run(batch: Tensor, sides: Sides, weight: Tensor) -> Tensor:
        shape = ARRAYS.shape(batch)
        shape[channels] = wanted[channels]
        for (axis, window), (before, after) in zip(forward.items(), sides):
            shape[axis] = (shape[axis] - 1) * window.stride + before + after - window.size + 2
        if not widens:
            return replay.one(tf.stack(shape), weight, batch, **changed)
        count, shape[channels] = shape[channels], _FEWEST_SAFE_CHANNELS
        added = [(0, 0)] * (len(shape) - 2) + [(0, _FEWEST_SAFE_CHANNELS - count), (0, 0)]
        wide = replay.one(tf.stack(shape), ARRAYS.pad(weight, added, 0), batch, **changed)
        return ARRAYS.narrow(wide, channels, 0, count)

    sliding = exact if is_alike else whole
    result = builder.apply(
        rules.windows, x, sliding, weight, lengths={channels: wanted[channels]}, function=run
    )
    if not is_alike:
        for axis, window in forward.items():
            result = builder.apply(rules.narrow, result, axis, window.before, wanted[axis])
    return result
