"""Batching a module again that took a size as a plain number.

`int(h * 0.7)` must give a real integer, so the module's Python runs once for each height. Usually these runs make
the same calls to PyTorch, with other numbers:

    samples 0, 2     x[:, :, :7]      y.mean(2)      z / 3.16
    sample 1         x[:, :, :14]     y.mean(2)      z / 4.47

Each run is written down as a `Script`. If the scripts agree, each number that differs becomes a symbol, and the
calls are made once more for all the samples. What the single runs issued is then never computed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anybatch._exact import Dim, Expr, Rows
from anybatch.torch._exact._aliases import alias_of
from anybatch.torch._exact._functions import About, Role
from anybatch.torch._exact._nested import alike, flatten, map_nested, refill, walk
from anybatch.torch._exact._size_stand_ins import Size, expose
from anybatch.torch._exact._trace import Trace


class _Made:
    """In a line: the n-th tensor that the script's own lines have returned."""

    def __init__(self, number: int) -> None:
        self.number = number


class _Line(NamedTuple):
    function: Any
    gradients: bool
    arguments: Any
    """`(args, kwargs)`, with formulas for sizes, and only tensors that are older than the script."""
    results: int


class Script:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._born, self._runs = trace, len(trace.issued), trace.full_runs
        self._mode = self._settings()
        self.lines: list[_Line] = []
        self.rows: Rows = ()
        self.is_complete = True
        """False if the run did something that its lines do not say."""
        self._count = 0
        self._stand_ins: dict[int, _Made] = {}
        """By the time at which each was made."""
        self._real: dict[int, tuple[Tensor, _Made, object]] = {}

    def describe(self, arguments: Any) -> Any:
        return map_nested(self._token, arguments)

    def add(self, function: About, arguments: Any, result: Any) -> None:
        """Write down a call, with the arguments that `describe` gave before it."""
        if function.role in (Role.TELLS_TRAIT, Role.TELLS_SPEC, Role.READS_VALUES):
            return
        if function.is_noise:
            # A choice that an earlier run has made would be made in the same way again.
            alias = alias_of(result, self._trace) if isinstance(result, Tensor) else None
            self.is_complete &= alias is not None and alias.variable.origin == frozenset()
        if function.role is not Role.COMPUTES or self._settings() != self._mode:
            self.is_complete = False
        tensors = [leaf for leaf in flatten(result) if isinstance(leaf, Tensor)]
        for tensor in tensors:
            alias = alias_of(tensor, self._trace)
            if alias is None or id(tensor) in self._real:
                self._real[id(tensor)] = tensor, _Made(self._count), tensor.grad_fn
            elif alias.born >= self._born:
                self._stand_ins[alias.born] = _Made(self._count)
            self._count += 1
        self.lines.append(_Line(function.function, torch.is_grad_enabled(), arguments, len(tensors)))

    def end(self, output: Any) -> None:
        """The last line has no function, and its arguments are the module's output."""
        trace = self._trace
        self.lines.append(_Line(None, True, self.describe(output), 0))
        self.rows = trace.rows
        self._real.clear()
        # What has been computed already would be computed twice.
        self.is_complete &= trace.full_runs == self._runs and trace.randomness.is_undisturbed()

    def _token(self, leaf: Any) -> Any:
        if isinstance(leaf, Size):
            return leaf.formula
        if not isinstance(leaf, Tensor):
            return leaf
        if id(leaf) in self._real:
            _, made, node = self._real[id(leaf)]
            # A custom autograd function gives its result a node that no line would make.
            self.is_complete &= leaf.grad_fn is node
            return made
        alias = alias_of(leaf, self._trace)
        if alias is None or alias.born < self._born:
            return leaf
        self.is_complete &= alias.born in self._stand_ins
        return self._stand_ins.get(alias.born)

    def _settings(self) -> Any:
        inference, _, *others = self._trace.backend.mode()
        return inference, others, torch.get_default_device()


def agree(scripts: Sequence[Script]) -> bool:
    """Whether these are the same calls, but for numbers."""
    if not all(script.is_complete and len(script.lines) == len(scripts[0].lines) for script in scripts):
        return False
    for first, *others in zip(*(script.lines for script in scripts)):
        outline = _outline(first)
        if not all(alike(_outline(line), outline) for line in others):
            return False
    return True


def _outline(line: _Line) -> list[Any]:
    outline: list[Any] = [id(line.function), line.gradients, line.results, type(line.arguments)]
    for path, leaf in walk(line.arguments):
        if isinstance(leaf, _Made):
            leaf = (leaf.number,)
        elif isinstance(leaf, Expr):
            leaf = float if leaf.real else int
        elif isinstance(leaf, (int, float)) and not isinstance(leaf, bool):
            leaf = float if isinstance(leaf, float) else int
        outline.append((path, leaf))
    return outline


class Unified:
    """Scripts that agree, as one function for all their samples. Calling it is model code."""

    def __init__(self, scripts: Sequence[Script], trace: Trace, candidates: Sequence[Dim]) -> None:
        self._scripts, self._trace, self._candidates = scripts, trace, candidates
        self._rows = tuple(sorted(row for script in scripts for row in script.rows))
        self._symbols: dict[tuple[Any, ...], Any] = {}
        self._lines = []
        for lines in zip(*(script.lines for script in scripts)):
            columns = zip(*(flatten(line.arguments) for line in lines))
            arguments = refill(lines[0].arguments, [self._common(column) for column in columns])
            self._lines.append(lines[0]._replace(arguments=arguments))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        made: list[Tensor] = []

        def given(leaf: Any) -> Any:
            return made[leaf.number] if isinstance(leaf, _Made) else expose(leaf, self._trace)

        for line in self._lines[:-1]:
            args, kwargs = map_nested(given, line.arguments)
            with torch.set_grad_enabled(line.gradients):
                tensors = [x for x in flatten(line.function(*args, **kwargs)) if isinstance(x, Tensor)]
            if len(tensors) != line.results:
                self._trace.fail("gives another number of tensors for the whole batch")
            made += tensors
        return map_nested(given, self._lines[-1].arguments)

    def _common(self, column: tuple[Any, ...]) -> Any:
        """One argument for all samples."""
        first, table = column[0], self._trace.table
        if not isinstance(first, (int, float, Expr)) or all(alike(value, first) for value in column):
            return first
        by_row: dict[int, Any] = {}
        for script, value in zip(self._scripts, column):
            by_row.update(zip(script.rows, table.of(script.rows).of_each(value)))
        values = [by_row[row] for row in self._rows]
        key = (type(values[0]), *values)
        if key not in self._symbols:
            if isinstance(values[0], float):
                self._symbols[key] = table.add(values, self._rows, real=True)
            else:
                self._symbols[key] = table.formula_for(values, self._rows, self._candidates)
        return self._symbols[key]
