"""Convolution, pooling and interpolation. Paddle has no operations for one spatial axis, but adds a second."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from anybatch._backends import PADDLE_SCALES_IN_FLOAT64
from anybatch._exact import Dim, Expr, rules, symbolic
from anybatch.paddle._exact._kernels import ASYMMETRIC, convolved, pooled
from anybatch.paddle._exact._operations._creation import filled
from anybatch.paddle._exact._operations._pointwise import binary
from anybatch.paddle._exact._operations._shapes import channels_first, in_layout
from anybatch.paddle._exact._operations._table import (
    Builder,
    Computed,
    Operand,
    PirOperation,
    Tensor,
    reads,
    require,
)

Sides = list[tuple[int, int]]


def _sides(operation: PirOperation, count: int) -> Sides:
    """The padding before and after each spatial axis, where the operation does not work it out itself."""
    amounts = operation["paddings"]
    if operation["padding_algorithm"] == "VALID":
        return [(0, 0)] * count
    if len(amounts) == count:
        return list(zip(amounts, amounts))
    return list(zip(amounts[::2], amounts[1::2]))


def _windows(operation: PirOperation, x: Computed, sizes: Sequence[int]) -> dict[int, rules.SlidingWindow]:
    windows = {}
    spans = zip(sizes, operation["strides"], _sides(operation, len(sizes)))
    for axis, (size, stride, sides) in enumerate(spans, start=2):
        if operation["padding_algorithm"] == "SAME":
            windows[axis] = rules.SlidingWindow.same(x.shape[axis], size, stride)
        else:
            windows[axis] = rules.SlidingWindow(size, stride, *sides)
    return windows


def _even_padding(windows: dict[int, rules.SlidingWindow]) -> list[int] | None:
    """For each axis the amount at both ends, if it is the same there and for all samples."""
    amounts = []
    for window in windows.values():
        if isinstance(window.before, Expr) or window.before != window.after:
            return None
        amounts.append(window.before)
    return amounts


@reads("conv2d conv3d depthwise_conv2d")
def convolution(builder: Builder, operation: PirOperation) -> Operand:
    layout = operation["data_format"]
    weight = operation["filter"]
    groups = operation["groups"]
    x = channels_first(builder, operation["input"], layout)
    strides = operation["strides"]
    dilations = operation["dilations"]
    if operation["padding_algorithm"] == "SAME":
        # Paddle ignores the dilations then.
        dilations = [1] * len(strides)
    sizes = [dilation * (size - 1) + 1 for size, dilation in zip(weight.shape[2:], dilations)]
    windows = _windows(operation, x, sizes)
    padding = _even_padding(windows)
    if padding is not None:
        options = {"strides": strides, "padding": padding, "dilations": dilations, "groups": groups}
        return in_layout(builder, builder.apply(rules.convolution, x, weight, None, **options), layout)

    def function(batch: Tensor, sides: Sides, filters: Tensor) -> Tensor:
        amounts = list(chain.from_iterable(sides))
        return convolved(batch, filters, groups, strides, amounts, dilations)

    x = builder.conform(x, [x.shape[0], weight.shape[1] * groups, *x.shape[2:]])
    y = builder.apply(rules.windows, x, windows, weight, lengths={1: weight.shape[0]}, function=function)
    return in_layout(builder, y, layout)


@reads("conv2d_transpose conv3d_transpose depthwise_conv2d_transpose")
def transposed_convolution(builder: Builder, operation: PirOperation) -> Operand:
    layout = operation["data_format"]
    weight = operation["filter"]
    x = channels_first(builder, operation["x"], layout)
    strides = operation["strides"]
    dilations = operation["dilations"]
    sides = _sides(operation, len(strides))
    require(operation["padding_algorithm"] != "SAME" and all(before == after for before, after in sides))
    padding = [before for before, _ in sides]
    extras: list[Dim] = list(operation["output_padding"]) or [0] * len(strides)
    for index, wanted in enumerate(operation.numbers("output_size")):
        reach = dilations[index] * (weight.shape[2 + index] - 1)
        natural = (x.shape[2 + index] - 1) * strides[index] - 2 * padding[index] + reach + 1
        extras[index] = wanted - natural
    options = {"strides": strides, "padding": padding, "dilations": dilations, "groups": operation["groups"]}
    y = builder.apply(rules.transposed_convolution, x, weight, None, output_padding=extras, **options)
    return in_layout(builder, y, layout)


@reads("unfold")
def image_patches(builder: Builder, operation: PirOperation) -> Operand:
    padding = operation["paddings"]
    require(padding[:2] == padding[2:])
    options = {name: operation[name] for name in ("strides", "dilations")}
    window = operation["kernel_sizes"]
    return builder.apply(rules.image_patches, operation["x"], window=window, padding=padding[:2], **options)


@reads("pool2d pool3d")
def pool(builder: Builder, operation: PirOperation) -> Operand:
    layout = operation["data_format"]
    x = channels_first(builder, operation["x"], layout)
    is_average = operation["pooling_type"] == "avg"
    if operation["global_pooling"]:
        y = builder.apply(rules.adaptive_pool, x, [1] * (x.rank - 2), average=is_average)
    elif operation["adaptive"]:
        y = builder.apply(rules.adaptive_pool, x, operation.numbers("kernel_size"), average=is_average)
    else:
        y = _sliding_pool(builder, operation, x, is_average)
    return in_layout(builder, y, layout)


@reads("max_pool2d_with_index max_pool3d_with_index")
def pool_with_indices(builder: Builder, operation: PirOperation) -> Operand:
    """Adaptive max pooling is always this operation. A model that reads the indices is declined there."""
    changes = {"pooling_type": "max", "data_format": "NCHW", "padding_algorithm": "EXPLICIT"}
    return pool(builder, replace(operation, arguments={**operation.arguments, **changes}))


def _sliding_pool(builder: Builder, operation: PirOperation, x: Computed, is_average: bool) -> Computed:
    sizes = operation.constants("kernel_size")
    strides = operation["strides"]
    ceil_mode = operation["ceil_mode"]
    windows = _windows(operation, x, sizes)
    padding = _even_padding(windows)
    if padding is None:
        # Where Paddle counts the padding, it takes that at the end to be as long as that in front.
        require(not ceil_mode and (not is_average or operation["exclusive"]))
        return _unevenly_padded_pool(builder, x, windows, is_average)
    options = {"window": sizes, "strides": strides, "padding": padding, "ceil_mode": ceil_mode}
    if is_average:
        y = builder.apply(rules.average_pool, x, count_padding=not operation["exclusive"], **options)
    else:
        y = builder.apply(rules.max_pool, x, dilations=[1] * len(sizes), **options)
    if not ceil_mode:
        return y
    for axis, window in windows.items():
        # Paddle keeps a last window that lies in the padding entirely.
        count = -((window.size - x.shape[axis] - 2 * window.before) // window.stride) + 1
        require(builder.holds(np.equal, count - y.shape[axis], 0))
    return y


def _unevenly_padded_pool(
    builder: Builder, x: Computed, windows: dict[int, rules.SlidingWindow], is_average: bool
) -> Computed:
    fill = 0 if is_average else -np.inf
    sizes = [window.size for window in windows.values()]
    strides = [window.stride for window in windows.values()]

    def function(batch: Tensor, sides: Sides) -> Tensor:
        padded = builder.arrays.pad(batch, [(0, 0), (0, 0), *sides], fill)
        return pooled(padded, "avg" if is_average else "max", sizes, strides, [0] * len(sizes))

    y = builder.apply(rules.windows, x, windows, fill=fill, function=function)
    if not is_average:
        return y
    ones = filled(builder, [x.shape[0], 1, *x.shape[2:]], 1, x.dtype)
    shares = builder.apply(rules.windows, ones, windows, function=function)
    return builder.tensor(binary(builder, "divide", y, shares))


@reads("nearest_interp linear_interp bilinear_interp trilinear_interp bicubic_interp")
def interpolate(builder: Builder, operation: PirOperation) -> Operand:
    layout = operation["data_format"]
    method = operation["interp_method"]
    x = channels_first(builder, operation["x"], layout)
    count = x.rank - 2
    factors: list[Any] = [None] * count
    wanted = operation.numbers("size_tensor") or operation.numbers("out_size")
    if not wanted:
        given = operation.constants("scale_tensor") or operation["scale"]
        if given:
            factors = given * count if len(given) == 1 else given
            wanted = [_scaled_length(length, factor) for length, factor in zip(x.shape[2:], factors)]
        else:
            wanted = [operation[name] for name in ("out_d", "out_h", "out_w")[-count:]]
    for old, new, factor in zip(x.shape[2:], wanted, factors):
        # Paddle copies a tensor that keeps its shape, whatever the factors, so no axis could be taken alone.
        require(factor in (None, 1) or builder.holds(np.not_equal, new - old, 0))
    if operation["align_mode"] == 1:
        method += ASYMMETRIC
    options = {"factors": factors, "method": method, "align_corners": operation["align_corners"]}
    return in_layout(builder, builder.apply(rules.resample, x, wanted, antialias=False, **options), layout)


def _scaled_length(length: Dim, factor: float) -> Dim:
    is_exact_in_float32 = (factor * 1024).is_integer()
    if PADDLE_SCALES_IN_FLOAT64 or is_exact_in_float32:
        return rules.scaled_length(length, factor)
    scaled: Dim = symbolic(_scaled_in_float32, length, factor)
    return scaled


def _scaled_in_float32(length: Any, factor: float) -> Any:
    return (np.float32(length) * np.float32(factor)).astype(np.int64)


@reads("grid_sample")
def grid_sample(builder: Builder, operation: PirOperation) -> Operand:
    options = [operation[name] for name in ("mode", "padding_mode", "align_corners")]
    return builder.apply(rules.grid_sample, operation["x"], operation["grid"], *options)
