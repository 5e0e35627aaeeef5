"""Batching a module again that took a size as a plain number.

`int(h * 0.7)` must give a real integer, so the module's Python runs once for each height. Usually these runs make
the same calls to PyTorch, with other numbers:

    samples 0, 2     x[:, :, :7]      y.mean(2)      z / 3.16
    sample 1         x[:, :, :14]     y.mean(2)      z / 4.47

Each run is written down as a `Recording`. If the scripts agree, each number that differs becomes a symbol, and the
calls are made once more for all the samples. What the single runs issued is then never computed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anybatch._exact import Dim, Expr, Rows
from anybatch.torch._exact._nested import are_identical, flatten, leaves_with_paths, map_nested, with_leaves
from anybatch.torch._exact._reader._function_info import FunctionInfo, FunctionRole
from anybatch.torch._exact._stand_ins import SymbolicSize, alias_of, wrap_size
from anybatch.torch._exact._tracing import TorchTrace


class _ResultRef:
    """In a line: the n-th tensor that the script's own lines have returned."""

    def __init__(self, number: int) -> None:
        self.number = number


class _RecordedCall(NamedTuple):
    function: Any
    gradients: bool
    arguments: Any
    """`(args, kwargs)`, with formulas for sizes, and only tensors that are older than the script."""
    results: int


class Recording:
    def __init__(self, trace: TorchTrace) -> None:
        self._trace, self._created_at, self._evaluations = trace, len(trace.stand_ins), trace.full_evaluations
        self._mode = self._settings()
        self.lines: list[_RecordedCall] = []
        self.rows: Rows = ()
        self.is_complete = True
        """False if the run did something that its lines do not say."""
        self._count = 0
        self._stand_ins: dict[int, _ResultRef] = {}
        """By the time at which each was made."""
        self._real: dict[int, tuple[Tensor, _ResultRef, object]] = {}

    def describe(self, arguments: Any) -> Any:
        return map_nested(self._token, arguments)

    def add(self, function: FunctionInfo, arguments: Any, result: Any) -> None:
        """Write down a call, with the arguments that `describe` gave before it."""
        if function.role in (
            FunctionRole.READS_METADATA,
            FunctionRole.READS_SHAPE,
            FunctionRole.READS_VALUES,
        ):
            return
        if function.is_noise:
            # A choice that an earlier run has made would be made in the same way again.
            alias = alias_of(result, self._trace) if isinstance(result, Tensor) else None
            self.is_complete &= alias is not None and alias.variable.origin == frozenset()
        if function.role is not FunctionRole.COMPUTES or self._settings() != self._mode:
            self.is_complete = False
        tensors = [leaf for leaf in flatten(result) if isinstance(leaf, Tensor)]
        for tensor in tensors:
            alias = alias_of(tensor, self._trace)
            if alias is None or id(tensor) in self._real:
                self._real[id(tensor)] = tensor, _ResultRef(self._count), tensor.grad_fn
            elif alias.created_at >= self._created_at:
                self._stand_ins[alias.created_at] = _ResultRef(self._count)
            self._count += 1
        self.lines.append(_RecordedCall(function.function, torch.is_grad_enabled(), arguments, len(tensors)))

    def end(self, output: Any) -> None:
        """The last line has no function, and its arguments are the module's output."""
        trace = self._trace
        self.lines.append(_RecordedCall(None, True, self.describe(output), 0))
        self.rows = trace.rows
        self._real.clear()
        # What has been computed already would be computed twice.
        self.is_complete &= trace.full_evaluations == self._evaluations and trace.randomness.is_undisturbed()

    def _token(self, leaf: Any) -> Any:
        if isinstance(leaf, SymbolicSize):
            return leaf.formula
        if not isinstance(leaf, Tensor):
            return leaf
        if id(leaf) in self._real:
            _, made, node = self._real[id(leaf)]
            # A custom autograd function gives its result a node that no line would make.
            self.is_complete &= leaf.grad_fn is node
            return made
        alias = alias_of(leaf, self._trace)
        if alias is None or alias.created_at < self._created_at:
            return leaf
        self.is_complete &= alias.created_at in self._stand_ins
        return self._stand_ins.get(alias.created_at)

    def _settings(self) -> Any:
        inference, _, *others = self._trace.backend.mode()
        return inference, others, torch.get_default_device()


def recordings_agree(recordings: Sequence[Recording]) -> bool:
    """Whether these are the same calls, but for numbers."""
    if not all(
        recording.is_complete and len(recording.lines) == len(recordings[0].lines) for recording in recordings
    ):
        return False
    for first, *others in zip(*(recording.lines for recording in recordings)):
        signature = _signature(first)
        if not all(are_identical(_signature(line), signature) for line in others):
            return False
    return True


def _signature(line: _RecordedCall) -> list[Any]:
    signature: list[Any] = [id(line.function), line.gradients, line.results, type(line.arguments)]
    for path, leaf in leaves_with_paths(line.arguments):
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
        self._recordings, self._trace, self._candidates = recordings, trace, candidates
        self._rows = tuple(sorted(row for recording in recordings for row in recording.rows))
        self._symbols: dict[tuple[Any, ...], Any] = {}
        self._lines = []
        for lines in zip(*(recording.lines for recording in recordings)):
            columns = zip(*(flatten(line.arguments) for line in lines))
            arguments = with_leaves(lines[0].arguments, [self._common(column) for column in columns])
            self._lines.append(lines[0]._replace(arguments=arguments))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        made: list[Tensor] = []

        def given(leaf: Any) -> Any:
            return made[leaf.number] if isinstance(leaf, _ResultRef) else wrap_size(leaf, self._trace)

        for line in self._lines[:-1]:
            args, kwargs = map_nested(given, line.arguments)
            with torch.set_grad_enabled(line.gradients):
                tensors = [x for x in flatten(line.function(*args, **kwargs)) if isinstance(x, Tensor)]
            if len(tensors) != line.results:
                self._trace.fall_back_model("gives another number of tensors for the whole batch")
            made += tensors
        return map_nested(given, self._lines[-1].arguments)

    def _common(self, column: tuple[Any, ...]) -> Any:
        """One argument for all samples."""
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
