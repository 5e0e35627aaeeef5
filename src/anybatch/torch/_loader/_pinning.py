"""Pinning the tensors inside dataclasses, which PyTorch's own pinning silently passes over."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch.utils.data import DataLoader

# Private in torch 2.14: test_the_tensors_of_a_dataclass_are_pinned.
from torch.utils.data._utils import pin_memory as torch_pinning

from anybatch._core import Children, Tree, is_dataclass
from anybatch._transport import SharingWalker


def will_pin(loader: DataLoader[Tree]) -> bool:
    """Whether the loader's iterator pins its batches, by the rule of torch 2.13 and 2.14."""
    if not (loader.pin_memory and torch.accelerator.is_available()):
        return False
    return getattr(torch.accelerator.current_accelerator(), "type", None) != "mps"


@dataclass
class BatchToPin:
    """Wraps a batch up to the iterator's pinning step, which calls `pin_memory` and yields what that returns."""

    batch: Tree

    def pin_memory(self) -> Tree:
        dataclasses_pinned = _DataclassPinner().map(lambda leaf: leaf, self.batch)
        return torch_pinning.pin_memory(dataclasses_pinned)


class _DataclassPinner(SharingWalker):
    """Replaces each dataclass by a copy with pinned fields."""

    def children(self, node: Tree) -> Children | None:
        if hasattr(node, "pin_memory"):
            return None
        return super().children(node)

    def rebuild(self, like: Tree, items: dict[Hashable, Tree]) -> Tree:
        if not is_dataclass(like):
            return super().rebuild(like, items)
        pinned = copy.copy(like)
        for name, value in items.items():
            object.__setattr__(pinned, str(name), torch_pinning.pin_memory(value))
        return pinned
