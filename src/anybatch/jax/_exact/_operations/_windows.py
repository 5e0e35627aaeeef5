"""Convolution and pooling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from anybatch._exact import Declined, Expr, rules, traced
from anybatch.jax._exact._operations._shapes import permuted, placed
from anybatch.jax._exact._walk import OPERATIONS, Computed, Equation, Operand, register

Sides = Sequence[tuple[int, int]]


def _window(
    equation: Equation, size: Any, dilation: int, stride: Any, sides: Sequence[Any], spacing: int
) -> rules.Window:
    size, stride, before, after = equation.walk.dims([size, stride, *sides])
    if not (isinstance(size, int) and isinstance(stride, int)):
        raise Declined
    return rules.Window((size - 1) * dilation + 1, stride, before, after, spacing)


@register(OPERATIONS, "conv_general_dilated")
def convolution(equation: Equation, x: Operand, weight: Operand) -> Computed:
    builder = equation.builder
    params = equation.params
    if params["batch_group_count"] != 1:
        raise Declined
    channels = [
        equation.walk.dim(params["feature_group_count"]),
        x.shape[params["dimension_numbers"].lhs_spec[1]],
    ]
    if any(isinstance(length, Expr) for length in channels):
        raise traced.NeedsConstants(channels, f"it decides the channels of {equation}")
    of_input, of_weight, of_output = params["dimension_numbers"]
    # The rule wants the batch axis first, and the result laid out as the input is.
    order = [of_input[0], *(axis for axis in range(x.rank) if axis != of_input[0])]
    layout = tuple(order.index(axis) for axis in of_input)
    sliding = {}
    for index, axis in enumerate(layout[2:]):
        options = [
            params[name][index] for name in ("rhs_dilation", "window_strides", "padding", "lhs_dilation")
        ]
        sliding[axis] = _window(equation, weight.shape[of_weight[2 + index]], *options)

    def convolve(batch: Any, sides: Sides, kernel: Any) -> Any:
        numbers = lax.ConvDimensionNumbers(layout, of_weight, layout)
        return equation.bind(batch, kernel, padding=tuple(sides), dimension_numbers=numbers)[0]

    result = builder.apply(
        rules.windows,
        permuted(builder, x, order),
        sliding,
        weight,
        lengths={layout[1]: weight.shape[of_weight[0]]},
        function=convolve,
        dtype=equation.dtype,
    )
    return permuted(builder, result, [layout[index] for index in np.argsort(of_output)])


@register(OPERATIONS, "reduce_window_sum", "reduce_window_max", "reduce_window_min")
def pool(equation: Equation, x: Operand) -> Computed:
    builder = equation.builder
    params = equation.params
    x = builder.tensor(x)
    how = equation.name.removeprefix("reduce_window_")
    sizes = list(params["window_dimensions"])
    strides = list(params["window_strides"])
    whole = []
    sliding = {}
    for axis in range(x.rank):
        dilation, sides, spacing = (
            params[name][axis] for name in ("window_dilation", "padding", "base_dilation")
        )
        spans_axis = equation.walk.dim(sizes[axis]) == x.shape[axis] and x.is_ragged(axis)
        if spans_axis and equation.walk.dims([dilation, spacing, *sides]) == [1, 1, 0, 0]:
            # Global pooling, as in `avg_pool(x, x.shape[1:3])`.
            whole.append(axis)
            sizes[axis] = strides[axis] = 1
        window = _window(equation, sizes[axis], dilation, strides[axis], sides, spacing)
        if window != rules.Window(1):
            sliding[axis + 1] = window
    if whole:
        x = builder.apply(rules.reduce, x, whole, how=how, keepdim=True)
    if not sliding:
        return x

    def slide(batch: Any, sides: Sides) -> Any:
        padding = dict(zip(sliding, sides))
        return equation.bind(
            batch,
            window_dimensions=(1, *sizes),
            window_strides=(1, *strides),
            padding=tuple(padding.get(axis, (0, 0)) for axis in range(batch.ndim)),
            base_dilation=(1, *params["base_dilation"]),
            window_dilation=(1, *params["window_dilation"]),
        )[0]

    # Any axis may slide, so a new one serves as the batch axis.
    x = placed(builder, x, range(1, x.rank + 1), x.rank + 1)
    result = builder.apply(rules.windows, x, sliding, fill=_neutral(equation, how, x), function=slide)
    return builder.apply(rules.squeeze, result, [0])


def _neutral(equation: Equation, how: str, x: Computed) -> float:
    if how == "sum":
        return 0
    if x.category == "float":
        return math.inf if how == "min" else -math.inf
    if x.category == "bool":
        return how == "min"
    return equation.builder.arrays.integer_limits(x.dtype)[how == "min"]
