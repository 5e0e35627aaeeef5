"""Steps without a rule: a function or a submodule runs on each sample, cropped, and the results are padded again.

The shapes of the results are guessed from the example and checked on every run. A wrong guess becomes a lesson,
and the next recording gives that length a symbol of its own.
"""

import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anybatch.torch._exact._nested import PLAIN, flatten, map_nested, refill, walk
from anybatch.torch._exact._padding import crop, stack_padded
from anybatch.torch._exact._program import Frame
from anybatch.torch._exact._symbols import ONE, Dim, Expr
from anybatch.torch._exact._tape import FRAME, Declined, Tape, Value

Site = tuple[Hashable, ...]
"""A place in the model that is the same in every recording; with more entries, a length of its result."""


class Misjudged(Exception):
    """What was assumed at these sites, the arguments, does not hold for every sample."""


class Operand:
    """The place of a tensor among the arguments. A shared one has no shape."""

    def __init__(self, index: int, value: Value, written: bool) -> None:
        self.index, self.written = index, written
        self.shape = None if value.shared else value.shape
        self.contiguous = value.example.is_contiguous()


class Result(NamedTuple):
    """What is expected of one leaf: a tensor's shape, an integer as a shape of rank one, or another value."""

    shape: tuple[Dim, ...] | None
    dtype: torch.dtype | None
    value: Any


class PerSample:
    def __init__(
        self, function: Any, arguments: Any, site: Site, paths: list[Any], results: list[Result], known: int
    ) -> None:
        self.function, self.arguments, self.site = function, arguments, site
        self.paths, self.results, self.known = paths, results, known

    def run(self, frame: Frame, *tensors: Tensor) -> list[Tensor]:
        columns = [self._samples(leaf, frame, tensors) for leaf in flatten(self.arguments)]
        found = []
        for row in range(frame.rows):
            args, kwargs = refill(self.arguments, (column[row] for column in columns))
            leaves = dict(walk(self.function(*args, **kwargs)))
            if list(leaves) != self.paths:
                raise Misjudged(self.site)
            found.append(list(leaves.values()))
        joined = list(zip(self.results, zip(*found)))
        wrong = [site for i, pair in enumerate(joined) for site in self._check(frame, i, *pair)]
        if wrong:
            raise Misjudged(*wrong)
        return [
            stack_padded(leaves, frame.shapes(result.shape)[-1].tolist())
            for result, leaves in joined
            if result.dtype is not None and result.shape is not None
        ]

    def _samples(self, leaf: Any, frame: Frame, tensors: tuple[Tensor, ...]) -> list[Any]:
        if isinstance(leaf, Expr):
            return list(frame.values(leaf)[:-1].tolist())
        if not isinstance(leaf, Operand):
            return [leaf] * frame.rows
        tensor = tensors[leaf.index]
        if leaf.shape is None:
            return [tensor] * frame.rows
        # One backward step serves all the rows of `unbind`, but they may not be overwritten.
        rows = [tensor[row] for row in range(frame.rows)] if leaf.written else tensor.unbind()
        crops = map(crop, rows, frame.shapes(leaf.shape).tolist())
        return [x.contiguous() if leaf.contiguous and not leaf.written else x for x in crops]

    def _check(self, frame: Frame, index: int, result: Result, leaves: tuple[Any, ...]) -> list[Site]:
        if result.shape is None:
            same = all(type(leaf) is type(result.value) and leaf == result.value for leaf in leaves)
            return [] if same or result.value is WRITTEN else [self.site]
        shapes: list[tuple[int, ...]]
        if result.dtype is None:
            shapes = [(leaf,) for leaf in leaves if type(leaf) is int]
        else:
            shapes = [x.shape for x in leaves if isinstance(x, Tensor) and x.dtype == result.dtype]
        if len(shapes) != frame.rows or any(len(shape) != len(result.shape) for shape in shapes):
            return [self.site]
        wrong: list[Site] = []
        for axis, (size, lengths) in enumerate(zip(result.shape, zip(*shapes))):
            if isinstance(size, Expr) and size.newest >= self.known:
                frame.memo[size] = np.array([*lengths, max(lengths)])
            elif frame.values(size)[:-1].tolist() != list(lengths):
                wrong.append((*self.site, index, axis))
        return wrong


WRITTEN = object()
"""Stands for a result that is one of the operands, overwritten."""


