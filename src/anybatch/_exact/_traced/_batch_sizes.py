"""The symbols of one call: one for each axis of each batch that has sizes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anybatch._core import Array
from anybatch._exact._ir import Arrays, Expr, Length, Tensor, symbol
from anybatch._exact._traced._reader import InputAxis


def limit_of(size: Expr) -> Expr:
    """The symbol for the length that an input's axis is padded to."""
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

    @classmethod
    def of(
        cls, arrays: Arrays, batches: Sequence[Tensor], tables: Sequence[Array | Tensor | None]
    ) -> "BatchSizes":
        shapes = [arrays.shape(batch) for batch in batches]
        rows = shapes[0][0]
        is_static = all(isinstance(length, int) for shape in shapes for length in shape)
        on_host = is_static and all(table is None or isinstance(table, np.ndarray) for table in tables)
        sizes = cls({}, {}, {}, [], rows, on_host)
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
        return {
            size: int(value[row]) if np.ndim(value) else int(value) for size, value in self.values().items()
        }

    def real_rows(self) -> Array:
        """On the host. A filler row has only zeros for sizes."""
        if not self.given:
            return np.ones(self.rows, bool)
        real: Array = np.any([self.columns[size] != 0 for size in self.given], axis=0)
        return real
