"""What a reader holds for each tensor of a trace: a tensor that steps will compute, or numbers that it knows.

A trace computes shapes with tensors too, as in `reshape(x, [shape(x)[0], shape(x)[1] * 4])`. A rule needs them as
formulas, so a reader works those out as it goes, and holds them in a `Known`.

In such numbers the batch size is the symbol `SAMPLES`, so that a count such as `b * h * w` can be recognised. In a
shape it is `BATCH`, which equals 1, since rules see one sample.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from anybatch._core import Array
from anybatch._exact._ir import BATCH, Category, Dim, DType, Expr, Spec, substitute, symbol, symbols_in

SAMPLES = symbol(-1)
"""The length of the batch axis."""


class Dependency(IntEnum):
    """The most that a tensor depends on. A sum of a mask or of sizes is a count."""

    SIZES = 0
    FLAGS = 1
    """Booleans or integers, such as a mask."""
    DATA = 2


@dataclass(eq=False)
class Computed:
    """A tensor, by the number that the steps know it under."""

    number: int
    spec: Spec
    pooled: bool = False
    """Whether it comes from statistics of the whole batch. It is then shared."""
    for_batch: "Computed | None" = None
    """For a sum over the batch axis, or a count such as `b * h * w`: the same over the whole batch."""
    sums_batch: bool = False
    """Whether it is a sum over the batch axis that has kept other axes."""
    source: Dependency | None = None
    """None where only its type tells."""
    holds_batch: bool = False
    """Whether the batch axis has been merged into its first axis, as in `[b * t, h, w, c]`."""

    @property
    def shape(self) -> tuple[Dim, ...]:
        return self.spec.shape

    @property
    def rank(self) -> int:
        return len(self.spec.shape)

    @property
    def dtype(self) -> DType:
        return self.spec.elements.dtype

    @property
    def category(self) -> Category:
        return self.spec.elements.category

    @property
    def shared(self) -> bool:
        return self.spec.shared

    def is_ragged(self, axis: int) -> bool:
        return isinstance(self.shape[axis], Expr)


class Known:
    """A small tensor whose elements are numbers and formulas, such as a shape or a constant."""

    def __init__(self, numbers: object, dtype: DType) -> None:
        self.numbers: Array = np.array(numbers, dtype=object)
        self.dtype = dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.numbers.shape

    @property
    def rank(self) -> int:
        return self.numbers.ndim

    @property
    def shared(self) -> bool:
        return not any(isinstance(number, Expr) for number in self.numbers.flat)

    def lengths(self) -> list[Dim]:
        """Its elements as a rule takes them."""
        return [for_one_sample(number) for number in self.numbers.flat]


Operand = Computed | Known


def for_one_sample(size: Any) -> Any:
    """A number or a formula as it is for a batch of one."""
    if size is SAMPLES:
        return BATCH
    if isinstance(size, np.generic):
        return size.item()
    if counts_samples(size):
        return substitute(size, {SAMPLES: 1})
    return size


def counts_samples(size: object) -> bool:
    """Whether a formula depends on the batch size."""
    return isinstance(size, Expr) and SAMPLES in symbols_in([size])


def shape_numbers(x: Operand) -> list[Dim]:
    """The shape as the model reads it, for a `Known`."""
    numbers: list[Dim] = [SAMPLES if length is BATCH else length for length in x.shape]
    if isinstance(x, Computed) and x.holds_batch:
        numbers[0] = SAMPLES * numbers[0]
    return [length if isinstance(length, Expr) else int(length) for length in numbers]
