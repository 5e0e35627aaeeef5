"""A sample that is ready to run, and what decides which samples can share a batch."""

from collections.abc import Hashable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anybatch._backends import backend_of, get_backend
from anybatch._paths import Path
from anybatch._tree import is_number
from anybatch.torch._exact import PLAIN, tensors_in


class Option:
    """A value that reaches the model as it is. The box keeps it from being taken for a sample's data."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Kind(NamedTuple):
    """Samples of one kind differ only in the lengths and values of their tensors."""

    tensors: Hashable
    """Their paths, ranks, dtypes and devices."""
    constants: tuple[tuple[Path, Hashable], ...] = ()
    """Every other value, with its path."""
    subclass: type | None = None
    """The type of a tensor that would lose something in a batch."""
    as_given: tuple[Hashable, ...] = ()
    """The keys of the fields that the model gets without a batch axis."""


class Item(NamedTuple):
    """One sample, ready to run."""

    position: int
    sample: Any
    value: Any
    """What the model gets of the sample."""
    tensors: list[Tensor]
    shapes: list[tuple[int, ...]]
    """The shapes that the model will work on, to plan from."""
    kind: Kind


def as_tensor(value: Any) -> Any:
    """An array, a number or a list of numbers as a tensor. Anything else stays as it is."""
    if isinstance(value, Tensor):
        return value
    if backend := backend_of(value):
        array = np.array(backend.to_numpy(value))
        if array.dtype.kind in "OSU":
            return value
        return get_backend("torch").from_numpy(array, backend.dtype_name(value))
    if is_number(value) or (isinstance(value, list) and all(map(is_number, value))):
        return torch.tensor(value)
    return value


def identity_of(value: Any) -> Hashable:
    """Equal for two values only if the model cannot tell them apart."""
    # Unlike ==, the text tells 1 from True and 0.0 from -0.0, and finds NaN equal to itself.
    if isinstance(value, Option):
        return repr(value.value)
    if isinstance(value, PLAIN):
        return repr(value)
    return id(value)


def count_bytes(values: Any) -> int:
    """Of the dense tensors among them."""
    dense = [x for x in tensors_in(values) if x.layout is torch.strided]
    return sum(x.numel() * x.element_size() for x in dense)


def count_elements(items: Sequence[Item]) -> int:
    return sum(prod(shape) for item in items for shape in item.shapes)
