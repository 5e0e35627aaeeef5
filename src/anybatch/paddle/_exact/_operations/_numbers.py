"""Operations on small tensors that sizes and constants decide, which are evaluated as formulas.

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

from anybatch._core import Array, dtype_name
from anybatch._exact import Expr, product, symbolic, traced
from anybatch.paddle._exact._arrays import category_of
from anybatch.paddle._exact._operations._eager_call import eager_call_of
from anybatch.paddle._exact._operations._table import Known, Operand, PirOperation, Tensor

MOST_KNOWN_ELEMENTS = 16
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

    def __call__(self, *numbers: Array) -> Array:
        tensors = []
        for array, dtype in zip(np.broadcast_arrays(*numbers), self.dtypes):
            tensors.append(paddle.to_tensor(array.astype(dtype_name(dtype)), place="cpu"))
        result: Array = self.function(*tensors).numpy()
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
    operand_dtypes = tuple(x.dtype for x in operands)
    is_whole = all(category_of(each) == "int" for each in (dtype, *operand_dtypes))
    if is_whole and name in _POLYNOMIAL:
        compute = _POLYNOMIAL[name]
    else:
        formula = _on_numbers(function, operand_dtypes)

        def compute(*numbers: Any) -> Any:
            per_sample = map(traced.for_one_sample, numbers)
            return symbolic(formula, *per_sample, real=category_of(dtype) == "float")

    columns = np.broadcast_arrays(*[x.numbers for x in operands])
    rows = zip(*[column.ravel().tolist() for column in columns])
    numbers = [compute(*row) for row in rows]
    return known(numbers, columns[0].shape, dtype)


def known(numbers: Sequence[Any], shape: Sequence[int], dtype: traced.DType) -> Known:
    plain = {"bool": bool, "int": int, "float": float}[category_of(dtype)]
    typed = [number if isinstance(number, Expr) else plain(number) for number in numbers]
    return Known(np.array(typed, object).reshape(shape), dtype)


def evaluate_symbolically(operation: PirOperation) -> Known | list[Known] | None:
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
    return _move_numbers(operation, pieces)


def _move_numbers(operation: PirOperation, pieces: Sequence[Known]) -> Known | list[Known]:
    """Run the operation on the positions of the numbers, and pick the numbers by its result."""
    function, operands = eager_call_of(operation)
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
    if isinstance(moved, list):
        return [picked(part) for part in moved]
    return picked(moved)
