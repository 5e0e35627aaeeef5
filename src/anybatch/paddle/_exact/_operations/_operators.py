"""Python's operators between tensors, sizes and numbers.

A program expresses `x / 3` or `2 ** x` with other operations than an eager call does, and holds its numbers in float32.
So operators never reach the program. Each is tried on eager dummies for its type, and then runs as the model wrote it.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import paddle

from anybatch._exact import Expr, is_float_size
from anybatch.paddle._exact._arrays import category_of
from anybatch.paddle._exact._operations._indexing import read_index
from anybatch.paddle._exact._operations._pointwise import converted, pointwise
from anybatch.paddle._exact._operations._table import Builder, Known, Operand, Tensor


class PythonOperator(NamedTuple):
    function: Callable[[Any, Any], Any]
    name: str
    """The name of Paddle's operation."""


ARITHMETIC = {
    "add": PythonOperator(operator.add, "add"),
    "sub": PythonOperator(operator.sub, "subtract"),
    "mul": PythonOperator(operator.mul, "multiply"),
    "truediv": PythonOperator(operator.truediv, "divide"),
    "floordiv": PythonOperator(operator.floordiv, "floor_divide"),
    "mod": PythonOperator(operator.mod, "remainder"),
    "pow": PythonOperator(operator.pow, "elementwise_pow"),
}
COMPARISONS = {
    "eq": PythonOperator(operator.eq, "equal"),
    "ne": PythonOperator(operator.ne, "not_equal"),
    "lt": PythonOperator(operator.lt, "less_than"),
    "le": PythonOperator(operator.le, "less_equal"),
    "gt": PythonOperator(operator.gt, "greater_than"),
    "ge": PythonOperator(operator.ge, "greater_equal"),
}


@dataclass(frozen=True)
class _WithNumber:
    function: Callable[[Any, Any], Any]
    number: float
    number_is_left: bool
    text: str
    """The number's repr. Equal functions are merged into one step, and `x * 3` must not be merged with `x * 3.0`."""

    def __call__(self, x: Tensor) -> Tensor:
        if self.number_is_left:
            return self.function(self.number, x)
        return self.function(x, self.number)


def lower_operator(builder: Builder, how: PythonOperator, left: Any, right: Any) -> Operand:
    """One side is an operand. The other may also be a number or a formula."""
    dummies = _dummy(left), _dummy(right)
    example = how.function(*dummies)
    if example.ndim and not _has_axes(left) and not _has_axes(right):
        # Paddle gives some results of a tensor without axes an axis, such as that of `x // 2`.
        left = _with_an_axis(builder, left)
        right = _with_an_axis(builder, right)
    common_dtype = example.dtype
    if how in COMPARISONS.values():
        common_dtype = _comparison_dtype(*dummies)

    number_is_left = not isinstance(left, (Operand, Expr))
    x, other = (right, left) if number_is_left else (left, right)
    stays_a_formula = isinstance(x, Known) and category_of(common_dtype) == "int"
    if not isinstance(other, (Operand, Expr)) and not stays_a_formula:
        name = how.name if number_is_left else _name_with_constant(how.name, other)
        function = _WithNumber(how.function, other, number_is_left, repr(other))
        return pointwise(
            builder, name, function, [converted(builder, x, common_dtype)], example.dtype, [other]
        )

    operands = []
    for side in (left, right):
        if isinstance(side, Operand):
            operands.append(converted(builder, side, common_dtype))
        else:
            operands.append(Known(side, common_dtype))
    return pointwise(builder, how.name, how.function, operands, example.dtype)


def _has_axes(side: object) -> bool:
    return isinstance(side, Operand) and side.rank > 0


def _with_an_axis(builder: Builder, side: object) -> object:
    return read_index(builder, side, [None]) if isinstance(side, Operand) else side


def _comparison_dtype(left: Tensor, right: Tensor) -> paddle.dtype:
    """The dtype in which Paddle compares two dummies. It is that of their sum, except for booleans."""
    dtypes = {side.dtype for side in (left, right) if isinstance(side, paddle.Tensor)}
    if dtypes == {paddle.bool}:
        return paddle.bool
    return (left + right).dtype


def _name_with_constant(name: str, number: float) -> str:
    """The operation whose traits apply when the right side is a constant. Such a division is safe in the padding."""
    if name == "elementwise_pow":
        return "pow"
    if name in ("divide", "floor_divide", "remainder") and number != 0:
        return "scale"
    return name


def _dummy(side: Any) -> Tensor:
    """An eager tensor or a number of the same type."""
    if isinstance(side, Operand):
        return paddle.ones([1] * min(side.rank, 1), side.dtype)
    if isinstance(side, Expr):
        return 1.0 if is_float_size(side) else 1
    return type(side)(1)
