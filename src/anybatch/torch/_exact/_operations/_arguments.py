"""The forms in which PyTorch takes lengths and axes, and helpers that bring them into one form for the rules.

    >>> as_list([(2, 3)]), as_list([2, 3])      # x.view((2, 3)) and x.view(2, 3)
    ([2, 3], [2, 3])
    >>> as_constants(1, 2), as_constants((1, 2), 2)  # stride=1 and stride=(1, 2)
    ([1, 1], [1, 2])

A helper raises `Unsupported` for an argument that it cannot bring into that form, and the call then falls back.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from anybatch._exact import Dim, Expr, Unsupported, Value

Lengths = int | Expr | Sequence[int | Expr]
"""One length, or one for each axis. A ragged one is an `Expr`."""

AxisArgument = int | Sequence[int]

Scalar = float | Expr

TensorOrScalar = Value | float | Expr


def as_list(items: Sequence[object]) -> list[Any]:
    """Arguments that may come one by one or as one sequence."""
    if len(items) == 1 and isinstance(items[0], (tuple, list, range)):
        return list(items[0])
    return list(items)


def as_lengths(items: Iterable[object]) -> list[Dim]:
    """Integers, each constant or ragged."""
    lengths: list[Dim] = []
    for item in items:
        if not (isinstance(item, int) or (isinstance(item, Expr) and not item.real)):
            raise Unsupported
        lengths.append(item)
    return lengths


def as_shape(positional: Sequence[object], *by_keyword: Any) -> list[Dim]:
    """A shape that comes as `*positional` arguments, or under one of several keywords."""
    for given in (as_list(positional), *by_keyword):
        if given:
            return as_lengths(given)
    return []


def per_axis(option: object, count: int) -> list[Any]:
    """An option for `count` axes, which may be given once for all."""
    items = as_list([option])
    return items * count if len(items) == 1 else items


def as_constants(option: object, count: int) -> list[int]:
    """Like `per_axis`, for integers that are the same for all samples."""
    items = per_axis(option, count)
    if not all(isinstance(item, int) for item in items):
        raise Unsupported
    return items


def checked_axis(dim: int, rank: int) -> int:
    """For a rewrite: `dim` counted from the start. It raises `IndexError` if it is out of range, as PyTorch does."""
    return range(rank)[dim]


def is_symbolic(number: object) -> bool:
    """For a rewrite: whether a number is computed from ragged lengths. Comparing it would split the batch."""
    return isinstance(number, (torch.SymInt, torch.SymFloat))


def index_entries(index: object) -> list[Any]:
    """The entries of the index in `x[index]`."""
    return list(index) if isinstance(index, tuple) else [index]
