"""Stand-ins that outlive the model's call, in an attribute, a cache or a hook's list.

When the call ends, each turns into the real thing in place. A tensor that depends on the samples becomes what it
would be as an output: the padded batch. A tensor or size that only sizes decide, such as a cached table of
positions, becomes the last sample's, as after a loop.

If the samples ran in groups, a list gets an entry for each group. Where each group's tensor took the place of the
one before, as in `self.loss = ...`, the one that is left becomes the whole batch.
"""

from typing import Any, NamedTuple
from weakref import ref

import numpy as np
import torch
from torch import Tensor, nn

from anybatch._exact import BATCH, Rows, Scope, Variable, leaving
from anybatch.torch._exact._outputs._joining import StackedOutput, joined_tensor
from anybatch.torch._exact._reader import share_draws
from anybatch.torch._exact._stand_ins import (
    Alias,
    ResolvedSize,
    SampleList,
    SymbolicSize,
    alias_of,
    own_attributes,
    read_variable,
    register_carried,
    samples_of,
    stacked_tensor,
)
from anybatch.torch._exact._tracing import DEAD, FallbackNote, TorchTrace, live_stand_ins


class RetainedTensor(NamedTuple):
    tensor: Tensor
    variable: Variable
    rows: Rows
    is_per_sample_tensor: bool
    """False if sizes and weights alone decide it."""


class _ResolvedTensor(NamedTuple):
    tensor: "ref[Tensor]"
    variable: Variable
    rows: Rows


class RetainedStandIns:
    def __init__(self, trace: TorchTrace, model: nn.Module) -> None:
        self._trace, self._model = trace, model
        self.tensors: list[RetainedTensor] = []
        """Those that are still stand-ins."""
        self._earlier: dict[Rows, list[_ResolvedTensor]] = {}
        """For each group that has run, what it kept of its samples."""

    def collect(self, since: int) -> bool:
        """Take what the run that is ending has left alive. Returns whether a tensor is among it."""
        trace, rows, before = self._trace, self._trace.rows, len(self.tensors)
        has_sizes = False
        for item in live_stand_ins(trace, since):
            if isinstance(item, SymbolicSize):
                values = trace.table.of(rows).of_each(item.formula)
                if trace.has_custom_backward and len(set(values)) > 1:
                    trace.fall_back_module("keeps a ragged size for the backward pass of a weight")
                item.resolve(values[-1])
                has_sizes = True
            elif type(item) is SampleList:
                item.resolve(rows)
            elif (alias := alias_of(item, trace)) is not None:
                self.tensors.append(self._retain(item, alias))
        # A tensor cannot change its contents while anything holds a weak reference to it.
        trace.stand_ins[since:] = [DEAD] * (len(trace.stand_ins) - since)
        if has_sizes:
            _replace_sizes(self._model)
        return len(self.tensors) > before

    def _retain(self, tensor: Tensor, alias: Alias) -> RetainedTensor:
        trace, rows = self._trace, self._trace.rows
        variable = read_variable(alias) if trace.stopped is None else alias.variable
        if trace.pinned:
            # It may come from a submodule's run for only some of these samples.
            made_for = trace.graph.rows_of(variable.cell) or rows
            rows = tuple(row for row in rows if row in made_for) or made_for
        is_per_sample_tensor = variable.origin is None or bool(
            variable.origin and _batch_axis_of(variable) is not None
        )
        # Random numbers without a batch axis, such as a projection made on the first call, are the model's own.
        if variable.origin and not is_per_sample_tensor and not share_draws(variable.origin, rows[-1], trace):
            trace.fall_back_module("keeps random numbers that it has drawn")
        (result,) = trace.graph.add(leaving(variable.spec, trace.backend.mode()), [variable], Scope(rows))
        return RetainedTensor(tensor, result, rows, is_per_sample_tensor)

    def resolve(self) -> None:
        """Turn each stand-in whose value has been computed into a real tensor."""
        waiting = []
        for retained in self.tensors:
            if retained.variable.cell.tensor is None:
                waiting.append(retained)
            elif not retained.is_per_sample_tensor:
                _swap_in(retained.tensor, samples_of(self._trace, retained.variable, retained.rows[-1:])[0])
            elif (
                self._resolve_as_batch(retained.tensor, [retained])
                and retained.rows != self._trace.table.rows
            ):
                resolved = _ResolvedTensor(ref(retained.tensor), retained.variable, retained.rows)
                self._earlier.setdefault(retained.rows, []).append(resolved)
        self.tensors = waiting

    def resolve_at_the_end(self) -> None:
        trace = self._trace
        if self._earlier and not trace.has_isolated:
            last = [retained for retained in self.tensors if retained.is_per_sample_tensor]
            groups = list(self._earlier.values())
            is_complete = all(len(group) == len(last) for group in groups)
            for place, resolved in enumerate(zip(*groups)):
                if any(entry.tensor() is not None for entry in resolved):
                    continue
                if is_complete and self._resolve_as_batch(last[place].tensor, [*resolved, last[place]]):
                    self.tensors = [retained for retained in self.tensors if retained is not last[place]]
                elif last:
                    trace.notes.append(
                        FallbackNote((), "runs in groups, and keeps a tensor of only the last")
                    )
        self.resolve()

    def _resolve_as_batch(self, tensor: Tensor, pieces: list[RetainedTensor | _ResolvedTensor]) -> bool:
        trace = self._trace
        variables = [piece.variable for piece in pieces]
        kinds = {(len(variable.spec.shape), variable.spec.elements) for variable in variables}
        if len(kinds) > 1 or any(variable.cell.tensor is None for variable in variables):
            return False
        rows, axis = [row for piece in pieces for row in piece.rows], _batch_axis_of(variables[0])
        if len(rows) == 1 and (axis is None or len(trace.table.rows) == 1):
            # This is what a plain call on that sample would have left.
            return _swap_in(tensor, samples_of(trace, variables[0], pieces[0].rows)[0])
        column = []
        for piece in pieces:
            shapes = trace.table.of(piece.rows).shapes(piece.variable.spec.shape)
            column.append(StackedOutput(stacked_tensor(trace, piece.variable, piece.rows), shapes))
        order = np.argsort(rows).tolist()
        batch, _ = joined_tensor(column, order, [axis])
        if not _swap_in(tensor, batch[:]):
            return False
        shapes = np.concatenate([entry.shapes for entry in column])[order]
        register_carried(tensor, shapes, axis if len(rows) == len(trace.table.rows) else None)
        return True


def _batch_axis_of(variable: Variable) -> int | None:
    return next((axis for axis, length in enumerate(variable.spec.shape) if length is BATCH), None)


def _swap_in(tensor: Tensor, real: Tensor) -> bool:
    attributes = own_attributes(tensor)
    try:
        torch.utils.swap_tensors(tensor, real)
    except RuntimeError:
        # PyTorch itself still holds it, in a graph that will not be used.
        return False
    vars(tensor).update(attributes)
    return True


def _replace_sizes(model: nn.Module) -> None:
    """Put real numbers where modules have stored sizes: in attributes, or in the lists and dicts that those hold."""
    for module in model.modules():
        _with_numbers(vars(module), depth=3)


def _with_numbers(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind is ResolvedSize:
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
