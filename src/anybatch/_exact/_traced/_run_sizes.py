"""The values of formulas in one run, whether the sizes are on the host or are traced.

With traced sizes, an axis cannot be as long as its longest sample, since a compiler needs its length first. It is as
long as any sample that fits into the padded input could make it. For an input padded to 12, `(h + 1) // 2` gets 6,
and `h % 5` gets 4.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from anybatch._core import Array
from anybatch._exact._ir import (
    Arrays,
    Expr,
    Length,
    Memo,
    Tensor,
    evaluate,
    seems_to_rise,
    surely_rises,
    symbols_in,
)

_GIVE_FLOATS = ("divide", "sqrt", "floor", "ceil", "log", "exp")


class RunSizes(ABC):
    """The sizes of one run."""

    def __init__(self, arrays: Arrays, rows: Length, real: Tensor | None) -> None:
        self.arrays = arrays
        self.rows = rows
        self.real = real
        """False for filler rows, which hold a copy of a real one. None if there are none."""
        self.each: dict[Expr, Tensor] = {}
        """Each sample's value of a formula."""
        self.padded: dict[Expr, Length] = {}
        """The physical length for a formula."""

    @abstractmethod
    def compute(self, each: Sequence[Expr], padded: Iterable[Expr]) -> None:
        """Fill the two tables. It comes before any loop is traced, so that no value belongs to a loop's body."""

    def holding(self, formulas: Sequence[Expr], tensors: Sequence[Tensor], real: Tensor | None) -> "RunSizes":
        """A copy with other tensors, for a function that may not close over traced ones."""
        other = copy(self)
        other.each = dict(zip(formulas, tensors))
        other.real = real
        return other

    def on_host(self, formula: Expr) -> list[Any]:
        raise NotImplementedError("These sizes are traced.")


class RunFrame:
    """What a kernel gets for `FRAME`."""

    def __init__(self, sizes: RunSizes, keys: Sequence[Expr]) -> None:
        self.sizes = sizes
        self.rows = sizes.rows
        self.real = sizes.real
        self._keys = keys

    def lengths(self, key: int) -> list[Any]:
        """Every sample's value of a formula, for a framework whose sizes are always on the host."""
        return self.sizes.on_host(self._keys[key])


class HostSizes(RunSizes):
    """Each array in `values` has an entry for each sample, and a last one for the padded input."""

    def __init__(self, arrays: Arrays, rows: int, real: Tensor | None, values: Mapping[Expr, Array]) -> None:
        super().__init__(arrays, rows, real)
        self._memo: Memo = dict(values)

    def compute(self, each: Sequence[Expr], padded: Iterable[Expr]) -> None:
        # Guards keep a sample from a division by zero, but not the padded input.
        with np.errstate(all="ignore"):
            for formula in padded:
                self.padded[formula] = int(evaluate(formula, self._memo).max())
            for real, dtype in ((False, self.arrays.index_dtype), (True, self.arrays.real_dtype)):
                formulas = [formula for formula in each if formula.real is real]
                if formulas:
                    table = np.array([evaluate(formula, self._memo)[:-1] for formula in formulas])
                    self.each.update(zip(formulas, self.arrays.upload(table, dtype)))

    def on_host(self, formula: Expr) -> list[Any]:
        with np.errstate(all="ignore"):
            values: list[Any] = evaluate(formula, self._memo)[:-1].tolist()
        return values


class TracedSizes(RunSizes):
    """`values` has a `[B]` tensor for each symbol, and `limits` the padded input's length."""

    def __init__(
        self,
        arrays: Arrays,
        rows: Length,
        real: Tensor | None,
        values: Mapping[Expr, Tensor],
        limits: Mapping[Expr, Length],
    ) -> None:
        super().__init__(arrays, rows, real)
        self._memo: Memo = {symbol: as_numbers(arrays, tensor) for symbol, tensor in values.items()}
        self._limits = limits
        self._at_limits: Memo = {symbol: as_numbers(arrays, length) for symbol, length in limits.items()}

    def compute(self, each: Sequence[Expr], padded: Iterable[Expr]) -> None:
        for formula in each:
            self.each[formula] = self.arrays.computed_once(evaluate(formula, self._memo).tensor)
        with np.errstate(all="ignore"):
            for formula in padded:
                self.padded[formula] = self._largest(formula)

    def _largest(self, formula: Expr) -> Length:
        """The formula's largest value for any sample that fits into the padded input."""
        if surely_rises(formula) or seems_to_rise(formula):
            largest = evaluate(formula, self._at_limits)
            if isinstance(largest, TracedNumbers):
                return largest.tensor
            return int(largest)
        # Try every combination of lengths, with one axis of the grid for each symbol.
        symbols = symbols_in([formula])
        is_static = all(isinstance(self._limits[symbol], int) for symbol in symbols)
        grid: Memo = {}
        for axis, symbol in enumerate(symbols):
            shape = [1] * len(symbols)
            shape[axis] = limit = self._limits[symbol]
            if is_static:
                grid[symbol] = np.arange(1, limit + 1).reshape(shape)
            else:
                lengths = self.arrays.reshape(self.arrays.arange(limit) + 1, shape)
                grid[symbol] = TracedNumbers(self.arrays, lengths)
        values = evaluate(formula, grid)
        if isinstance(values, TracedNumbers):
            return self.arrays.reduce(values.tensor, "max", range(len(symbols)))
        return int(values.max())


def as_numbers(arrays: Arrays, value: object) -> object:
    """A tensor or a plain number as something that a formula can be evaluated on."""
    if arrays.is_array(value):
        return TracedNumbers(arrays, value)
    return value


class TracedNumbers(NDArrayOperatorsMixin):
    """A traced tensor that NumPy's functions accept, since those are what formulas are made of."""

    def __init__(self, arrays: Arrays, tensor: Tensor) -> None:
        self._arrays = arrays
        self.tensor = tensor

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *operands: Any, **kwargs: object
    ) -> "TracedNumbers":
        arrays = self._arrays
        name = ufunc.__name__
        if name in ("add", "multiply") and type(operands[0]) is int and operands[0] == ufunc.identity:
            # A polynomial is summed from 0, and multiplied from its weight.
            return self
        dtype = None
        if not name.startswith("logical"):
            gives_floats = name in _GIVE_FLOATS or any(map(self._is_float, operands))
            dtype = arrays.real_dtype if gives_floats else arrays.index_dtype
        tensors = []
        for operand in operands:
            if not isinstance(operand, TracedNumbers):
                tensors.append(arrays.asarray(operand, dtype))
            elif dtype is None or operand.tensor.dtype == dtype:
                tensors.append(operand.tensor)
            else:
                tensors.append(arrays.cast(operand.tensor, dtype))
        if name in ("floor_divide", "remainder") and isinstance(operands[1], TracedNumbers):
            # The guards refuse a sample that divides by zero, but they are computed too.
            is_zero = arrays.elementwise("equal", tensors[1], arrays.asarray(0, dtype))
            tensors[1] = arrays.where(is_zero, 1, tensors[1])
        return TracedNumbers(arrays, arrays.elementwise(name, *tensors))

    def _is_float(self, operand: object) -> bool:
        if isinstance(operand, TracedNumbers):
            return self._arrays.category(operand.tensor.dtype) == "float"
        return isinstance(operand, (float, np.floating))

    def astype(self, dtype: type[np.generic]) -> "TracedNumbers":
        arrays = self._arrays
        own = arrays.real_dtype if np.dtype(dtype).kind == "f" else arrays.index_dtype
        return TracedNumbers(arrays, arrays.cast(self.tensor, own))
