"""What the model holds while it is recorded, in place of tensors and sizes that differ between samples.

Neither gives up the example's data or size: code that gets past the recorder fails, and then runs per sample.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any, NoReturn
from weakref import ref

import numpy as np
import torch

from anybatch.torch._exact._symbols import Expr, apply, is_real, round_down
from anybatch.torch._exact._tape import Tape, Unsupported, Value

Issued = list["ref[Any]"]
"""Every stand-in of a recording. One that outlives it was kept by the model."""
_MESSAGES = frozenset(["_assert", "_check", "print", "debug", "info", "warn", "warning", "warning_once"])


class Shell(torch.Tensor):
    """A tensor without data."""

    value: Value
    tape: Tape

    @staticmethod
    def around(value: Value, tape: Tape) -> "Shell":
        shell = torch.empty(value.example.shape, dtype=value.dtype, device="meta").as_subclass(Shell)
        # A custom autograd function then leaves its mark on the shells that it returns.
        shell.requires_grad_(value.example.requires_grad)
        shell.value, shell.tape = value, tape
        return shell

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        reason = "calls TorchScript, an extension or a custom autograd function"
        for arg in args:
            if isinstance(arg, Shell):
                arg.tape.fail(reason)
        raise Unsupported(reason)


class Size:
    """A ragged length, or a number computed from some. Arithmetic stays symbolic; comparing adds a guard."""

    def __init__(self, formula: Expr, tape: Tape, issued: Issued) -> None:
        self.formula, self.tape, self.issued = formula, tape, issued
        issued.append(ref(self))

    def _wrap(self, formula: Any) -> Any:
        return expose(formula, self.tape, self.issued)

    def _concrete(self, *_: Any) -> NoReturn:
        self.tape.fail("needs a ragged size as a plain number")

    __index__ = __int__ = __float__ = __complex__ = __hash__ = __reduce_ex__ = __array__ = _concrete

    def __getattr__(self, name: str) -> NoReturn:
        if name == "node":
            self._concrete()
        raise AttributeError(name)

    def __format__(self, spec: str = "") -> str:
        # Many models format sizes for a message on every call. Anywhere else, the text may steer the model.
        if _MESSAGES.isdisjoint(sys._getframe(1).f_code.co_names):
            self._concrete()
        return "<ragged size>"

    __repr__ = __str__ = __format__

    def __bool__(self) -> bool:
        return self.tape.holds(np.not_equal, self.formula, 0)

    def __pos__(self) -> Any:
        return self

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
        return self.__floor__() if self.tape.holds(np.greater_equal, self.formula, 0) else self.__ceil__()

    def __round__(self, digits: int | None = None) -> Any:
        if digits is not None:
            self._concrete()
        return self._wrap(apply(round_down, apply(np.rint, self.formula, real=True)))

    def __divmod__(self, other: Any) -> Any:
        return operator.floordiv(self, other), operator.mod(self, other)


# PyTorch's argument parser admits its own symbolic numbers, and hands them to the recorder unread.
class IntSize(Size, torch.SymInt):
    __class__ = property(lambda _: int)


class FloatSize(Size, torch.SymFloat):  # type: ignore[misc]
    __class__ = property(lambda _: float)


def expose(formula: Any, tape: Tape, issued: Issued) -> Any:
    """A number as the model may hold it."""
    if not isinstance(formula, Expr):
        return formula
    return (FloatSize if formula.real else IntSize)(formula, tape, issued)


def _operand(other: Any) -> Any:
    if isinstance(other, Size):
        return other.formula
    other = other.item() if isinstance(other, np.number) else other
    return other if isinstance(other, (int, float)) else None


def _arithmetic(name: str, general: Any, swapped: bool) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if (operand := _operand(other)) is None:
            return NotImplemented
        a, b = (operand, self.formula) if swapped else (self.formula, operand)
        real = is_real(a) or is_real(b) or name == "truediv"
        if name in ("truediv", "floordiv", "mod") and self.tape.holds(np.equal, b, 0):
            raise ZeroDivisionError("division by zero")
        if name == "pow":
            if real or not self.tape.at_least(b, 0):
                return self._wrap(apply(np.float_power, a, b, real=True))
            return self._wrap(apply(np.power, a, b))
        return self._wrap(apply(general, a, b, real=True) if real else getattr(operator, name)(a, b))

    return method


def _comparison(test: Any) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if (operand := _operand(other)) is None:
            return NotImplemented
        if is_real(operand) or self.formula.real:
            return self.tape.holds(test, self.formula, operand)
        return self.tape.holds(test, self.formula - operand, 0)

    return method


for _name, _general in {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.true_divide,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "pow": np.power,
}.items():
    setattr(Size, f"__{_name}__", _arithmetic(_name, _general, swapped=False))
    setattr(Size, f"__r{_name}__", _arithmetic(_name, _general, swapped=True))

for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Size, f"__{_name}__", _comparison(getattr(operator, _name)))
