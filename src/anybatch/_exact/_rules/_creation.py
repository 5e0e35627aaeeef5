"""New tensors whose shape or contents depend on a sample's sizes, and random ones."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from anybatch._core import Array
from anybatch._exact._ir import (
    BATCH,
    FRAME,
    ROWS,
    Dim,
    ElementType,
    Expr,
    HostKey,
    Number,
    OpCall,
    PaddingContent,
    Tape,
    Value,
    is_float_size,
    lowering_rule,
    padded_length,
    per_sample,
    round_down,
    symbolic,
)
from anybatch._exact._rules._lengths import checked_length, offset_for_shape, with_unit


def _new(call: OpCall, kernel: str | Callable[..., Any], size: Sequence[Dim], *args: object) -> Value:
    """A tensor from `kernel(physical_shape, dtype, device, *args)`."""
    tape = call.tape
    elements = call.result.elements
    shape = with_unit([checked_length(tape, length) for length in size])
    offset = offset_for_shape(shape)
    physical = [ROWS, *map(padded_length, shape[1 - offset :])]
    slot = tape.emit(kernel, physical, elements.dtype, elements.device, *args)
    return tape.value(slot, shape, offset, fresh=True)


@lowering_rule
def full(call: OpCall, size: Sequence[Dim], number: Number | Value) -> Value:
    """One number everywhere. It may be a size or a 0-d tensor, which gets no gradient."""
    if isinstance(number, Value):
        call.tape.require(number.rank == 0)
        return _new(call, "full", size, call.tape.tensor(number, 1))
    result = _new(call, "full", size, per_sample(number))
    if number == 0:
        return replace(result, padding=PaddingContent.ZEROS)
    return result


@lowering_rule
def uniform(call: OpCall, size: Sequence[Dim], generator: object = None) -> Value:
    return _new(call, "uniform", size, generator)


@lowering_rule
def normal(call: OpCall, size: Sequence[Dim], generator: object = None) -> Value:
    return _new(call, "normal", size, generator)


@lowering_rule
def random_integers(
    call: OpCall, size: Sequence[Dim], low: Dim, high: Dim, generator: object = None
) -> Value:
    call.tape.require(call.tape.at_least(high, low + 1))
    return _new(call, "random_integers", size, per_sample(low), per_sample(high), generator)


@lowering_rule
def draw(call: OpCall, size: Sequence[Dim], *args: object) -> Value:
    """Random numbers from `function(physical_shape, dtype, device, *args)`, with arguments that samples share."""
    return _new(call, call.function, size, *map(call.tape.weight, args))


@lowering_rule
def identity_matrix(call: OpCall, height: Dim, width: Dim) -> Value:
    tape = call.tape
    elements = call.result.elements
    shape = [checked_length(tape, height), checked_length(tape, width)]
    slot = tape.emit("identity_matrix", ROWS, *map(padded_length, shape), elements.dtype, elements.device)
    return tape.value(slot, shape, 1, fresh=True)


@lowering_rule
def arange(call: OpCall, start: Any, end: Any, step: Any, *, exact_up_to: int | None) -> Value:
    """`exact_up_to` is the largest integer that the result's type holds without rounding. None for integer types."""
    tape = call.tape
    elements = call.result.elements
    has_floats = any(map(is_float_size, (start, end, step)))
    if has_floats:
        tape.require(elements.category == "float")
        count = symbolic(_float_range_length, start, end, step)
    elif tape.at_least(step, 1):
        count = -((start - end) // step)
    else:
        tape.require(tape.at_least(-step, 1))
        count = -((end - start) // -step)
    if not tape.is_occupied(count):
        tape.require(tape.holds(np.equal, start, end))
        count = 0
    if end is BATCH and count == 1:
        count = BATCH
    if has_floats or _may_round(tape, start, end, exact_up_to):
        return line(call, [start, end, step], count)
    slot = tape.emit(
        "progression", per_sample(start), per_sample(step), padded_length(count), ROWS, elements.device
    )
    return tape.value(call.cast_to_result(slot), [count], 1, fresh=True)


def _float_range_length(start: Array, end: Array, step: Array) -> Array:
    return -round_down((start - end) / step)


def _may_round(tape: Tape, start: Dim, end: Dim, exact_up_to: int | None) -> bool:
    if exact_up_to is None:
        return False
    return exact_up_to <= 0 or not tape.holds(_are_within, start, end, exact_up_to)


def _are_within(start: Array, end: Array, limit: int) -> Array:
    within: Array = np.abs(start) + np.abs(end) <= limit
    return within


@lowering_rule
def line(call: OpCall, numbers: Sequence[Number], count: Dim) -> Value:
    """The `count` values that the function gives for these numbers.

    How they are rounded depends on the framework's kernel, and a model that truncates them to indices sees the last
    bit. So the function itself runs, once for each distinct set of numbers.
    """
    tape = call.tape
    elements = call.result.elements
    count = checked_length(tape, count)
    varies = [isinstance(number, Expr) for number in numbers]
    arguments = [HostKey(number) if isinstance(number, Expr) else number for number in numbers]
    result = ROWS, padded_length(count), elements.dtype, elements.device
    slot = tape.emit("lines", call.function, arguments, varies, FRAME, *result, host=True)
    return tape.value(slot, [count], 1, fresh=True)


@lowering_rule
def from_numbers(
    call: OpCall, numbers: Sequence[Number | Value], shape: Sequence[int], elements: ElementType
) -> Value:
    """A tensor from plain numbers, sizes and 0-d tensors, in row-major order. It passes no gradient."""
    tape = call.tape
    tape.require(bool(numbers))
    columns: list[object] = []
    for number in numbers:
        if isinstance(number, Value):
            tape.require(number.rank == 0)
            columns.append(tape.tensor(number, 1))
        else:
            tape.require(isinstance(number, (int, float, Expr)))
            columns.append(per_sample(number))
    slot = tape.emit("from_numbers", columns, [ROWS, *shape], elements.dtype, elements.device)
    return tape.value(slot, with_unit(shape), 1, elements=elements)
