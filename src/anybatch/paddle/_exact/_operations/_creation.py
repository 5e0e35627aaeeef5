"""New tensors: constants, ranges and noise."""

import math
from typing import Any

import numpy as np
import paddle

from anybatch._exact import BATCH, Dim, Expr, rules, traced
from anybatch.paddle._exact._arrays import category_of
from anybatch.paddle._exact._operations._numbers import MOST_KNOWN_ELEMENTS, can_be_known, known
from anybatch.paddle._exact._operations._pointwise import converted, pointwise
from anybatch.paddle._exact._operations._table import (
    Builder,
    Computed,
    Known,
    Operand,
    PirOperation,
    constant_shape,
    reads,
    require,
)

_EXACT_UP_TO = {paddle.float32: 2**24, paddle.float64: 2**53}


def filled(builder: Builder, shape: list[Dim], number: Any, dtype: traced.DType) -> Operand:
    """`number` is a plain one, or an operand of one element."""
    if isinstance(number, Known):
        (number,) = number.numbers.flat
    elif isinstance(number, Computed) and number.rank:
        number = builder.apply(rules.reshape, number, [])
    is_constant = not any(isinstance(length, Expr) or length is BATCH for length in shape)
    if is_constant and not isinstance(number, Computed):
        count = math.prod(constant_shape(shape))
        if count <= MOST_KNOWN_ELEMENTS and can_be_known(dtype):
            return known([number] * count, constant_shape(shape), dtype)
        if not isinstance(number, Expr):
            return builder.constant(paddle.full(shape, number, dtype), dtype)
    return builder.apply(rules.full, shape, traced.for_one_sample(number), dtype=dtype)


@reads("empty full full_with_tensor", shared_too=True)
def full(builder: Builder, operation: PirOperation) -> Operand:
    return filled(builder, operation.numbers("shape"), operation.arguments.get("value", 0), operation.dtype)


@reads("empty_like full_like", shared_too=True)
def full_like(builder: Builder, operation: PirOperation) -> Operand:
    return filled(builder, list(operation["x"].shape), operation.arguments.get("value", 0), operation.dtype)


@reads("full_int_array", shared_too=True)
def integers(builder: Builder, operation: PirOperation) -> Operand:
    return Known(operation["value"], operation.dtype)


@reads("assign_value assign_value_", shared_too=True)
def constant(builder: Builder, operation: PirOperation) -> Operand:
    values = operation["values"]
    shape = operation["shape"]
    dtype = operation.dtype
    if len(values) <= MOST_KNOWN_ELEMENTS and can_be_known(dtype):
        return known(values, shape, dtype)
    return builder.constant(paddle.to_tensor(np.reshape(values, shape), dtype), dtype)


@reads("arange")
def arange(builder: Builder, operation: PirOperation) -> Operand:
    start, end, step = (_as_int_if_whole(operation.number(name)) for name in ("start", "end", "step"))
    limit = None if category_of(operation.dtype) == "int" else _EXACT_UP_TO.get(operation.dtype, 0)
    return builder.apply(
        rules.arange, start, end, step, exact_up_to=limit, function=paddle.arange, dtype=operation.dtype
    )


def _as_int_if_whole(number: Any) -> Any:
    return int(number) if isinstance(number, float) and number.is_integer() else number


@reads("linspace")
def linspace(builder: Builder, operation: PirOperation) -> Operand:
    numbers = [operation.number(name) for name in ("start", "stop", "number")]
    return builder.apply(rules.line, numbers, numbers[2], function=paddle.linspace, dtype=operation.dtype)


@reads("eye")
def identity_matrix(builder: Builder, operation: PirOperation) -> Operand:
    height, width = (_as_int_if_whole(operation.number(name)) for name in ("num_rows", "num_columns"))
    return builder.apply(rules.identity_matrix, height, width, dtype=operation.dtype)


@reads("uniform gaussian", shared_too=True)
def noise(builder: Builder, operation: PirOperation) -> Operand:
    require(operation["seed"] == 0)
    if operation.name == "uniform":
        rule = rules.uniform
        offset = operation.constant("min")
        factor = operation.constant("max") - offset
    else:
        rule = rules.normal
        offset = operation["mean"]
        factor = operation["std"]
    drawn = builder.apply(rule, operation.numbers("shape"), dtype=operation.dtype)
    if (factor, offset) == (1, 0):
        return drawn
    return pointwise(builder, "scale", lambda x: x * factor + offset, [drawn], operation.dtype)


@reads("randint", shared_too=True)
def random_integers(builder: Builder, operation: PirOperation) -> Operand:
    limits = operation["low"], operation["high"]
    return builder.apply(rules.random_integers, operation.numbers("shape"), *limits, dtype=operation.dtype)


@reads("meshgrid")
def meshgrid(builder: Builder, operation: PirOperation) -> list[Operand]:
    lines = operation["inputs"]
    require(all(line.rank == 1 for line in lines))
    shape = [line.shape[0] for line in lines]
    grids: list[Operand] = []
    for axis, line in enumerate(lines):
        line_shape = [1] * len(shape)
        line_shape[axis] = shape[axis]
        placed = builder.apply(rules.reshape, line, line_shape)
        grids.append(builder.apply(rules.expand, placed, shape))
    return grids


@reads("sequence_mask")
def sequence_mask(builder: Builder, operation: PirOperation) -> Operand:
    lengths = operation["x"]
    count = _as_int_if_whole(operation.number("max_len"))
    # Without a count, the longest of the lengths decides the shape.
    require(builder.holds(np.greater, count, 0))
    places = builder.apply(rules.arange, 0, count, 1, exact_up_to=None, dtype=lengths.dtype)
    ends = builder.apply(rules.unsqueeze, lengths, lengths.rank)
    mask = builder.pointwise("less", paddle.less_than, [places, ends], paddle.bool)
    return converted(builder, mask, operation.dtype)
