"""Making a program's values, and the model's tensors beside them, behave as tensors do in a plain call.

Left alone, a value would give -1 for a ragged length, fail `isinstance(x, paddle.Tensor)`, and ignore `x.add_(y)`. An
eager tensor would crash the process at its first use, since no tracer is there.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import paddle

from anybatch._backends import PADDLE_HAS_SHAPE_CLASS
from anybatch._exact import is_real, product, traced
from anybatch.paddle._exact import _callers, _pir
from anybatch.paddle._exact._operations import (
    ARITHMETIC,
    COMPARISONS,
    Operator,
    operate,
    read_index,
    write_index,
)
from anybatch.paddle._exact._pir import Value
from anybatch.paddle._exact._sizes import Shape, Size, number_of
from anybatch.paddle._exact._trace import Trace, replaces

Original = Callable[..., Any]

_READS_VALUES = "reads a tensor's values in Python"
_DESCRIBING = (
    "dim dtype is_dist name ndim ndimension persistable place shape size stop_gradient trainable type"
)
"""The attributes of an eager tensor that need no tracer."""
_NOT_OF_NUMBERS = ("shape", "ndim", "dtype", "numpy", "__len__", "__iter__", "__getitem__")
"""What code asks for to tell a number from a tensor or a list."""
_FREEZING = ("stop_gradient", "trainable", "requires_grad")
_BINARY = (*ARITHMETIC, "matmul", "and", "or", "xor", "lshift", "rshift")
_OTHER_OPERATORS = "neg pos abs invert getitem setitem deepcopy bool int float complex"


def as_value(trace: Trace, x: Any) -> Any:
    """A value for a tensor or an array. Anything else stays as it is."""
    if issubclass(type(x), paddle.Tensor):
        return trace.recorder.captured(x)
    return paddle.to_tensor(x) if isinstance(x, np.ndarray) else x


@replaces(Value, "__getattribute__")
def _value_attribute(trace: Trace, original: Original, value: Any, name: str) -> Any:
    if name == "__class__":
        return _class(value) if _callers.is_the_model() else type(value)
    if name == "__array__" and type(value) is Size:
        # NumPy then takes it for an object, and computes with its operators.
        raise AttributeError(name)
    if type(value) is Size and name in _NOT_OF_NUMBERS and _callers.is_the_model():
        raise AttributeError(f"A number has no attribute {name!r}.")
    is_lacking = type(value) is Value and not hasattr(Value, name) and hasattr(paddle.Tensor, name)
    if is_lacking and not name.startswith("__") and _callers.is_the_model():
        # An AttributeError would make `hasattr` say no.
        trace.recorder.stop(f"uses a tensor's attribute {name!r}")
    if name == "place":
        return _pir.current_place()
    if name not in ("shape", "size"):
        return original(value, name)
    with trace.recorder.reading():
        if _callers.needs_no_sizes() or not value.is_dense_tensor_type():
            return original(value, name)
        lengths = traced.shape_numbers(trace.recorder.operand(value))
    if name == "size":
        return trace.sizes.of(product(lengths))
    return (Shape if PADDLE_HAS_SHAPE_CLASS else list)(map(trace.sizes.of, lengths))


def _class(value: Any) -> Any:
    """`isinstance` believes this."""
    if type(value) is Size:
        return float if is_real(value.formula) else int
    return paddle.Tensor


@replaces(Value, "__setattr__")
def _set_attribute(trace: Trace, original: Original, value: Any, name: str, setting: Any) -> None:
    if name in ("data", "grad"):
        trace.recorder.stop(f"sets a tensor's {name}")
    if name in _FREEZING and _callers.is_the_model():
        with trace.recorder.reading():
            trace.recorder.check_freezing(value, bool(setting) == (name == "stop_gradient"))
    if name == "stop_gradient":
        # The operation that made the value is read first, with the setting that it has given it.
        with trace.recorder.reading():
            if setting:
                trace.recorder.stop_gradient(value)
    original(value, name, setting)


@replaces(paddle.Tensor, "__setattr__")
def _set_tensor_attribute(trace: Trace, original: Original, tensor: Any, name: str, setting: Any) -> None:
    if name in ("data", "grad") or (name in _FREEZING and getattr(tensor, name) != setting):
        trace.recorder.stop(f"sets {name} of one of the model's tensors")
    original(tensor, name, setting)


@replaces(Value, "__len__")
def _length(trace: Trace, original: Original, value: Any) -> int:
    if not value.shape:
        raise TypeError("len() of a tensor without axes")
    return int(value.shape[0])


def _numbers(trace: Trace, value: Any) -> Any:
    """The formulas and numbers in a tensor that only sizes decide."""
    with trace.recorder.reading():
        operand = trace.recorder.operand(value)
    if not isinstance(operand, traced.Known):
        trace.recorder.stop(_READS_VALUES)
    return operand.numbers


@replaces(Value, "item")
def _item(trace: Trace, original: Original, value: Any, *index: int) -> Any:
    return trace.sizes.of(_numbers(trace, value).item(*index))


@replaces(Value, "tolist")
def _as_list(trace: Trace, original: Original, value: Any) -> Any:
    numbers = _numbers(trace, value)
    if numbers.ndim > 1:
        return [row.tolist() for row in value]
    return list(map(trace.sizes.of, numbers)) if numbers.ndim else value.item()


for _kind in (bool, int, float):
    replaces(Value, f"__{_kind.__name__}__")(lambda trace, original, value, kind=_kind: kind(value.item()))
replaces(Value, "__index__")(lambda trace, original, value: int(value.item()))


@replaces(Value, "numpy", "__array__")
@replaces(paddle.Tensor, "__array__", "__index__", "__dlpack__", "__repr__", "__str__", "__format__")
def _reads_values(trace: Trace, original: Original, *args: Any, **kwargs: Any) -> None:
    trace.recorder.stop(_READS_VALUES)


@replaces(Size, "__repr__", "__str__", "__format__")
def _spell_size(trace: Trace, original: Original, size: Size, *format_spec: str) -> str:
    return format(trace.sizes.plain(size.formula), *format_spec)


def _operator(
    how: Operator, is_reflected: bool, trace: Trace, original: Original, value: Any, other: Any
) -> Any:
    sides = [value, as_value(trace, other)]
    if number_of(sides[1]) is None and not issubclass(type(sides[1]), Value):
        return original(value, other)
    if is_reflected:
        sides.reverse()
    tensors = [side for side in sides if number_of(side) is None]

    def compute(builder: traced.Builder) -> traced.Operand:
        return operate(builder, how, *[_as_argument(trace, side) for side in sides])

    return trace.recorder.computed(how.name, compute, tensors)


def _as_argument(trace: Trace, item: Any) -> Any:
    """An operand for a value, and a formula for a size."""
    if isinstance(item, slice):
        return slice(*[_as_argument(trace, part) for part in (item.start, item.stop, item.step)])
    if number_of(item) is not None:
        return number_of(item)
    return trace.recorder.operand(item) if isinstance(item, Value) else item


for _name, _how in (ARITHMETIC | COMPARISONS).items():
    replaces(Value, f"__{_name}__")(partial(_operator, _how, False))
for _name, _how in ARITHMETIC.items():
    replaces(Value, f"__r{_name}__")(partial(_operator, _how, True))


@replaces(Value, "__matmul__", "__rmatmul__")
def _product(trace: Trace, original: Original, value: Any, other: Any) -> Any:
    return original(value, as_value(trace, other))


def _entries(trace: Trace, index: Any) -> list[Any]:
    entries = []
    for entry in index if isinstance(index, tuple) else [index]:
        if isinstance(entry, (list, tuple, range)):
            entry = paddle.to_tensor(list(entry))
        entries.append(as_value(trace, entry))
    return entries


@replaces(Value, "__getitem__")
def _get_item(trace: Trace, original: Original, value: Any, index: Any) -> Any:
    if type(value) is Size:
        raise TypeError("A size is not subscriptable.")
    entries = _entries(trace, index)

    def compute(builder: traced.Builder) -> traced.Operand:
        return read_index(
            builder, trace.recorder.operand(value), [_as_argument(trace, own) for own in entries]
        )

    is_view = not any(type(entry) is Value and entry.ndim for entry in entries)
    return trace.recorder.computed("indexing", compute, [value], view_of=value if is_view else None)


@replaces(Value, "__setitem__")
def _set_item(trace: Trace, original: Original, value: Any, index: Any, source: Any) -> None:
    entries = _entries(trace, index)
    source = as_value(trace, np.array(source) if isinstance(source, (list, tuple)) else source)

    def compute(builder: traced.Builder) -> traced.Operand:
        *own, written = [_as_argument(trace, item) for item in (*entries, source)]
        return write_index(builder, trace.recorder.operand(value), own, written)

    tensors = [value, source] if type(source) is Value else [value]
    overwrite(trace, value, trace.recorder.computed("assignment to an index", compute, tensors))


def overwrite(trace: Trace, target: Any, source: Any) -> Any:
    with trace.recorder.reading():
        trace.recorder.overwrite(target, source)
    return target


@replaces(Value, "view")
def _view(trace: Trace, original: Original, value: Any, *shape: Any) -> Any:
    if len(shape) == 1 and number_of(shape[0]) is None:
        (shape,) = shape
    if not isinstance(shape, (list, tuple)):
        trace.recorder.stop("views a tensor as another type")
    return value.reshape(list(shape))


@replaces(Value, "view_as")
def _view_as(trace: Trace, original: Original, value: Any, other: Any) -> Any:
    return value.reshape(other.shape)


@replaces(Value, "fill_", "zero_")
def _fill(trace: Trace, original: Original, target: Any, value: float = 0) -> Any:
    target[...] = value
    return target


@replaces(paddle.Tensor, "__getattribute__")
def _tensor_attribute(trace: Trace, original: Original, tensor: Any, name: str) -> Any:
    if name in _DESCRIBING.split() or name.startswith("__") or not hasattr(paddle.Tensor, name):
        return original(tensor, name)
    return getattr(trace.recorder.captured(tensor), name)


def _tensor_operator(name: str, trace: Trace, original: Original, tensor: Any, *args: Any) -> Any:
    return getattr(trace.recorder.captured(tensor), name)(*args)


for _name in (*_BINARY, *[f"r{name}" for name in _BINARY], *COMPARISONS, *_OTHER_OPERATORS.split()):
    replaces(paddle.Tensor, f"__{_name}__")(partial(_tensor_operator, f"__{_name}__"))
