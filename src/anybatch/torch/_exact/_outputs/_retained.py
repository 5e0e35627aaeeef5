"""Stand-ins that outlive the model's call, in an attribute, a cache or a hook's list.

When the call ends, each turns into the real thing in place. A tensor that depends on the samples becomes what it
would be as an output: the padded batch. A tensor or size that only sizes decide, such as a cached table of
positions, becomes the last sample's, as after a loop.

If the samples ran in groups, a list gets an entry for each group. Where each group's tensor took the place of the
one before, as in `self.loss = ...`, the one that is left becomes the whole batch.
"""

from typing import NamedTuple
from weakref import ref

import numpy as np
import torch
from torch import Tensor, nn

from anybatch._core import Tree
from anybatch._exact import BATCH, Rows, Scope, Variable, lower_output
from anybatch.torch._exact._outputs._joining import StackedOutput, join_tensors, shapes_in_order
from anybatch.torch._exact._reader import NOT_FROM_DATA, share_draws
from anybatch.torch._exact._stand_ins import (
    Alias,
    ResolvedSize,
    SampleList,
    SizeStandIn,
    alias_of,
    own_attributes,
    read_variable,
    register_carried,
    samples_of,
    stacked_tensor,
)
from anybatch.torch._exact._tracing import DEAD_REFERENCE, FallbackNote, TorchTrace, live_stand_ins

_DEEPEST_STORED_SIZE = 3


class RetainedTensor(NamedTuple):
    tensor: Tensor
    """The stand-in that the model holds."""
    variable: Variable
    rows: Rows
    depends_on_samples: bool
    """False if sizes and weights alone decide it."""


class _ResolvedTensor(NamedTuple):
    """A tensor that an earlier group left. Once the model drops it, a later group's has taken its place."""

    tensor: "ref[Tensor]"
    variable: Variable
    rows: Rows


