"""Reading and writing by slices, integers and tensors of indices."""

import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch.torch._exact._padding import column, fit, positions, take
from anybatch.torch._exact._rules import Call, lengths, listed, named, rewrite, rule
from anybatch.torch._exact._symbols import Dim, Expr
from anybatch.torch._exact._tape import Declined, Slot, Tape, Value, each, form, padded


class Span(NamedTuple):
    """The elements that an index picks from one axis."""

    start: Dim
    length: Dim
    step: int
    size: Dim

    @property
    def is_view(self) -> bool:
        """Whether one slice of the physical tensor has these elements, and nothing else that is real."""
        if isinstance(self.start, Expr):
            return False
        return not isinstance(self.length, Expr) or self.length == -((self.start - self.size) // self.step)

    def physical(self) -> slice:
        stop = None if isinstance(self.length, Expr) else self.start + self.length * self.step
        return slice(self.start, stop, self.step)


def _entries(x: Value, index: Any) -> list[Any]:
    """The index without an ellipsis, with an entry for every axis."""
    entries = list(index) if isinstance(index, tuple) else [index]
    if any(
        isinstance(e, bool) or (isinstance(e, Value) and e.dtype in (torch.bool, torch.uint8))
        for e in entries
    ):
        raise Declined
    at = next((i for i, entry in enumerate(entries) if entry is ...), len(entries))
    missing = x.rank - sum(entry is not None and entry is not ... for entry in entries)
    return [*entries[:at], *[slice(None)] * missing, *entries[at + 1 :]]


def _span(tape: Tape, entry: Any, size: Dim) -> Span:
    if not isinstance(entry, slice):
        (at,) = lengths([entry])
        at = at if tape.at_least(at, 0) else at + size
        tape.require(tape.at_least(at, 0) and tape.at_least(size, at + 1))
        return Span(at, 1, 1, size)
    step = 1 if entry.step is None else entry.step
    tape.require(isinstance(step, int))
    if entry.start is None and entry.stop is None and step == 1:
        return Span(0, size, 1, size)

    def bound(given: Any, default: Dim) -> Dim:
        (at,) = lengths([default if given is None else given])
        at = at if tape.at_least(at, 0) else at + size
        return 0 if not tape.at_least(at, 0) else at if tape.at_least(size, at) else size

    start, stop = bound(entry.start, 0), bound(entry.stop, size)
    return (
        Span(start, -((start - stop) // step), step, size)
        if tape.at_least(stop, start + 1)
        else Span(0, 0, 1, size)
    )


def _spans(tape: Tape, x: Value, entries: list[Any]) -> list[Span]:
    picks = [
        slice(None) if isinstance(entry, (Value, list)) else entry for entry in entries if entry is not None
    ]
    return [_span(tape, entry, size) for entry, size in zip(picks, x.shape)]


def _shape(entries: list[Any], spans: list[Span]) -> list[Dim]:
    counts = iter(spans)
    found = [(entry, 1 if entry is None else next(counts).length) for entry in entries]
    return [count for entry, count in found if not isinstance(entry, (int, Expr))]


@rule(Tensor.__getitem__)
def getitem(call: Call, x: Value, index: Any) -> Value:
    tape, entries = call.tape, _entries(x, index)
    spans = _spans(tape, x, entries)
    lead = form(x) if entries[:1] == [slice(None)] else 1
    views = [slice(None) if isinstance(span.start, Expr) else span.physical() for span in spans[1 - lead :]]
    slot = tape.emit(operator.getitem, tape.tensor(x, lead), (slice(None), *views))
    for axis, span in enumerate(spans):
        if isinstance(span.start, Expr):
            slot = tape.emit(_window, slot, axis + lead, each(span.start), span.step, padded(span.length))
        elif not span.is_view:
            slot = tape.emit(fit, slot, axis + lead, padded(span.length))
    if any(entry is None or isinstance(entry, (int, Expr)) for entry in entries):
        rest = [
            None if e is None else 0 if isinstance(e, (int, Expr)) else slice(None)
            for e in entries[1 - lead :]
        ]
        slot = tape.emit(operator.getitem, slot, (slice(None), *rest))
    result = tape.view(x, slot, _shape(entries, spans), lead, faithful=all(span.is_view for span in spans))
    kept = [entry for entry in entries if not isinstance(entry, (int, Expr))]
    axes = [axis for axis, entry in enumerate(kept) if isinstance(entry, (Value, list))]
    if not axes:
        return result
    tape.require(axes == list(range(axes[0], axes[-1] + 1)) and (len(axes) == 1 or len(kept) == len(entries)))
    return _lookup(tape, result, axes[0], [_as_value(call, kept[axis]) for axis in axes])


def _window(x: Tensor, axis: int, start: Tensor, step: int, count: int) -> Tensor:
    return take(x, axis, column(start, x) + positions(x, axis, count) * step)


def _as_value(call: Call, index: Any) -> Value:
    if isinstance(index, Value):
        return index
    call.tape.require(bool(index) and all(type(item) is int for item in index))
    value = call.tape.value(call.tape.emit(torch.tensor, index, device=call.example.device), [len(index)], 0)
    value.shared = True
    return value


def _lookup(tape: Tape, x: Value, axis: int, indices: list[Value]) -> Value:
    """Index neighbouring axes with tensors that broadcast together."""
    shape = tape.broadcast([index.shape for index in indices])
    slots = []
    source = tape.tensor(x, 1)
    for at, index in enumerate(indices, start=axis):
        index = tape.towards(index, shape)
        slot = index.slot if index.shared else tape.filled(index, 1, 0)
        if isinstance(x.shape[at], Expr):
            slot = tape.emit(_bounded, slot, len(shape) + 1, each(x.shape[at]), padded(x.shape[at]), True)
        slots.append(slot)
    slot = tape.emit(_pick, source, axis + 1, slots, len(shape))
    return tape.value(slot, [*x.shape[:axis], *shape, *x.shape[axis + len(indices) :]], 1)


def _bounded(index: Tensor, rank: int, size: Tensor, length: int, wraps: bool) -> Tensor:
    """Move an index that is outside its sample outside the padding too, so that it raises as it would alone."""
    size = size.view([-1] + [1] * (rank - 1))
    index = index.to(size.device)
    index = torch.where(index < 0, index + size, index) if wraps else index
    return torch.where((index < 0) | (index >= size), length, index)


def _pick(x: Tensor, axis: int, indices: list[Tensor], rank: int) -> Tensor:
    rows = torch.arange(x.shape[0], device=x.device).view([-1] + [1] * rank)
    count = len(indices)
    picked = x.movedim(tuple(range(axis, axis + count)), tuple(range(1, 1 + count)))[(rows, *indices)]
    return picked.movedim(tuple(range(1, 1 + rank)), tuple(range(axis, axis + rank)))


@rule(torch.gather, Tensor.gather)
def gather(call: Call, input: Value, dim: int, index: Value) -> Value:
    tape, axis = call.tape, input.axis(dim)
    source, slot = tape.tensor(input, 1), tape.filled(index, 1, 0)
    for other in set(range(input.rank)) - {axis}:
        if input.shape[other] != index.shape[other]:
            tape.require(tape.at_least(input.shape[other], index.shape[other]))
            source = tape.emit(fit, source, other + 1, padded(index.shape[other]))
    if isinstance(size := input.shape[axis], Expr):
        slot = tape.emit(_bounded, slot, input.rank + 1, each(size), padded(size), False)
    return tape.value(tape.emit(torch.gather, source, axis + 1, slot), index.shape, 1)


@rule(torch.index_select, Tensor.index_select)
def index_select(call: Call, input: Value, dim: int, index: Value) -> Value:
    call.tape.require(index.rank == 1)
    return _lookup(call.tape, input, input.axis(dim), [index])


@rule(F.embedding)
def embedding(call: Call, input: Value, weight: Value, *args: Any, **kwargs: Any) -> Value:
    tape = call.tape
    tape.require(not args and kwargs.get("max_norm") is None and not kwargs.get("scale_grad_by_freq"))
    options = {name: tape.weight(option) for name, option in kwargs.items()}
    slot = tape.emit(F.embedding, tape.filled(input, input.lead, 0), tape.weight(weight), **options)
    return tape.value(slot, [*input.shape, weight.shape[1]], input.lead, fresh=True)


@rule(F.one_hot)
def one_hot(call: Call, input: Value, num_classes: int = -1) -> Value:
    tape = call.tape
    tape.require(tape.weight(num_classes) > 0)
    slot = tape.emit(F.one_hot, tape.filled(input, input.lead, 0), num_classes)
    return tape.value(slot, [*input.shape, num_classes], input.lead)


@rule(Tensor.__setitem__)
def setitem(call: Call, x: Value, index: Any, value: Any) -> None:
    tape = call.tape
    if isinstance(index, Value) and index.dtype == torch.bool and not isinstance(value, (Value, Expr)):
        mask = tape.tensor(tape.conform(index, x.shape[: index.rank]), 1)
        mask = tape.emit(operator.getitem, mask, (..., *[None] * (x.rank - index.rank)))
        tape.emit(Tensor.masked_fill_, tape.tensor(x, 1), mask, value)
        return
    entries = _entries(x, index)
    tape.require(not any(isinstance(entry, (Value, list)) for entry in entries))
    spans = _spans(tape, x, entries)
    shape = _shape(entries, spans)
    source: Slot | float
    if isinstance(value, Value):
        tape.require(value.rank <= len(shape))
        value = tape.towards(value, shape)
        source = tape.emit(_aligned, tape.tensor(value, 1), len(shape), [_role(entry) for entry in entries])
    else:
        tape.require(isinstance(value, (int, float)))
        source = value
    views = [span.physical() if span.is_view else slice(None) for span in spans]
    target = tape.emit(operator.getitem, tape.tensor(x, 1), (slice(None), *views))
    windows = [
        (axis + 1, each(span.start), each(span.length), span.step)
        for axis, span in enumerate(spans)
        if not span.is_view
    ]
    tape.emit(_write, target, source, windows)


def _role(entry: Any) -> Any:
    return 0 if entry is None else None if isinstance(entry, (int, Expr)) else slice(None)


def _aligned(source: Tensor, rank: int, roles: list[Any]) -> Tensor:
    """A value to assign, with the axes of the tensor that receives it."""
    return source[(slice(None), *[None] * (rank + 1 - source.ndim))][(slice(None), *roles)]


def _write(target: Tensor, source: Any, windows: list[tuple[int, Any, Any, int]]) -> None:
    chosen: Any = None
    for axis, start, count, step in windows:
        offset = positions(target, axis, target.shape[axis]) - column(start, target)
        inside = (offset >= 0) & (offset < column(count, target) * step) & (offset % step == 0)
        chosen = inside if chosen is None else chosen & inside
        if isinstance(source, Tensor) and source.shape[axis] > 1:
            source = take(source, axis, offset // step)
    if chosen is None:
        target[...] = source
    elif isinstance(source, Tensor):
        target.copy_(torch.where(chosen, source.to(target.dtype), target))
    else:
        target.masked_fill_(chosen, source)


def along(x: Tensor, dim: int, entry: Any) -> Tensor:
    return x[(*[slice(None)] * range(x.ndim)[dim], entry)]


@rewrite(torch.select, Tensor.select)
def select(input: Tensor, dim: int, index: int) -> Tensor:
    return along(input, dim, index)


@rewrite(torch.narrow, Tensor.narrow)
def narrow(input: Tensor, dim: int, start: int, length: int) -> Any:
    start = start if start >= 0 else start + input.shape[dim]
    if start < 0 or length < 0 or start + length > input.shape[dim]:
        return NotImplemented
    return along(input, dim, slice(start, start + length))


@rule(*named("flip", torch, Tensor))
def flip(call: Call, input: Value, *axes: Any, dims: Any = None) -> Value:
    tape = call.tape
    chosen = [input.axis(dim) for dim in listed(axes or [dims])]
    lead = form(input, axes=chosen)
    slot = tape.emit(
        torch.flip, tape.tensor(input, lead), [a + lead for a in chosen if a not in input.ragged()]
    )
    for axis in input.ragged(chosen):
        slot = tape.emit(
            _window, slot, axis + lead, each(input.shape[axis] - 1), -1, padded(input.shape[axis])
        )
    return tape.value(slot, input.shape, lead)


@rule(torch.roll, Tensor.roll)
def roll(call: Call, input: Value, shifts: Any, dims: Any = ()) -> Value:
    tape, axes = call.tape, [input.axis(dim) for dim in listed([dims])]
    tape.require(bool(axes))
    lead = form(input, axes=axes)
    slot = tape.tensor(input, lead)
    for axis, shift in zip(axes, lengths(listed([shifts]))):
        slot = tape.emit(_roll, slot, axis + lead, each(shift), each(input.shape[axis]))
    return tape.value(slot, input.shape, lead)


def _roll(x: Tensor, axis: int, shift: Any, size: Any) -> Tensor:
    if not isinstance(shift, Tensor) and not isinstance(size, Tensor):
        return x.roll(shift, axis)
    return take(x, axis, (positions(x, axis, x.shape[axis]) - column(shift, x)) % column(size, x))
