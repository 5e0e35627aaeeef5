"""Single random numbers, such as `torch.rand(())`.

In arithmetic with a sample such a number is noise, and each sample gets its own. Read in Python it is a choice,
such as to skip a layer, and is made once for the batch. Which it is shows only later, so each sample's number is
drawn, and if Python asks before anything has used them, all take the first.
"""

from typing import Any

import torch
from torch import Tensor

from anybatch._exact import Variable, spec_of
from anybatch.torch._exact._backend import Traits, elements_of
from anybatch.torch._exact._request import Request
from anybatch.torch._exact._trace import Trace

NOISE = object()
"""In an origin: random numbers that are not a single one."""


class Choice:
    def __init__(self, variable: Variable, runs: int) -> None:
        self.cell, self.runs = variable.cell, runs


def is_single_draw(request: Request) -> bool:
    name, args = request.about.name, request.args
    if name not in ("rand", "randn", "randint") or request.tensors or request.varies or request.has_batch:
        return False
    size: Any = request.kwargs.get("size", args[-1] if args else None)
    if name != "randint" and len(args) > 1:
        return False
    return (tuple(size) if isinstance(size, (tuple, list)) else (size,)) in ((), (1,))


def draw(request: Request, trace: Trace) -> Variable:
    numbers: list[Tensor] = [request.about.function(*request.args, **request.kwargs) for _ in trace.rows]
    first = numbers[0]
    traits = Traits(first.requires_grad, contiguous=True)
    spec = spec_of(first.shape, elements_of(first.dtype, first.device), lead=1, bounded=True, traits=traits)
    variable = Variable(spec, torch.stack(numbers), trace.rows)
    variable.origin = frozenset([Choice(variable, trace.runs)])
    return variable


def choose_once(variables: list[Variable], trace: Trace) -> None:
    """Python is about to read these. If only single draws decide them, give all samples the same."""
    origins = [variable.origin for variable in variables]
    if None in origins or any(NOISE in origin for origin in origins):
        return
    for choice in frozenset().union(*origins):
        if choice.runs == trace.runs:
            cell = choice.cell
            cell.tensor = cell.tensor[cell.rows.index(trace.rows[0])].expand_as(cell.tensor)
