"""Max, average and adaptive pooling."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch.torch._exact._families._reductions import averaged, extreme
from anybatch.torch._exact._padding import column, positions, take, widened
from anybatch.torch._exact._rules import Call, constants, lengths, named, per_axis, rule
from anybatch.torch._exact._symbols import Dim, Expr, apply
from anybatch.torch._exact._tape import Value, each, form, padded


def _count(call: Call) -> int:
    return int(call.name.partition("pool")[2][0])


def _pooled(n: Dim, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> Dim:
    room = 2 * padding - dilation * (kernel - 1) - 1
    # With ceil_mode, a window that would start past the input is still left out.
    return (n + (min(room + stride - 1, padding - 1) if ceil_mode else room)) // stride + 1


def _slide(call: Call, x: Value, fill: Any, shape: Sequence[Dim], *args: Any, **kwargs: Any) -> Value:
    tape, first = call.tape, x.rank - _count(call)
    lead = 1 if first == 1 else form(x)
    source = tape.tensor(x, lead) if fill is None else tape.filled(x, lead, fill, range(first, x.rank))
    slot = call.on_batch(source, lead if first > 1 else 0, *args, **kwargs)
    return tape.value(slot, [*x.shape[:first], *shape], lead, fresh=True)


def _is_global(call: Call, x: Value, kernel: Any, padding: Any) -> bool:
    """Whether the window is as large as the sample, by the model's own arithmetic."""
    count = _count(call)
    window = lengths(per_axis(kernel, count))
    if not any(isinstance(k, Expr) for k in window):
        return False
    call.tape.require(
        not any(constants(padding, count)) and all(map(call.tape.equal, window, x.shape[-count:]))
    )
    return True


