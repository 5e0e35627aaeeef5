"""Making a program's values, and the model's tensors beside them, behave as tensors do in an eager call.

Left alone, a value would give -1 for a ragged length, fail `isinstance(x, paddle.Tensor)`, and ignore `x.add_(y)`. An
eager tensor, such as a weight, would crash the process at its first use, because Paddle's tracer is switched off.

The code here tests `type(x)` and not `isinstance`, which asks the `__class__` that is replaced here.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import paddle

from anybatch._backends import PADDLE_HAS_SHAPE_CLASS
from anybatch._core import Array
from anybatch._exact import product, traced
from anybatch.paddle._exact import _callers, _pir
from anybatch.paddle._exact._operations import (
    ARITHMETIC,
    COMPARISONS,
    PythonOperator,
    lower_operator,
    read_index,
    write_index,
)
from anybatch.paddle._exact._pir import Value
from anybatch.paddle._exact._sizes import PirSize, SymbolicShape, eager_class, number_of
from anybatch.paddle._exact._trace import Original, PaddleTrace, replaces

_READS_VALUES = "reads a tensor's values in Python"
_METADATA = "dim dtype is_dist name ndim ndimension persistable place shape size stop_gradient trainable type"
"""The attributes of an eager tensor that need no tracer."""
_MISSING_FROM_NUMBERS = ("shape", "ndim", "dtype", "numpy", "__len__", "__iter__", "__getitem__")
"""What code asks for to tell a number from a tensor or a list."""
_GRADIENT_FLAGS = ("stop_gradient", "trainable", "requires_grad")
_BINARY_OPERATORS = (*ARITHMETIC, "matmul", "and", "or", "xor", "lshift", "rshift")
_OTHER_OPERATORS = "neg pos abs invert getitem setitem deepcopy bool int float complex"


def as_value(trace: PaddleTrace, x: object) -> Value:
    """The program's value for a tensor or an array. Anything else stays as it is."""
    if issubclass(type(x), paddle.Tensor):
        return trace.recorder.captured(x)
    if isinstance(x, np.ndarray):
        return paddle.to_tensor(x)
    return x


def overwrite(trace: PaddleTrace, target: Value, source: Value) -> Value:
    """Give `target` the elements of `source`, as an operation in place does."""
    with trace.recorder.reading():
        trace.recorder.overwrite(target, source)
    return target


@replaces(Value, "__getattribute__")
def _get_value_attribute(trace: PaddleTrace, original: Original, value: Value, name: str) -> object:
    if name == "__class__":
        return eager_class(value) if _callers.called_by_model() else type(value)
    if type(value) is PirSize:
        if name == "__array__":
            # NumPy then takes it for an object, and computes with its operators.
            raise AttributeError(name)
        if name in _MISSING_FROM_NUMBERS and _callers.called_by_model():
            raise AttributeError(f"A number has no attribute {name!r}.")
    only_tensors_have_it = type(value) is Value and not hasattr(Value, name) and hasattr(paddle.Tensor, name)
    if only_tensors_have_it and not name.startswith("__") and _callers.called_by_model():
        # An AttributeError would make `hasattr` say no.
        trace.recorder.stop(f"uses a tensor's attribute {name!r}")
    if name == "place":
        return _pir.current_place()
    if name not in ("shape", "size"):
        return original(value, name)

    with trace.recorder.reading():
        if _callers.called_by_interpolate() or not value.is_dense_tensor_type():
            return original(value, name)
        lengths = traced.shape_numbers(trace.recorder.operand(value))
    if name == "size":
        return trace.sizes.of(product(lengths))
    shape = list(map(trace.sizes.of, lengths))
    return SymbolicShape(shape) if PADDLE_HAS_SHAPE_CLASS else shape


