"""PyTorch takes a 0-d integer tensor in place of a length. Read with `.item()`, each sample's becomes a size."""

from collections.abc import Callable, Sequence
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch._core import Tree
from anybatch._exact import map_arguments
from anybatch.torch._exact._operations._arguments import index_entries
from anybatch.torch._exact._operations._table import Rewritten, functions_named, rewrite


def _holds_a_size(argument: object) -> TypeGuard[Tensor]:
    return isinstance(argument, Tensor) and not argument.ndim and argument.dtype in (torch.int32, torch.int64)


def _as_size(argument: object) -> object:
    return argument.item() if _holds_a_size(argument) else argument


def _any_holds_a_size(arguments: Sequence[Tree]) -> bool:
    """This runs for each `view` and `zeros` of the model that has a tensor to spare, so it walks only sequences."""
    for argument in arguments:
        if type(argument) in (tuple, list):
            if _any_holds_a_size(argument):
                return True
        elif _holds_a_size(argument):
            return True
    return False


def _take_sizes(function: Callable[..., Tree], start: int, stop: int | None = None) -> None:
    """Declare that the positional arguments from `start` to `stop` are lengths, or lists of them."""

    @rewrite(function, tensors=start + 1)
    def with_sizes(*args: Tree, **kwargs: Tree) -> Rewritten:
        given = args[start:stop]
        if not _any_holds_a_size(given):
            return NotImplemented
        return function(*args[:start], *map_arguments(_as_size, given), *args[start + len(given) :], **kwargs)


for _function in functions_named("arange zeros ones empty rand randn eye", torch):
    _take_sizes(_function, 0)
for _function in functions_named("view reshape expand repeat narrow", torch, Tensor):
    _take_sizes(_function, 1)
_take_sizes(torch.full, 0, 1)
_take_sizes(F.pad, 1, 2)


def _with_sizes_in_slices(index: Tree) -> tuple[Tree, ...] | None:
    """The index with sizes for the tensors that bound its slices. None if there are none."""
    entries = index_entries(index)
    found = False
    for position, entry in enumerate(entries):
        if isinstance(entry, slice) and (_holds_a_size(entry.start) or _holds_a_size(entry.stop)):
            entries[position] = slice(_as_size(entry.start), _as_size(entry.stop), entry.step)
            found = True
    return tuple(entries) if found else None


@rewrite(Tensor.__getitem__, tensors=2)
def read_between_tensors(x: Tensor, index: Tree, /) -> Rewritten:
    entries = _with_sizes_in_slices(index)
    return NotImplemented if entries is None else x[entries]


@rewrite(Tensor.__setitem__)
def write_between_tensors(x: Tensor, index: Tree, value: Tree, /) -> Rewritten:
    entries = _with_sizes_in_slices(index)
    return NotImplemented if entries is None else x.__setitem__(entries, value)
