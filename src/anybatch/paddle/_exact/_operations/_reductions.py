"""Reductions, softmax, running totals and sorting."""

import paddle

from anybatch._backends import max_shares_gradient
from anybatch._exact import rules
from anybatch.paddle._exact._operations._pointwise import converted
from anybatch.paddle._exact._operations._shapes import flat
from anybatch.paddle._exact._operations._table import (
    Builder,
    Computed,
    Operand,
    PirOperation,
    Tensor,
    reads,
    require,
)
from anybatch.paddle._exact._pir import kernels


def _axes(operation: PirOperation) -> list[int] | None:
    """None for all of them."""
    if operation.arguments.get("reduce_all") or not operation["x"].rank:
        return None
    return operation.axes("axis", operation["x"].rank) or None


@reads("sum prod any all max min amax amin")
def reduce(builder: Builder, operation: PirOperation) -> Operand:
    require(operation.name not in ("amax", "amin") or max_shares_gradient())
    how = {"amax": "max", "amin": "min"}.get(operation.name, operation.name)
    return builder.apply(
        rules.reduce,
        operation["x"],
        _axes(operation),
        how=how,
        keepdim=operation["keepdim"],
        dtype=operation.dtype,
    )


@reads("mean_all")
def mean_of_all(builder: Builder, operation: PirOperation) -> Operand:
    return builder.apply(rules.mean, operation["x"], None, keepdim=False)


@reads("mean")
def mean(builder: Builder, operation: PirOperation) -> Operand:
    x = operation["x"]
    require(builder.arrays.category(x.dtype) == "float")
    return builder.apply(rules.mean, x, _axes(operation), keepdim=operation["keepdim"])


@reads("logsumexp")
def logsumexp(builder: Builder, operation: PirOperation) -> Operand:
    return builder.apply(rules.logsumexp, operation["x"], _axes(operation), keepdim=operation["keepdim"])


@reads("var std")
def variance(builder: Builder, operation: PirOperation) -> Operand:
    x = operation["x"]
    correction = operation["correction"] if operation["unbiased"] else 0
    results = builder.apply_several(
        rules.variance,
        [x.dtype] * 2,
        x,
        _axes(operation),
        keepdim=operation["keepdim"],
        root=operation.name == "std",
        correction=correction,
    )
    return results[0]


@reads("p_norm")
def vector_norm(builder: Builder, operation: PirOperation) -> Operand:
    axes = None if operation["asvector"] else _axes(operation)
    options = {"order": operation["porder"], "keepdim": operation["keepdim"]}
    return builder.apply(rules.vector_norm, operation["x"], axes, **options)


@reads("frobenius_norm")
def frobenius_norm(builder: Builder, operation: PirOperation) -> Operand:
    axes, keepdim = _axes(operation), operation["keep_dim"]
    return builder.apply(rules.vector_norm, operation["x"], axes, order=2, keepdim=keepdim)


@reads("argmax argmin")
def extreme_index(builder: Builder, operation: PirOperation) -> Operand:
    x = operation["x"]
    axis = None if operation["flatten"] else operation.axis("axis", x.rank)
    options = {"largest": operation.name == "argmax", "keepdim": operation["keepdims"]}
    index = builder.apply(rules.extremum_index, x, axis, dtype=paddle.int64, **options)
    return converted(builder, index, operation.dtype)


@reads("softmax log_softmax")
def softmax(builder: Builder, operation: PirOperation) -> Operand:
    return builder.apply(rules.softmax, operation["x"], operation["axis"], log=operation.name != "softmax")


@reads("cumsum cumprod")
def running_total(builder: Builder, operation: PirOperation) -> Operand:
    x = operation["x"]
    is_sum = operation.name == "cumsum"
    if is_sum and operation["flatten"]:
        x = flat(builder, x)
        axis = 0
    else:
        axis = operation.axis("axis" if is_sum else "dim", x.rank)
    ends = operation["exclusive"], operation["reverse"]

    def function(tensor: Tensor, along: int) -> Tensor:
        if is_sum:
            return kernels.cumsum(tensor, along, False, *ends)
        return kernels.cumprod(tensor, along, *ends)

    return builder.apply(rules.scan, x, axis, neutral=0 if is_sum else 1, options={}, function=function)


@reads("cummax cummin")
def running_extreme(builder: Builder, operation: PirOperation) -> tuple[Computed, ...]:
    x = operation["x"]
    dtypes = [result.dtype for result in operation.results]

    def function(tensor: Tensor, along: int) -> Tensor:
        return getattr(kernels, operation.name)(tensor, along, dtypes[1])

    axis = operation.axis("axis", x.rank)
    return tuple(builder.apply_several(rules.scan, dtypes, x, axis, neutral=0, options={}, function=function))


@reads("argsort")
def sort(builder: Builder, operation: PirOperation) -> tuple[Computed, ...]:
    x = operation["x"]
    options = operation.axis("axis", x.rank), operation["descending"], operation["stable"]
    return tuple(builder.apply_several(rules.sort, [x.dtype, paddle.int64], x, *options))


@reads("topk")
def top(builder: Builder, operation: PirOperation) -> tuple[Computed, ...]:
    x = operation["x"]
    count = operation.number("k")
    require(operation["sorted"])
    if isinstance(count, float):
        count = int(count)
    options = operation.axis("axis", x.rank), count, operation["largest"], True
    return tuple(builder.apply_several(rules.top, [x.dtype, paddle.int64], x, *options))
