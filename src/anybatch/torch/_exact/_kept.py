"""Stand-ins that outlive the model's call, in an attribute, a cache or a hook's list.

When the call ends, each turns into the real thing in place. A tensor that depends on the samples becomes what it
would be as an output: the padded batch. A tensor or size that only sizes decide, such as a cached table of
positions, becomes the last sample's, as after a loop.

A later call may read such a batch, as a model with a recurrent state does. Each sample then gets its own row.
"""

import traceback
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from anybatch._dtypes import Array
from anybatch._errors import BatchError
from anybatch._exact import BATCH, Dim, Rows, Scope, Variable, leaving
from anybatch.torch._exact._aliases import ALIAS, Family, alias_of, may_share, read, stand_in
from anybatch.torch._exact._kernels import crop
from anybatch.torch._exact._list_stand_in import SampleList
from anybatch.torch._exact._nested import flatten
from anybatch.torch._exact._samples import from_samples, samples_of, shape_for, stacked
from anybatch.torch._exact._size_stand_ins import KeptSize, Size
from anybatch.torch._exact._trace import BEFORE_THE_CALL, DEAD, Trace


@dataclass(frozen=True)
class Carried:
    """A batch that a call left behind."""

    tensor: "ref[Tensor]"
    shapes: Array
    axis: int | None
    """The model's own batch axis. None if it has none, or if the batch holds only some of the call's samples."""


CARRIED: dict[int, Carried] = {}
"""By identity."""


def alive(trace: Trace, since: int) -> list[Any]:
    while trace.memos:
        trace.memos.pop().cache_clear()
    found = [reference() for reference in trace.issued[since:]]
    return [item for item in found if item is not None]


def clear_frames(error: BaseException | None) -> None:
    """An error holds the locals of every frame that it left, and their stand-ins would count as kept."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


class KeptTensor(NamedTuple):
    stand_in: Tensor
    variable: Variable
    rows: Rows
    is_batch: bool
    """Whether the values of several samples decide it."""


class Kept:
    def __init__(self, trace: Trace, model: nn.Module) -> None:
        self._trace, self._model = trace, model
        self.tensors: list[KeptTensor] = []
        """Those that are still stand-ins."""

    def collect(self, since: int) -> bool:
        """Take what the run that is ending has left alive. Returns whether a tensor is among it."""
        trace, rows, before = self._trace, self._trace.rows, len(self.tensors)
        has_sizes = False
        for item in alive(trace, since):
            if isinstance(item, Size):
                item.settle(trace.table.of(rows).of_each(item.formula)[-1])
                has_sizes = True
            elif type(item) is SampleList:
                item.settle(rows)
            elif (alias := alias_of(item, trace)) is not None:
                variable = read(alias) if trace.stopped is None else alias.variable
                own = rows
                if trace.pinned:
                    # It may come from a submodule's run for only some of these samples.
                    made_for = trace.graph.rows_of(variable.cell) or rows
                    own = tuple(row for row in rows if row in made_for) or made_for
                (result,) = trace.graph.add(
                    leaving(variable.spec, trace.backend.mode()), [variable], Scope(own)
                )
                self.tensors.append(KeptTensor(item, result, own, variable.origin is None and len(own) > 1))
        # A tensor cannot change its contents while anything holds a weak reference to it.
        trace.issued[since:] = [DEAD] * (len(trace.issued) - since)
        if has_sizes:
            _replace_sizes(self._model)
        return len(self.tensors) > before

    def settle(self) -> None:
        """Turn each stand-in whose value has been computed into a real tensor."""
        waiting = []
        for kept in self.tensors:
            if kept.variable.cell.tensor is None:
                waiting.append(kept)
            elif kept.is_batch:
                self._settle_as_batch(kept)
            else:
                _become(kept.stand_in, samples_of(self._trace, kept.variable, kept.rows[-1:])[0])
        self.tensors = waiting

    def _settle_as_batch(self, kept: KeptTensor) -> None:
        table, shape = self._trace.table, kept.variable.spec.shape
        batch = stacked(self._trace, kept.variable, kept.rows)
        axis = next((axis for axis, length in enumerate(shape) if length is BATCH), None)
        batch = batch[:] if axis is None else batch.squeeze(axis + 1).movedim(0, axis)
        if _become(kept.stand_in, batch):
            key = id(kept.stand_in)
            reference = ref(kept.stand_in, lambda _: CARRIED.pop(key, None))
            shapes = table.of(kept.rows).shapes(shape)
            CARRIED[key] = Carried(reference, shapes, axis if kept.rows == table.rows else None)


def _become(tensor: Tensor, real: Tensor) -> bool:
    attributes = {
        name: value for name, value in vars(tensor).items() if name not in (ALIAS, "__torch_dispatch__")
    }
    try:
        torch.utils.swap_tensors(tensor, real)
    except RuntimeError:
        # PyTorch itself still holds it, in a graph that will not be used.
        return False
    vars(tensor).update(attributes)
    return True


def _replace_sizes(model: nn.Module) -> None:
    """Put real numbers where modules have stored sizes, alone or as a shape."""
    for module in model.modules():
        attributes = vars(module)
        for name, value in list(attributes.items()):
            if type(value) is KeptSize:
                attributes[name] = value.value
            elif type(value) in (tuple, list, torch.Size) and any(type(item) is KeptSize for item in value):
                numbers = [item.value if type(item) is KeptSize else item for item in value]
                if type(value) is list:
                    value[:] = numbers
                else:
                    attributes[name] = type(value)(numbers)


def carried_over(tensor: Tensor, trace: Trace) -> Tensor:
    """A stand-in for a batch that an earlier call left behind."""
    carried, rows = CARRIED[id(tensor)], trace.table.rows
    if carried.axis is None or len(carried.shapes) != len(rows):
        trace.stop(_not_a_row_each(tensor))
    batch = tensor.movedim(carried.axis, 0).unsqueeze(carried.axis + 1)
    shapes = carried.shapes.tolist()
    shape: list[Dim] = shape_for(trace, shapes, rows, trace.input_symbols)
    shape[carried.axis] = BATCH
    result = stand_in(trace, from_samples(trace, list(map(crop, batch.unbind(), shapes)), rows, shape))
    may_share(result, [Family(BEFORE_THE_CALL, real=True)])
    return result


class RefusingCarried(TorchFunctionMode):
    """For a plain call on one sample, which would take a batch that an earlier call left for its own."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for leaf in flatten((args, kwargs)):
            if id(leaf) in CARRIED:
                raise _not_a_row_each(leaf)
        return func(*args, **(kwargs or {}))


def _not_a_row_each(tensor: Tensor) -> BatchError:
    return BatchError(
        f"The model reads a tensor of shape {tuple(tensor.shape)} that it kept from other samples, and it has no "
        "row for each of these.\nReset that state before the call. If samples should update it one after another, "
        "make it a buffer:\n  self.register_buffer(NAME, INITIAL_VALUE)"
    )
