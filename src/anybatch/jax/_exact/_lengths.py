"""The symbolic lengths that a function is traced with. Each holds a formula of the samples' sizes.

JAX's own symbolic lengths answer `h == 8` and `h % 2 == 1` with False whenever they cannot prove them. A model that
branches on that would silently take one path for all samples. So the answer of these lengths depends on who asks:

    the model    gets the answer for the example's sizes, and a guard keeps the trace to samples that would get the same
    JAX          is told that lengths differ unless their formulas are equal. Its own code is right for any answer of
                 that kind, or else raises, and the next attempt assumes the equality.

With the example `h = 64`, the model's `if h % 2:` gets False and leaves the guard that `h` is even. Its `int(h)` gets
64, and leaves the guard that `h` is 64.

Only the call stack tells who asks, and this is the one module that reads it.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
from jax.extend.core import InconclusiveDimensionOperation

from anybatch._exact import Dim, Expr, format_size, traced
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
_MODEL_LIBRARIES = ("flax.", "keras.", "equinox.", "optax.", "haiku.", "einops.", "jaxtyping.")
# Sizes are int32, so a comparison with this needs no guard, and would overflow in one.
_LONGER_THAN_ANY = 2**31 - 1


class TraceLengths:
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
        """A formula as a length that JAX takes."""
        if isinstance(length, Expr):
            return SymbolicLength(length, self)
        return int(length)

    def formula(self, length: Any) -> Dim:
        """The inverse of `wrap`. It also reads a token, or a sum of tokens and an integer."""
        if isinstance(length, SymbolicLength):
            return length.formula
        number = operator.index(length)
        if not self._tokens or number < _TOKEN // 2:
            return number
        count, rest = divmod(number + _TOKEN // 2, _TOKEN)
        total: Dim = rest - _TOKEN // 2
        # Token i counts 2 * i + 1, and the two amounts of an axis get theirs one after the other.
        if count % 2:
            return total + self._tokens[count // 2]
        return total + self._tokens[count // 4 - 1] + self._tokens[count // 4]

    def token(self, formula: Expr) -> int:
        """An int that stands for the formula. See `_TOKEN`."""
        self._tokens.append(formula)
        return (2 * len(self._tokens) - 1) * _TOKEN


def _arithmetic(name: str, function: Callable[[Any, Any], Any]) -> Callable[[SymbolicLength, Any], Any]:
    def method(self: SymbolicLength, other: Any) -> Any:
        if _is_length(other):
            return self.lengths.wrap(function(self.formula, self.lengths.formula(other)))
        if isinstance(other, (tuple, list, str)):
            return NotImplemented
        if isinstance(other, np.ndarray) and other.dtype == object:
            return np.frompyfunc(getattr(self, name), 1, 1)(other)
        return getattr(self.dimension_as_value(), name)(other)

    return method


def _comparison(name: str, difference: Callable[[Any, Any], Any]) -> Callable[[SymbolicLength, Any], Any]:
    """It holds where the difference is at least 0."""

    def method(self: SymbolicLength, other: Any) -> Any:
        if isinstance(other, (float, np.floating)):
            test = getattr(operator, name)
            return self.lengths.guards.holds(
                _SourceLine(_asking_frame()), _UFUNCS[test], self.formula, float(other)
            )
        if not _is_length(other):
            return getattr(self.dimension_as_value(), name)(other)
        margin = difference(self.formula, self.lengths.formula(other))
        if type(other) is int and _LONGER_THAN_ANY <= abs(other) < _TOKEN // 2:
            return bool(self.lengths.guards.example(margin) >= 0)
        return self.lengths.guards.holds(_SourceLine(_asking_frame()), np.greater_equal, margin, 0)

    return method


_UFUNCS = {
    operator.ge: np.greater_equal,
    operator.gt: np.greater,
    operator.le: np.less_equal,
    operator.lt: np.less,
}


class SymbolicLength(SymbolicDimension):  # type: ignore[misc]
    """What `x.shape` holds for a ragged axis. Arithmetic with integers gives another, and with floats an array."""

    def __init__(self, formula: Expr, lengths: TraceLengths) -> None:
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
        frame = _asking_frame()
        if checks_an_index(frame) or not (_is_jax(frame) or _module(frame).startswith("keras.")):
            return int
        return SymbolicLength

    def __neg__(self) -> Any:
        return self * -1

    def __rshift__(self, bits: int) -> Any:
        return self // 2**bits

    def __lshift__(self, bits: int) -> Any:
        return self * 2**bits

    def __and__(self, mask: int) -> Any:
        keeps_low_bits = mask >= 0 and mask & (mask + 1) == 0
        if keeps_low_bits:
            return self % (mask + 1)
        return self._pinned_value(_asking_frame()) & mask

    def __pos__(self) -> SymbolicLength:
        return self

    def __abs__(self) -> Any:
        return self.max(-self)

    def __pow__(self, power: Any, modulo: None = None) -> Any:
        if type(power) is int and power >= 0:
            if power == 0:
                return 1
            return self * self ** (power - 1)
        return self.dimension_as_value() ** power

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        # `jnp.pad` wraps with the quotient as a number of copies.
        if _is_length(other) and 0 <= other < self:
            return 0, int(other)
        number = self._pinned_value(_asking_frame())
        return other // number, other % number

    def max(self, other: Any) -> Any:
        frame = _asking_frame()
        guards = self.lengths.guards
        other = self.lengths.formula(other)
        line = _SourceLine(frame)
        # A result without windows is empty, and the rules take no such sample.
        if counts_windows(frame) and guards.holds(line, np.greater_equal, self.formula - other - 1, 0):
            return self
        return self.lengths.wrap(guards.larger(line, self.formula, other))

    def min(self, other: Any) -> Any:
        guards = self.lengths.guards
        return self.lengths.wrap(
            guards.smaller(_SourceLine(_asking_frame()), self.formula, self.lengths.formula(other))
        )

    rmax = max
    rmin = min

    def __eq__(self, other: object) -> Any:
        if isinstance(other, SymbolicLength):
            if other.lengths is not self.lengths or other.formula is self.formula:
                return other.lengths is self.lengths
        elif isinstance(other, float) and other.is_integer():
            other = int(other)
        elif isinstance(other, np.ndarray) and other.ndim and other.dtype != object:
            return self.dimension_as_value() == other
        elif not _is_length(other):
            return NotImplemented
        frame = _asking_frame()
        guards = self.lengths.guards
        if _is_jax(frame):
            return guards.surely_equal(_SourceLine(frame), self.formula, self.lengths.formula(other))
        return guards.holds(_SourceLine(frame), np.equal, self.formula - self.lengths.formula(other), 0)

    def __ne__(self, other: object) -> Any:
        equal = self.__eq__(other)
        if equal is NotImplemented:
            return NotImplemented
        # The answer may be an array, for which `not` would raise.
        return equal ^ True

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        frame = _asking_frame()
        # `h in {32, 64}` and `tables.get(h)` would otherwise miss without asking.
        if not _is_jax(frame) and not _module(frame).startswith(_MODEL_LIBRARIES):
            return hash(self._pinned_value(frame))
        return hash((self.formula, self.lengths))

    def __index__(self) -> int:
        frame = _asking_frame()
        if not _is_jax(frame):
            return self._pinned_value(frame)
        if reads_padding_amounts(frame):
            return self.lengths.token(self.formula)
        # This is how JAX finds out that a length is symbolic.
        raise TypeError("A length that differs between samples is no Python int.")

    def __int__(self) -> int:
        frame = _asking_frame()
        if self.formula is traced.SAMPLES and counts_for_a_mean(frame):
            self.lengths.divides_by_batch = True
            return BATCH_DIVISOR
        if _is_jax(frame):
            raise InconclusiveDimensionOperation(f"The length {self!r} is used where a constant is needed.")
        return self._pinned_value(frame)

    def __float__(self) -> float:
        return float(int(self))

    def __round__(self, digits: int | None = None) -> SymbolicLength:
        return self

    def sqrt(self) -> Any:
        """NumPy calls this for `np.sqrt(length)`."""
        return self.dimension_as_value() ** 0.5

    def _pinned_value(self, frame: FrameType) -> int:
        """The example's value. The trace then serves only samples that have the same."""
        guards = self.lengths.guards
        number: int = guards.example(self.formula)
        if guards.grows_with_batch(self.formula):
            self.lengths.batch_as_number = f"{_SourceLine(frame)} turns the batch size into a Python number"
        place = f"{_SourceLine(frame)}, which needs the Python number {number}, as slicing a NumPy array does"
        guards.holds(place, np.equal, self.formula - number, 0)
        return number

    def __deepcopy__(self, memo: object) -> SymbolicLength:
        return self

    def __repr__(self) -> str:
        return format_size(self.formula, {traced.SAMPLES: "batch"})

    def __str__(self) -> str:
        """For the model, text is a use of the number: `tables.get(f"{h}")` would otherwise miss without asking."""
        frame = _asking_frame()
        if _is_jax(frame) or f"{_module(frame)}.".startswith((*_MODEL_LIBRARIES, "logging.")):
            return repr(self)
        return str(self._pinned_value(frame))

    def __format__(self, specification: str) -> str:
        if not specification:
            return str(self)
        return format(self._pinned_value(_asking_frame()), specification)


register_dimension(SymbolicLength)


def _is_length(value: object) -> bool:
    is_integer_array = isinstance(value, np.ndarray) and not value.ndim and value.dtype.kind in "iu"
    return isinstance(value, (SymbolicLength, int, np.integer)) or is_integer_array


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _asking_frame() -> FrameType:
    """The innermost frame outside of this module, and of the libraries that only pass a question on."""
    frame = sys._getframe(2)
    while frame.f_back is not None and f"{_module(frame)}.".startswith((f"{__name__}.", "numpy.", "abc.")):
        frame = frame.f_back
    return frame


def _is_jax(frame: FrameType) -> bool:
    return _module(frame).startswith(("jax.", "jaxlib.", "anybatch."))


class _SourceLine:
    """The line outside of JAX that has led to a question."""

    def __init__(self, frame: FrameType) -> None:
        while frame.f_back is not None and _is_jax(frame):
            frame = frame.f_back
        self._file = frame.f_code.co_filename
        self._line = frame.f_lineno

    def __str__(self) -> str:
        return f"the use of a length at {self._file}:{self._line}"
