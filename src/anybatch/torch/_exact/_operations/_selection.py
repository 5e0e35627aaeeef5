"""Functions whose shapes depend on values: nonzero, indexing and assignment by masks, and counts.

A count that is read with `.item()` becomes a size, so these are rewrites. `x[mask]` is

    count = mask.sum().item()
    x[torch.nonzero_static(mask, size=count).unbind(1)]
"""

from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from anybatch._core import Tree
from anybatch._exact import Dim, OpCall, Value, rules
from anybatch.torch._exact._operations._arguments import as_lengths, index_entries, is_symbolic
from anybatch.torch._exact._operations._table import Rewritten, functions_named, rewrite, rule

_EVERYTHING = slice(None)


def _coordinates(input: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    """A dry run, since not every device has `nonzero_static`."""
    return input.new_zeros((size, input.ndim), dtype=torch.int64)


@rule(*functions_named("nonzero_static", torch, Tensor), dry_run=_coordinates)
def nonzero_static(call: OpCall, input: Value, *, size: Dim, fill_value: int = -1) -> Value:
    (count,) = as_lengths([size])
    return rules.nonzero(call, input, count, call.tape.weight(fill_value))


@rewrite(*functions_named("nonzero argwhere", torch, Tensor))
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Rewritten:
    if input.ndim == 0:
        return NotImplemented
    found = input if input.dtype == torch.bool else input != 0
    count: Any = found.sum().item()
    coordinates = torch.nonzero_static(found, size=count, fill_value=0)
    return coordinates.unbind(1) if as_tuple else coordinates


@rewrite(torch.where)
def where(condition: Tensor) -> Rewritten:
    return nonzero(condition, as_tuple=True)


@rewrite(torch.masked_select, Tensor.masked_select)
def masked_select(input: Tensor, mask: Tensor) -> Rewritten:
    if mask.dtype != torch.bool:
        return NotImplemented
    input, mask = torch.broadcast_tensors(input, mask)
    return input[mask] if mask.ndim else input[None][mask[None]]


def _is_mask(entry: object) -> TypeGuard[Tensor]:
    return isinstance(entry, Tensor) and entry.dtype == torch.bool


def _normalised_index(x: Tensor, index: Tree) -> list[Tree] | None:
    """An index with tensors for lists, and slices for the ellipsis. None if it is unusual, or does not fit `x`."""
    entries = []
    covered = 0
    for entry in index_entries(index):
        if isinstance(entry, list) and entry and all(isinstance(item, int) for item in entry):
            entry = torch.tensor(entry)
        if _is_mask(entry) and entry.ndim:
            covered += entry.ndim
        elif _is_index(entry):
            covered += 1
        elif entry is not None and entry is not ...:
            return None
        entries.append(entry)
    ellipses = [position for position, entry in enumerate(entries) if entry is ...]
    if covered > x.ndim or len(ellipses) > 1:
        return None
    position = ellipses[0] if ellipses else len(entries)
    entries[position : position + 1] = [_EVERYTHING] * (x.ndim - covered)
    return entries if _masks_fit(x, entries) else None


def _is_index(entry: object) -> bool:
    if isinstance(entry, Tensor):
        return entry.dtype in (torch.int64, torch.int32)
    return isinstance(entry, (int, torch.SymInt, slice)) and not isinstance(entry, bool)


def _masks_fit(x: Tensor, entries: list[Tree]) -> bool:
    axis = 0
    for entry in entries:
        if _is_mask(entry):
            if any(have != need for have, need in zip(entry.shape, x.shape[axis:])):
                return False
            axis += entry.ndim
        elif entry is not None:
            axis += 1
    return True


def _without_masks(entries: Sequence[Tree]) -> tuple[Tree, ...]:
    """The index with the coordinates of each mask's true elements in its place."""
    index: list[Tree] = []
    for entry in entries:
        if _is_mask(entry):
            index.extend(entry.nonzero(as_tuple=True))
        else:
            index.append(entry)
    return tuple(index)


@rewrite(Tensor.__getitem__, tensors=2)
def read_through_masks(x: Tensor, index: Tree, /) -> Rewritten:
    given = index_entries(index)
    if not any(map(_is_mask, given)):
        return NotImplemented
    entries = _normalised_index(x, index)
    if entries is None:
        return NotImplemented
    return x[_without_masks(entries)]


def _has_fitting_masks(x: Tensor, indices: Sequence[Tensor]) -> bool:
    return any(map(_is_mask, indices)) and _normalised_index(x, tuple(indices)) is not None


@rewrite(torch.index_put, Tensor.index_put)
def index_put(
    input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Rewritten:
    if not _has_fitting_masks(input, indices):
        return NotImplemented
    return input.index_put(_without_masks(indices), values, accumulate)


@rewrite(torch.index_put_, Tensor.index_put_)
def index_put_(
    input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Rewritten:
    if not _has_fitting_masks(input, indices):
        return NotImplemented
    return input.index_put_(_without_masks(indices), values, accumulate)


@rewrite(Tensor.__setitem__)
def write_through_tensors(x: Tensor, index: Tree, value: Tree, /) -> Rewritten:
    """Take the part that the slices and integers name, put the value into a copy of it, and assign that back."""
    given = index_entries(index)
    if not any(isinstance(entry, (Tensor, list)) for entry in given):
        return NotImplemented
    entries = _normalised_index(x, index)
    value = _as_assigned_tensor(x, value)
    if entries is None or value is None:
        return NotImplemented
    basic: list[Tree] = []
    advanced: list[Tree] = []
    for entry in entries:
        if isinstance(entry, Tensor):
            covered = entry.ndim if _is_mask(entry) else 1
            basic += [_EVERYTHING] * covered
            advanced.append(entry)
        else:
            basic.append(entry)
            if entry is None or isinstance(entry, slice):
                advanced.append(None)
    updated = _with_assignment(x[tuple(basic)], advanced, value)
    if updated is None:
        return NotImplemented
    x[tuple(basic)] = updated
    return None


def _as_assigned_tensor(x: Tensor, value: Tree) -> Tensor | None:
    """The value of an assignment, as a tensor with the elements of `x`."""
    if is_symbolic(value):
        return torch.tensor(value, dtype=x.dtype, device=x.device)
    if isinstance(value, (int, float, complex)):
        return torch.full((), value, dtype=x.dtype, device=x.device)
    if not isinstance(value, Tensor) or (value.ndim and value.dtype != x.dtype):
        return None
    return value if value.ndim else value.to(x.device, x.dtype)


def _with_assignment(x: Tensor, entries: list[Tensor | None], value: Tensor) -> Tensor | None:
    """A copy of `x` after `x[entries] = value`, where None stands for a whole axis. None if `value` does not fit."""
    indexed = [position for position, entry in enumerate(entries) if entry is not None]
    last_index = entries[indexed[-1]]
    later_axes = len(entries) - 1 - indexed[-1]
    if len(indexed) == 1 and _is_mask(last_index) and value.ndim <= later_axes:
        # Every chosen element gets the same value, so they need not be counted.
        mask = last_index.to(x.device)
        return torch.where(mask[(..., *[None] * later_axes)], value, x)

    index = _without_masks(entries)
    axes = tuple(axis for axis, entry in enumerate(index) if entry is not None)
    indices = tuple(index[axis] for axis in axes)
    index_rank = max(tensor.ndim for tensor in indices)
    selection_rank = index_rank + x.ndim - len(axes)
    while value.ndim > selection_rank:
        if value.shape[0] != 1:
            return None
        value = value[0]

    # `index_put` indexes the first axes, so the indexed axes of `x` and of `value` move to the front.
    start = _first_picked_axis(index)
    if start and value.ndim:
        missing_axes = [None] * (selection_rank - value.ndim)
        value = value[(*missing_axes, ...)]
        value = value.movedim(tuple(range(start, start + index_rank)), tuple(range(index_rank)))
    front = tuple(range(len(axes)))
    if axes == front:
        return x.index_put(indices, value)
    return x.movedim(axes, front).index_put(indices, value).movedim(front, axes)


def _first_picked_axis(entries: Sequence[Tree]) -> int:
    """Where the indices' own axes go: in their place if they are neighbours, and else first."""
    # A tensor without axes counts as an integer, and does not separate its neighbours.
    kept = [entry for entry in entries if entry is None or entry.ndim]
    axes = [axis for axis, entry in enumerate(kept) if entry is not None]
    if axes and axes[-1] - axes[0] == len(axes) - 1:
        return axes[0]
    return 0


@rewrite(torch.bincount, Tensor.bincount)
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Rewritten:
    if input.ndim != 1 or input.is_floating_point() or input.dtype == torch.bool or minlength < 0:
        return NotImplemented
    if input.shape[0] == 0:
        return input.new_zeros(minlength, dtype=torch.int64)
    index = input.long()
    if weights is None:
        weights = torch.ones_like(index)
    elif weights.ndim != 1 or weights.shape[0] != index.shape[0]:
        return NotImplemented
    elif weights.dtype != torch.float32:
        weights = weights.double()
    bins: Any = (index.max() + 1).clamp_min(minlength).clamp_min(1).item()
    return weights.new_zeros(bins).scatter_add(0, index, weights)


@rule(torch.histc, Tensor.histc)
def histc(call: OpCall, input: Value, bins: int = 100, min: float = 0, max: float = 0) -> Value:
    tape = call.tape
    tape.require(input.dtype not in (torch.float16, torch.bfloat16))
    return rules.histogram(call, input, tape.weight(bins), tape.weight(min), tape.weight(max))
