"""Python's operators between tensors, sizes and numbers.

A program spells `x / 3` or `2 ** x` with other operations than an eager call does, and holds its numbers in float32.
So operators never reach the program. Each is tried on eager dummies for its type, and then runs as the model wrote it.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import paddle

from anybatch._exact import Expr, is_real
from anybatch.paddle._exact._arrays import category_of
from anybatch.paddle._exact._operations._indexing import read_index
from anybatch.paddle._exact._operations._pointwise import converted, pointwise
from anybatch.paddle._exact._operations._table import Builder, Known, Operand, Tensor


class Operator(NamedTuple):
    function: Callable[[Any, Any], Any]
    name: str
    """That of Paddle's operation."""


ARITHMETIC = {
    "add": Operator(operator.add, "add"),
    "sub": Operator(operator.sub, "subtract"),
    "mul": Operator(operator.mul, "multiply"),
    "truediv": Operator(operator.truediv, "divide"),
    "floordiv": Operator(operator.floordiv, "floor_divide"),
    "mod": Operator(operator.mod, "remainder"),
    "pow": Operator(operator.pow, "elementwise_pow"),
}
COMPARISONS = {
    "eq": Operator(operator.eq, "equal"),
    "ne": Operator(operator.ne, "not_equal"),
    "lt": Operator(operator.lt, "less_than"),
    "le": Operator(operator.le, "less_equal"),
    "gt": Operator(operator.gt, "greater_than"),
    "ge": Operator(operator.ge, "greater_equal"),
}


@dataclass(frozen=True)
class _WithNumber:
    function: Callable[[Any, Any], Any]
    number: float
    is_first: bool
    text: str
    """The number's. A program runs equal functions as one, and 3 equals 3.0."""

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(self.number, x) if self.is_first else self.function(x, self.number)


def operate(builder: Builder, how: Operator, left: Any, right: Any) -> Operand:
    """One side is an operand. The other may be a number or a formula."""
    sides = [left, right]
    dummies = [_dummy(side) for side in sides]
    example = how.function(*dummies)
    dtype = common = example.dtype
    if example.ndim and not any(isinstance(side, Operand) and side.rank for side in sides):
        # Paddle gives some results of a tensor without axes an axis, such as that of `x // 2`.
        sides = [read_index(builder, side, [None]) if isinstance(side, Operand) else side for side in sides]
        left, right = sides
    if how in COMPARISONS.values():
        types = {x.dtype for x in dummies if isinstance(x, paddle.Tensor)}
        common = paddle.bool if types == {paddle.bool} else (dummies[0] + dummies[1]).dtype

    is_first = not isinstance(left, (Operand, Expr))
    x, number = (right, left) if is_first else (left, right)
    stays_whole = isinstance(x, Known) and category_of(common) == "int"
    if not isinstance(number, (Operand, Expr)) and not stays_whole:
        name = how.name
        if not is_first and name == "elementwise_pow":
            name = "pow"
        elif not is_first and name in ("divide", "floor_divide", "remainder") and number != 0:
            name = "scale"
        function = _WithNumber(how.function, number, is_first, repr(number))
        return pointwise(builder, name, function, [converted(builder, x, common)], dtype, [number])

    operands = []
    for side in sides:
        operands.append(
            converted(builder, side, common) if isinstance(side, Operand) else Known(side, common)
        )
    return pointwise(builder, how.name, how.function, operands, dtype)


def _dummy(side: Any) -> Any:
    if isinstance(side, Operand):
        return paddle.ones([1] * min(side.rank, 1), side.dtype)
    if isinstance(side, Expr):
        return 1.0 if is_real(side) else 1
    return type(side)(1)
