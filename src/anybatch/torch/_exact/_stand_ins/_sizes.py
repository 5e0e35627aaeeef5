"""What the model holds in place of a length that differs between samples.

Arithmetic stays symbolic, so `x.view(b, c, h * w)` serves every sample. A comparison narrows the trace to the
samples with the same answer. Anything that needs the number itself, such as `range(h)` or `f"{h}"`, narrows it
to the samples with the same number.
"""

import math
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any
from weakref import ref

import numpy as np
import torch

from anybatch._exact import Expr, apply, is_real, round_down
from anybatch.torch._exact._internals import constant_node
from anybatch.torch._exact._tracing import TorchTrace

NEEDS_NUMBER = "needs a ragged size as a plain number"


class SymbolicSize:
    """A ragged length, or a number computed from some."""

    def __init__(self, formula: Expr, trace: TorchTrace) -> None:
        self.formula, self.trace = formula, trace
        trace.stand_ins.append(ref(self))

    def _wrap(self, formula: Any) -> Any:
        return wrap_size(formula, self.trace)

    def number(self) -> Any:
        return self.trace.specialize(self.formula, NEEDS_NUMBER)

    def resolve(self, number: float) -> None:
        """Become this number, for whoever keeps it after the call."""
        vars(self).clear()
        vars(self)["value"] = number
        vars(object)["__class__"].__set__(self, ResolvedSize)

    @property
    def node(self) -> Any:
        """PyTorch's C++ asks for this where it takes one of its own symbolic numbers past the reader."""
        return constant_node(self.number())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(name)
        return getattr(self.number(), name)

    def __copy__(self, memo: Any = None) -> "SymbolicSize":
        return self

    __deepcopy__ = __pos__ = __copy__

    def __hash__(self) -> int:
        memo = size_cache_of(sys._getframe(1))
        if memo is None:
            return hash(self.number())
        self.trace.size_caches.add(memo)
        return id(self)

    def __bool__(self) -> bool:
        return self.trace.guard(np.not_equal, self.formula, 0)

    def __neg__(self) -> Any:
        return operator.mul(self, -1)

    def __abs__(self) -> Any:
        return self._wrap(apply(np.abs, self.formula, real=self.formula.real))

    def __floor__(self) -> Any:
        formula = self.formula
        if formula.op is np.true_divide and not any(map(is_real, formula.args)):
            return self._wrap(formula.args[0] // formula.args[1])
        return self._wrap(apply(round_down, formula)) if formula.real else self

    def __ceil__(self) -> Any:
        formula = self.formula
        if formula.op is np.true_divide and not any(map(is_real, formula.args)):
            return self._wrap(-(-formula.args[0] // formula.args[1]))
        return -(-self).__floor__()

    def __trunc__(self) -> Any:
        if not self.formula.real:
            return self
        return self.__floor__() if self.trace.guard(np.greater_equal, self.formula, 0) else self.__ceil__()

    def __round__(self, digits: int | None = None) -> Any:
        if digits is not None:
            return round(self.number(), digits)
        return self._wrap(apply(round_down, apply(np.rint, self.formula, real=True)))

    def __divmod__(self, other: Any) -> Any:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return operator.floordiv(other, self), operator.mod(other, self)

    # What torch.sym_float, torch.sym_max and torch.sym_min call.
    def __sym_float__(self) -> Any:
        return operator.mul(self, 1.0)

    def __sym_max__(self, other: Any) -> Any:
        return self._extreme(np.maximum, other)

    def __sym_min__(self, other: Any) -> Any:
        return self._extreme(np.minimum, other)

    def _extreme(self, function: Any, other: Any) -> Any:
        operand = _operand(other)
        return self._wrap(apply(function, self.formula, operand, real=self.formula.real or is_real(operand)))


class _EqualsBuiltinType(type):
    """Makes `type(size) == int` true. Nothing can do the same for `type(size) is int`."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is (float if issubclass(cls, torch.SymFloat) else int)

    def __hash__(cls) -> int:
        return hash(float if issubclass(cls, torch.SymFloat) else int)


# PyTorch's argument parser admits its own symbolic numbers, and hands them to the reader unread.
class IntSize(SymbolicSize, torch.SymInt, metaclass=_EqualsBuiltinType):  # type: ignore[misc, override]
    __class__ = property(lambda _: int)


class FloatSize(SymbolicSize, torch.SymFloat, metaclass=_EqualsBuiltinType):  # type: ignore[misc, override]
    __class__ = property(lambda _: float)


class ResolvedSize:
    """A size that outlived its call. No object can turn into an `int`, so this one acts as one."""

    value: Any
    __class__ = property(lambda self: type(self.value))

    def number(self) -> Any:
        return self.value

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value, name)


def wrap_size(formula: Any, trace: TorchTrace) -> Any:
    """A number as the model may hold it."""
    if not isinstance(formula, Expr):
        return formula
    return (FloatSize if formula.real else IntSize)(formula, trace)


def _operand(other: Any) -> Any:
    if isinstance(other, SymbolicSize):
        return other.formula
    if isinstance(other, ResolvedSize):
        return other.value
    other = other.item() if isinstance(other, np.number) else other
    return other if isinstance(other, (int, float)) else None


def _arithmetic(name: str, general: Any, swapped: bool) -> Callable[[SymbolicSize, Any], Any]:
    def method(self: SymbolicSize, other: Any) -> Any:
        if (operand := _operand(other)) is None:
            return _otherwise(self, other, name, swapped)
        a, b = (operand, self.formula) if swapped else (self.formula, operand)
        real = is_real(a) or is_real(b) or name == "truediv"
        guard = self.trace.guard
        if name in ("truediv", "floordiv", "mod") and guard(np.equal, b, 0):
            raise ZeroDivisionError("division by zero")
        if name == "pow":
            if not guard(np.greater, a, 0) or not (real or guard(np.less, apply(_bits, a, b, real=True), 62)):
                # Python may raise here, or give a complex number or one beyond 64 bits.
                return self.trace.specialize(a, NEEDS_NUMBER) ** self.trace.specialize(b, NEEDS_NUMBER)
            if real or not guard(np.greater_equal, b, 0):
                return self._wrap(apply(np.float_power, a, b, real=True))
            return self._wrap(apply(np.power, a, b))
        return self._wrap(apply(general, a, b, real=True) if real else getattr(operator, name)(a, b))

    return method


def _bits(base: Any, exponent: Any) -> Any:
    return exponent * np.log2(base)


def _comparison(name: str) -> Callable[[SymbolicSize, Any], Any]:
    test = getattr(operator, name)

    def method(self: SymbolicSize, other: Any) -> Any:
        if (operand := _operand(other)) is None:
            return _otherwise(self, other, name, swapped=False)
        if is_real(operand) or self.formula.real:
            return self.trace.guard(test, self.formula, operand)
        return self.trace.guard(test, self.formula - operand, 0)

    return method


def _otherwise(size: SymbolicSize, other: Any, name: str, swapped: bool) -> Any:
    """With a number of another kind, such as a complex one, Python's own arithmetic. Else the other's turn."""
    if isinstance(other, torch.Tensor) or not hasattr(other, "imag"):
        return NotImplemented
    operands = (other, size.number()) if swapped else (size.number(), other)
    return getattr(operator, name)(*operands)


def _on_the_number(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(self.number(), *args, **kwargs)


def _swapped(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: function(b, a)


_CONVERSIONS: dict[str, Callable[..., Any]] = {
    "index": operator.index,
    "int": int,
    "float": float,
    "complex": complex,
    "repr": repr,
    "str": str,
    "format": format,
    "invert": operator.invert,
    "array": lambda number, dtype=None, copy=None: np.array(number, dtype),
    "reduce_ex": lambda number, protocol: (type(number), (number,)),
}
for _name in ("and", "or", "xor", "lshift", "rshift"):
    _CONVERSIONS[_name] = getattr(operator, f"__{_name}__")
    _CONVERSIONS[f"r{_name}"] = _swapped(_CONVERSIONS[_name])
for _name, _function in _CONVERSIONS.items():
    setattr(SymbolicSize, f"__{_name}__", _on_the_number(_function))
    setattr(ResolvedSize, f"__{_name}__", _on_the_number(_function))

for _name, _general in {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.true_divide,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "pow": np.power,
}.items():
    setattr(SymbolicSize, f"__{_name}__", _arithmetic(_name, _general, swapped=False))
    setattr(SymbolicSize, f"__r{_name}__", _arithmetic(_name, _general, swapped=True))
    setattr(ResolvedSize, f"__{_name}__", _on_the_number(getattr(operator, _name)))
    setattr(ResolvedSize, f"__r{_name}__", _on_the_number(_swapped(getattr(operator, _name))))

for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(SymbolicSize, f"__{_name}__", _comparison(_name))
    setattr(ResolvedSize, f"__{_name}__", _on_the_number(getattr(operator, _name)))

for _function in (
    hash,
    bool,
    abs,
    round,
    divmod,
    operator.neg,
    operator.pos,
    math.floor,
    math.ceil,
    math.trunc,
):
    setattr(ResolvedSize, f"__{_function.__name__}__", _on_the_number(_function))


def size_cache_of(frame: FrameType) -> Any:
    """The `lru_cache`, if this is the wrapper through which DETR and its kin memoise tables of positions by shape.

    The hash of a size is that of its number, which would split the batch there. A cache may always miss, so in this
    wrapper a size is hashed as an object, and the cache is emptied afterwards. Should the wrapper change, those
    models run in groups of equal size.
    """
    if frame.f_globals.get("__name__") != "transformers.pytorch_utils":
        return None
    return frame.f_locals.get("func_with_cache")
