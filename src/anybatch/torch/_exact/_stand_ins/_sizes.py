"""What the model holds in place of a length that differs between samples.

Arithmetic stays symbolic, so `x.view(b, c, h * w)` serves every sample. A comparison narrows the trace to the
samples with the same answer. Anything that needs the number itself, such as `range(h)` or `f"{h}"`, narrows it
to the samples with the same number.

    >>> from anybatch.torch._exact._tracing import ModuleRun
    >>> trace = TorchTrace(3, torch.device("cpu"), "fastest")
    >>> trace.start(ModuleRun(torch.nn.Identity(), trace.table.rows, created_at=0, sync_index=0))
    >>> height = wrap_size(trace.table.add([4, 9, 6], trace.rows), trace)
    >>> half = height // 2
    >>> isinstance(half, int), trace.rows
    (True, (0, 1, 2))
    >>> half < 4, trace.rows
    (True, (0, 2))
    >>> int(half), trace.rows
    (2, (0,))
    >>> trace.close()
"""

import math
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeAlias
from weakref import ref

import numpy as np
import torch

from anybatch._core import Array, Tree
from anybatch._exact import Expr, is_float_size, round_down, symbolic
from anybatch.torch._exact._internals import constant_node
from anybatch.torch._exact._nested import map_nested
from anybatch.torch._exact._tracing import TorchTrace

NEEDS_NUMBER = "needs a ragged size as a plain number"

_MOST_BITS = 62
"""Formulas are evaluated in int64."""

SizeNumber: TypeAlias = Any
"""An int or a float, or a `SizeStandIn` that passes for one."""


