"""Single random numbers, such as `torch.rand(())`.

    x * torch.rand(())            noise: each sample gets its own number
    if torch.rand(()) < 0.1:      a choice, such as to skip a layer: it is made once for the batch

Which of the two it is shows only after the draw. So a number is drawn for each sample, and if Python reads it before
any operation has used it, all samples take the first one.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from anybatch._exact import Variable, spec_of
from anybatch.torch._exact._reader._intercepted import InterceptedCall
from anybatch.torch._exact._reader._shared import NOT_FROM_DATA
from anybatch.torch._exact._tensor_traits import TorchTraits, elements_of
from anybatch.torch._exact._tracing import TorchTrace


class RandomDraw:
    """An entry in a variable's `origin`: random numbers that do not depend on any sample's values."""

    def __init__(self, variable: Variable, evaluations: int, *, is_scalar: bool) -> None:
        self.cell = variable.cell
        self.evaluations = evaluations
        """The trace's count of evaluations at the draw. While that stays the same, nothing has used the numbers."""
        self.is_scalar = is_scalar
        self.chosen: Tensor | None = None
        """The number that all samples got, if Python has read it."""


def is_scalar_draw(call: InterceptedCall) -> bool:
    """Whether the call draws one number, from arguments that all samples share."""
    name, args = call.info.name, call.args
    if name not in ("rand", "randn", "randint"):
        return False
    if call.tensors or call.has_stand_ins or call.has_batch_length:
        return False
    if name != "randint" and len(args) > 1:
        return False
    size = call.kwargs.get("size", args[-1] if args else None)
    shape = tuple(size) if isinstance(size, (tuple, list)) else (size,)
    return shape in ((), (1,))


def draw_scalars(call: InterceptedCall, trace: TorchTrace) -> Variable:
    """Each sample's number. Code that runs again for other samples repeats the choices that it made before."""
    key = (call.info.function, call.cache_key)
    index = trace.draw_index
    trace.draw_index += 1
    if index < len(trace.scalar_draws):
        earlier_key, earlier_draw = trace.scalar_draws[index]
        if earlier_key == key and earlier_draw.chosen is not None:
            variable = _variable_for([earlier_draw.chosen] * len(trace.rows), trace)
            variable.origin = NOT_FROM_DATA
            return variable

    device = torch.device(call.kwargs.get("device") or torch.get_default_device())
    with trace.drawing(device, call.kwargs.get("generator")):
        numbers = [call.info.function(*call.args, **call.kwargs) for _ in trace.rows]
    variable = _variable_for(numbers, trace)
    draw = RandomDraw(variable, trace.evaluations, is_scalar=True)
    variable.origin = frozenset([draw])
    if index == len(trace.scalar_draws):
        trace.scalar_draws.append((key, draw))
    return variable


def _variable_for(numbers: list[Tensor], trace: TorchTrace) -> Variable:
    first = numbers[0]
    traits = TorchTraits(first.requires_grad, contiguous=True)
    spec = spec_of(
        first.shape, elements_of(first.dtype, first.device), axis_offset=1, bounded=True, traits=traits
    )
    return Variable(spec, torch.stack(numbers), trace.rows)


def share_scalar_draws(variables: list[Variable], trace: TorchTrace) -> None:
    """Python is about to read these. If only scalar draws decide them, give all samples the first one's numbers."""
    draws: set[RandomDraw] = set()
    for variable in variables:
        if variable.origin is None:
            return
        draws.update(variable.origin)
    if all(draw.is_scalar for draw in draws):
        share_draws(draws, trace.rows[0], trace)


def share_draws(draws: Iterable[RandomDraw], row: int, trace: TorchTrace) -> bool:
    """Give all samples the numbers of one. Returns False if some have been used already, so that it is too late."""
    is_in_time = True
    for draw in draws:
        cell = draw.cell
        if draw.evaluations != trace.evaluations or cell.tensor is None:
            is_in_time = False
            continue
        assert cell.rows is not None
        draw.chosen = cell.tensor[cell.rows.index(row)]
        cell.tensor = draw.chosen.expand_as(cell.tensor)
    return is_in_time or len(trace.rows) == 1
