"""A length that differs between samples, as the model's Python sees it.

h = x.shape[2]          a Size with the formula h
(h + 1) // 2            another, computed as Python computes
if h > 32:              the example's answer, and a guard
x.reshape([-1, h])      to Paddle it is a value of the program, as `paddle.shape(x)[2]` would be
range(h)                needs one number, so the samples run one at a time
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from anybatch._exact import Expr, apply, is_real, round_down, traced
from anybatch.paddle._exact._pir import Value
from anybatch.paddle._exact._recorder import Recorder

_ARITHMETIC = {
    "add": (operator.add, np.add),
    "sub": (operator.sub, np.subtract),
    "mul": (operator.mul, np.multiply),
    "floordiv": (operator.floordiv, np.floor_divide),
    "mod": (operator.mod, np.remainder),
    "truediv": (None, np.true_divide),
    "pow": (None, np.float_power),
}
_TESTS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


class Sizes:
    """Those of one trace."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._made: dict[Expr, Size] = {}

    def of(self, number: Any) -> Any:
        """A `Size` for a formula. A plain number stays one."""
        if not isinstance(number, Expr):
            return number
        if number not in self._made:
            dtype = paddle.float32 if is_real(number) else paddle.int64
            size = self._made[number] = Size(self.recorder.value(traced.Known(number, dtype)))
            size.formula, size.sizes = number, self
        return self._made[number]

    def holds(self, test: Callable[..., Any], *numbers: Any) -> bool:
        with self.recorder.reading("a test of a size") as builder:
            return builder.holds(test, *map(traced.for_one_sample, numbers))

    def plain(self, number: Any) -> Any:
        """The number that all samples have."""
        number = traced.for_one_sample(number)
        if isinstance(number, Expr):
            self.recorder.stop("needs a size as a plain number, as int(), range(), str() and math.sqrt() do")
        return number


class Size(Value):  # type: ignore[misc]
    formula: Expr
    sizes: Sizes

    def __array_ufunc__(self, function: np.ufunc, method: str, *operands: Any) -> Any:
        """NumPy's functions of sizes and numbers, and the operators of its own numbers."""
        numbers = list(map(number_of, operands))
        if method != "__call__" or any(number is None for number in numbers):
            return NotImplemented
        if function in _TESTS.values():
            return self.sizes.holds(function, *numbers)
        on_whole = next((own for own, ufunc in _ARITHMETIC.values() if ufunc is function), None)
        if on_whole is not None and not any(map(is_real, numbers)):
            return self.sizes.of(on_whole(*numbers))
        example = function(*[1.0 if is_real(number) else 1 for number in numbers])
        own = map(traced.for_one_sample, numbers)
        return self.sizes.of(apply(function, *own, real=example.dtype.kind == "f"))

    def __bool__(self) -> bool:
        return self.sizes.holds(np.not_equal, self.formula, 0)

    def __int__(self) -> int:
        return int(self.sizes.plain(self.formula))

    __index__ = __int__

    def __float__(self) -> float:
        return float(self.sizes.plain(self.formula))

    def __hash__(self) -> int:
        return hash(self.sizes.plain(self.formula))

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __floor__(self) -> Any:
        return self.sizes.of(apply(round_down, self.formula)) if is_real(self.formula) else self

    def __ceil__(self) -> Any:
        return -(-self).__floor__()

    def __round__(self, digits: int | None = None) -> Any:
        if digits is not None:
            return round(self.sizes.plain(self.formula), digits)
        return self.sizes.of(apply(_nearest, self.formula)) if is_real(self.formula) else self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other


class Shape(list[Any]):
    """`paddle.Size`, which holds only plain numbers."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` believes this."""
        return paddle.Size  # type: ignore[no-any-return]

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return Shape(item) if isinstance(index, slice) else item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (list, tuple)) and list(self) == list(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __add__(self, other: Any) -> "Shape":
        return Shape([*self, *other])

    def __radd__(self, other: Any) -> "Shape":
        return Shape([*other, *self])

    def numel(self) -> Any:
        return math.prod(self)


def _nearest(number: Any) -> Any:
    return np.rint(number).astype(np.int64)


def number_of(value: Any) -> Any:
    """The formula of a size, or a plain number. None for anything else."""
    kind = type(value)
    if kind is Size:
        return value.formula
    if issubclass(kind, (np.integer, np.floating, np.bool_)):
        return value.item()
    return value if issubclass(kind, (int, float)) else None


def _arithmetic(name: str, *, is_reflected: bool) -> Callable[[Size, Any], Any]:
    on_whole, on_real = _ARITHMETIC[name]

    def method(self: Size, other: Any) -> Any:
        number = number_of(other)
        if number is None:
            if name == "mul" and isinstance(other, (list, tuple)):
                return other * int(self)
            return getattr(Value, f"__{'r' * is_reflected}{name}__")(self, other)
        left, right = (number, self.formula) if is_reflected else (self.formula, number)
        if name == "pow" and type(right) is int and right >= 0:
            return self.sizes.of(math.prod([left] * right))
        if on_whole is not None and not (is_real(left) or is_real(right)):
            return self.sizes.of(on_whole(left, right))
        left, right = map(traced.for_one_sample, (left, right))
        return self.sizes.of(apply(on_real, left, right, real=True))

    return method


def _comparison(name: str) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        number = number_of(other)
        if number is None:
            return getattr(Value, f"__{name}__")(self, other)
        if is_real(number) or is_real(self.formula):
            return self.sizes.holds(_TESTS[name], self.formula, number)
        return self.sizes.holds(_TESTS[name], self.formula - number, 0)

    return method


for _name in _ARITHMETIC:
    setattr(Size, f"__{_name}__", _arithmetic(_name, is_reflected=False))
    setattr(Size, f"__r{_name}__", _arithmetic(_name, is_reflected=True))
for _name in _TESTS:
    setattr(Size, f"__{_name}__", _comparison(_name))
