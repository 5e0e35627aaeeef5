"""Reductions, softmax, running totals and sorting."""

from typing import Any

import paddle

from anybatch._backends import max_shares_gradient
from anybatch._exact import rules
from anybatch.paddle._exact._operations._pointwise import converted
from anybatch.paddle._exact._operations._shapes import flat
from anybatch.paddle._exact._operations._table import Builder, Computed, Operand, Operation, reads, require
from anybatch.paddle._exact._pir import kernels


def _axes(operation: Operation) -> list[int] | None:
    """None for all of them."""
    if operation.arguments.get("reduce_all") or not operation["x"].rank:
        return None
    return operation.axes("axis", operation["x"].rank) or None


@reads("sum prod any all max min amax amin")
def reduce(builder: Builder, operation: Operation) -> Operand:
    require(operation.name not in ("amax", "amin") or max_shares_gradient())
    how = {"amax": "max", "amin": "min"}.get(operation.name, operation.name)
    options: dict[str, Any] = {"how": how, "keepdim": operation["keepdim"], "dtype": operation.dtype}
    return builder.apply(rules.reduce, operation["x"], _axes(operation), **options)


@reads("mean_all")
def mean_of_all(builder: Builder, operation: Operation) -> Operand:
    return builder.apply(rules.mean, operation["x"], None, keepdim=False)


@reads("mean")
def mean(builder: Builder, operation: Operation) -> Operand:
    x = operation["x"]
    require(builder.arrays.category(x.dtype) == "float")
    return builder.apply(rules.mean, x, _axes(operation), keepdim=operation["keepdim"])


@reads("logsumexp")
def logsumexp(builder: Builder, operation: Operation) -> Operand:
    return builder.apply(rules.logsumexp, operation["x"], _axes(operation), keepdim=operation["keepdim"])


@reads("var std")
def variance(builder: Builder, operation: Operation) -> Operand:
    x = operation["x"]
    options: dict[str, Any] = {"keepdim": operation["keepdim"], "root": operation.name == "std"}
    options["correction"] = operation["correction"] if operation["unbiased"] else 0
    return builder.apply_several(rules.variance, [x.dtype] * 2, x, _axes(operation), **options)[0]


@reads("p_norm")
def vector_norm(builder: Builder, operation: Operation) -> Operand:
    axes = None if operation["asvector"] else _axes(operation)
    options = {"order": operation["porder"], "keepdim": operation["keepdim"]}
    return builder.apply(rules.vector_norm, operation["x"], axes, **options)


@reads("frobenius_norm")
def frobenius_norm(builder: Builder, operation: Operation) -> Operand:
    axes, keepdim = _axes(operation), operation["keep_dim"]
    return builder.apply(rules.vector_norm, operation["x"], axes, order=2, keepdim=keepdim)


@reads("argmax argmin")
def extreme_index(builder: Builder, operation: Operation) -> Operand:
    x = operation["x"]
    axis = None if operation["flatten"] else operation.axis("axis", x.rank)
    options = {"largest": operation.name == "argmax", "keepdim": operation["keepdims"]}
    index = builder.apply(rules.extremum_index, x, axis, dtype=paddle.int64, **options)
    return converted(builder, index, operation.dtype)


@reads("softmax log_softmax")
def softmax(builder: Builder, operation: Operation) -> Operand:
    return builder.apply(rules.softmax, operation["x"], operation["axis"], log=operation.name != "softmax")


@reads("cumsum cumprod")
def running_total(builder: Builder, operation: Operation) -> Operand:
    x, is_sum = operation["x"], operation.name == "cumsum"
    if is_sum and operation["flatten"]:
        x, axis = flat(builder, x), 0
    else:
        axis = operation.axis("axis" if is_sum else "dim", x.rank)
    ends = operation["exclusive"], operation["reverse"]

    def function(own: Any, along: int) -> Any:
        return kernels.cumsum(own, along, False, *ends) if is_sum else kernels.cumprod(own, along, *ends)

    return builder.apply(rules.scan, x, axis, neutral=int(not is_sum), options={}, function=function)


@reads("cummax cummin")
def running_extreme(builder: Builder, operation: Operation) -> tuple[Computed, ...]:
    x, dtypes = operation["x"], [result.dtype for result in operation.results]

    def function(own: Any, along: int) -> Any:
        return getattr(kernels, operation.name)(own, along, dtypes[1])

    axis = operation.axis("axis", x.rank)
    return tuple(builder.apply_several(rules.scan, dtypes, x, axis, neutral=0, options={}, function=function))


@reads("argsort")
def sort(builder: Builder, operation: Operation) -> tuple[Computed, ...]:
    x = operation["x"]
    options = operation.axis("axis", x.rank), operation["descending"], operation["stable"]
    return tuple(builder.apply_several(rules.sort, [x.dtype, paddle.int64], x, *options))


@reads("topk")
def top(builder: Builder, operation: Operation) -> tuple[Computed, ...]:
    x, count = operation["x"], operation.number("k")
    require(operation["sorted"])
    count = int(count) if isinstance(count, float) else count
    options = operation.axis("axis", x.rank), count, operation["largest"], True
    return tuple(builder.apply_several(rules.top, [x.dtype, paddle.int64], x, *options))