def record_per_sample(
    tape: Tape,
    function: Any,
    arguments: Any,
    example: Any,
    written: list[Value],
    site: Site,
    lessons: set[Site],
) -> list[Any]:
    """Add the step, and return a `Value`, a formula or a constant for each leaf of `example`."""
    if site in lessons:
        tape.fail("returns values of a different kind for each sample")
    operands = [leaf for leaf in flatten(arguments) if isinstance(leaf, Value)]
    template = map_nested(lambda leaf: _operand(leaf, operands, written), arguments)
    known, results = tape.symbols, []
    for index, leaf in enumerate(flatten(example)):
        if any(leaf is value.example for value in written):
            results.append(Result(None, None, WRITTEN))
        elif isinstance(leaf, Tensor) or type(leaf) is int:
            lengths = tuple(leaf.shape) if isinstance(leaf, Tensor) else (leaf,)
            shape = tuple(
                tape.new_symbol(length)
                if (*site, index, axis) in lessons
                else _guess(tape, length, axis, len(lengths), arguments)
                for axis, length in enumerate(lengths)
            )
            results.append(Result(shape, getattr(leaf, "dtype", None), None))
        elif isinstance(leaf, PLAIN):
            results.append(Result(None, None, leaf))
        else:
            tape.fail(f"turns a sample's tensor into a {type(leaf).__name__}")
    # The symbols are new only from the step itself on.
    total, tape.symbols = tape.symbols, known
    slots = [value.slot if value.shared else tape.tensor(value, 1) for value in operands]
    tape.symbols = total
    step = PerSample(function, template, site, [path for path, _ in walk(example)], results, known)
    joined = tape.emit(PerSample.run, step, FRAME, *slots, host=True)
    tensors = iter(tape.unpack(joined, sum(result.dtype is not None for result in results)))
    tape.repeatable &= not isinstance(function, torch.nn.Module) or not function.training
    leaves: list[Any] = []
    for result, leaf in zip(results, flatten(example)):
        if result.shape is None:
            leaves.append(next((value for value in written if leaf is value.example), leaf))
        elif result.dtype is None:
            leaves.append(result.shape[0])
        else:
            leaves.append(tape.value(next(tensors), result.shape, 1))
            leaves[-1].zeroed_at = 0
    return leaves


def _operand(leaf: Any, operands: list[Value], written: list[Value]) -> Any:
    return Operand(operands.index(leaf), leaf, leaf in written) if isinstance(leaf, Value) else leaf


def _guess(tape: Tape, length: int, axis: int, rank: int, arguments: Any) -> Dim:
    leaves = flatten(arguments)
    shapes = [leaf.shape for leaf in leaves if isinstance(leaf, Value) and not leaf.shared]
    candidates = [shape[axis] for shape in shapes if len(shape) == rank]
    if axis == 0 and rank > 1:
        candidates += [size for shape in shapes for size in shape if size is ONE]
    candidates += [leaf for leaf in leaves if isinstance(leaf, Expr) and not leaf.real]
    if length > 1:
        candidates += [size for shape in shapes for size in shape]
    return next((size for size in candidates if tape.example(size) == length), length)


def expect(condition: Tensor, outcome: bool, site: Site) -> None:
    """Check that every sample takes the branch that the example took."""
    if not bool((condition.bool() == outcome).all()):
        raise Misjudged(site)


def expect_shape(tensor: Tensor, shape: tuple[int, ...], site: Site) -> None:
    if tensor.shape != shape:
        raise Misjudged(site)


class Vectorised:
    """A function without a rule whose operands have no ragged axis, which `torch.vmap` can batch."""

    def __init__(self, function: Callable[..., Any], arguments: Any, axes: tuple[int | None, ...]) -> None:
        self.function, self.arguments, self.axes = function, arguments, axes

    def run(self, *tensors: Tensor) -> list[Tensor]:
        results: list[Tensor] = torch.vmap(self._one, self.axes, randomness="different")(*tensors)
        return results

    def _one(self, *tensors: Tensor) -> list[Tensor]:
        args, kwargs = map_nested(lambda x: tensors[x.index] if isinstance(x, Operand) else x, self.arguments)
        return flatten(self.function(*args, **kwargs))


def record_vectorised(tape: Tape, function: Any, arguments: Any, example: Any) -> list[Value]:
    leaves, expected = flatten(arguments), flatten(example)
    operands = [leaf for leaf in leaves if isinstance(leaf, Value)]
    tape.require(not any(isinstance(leaf, Expr) for leaf in leaves) and not any(v.ragged() for v in operands))
    template = map_nested(lambda leaf: _operand(leaf, operands, []), arguments)
    step = Vectorised(function, template, tuple(None if value.shared else 0 for value in operands))
    try:
        # vmap warns where it would loop, and raises where the shape depends on the data.
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            tried = step.run(*(v.example if v.shared else v.example[None] for v in operands))
    except Exception as error:
        raise Declined from error
    tape.require([(x.shape[1:], x.dtype) for x in tried] == [(x.shape, x.dtype) for x in expected])
    slots = [value.slot if value.shared else tape.tensor(value, 1) for value in operands]
    joined = tape.unpack(tape.emit(Vectorised.run, step, *slots, host=True), len(expected))
    shapes = [[_guess(tape, n, axis, x.ndim, arguments) for axis, n in enumerate(x.shape)] for x in expected]
    values = [tape.value(slot, shape, 1) for slot, shape in zip(joined, shapes)]
    for value in values:
        # Results that do not depend on the sample come back as views of one row.
        value.memory.faithful = False
    return values
