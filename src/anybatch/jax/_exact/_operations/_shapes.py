"""Primitives that move elements without looking at them."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from anybatch._exact import BATCH, Dim, Expr, rules, traced
from anybatch.jax._exact._walk import OPERATIONS, Computed, Equation, Operand, register

WHOLE = slice(None)


def permuted(builder: traced.Builder, x: Operand, order: Sequence[int]) -> Computed:
    x = builder.tensor(x)
    if list(order) == sorted(order):
        return x
    if x.shared:
        form = [x.shape[axis] for axis in order], x.dtype
        return builder.shared(lambda tensor: [tensor.transpose(order)], [x], [form])[0]
    return builder.apply(rules.permute, x, list(order))


def with_axes_at(builder: traced.Builder, x: Operand, axes: Sequence[int], rank: int) -> Computed:
    """With its axes at these positions, in rising order, among new ones of length 1."""
    x = builder.tensor(x)
    if rank == x.rank:
        return x
    entries = [WHOLE if axis in axes else None for axis in range(rank)]
    if not x.shared:
        return builder.apply(rules.read_slice, x, entries)
    lengths = iter(x.shape)
    shape: list[Any] = [1 if entry is None else next(lengths) for entry in entries]
    return builder.shared(lambda tensor: [tensor.reshape(shape)], [x], [(shape, x.dtype)])[0]


def narrowed(builder: traced.Builder, x: Operand, starts: Sequence[Dim], lengths: Sequence[Dim]) -> Computed:
    x = builder.tensor(x)
    for axis, (start, length) in enumerate(zip(starts, lengths)):
        if start != 0 or length != x.shape[axis]:
            x = builder.apply(rules.narrow, x, axis, start, length)
    return x


def index_range(builder: traced.Builder, length: Dim) -> Computed:
    """0, 1, 2 ... as indices."""
    dtype = builder.arrays.index_dtype
    if isinstance(length, Expr):
        return builder.apply(rules.arange, 0, length, 1, exact_up_to=None, dtype=dtype)
    return builder.constant(np.arange(length), dtype)


def cast_to(builder: traced.Builder, x: Operand, dtype: traced.DType) -> Operand:
    if x.dtype == dtype:
        return x
    return builder.pointwise("copy", lambda tensor: tensor.astype(dtype), [x], dtype)


@register(OPERATIONS, "broadcast_in_dim")
def broadcast_in_dim(equation: Equation, x: Operand) -> Computed:
    builder = equation.builder
    shape = equation.shape
    axes = equation.params["broadcast_dimensions"]
    x = with_axes_at(builder, permuted(builder, x, np.argsort(axes).tolist()), axes, len(shape))
    if x.shape == tuple(shape) and not x.shared:
        return x
    return builder.apply(rules.expand, x, shape)


@register(OPERATIONS, "iota")
def iota(equation: Equation) -> Computed:
    builder = equation.builder
    shape = equation.shape
    axis = equation.params["dimension"]
    line = cast_to(builder, index_range(builder, shape[axis]), equation.dtype)
    return builder.apply(rules.expand, with_axes_at(builder, line, [axis], len(shape)), shape)


@register(OPERATIONS, "empty", "empty2")
def empty(equation: Equation) -> Computed:
    return equation.builder.apply(rules.full, equation.shape, 0, dtype=equation.dtype)


@register(OPERATIONS, "reshape")
def reshape(equation: Equation, x: Operand) -> Computed:
    builder = equation.builder
    return builder.apply(
        rules.reshape, permuted(builder, x, equation.params["dimensions"] or ()), equation.shape
    )


@register(OPERATIONS, "squeeze")
def squeeze(equation: Equation, x: Operand) -> Computed:
    return equation.builder.apply(rules.squeeze, x, equation.params["dimensions"])


@register(OPERATIONS, "transpose")
def transpose(equation: Equation, x: Operand) -> Computed:
    return permuted(equation.builder, x, equation.params["permutation"])


@register(OPERATIONS, "rev")
def reverse(equation: Equation, x: Operand) -> Computed:
    return equation.builder.apply(rules.flip, x, equation.params["dimensions"])


@register(OPERATIONS, "tile")
def tile(equation: Equation, x: Operand) -> Computed:
    return equation.builder.apply(rules.tile, x, equation.walk.dims(equation.params["reps"]))


@register(OPERATIONS, "concatenate")
def concatenate(equation: Equation, *pieces: Operand) -> Computed:
    return equation.builder.apply(rules.concatenate, list(pieces), equation.params["dimension"])


@register(OPERATIONS, "stack")
def stack(equation: Equation, *pieces: Operand) -> Computed:
    builder = equation.builder
    axis = equation.params["axis"]
    rank = len(equation.shape)
    others = [other for other in range(rank) if other != axis]
    return builder.apply(rules.concatenate, [with_axes_at(builder, x, others, rank) for x in pieces], axis)


@register(OPERATIONS, "unstack")
def unstack(equation: Equation, x: Operand) -> list[Computed]:
    return equation.builder.apply_several(rules.unbind, equation.dtypes, x, equation.params["axis"])


@register(OPERATIONS, "split")
def split(equation: Equation, x: Operand) -> list[Computed]:
    pieces = []
    start: Dim = 0
    for length in equation.walk.dims(equation.params["sizes"]):
        pieces.append(equation.builder.apply(rules.narrow, x, equation.params["axis"], start, length))
        start = start + length
    return pieces


@register(OPERATIONS, "slice")
def slice_(equation: Equation, x: Operand) -> Computed:
    builder = equation.builder
    params = equation.params
    starts = equation.walk.dims(params["start_indices"])
    limits = equation.walk.dims(params["limit_indices"])
    lengths = [limit if start == 0 else limit - start for start, limit in zip(starts, limits)]
    x = narrowed(builder, x, starts, lengths)
    strides = equation.walk.dims(params["strides"] or ())
    if all(stride == 1 for stride in strides):
        return x
    return builder.apply(rules.read_slice, x, [slice(None, None, stride) for stride in strides])


@register(OPERATIONS, "pad")
def pad(equation: Equation, x: Operand, value: Operand) -> Computed:
    builder = equation.builder
    config = [equation.walk.dims(amounts) for amounts in equation.params["padding_config"]]
    if isinstance(value, traced.Known) and value.shared:
        return _padded(builder, builder.tensor(x), config, value.numbers.item())
    # The rule pads only with a constant. So a padded mask chooses between `x` and the value.
    everywhere = builder.apply(rules.full, x.shape, True, dtype=np.dtype(bool))
    operands = [
        _padded(builder, everywhere, config, False),
        _padded(builder, builder.tensor(x), config, 0),
        value,
    ]
    return builder.pointwise("where", jnp.where, operands, x.dtype)


def _padded(builder: traced.Builder, x: Computed, config: Sequence[Sequence[Dim]], number: Any) -> Computed:
    for axis, (_, _, between) in enumerate(config):
        if between != 0 and x.shape[axis] is not BATCH:
            # Each element is followed by its gap, and the last gap is cut off.
            shape = list(x.shape)
            shape[axis] = shape[axis] * (between + 1)
            x = builder.apply(rules.unsqueeze, x, axis + 1)
            x = builder.apply(rules.pad, x, {axis + 1: (0, between)}, "constant", number)
            x = builder.apply(rules.reshape, x, shape)
            x = builder.apply(rules.narrow, x, axis, 0, shape[axis] - between)
    sides = {axis: (before, after) for axis, (before, after, _) in enumerate(config)}
    return builder.apply(rules.pad, x, sides, "constant", number)
