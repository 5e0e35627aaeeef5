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


class Draw:
    """In a variable's origin: random numbers that no sample's values went into."""

    def __init__(self, variable: Variable, runs: int, *, is_single: bool) -> None:
        self.cell, self.runs, self.is_single = variable.cell, runs, is_single
        self.chosen: Tensor | None = None
        """The number that all samples got, if Python has read it."""


def is_single_draw(request: Request) -> bool:
    name, args = request.about.name, request.args
    if name not in ("rand", "randn", "randint") or request.tensors or request.varies or request.has_batch:
        return False
    size: Any = request.kwargs.get("size", args[-1] if args else None)
    if name != "randint" and len(args) > 1:
        return False
    return (tuple(size) if isinstance(size, (tuple, list)) else (size,)) in ((), (1,))


def draw(request: Request, trace: Trace) -> Variable:
    """Each sample's number. Code that runs again for other samples makes the choices that it made before."""
    key, place = (request.about.function, request.outline), trace.choice
    trace.choice += 1
    if place < len(trace.choices) and trace.choices[place][0] == key:
        chosen = trace.choices[place][1].chosen
        if chosen is not None:
            return _variable([chosen] * len(trace.rows), trace, frozenset())
    device = torch.device(request.kwargs.get("device") or torch.get_default_device())
    with trace.drawing(device, request.kwargs.get("generator")):
        numbers = [request.about.function(*request.args, **request.kwargs) for _ in trace.rows]
    variable = _variable(numbers, trace, None)
    drawn = Draw(variable, trace.runs, is_single=True)
    variable.origin = frozenset([drawn])
    if place == len(trace.choices):
        trace.choices.append((key, drawn))
    return variable


def _variable(numbers: list[Tensor], trace: Trace, origin: Any) -> Variable:
    first = numbers[0]
    traits = Traits(first.requires_grad, contiguous=True)
    spec = spec_of(first.shape, elements_of(first.dtype, first.device), lead=1, bounded=True, traits=traits)
    variable = Variable(spec, torch.stack(numbers), trace.rows)
    variable.origin = origin
    return variable


def choose_once(variables: list[Variable], trace: Trace) -> None:
    """Python is about to read these. If only single draws decide them, give all samples the same."""
    origins = [variable.origin for variable in variables]
    if None not in origins and all(each.is_single for origin in origins for each in origin):
        draw_once(frozenset().union(*origins), trace.rows[0], trace)


def draw_once(draws: frozenset[Draw], row: int, trace: Trace) -> bool:
    """Give all samples the numbers of one. Returns False if that is too late for some, which have been used."""
    unused = [each for each in draws if each.runs == trace.runs and each.cell.tensor is not None]
    for each in unused:
        cell = each.cell
        assert cell.rows is not None
        each.chosen = cell.tensor[cell.rows.index(row)]
        cell.tensor = each.chosen.expand_as(cell.tensor)
    return len(unused) == len(draws) or len(trace.rows) == 1
