"""PyTorch's functions that make new tensors. The `new_` and `_like` forms are defined by the plain ones."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from anybatch._core import Tree
from anybatch._exact import Dim, Expr, OpCall, Value, map_arguments, rules
from anybatch.torch._exact._operations._arguments import (
    Lengths,
    Scalar,
    TensorOrScalar,
    as_lengths,
    as_list,
    as_shape,
)
from anybatch.torch._exact._operations._table import Rewritten, functions_named, rewrite, rule

# PyTorch's `arange` rounds in steps that depend on the processor, so only exact integers are computed by formula.
_EXACT_UP_TO = {torch.float32: 2**24, torch.float64: 2**53}


def _options_like(x: Tensor, kwargs: dict[str, Tree]) -> dict[str, Tree]:
    """The keywords of a `new_` or `_like` call, with the dtype and the device of `x` as defaults."""
    options = {"dtype": x.dtype, "device": x.device}
    for name, value in kwargs.items():
        if value is not None and name != "memory_format":
            options[name] = value
    return options


def _define_forms(name: str) -> None:
    create: Callable[..., Tensor] = getattr(torch, name)

    @rewrite(*functions_named(f"new_{name}", Tensor))
    def new(x: Tensor, /, *args: Tree, **kwargs: Tree) -> Tensor:
        return create(*args, **_options_like(x, kwargs))

    @rewrite(*functions_named(f"{name}_like", torch))
    def like(input: Tensor, *args: Tree, **kwargs: Tree) -> Tensor:
        return create(input.shape, *args, **_options_like(input, kwargs))


for _name in ("zeros", "ones", "empty", "full", "rand", "randn", "tensor"):
    _define_forms(_name)


@rewrite(torch.randint_like)
def randint_like(input: Tensor, *args: Tree, **kwargs: Tree) -> Tensor:
    bounds = list(args)
    for name in ("low", "high"):
        if name in kwargs:
            bounds.append(kwargs.pop(name))
    low, high = _low_and_high(bounds)
    return torch.randint(low, high, input.shape, **_options_like(input, kwargs))


def _low_and_high(bounds: list[Tree]) -> list[Tree]:
    """A single bound is the upper one."""
    return [0, *bounds][-2:]


@rewrite(Tensor.new)
def new(x: Tensor, /, *size: Tree) -> Rewritten:
    if len(size) == 1 and isinstance(size[0], torch.Size):
        return x.new_empty(size[0])
    if all(isinstance(length, (int, torch.SymInt)) for length in size):
        return x.new_empty(size or (0,))
    return NotImplemented


def _require_plain(call: OpCall, options: dict[str, Tree]) -> None:
    """The type and the device are known from the result. A leaf that takes a gradient cannot be batched."""
    call.tape.require(not options.get("requires_grad") and options.get("layout") in (None, torch.strided))


@rule(torch.zeros, torch.ones, torch.empty)
def constant(call: OpCall, *dims: Lengths, size: Sequence[Dim] | None = None, **options: Tree) -> Value:
    _require_plain(call, options)
    value = 1 if call.name == "ones" else 0
    return rules.full(call, as_shape(dims, size), value)


@rule(torch.full)
def full(call: OpCall, size: Sequence[Dim], fill_value: TensorOrScalar, **options: Tree) -> Value:
    _require_plain(call, options)
    return rules.full(call, as_lengths(size), fill_value)


@rule(torch.rand, torch.randn)
def random(
    call: OpCall,
    *dims: Lengths,
    size: Lengths | None = None,
    generator: torch.Generator | None = None,
    **options: Tree,
) -> Value:
    _require_plain(call, options)
    draw = rules.uniform if call.function is torch.rand else rules.normal
    return draw(call, as_shape(dims, size), generator)


@rule(torch.randint)
def randint(call: OpCall, *args: Tree, generator: torch.Generator | None = None, **options: Tree) -> Value:
    _require_plain(call, options)
    by_keyword = [options[name] for name in ("low", "high", "size") if name in options]
    *bounds, size = list(args) + by_keyword
    low, high = as_lengths(_low_and_high(bounds))
    return rules.random_integers(call, as_lengths(size), low, high, generator)


@rule(torch.eye)
def eye(call: OpCall, n: Dim, m: int | Expr | None = None, **options: Tree) -> Value:
    _require_plain(call, options)
    height, width = as_lengths([n, n if m is None else m])
    return rules.identity_matrix(call, height, width)


def _require_numbers(call: OpCall, *numbers: object) -> None:
    call.tape.require(all(isinstance(number, (int, float, Expr)) for number in numbers))


@rule(torch.arange)
def arange(
    call: OpCall, start: Scalar = 0, end: Scalar | None = None, step: Scalar = 1, **options: Tree
) -> Value:
    if end is None:
        start, end = 0, start
    _require_plain(call, options)
    _require_numbers(call, start, end, step)
    elements = call.result.elements
    if elements.category == "int":
        return rules.arange(
            call, _as_int_if_whole(start), _as_int_if_whole(end), _as_int_if_whole(step), exact_up_to=None
        )
    return rules.arange(call, start, end, step, exact_up_to=_EXACT_UP_TO.get(elements.dtype, 0))


def _as_int_if_whole(number: Scalar) -> Scalar:
    return int(number) if isinstance(number, float) and number.is_integer() else number


@rule(torch.linspace)
def linspace(call: OpCall, start: Scalar, end: Scalar, steps: Dim, **options: Tree) -> Value:
    _require_plain(call, options)
    _require_numbers(call, start, end, steps)
    return rules.line(call, [start, end, steps], steps)


@rule(torch.logspace)
def logspace(
    call: OpCall, start: Scalar, end: Scalar, steps: Dim, base: float = 10.0, **options: Tree
) -> Value:
    _require_plain(call, options)
    _require_numbers(call, start, end, steps, base)
    return rules.line(call, [start, end, steps, base], steps)


@rule(torch.tensor, torch.as_tensor, torch.scalar_tensor)
def tensor(
    call: OpCall,
    data: Tree,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **options: Tree,
) -> Value:
    _require_plain(call, options)
    if isinstance(data, Value):
        if call.function is not torch.as_tensor:
            data = replace(data, slot=call.tape.emit(torch.detach, data.slot))
        return rules.convert(call, data, copies=True)
    numbers: list[Scalar] = []
    map_arguments(numbers.append, as_list([data]))
    return rules.from_numbers(call, numbers, call.result.shape, call.result.elements)


@rewrite(torch.meshgrid)
def meshgrid(*tensors: Tensor | Sequence[Tensor], indexing: str | None = None) -> Rewritten:
    given = as_list(tensors)
    if indexing not in (None, "ij", "xy") or any(x.ndim > 1 or x.dtype != given[0].dtype for x in given):
        return NotImplemented
    lines = [line.view(-1) for line in given]
    axes = list(range(len(lines)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = [lines[axis].shape[0] for axis in axes]
    grids = []
    for line, axis in zip(lines, axes):
        later_axes = [None] * (len(lines) - 1 - axis)
        grids.append(line[(slice(None), *later_axes)].expand(shape))
    return tuple(grids)
