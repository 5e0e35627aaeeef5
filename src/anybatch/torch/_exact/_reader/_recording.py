"""Batching a module that took a size as a plain number.

`int(h * 0.7)` must give a real integer, so the module's Python runs once for each height. Usually these runs make
the same calls to PyTorch, with other numbers:

    samples 0, 2     x[:, :, :7]      y.mean(2)      z / 3.16
    sample 1         x[:, :, :14]     y.mean(2)      z / 4.47

Each run is written down as a `Recording`. If the recordings agree, each number that differs becomes a symbol, and
the calls are made once more for all the samples. What the single runs issued is then never computed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anybatch._core import Tree
from anybatch._exact import Dim, Expr, Rows
from anybatch.torch._exact._nested import (
    are_identical,
    flatten,
    leaves_with_paths,
    map_nested,
    tensor_leaves,
    with_leaves,
)
from anybatch.torch._exact._reader._function_info import FunctionInfo, FunctionRole
from anybatch.torch._exact._reader._shared import NOT_FROM_DATA
from anybatch.torch._exact._stand_ins import SizeStandIn, alias_of, wrap_size
from anybatch.torch._exact._tracing import TorchTrace, union_of_rows


class _ResultRef:
    """In a recorded call's arguments: the n-th tensor that the recording's own calls have returned."""

    def __init__(self, number: int) -> None:
        self.number = number


class _RecordedCall(NamedTuple):
    function: Any
    """None for the last entry, whose `arguments` are the module's output."""
    gradients: bool
    arguments: Tree
    """`(args, kwargs)`, with formulas for sizes, and only those tensors that are older than the recording."""
    results: int
    """The number of tensors that the call returned."""


class Recording:
    """The PyTorch calls that one run of a module made."""

    def __init__(self, trace: TorchTrace) -> None:
        self._trace = trace
        self._created_at = len(trace.stand_ins)
        self._evaluations = trace.full_evaluations
        self._mode = self._settings()
        self.calls: list[_RecordedCall] = []
        self.rows: Rows = ()
        self.is_complete = True
        """False if the run did something that replaying its calls would not do."""
        self._result_count = 0
        self._stand_in_results: dict[int, _ResultRef] = {}
        """By the time at which each was made."""
        self._real_results: dict[int, tuple[Tensor, _ResultRef, object]] = {}
        """By id, each real tensor that a call returned, with its reference and its `grad_fn`."""

    def describe(self, arguments: Tree) -> Tree:
        """The arguments as they are recorded. They must be described before the call, which may overwrite them."""
        return map_nested(self._describe_leaf, arguments)

    def add(self, info: FunctionInfo, arguments: Tree, result: Tree) -> None:
        """Record a call, with the arguments that `describe` gave before it."""
        if info.role in (FunctionRole.READS_METADATA, FunctionRole.READS_SHAPE, FunctionRole.READS_VALUES):
            return
        if info.is_noise:
            # A replay would draw other numbers, unless this is a choice that an earlier run has fixed.
            alias = alias_of(result, self._trace) if isinstance(result, Tensor) else None
            if alias is None or alias.variable.origin != NOT_FROM_DATA:
                self.is_complete = False
        if info.role is not FunctionRole.COMPUTES or self._settings() != self._mode:
            self.is_complete = False
        tensors = tensor_leaves(result)
        for tensor in tensors:
            alias = alias_of(tensor, self._trace)
            if alias is None or id(tensor) in self._real_results:
                self._real_results[id(tensor)] = tensor, _ResultRef(self._result_count), tensor.grad_fn
            elif alias.created_at >= self._created_at:
                self._stand_in_results[alias.created_at] = _ResultRef(self._result_count)
            self._result_count += 1
        self.calls.append(_RecordedCall(info.function, torch.is_grad_enabled(), arguments, len(tensors)))

    def end(self, output: Tree) -> None:
        trace = self._trace
        self.calls.append(
            _RecordedCall(function=None, gradients=True, arguments=self.describe(output), results=0)
        )
        self.rows = trace.rows
        self._real_results.clear()
        # A replay would compute again what has been computed already.
        if trace.full_evaluations != self._evaluations or not trace.randomness.is_undisturbed():
            self.is_complete = False

    def _describe_leaf(self, leaf: object) -> object:
        if isinstance(leaf, SizeStandIn):
            return leaf.formula
        if not isinstance(leaf, Tensor):
            return leaf
        if id(leaf) in self._real_results:
            _, reference, grad_fn = self._real_results[id(leaf)]
            if leaf.grad_fn is not grad_fn:
                # A custom autograd function has given it a node that no recorded call would make.
                self.is_complete = False
            return reference
        alias = alias_of(leaf, self._trace)
        if alias is None or alias.created_at < self._created_at:
            return leaf
        if alias.created_at not in self._stand_in_results:
            self.is_complete = False
        return self._stand_in_results.get(alias.created_at)

    def _settings(self) -> object:
        """The settings that a replay does not restore. The gradient mode is recorded for each call."""
        inference, _, autocast_dtypes, default_dtype = self._trace.backend.mode()
        return inference, autocast_dtypes, default_dtype, torch.get_default_device()


