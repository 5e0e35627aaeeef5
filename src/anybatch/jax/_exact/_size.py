"""A length in a trace, as a formula of the core's.

JAX's own symbolic lengths answer `h == 8` and `h % 2 == 1` with False whenever they cannot prove them. A model that
branches on that would silently take one path for all samples. So these lengths mind who asks:

    the model    gets the example's answer, and a guard keeps the trace to samples that would get the same
    JAX          is told that lengths differ unless their formulas are equal. Its own code is right for any answer of
                 that kind, or else raises, and the next attempt assumes the equality.

Only the call stack tells who asks, and this is the one module that reads it.
"""

import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
from jax.extend.core import InconclusiveDimensionOperation

from anybatch._exact import Dim, Expr, as_text, traced
from anybatch.jax._exact._internals import (
    SymbolicDimension,
    checks_an_index,
    counts_for_a_mean,
    counts_windows,
    reads_padding_amounts,
    register_dimension,
)

# `lax.conv_general_dilated` takes only ints as explicit padding, which is how Equinox gives it "SAME". A formula
# passes through it as a token: a multiple of this, which no length is.
_TOKEN = 1 << 40
# `lax.pmean` under `vmap`, as in Equinox's BatchNorm, divides by `int(batch)`. It gets this, which even half precision
# holds exactly, and the division is then found by it.
BATCH_DIVISOR = 247 * 256
# These put lengths into sets and caches only to tell them apart, as Flax's `scan` does.
_KNOW_SYMBOLIC_LENGTHS = ("flax.", "keras.", "equinox.", "optax.", "haiku.", "einops.", "jaxtyping.")
# Sizes are int32, so a comparison with this needs no guard, and would overflow in one.
_LONGER_THAN_ANY = 2**31 - 1


