"""PyTorch's functions that concatenate, split and pad."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch._core import Tree
from anybatch._exact import Dim, OpCall, Value, rules
from anybatch.torch._exact._operations._arguments import Lengths, as_lengths, as_list
from anybatch.torch._exact._operations._indexing import index_along
from anybatch.torch._exact._operations._table import Rewritten, functions_named, rewrite, rule


@rule(*functions_named("cat concat concatenate", torch))
def cat(call: OpCall, tensors: Sequence[Value], dim: int = 0) -> Value:
    # A tensor of shape [0] fits any other, and counts only for the type. Caches start from one.
    pieces = [piece for piece in tensors if piece.rank == len(call.result.shape)]
    return rules.concatenate(call, pieces, pieces[0].axis(dim))


@rewrite(torch.stack)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


def _with_rank(x: Tensor, rank: int) -> Tensor:
    """`x` with new axes in front, so that it has at least this many."""
    if x.ndim >= rank:
        return x
    return x[(None,) * (rank - x.ndim)]


@rewrite(torch.hstack)
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    axis = 1 if tensors[0].ndim > 1 else 0
    return torch.cat([_with_rank(x, 1) for x in tensors], axis)


@rewrite(torch.vstack, torch.row_stack)
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([_with_rank(x, 2) for x in tensors])


@rewrite(torch.dstack)
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x if x.ndim > 2 else _with_rank(x, 2)[..., None] for x in tensors], 2)


@rewrite(torch.column_stack)
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x if x.ndim > 1 else x.view(-1, 1) for x in tensors], 1)


def _are_ragged(*sizes: object) -> bool:
    return any(isinstance(size, torch.SymInt) for size in sizes)


@rewrite(torch.split_with_sizes, Tensor.split_with_sizes)
def split_ragged_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> Rewritten:
    total = input.shape[dim]
    if not _are_ragged(total, *split_sizes) or sum(split_sizes) != total:
        return NotImplemented
    pieces, start = [], 0
    for size in split_sizes:
        pieces.append(input.narrow(dim, start, size))
        start = start + size
    return tuple(pieces)


@rewrite(torch.split, Tensor.split)
def split_ragged(x: Tensor, split_size: int | list[int] | tuple[int, ...], dim: int = 0) -> Rewritten:
    if isinstance(split_size, (list, tuple)):
        return split_ragged_with_sizes(x, split_size, dim)
    left = x.shape[dim]
    if not _are_ragged(left, split_size) or split_size <= 0:
        return NotImplemented
    sizes = []
    while left > split_size:
        sizes.append(split_size)
        left = left - split_size
    return split_ragged_with_sizes(x, [*sizes, left], dim)


@rewrite(torch.chunk, Tensor.chunk)
def chunk_ragged(input: Tensor, chunks: int, dim: int = 0) -> Rewritten:
    total = input.shape[dim]
    if not _are_ragged(total) or chunks <= 0:
        return NotImplemented
    rounded_up = -(-total // chunks)
    return split_ragged(input, rounded_up, dim)


@rewrite(torch.tensor_split, Tensor.tensor_split)
def tensor_split_ragged(
    input: Tensor, sections: Tensor | int | list[int] | tuple[int, ...], dim: int = 0
) -> Rewritten:
    total = input.shape[dim]
    if isinstance(sections, Tensor) or not _are_ragged(total, *as_list([sections])):
        return NotImplemented
    if isinstance(sections, (list, tuple)):
        bounds = zip([None, *sections], [*sections, None])
        return tuple(index_along(input, dim, slice(start, stop)) for start, stop in bounds)
    if _are_ragged(sections) or sections <= 0:
        return NotImplemented
    sizes = [(total + extra) // sections for extra in reversed(range(sections))]
    return split_ragged_with_sizes(input, sizes, dim)


@rule(*functions_named("split split_with_sizes chunk tensor_split", torch, Tensor))
def split(
    call: OpCall, input: Value, sections: Lengths | None = None, dim: int = 0, **by_keyword: Tree
) -> list[Value]:
    axis = input.axis(dim)
    for given in (sections, *by_keyword.values()):
        call.tape.require(all(n is None or isinstance(n, int) for n in as_list([given])))
    return rules.split(call, input, axis, [piece.shape[axis] for piece in call.results])


@rule(torch.unbind, Tensor.unbind)
def unbind(call: OpCall, input: Value, dim: int = 0) -> list[Value]:
    return rules.unbind(call, input, input.axis(dim))


@rule(F.pad)
def pad_any(
    call: OpCall, input: Value, pad: Sequence[Dim], mode: str = "constant", value: float | None = None
) -> Value:
    call.tape.require(value is None or isinstance(value, (int, float)))
    # PyTorch lists the amounts before and after each axis, starting from the last axis.
    amounts = as_lengths(pad)
    pairs = zip(amounts[::2], amounts[1::2])
    sides = dict(zip(reversed(range(input.rank)), pairs))
    return rules.pad(call, input, sides, mode, value or 0)


@rule(torch.constant_pad_nd)
def constant_pad(call: OpCall, input: Value, pad: Sequence[Dim], value: float = 0) -> Value:
    return pad_any(call, input, pad, "constant", value)


@rewrite(torch.diff, Tensor.diff)
def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Rewritten:
    if n != 1 or input.dtype == torch.bool:
        return NotImplemented
    x = torch.cat([piece for piece in (prepend, input, append) if piece is not None], dim)
    return index_along(x, dim, slice(1, None)) - index_along(x, dim, slice(-1))


@rewrite(F.glu)
def glu(input: Tensor, dim: int = -1) -> Rewritten:
    if input.shape[dim] % 2:
        return NotImplemented
    value, gate = input.chunk(2, dim)
    return value * gate.sigmoid()
