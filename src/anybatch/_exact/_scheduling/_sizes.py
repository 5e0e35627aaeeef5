"""The values of the symbols in one call, and so of every formula.

Each array here has an entry for each sample and a last one for the padded input. For two images of heights 5 and 9,
padded to 12:

    >>> table = SizeTable(2)
    >>> h = table.add([5, 9], table.rows, padded=12)
    >>> table.of(table.rows).values(h // 2).tolist()
    [2, 4, 6]

A part of the batch is padded only as far as its own samples need:

    >>> table.of((0,)).padded(h // 2)
    2
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from anybatch._core import Array
from anybatch._exact._ir import Dim, Expr, Memo, Number, Spec, evaluate, symbol

Rows = tuple[int, ...]
"""Some samples, by their positions in the batch, in rising order."""


class SampleSizes:
    """The sizes of some of the samples."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.memo: Memo = {}
        self.symbol_count = 0
        """How many of the table's symbols `memo` holds."""

    def values(self, size: Number) -> Array:
        if not isinstance(size, Expr):
            return np.full(len(self.rows) + 1, size)
        values: Array | None = self.memo.get(size)
        if values is None:
            # Guards keep a sample from a division by zero, but not the padded input.
            with np.errstate(all="ignore"):
                values = evaluate(size, self.memo)
        return values

    def of_each(self, size: Number) -> list[Any]:
        """Each sample's value, as an int, a float or a bool."""
        values: list[Any] = self.values(size)[:-1].tolist()
        return values

    def padded(self, size: Dim) -> int:
        if isinstance(size, Expr):
            return int(max(self.values(size).tolist()))
        return int(size)

    def lengths(self, spec: Spec) -> dict[int, int]:
        """The padded length of each ragged axis of a physical tensor."""
        axes = enumerate(spec.shape, start=spec.axis_offset)
        return {axis: self.padded(length) for axis, length in axes if isinstance(length, Expr)}

    def shapes(self, shape: Sequence[Dim]) -> Array:
        """A row for each sample."""
        columns = np.array([self.values(size)[:-1] for size in shape], np.int64)
        return columns.reshape(len(shape), len(self.rows)).T


class SizeTable:
    """The symbols of one call. They are numbered as they come, so that equal calls get equal formulas."""

    def __init__(self, count: int) -> None:
        self.rows: Rows = tuple(range(count))
        self._symbols: list[tuple[Expr, Array, int | None]] = []
        """Each symbol, its value for each sample, and the length of the padded input if it has one."""
        self._subsets: dict[tuple[Rows, bool], SampleSizes] = {}

    def add(
        self, lengths: Sequence[float], rows: Rows, padded: int | None = None, *, real: bool = False
    ) -> Expr:
        """A new symbol, with these values for these samples."""
        values = np.full(len(self.rows), lengths[0], np.float64 if real else np.int64)
        values[list(rows)] = lengths
        size = symbol(len(self._symbols), real=real)
        self._symbols.append((size, values, padded))
        return size

    def of(self, rows: Rows, *, tight: bool = False) -> SampleSizes:
        """A part of the batch is padded only as far as its own samples need. With `tight`, so is the whole."""
        is_as_given = not tight and len(rows) == len(self.rows)
        sizes = self._subsets.get((rows, is_as_given))
        if sizes is None:
            sizes = self._subsets[rows, is_as_given] = SampleSizes(rows)
        while sizes.symbol_count < len(self._symbols):
            size, values, padded = self._symbols[sizes.symbol_count]
            own = values[list(rows)].tolist()
            if padded is None or not is_as_given:
                padded = max(own)
            sizes.memo[size] = np.array([*own, padded], values.dtype)
            sizes.symbol_count += 1
        return sizes

    def formula_for(self, lengths: list[int], rows: Rows, candidates: Sequence[Dim]) -> Dim:
        """A formula with these values: one of the candidates, or else a constant, or else a new symbol."""
        sizes = self.of(rows)
        for candidate in candidates:
            if isinstance(candidate, Expr) and sizes.of_each(candidate) == lengths:
                return candidate
        if len(set(lengths)) == 1:
            return int(lengths[0])
        return self.add(lengths, rows)


class HostFrame:
    """What a kernel gets for `FRAME`: the sizes of one run, to read on the host."""

    def __init__(self, sizes: SampleSizes, keys: list[Expr]) -> None:
        self.rows = len(sizes.rows)
        self._sizes = sizes
        self._keys = keys

    def lengths(self, key: int) -> list[int]:
        """Each sample's value of the formula of a `HostKey`."""
        return self._sizes.of_each(self._keys[key])
