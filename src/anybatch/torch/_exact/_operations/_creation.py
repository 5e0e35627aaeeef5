"""PyTorch's functions that make new tensors. The `new_` and `_like` forms are defined by the plain ones."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anybatch._exact import Call, Expr, Value, map_arguments, rules
from anybatch.torch._exact._operations._table import as_lengths, as_list, functions_named, rewrite, rule

# PyTorch's `arange` rounds in steps that depend on the processor, so only exact integers are computed by formula.
_EXACT_UP_TO = {torch.float32: 2**24, torch.float64: 2**53}


def _options(x: Tensor, kwargs: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in kwargs.items() if value is not None and name != "memory_format"}
    return {"dtype": x.dtype, "device": x.device, **given}


def _define_forms(name: str) -> None:
    create: Callable[..., Tensor] = getattr(torch, name)

    @rewrite(*functions_named(f"new_{name}", Tensor))
    def new(x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        return create(*args, **_options(x, kwargs))

    @rewrite(*functions_named(f"{name}_like", torch))
    def like(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return create(input.shape, *args, **_options(input, kwargs))


for _name in ("zeros", "ones", "empty", "full", "rand", "randn", "tensor"):
    _define_forms(_name)


@rewrite(torch.randint_like)
def randint_like(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    bounds = [*args, *(kwargs.pop(name) for name in ("low", "high") if name in kwargs)]
    low, high = [0, *bounds][-2:]
    return torch.randint(low, high, input.shape, **_options(input, kwargs))


@rewrite(Tensor.new)
def new(x: Tensor, /, *size: Any) -> Any:
    if len(size) == 1 and isinstance(size[0], torch.Size):
        return x.new_empty(size[0])
    if all(isinstance(length, (int, torch.SymInt)) for length in size):
        return x.new_empty(size or (0,))
    return NotImplemented


def _require_plain(call: Call, options: dict[str, Any]) -> None:
    """The type and the device are known from the result. A leaf that takes a gradient cannot be batched."""
    call.tape.require(not options.get("requires_grad") and options.get("layout") in (None, torch.strided))


@rule(torch.zeros, torch.ones, torch.empty)
def constant(call: Call, *dims: Any, size: Any = None, **options: Any) -> Value:
    _require_plain(call, options)
    return rules.full(call, as_lengths(as_list(dims) or size or ()), int(call.name == "ones"))


@rule(torch.full)
def full(call: Call, size: Any, fill_value: Any, **options: Any) -> Value:
    _require_plain(call, options)
    return rules.full(call, as_lengths(size), fill_value)


@rule(torch.rand, torch.randn)
def random(call: Call, *dims: Any, size: Any = None, generator: Any = None, **options: Any) -> Value:
    _require_plain(call, options)
    draw = rules.uniform if call.function is torch.rand else rules.normal
    return draw(call, as_lengths(as_list(dims) or size or ()), generator)


@rule(torch.randint)
def randint(call: Call, *args: Any, generator: Any = None, **options: Any) -> Value:
    _require_plain(call, options)
    *bounds, size = *args, *(options[name] for name in ("low", "high", "size") if name in options)
    low, high = as_lengths([0, *bounds][-2:])
    return rules.random_integers(call, as_lengths(size), low, high, generator)


@rule(torch.eye)
def eye(call: Call, n: Any, m: Any = None, **options: Any) -> Value:
    _require_plain(call, options)
    height, width = as_lengths([n, n if m is None else m])
    return rules.identity_matrix(call, height, width)


def _require_numbers(call: Call, *numbers: Any) -> None:
    call.tape.require(all(isinstance(number, (int, float, Expr)) for number in numbers))


@rule(torch.arange)
def arange(call: Call, start: Any = 0, end: Any = None, step: Any = 1, **options: Any) -> Value:
    if end is None:
        start, end = 0, start
    _require_plain(call, options)
    _require_numbers(call, start, end, step)
    elements = call.result.elements
    if elements.category == "int":
        return rules.arange(call, _whole(start), _whole(end), _whole(step), exact_up_to=None)
    return rules.arange(call, start, end, step, exact_up_to=_EXACT_UP_TO.get(elements.dtype, 0))


def _whole(number: Any) -> Any:
    return int(number) if isinstance(number, float) and number.is_integer() else number


@rule(torch.linspace)
def linspace(call: Call, start: Any, end: Any, steps: Any, **options: Any) -> Value:
    _require_plain(call, options)
    _require_numbers(call, start, end, steps)
    return rules.line(call, [start, end, steps], steps)


@rule(torch.logspace)
def logspace(call: Call, start: Any, end: Any, steps: Any, base: float = 10.0, **options: Any) -> Value:
    _require_plain(call, options)
    _require_numbers(call, start, end, steps, base)
    return rules.line(call, [start, end, steps, base], steps)


@rule(torch.tensor, torch.as_tensor, torch.scalar_tensor)
def tensor(call: Call, data: Any, dtype: Any = None, device: Any = None, **options: Any) -> Value:
    _require_plain(call, options)
    if isinstance(data, Value):
        if call.function is not torch.as_tensor:
            data = replace(data, slot=call.tape.emit(torch.detach, data.slot))
        return rules.convert(call, data, copies=True)
    numbers: list[Any] = []
    map_arguments(numbers.append, as_list([data]))
    return rules.from_numbers(call, numbers, call.result.shape, call.result.elements)


@rewrite(torch.meshgrid)
def meshgrid(*tensors: Any, indexing: str | None = None) -> Any:
    given = as_list(tensors)
    if indexing not in (None, "ij", "xy") or any(x.ndim > 1 or x.dtype != given[0].dtype for x in given):
        return NotImplemented
    lines = [line.view(-1) for line in given]
    axes = list(range(len(lines)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [lines[axis].shape[0] for axis in axes]
    grids = []
    for line, axis in zip(lines, axes):
        grids.append(line[(slice(None), *[None] * (len(lines) - 1 - axis))].expand(shape))
    return tuple(grids)
