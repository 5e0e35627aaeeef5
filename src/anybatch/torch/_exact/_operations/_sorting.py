"""sort, argsort and topk."""

import torch
from torch import Tensor

from anybatch._exact import Dim, OpCall, Value, rules
from anybatch.torch._exact._operations._arguments import as_lengths
from anybatch.torch._exact._operations._table import functions_named, rule


@rule(torch.sort, Tensor.sort)
def sort(
    call: OpCall, input: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = False
) -> list[Value]:
    return rules.sort(call, input, input.axis(dim), descending, bool(stable))


@rule(torch.argsort, Tensor.argsort)
def argsort(
    call: OpCall, input: Value, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> Value:
    return rules.sort(call, input, input.axis(dim), descending, stable)[0]


@rule(*functions_named("topk", torch, Tensor))
def topk(
    call: OpCall, input: Value, k: Dim, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    (count,) = as_lengths([k])
    return rules.top(call, input, input.axis(dim), count, largest, sorted)
