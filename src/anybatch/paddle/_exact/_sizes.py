"""A length that differs between samples, as the model's Python sees it.

In a trace, `x.shape` holds a `PirSize` for each ragged axis. It behaves as an int where it can:

    h = x.shape[2]          a PirSize with the formula h
    (h + 1) // 2            another, computed as Python computes
    if h > 32:              the answer for an example sample, and a guard for the others
    x.reshape([-1, h])      to Paddle it is a value of the program, as `paddle.shape(x)[2]` would be
    range(h)                needs one number, so the samples run one at a time
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import paddle

from anybatch._core import Array
from anybatch._exact import Expr, is_float_size, round_down, symbolic, traced
from anybatch.paddle._exact._pir import Value
from anybatch.paddle._exact._recorder import PirRecorder

# For each operator, the function for formulas of whole numbers, if it has one, and the function for all others.
_ARITHMETIC = {
    "add": (operator.add, np.add),
    "sub": (operator.sub, np.subtract),
    "mul": (operator.mul, np.multiply),
    "floordiv": (operator.floordiv, np.floor_divide),
    "mod": (operator.mod, np.remainder),
    "truediv": (None, np.true_divide),
    "pow": (None, np.float_power),
}
_ON_WHOLE_NUMBERS: dict[np.ufunc, Callable[..., object] | None] = {
    ufunc: on_whole for on_whole, ufunc in _ARITHMETIC.values()
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


class SizeFactory:
    """Makes the sizes of one trace, and answers questions about them."""

    def __init__(self, recorder: PirRecorder) -> None:
        self.recorder = recorder
        self._made: dict[Expr, PirSize] = {}

    def of(self, number: object) -> Any:
        """A `PirSize` for a formula. A plain number stays one."""
        if not isinstance(number, Expr):
            return number
        if number not in self._made:
            dtype = paddle.float32 if is_float_size(number) else paddle.int64
            size = PirSize(self.recorder.value(traced.Known(number, dtype)))
            size.formula = number
            size.sizes = self
            self._made[number] = size
        return self._made[number]

    def holds(self, test: np.ufunc, *numbers: Any) -> bool:
        """The answer for the example sample. The trace then serves only samples with the same answer."""
        with self.recorder.reading("a test of a size") as builder:
            return builder.holds(test, *map(traced.for_one_sample, numbers))

    def plain(self, number: Any) -> Any:
        """The number that all samples have. If they differ in it, the trace ends."""
        number = traced.for_one_sample(number)
        if isinstance(number, Expr):
            self.recorder.stop("needs a size as a plain number, as int(), range(), str() and math.sqrt() do")
        return number


class PirSize(Value):  # type: ignore[misc]
    """A number that differs between samples. It is a value of the program, so Paddle's functions take it."""

    formula: Expr
    sizes: SizeFactory

    def __array_ufunc__(self, function: np.ufunc, method: str, *operands: object) -> object:
        """NumPy's functions of sizes and numbers, and the operators of its per_sample numbers."""
        numbers = list(map(number_of, operands))
        if method != "__call__" or any(number is None for number in numbers):
            return NotImplemented
        if function in _COMPARISONS.values():
            return self.sizes.holds(function, *numbers)
        on_whole = _ON_WHOLE_NUMBERS.get(function)
        if on_whole is not None and not any(map(is_float_size, numbers)):
            return self.sizes.of(on_whole(*numbers))
        # A call on ones shows whether the result is a whole number.
        example = function(*[1.0 if is_float_size(number) else 1 for number in numbers])
        per_sample = map(traced.for_one_sample, numbers)
        return self.sizes.of(symbolic(function, *per_sample, real=example.dtype.kind == "f"))

    def __bool__(self) -> bool:
        return self.sizes.holds(np.not_equal, self.formula, 0)

    def __int__(self) -> int:
        return int(self.sizes.plain(self.formula))

    __index__ = __int__

    def __float__(self) -> float:
        return float(self.sizes.plain(self.formula))

    def __hash__(self) -> int:
        return hash(self.sizes.plain(self.formula))

    def __neg__(self) -> Value:
        return self * -1

    def __abs__(self) -> Value:
        return self if self >= 0 else -self

    def __floor__(self) -> Value:
        if not is_float_size(self.formula):
            return self
        return self.sizes.of(symbolic(round_down, self.formula))

    def __ceil__(self) -> Value:
        return -(-self).__floor__()

    def __round__(self, digits: int | None = None) -> Value:
        if digits is not None:
            return round(self.sizes.plain(self.formula), digits)
        if not is_float_size(self.formula):
            return self
        return self.sizes.of(symbolic(_nearest, self.formula))

    def __divmod__(self, other: object) -> tuple[Value, Value]:
        return self // other, self % other