def recordings_agree(recordings: Sequence[Recording]) -> bool:
    """Whether the runs made the same calls, apart from the values of numbers."""
    if not all(
        recording.is_complete and len(recording.calls) == len(recordings[0].calls) for recording in recordings
    ):
        return False
    for first, *others in zip(*(recording.calls for recording in recordings)):
        signature = _signature(first)
        if not all(are_identical(_signature(call), signature) for call in others):
            return False
    return True


def _signature(call: _RecordedCall) -> list[object]:
    """What must be equal among the calls that become one."""
    signature: list[object] = [id(call.function), call.gradients, call.results, type(call.arguments)]
    for path, leaf in leaves_with_paths(call.arguments):
        if isinstance(leaf, _ResultRef):
            leaf = (leaf.number,)
        elif isinstance(leaf, Expr):
            leaf = float if leaf.real else int
        elif isinstance(leaf, (int, float)) and not isinstance(leaf, bool):
            leaf = float if isinstance(leaf, float) else int
        signature.append((path, leaf))
    return signature


class MergedRecording:
    """Scripts that agree, as one function for all their samples. Calling it is model code."""

    def __init__(self, recordings: Sequence[Recording], trace: TorchTrace, candidates: Sequence[Dim]) -> None:
        self._recordings = recordings
        self._trace = trace
        self._candidates = candidates
        self._rows = union_of_rows(recording.rows for recording in recordings)
        self._symbols: dict[tuple[object, ...], Dim] = {}
        self._calls = []
        for calls in zip(*(recording.calls for recording in recordings)):
            columns = zip(*(flatten(call.arguments) for call in calls))
            arguments = with_leaves(calls[0].arguments, [self._merge_argument(column) for column in columns])
            self._calls.append(calls[0]._replace(arguments=arguments))

    def __call__(self, *args: Tree, **kwargs: Tree) -> Tree:
        """Replay the calls. The module's arguments are in the recordings already."""
        results: list[Tensor] = []

        def resolve(leaf: object) -> object:
            if isinstance(leaf, _ResultRef):
                return results[leaf.number]
            return wrap_size(leaf, self._trace)

        *calls, output = self._calls
        for call in calls:
            args, kwargs = map_nested(resolve, call.arguments)
            with torch.set_grad_enabled(call.gradients):
                tensors = tensor_leaves(call.function(*args, **kwargs))
            if len(tensors) != call.results:
                self._trace.fall_back_model("gives another number of tensors for the whole batch")
            results += tensors
        return map_nested(resolve, output.arguments)

    def _merge_argument(self, column: tuple[Tree, ...]) -> object:
        """One argument for all samples, from that of each recording. Numbers that differ become a symbol."""
        first, table = column[0], self._trace.table
        if not isinstance(first, (int, float, Expr)) or all(are_identical(value, first) for value in column):
            return first
        by_row: dict[int, Any] = {}
        for recording, value in zip(self._recordings, column):
            by_row.update(zip(recording.rows, table.of(recording.rows).of_each(value)))
        values = [by_row[row] for row in self._rows]
        key = (type(values[0]), *values)
        if key not in self._symbols:
            if isinstance(values[0], float):
                self._symbols[key] = table.add(values, self._rows, real=True)
            else:
                self._symbols[key] = table.formula_for(values, self._rows, self._candidates)
        return self._symbols[key]
