"""The host of a direct call, which the others refine."""

import ctypes
from collections.abc import Hashable, Iterable, Sequence
from math import prod
from typing import Any

import numpy as np

from anybatch._backends import Backend
from anybatch._dtypes import Array

# TensorFlow aborts on, and JAX copies, a buffer that is less aligned than this.
ALIGNMENT = 64

Spec = tuple[tuple[int, ...], np.dtype[Any]]


class Fetched(list[Any]):
    """Samples as one of our loaders hands them to a collator, with what only the loader knows."""

    def __init__(
        self, samples: Iterable[Any], indices: Sequence[Hashable] | None, *, pin: bool = False
    ) -> None:
        super().__init__(samples)
        self.indices = indices
        self.pin = pin


class Unsendable(Exception):
    """Some kept values cannot leave the worker. `reasons` says why, by position."""

    def __init__(self, reasons: dict[int, str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons


class Host:
    """Gives a batch its memory and hands it over. One instance serves one batch."""

    framework: str | None = None
    """The only framework that the loader can carry, if it has one."""
    carries_gradients = True

    def __init__(self, indices: Sequence[Hashable] | None = None) -> None:
        self.indices = indices

    def keep(self, values: list[Any]) -> list[Any]:
        """The list for a kept field. Called before `allocate`."""
        return values

    def allocate(self, specs: list[Spec]) -> list[Array]:
        """Uninitialised arrays for all outputs of the batch."""
        return [aligned_empty(shape, dtype) for shape, dtype in specs]

    def export(self, buffer: Array, dtype: str, backend: Backend) -> Any:
        """A written buffer as the array that goes into the batch."""
        return backend.from_numpy(buffer, dtype)

    def deliver(self, batch: Any) -> Any:
        """What the collator returns for a finished batch."""
        return batch

    def fail(self, error: Exception) -> Any:
        """What the collator does with an error."""
        raise error


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    # NumPy allocates rather than the framework, because it asks the kernel for huge pages.
    raw: Any = np.empty(prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -ctypes.addressof(ctypes.c_char.from_buffer(raw)) % ALIGNMENT)
