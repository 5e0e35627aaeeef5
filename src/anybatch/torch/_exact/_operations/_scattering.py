"""The scatter and index_* families of functions, which write through tensors of indices."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from anybatch._core import Tree
from anybatch._exact import OpCall, Value, rules
from anybatch.torch._exact._operations._arguments import TensorOrScalar
from anybatch.torch._exact._operations._table import Rewritten, functions_named, rewrite, rule

_LEGACY_REDUCTIONS = {None: None, "add": "sum", "multiply": "prod"}


def _with_in_place_form(name: str) -> list[Callable[..., Tree]]:
    return functions_named(f"{name} {name}_", torch, Tensor)


@rule(*_with_in_place_form("scatter"))
def scatter(
    call: OpCall,
    input: Value,
    dim: int,
    index: Value,
    src: TensorOrScalar | None = None,
    *,
    value: TensorOrScalar | None = None,
    reduce: str | None = None,
) -> Value:
    source = value if src is None else src
    return rules.scatter(call, input, input.axis(dim), index, source, _LEGACY_REDUCTIONS[reduce], True)


@rule(*_with_in_place_form("scatter_add"))
def scatter_add(call: OpCall, input: Value, dim: int, index: Value, src: Value) -> Value:
    return rules.scatter(call, input, input.axis(dim), index, src, "sum", True)


@rule(*_with_in_place_form("scatter_reduce"))
def scatter_reduce(
    call: OpCall, input: Value, dim: int, index: Value, src: Value, reduce: str, *, include_self: bool = True
) -> Value:
    return rules.scatter(call, input, input.axis(dim), index, src, reduce, include_self)


@rewrite(torch.index_add, Tensor.index_add)
def scaled_index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float) -> Tensor:
    return input.index_add(dim, index, _scaled(source, alpha))


@rewrite(Tensor.index_add_)
def scaled_index_add_(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float) -> Tensor:
    return input.index_add_(dim, index, _scaled(source, alpha))


def _scaled(source: Tensor, alpha: float) -> Tensor:
    # PyTorch converts the factor to the tensor's type first.
    return source * torch.tensor(alpha, dtype=source.dtype)


@rule(*_with_in_place_form("index_add"), *_with_in_place_form("index_copy"))
def index_write(call: OpCall, input: Value, dim: int, index: Value, source: Value) -> Value:
    call.tape.require(index.rank == 1)
    if "add" in call.name:
        return rules.put(call, input, input.axis(dim), [index], source, "add", general=False)
    return rules.put(call, input, input.axis(dim), [index], source, "replace", general=False)


@rule(*_with_in_place_form("index_fill"))
def index_fill(call: OpCall, input: Value, dim: int, index: Value, value: TensorOrScalar) -> Value:
    call.tape.require(index.rank == 1)
    return rules.put(call, input, input.axis(dim), [index], value, "fill")


@rule(*_with_in_place_form("index_put"))
def index_put(
    call: OpCall, input: Value, indices: Sequence[Value], values: Value, accumulate: bool = False
) -> Value:
    """Masks are indices by now: `_selection` rewrites them."""
    call.tape.require(len(indices) > 0)
    for index in indices:
        call.tape.require(isinstance(index, Value) and index.dtype in (torch.int64, torch.int32))
    return rules.put(call, input, 0, indices, values, "add" if accumulate else "replace")


@rewrite(torch.masked_scatter, Tensor.masked_scatter)
def masked_scatter_flat(input: Tensor, mask: Tensor, source: Tensor) -> Rewritten:
    return NotImplemented if source.ndim == 1 else input.masked_scatter(mask, source.reshape(-1))


@rewrite(Tensor.masked_scatter_)
def masked_scatter_flat_(input: Tensor, mask: Tensor, source: Tensor) -> Rewritten:
    return NotImplemented if source.ndim == 1 else input.masked_scatter_(mask, source.reshape(-1))


def _with_nothing_chosen(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """A dry run. A dummy mask is true everywhere, and would ask for more than the source has."""
    return input.masked_scatter(torch.zeros_like(mask), source)


def _with_nothing_chosen_(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    return input.masked_scatter_(torch.zeros_like(mask), source)


@rule(torch.masked_scatter, Tensor.masked_scatter, dry_run=_with_nothing_chosen)
@rule(Tensor.masked_scatter_, dry_run=_with_nothing_chosen_)
def masked_scatter(call: OpCall, input: Value, mask: Value, source: Value) -> Value:
    return rules.masked_scatter(call, input, mask, source)
