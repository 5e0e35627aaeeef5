"""What a collator is told besides the samples: where they came from, and where their batch is to be written."""

from __future__ import annotations

import ctypes
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from anybatch._backends import Backend
from anybatch._core import Array

# TensorFlow aborts on, and JAX copies, a buffer that is less aligned than this.
ALIGNMENT = 64

ArraySpec = tuple[tuple[int, ...], np.dtype[Any]]
"""The shape and dtype of an array to allocate."""


class Unsendable(Exception):
    """Some kept values cannot leave the worker. `reasons` says why, by position."""

    def __init__(self, reasons: dict[int, str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons


class Allocator:
    """Gives a batch private memory. Subclasses give pinned or shared memory, and serve one batch each."""

    framework: str | None = None
    """The only framework that the loader can carry, if it has one."""
    carries_gradients = True
    adopts = False
    """Whether it takes arrays that were made without it, as the shortcut for equal shapes makes them."""

    def keep(self, values: list[Any]) -> list[Any]:
        """The list for a kept field. Called before `allocate`."""
        return values

    def allocate(self, specs: list[ArraySpec]) -> list[Array]:
        """Uninitialised arrays for all outputs of the batch."""
        return [aligned_empty(shape, dtype) for shape, dtype in specs]

    def export(self, buffer: Array, dtype: str, backend: Backend) -> Any:
        """A written buffer as the array that goes into the batch."""
        return backend.from_numpy(buffer, dtype)

    def adopt(self, array: Any, backend: Backend) -> Any:
        """Such an array as the one that goes into the batch."""
        return array


class _PrivateMemory(Allocator):
    adopts = True


PRIVATE_MEMORY: Allocator = _PrivateMemory()


@dataclass(slots=True)
class Context:
    """Everything that a batch depends on, apart from its samples and the collator's options."""

    indices: Sequence[Hashable] | None = None
    """The dataset index of each sample, for errors to name."""
    fillers: frozenset[int] = frozenset()
    """The positions of samples that only keep a rank in step."""
    allocator: Allocator = PRIVATE_MEMORY


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    # NumPy allocates rather than the framework, because it asks the kernel for huge pages.
    raw: Any = np.empty(prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -ctypes.addressof(ctypes.c_char.from_buffer(raw)) % ALIGNMENT)
