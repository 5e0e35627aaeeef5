"""Convolution and pooling. TensorFlow's own kernel runs on the whole batch."""

from __future__ import annotations

import math
from collections.abc import Sequence

import tensorflow as tf

from anybatch._exact import Dim, Expr, rules, symbols_in
from anybatch.tensorflow._exact._arrays import ARRAYS
from anybatch.tensorflow._exact._raw_ops import RawOp
from anybatch.tensorflow._exact._walk import Computed, GraphOp, Tensor, reads

Sides = Sequence[tuple[int, int]]

_FEWEST_SAFE_CHANNELS = 16


def _axes_of(operation: GraphOp, rank: int) -> tuple[range, int]:
    """The spatial axes, and that of the channels."""
    if operation.attribute("data_format", "NHWC").startswith("NC"):
        return range(2, rank), 1
    return range(1, rank - 1), rank - 1


def _windows_of(
    operation: GraphOp, shape: Sequence[Dim], sizes: Sequence[Dim]
) -> dict[int, rules.SlidingWindow]:
    """The windows of these sizes, which are before dilation, along the spatial axes of this shape."""
    axes, _ = _axes_of(operation, len(shape))
    strides = operation.attribute("strides")
    padding = operation.attribute("padding")
    dilations = operation.attribute("dilations") or operation.attribute("rates") or [1] * len(shape)
    operation.require(all(stride == 1 for axis, stride in enumerate(strides) if axis not in axes))
    windows = {}
    for axis, size in zip(axes, sizes):
        assert isinstance(size, int)
        extent = (size - 1) * dilations[axis] + 1
        if padding == "SAME":
            windows[axis] = rules.SlidingWindow.same(shape[axis], extent, strides[axis])
        elif padding == "EXPLICIT":
            sides = operation.attribute("explicit_paddings")[2 * axis : 2 * axis + 2]
            windows[axis] = rules.SlidingWindow(extent, strides[axis], *sides)
        else:
            windows[axis] = rules.SlidingWindow(extent, strides[axis])
    return windows


def _has_unsafe_gradient(operation: GraphOp, weight: Computed) -> bool:
    """On a CPU, oneDNN's gradient for the weights of a strided 1x1 convolution of few channels corrupts the heap.

    That depends on the lengths, so a padded batch could meet it though no sample does.
    """
    *sizes, channels, _ = weight.shape
    is_strided = operation.op.type.startswith("Conv") and max(operation.attribute("strides")) > 1
    return is_strided and set(sizes) == {1} and isinstance(channels, int) and channels < _FEWEST_SAFE_CHANNELS


def _without_padding(raw_op: RawOp) -> dict[str, object]:
    """The attributes that turn an operation's own padding off."""
    if "explicit_paddings" in raw_op.attributes:
        return {"padding": "VALID", "explicit_paddings": []}
    return {"padding": "VALID"}


def _apply_windows(
    operation: GraphOp,
    x: Computed,
    windows: dict[int, rules.SlidingWindow],
    *weights: Computed,
    channels: Dim | None = None,
    fill: float = 0,
    pads_itself: bool = True,
) -> Computed:
    """Without `pads_itself`, the operation never sees its own padding, but zeros in its place."""
    _, channel_axis = _axes_of(operation, x.rank)
    # Keras has XLA compile the convolutions that a CPU has no other kernel for.
    is_grouped = operation.op.type.startswith("Conv") and x.shape[-1] != weights[0].shape[-2]
    needs_xla = is_grouped or channel_axis != x.rank - 1
    raw_op = RawOp(operation.op, compiled=operation.walk.compiled and needs_xla)
    own_sides = [(window.before, window.after) for window in windows.values()]
    unpadded = _without_padding(raw_op)
    subsamples_first = bool(weights) and _has_unsafe_gradient(operation, weights[0])

    def run(batch: Tensor, sides: Sides, *weights: Tensor) -> Tensor:
        if pads_itself and list(sides) == own_sides and not subsamples_first:
            return raw_op.first(batch, *weights)
        if any(map(any, sides)):
            by_axis = dict(zip(windows, sides))
            batch = ARRAYS.pad(batch, [by_axis.get(axis, (0, 0)) for axis in range(len(batch.shape))], fill)
        if subsamples_first:
            kept = tuple(slice(None, None, stride) for stride in raw_op.attributes["strides"])
            return raw_op.first(batch[kept], *weights, **unpadded, strides=[1] * len(kept))
        return raw_op.first(batch, *weights, **unpadded)

    lengths = {} if channels is None else {channel_axis: channels}
    return operation.builder.apply(
        rules.windows, x, windows, *weights, fill=fill, lengths=lengths, function=run
    )


def _with_constant_channels(operation: GraphOp, x: Computed, expected: Dim | None = None) -> Computed:
    shape = list(x.shape)
    _, axis = _axes_of(operation, x.rank)
    if isinstance(shape[axis], Expr):
        # A convolution in groups has more channels than its weights say, so a real example is the better guide.
        if expected is None or operation.walk.unknown_symbols.isdisjoint(symbols_in([shape[axis]])):
            shape[axis] = operation.builder.guards.example(shape[axis])
        else:
            shape[axis] = expected
    return operation.builder.conform(x, shape)


