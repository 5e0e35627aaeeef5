"""PyTorch's indexing. Slices, integers and 0-d tensors apply first, and tensors of indices then see what is left."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch._core import Tree
from anybatch._exact import Dim, ElementType, Expr, OpCall, Unsupported, Value, rules
from anybatch.torch._exact._operations._arguments import (
    AxisArgument,
    Lengths,
    TensorOrScalar,
    as_constants,
    as_lengths,
    as_list,
    checked_axis,
    index_entries,
)
from anybatch.torch._exact._operations._pointwise import masked_fill
from anybatch.torch._exact._operations._table import Rewritten, rewrite, rule

_WHOLE = slice(None)


def _as_index(number: object) -> int | Expr | None:
    if number is None:
        return None
    if isinstance(number, np.integer):
        return int(number)
    if isinstance(number, bool):
        raise Unsupported
    return as_lengths([number])[0]


def _normalised_entry(call: OpCall, x: Value, entry: Any) -> Any:
    if isinstance(entry, slice):
        return slice(*map(_as_index, (entry.start, entry.stop, entry.step)))
    if isinstance(entry, Value):
        call.tape.require(entry.dtype not in (torch.bool, torch.uint8))
        return entry
    if isinstance(entry, (list, tuple, range)):
        numbers = as_lengths(map(_as_index, entry))
        indices = rules.from_numbers(
            call, numbers, [len(numbers)], ElementType(torch.int64, "int", x.elements.device)
        )
        return replace(indices, shape=(len(numbers),))
    return _as_index(entry)


def _normalised_index(call: OpCall, x: Value, index: Tree) -> list[Any]:
    """The index without an ellipsis, with an entry for every axis, and with tensors for lists."""
    given = index_entries(index)
    missing = x.rank - sum(entry is not None and entry is not ... for entry in given)
    entries = []
    for entry in given:
        if entry is ...:
            entries += [_WHOLE] * missing
            missing = 0
        else:
            entries.append(_normalised_entry(call, x, entry))
    return entries + [_WHOLE] * missing


@rule(Tensor.__getitem__)
def getitem(call: OpCall, x: Value, index: Tree) -> Value:
    entries = _normalised_index(call, x, index)
    has_tensors = any(isinstance(entry, Value) for entry in entries)
    basic_index = [_WHOLE if isinstance(entry, Value) else entry for entry in entries]
    if not has_tensors or any(entry != _WHOLE for entry in basic_index):
        x = rules.read_slice(call, x, basic_index)

    # An integer has removed its axis, so there is now one entry for each axis of `x`.
    remaining = [entry for entry in entries if not isinstance(entry, (int, Expr))]
    for axis in reversed(range(len(remaining))):
        if isinstance(remaining[axis], Value) and remaining[axis].rank == 0:
            x = rules.lookup(call, x, [axis], [remaining.pop(axis)])
    axes = [axis for axis, entry in enumerate(remaining) if isinstance(entry, Value)]
    if axes:
        x = rules.lookup(call, x, axes, [remaining[axis] for axis in axes])
    return x


@rule(Tensor.__setitem__)
def setitem(call: OpCall, x: Value, index: Tree, value: TensorOrScalar) -> Value:
    if isinstance(index, Value) and index.category == "bool":
        call.tape.require(not isinstance(value, Value) or value.rank == 0)
        mask = call.tape.conform(index, x.shape[: index.rank])
        for axis in range(index.rank, x.rank):
            mask = rules.unsqueeze(call, mask, axis)
        return masked_fill(replace(call, function=Tensor.masked_fill_), x, mask, value)
    entries = _normalised_index(call, x, index)
    call.tape.require(not any(isinstance(entry, Value) for entry in entries))
    return rules.write_slice(call, x, entries, value)


def index_along(x: Tensor, dim: int, entry: int | slice) -> Tensor:
    """`x[:, :, entry]`, with `entry` at axis `dim`."""
    earlier_axes = [_WHOLE] * checked_axis(dim, x.ndim)
    return x[(*earlier_axes, entry)]


@rewrite(torch.select, Tensor.select)
def select(input: Tensor, dim: int, index: int) -> Tensor:
    return index_along(input, dim, index)


@rule(torch.narrow, Tensor.narrow)
def narrow(call: OpCall, input: Value, dim: int, start: Dim, length: Dim) -> Value:
    start, length = as_lengths([start, length])
    return rules.narrow(call, input, input.axis(dim), start, length)


@rule(torch.gather, Tensor.gather)
def gather(call: OpCall, input: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    call.tape.require(not sparse_grad)
    return rules.gather(call, input, input.axis(dim), index)


def _takes_negative_indices() -> bool:
    """Whether this version's `take_along_dim` reduces indices modulo the length."""
    try:
        torch.take_along_dim(torch.zeros(1, device="cpu"), torch.tensor([-1], device="cpu"), 0)
    except (RuntimeError, IndexError):
        return False
    return True


_TAKE_WRAPS = _takes_negative_indices()


@rewrite(torch.take_along_dim, Tensor.take_along_dim)
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Rewritten:
    if dim is None:
        return input.flatten().gather(0, indices.flatten())
    if input.ndim != indices.ndim:
        return NotImplemented
    axis = checked_axis(dim, input.ndim)
    shape = list(torch.broadcast_tensors(input.narrow(axis, 0, 1), indices)[1].shape)
    if _TAKE_WRAPS:
        indices = indices % input.shape[axis]
    return input.expand(*shape[:axis], -1, *shape[axis + 1 :]).gather(axis, indices.expand(shape))


@rule(torch.index_select, Tensor.index_select)
def index_select(call: OpCall, input: Value, dim: int, index: Value) -> Value:
    if index.rank == 0:
        index = replace(rules.unsqueeze(call, index, 0), shape=(1,))
    return rules.lookup(call, input, [input.axis(dim)], [index], wraps=False)


@rule(F.embedding)
def embedding(
    call: OpCall,
    input: Value,
    weight: Value,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    # Each of these would count row 0, which the padding reads, as used.
    call.tape.require(max_norm is None and not scale_grad_by_freq and not sparse)
    return rules.embedding(call, input, weight, padding_idx=padding_idx)


@rule(F.one_hot)
def one_hot(call: OpCall, input: Value, num_classes: int = -1) -> Value:
    (classes,) = as_constants(num_classes, 1)
    call.tape.require(classes > 0)
    return rules.one_hot(call, input, classes)


@rule(torch.flip, Tensor.flip)
def flip(call: OpCall, input: Value, *axes: AxisArgument, dims: AxisArgument | None = None) -> Value:
    return rules.flip(call, input, [input.axis(dim) for dim in as_list(axes or [dims])])


@rewrite(torch.fliplr, Tensor.fliplr)
def fliplr(input: Tensor) -> Tensor:
    return input.flip(1)


@rewrite(torch.flipud, Tensor.flipud)
def flipud(input: Tensor) -> Rewritten:
    return input.flip(0) if input.ndim else NotImplemented


@rewrite(torch.roll, Tensor.roll)
def roll_flat(input: Tensor, shifts: int | Sequence[int], dims: AxisArgument | None = None) -> Rewritten:
    if dims is not None and as_list([dims]):
        return NotImplemented
    return input.flatten().roll(shifts, 0).view(input.shape)


@rule(torch.roll, Tensor.roll)
def roll(call: OpCall, input: Value, shifts: Lengths, dims: AxisArgument = ()) -> Value:
    return rules.roll(
        call, input, as_lengths(as_list([shifts])), [input.axis(dim) for dim in as_list([dims])]
    )