class SymbolicShape(list[Any]):
    """Stands in for `paddle.Size`, which can hold only plain numbers."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` believes this."""
        return paddle.Size  # type: ignore[no-any-return]

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return SymbolicShape(item) if isinstance(index, slice) else item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (list, tuple)) and list(self) == list(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __add__(self, other: Iterable[object]) -> "SymbolicShape":
        return SymbolicShape([*self, *other])

    def __radd__(self, other: Iterable[object]) -> "SymbolicShape":
        return SymbolicShape([*other, *self])

    def numel(self) -> Any:
        return math.prod(self)


def _nearest(number: Array) -> Array:
    rounded: Array = np.rint(number).astype(np.int64)
    return rounded


def eager_class(value: Value) -> type:
    """The class that the model would find in an eager call, in place of this value of the program."""
    if type(value) is PirSize:
        return float if is_float_size(value.formula) else int
    tensor_class: type = paddle.Tensor
    return tensor_class


def number_of(value: Any) -> Any:
    """The formula of a size, or a plain number. None for anything else."""
    kind = type(value)
    if kind is PirSize:
        return value.formula
    if issubclass(kind, (np.integer, np.floating, np.bool_)):
        return value.item()
    return value if issubclass(kind, (int, float)) else None


def _arithmetic(name: str, *, is_reflected: bool) -> Callable[[PirSize, object], object]:
    on_whole, on_real = _ARITHMETIC[name]
    method_name = f"__r{name}__" if is_reflected else f"__{name}__"

    def method(self: PirSize, other: object) -> object:
        number = number_of(other)
        if number is None:
            if name == "mul" and isinstance(other, (list, tuple)):
                return other * int(self)
            return getattr(Value, method_name)(self, other)
        left, right = (number, self.formula) if is_reflected else (self.formula, number)
        if name == "pow" and type(right) is int and right >= 0:
            # As a product, it stays a polynomial.
            return self.sizes.of(math.prod([left] * right))
        if on_whole is not None and not (is_float_size(left) or is_float_size(right)):
            return self.sizes.of(on_whole(left, right))
        left, right = map(traced.for_one_sample, (left, right))
        return self.sizes.of(symbolic(on_real, left, right, real=True))

    return method


def _comparison(name: str) -> Callable[[PirSize, object], object]:
    def method(self: PirSize, other: object) -> object:
        number = number_of(other)
        if number is None:
            return getattr(Value, f"__{name}__")(self, other)
        if is_float_size(number) or is_float_size(self.formula):
            return self.sizes.holds(_COMPARISONS[name], self.formula, number)
        return self.sizes.holds(_COMPARISONS[name], self.formula - number, 0)

    return method


for _name in _ARITHMETIC:
    setattr(PirSize, f"__{_name}__", _arithmetic(_name, is_reflected=False))
    setattr(PirSize, f"__r{_name}__", _arithmetic(_name, is_reflected=True))
for _name in _COMPARISONS:
    setattr(PirSize, f"__{_name}__", _comparison(_name))
