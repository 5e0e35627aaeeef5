"""New tensors whose shape or contents depend on a sample's sizes, and random ones."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from anybatch.torch._exact._nested import flatten
from anybatch.torch._exact._padding import column
from anybatch.torch._exact._program import Frame
from anybatch.torch._exact._rules import Call, lengths, listed, named, rewrite, rule
from anybatch.torch._exact._symbols import Expr, apply, is_real, round_down
from anybatch.torch._exact._tape import FRAME, ROWS, Value, each, padded


def _options(x: Tensor, kwargs: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in kwargs.items() if value is not None and name != "memory_format"}
    return {"dtype": x.dtype, "device": x.device, **given}


def _register(name: str) -> None:
    create = getattr(torch, name)
    rewrite(*named(f"new_{name}", Tensor))(lambda x, *args, **kwargs: create(*args, **_options(x, kwargs)))
    rewrite(*named(f"{name}_like", torch))(
        lambda input, *args, **kwargs: create(input.shape, *args, **_options(input, kwargs))
    )


for _name in ("zeros", "ones", "empty", "full", "rand", "randn", "tensor"):
    _register(_name)


@rule(torch.zeros, torch.ones, torch.empty, torch.rand, torch.randn)
def create(call: Call, *dims: Any, size: Any = None, **kwargs: Any) -> Value:
    return _create(
        call, torch.zeros if call.name == "empty" else call.function, listed(dims) or size or (), kwargs
    )


@rule(torch.full)
def full(call: Call, size: Any, fill_value: Any, **kwargs: Any) -> Value:
    return _create(call, torch.full, size, kwargs, call.tape.weight(fill_value))


def _create(call: Call, function: Any, size: Any, kwargs: dict[str, Any], *args: Any) -> Value:
    tape, shape = call.tape, lengths(size)
    tape.require(not kwargs.get("requires_grad"))
    lead = int(shape[:1] != [1])
    options = {"generator": kwargs["generator"]} if "generator" in kwargs else {}
    physical = [ROWS, *map(padded, shape[1 - lead :])]
    slot = tape.emit(
        function, physical, *args, dtype=call.example.dtype, device=call.example.device, **options
    )
    return tape.value(slot, shape, lead, fresh=True)


@rule(torch.arange)
def arange(call: Call, start: Any = 0, end: Any = None, step: Any = 1, **kwargs: Any) -> Value:
    start, end = (0, start) if end is None else (start, end)
    call.tape.require(
        not any(isinstance(n, Value) for n in (start, end, step)) and not kwargs.get("requires_grad")
    )
    if any(map(is_real, (start, end, step))):
        count = apply(_count, start, end, step)
    else:
        count = -((start - end) // step) if call.tape.at_least(step, 0) else -((end - start) // -step)
    return _line(call, start, step, count)


def _count(start: Any, end: Any, step: Any) -> Any:
    return -round_down((start - end) / step)


@rule(torch.linspace)
def linspace(call: Call, start: Any, end: Any, steps: Any, **kwargs: Any) -> Value:
    call.tape.require(
        not any(isinstance(n, Value) for n in (start, end, steps)) and not kwargs.get("requires_grad")
    )
    call.tape.require(call.example.is_floating_point())
    return _line(call, start, apply(_spacing, start, end, steps, real=True), steps)


def _spacing(start: Any, end: Any, steps: Any) -> Any:
    return (end - start) / np.maximum(steps - 1, 1)


def _line(call: Call, start: Any, step: Any, count: Any) -> Value:
    example, wide = call.example, torch.float64 if is_real(start) or is_real(step) else torch.int64
    wide = torch.float32 if wide == torch.float64 and example.device.type == "mps" else wide
    slot = call.tape.emit(_progression, each(start), each(step), padded(count), ROWS, wide, example.device)
    return call.tape.value(call.typed(slot), [count], 1)


def _progression(
    start: Any, step: Any, count: int, rows: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    steps = torch.arange(count, dtype=dtype, device=device).expand(rows, count)
    line: Tensor = column(start, steps) + column(step, steps) * steps
    return line


@rule(torch.tensor, torch.as_tensor, torch.scalar_tensor)
def tensor(call: Call, data: Any, **kwargs: Any) -> Value:
    tape, example, numbers = call.tape, call.example, flatten(data)
    if isinstance(data, Value) and example is data.example:
        return data
    tape.require(all(isinstance(n, (Expr, int, float)) for n in numbers) and not kwargs.get("requires_grad"))
    slot = tape.emit(_table, [*map(each, numbers)], ROWS, example.dtype, example.device)
    return tape.value(tape.emit(Tensor.reshape, slot, [ROWS, *example.shape]), example.shape, 1)


def _table(numbers: list[Any], rows: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    columns = [
        n.to(device, dtype) if isinstance(n, Tensor) else torch.full([rows], n, dtype=dtype, device=device)
        for n in numbers
    ]
    return torch.stack(columns, 1)


@rule(Tensor.item)
def item(call: Call, x: Value) -> Expr:
    """An integer that a tensor holds, such as a length, becomes a size."""
    tape = call.tape
    tape.require(type(call.example) is int)
    slot, size = tape.tensor(tape.fixed(x, range(x.rank)), 1), tape.new_symbol(call.example)
    tape.emit(_learn, FRAME, size, slot, host=True)
    return size


def _learn(frame: Frame, size: Expr, x: Tensor) -> None:
    values = x.flatten().tolist()
    frame.memo[size] = np.array([*values, max(values)])


@rewrite(torch.meshgrid)
def meshgrid(*tensors: Any, indexing: str | None = None) -> Any:
    lines = [line.reshape(-1) for line in listed(tensors)]
    axes = list(range(len(lines)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [lines[axis].shape[0] for axis in axes]
    spread = (line[(slice(None), *[None] * (len(lines) - 1 - axis))] for line, axis in zip(lines, axes))
    return tuple(line.expand(shape) for line in spread)