@replaces(Value, "__setattr__")
def _set_value_attribute(
    trace: PaddleTrace, original: Original, value: Value, name: str, setting: object
) -> None:
    if name in ("data", "grad"):
        trace.recorder.stop(f"sets a tensor's {name}")
    if name in _GRADIENT_FLAGS and _callers.called_by_model():
        stops = bool(setting) if name == "stop_gradient" else not setting
        with trace.recorder.reading():
            trace.recorder.check_freezing(value, stops)
    if name == "stop_gradient":
        # The operation that made the value is read first, with the setting that it has given it.
        with trace.recorder.reading():
            if setting:
                trace.recorder.stop_gradient(value)
    original(value, name, setting)


@replaces(Value, "__len__")
def _length(trace: PaddleTrace, original: Original, value: Value) -> int:
    if not value.shape:
        raise TypeError("len() of a tensor without axes")
    return int(value.shape[0])


def _known_numbers(trace: PaddleTrace, value: Value) -> Array:
    """The formulas and numbers in a tensor that only sizes decide. Any other tensor ends the trace."""
    with trace.recorder.reading():
        operand = trace.recorder.operand(value)
    if not isinstance(operand, traced.Known):
        trace.recorder.stop(_READS_VALUES)
    return operand.numbers


@replaces(Value, "item")
def _item(trace: PaddleTrace, original: Original, value: Value, *index: int) -> object:
    return trace.sizes.of(_known_numbers(trace, value).item(*index))


@replaces(Value, "tolist")
def _to_list(trace: PaddleTrace, original: Original, value: Value) -> object:
    numbers = _known_numbers(trace, value)
    if numbers.ndim == 0:
        return value.item()
    if numbers.ndim == 1:
        return list(map(trace.sizes.of, numbers))
    return [row.tolist() for row in value]


def _convert(kind: Callable[[Any], object], trace: PaddleTrace, original: Original, value: Value) -> object:
    return kind(value.item())


replaces(Value, "__bool__")(partial(_convert, bool))
replaces(Value, "__int__", "__index__")(partial(_convert, int))
replaces(Value, "__float__")(partial(_convert, float))


@replaces(Value, "numpy", "__array__")
@replaces(paddle.Tensor, "__array__", "__index__", "__dlpack__", "__repr__", "__str__", "__format__")
def _read_values(trace: PaddleTrace, original: Original, *args: object, **kwargs: object) -> None:
    trace.recorder.stop(_READS_VALUES)


@replaces(PirSize, "__repr__", "__str__", "__format__")
def _format_size(trace: PaddleTrace, original: Original, size: PirSize, *format_spec: str) -> str:
    return format(trace.sizes.plain(size.formula), *format_spec)


def _apply_operator(
    operator: PythonOperator,
    is_reflected: bool,
    trace: PaddleTrace,
    original: Original,
    value: Value,
    other: object,
) -> Value:
    other_side = as_value(trace, other)
    if number_of(other_side) is None and not issubclass(type(other_side), Value):
        return original(value, other)
    sides = [other_side, value] if is_reflected else [value, other_side]
    tensors = [side for side in sides if number_of(side) is None]

    def lower(builder: traced.Builder) -> traced.Operand:
        left, right = [_as_argument(trace, side) for side in sides]
        return lower_operator(builder, operator, left, right)

    return trace.recorder.computed(operator.name, lower, tensors)


for _name, _operator in (ARITHMETIC | COMPARISONS).items():
    replaces(Value, f"__{_name}__")(partial(_apply_operator, _operator, False))
for _name, _operator in ARITHMETIC.items():
    replaces(Value, f"__r{_name}__")(partial(_apply_operator, _operator, True))


def _as_argument(trace: PaddleTrace, item: object) -> Any:
    """An operand for a value, and a formula for a size."""
    if isinstance(item, slice):
        return slice(*[_as_argument(trace, part) for part in (item.start, item.stop, item.step)])
    number = number_of(item)
    if number is not None:
        return number
    if isinstance(item, Value):
        return trace.recorder.operand(item)
    return item


@replaces(Value, "__matmul__", "__rmatmul__")
def _matmul(trace: PaddleTrace, original: Original, value: Value, other: object) -> Value:
    return original(value, as_value(trace, other))