@rule(*named("max_pool1d max_pool2d max_pool3d", F, torch))
def max_pool(
    call: Call,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value:
    tape, count = call.tape, _count(call)
    tape.require(not return_indices and input.dtype.is_floating_point)
    if _is_global(call, input, kernel_size, padding):
        return _adaptive(call, input, [1] * count, average=False)
    options = [constants(option, count) for option in (kernel_size, stride or kernel_size, padding, dilation)]
    shape = [_pooled(n, k, s, p, d, ceil_mode) for n, k, s, p, d in zip(input.shape[-count:], *options)]
    if not (ceil_mode or any(options[2])):
        return _slide(call, input, None, shape, *options, ceil_mode)
    pool = replace(call, function=_max_pool)
    arguments = call.function, *options, ceil_mode
    return tape.zeroed(_slide(pool, input, -torch.inf, shape, *arguments), call.example)


def _max_pool(
    x: Tensor, function: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Any:
    if not (torch.compiler.is_compiling() and x.requires_grad):
        return function(x, kernel, stride, padding, dilation, ceil_mode)
    # For a window that is all -inf, Inductor 2.14 sends the gradient to its first cell, even one outside the
    # tensor. test_inductor_trains_through_max_pooling covers this.
    wide = F.pad(x, [amount for side in padding[::-1] for amount in (side, side)], value=-torch.inf)
    pooled = function(wide, kernel, stride, 0, dilation, ceil_mode)
    axes = zip(x.shape[2:], kernel, stride, padding, dilation)
    return pooled[(..., *[slice(_pooled(n, k, s, p, d, ceil_mode)) for n, k, s, p, d in axes])]


@rule(F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)
def avg_pool(
    call: Call,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    tape, count = call.tape, _count(call)
    if divisor_override is None and _is_global(call, input, kernel_size, padding):
        return _adaptive(call, input, [1] * count, average=True)
    options = [constants(option, count) for option in (kernel_size, stride or kernel_size, padding)]
    axes = list(zip(range(input.rank - count, input.rank), input.shape[-count:], *options))
    tape.require(count < 3 or all(tape.at_least(n, k) for _, n, k, _, _ in axes))
    shape = [_pooled(n, k, s, p, 1, ceil_mode) for _, n, k, s, p in axes]
    overhangs = ceil_mode or any(options[2])
    divisor = {} if divisor_override is None else {"divisor_override": divisor_override}
    result = _slide(
        call, input, 0 if overhangs else None, shape, *options, ceil_mode, count_include_pad, **divisor
    )
    if (
        divisor
        or not overhangs
        or (count_include_pad and not ceil_mode)
        or not input.ragged(a[0] for a in axes)
    ):
        return result
    windows = [
        (axis + result.lead, each(n), padded(n), *rest) for axis, n, *rest in axes if isinstance(n, Expr)
    ]
    return tape.value(
        tape.emit(_redivide, result.slot, windows, count_include_pad), result.shape, result.lead, fresh=True
    )


def _redivide(x: Tensor, windows: list[tuple[int, Tensor, int, int, int, int]], include_pad: bool) -> Tensor:
    """Replace the divisors of the padded tensor's windows by those of each sample's."""
    factor: Any = 1
    for axis, size, length, kernel, stride, padding in windows:
        start = positions(x, axis, x.shape[axis]) * stride - padding
        edge = padding if include_pad else 0
        used, own = (
            (start + kernel).clamp(max=n + edge) - start.clamp(min=-edge) for n in (length, column(size, x))
        )
        factor = factor * (used.to(widened(x[:0]).dtype) / own.clamp(min=1))
    scaled: Tensor = (x * factor).to(x.dtype)
    return scaled


@rule(*named("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d", F))
@rule(*named("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d", F))
def adaptive_pool(call: Call, input: Value, output_size: Any, return_indices: bool = False) -> Value:
    count = _count(call)
    call.tape.require(not return_indices)
    wanted = lengths(
        n if m is None else m for n, m in zip(input.shape[-count:], per_axis(output_size, count))
    )
    if not any(isinstance(n, Expr) for n in (*wanted, *input.shape[-count:])):
        return _slide(call, input, None, wanted, wanted)
    return _adaptive(call, input, wanted, average="avg" in call.name)


def area(call: Call, x: Value, wanted: Sequence[Dim]) -> Value:
    return _adaptive(call, x, wanted, average=True)


def _adaptive(call: Call, x: Value, wanted: Sequence[Dim], average: bool) -> Value:
    tape, first = call.tape, x.rank - len(wanted)
    axes, lead, shape = range(first, x.rank), form(x, axes=[first]), [*x.shape[:first], *wanted]
    if average and all(m == 1 for m in wanted):
        return tape.value(averaged(call, x, lead, axes, keepdim=True), shape, lead, fresh=True)
    slot = tape.tensor(x, lead)
    # From the last axis, so that among equal maxima the first in memory order gets the gradient.
    for axis, m in reversed(list(zip(axes, wanted))):
        n = x.shape[axis]
        width = n if m == 1 else apply(np.minimum, n, -(-n // m) + 1)
        arguments = (
            each(n),
            each(m),
            padded(m),
            padded(width),
            None if average else extreme(x.dtype, largest=False),
        )
        slot = tape.emit(_adapt, slot, axis + lead, *arguments)
    return tape.zeroed(tape.value(call.typed(slot), shape, lead), call.example)


def _adapt(x: Tensor, axis: int, size: Any, wanted: Any, length: int, width: int, lowest: Any) -> Tensor:
    """Pool one axis: gather each output's window, and reduce the part of it that belongs to the window."""
    size, wanted, place = column(size, x), column(wanted, x), positions(x, axis, length * width)
    output, offset = place // width, place % width
    index = output * size // wanted + offset
    inside = torch.unflatten(index * wanted < (output + 1) * size, axis, (length, width))
    windows = take(x, axis, index).unflatten(axis, (length, width))
    if lowest is not None:
        return torch.where(inside, windows, lowest).max(axis + 1).values
    return widened(torch.where(inside, windows, 0)).sum(axis + 1) / inside.sum(axis + 1)