class RetainedStandIns:
    """Collects the stand-ins that outlive each run of the model, and turns them into real values."""

    def __init__(self, trace: TorchTrace, model: nn.Module) -> None:
        self._trace = trace
        self._model = model
        self.tensors: list[RetainedTensor] = []
        """Those that are still stand-ins."""
        self._earlier_groups: dict[Rows, list[_ResolvedTensor]] = {}
        """For each group that has run, the tensors of its samples that the model retained."""

    def collect(self, since: int) -> bool:
        """Take the stand-ins that the run which is ending has left alive. Returns whether a tensor is among them."""
        trace = self._trace
        rows = trace.rows
        earlier_count = len(self.tensors)
        has_sizes = False
        for item in live_stand_ins(trace, since):
            if isinstance(item, SizeStandIn):
                values = trace.table.of(rows).of_each(item.formula)
                if trace.has_custom_backward and len(set(values)) > 1:
                    trace.fall_back_module("keeps a ragged size for the backward pass of a weight")
                item.resolve(values[-1])
                has_sizes = True
            elif type(item) is SampleList:
                item.resolve(rows)
            elif isinstance(item, Tensor):
                alias = alias_of(item, trace)
                if alias is not None:
                    self.tensors.append(self._retain(item, alias))
        # `swap_tensors` refuses a tensor to which anything holds a weak reference.
        trace.stand_ins[since:] = [DEAD_REFERENCE] * (len(trace.stand_ins) - since)
        if has_sizes:
            _replace_stored_sizes(self._model)
        return len(self.tensors) > earlier_count

    def _retain(self, tensor: Tensor, alias: Alias) -> RetainedTensor:
        trace = self._trace
        rows = trace.rows
        variable = read_variable(alias) if trace.stopped is None else alias.variable
        if trace.pinned:
            # It may come from a submodule's run for only some of these samples.
            made_for = trace.graph.rows_of(variable.cell) or rows
            rows = tuple(row for row in rows if row in made_for) or made_for

        if variable.origin is None:
            depends_on_samples = True
        elif variable.origin == NOT_FROM_DATA:
            depends_on_samples = False
        else:
            # Random numbers without a batch axis, such as a projection made on the first call, are the model's own.
            depends_on_samples = _marked_batch_axis(variable) is not None
            if not depends_on_samples and not share_draws(variable.origin, rows[-1], trace):
                trace.fall_back_module("keeps random numbers that it has drawn")
        lowering = lower_output(variable.spec, trace.backend.mode())
        (result,) = trace.graph.add(lowering, [variable], Scope(rows))
        return RetainedTensor(tensor, result, rows, depends_on_samples)

    def resolve(self) -> None:
        """Turn each stand-in whose value has been computed into a real tensor."""
        trace = self._trace
        waiting = []
        for retained in self.tensors:
            if retained.variable.cell.tensor is None:
                waiting.append(retained)
            elif not retained.depends_on_samples:
                _swap_in(retained.tensor, samples_of(trace, retained.variable, retained.rows[-1:])[0])
            elif self._resolve_as_batch(retained.tensor, [retained]) and retained.rows != trace.table.rows:
                resolved = _ResolvedTensor(ref(retained.tensor), retained.variable, retained.rows)
                self._earlier_groups.setdefault(retained.rows, []).append(resolved)
        self.tensors = waiting

    def resolve_at_the_end(self) -> None:
        """Like `resolve`, but a tensor that replaced those of the earlier groups becomes the whole batch."""
        if self._earlier_groups and not self._trace.has_isolated:
            self._join_replaced_tensors()
        self.resolve()

    def _join_replaced_tensors(self) -> None:
        """Every group ran the same code, so the n-th tensor that each one left is the same attribute."""
        last_group = [retained for retained in self.tensors if retained.depends_on_samples]
        groups = list(self._earlier_groups.values())
        have_same_length = all(len(group) == len(last_group) for group in groups)
        for index, earlier in enumerate(zip(*groups)):
            is_still_held = any(resolved.tensor() is not None for resolved in earlier)
            if is_still_held or not last_group:
                continue
            if have_same_length:
                last = last_group[index]
                if self._resolve_as_batch(last.tensor, [*earlier, last]):
                    self.tensors = [retained for retained in self.tensors if retained is not last]
                    continue
            self._trace.notes.append(FallbackNote((), "runs in groups, and keeps a tensor of only the last"))

    def _resolve_as_batch(self, tensor: Tensor, pieces: list[RetainedTensor | _ResolvedTensor]) -> bool:
        """Turn a stand-in into the padded batch of these groups' values. Returns whether that was possible."""
        trace = self._trace
        variables = [piece.variable for piece in pieces]
        kinds = {(len(variable.spec.shape), variable.spec.elements) for variable in variables}
        if len(kinds) > 1 or any(variable.cell.tensor is None for variable in variables):
            return False
        rows: list[int] = []
        for piece in pieces:
            rows += piece.rows
        axis = _marked_batch_axis(variables[0])
        if len(rows) == 1 and (axis is None or len(trace.table.rows) == 1):
            # This is what a plain call on that sample would have left.
            return _swap_in(tensor, samples_of(trace, variables[0], pieces[0].rows)[0])

        column = []
        for piece in pieces:
            shapes = trace.table.of(piece.rows).shapes(piece.variable.spec.shape)
            column.append(StackedOutput(stacked_tensor(trace, piece.variable, piece.rows), shapes))
        order = np.argsort(rows).tolist()
        batch, _ = join_tensors(column, order, [axis])
        # The swap takes the contents of its second tensor, so it gets a view that nothing else holds.
        if not _swap_in(tensor, batch[:]):
            return False
        has_every_sample = len(rows) == len(trace.table.rows)
        register_carried(tensor, shapes_in_order(column, order), axis if has_every_sample else None)
        return True


def _marked_batch_axis(variable: Variable) -> int | None:
    """The axis that came from the input's batch axis. A weight's first axis of length 1 does not count."""
    for axis, length in enumerate(variable.spec.shape):
        if length is BATCH:
            return axis
    return None


def _swap_in(tensor: Tensor, real: Tensor) -> bool:
    """Give the object that the model holds the contents of a real tensor. Returns whether PyTorch allowed it."""
    attributes = own_attributes(tensor)
    try:
        torch.utils.swap_tensors(tensor, real)
    except RuntimeError:
        # PyTorch itself still holds it, in a graph that will not be used.
        return False
    vars(tensor).update(attributes)
    return True


def _replace_stored_sizes(model: nn.Module) -> None:
    """Put real numbers where modules have stored sizes: in attributes, or in the lists and dicts that those hold."""
    for module in model.modules():
        _with_plain_numbers(vars(module), _DEEPEST_STORED_SIZE)


def _with_plain_numbers(value: Tree, depth: int) -> Tree:
    """Edits lists and dicts in place, since the model holds them, and rebuilds a tuple only if it changes."""
    kind = type(value)
    if kind is ResolvedSize:
        return value.value
    if depth == 0:
        return value
    if kind is dict or kind is list:
        entries = value.items() if kind is dict else enumerate(value)
        for key, item in list(entries):
            replaced = _with_plain_numbers(item, depth - 1)
            if replaced is not item:
                value[key] = replaced
    elif kind is tuple or kind is torch.Size:
        items = [_with_plain_numbers(item, depth - 1) for item in value]
        if any(new is not old for new, old in zip(items, value)):
            return kind(items)
    return value