@reads("Conv2D Conv3D DepthwiseConv2dNative")
def convolution(operation: GraphOp) -> Computed:
    weight = operation.tensor(1)
    operation.require(weight.shared)
    *sizes, inputs, outputs = weight.shape
    x = _with_constant_channels(operation, operation.tensor(0), inputs)
    if operation.op.type == "DepthwiseConv2dNative":
        outputs *= inputs
    return _apply_windows(operation, x, _windows_of(operation, x.shape, sizes), weight, channels=outputs)


@reads("ExtractImagePatches")
def patches(operation: GraphOp) -> Computed:
    x = _with_constant_channels(operation, operation.tensor(0))
    sizes = operation.attribute("ksizes")[1:3]
    return _apply_windows(
        operation, x, _windows_of(operation, x.shape, sizes), channels=math.prod(sizes) * x.shape[3]
    )


@reads("MaxPool MaxPool3D AvgPool AvgPool3D")
def pool(operation: GraphOp) -> Computed:
    builder = operation.builder
    x = operation.tensor(0)
    axes, channels = _axes_of(operation, x.rank)
    sizes = operation.attribute("ksize")
    operation.require(sizes[0] == sizes[channels] == 1 and x.category == "float")
    windows = _windows_of(operation, x.shape, [sizes[axis] for axis in axes])
    if all((window.before, window.after) == (0, 0) for window in windows.values()):
        return _apply_windows(operation, x, windows)
    if operation.op.type.startswith("Max"):
        return _apply_windows(operation, x, windows, fill=-math.inf)
    # TensorFlow leaves its padding out of an average, so each window is divided by the share of it that is real.
    shape = [1 if axis == channels else length for axis, length in enumerate(x.shape)]
    ones = builder.apply(rules.full, shape, 1, dtype=x.dtype)
    parts = [_apply_windows(operation, part, windows, pads_itself=False) for part in (x, ones)]
    return builder.pointwise("div", tf.divide, parts)


@reads("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput")
def transposed_convolution(operation: GraphOp) -> Computed:
    """It is given the shape of its result, and undoes the windows that a convolution of that shape would have."""
    builder = operation.builder
    output_shape = operation.lengths(0)
    weight = operation.tensor(1)
    operation.require(weight.shared and len(output_shape) == weight.rank)
    x = _with_constant_channels(operation, operation.tensor(2), weight.shape[-1])
    _, channels = _axes_of(operation, x.rank)
    operation.require_equal(output_shape[0], x.shape[0])
    operation.require(isinstance(output_shape[channels], int))
    forward = _windows_of(operation, output_shape, weight.shape[:-2])
    cropped = {}
    uncropped = {}
    for axis, window in forward.items():
        count = (output_shape[axis] + window.before + window.after - window.size) // window.stride + 1
        operation.require_equal(count, x.shape[axis])
        reach = window.size - 1
        after = output_shape[axis] + window.before - (x.shape[axis] - 1) * window.stride - 1
        cropped[axis] = rules.SlidingWindow(window.size, 1, reach - window.before, after, window.stride)
        uncropped[axis] = rules.SlidingWindow(window.size, 1, reach, reach + window.stride - 1, window.stride)
    # Where samples differ in how much is cut off, nothing is cut until afterwards.
    is_crop_constant = not any(
        isinstance(window.before, Expr) or isinstance(window.after, Expr) for window in cropped.values()
    )
    raw_op = RawOp(operation.op)
    changed = {} if is_crop_constant else _without_padding(raw_op)
    adds_channels = _has_unsafe_gradient(operation, weight) and output_shape[channels] == weight.shape[-2]

    def run(batch: Tensor, sides: Sides, weight: Tensor) -> Tensor:
        shape = ARRAYS.shape(batch)
        shape[channels] = output_shape[channels]
        for (axis, window), (before, after) in zip(forward.items(), sides):
            shape[axis] = (shape[axis] - 1) * window.stride + before + after - window.size + 2
        if not adds_channels:
            return raw_op.first(tf.stack(shape), weight, batch, **changed)
        count = shape[channels]
        shape[channels] = _FEWEST_SAFE_CHANNELS
        added = [(0, 0)] * (len(shape) - 2) + [(0, _FEWEST_SAFE_CHANNELS - count), (0, 0)]
        wide = raw_op.first(tf.stack(shape), ARRAYS.pad(weight, added, 0), batch, **changed)
        return ARRAYS.narrow(wide, channels, 0, count)

    windows = cropped if is_crop_constant else uncropped
    result = builder.apply(
        rules.windows, x, windows, weight, lengths={channels: output_shape[channels]}, function=run
    )
    if not is_crop_constant:
        for axis, window in forward.items():
            result = builder.apply(rules.narrow, result, axis, window.before, output_shape[axis])
    return result
