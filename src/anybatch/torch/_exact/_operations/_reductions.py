"""PyTorch's reductions, softmax, running totals and Fourier transforms."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch._core import Tree
from anybatch._exact import Expr, OpCall, Value, rules
from anybatch.torch._exact._operations._arguments import AxisArgument, as_list
from anybatch.torch._exact._operations._table import Rewritten, functions_named, rewrite, rule


def _axes(dim: AxisArgument | None) -> list[int] | None:
    """PyTorch takes an empty list for all the axes."""
    if dim is None:
        return None
    return as_list([dim]) or None


@rule(*functions_named("sum nansum prod any all amax amin count_nonzero", torch, Tensor))
def reduce(
    call: OpCall,
    input: Value,
    dim: AxisArgument | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Value:
    # For these two, an empty list means no axis.
    call.tape.require(call.name not in ("any", "all") or dim not in ((), []))
    how = {"amax": "max", "amin": "min"}.get(call.name, call.name)
    return rules.reduce(call, input, _axes(dim), how=how, keepdim=keepdim)


@rule(torch.mean, Tensor.mean)
def mean(
    call: OpCall,
    input: Value,
    dim: AxisArgument | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Value:
    return rules.mean(call, input, _axes(dim), keepdim=keepdim)


@rule(*functions_named("max min", torch, Tensor))
def extremum(
    call: OpCall, input: Value, dim: int | None = None, keepdim: bool = False
) -> Value | list[Value]:
    if dim is None:
        return rules.reduce(call, input, None, how=call.name, keepdim=False)
    return rules.extremum(call, input, dim, largest=call.name == "max", keepdim=keepdim)


@rewrite(torch.max, Tensor.max)
def larger(input: Tensor, other: object) -> Rewritten:
    return torch.maximum(input, other) if isinstance(other, Tensor) else NotImplemented


@rewrite(torch.min, Tensor.min)
def smaller(input: Tensor, other: object) -> Rewritten:
    return torch.minimum(input, other) if isinstance(other, Tensor) else NotImplemented


@rule(*functions_named("argmax argmin", torch, Tensor))
def extremum_index(call: OpCall, input: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return rules.extremum_index(call, input, dim, largest=call.name == "argmax", keepdim=keepdim)


@rule(*functions_named("var std var_mean std_mean", torch, Tensor))
def variance(
    call: OpCall,
    input: Value,
    dim: AxisArgument | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Value | list[Value]:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if correction is None:
        correction = 1 if unbiased is None or unbiased else 0
    root = call.name.startswith("std")
    results = rules.variance(call, input, _axes(dim), correction=correction, keepdim=keepdim, root=root)
    return results if call.name.endswith("mean") else results[0]


@rule(torch.linalg.vector_norm, torch.linalg.norm)
def norm(
    call: OpCall,
    x: Value,
    ord: Any = None,
    dim: AxisArgument | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Value:
    axes = _axes(dim)
    if ord in (None, "fro"):
        ord = 2
    elif call.function is torch.linalg.norm:
        # Over two axes, any other order means a matrix norm.
        call.tape.require(len(axes or x.shape) == 1)
    call.tape.require(isinstance(ord, int | float))
    return rules.vector_norm(call, x, axes, order=ord, keepdim=keepdim)


@rewrite(torch.cosine_similarity)
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    x1, x2 = torch.broadcast_tensors(x1, x2)
    return (F.normalize(x1, dim=dim, eps=eps) * F.normalize(x2, dim=dim, eps=eps)).sum(dim)


@rule(*functions_named("softmax log_softmax", torch, Tensor, torch.special))
def softmax(call: OpCall, input: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    return rules.softmax(call, input, dim, log="log" in call.name)


@rule(*functions_named("logsumexp", torch, Tensor, torch.special))
def logsumexp(call: OpCall, input: Value, dim: AxisArgument, keepdim: bool = False) -> Value:
    return rules.logsumexp(call, input, _axes(dim), keepdim=keepdim)


@rule(*functions_named("cumsum cumprod logcumsumexp cummax cummin", torch, Tensor))
def scan(call: OpCall, input: Value, dim: int, **options: Tree) -> Value | list[Value]:
    return rules.scan(call, input, dim, neutral=1 if call.name == "cumprod" else 0, options=options)


@rule(*functions_named("fft ifft rfft irfft", torch.fft))
def fourier_transform(
    call: OpCall, input: Value, n: int | Expr | None = None, dim: int = -1, norm: str | None = None
) -> Value:
    return rules.fourier_transform(call, input, dim, options={"n": n, "norm": norm})
