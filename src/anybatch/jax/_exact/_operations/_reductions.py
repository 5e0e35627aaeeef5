"""Reductions, products, running totals, sorting and linear algebra."""

import math
import string
from collections.abc import Sequence

import jax

from anybatch._core import BatchError
from anybatch._exact import BATCH, Expr, Unsupported, rules, traced
from anybatch.jax._exact._operations._shapes import cast_to
from anybatch.jax._exact._walk import OPERATIONS, Computed, Equation, Operand, register

_REDUCTIONS = {
    "reduce_sum": "sum",
    "reduce_prod": "prod",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_or": "any",
    "reduce_and": "all",
    # Under `vmap` with a named axis, a collective becomes one over a plain axis.
    "psum": "sum",
    "psum_invariant": "sum",
    "pmax": "max",
    "pmin": "min",
}
_EQUINOX_BATCH_NORM = "eqx.nn.BatchNorm"
_MATRIX_PRIMITIVES = (
    "cholesky eig eigh hessenberg householder_product lu qr schur svd triangular_solve tridiagonal"
)


def batch_axes(equation: Equation, operand: int = 0) -> list[int]:
    """The axes of an operand that the samples lie along."""
    shape = equation.eqn.invars[operand].aval.shape
    lengths = equation.walk.lengths
    return [
        axis for axis, length in enumerate(shape) if lengths.guards.grows_with_batch(lengths.formula(length))
    ]


@register(OPERATIONS, *_REDUCTIONS)
def reduce(equation: Equation, x: Operand) -> Computed:
    x = equation.builder.tensor(x)
    how = _REDUCTIONS[equation.name]
    has_named_axes = not all(isinstance(axis, int) for axis in equation.params["axes"])
    if has_named_axes or (how in ("any", "all") and x.category != "bool"):
        raise Unsupported
    axes = equation.params["axes"]
    axes_of_batch = batch_axes(equation)
    if not axes:
        return x
    cause = equation.walk.lengths.batch_as_number
    is_statistic = how == "sum" and len(axes) < x.rank and traced.spans_batch(x, axes)
    if cause and is_statistic and equation.builder.pools:
        raise BatchError(
            f"exact cannot count the samples for the batch statistics of {equation}, because {cause}.\n"
            "Write x.shape[0] in place of len(x), and leave that length a formula."
        )
    if how == "sum" and _EQUINOX_BATCH_NORM in str(equation.eqn.source_info.name_stack):
        x = _weighted_by_elements(equation, x, axes, axes_of_batch)
    return traced.reduce_axes(equation.builder, x, how, axes, keepdim=False, batch_axes=axes_of_batch)


def _weighted_by_elements(
    equation: Equation, x: Computed, axes: Sequence[int], axes_of_batch: list[int]
) -> Computed:
    """Equinox averages each sample, and then the averages. That is the batch's mean only if they are weighted."""
    builder = equation.builder
    counts = equation.walk.averaged_counts
    if not set(axes) & set(axes_of_batch):
        shape = equation.eqn.invars[0].aval.shape
        counts.append(math.prod(equation.walk.lengths.formula(shape[axis]) for axis in axes))
        return x
    if not builder.pools or not counts or not isinstance(counts[-1], Expr):
        return x
    dtype = builder.arrays.widened(x.dtype)
    count = builder.tensor(traced.Known(counts.pop(), dtype))
    mean_count = traced.reduce_axes(
        builder, builder.apply(rules.expand, count, [BATCH, 1]), "mean", [0], keepdim=False
    )
    operands = [x, count, mean_count]
    return builder.pointwise(
        "mul", lambda mean, own, mean_count: (mean * (own / mean_count)).astype(x.dtype), operands
    )


@register(OPERATIONS, "argmax", "argmin")
def index_of_extreme(equation: Equation, x: Operand) -> Operand:
    builder = equation.builder
    (axis,) = equation.params["axes"]
    largest = equation.name == "argmax"
    dtype = builder.arrays.index_dtype
    index = builder.apply(rules.extremum_index, x, axis, largest=largest, keepdim=False, dtype=dtype)
    return cast_to(builder, index, equation.dtype)


@register(OPERATIONS, "dot_general")
def product(equation: Equation, a: Operand, b: Operand) -> Computed:
    (summed_a, summed_b), (paired_a, paired_b) = equation.params["dimension_numbers"]
    letters_a = list(string.ascii_lowercase[: a.rank])
    letters_b = list(string.ascii_uppercase[: b.rank])
    for axis_a, axis_b in zip((*summed_a, *paired_a), (*summed_b, *paired_b)):
        letters_b[axis_b] = letters_a[axis_a]
    output = [letters_a[axis] for axis in paired_a]
    output += [letter for letter in letters_a if letter not in letters_b]
    output += [letter for letter in letters_b if letter not in letters_a]
    subscripts = f"{''.join(letters_a)},{''.join(letters_b)}->{''.join(output)}"
    precision = equation.params["precision"]
    builder = equation.builder
    result = builder.apply(rules.einsum, subscripts, [a, b], dtype=equation.dtype, precision=precision)
    spanning = []
    for place, (x, summed) in enumerate([(a, summed_a), (b, summed_b)]):
        if isinstance(x, Computed) and not x.shared:
            spanning.append(traced.spans_batch(x, summed, batch_axes(equation, place)))
    if builder.pools and spanning and all(spanning):
        return traced.as_sum_over_batch(builder, result, keeps_axes=bool(output))
    return result


@register(OPERATIONS, "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def running_total(equation: Equation, x: Operand) -> Computed:
    builder = equation.builder
    axis = equation.params["axis"]

    def function(tensor: jax.Array, along: int) -> jax.Array:
        return equation.bind(tensor, axis=along, reverse=False)[0]

    if equation.params["reverse"]:
        x = builder.apply(rules.flip, x, [axis])
    neutral = 1 if equation.name == "cumprod" else 0
    result = builder.apply(rules.scan, x, axis, neutral=neutral, options={}, function=function)
    if equation.params["reverse"]:
        result = builder.apply(rules.flip, result, [axis])
    return result


@register(OPERATIONS, "sort")
def sort(equation: Equation, *operands: Operand) -> list[Computed]:
    """Stable sorts by each key, from the last to the first, give the order by all of them."""
    builder = equation.builder
    axis = equation.params["dimension"]
    tensors = [builder.tensor(x) for x in operands]
    for key in reversed(range(equation.params["num_keys"])):
        order = builder.apply(rules.sort, tensors[key], axis, False, True, dtype=builder.arrays.index_dtype)
        tensors = [builder.apply(rules.gather, x, axis, order) for x in tensors]
    return tensors


@register(OPERATIONS, "top_k")
def top(equation: Equation, x: Operand) -> list[Computed]:
    count = equation.walk.dim(equation.params["k"])
    axis = equation.params["axis"]
    return equation.builder.apply_several(rules.top, equation.dtypes, x, axis, count, True, True)


@register(OPERATIONS, "fft", *_MATRIX_PRIMITIVES.split())
def on_last_axes(equation: Equation, *operands: Operand) -> list[Computed]:
    inner = len(equation.params["fft_lengths"]) if equation.name == "fft" else 2
    outer = operands[0].rank - inner
    if any(length is BATCH for length in operands[0].shape[outer:]):
        raise Unsupported
    shapes = [equation.walk.dims(variable.aval.shape[outer:]) for variable in equation.eqn.outvars]

    def function(tensors: list[jax.Array], physical: object) -> list[jax.Array]:
        return equation.bind(*tensors)

    return equation.builder.apply_several(
        rules.each_position, equation.dtypes, list(operands), outer, shapes, function=function
    )
