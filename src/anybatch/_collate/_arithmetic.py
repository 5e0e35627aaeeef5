"""The few operations on tables of sizes that NumPy and a `tf.data` graph spell differently.

The rules about shapes are written once, with these and with Python's operators. They run on NumPy arrays in
the collator, and on symbolic tensors in the graph. So a rule never branches on a value of a table.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Table: TypeAlias = Any
"""Integers or booleans, as a NumPy array or a tensor. Sizes are `[B, rank]`, and flags are `[B]`."""


@dataclass(frozen=True)
class Arithmetic:
    """Each reduction takes a table and an axis."""

    all: Callable[[Table, int], Table]
    any: Callable[[Table, int], Table]
    min: Callable[[Table, int], Table]
    max: Callable[[Table, int], Table]
    prod: Callable[[Table, int], Table]
    count: Callable[[Table, int], Table]
    """The number of entries that are true."""
    where: Callable[[Table, Table, Table], Table]


NUMPY = Arithmetic(
    all=np.logical_and.reduce,
    any=np.logical_or.reduce,
    min=np.minimum.reduce,
    max=np.maximum.reduce,
    prod=np.multiply.reduce,
    count=np.add.reduce,
    where=np.where,
)
