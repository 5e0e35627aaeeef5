"""Pinning the tensors inside dataclasses, which PyTorch's own pinning passes over without a word."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils import pin_memory as stock_pinning

from anybatch._core import children, is_dataclass, rebuild


def will_pin(loader: DataLoader[Any]) -> bool:
    """Whether the loader's iterator pins its batches, by the rule of torch 2.13 and 2.14."""
    if not (loader.pin_memory and torch.accelerator.is_available()):
        return False
    return getattr(torch.accelerator.current_accelerator(), "type", None) != "mps"


@dataclass
class ToPin:
    """Wraps a batch up to the iterator's pinning step, which calls this method and yields what it returns."""

    batch: Any

    def pin_memory(self) -> Any:
        return _pin(_pin_dataclasses(self.batch))


def _pin(value: Any) -> Any:
    # Private in torch 2.14: test_the_tensors_of_a_dataclass_are_pinned.
    return stock_pinning.pin_memory(value)


def _pin_dataclasses(node: Any) -> Any:
    """`node` with each dataclass in it pinned. Parts that hold none are not copied."""
    inside = None if hasattr(node, "pin_memory") else children(node, lists=True)
    if inside is None:
        return node
    items = {key: _pin_dataclasses(value) for key, value in inside.items()}
    if is_dataclass(node):
        pinned = copy.copy(node)
        for name, value in items.items():
            object.__setattr__(pinned, str(name), _pin(value))
        return pinned
    if all(items[key] is value for key, value in inside.items()):
        return node
    return rebuild(node, items)
