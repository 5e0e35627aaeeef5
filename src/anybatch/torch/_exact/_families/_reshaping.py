"""Reshaping. Where ragged axes merge or split, the real elements move so that the padding stays at the end."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anybatch.torch._exact._padding import column, positions, take
from anybatch.torch._exact._rules import Call, lengths, listed, named, rewrite, rule
from anybatch.torch._exact._symbols import Dim, Expr, product
from anybatch.torch._exact._tape import ROWS, Value, each, form, padded

Group = tuple[list[Dim], list[Dim]]
"""Neighbouring axes before a reshape, and the axes that hold the same elements after it."""


@rule(Tensor.view, Tensor.reshape, torch.reshape)
def reshape(call: Call, input: Value, *dims: Any, shape: Any = None, size: Any = None) -> Value:
    tape, target = call.tape, lengths(listed(dims) or shape or size or ())
    total = product(input.shape)
    tape.require(tape.example(total) > 0)
    inferred = [axis for axis, n in enumerate(target) if tape.example(n) == -1]
    for axis in inferred:
        tape.equal(target[axis], -1)
        target[axis] = total // product(target[:axis] + target[axis + 1 :])
    tape.require(tape.equal(product(target), total))
    lead = 1 if target[:1] != [1] else form(input)
    slot = tape.tensor(input, lead)
    groups = _groups([n for n in input.shape if n != 1], [n for n in target if n != 1])
    if not all(map(_stays, groups)):
        slot = tape.emit(_merge, slot, [[*map(padded, before)] for before, _ in groups])
        for axis, (before, after) in enumerate(groups, start=1):
            if not _stays((before, after)):
                layouts = [[(each(n), padded(n)) for n in axes] for axes in (before, after)]
                slot = tape.emit(_move, slot, axis, *layouts)
    slot = tape.emit(Tensor.reshape, slot, [ROWS, *map(padded, target[1 - lead :])])
    return tape.view(input, slot, target, lead, faithful=False)


def _groups(before: list[Dim], after: list[Dim]) -> list[Group]:
    for i in range(1, len(before)):
        for j in range(1, len(after)):
            if product(before[:i]) == product(after[:j]) or product(before[i:]) == product(after[j:]):
                return [(before[:i], after[:j]), *_groups(before[i:], after[j:])]
    return [(before, after)]


def _stays(group: Group) -> bool:
    """Whether a plain reshape is right: only the outermost axis is ragged, before and after."""
    before, after = group
    return product(before) == product(after) and not any(isinstance(n, Expr) for n in before[1:] + after[1:])


def _merge(x: Tensor, groups: list[list[int]]) -> Tensor:
    return x.reshape(x.shape[0], *(math.prod(group) for group in groups))


def _move(
    x: Tensor, axis: int, before: Sequence[tuple[Any, int]], after: Sequence[tuple[Any, int]]
) -> Tensor:
    """Change what one axis is a flattening of. Each layout lists axes as (sizes, padded length)."""
    place = positions(x, axis, math.prod([length for _, length in after]))
    sizes = [[column(size, x) for size, _ in layout] for layout in (before, after)]
    rank = _rebase(place, [length for _, length in after], sizes[1])
    return take(x, axis, _rebase(rank, sizes[0], [length for _, length in before]))


def _rebase(index: Tensor, old: Sequence[Any], new: Sequence[Any]) -> Tensor:
    """Read flat indices as digits for one shape, and flatten those for another."""
    total, stride = 0, 1
    for source, target in zip(old[:0:-1], new[:0:-1]):
        total, stride, index = total + index % source * stride, stride * target, index // source
    return total + index * stride


@rewrite(Tensor.view_as, Tensor.reshape_as)
def reshape_as(x: Tensor, other: Tensor) -> Tensor:
    return x.reshape(other.shape)


@rewrite(*named("flatten ravel", torch, Tensor))
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    shape = list(input.shape) or [1]
    start, end = range(len(shape))[start_dim], range(len(shape))[end_dim]
    if start == end and input.ndim:
        return input
    return input.reshape(*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :])


@rewrite(torch.unflatten, Tensor.unflatten)
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    shape, axis = list(input.shape), range(input.ndim)[dim]
    return input.reshape(*shape[:axis], *sizes, *shape[axis + 1 :])


@rewrite(Tensor.repeat, Tensor.tile, torch.tile)
def repeat(x: Tensor, /, *repeats: Any) -> Tensor:
    counts = [1] * (x.ndim - len(listed(repeats))) + listed(repeats)
    shape = [1] * (len(counts) - x.ndim) + list(x.shape)
    x = x.reshape([n for size in shape for n in (1, size)])
    x = x.expand([n for pair in zip(counts, shape) for n in pair])
    return x.reshape(
        [size if type(count) is int and count == 1 else count * size for count, size in zip(counts, shape)]
    ).clone()


@rewrite(torch.repeat_interleave, Tensor.repeat_interleave)
def repeat_interleave(input: Tensor, repeats: Any, dim: int | None = None) -> Any:
    if isinstance(repeats, Tensor):
        return NotImplemented
    x, axis = (input.flatten(), 0) if dim is None else (input, range(input.ndim)[dim])
    stretched = x.unsqueeze(axis + 1).expand(*x.shape[: axis + 1], repeats, *[-1] * (x.ndim - 1 - axis))
    return stretched.flatten(axis, axis + 1).clone()


@rewrite(torch.pixel_shuffle)
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    cells = torch.unflatten(input, -3, (-1, upscale_factor, upscale_factor))
    return cells.movedim((-4, -3), (-3, -1)).flatten(-2).flatten(-3, -2).clone()


@rewrite(torch.pixel_unshuffle)
def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    cells = torch.unflatten(torch.unflatten(input, -2, (-1, downscale_factor)), -1, (-1, downscale_factor))
    return cells.movedim((-3, -1), (-4, -3)).flatten(-5, -3).clone()


@rewrite(torch.channel_shuffle)
def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    return torch.unflatten(input, 1, (groups, -1)).transpose(1, 2).flatten(1, 2).clone()
