"""Operations on small tensors that constants and sizes decide, worked out as formulas.

TensorFlow computes shapes with ordinary operations:

    Shape(x)                           [b, h, w, 3]
    StridedSlice, Mul by [2, 2]        [2 * h, 2 * w]

A boolean is a formula that is 0 or 1. A float32 is rounded after each step as TensorFlow rounds it, since
`int(h * 0.1)` depends on the last bit.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from anybatch._core import Array
from anybatch._exact import Expr, is_float_size, round_down, symbolic, traced
from anybatch.tensorflow._exact._raw_ops import RawOp, name_set

Known = traced.Known

_MOST_ELEMENTS = 64
"""A larger tensor is computed when the model runs."""

Number = Any
"""An element of a known tensor: a Python or NumPy number, or a formula of the sizes."""

# These only move elements. Each has the positions of the inputs whose elements it moves.
_MOVING = {
    **dict.fromkeys(name_set("StridedSlice Slice GatherV2 Reshape Squeeze ExpandDims Unpack"), slice(1)),
    **dict.fromkeys(name_set("Transpose ReverseV2 Tile BroadcastTo SplitV StopGradient"), slice(1)),
    **dict.fromkeys(name_set("Split Fill"), slice(1, 2)),
    "Pack": slice(None),
    "ConcatV2": slice(-1),
    "TensorScatterUpdate": slice(0, 3, 2),
}


def is_knowable(shape: tf.TensorShape, dtype: tf.DType) -> bool:
    is_number = dtype.is_integer or dtype.is_bool or dtype.is_floating
    return bool(is_number and (shape.num_elements() or 0) <= _MOST_ELEMENTS)


def known(value: ArrayLike, dtype: tf.DType) -> Known:
    numbers = np.asarray(value)
    return Known(numbers.astype(np.float64) if dtype.is_floating else numbers, dtype)


def fold(op: tf.Operation, operands: Sequence[Known]) -> list[Known] | None:
    """The results, or None if they have to be computed when the model runs."""
    if op.op_def.is_stateful or not all(is_knowable(x.shape, x.dtype) for x in op.outputs):
        return None
    if all(x.shared for x in operands):
        results = _evaluate(op, [(x.numbers, x.dtype) for x in operands])
        if not all(is_knowable(x.shape, x.dtype) for x in results):
            return None
        return [known(x.numpy(), x.dtype) for x in results]
    if op.type in _MOVING:
        return _fold_move(op, operands)
    dtype = op.outputs[0].dtype
    if op.type == "Cast":
        function: Callable[..., Number] | None = functools.partial(_cast, dtype=dtype)
    else:
        function = _function_on_formulas(op.type, operands)
    if function is None:
        return None
    if op.type in _REDUCTIONS:
        return _fold_reduction(op, function, *operands)
    elementwise = np.frompyfunc(function, len(operands), 1)
    return [Known(elementwise(*[x.numbers for x in operands]), dtype)]


def _evaluate(op: tf.Operation, inputs: Sequence[tuple[Array, tf.DType]]) -> list[tf.Tensor]:
    with tf.init_scope():
        tensors = [tf.constant(numbers.astype(dtype.as_numpy_dtype)) for numbers, dtype in inputs]
        return RawOp(op)(*tensors)


def _fold_move(op: tf.Operation, operands: Sequence[Known]) -> list[Known] | None:
    """Formulas cannot go through TensorFlow. So the operation moves each element's position in their stead."""
    moving = range(len(operands))[_MOVING[op.type]]
    elements: list[Number] = []
    inputs = []
    for index, x in enumerate(operands):
        if index in moving:
            inputs.append((np.arange(x.numbers.size).reshape(x.shape) + len(elements), tf.int32))
            elements += x.numbers.flat
        elif x.shared:
            inputs.append((x.numbers, x.dtype))
        else:
            return None
    table = np.array(elements, dtype=object)
    return [Known(table[positions.numpy()], op.outputs[0].dtype) for positions in _evaluate(op, inputs)]


def _fold_reduction(
    op: tf.Operation, function: Callable[..., Number], x: Known, axes: Known
) -> list[Known] | None:
    if not axes.shared:
        return None
    numbers = x.numbers
    for axis in axes.numbers.flat:
        numbers = np.frompyfunc(function, 2, 1).reduce(numbers, axis, keepdims=True)
    if not op.get_attr("keep_dims"):
        numbers = numbers.squeeze(tuple(axes.numbers.flat))
    return [Known(numbers, x.dtype)]


