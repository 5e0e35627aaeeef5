"""Single random numbers, such as `torch.rand(())`.

In arithmetic with a sample such a number is noise, and each sample gets its own. Read in Python it is a choice,
such as to skip a layer, and is made once for the batch. Which it is shows only later, so each sample's number is
drawn, and if Python asks before anything has used them, all take the first.
"""

from typing import Any

import torch
from torch import Tensor

from anybatch._exact import Variable, spec_of
from anybatch.torch._exact._reader._intercepted import InterceptedCall
from anybatch.torch._exact._tensor_traits import TorchTraits, elements_of
from anybatch.torch._exact._tracing import TorchTrace


class RandomDraw:
    """In a variable's origin: random numbers that no sample's values went into."""

    def __init__(self, variable: Variable, evaluations: int, *, is_scalar: bool) -> None:
        self.cell, self.evaluations, self.is_scalar = variable.cell, evaluations, is_scalar
        self.chosen: Tensor | None = None
        """The number that all samples got, if Python has read it."""


def is_scalar_draw(call: InterceptedCall) -> bool:
    name, args = call.info.name, call.args
    if (
        name not in ("rand", "randn", "randint")
        or call.tensors
        or call.has_stand_ins
        or call.has_batch_length
    ):
        return False
    size: Any = call.kwargs.get("size", args[-1] if args else None)
    if name != "randint" and len(args) > 1:
        return False
    return (tuple(size) if isinstance(size, (tuple, list)) else (size,)) in ((), (1,))


def draw_scalars(call: InterceptedCall, trace: TorchTrace) -> Variable:
    """Each sample's number. Code that runs again for other samples makes the choices that it made before."""
    key, place = (call.info.function, call.cache_key), trace.draw_index
    trace.draw_index += 1
    if place < len(trace.scalar_draws) and trace.scalar_draws[place][0] == key:
        chosen = trace.scalar_draws[place][1].chosen
        if chosen is not None:
            return _variable([chosen] * len(trace.rows), trace, frozenset())
    device = torch.device(call.kwargs.get("device") or torch.get_default_device())
    with trace.drawing(device, call.kwargs.get("generator")):
        numbers = [call.info.function(*call.args, **call.kwargs) for _ in trace.rows]
    variable = _variable(numbers, trace, None)
    drawn = RandomDraw(variable, trace.evaluations, is_scalar=True)
    variable.origin = frozenset([drawn])
    if place == len(trace.scalar_draws):
        trace.scalar_draws.append((key, drawn))
    return variable


def _variable(numbers: list[Tensor], trace: TorchTrace, origin: Any) -> Variable:
    first = numbers[0]
    traits = TorchTraits(first.requires_grad, contiguous=True)
    spec = spec_of(first.shape, elements_of(first.dtype, first.device), lead=1, bounded=True, traits=traits)
    variable = Variable(spec, torch.stack(numbers), trace.rows)
    variable.origin = origin
    return variable


def share_scalar_draws(variables: list[Variable], trace: TorchTrace) -> None:
    """Python is about to read these. If only single draws decide them, give all samples the same."""
    origins = [variable.origin for variable in variables]
    if None not in origins and all(each.is_scalar for origin in origins for each in origin):
        share_draws(frozenset().union(*origins), trace.rows[0], trace)


def share_draws(draws: frozenset[RandomDraw], row: int, trace: TorchTrace) -> bool:
    """Give all samples the numbers of one. Returns False if that is too late for some, which have been used."""
    unused = [
        each for each in draws if each.evaluations == trace.evaluations and each.cell.tensor is not None
    ]
    for each in unused:
        cell = each.cell
        assert cell.rows is not None
        each.chosen = cell.tensor[cell.rows.index(row)]
        cell.tensor = each.chosen.expand_as(cell.tensor)
    return len(unused) == len(draws) or len(trace.rows) == 1
