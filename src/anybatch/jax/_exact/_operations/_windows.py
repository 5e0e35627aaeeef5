"""Convolution and pooling."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from anybatch._exact import Expr, Unsupported, rules, traced
from anybatch.jax._exact._operations._shapes import permuted, with_axes_at
from anybatch.jax._exact._walk import OPERATIONS, Computed, Equation, Operand, register

Sides = Sequence[tuple[int, int]]


def _window(
    equation: Equation, size: object, dilation: int, stride: object, sides: Sequence[object], spacing: int
) -> rules.SlidingWindow:
    size, stride, before, after = equation.walk.dims([size, stride, *sides])
    if not (isinstance(size, int) and isinstance(stride, int)):
        raise Unsupported
    return rules.SlidingWindow((size - 1) * dilation + 1, stride, before, after, spacing)


@register(OPERATIONS, "conv_general_dilated")
def convolution(equation: Equation, x: Operand, weight: Operand) -> Computed:
    builder = equation.builder
    params = equation.params
    if params["batch_group_count"] != 1:
        raise Unsupported
    channels = [
        equation.walk.dim(params["feature_group_count"]),
        x.shape[params["dimension_numbers"].lhs_spec[1]],
    ]
    if any(isinstance(length, Expr) for length in channels):
        raise traced.NeedsConstants(channels, f"it decides the channels of {equation}")
    input_layout, weight_layout, output_layout = params["dimension_numbers"]
    # The rule wants the batch axis first, and the result laid out as the input is.
    order = [input_layout[0], *(axis for axis in range(x.rank) if axis != input_layout[0])]
    layout = tuple(order.index(axis) for axis in input_layout)
    windows = {}
    for index, axis in enumerate(layout[2:]):
        windows[axis] = _window(
            equation,
            size=weight.shape[weight_layout[2 + index]],
            dilation=params["rhs_dilation"][index],
            stride=params["window_strides"][index],
            sides=params["padding"][index],
            spacing=params["lhs_dilation"][index],
        )

    def convolve(batch: jax.Array, sides: Sides, kernel: jax.Array) -> jax.Array:
        numbers = lax.ConvDimensionNumbers(layout, weight_layout, layout)
        return equation.bind(batch, kernel, padding=tuple(sides), dimension_numbers=numbers)[0]

    result = builder.apply(
        rules.windows,
        permuted(builder, x, order),
        windows,
        weight,
        lengths={layout[1]: weight.shape[weight_layout[0]]},
        function=convolve,
        dtype=equation.dtype,
    )
    return permuted(builder, result, [layout[index] for index in np.argsort(output_layout)])


@register(OPERATIONS, "reduce_window_sum", "reduce_window_max", "reduce_window_min")
def pool(equation: Equation, x: Operand) -> Computed:
    builder = equation.builder
    params = equation.params
    x = builder.tensor(x)
    how = equation.name.removeprefix("reduce_window_")
    sizes = list(params["window_dimensions"])
    strides = list(params["window_strides"])
    global_axes = []
    windows = {}
    for axis in range(x.rank):
        dilation = params["window_dilation"][axis]
        sides = params["padding"][axis]
        spacing = params["base_dilation"][axis]
        spans_axis = equation.walk.dim(sizes[axis]) == x.shape[axis] and x.is_ragged(axis)
        if spans_axis and equation.walk.dims([dilation, spacing, *sides]) == [1, 1, 0, 0]:
            # Global pooling, as in `avg_pool(x, x.shape[1:3])`.
            global_axes.append(axis)
            sizes[axis] = strides[axis] = 1
        window = _window(equation, sizes[axis], dilation, strides[axis], sides, spacing)
        if window != rules.SlidingWindow(1):
            windows[axis + 1] = window
    if global_axes:
        x = builder.apply(rules.reduce, x, global_axes, how=how, keepdim=True)
    if not windows:
        return x

    def slide(batch: jax.Array, sides: Sides) -> jax.Array:
        padding = dict(zip(windows, sides))
        return equation.bind(
            batch,
            window_dimensions=(1, *sizes),
            window_strides=(1, *strides),
            padding=tuple(padding.get(axis, (0, 0)) for axis in range(batch.ndim)),
            base_dilation=(1, *params["base_dilation"]),
            window_dilation=(1, *params["window_dilation"]),
        )[0]

    # Any axis may slide, so a new one serves as the batch axis.
    x = with_axes_at(builder, x, range(1, x.rank + 1), x.rank + 1)
    result = builder.apply(rules.windows, x, windows, fill=_neutral(equation, how, x), function=slide)
    return builder.apply(rules.squeeze, result, [0])


def _neutral(equation: Equation, how: str, x: Computed) -> float:
    if how == "sum":
        return 0
    if x.category == "float":
        return math.inf if how == "min" else -math.inf
    if x.category == "bool":
        return how == "min"
    least, most = equation.builder.arrays.integer_limits(x.dtype)
    return most if how == "min" else least