def _function_on_formulas(name: str, operands: Sequence[Known]) -> Callable[..., Number] | None:
    name = _REDUCTIONS.get(name, name)
    floats = [x for x in operands if x.dtype.is_floating]
    if not floats:
        return _ON_INTEGERS.get(name)
    # A count over the batch has two meanings, and only a computed tensor carries both.
    if any(not x.rank and traced.counts_samples(x.numbers.item()) for x in floats):
        return None
    if name in ("Floor", "Ceil", "Round", "Rint"):
        return functools.partial(_to_integer, name)
    if floats[0].dtype == tf.float32 and name in _ON_FLOATS:
        return functools.partial(_in_single_precision, _ON_FLOATS[name])
    if floats[0].dtype == tf.float64 and name == "RealDiv":
        # This is Python's `/` on two sizes. Whether the quotient is whole does not depend on the precision.
        return lambda a, b: symbolic(np.divide, a, b, real=True)
    return None


def _as_float32(value: Number) -> Number:
    return value.astype(np.float32) if hasattr(value, "astype") else np.float32(value)


def _rounded_to_float32(value: Number) -> Number:
    return symbolic(_as_float32, value, real=True)


def _in_single_precision(function: Callable[..., Number], *numbers: Number) -> Number:
    return _rounded_to_float32(symbolic(function, *map(_rounded_to_float32, numbers), real=True))


def _negated(number: Number) -> Number:
    return symbolic(np.negative, number, real=True)


def _to_integer(name: str, number: Number) -> Number:
    if not is_float_size(number):
        return number
    if name == "Ceil":
        return -symbolic(round_down, _negated(number))
    if name != "Floor":
        number = symbolic(np.rint, number, real=True)
    return symbolic(round_down, number)


def _cast(number: Number, dtype: tf.DType) -> Number:
    if dtype.is_floating:
        if is_float_size(number) and dtype == tf.float32:
            return _rounded_to_float32(number)
        return number
    if dtype.is_bool:
        magnitude = symbolic(np.absolute, number, real=is_float_size(number))
        return _is_positive(_to_integer("Ceil", magnitude))
    if is_float_size(number):
        return symbolic(round_down, symbolic(np.trunc, number, real=True))
    return number if isinstance(number, Expr) else int(number)


def _is_positive(number: Number) -> Number:
    return symbolic(np.minimum, symbolic(np.maximum, number, 0), 1)


def _differ(a: Number, b: Number) -> Number:
    return symbolic(np.minimum, symbolic(np.absolute, a - b), 1)


def _extreme(function: Callable[..., Number], a: Number, b: Number) -> Number:
    difference = a - b
    if isinstance(difference, Expr):
        return symbolic(function, a, b)
    return b + symbolic(function, difference, 0)


_ON_INTEGERS: dict[str, Callable[..., Number]] = {
    "Abs": functools.partial(symbolic, np.absolute),
    "Add": operator.add,
    "AddV2": operator.add,
    "Equal": lambda a, b: 1 - _differ(a, b),
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Greater": lambda a, b: _is_positive(a - b),
    "GreaterEqual": lambda a, b: _is_positive(a - b + 1),
    "Less": lambda a, b: _is_positive(b - a),
    "LessEqual": lambda a, b: _is_positive(b - a + 1),
    "LogicalAnd": operator.mul,
    "LogicalNot": lambda a: 1 - a,
    "LogicalOr": lambda a, b: a + b - a * b,
    "Maximum": functools.partial(_extreme, np.maximum),
    "Minimum": functools.partial(_extreme, np.minimum),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "NotEqual": _differ,
    "SelectV2": lambda condition, a, b: b + (a - b) * condition,
    "Square": lambda a: a * a,
    "Sub": operator.sub,
}
_ON_FLOATS: dict[str, Callable[..., Number]] = {
    "AddV2": np.add,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
}
_REDUCTIONS = {
    "All": "LogicalAnd",
    "Any": "LogicalOr",
    "Max": "Maximum",
    "Min": "Minimum",
    "Prod": "Mul",
    "Sum": "AddV2",
}
