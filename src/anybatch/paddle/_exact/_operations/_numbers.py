"""Operations on small tensors that sizes and constants decide, which are worked out as formulas.

    paddle.shape(x)[2:] // 2        [h // 2, w // 2]

So the result can be the shape of another tensor. Whole numbers that are added, multiplied or divided stay polynomials.
Anything else becomes a formula that calls Paddle's own function, and so rounds as the model does.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import paddle

from anybatch._core import dtype_name
from anybatch._exact import Expr, apply, product, traced
from anybatch.paddle._exact._arrays import category_of
from anybatch.paddle._exact._operations._replay import replay_of
from anybatch.paddle._exact._operations._table import Known, Operand, Operation, Tensor

FEW = 16
"""The most elements of a tensor that is kept as numbers."""

_POLYNOMIAL = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
}
_MOVES = """concat flatten flip gather index_select reshape slice split split_with_num squeeze stack
    strided_slice tile transpose unbind unsqueeze unstack"""


@dataclass(frozen=True)
class _OnNumbers:
    """A function of tensors, as one of the NumPy arrays that formulas are evaluated on."""

    function: Callable[..., Tensor]
    dtypes: tuple[traced.DType, ...]

    def __call__(self, *numbers: Any) -> Any:
        tensors = []
        for array, dtype in zip(np.broadcast_arrays(*numbers), self.dtypes):
            tensors.append(paddle.to_tensor(array.astype(dtype_name(dtype)), place="cpu"))
        result = self.function(*tensors).numpy()
        return result.astype(np.float64 if result.dtype.kind == "f" else np.int64)


# A formula is found again by the identity of its function.
_on_numbers = cache(_OnNumbers)


def can_be_known(dtype: traced.DType) -> bool:
    return dtype in (paddle.bool, paddle.int32, paddle.int64, paddle.float32, paddle.float64)


def are_known(operands: Sequence[Operand]) -> bool:
    return all(isinstance(x, Known) for x in operands)


def on_each_number(
    name: str, function: Callable[..., Tensor], operands: Sequence[Any], dtype: traced.DType
) -> Known:
    """A function on single elements of known tensors."""
    is_whole = all(category_of(own) == "int" for own in (dtype, *(x.dtype for x in operands)))
    if is_whole and name in _POLYNOMIAL:
        each = _POLYNOMIAL[name]
    else:
        formula = _on_numbers(function, tuple(x.dtype for x in operands))

        def each(*numbers: Any) -> Any:
            own = map(traced.for_one_sample, numbers)
            return apply(formula, *own, real=category_of(dtype) == "float")

    columns = np.broadcast_arrays(*[x.numbers for x in operands])
    numbers = [each(*row) for row in zip(*[column.ravel().tolist() for column in columns])]
    return known(numbers, columns[0].shape, dtype)


def known(numbers: Sequence[Any], shape: Sequence[int], dtype: traced.DType) -> Known:
    plain = {"bool": bool, "int": int, "float": float}[category_of(dtype)]
    typed = [number if isinstance(number, Expr) else plain(number) for number in numbers]
    return Known(np.array(typed, object).reshape(shape), dtype)


def worked_out(operation: Operation) -> Any:
    """The result of an operation that only moves or counts known numbers. None for any other."""
    if operation.name in ("shape", "shape64"):
        return Known(traced.shape_numbers(operation["input"]), operation.dtype)
    if operation.name == "numel":
        return Known(product(traced.shape_numbers(operation["x"])), operation.dtype)
    if operation.name not in _MOVES.split():
        return None
    data: Any = operation.arguments.get("x", operation.arguments.get("input"))
    pieces = data if isinstance(data, list) else [data]
    others = [x for x in operation.arguments.values() if isinstance(x, Operand) and x is not data]
    if not are_known(pieces + others) or not all(x.shared for x in others):
        return None
    return _moved(operation, pieces)


def _moved(operation: Operation, pieces: Sequence[Known]) -> Any:
    """Paddle moves the numbers' positions."""
    function, operands = replay_of(operation)
    numbers: list[Any] = []
    tensors = []
    for index, x in enumerate(operands):
        assert isinstance(x, Known)
        if index < len(pieces):
            tensors.append(paddle.to_tensor(np.arange(x.numbers.size).reshape(x.shape) + len(numbers)))
            numbers += x.numbers.ravel().tolist()
        else:
            tensors.append(paddle.to_tensor(x.numbers.astype(np.int64)))

    def picked(places: Tensor) -> Known:
        chosen = [numbers[place] for place in places.numpy().ravel()]
        return known(chosen, list(places.shape), pieces[0].dtype)

    moved = function(*tensors)
    return [picked(part) for part in moved] if isinstance(moved, list) else picked(moved)