class Lengths:
    """The lengths of one trace. No two traces share any, so JAX's caches cannot hide a question about them."""

    def __init__(self, guards: traced.Guards) -> None:
        self.guards = guards
        self._tokens: list[Expr] = []
        self.batch_as_number: str | None = None
        """Where the model has taken the batch for one sample, as `len(x)` does."""
        if any(map(guards.grows_with_batch, guards.assumed)):
            self.batch_as_number = "an operation needs a batch of one"
        self.divides_by_batch = False
        """Whether `BATCH_DIVISOR` has been given out."""

    def wrap(self, length: Dim) -> Any:
        return Size(length, self) if isinstance(length, Expr) else int(length)

    def formula(self, length: Any) -> Dim:
        """Of a length, a plain integer or a sum of tokens."""
        if isinstance(length, Size):
            return length.formula
        number = operator.index(length)
        if not self._tokens or number < _TOKEN // 2:
            return number
        count, rest = divmod(number + _TOKEN // 2, _TOKEN)
        total: Dim = rest - _TOKEN // 2
        # Token i counts 2 * i + 1, and the two amounts of an axis get theirs one after the other.
        for index in [count // 2] if count % 2 else [count // 4 - 1, count // 4]:
            total = total + self._tokens[index]
        return total

    def token(self, formula: Expr) -> int:
        self._tokens.append(formula)
        return (2 * len(self._tokens) - 1) * _TOKEN


def _arithmetic(name: str, function: Callable[[Any, Any], Any]) -> Callable[["Size", Any], Any]:
    def method(self: "Size", other: Any) -> Any:
        if _is_length(other):
            return self.lengths.wrap(function(self.formula, self.lengths.formula(other)))
        if isinstance(other, (tuple, list, str)):
            return NotImplemented
        if isinstance(other, np.ndarray) and other.dtype == object:
            return np.frompyfunc(getattr(self, name), 1, 1)(other)
        return getattr(self.dimension_as_value(), name)(other)

    return method


def _comparison(name: str, difference: Callable[[Any, Any], Any]) -> Callable[["Size", Any], Any]:
    """It holds where the difference is at least 0."""

    def method(self: "Size", other: Any) -> Any:
        if isinstance(other, (float, np.floating)):
            test = getattr(operator, name)
            return self.lengths.guards.holds(_Place(_asker()), _UFUNCS[test], self.formula, float(other))
        if not _is_length(other):
            return getattr(self.dimension_as_value(), name)(other)
        margin = difference(self.formula, self.lengths.formula(other))
        if type(other) is int and _LONGER_THAN_ANY <= abs(other) < _TOKEN // 2:
            return bool(self.lengths.guards.example(margin) >= 0)
        return self.lengths.guards.holds(_Place(_asker()), np.greater_equal, margin, 0)

    return method


_UFUNCS = {
    operator.ge: np.greater_equal,
    operator.gt: np.greater,
    operator.le: np.less_equal,
    operator.lt: np.less,
}


class Size(SymbolicDimension):  # type: ignore[misc]
    def __init__(self, formula: Expr, lengths: Lengths) -> None:
        self.formula = formula
        self.lengths = lengths

    __add__ = _arithmetic("__add__", lambda a, b: a + b)
    __radd__ = _arithmetic("__radd__", lambda a, b: b + a)
    __sub__ = _arithmetic("__sub__", lambda a, b: a - b)
    __rsub__ = _arithmetic("__rsub__", lambda a, b: b - a)
    __mul__ = _arithmetic("__mul__", lambda a, b: a * b)
    __rmul__ = _arithmetic("__rmul__", lambda a, b: b * a)
    __floordiv__ = _arithmetic("__floordiv__", lambda a, b: a // b)
    __rfloordiv__ = _arithmetic("__rfloordiv__", lambda a, b: b // a)
    __mod__ = _arithmetic("__mod__", lambda a, b: a % b)
    __rmod__ = _arithmetic("__rmod__", lambda a, b: b % a)
    __ge__ = _comparison("__ge__", lambda a, b: a - b)
    __gt__ = _comparison("__gt__", lambda a, b: a - b - 1)
    __le__ = _comparison("__le__", lambda a, b: b - a)
    __lt__ = _comparison("__lt__", lambda a, b: b - a - 1)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance(length, int)` holds for the model and in an index. JAX and Keras find symbolic lengths by it."""
        frame = _asker()
        if checks_an_index(frame) or not (_is_jax(frame) or _module(frame).startswith("keras.")):
            return int
        return Size

    def __neg__(self) -> Any:
        return self * -1

    def __rshift__(self, bits: int) -> Any:
        return self // 2**bits

    def __lshift__(self, bits: int) -> Any:
        return self * 2**bits

    def __and__(self, mask: int) -> Any:
        return self._number(_asker()) & mask if mask < 0 or mask & (mask + 1) else self % (mask + 1)

    def __pos__(self) -> "Size":
        return self

    def __abs__(self) -> Any:
        return self.max(-self)

    def __pow__(self, power: Any, modulo: None = None) -> Any:
        if type(power) is int and power >= 0:
            return self * self ** (power - 1) if power else 1
        return self.dimension_as_value() ** power

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        # `jnp.pad` wraps with the quotient as a number of copies.
        if _is_length(other) and 0 <= other < self:
            return 0, int(other)
        number = self._number(_asker())
        return other // number, other % number

    def max(self, other: Any) -> Any:
        frame = _asker()
        guards = self.lengths.guards
        other = self.lengths.formula(other)
        # A result without windows is empty, and the rules take no such sample.
        if counts_windows(frame) and guards.holds(
            _Place(frame), np.greater_equal, self.formula - other - 1, 0
        ):
            return self
        return self.lengths.wrap(guards.larger(_Place(frame), self.formula, other))

    def min(self, other: Any) -> Any:
        guards = self.lengths.guards
        return self.lengths.wrap(guards.smaller(_Place(_asker()), self.formula, self.lengths.formula(other)))

    rmax = max
    rmin = min

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Size):
            if other.lengths is not self.lengths or other.formula is self.formula:
                return other.lengths is self.lengths
        elif isinstance(other, float) and other.is_integer():
            other = int(other)
        elif isinstance(other, np.ndarray) and other.ndim and other.dtype != object:
            return self.dimension_as_value() == other
        elif not _is_length(other):
            return NotImplemented
        frame = _asker()
        guards = self.lengths.guards
        if _is_jax(frame):
            return guards.surely_equal(_Place(frame), self.formula, self.lengths.formula(other))
        return guards.holds(_Place(frame), np.equal, self.formula - self.lengths.formula(other), 0)

    def __ne__(self, other: object) -> Any:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else equal ^ True

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        frame = _asker()
        # `h in {32, 64}` and `tables.get(h)` would otherwise miss without asking.
        if not _is_jax(frame) and not _module(frame).startswith(_KNOW_SYMBOLIC_LENGTHS):
            return hash(self._number(frame))
        return hash((self.formula, self.lengths))

    def __index__(self) -> int:
        frame = _asker()
        if not _is_jax(frame):
            return self._number(frame)
        if reads_padding_amounts(frame):
            return self.lengths.token(self.formula)
        # This is how JAX finds out that a length is symbolic.
        raise TypeError("A length that differs between samples is no Python int.")

    def __int__(self) -> int:
        frame = _asker()
        if self.formula is traced.SAMPLES and counts_for_a_mean(frame):
            self.lengths.divides_by_batch = True
            return BATCH_DIVISOR
        if _is_jax(frame):
            raise InconclusiveDimensionOperation(f"The length {self} is used where a constant is needed.")
        return self._number(frame)

    def __float__(self) -> float:
        return float(int(self))

    def __round__(self, digits: int | None = None) -> "Size":
        return self

    def sqrt(self) -> Any:
        """NumPy calls this for `np.sqrt(length)`."""
        return self.dimension_as_value() ** 0.5

    def _number(self, frame: FrameType) -> int:
        """The example's value. The trace then serves only samples that have the same."""
        guards = self.lengths.guards
        number: int = guards.example(self.formula)
        if guards.grows_with_batch(self.formula):
            self.lengths.batch_as_number = f"{_Place(frame)} turns the batch size into a Python number"
        place = f"{_Place(frame)}, which needs the Python number {number}, as slicing a NumPy array does"
        guards.holds(place, np.equal, self.formula - number, 0)
        return number

    def __deepcopy__(self, memo: object) -> "Size":
        return self

    def __repr__(self) -> str:
        return as_text(self.formula, {traced.SAMPLES: "batch"})

    __str__ = __repr__


register_dimension(Size)


def _is_length(value: object) -> bool:
    is_integer_array = isinstance(value, np.ndarray) and not value.ndim and value.dtype.kind in "iu"
    return isinstance(value, (Size, int, np.integer)) or is_integer_array


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _asker() -> FrameType:
    """The innermost frame outside of this module, and of the libraries that only pass a question on."""
    frame = sys._getframe(2)
    while frame.f_back is not None and f"{_module(frame)}.".startswith((f"{__name__}.", "numpy.", "abc.")):
        frame = frame.f_back
    return frame


def _is_jax(frame: FrameType) -> bool:
    return _module(frame).startswith(("jax.", "jaxlib.", "anybatch."))


class _Place:
    """The line outside of JAX that has led to a question."""

    def __init__(self, frame: FrameType) -> None:
        while frame.f_back is not None and _is_jax(frame):
            frame = frame.f_back
        self._file = frame.f_code.co_filename
        self._line = frame.f_lineno

    def __str__(self) -> str:
        return f"the use of a length at {self._file}:{self._line}"
