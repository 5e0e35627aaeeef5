"""Stand-ins that outlive the model's call, in an attribute, a cache or a hook's list.

When the call ends, each turns into the real thing in place. A tensor that depends on the samples becomes what it
would be as an output: the padded batch. A tensor or size that only sizes decide, such as a cached table of
positions, becomes the last sample's, as after a loop.

If the samples ran in groups, a list gets an entry for each group. Where each group's tensor took the place of the
one before, as in `self.loss = ...`, the one that is left becomes the whole batch.
"""

import traceback
from typing import Any, NamedTuple
from weakref import ref

import numpy as np
import torch
from torch import Tensor, nn

from anybatch._exact import BATCH, Rows, Scope, Variable, leaving
from anybatch.torch._exact._aliases import ALIAS, Alias, alias_of, read
from anybatch.torch._exact._carried import remember
from anybatch.torch._exact._choices import draw_once
from anybatch.torch._exact._internals import is_pytorchs
from anybatch.torch._exact._list_stand_in import SampleList
from anybatch.torch._exact._outputs import Stacked, joined_tensor
from anybatch.torch._exact._samples import samples_of, stacked
from anybatch.torch._exact._size_stand_ins import KeptSize, Size
from anybatch.torch._exact._trace import DEAD, Note, Trace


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
    is_each_samples: bool
    """False if sizes and weights alone decide it."""


class _Settled(NamedTuple):
    tensor: "ref[Tensor]"
    variable: Variable
    rows: Rows


class Kept:
    def __init__(self, trace: Trace, model: nn.Module) -> None:
        self._trace, self._model = trace, model
        self.tensors: list[KeptTensor] = []
        """Those that are still stand-ins."""
        self._earlier: dict[Rows, list[_Settled]] = {}
        """For each group that has run, what it kept of its samples."""

    def collect(self, since: int) -> bool:
        """Take what the run that is ending has left alive. Returns whether a tensor is among it."""
        trace, rows, before = self._trace, self._trace.rows, len(self.tensors)
        has_sizes = False
        for item in alive(trace, since):
            if isinstance(item, Size):
                values = trace.table.of(rows).of_each(item.formula)
                if trace.has_custom_backward and len(set(values)) > 1:
                    trace.give_up("keeps a ragged size for the backward pass of a weight")
                item.settle(values[-1])
                has_sizes = True
            elif type(item) is SampleList:
                item.settle(rows)
            elif (alias := alias_of(item, trace)) is not None:
                self.tensors.append(self._kept(item, alias))
        # A tensor cannot change its contents while anything holds a weak reference to it.
        trace.issued[since:] = [DEAD] * (len(trace.issued) - since)
        if has_sizes:
            _replace_sizes(self._model)
        return len(self.tensors) > before

    def _kept(self, tensor: Tensor, alias: Alias) -> KeptTensor:
        trace, rows = self._trace, self._trace.rows
        variable = read(alias) if trace.stopped is None else alias.variable
        if trace.pinned:
            # It may come from a submodule's run for only some of these samples.
            made_for = trace.graph.rows_of(variable.cell) or rows
            rows = tuple(row for row in rows if row in made_for) or made_for
        is_each_samples = variable.origin is None or bool(variable.origin and _axis(variable) is not None)
        # Random numbers without a batch axis, such as a projection made on the first call, are the model's own.
        if variable.origin and not is_each_samples and not draw_once(variable.origin, rows[-1], trace):
            trace.give_up("keeps random numbers that it has drawn")
        (result,) = trace.graph.add(leaving(variable.spec, trace.backend.mode()), [variable], Scope(rows))
        return KeptTensor(tensor, result, rows, is_each_samples)

    def settle(self) -> None:
        """Turn each stand-in whose value has been computed into a real tensor."""
        waiting = []
        for kept in self.tensors:
            if kept.variable.cell.tensor is None:
                waiting.append(kept)
            elif not kept.is_each_samples:
                _become(kept.stand_in, samples_of(self._trace, kept.variable, kept.rows[-1:])[0])
            elif self._settle_as_batch(kept.stand_in, [kept]) and kept.rows != self._trace.table.rows:
                settled = _Settled(ref(kept.stand_in), kept.variable, kept.rows)
                self._earlier.setdefault(kept.rows, []).append(settled)
        self.tensors = waiting

    def settle_at_the_end(self) -> None:
        trace = self._trace
        if self._earlier and not trace.has_isolated:
            last = [kept for kept in self.tensors if kept.is_each_samples]
            groups = list(self._earlier.values())
            is_complete = all(len(group) == len(last) for group in groups)
            for place, settled in enumerate(zip(*groups)):
                if any(entry.tensor() is not None for entry in settled):
                    continue
                if is_complete and self._settle_as_batch(last[place].stand_in, [*settled, last[place]]):
                    self.tensors = [kept for kept in self.tensors if kept is not last[place]]
                elif last:
                    trace.notes.append(Note((), "runs in groups, and keeps a tensor of only the last"))
        self.settle()

    def _settle_as_batch(self, tensor: Tensor, pieces: list[KeptTensor | _Settled]) -> bool:
        trace = self._trace
        variables = [piece.variable for piece in pieces]
        kinds = {(len(variable.spec.shape), variable.spec.elements) for variable in variables}
        if len(kinds) > 1 or any(variable.cell.tensor is None for variable in variables):
            return False
        rows, axis = [row for piece in pieces for row in piece.rows], _axis(variables[0])
        if len(rows) == 1 and (axis is None or len(trace.table.rows) == 1):
            # This is what a plain call on that sample would have left.
            return _become(tensor, samples_of(trace, variables[0], pieces[0].rows)[0])
        column = []
        for piece in pieces:
            shapes = trace.table.of(piece.rows).shapes(piece.variable.spec.shape)
            column.append(Stacked(stacked(trace, piece.variable, piece.rows), shapes))
        order = np.argsort(rows).tolist()
        batch, _ = joined_tensor(column, order, [axis])
        if not _become(tensor, batch[:]):
            return False
        shapes = np.concatenate([entry.shapes for entry in column])[order]
        remember(tensor, shapes, axis if len(rows) == len(trace.table.rows) else None)
        return True


def _axis(variable: Variable) -> int | None:
    return next((axis for axis, length in enumerate(variable.spec.shape) if length is BATCH), None)


def _become(tensor: Tensor, real: Tensor) -> bool:
    attributes = own_attributes(tensor)
    try:
        torch.utils.swap_tensors(tensor, real)
    except RuntimeError:
        # PyTorch itself still holds it, in a graph that will not be used.
        return False
    vars(tensor).update(attributes)
    return True


def own_attributes(tensor: Tensor) -> dict[str, Any]:
    """What the model has set on a tensor."""
    return {name: value for name, value in vars(tensor).items() if name != ALIAS and not is_pytorchs(name)}


def _replace_sizes(model: nn.Module) -> None:
    """Put real numbers where modules have stored sizes: in attributes, or in the lists and dicts that those hold."""
    for module in model.modules():
        _with_numbers(vars(module), depth=3)


def _with_numbers(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind is KeptSize:
        return value.value
    if not depth:
        return value
    if kind is dict or kind is list:
        for key, item in list(value.items() if kind is dict else enumerate(value)):
            if (replaced := _with_numbers(item, depth - 1)) is not item:
                value[key] = replaced
    elif kind is tuple or kind is torch.Size:
        items = [_with_numbers(item, depth - 1) for item in value]
        if any(new is not old for new, old in zip(items, value)):
            return kind(items)
    return value
