"""The symbols of one call: one for each axis of each batch that has sizes.

For images padded to `[2, 12, 16, 3]` with the sizes `[[5, 16, 3], [9, 7, 3]]`:

    axis    symbol    column     limit
    0       size0     [5, 9]     12
    1       size1     [16, 7]    16
    2       size2     [3, 3]     3

The table does not say that the last axis holds channels. `_plans` finds that out.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from anybatch._core import Array
from anybatch._exact._ir import Arrays, Expr, Length, Tensor, symbol
from anybatch._exact._traced._reader import InputAxis


def limit_of(size: Expr) -> Expr:
    """The symbol for the length that an input's axis is padded to."""
    # The lengths count from 0 up, and `SAMPLES` is -1.
    return symbol(-2 - size.args[0])


@dataclass(frozen=True)
class BatchSizes:
    symbols: dict[InputAxis, Expr]
    columns: dict[Expr, Array | Tensor]
    """Each sample's length."""
    limits: dict[Expr, Length]
    """The padded length."""
    given: list[Expr]
    """The symbols that come from a table. The others are for lengths that only a graph does not know."""
    rows: Length
    on_host: bool
    flags: Array | Tensor | None
    """The caller's `real_rows`, if there is one."""

    @classmethod
    def of(
        cls,
        arrays: Arrays,
        batches: Sequence[Tensor],
        tables: Sequence[Array | Tensor | None],
        flags: Array | Tensor | None = None,
    ) -> "BatchSizes":
        shapes = [arrays.shape(batch) for batch in batches]
        rows = shapes[0][0]
        is_static = all(isinstance(length, int) for length in chain(*shapes))
        on_host = is_static and all(
            table is None or isinstance(table, np.ndarray) for table in [*tables, flags]
        )
        sizes = cls(symbols={}, columns={}, limits={}, given=[], rows=rows, on_host=on_host, flags=flags)
        for index, (shape, table) in enumerate(zip(shapes, tables)):
            if table is not None and not on_host:
                table = arrays.cast(arrays.asarray(table), arrays.index_dtype)
            for axis, length in enumerate(shape[1:]):
                if table is None and isinstance(length, int):
                    continue
                size = sizes.symbols[index, axis] = symbol(len(sizes.symbols))
                sizes.limits[size] = length
                if table is None:
                    sizes.columns[size] = arrays.broadcast_to(length, [rows])
                else:
                    sizes.columns[size] = table[:, axis]
                    sizes.given.append(size)
        return sizes

    def values(self) -> dict[Expr, Array | Length]:
        """Of the symbols and of their limits, for the guards."""
        values = dict(self.columns)
        for size, length in self.limits.items():
            values[limit_of(size)] = length
        return values

    def sample(self, row: int) -> dict[Expr, int]:
        """The values for one sample, on the host."""
        sample = {}
        for size, value in self.values().items():
            if np.ndim(value):
                value = value[row]
            sample[size] = int(value)
        return sample

    def rows_with_a_size(self) -> Array:
        """On the host, and only if some batch has a table."""
        has_size: Array = np.any([self.columns[size] != 0 for size in self.given], axis=0)
        return has_size

    def real_rows(self) -> Array:
        """On the host. A filler row has only zeros for sizes, and no flag."""
        if not self.given:
            return np.ones(self.rows, bool)
        real = self.rows_with_a_size()
        if self.flags is not None:
            real |= self.flags
        return real
