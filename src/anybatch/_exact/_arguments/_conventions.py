"""How a framework's tensors and containers are recognised and read, among the arguments of a call."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np

from anybatch._core import Array, Children, Tree, TreeWalker
from anybatch._exact._ir import Tensor

Shape = tuple[Any, ...]
"""The lengths of a tensor's axes. Where a trace leaves one open, it is None."""

# Reading a device waits for its queue. A pipeline pads every batch in the same way, so a few reads are enough.
_FIRST_READS = 3
_CALLS_BETWEEN_READS = 128
device_calls: Counter[Hashable] = Counter()


def is_due(key: Hashable) -> bool:
    """Whether this call is one of the few on which the check that `key` names may read a device."""
    earlier_calls = device_calls[key]
    device_calls[key] += 1
    return earlier_calls < _FIRST_READS or earlier_calls % _CALLS_BETWEEN_READS == 0


class Conventions(TreeWalker, ABC):
    """Which values are tensors, and how to read one. As a tree walker, it also says which are containers."""

    limits_depth = False
    shares_tensors = False
    """Whether `"shared"` may be the entry of any argument, and so of the tensors in it. Else it is for lists."""
    sizes_by_position = "dict(enumerate(sizes))"
    """Source code that turns a tuple of entries into a mapping, to which entries by path can be added."""

    @abstractmethod
    def is_tensor(self, node: object) -> bool: ...

    @abstractmethod
    def shape(self, tensor: Tensor) -> Shape: ...

    @abstractmethod
    def children(self, node: Tree) -> Children | None:
        """What a container holds, by key. None for a leaf."""

    @abstractmethod
    def read_table(self, tensor: Tensor) -> Array | None:
        """The values of a tensor of sizes, or None if it is traced."""

    @abstractmethod
    def may_read(self, tensor: Tensor, check: Hashable) -> bool:
        """Whether a check that only guesses may look at the values of a batch on this call."""

    @abstractmethod
    def read(self, tensor: Tensor, index: tuple[int | slice, ...] = ()) -> Array:
        """The values of `tensor[index]`, in a dtype that NumPy can compare."""

    @abstractmethod
    def columns_source(
        self, source: str, table: object, columns: list[int], rank: int, ones: tuple[int, int]
    ) -> str:
        """Source code for some of a table's `rank` columns, with so many columns of ones before and after them."""

    def is_shape(self, sizes: object) -> bool:
        """Whether a tuple is the framework's type for one shape, and so no tuple of entries."""
        return False

    def is_batch(self, node: object) -> bool:
        """Whether a value is a tensor with axes."""
        return self.is_tensor(node) and len(self.shape(node)) > 0

    def integers(self, sizes: object) -> Array | None:
        """A copy of a table of integers as int64. None for anything else, and for a table that is traced."""
        try:
            table = self._array(sizes)
        except ValueError:
            return None
        if not table.ndim or (table.size and table.dtype.kind not in "iu"):
            return None
        return table.astype(np.int64, order="C")

    def table_rank(self, sizes: object) -> int:
        """The number of axes of a table of integers, or 0 for anything else."""
        table = self.integers(sizes)
        if table is None:
            return 0
        return table.ndim

    def _array(self, sizes: object) -> Array:
        if self.is_tensor(sizes):
            return np.asarray(self.read_table(sizes))
        if isinstance(sizes, (list, tuple)):
            return np.array([self._array(item) for item in sizes])
        return np.asarray(sizes)