class SizeStandIn:
    """A ragged length, or a number computed from some. The operators are added at the end of this module."""

    def __init__(self, formula: Expr, trace: TorchTrace) -> None:
        self.formula, self.trace = formula, trace
        trace.stand_ins.append(ref(self))

    def _wrap(self, formula: Expr | float) -> SizeNumber:
        return wrap_size(formula, self.trace)

    def number(self) -> SizeNumber:
        """The plain number. Samples that have another one run later."""
        return self.trace.specialize(self.formula, NEEDS_NUMBER)

    def resolve(self, number: float) -> None:
        """Turn into a `ResolvedSize` in place, for whoever keeps this object after the call."""
        vars(self).clear()
        vars(self)["value"] = number
        vars(object)["__class__"].__set__(self, ResolvedSize)

    @property
    def node(self) -> object:
        """PyTorch's C++ asks for this where a symbolic number reaches it without passing the reader."""
        return constant_node(self.number())

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(name)
        return getattr(self.number(), name)

    def __copy__(self, memo: object = None) -> "SizeStandIn":
        return self

    __deepcopy__ = __pos__ = __copy__

    def __hash__(self) -> int:
        cache = size_cache_of(sys._getframe(1))
        if cache is None:
            return hash(self.number())
        self.trace.size_caches.add(cache)
        return id(self)

    def __bool__(self) -> bool:
        return self.trace.guard(np.not_equal, self.formula, 0)

    def __neg__(self) -> SizeNumber:
        return operator.mul(self, -1)

    def __abs__(self) -> SizeNumber:
        return self._wrap(symbolic(np.abs, self.formula, real=self.formula.real))

    def __floor__(self) -> SizeNumber:
        formula = self.formula
        if formula.op is np.true_divide and not any(map(is_float_size, formula.args)):
            return self._wrap(formula.args[0] // formula.args[1])
        return self._wrap(symbolic(round_down, formula)) if formula.real else self

    def __ceil__(self) -> SizeNumber:
        formula = self.formula
        if formula.op is np.true_divide and not any(map(is_float_size, formula.args)):
            return self._wrap(-(-formula.args[0] // formula.args[1]))
        return -(-self).__floor__()

    def __trunc__(self) -> SizeNumber:
        if not self.formula.real:
            return self
        if self.trace.guard(np.greater_equal, self.formula, 0):
            return self.__floor__()
        return self.__ceil__()

    def __round__(self, digits: int | None = None) -> SizeNumber:
        if digits is not None:
            return round(self.number(), digits)
        return self._wrap(symbolic(round_down, symbolic(np.rint, self.formula, real=True)))

    def __divmod__(self, other: SizeNumber) -> tuple[SizeNumber, SizeNumber]:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __rdivmod__(self, other: SizeNumber) -> tuple[SizeNumber, SizeNumber]:
        return operator.floordiv(other, self), operator.mod(other, self)

    # What torch.sym_float, torch.sym_max and torch.sym_min call.
    def __sym_float__(self) -> SizeNumber:
        return operator.mul(self, 1.0)

    def __sym_max__(self, other: SizeNumber) -> SizeNumber:
        return self._extreme(np.maximum, other)

    def __sym_min__(self, other: SizeNumber) -> SizeNumber:
        return self._extreme(np.minimum, other)

    def _extreme(self, function: np.ufunc, other: SizeNumber) -> SizeNumber:
        operand = _as_operand(other)
        return self._wrap(
            symbolic(function, self.formula, operand, real=self.formula.real or is_float_size(operand))
        )


class _EqualsBuiltinType(type):
    """Makes `type(size) == int` true. Nothing can do the same for `type(size) is int`."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is (float if issubclass(cls, torch.SymFloat) else int)

    def __hash__(cls) -> int:
        return hash(float if issubclass(cls, torch.SymFloat) else int)


# PyTorch's argument parser accepts its own symbolic numbers, and hands them to the reader unevaluated.
class IntSize(SizeStandIn, torch.SymInt, metaclass=_EqualsBuiltinType):  # type: ignore[misc]
    __class__ = property(lambda _: int)


class FloatSize(SizeStandIn, torch.SymFloat, metaclass=_EqualsBuiltinType):  # type: ignore[misc]
    __class__ = property(lambda _: float)


class ResolvedSize:
    """A size that outlived its call. No object can turn into an `int`, so this one acts as one."""

    value: float
    __class__ = property(lambda self: type(self.value))

    def number(self) -> float:
        return self.value

    def __getattr__(self, name: str) -> object:
        return getattr(self.value, name)


def wrap_size(formula: Any, trace: TorchTrace) -> SizeNumber:
    """A formula as the model may hold it. Anything else stays as it is."""
    if not isinstance(formula, Expr):
        return formula
    if formula.real:
        return FloatSize(formula, trace)
    return IntSize(formula, trace)


def wrap_sizes(node: Tree, trace: TorchTrace) -> Tree:
    """A copy of `node` with a `SizeStandIn` in place of each formula."""
    return map_nested(lambda leaf: wrap_size(leaf, trace), node)


def _as_operand(other: object) -> Any:
    """The formula or the Python number that `other` stands for, or None if it is neither."""
    if isinstance(other, SizeStandIn):
        return other.formula
    if isinstance(other, ResolvedSize):
        return other.value
    if isinstance(other, np.number):
        other = other.item()
    return other if isinstance(other, (int, float)) else None


def _arithmetic(
    name: str, real_function: np.ufunc, swapped: bool
) -> Callable[[SizeStandIn, object], SizeNumber]:
    """The method for the operator of this name. With `swapped`, the size is the right operand."""

    def method(self: SizeStandIn, other: object) -> SizeNumber:
        operand = _as_operand(other)
        if operand is None:
            return _with_other_type(self, other, name, swapped)
        if swapped:
            a, b = operand, self.formula
        else:
            a, b = self.formula, operand
        real = is_float_size(a) or is_float_size(b) or name == "truediv"
        if name in ("truediv", "floordiv", "mod") and self.trace.guard(np.equal, b, 0):
            raise ZeroDivisionError("division by zero")
        if name == "pow":
            return _power(a, b, real, self.trace)
        if real:
            return self._wrap(symbolic(real_function, a, b, real=True))
        return self._wrap(getattr(operator, name)(a, b))

    return method


def _power(base: Expr | float, exponent: Expr | float, real: bool, trace: TorchTrace) -> SizeNumber:
    is_safe = trace.guard(np.greater, base, 0)
    if is_safe and not real:
        bits = symbolic(_bits_of_power, base, exponent, real=True)
        is_safe = trace.guard(np.less, bits, _MOST_BITS)
    if not is_safe:
        # Python may raise here, or give a complex number or one beyond 64 bits.
        return trace.specialize(base, NEEDS_NUMBER) ** trace.specialize(exponent, NEEDS_NUMBER)
    if real or not trace.guard(np.greater_equal, exponent, 0):
        return wrap_size(symbolic(np.float_power, base, exponent, real=True), trace)
    return wrap_size(symbolic(np.power, base, exponent), trace)


def _bits_of_power(base: Array, exponent: Array) -> Array:
    bits: Array = exponent * np.log2(base)
    return bits


def _comparison(name: str) -> Callable[[SizeStandIn, object], object]:
    test = getattr(operator, name)

    def method(self: SizeStandIn, other: object) -> object:
        operand = _as_operand(other)
        if operand is None:
            return _with_other_type(self, other, name, swapped=False)
        if is_float_size(operand) or self.formula.real:
            return self.trace.guard(test, self.formula, operand)
        # The difference often simplifies to a constant, as for `h + 1 > h`.
        return self.trace.guard(test, self.formula - operand, 0)

    return method


def _with_other_type(size: SizeStandIn, other: object, name: str, swapped: bool) -> object:
    """Use Python's own arithmetic with another kind of number, such as a complex one. Defer to anything else."""
    if isinstance(other, torch.Tensor) or not hasattr(other, "imag"):
        return NotImplemented
    function = getattr(operator, name)
    if swapped:
        return function(other, size.number())
    return function(size.number(), other)


def _on_plain_number(function: Callable[..., object]) -> Callable[..., object]:
    return lambda self, *args, **kwargs: function(self.number(), *args, **kwargs)


def _swapped(function: Callable[..., object]) -> Callable[..., object]:
    return lambda a, b: function(b, a)


# Python looks operators up on the class, so each one is defined for both kinds of size.
_CONVERSIONS: dict[str, Callable[..., object]] = {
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
    setattr(SizeStandIn, f"__{_name}__", _on_plain_number(_function))
    setattr(ResolvedSize, f"__{_name}__", _on_plain_number(_function))

for _name, _real_function in {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.true_divide,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "pow": np.power,
}.items():
    setattr(SizeStandIn, f"__{_name}__", _arithmetic(_name, _real_function, swapped=False))
    setattr(SizeStandIn, f"__r{_name}__", _arithmetic(_name, _real_function, swapped=True))
    setattr(ResolvedSize, f"__{_name}__", _on_plain_number(getattr(operator, _name)))
    setattr(ResolvedSize, f"__r{_name}__", _on_plain_number(_swapped(getattr(operator, _name))))

for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(SizeStandIn, f"__{_name}__", _comparison(_name))
    setattr(ResolvedSize, f"__{_name}__", _on_plain_number(getattr(operator, _name)))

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
    setattr(ResolvedSize, f"__{_function.__name__}__", _on_plain_number(_function))


def size_cache_of(frame: FrameType) -> object:
    """The `lru_cache`, if this frame is the wrapper through which DETR and similar models memoise tables by shape.

    The hash of a size is that of its number, which would split the batch there. A cache may always miss, so in this
    wrapper a size is hashed as an object, and the cache is emptied afterwards. If Transformers changes the wrapper,
    those models run in groups of equal size.
    """
    if frame.f_globals.get("__name__") != "transformers.pytorch_utils":
        return None
    return frame.f_locals.get("func_with_cache")