def _index_entries(trace: PaddleTrace, index: object) -> list[Value]:
    given = index if isinstance(index, tuple) else [index]
    entries = []
    for entry in given:
        if isinstance(entry, (list, tuple, range)):
            entry = paddle.to_tensor(list(entry))
        entries.append(as_value(trace, entry))
    return entries


@replaces(Value, "__getitem__")
def _get_item(trace: PaddleTrace, original: Original, value: Value, index: object) -> Value:
    if type(value) is PirSize:
        raise TypeError("A size is not subscriptable.")
    entries = _index_entries(trace, index)

    def lower(builder: traced.Builder) -> traced.Operand:
        x = trace.recorder.operand(value)
        return read_index(builder, x, [_as_argument(trace, entry) for entry in entries])

    makes_a_copy = any(type(entry) is Value and entry.ndim for entry in entries)
    return trace.recorder.computed("indexing", lower, [value], view_of=None if makes_a_copy else value)


@replaces(Value, "__setitem__")
def _set_item(trace: PaddleTrace, original: Original, value: Value, index: object, source: object) -> None:
    entries = _index_entries(trace, index)
    if isinstance(source, (list, tuple)):
        source = np.array(source)
    source = as_value(trace, source)

    def lower(builder: traced.Builder) -> traced.Operand:
        arguments = [_as_argument(trace, entry) for entry in entries]
        written = _as_argument(trace, source)
        return write_index(builder, trace.recorder.operand(value), arguments, written)

    tensors = [value, source] if type(source) is Value else [value]
    overwrite(trace, value, trace.recorder.computed("assignment to an index", lower, tensors))


@replaces(Value, "view")
def _view(trace: PaddleTrace, original: Original, value: Value, *lengths: object) -> Value:
    """It is called as `x.view(2, 3)`, `x.view([2, 3])` or `x.view(dtype)`."""
    shape: object = lengths
    if len(lengths) == 1 and number_of(lengths[0]) is None:
        shape = lengths[0]
    if not isinstance(shape, (list, tuple)):
        trace.recorder.stop("views a tensor as another type")
    return value.reshape(list(shape))


@replaces(Value, "view_as")
def _view_as(trace: PaddleTrace, original: Original, value: Value, other: Value) -> Value:
    return value.reshape(other.shape)


@replaces(Value, "fill_", "zero_")
def _fill(trace: PaddleTrace, original: Original, target: Value, value: float = 0) -> Value:
    target[...] = value
    return target


@replaces(paddle.Tensor, "__getattribute__")
def _get_tensor_attribute(trace: PaddleTrace, original: Original, tensor: paddle.Tensor, name: str) -> object:
    if name in _METADATA.split() or name.startswith("__") or not hasattr(paddle.Tensor, name):
        return original(tensor, name)
    return getattr(trace.recorder.captured(tensor), name)


@replaces(paddle.Tensor, "__setattr__")
def _set_tensor_attribute(
    trace: PaddleTrace, original: Original, tensor: paddle.Tensor, name: str, setting: object
) -> None:
    changes_a_flag = name in _GRADIENT_FLAGS and getattr(tensor, name) != setting
    if changes_a_flag or name in ("data", "grad"):
        trace.recorder.stop(f"sets {name} of one of the model's tensors")
    original(tensor, name, setting)


def _tensor_operator(
    name: str, trace: PaddleTrace, original: Original, tensor: paddle.Tensor, *args: object
) -> object:
    return getattr(trace.recorder.captured(tensor), name)(*args)


_REFLECTED_OPERATORS = [f"r{name}" for name in _BINARY_OPERATORS]
for _name in (*_BINARY_OPERATORS, *_REFLECTED_OPERATORS, *COMPARISONS, *_OTHER_OPERATORS.split()):
    replaces(paddle.Tensor, f"__{_name}__")(partial(_tensor_operator, f"__{_name}__"))
