"""Replacements for the functions that would behave differently in a program than in an eager call."""

import sys
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import paddle

from anybatch._exact import is_float_size, traced
from anybatch.paddle._exact import _callers, _impure, _pir
from anybatch.paddle._exact._operations import PirOperation, lower_operation
from anybatch.paddle._exact._pir import Value
from anybatch.paddle._exact._sizes import PirSize, number_of
from anybatch.paddle._exact._tensor_methods import as_value, overwrite
from anybatch.paddle._exact._trace import Original, PaddleTrace, replaces

_DRAWS = "draws random numbers in Python or NumPy"


@replaces(*_pir.IN_PLACE_LOOKUP)
def _in_place_function(trace: PaddleTrace, original: Original, name: str) -> Callable[..., Value]:
    module, _, function = name.rpartition(".")

    def run(*args: object, **kwargs: object) -> Value:
        if not args:
            trace.recorder.stop(f"calls {function}_ with keywords alone")
        result = getattr(sys.modules[module], function)(*args, **kwargs)
        return overwrite(trace, as_value(trace, args[0]), result)

    return run


@replaces(*_pir.VIEW_TEST)
def _may_be_a_view(trace: PaddleTrace, original: Original, value: Value) -> bool:
    """The recorder tracks views itself."""
    return False


@replaces(*_pir.CONVERSION)
def _parameter_as_value(trace: PaddleTrace, original: Original, tensor: paddle.Tensor) -> Value:
    return as_value(trace, tensor)


@replaces(paddle, "in_dynamic_mode")
@replaces(paddle.framework, "in_dynamic_mode")
def _in_dynamic_mode(trace: PaddleTrace, original: Original) -> bool:
    return _callers.called_by_model()


@replaces(paddle, "is_tensor")
def _is_tensor(trace: PaddleTrace, original: Original, *args: object, **kwargs: object) -> bool:
    is_size = PirSize in map(type, [*args, *kwargs.values()])
    if is_size and _callers.called_by_model():
        return False
    return bool(original(*args, **kwargs))


@replaces(*_pir.NEW_TENSOR)
def _to_tensor(
    trace: PaddleTrace, original: Original, data: object, dtype: object = None, stop_gradient: bool = True
) -> Value:
    items = data if isinstance(data, (list, tuple)) else [data]
    numbers = list(map(number_of, items))
    if PirSize in map(type, items) and None not in numbers:
        inferred_dtype = paddle.float32 if any(map(is_float_size, numbers)) else paddle.int64
        content = numbers if items is data else numbers[0]
        data = trace.recorder.value(traced.Known(content, inferred_dtype))
    elif issubclass(type(data), (Value, paddle.Tensor)):
        data = paddle.assign(as_value(trace, data)).detach()
    return original(data, dtype, stop_gradient)


@replaces(*_pir.NUMBERS_AS_VALUES)
def _numbers_as_scalars(
    trace: PaddleTrace, original: Original, numbers: Sequence[object], dtype: object = "int32"
) -> list[Value]:
    return [value.reshape([]) if value.ndim else value for value in original(numbers, dtype)]


@replaces(*_pir.BROADCAST_SHAPE)
def _broadcast_shape(
    trace: PaddleTrace, original: Original, first: Sequence[object], second: Sequence[object]
) -> list[object]:
    shape = []
    for one, other in zip_longest(reversed(first), reversed(second), fillvalue=1):
        if one is other or other == 1:
            shape.append(one)
        elif one == 1 or one == other:
            shape.append(other)
        else:
            raise ValueError("The shapes do not broadcast.")
    return shape[::-1]


@replaces(_pir.kernels, "pixel_unshuffle")
def _pixel_unshuffle(trace: PaddleTrace, original: Original, x: Value, factor: int, layout: str) -> Value:
    """Paddle cannot infer its result from an unknown length."""
    x = as_value(trace, x)

    def lower(builder: traced.Builder) -> Any:
        arguments = {"x": trace.recorder.operand(x), "downscale_factor": factor, "data_format": layout}
        return lower_operation(builder, PirOperation("pixel_unshuffle", arguments, []))[0]

    return trace.recorder.computed("pixel_unshuffle", lower, [x])


def _refusal(reason: str) -> Callable[..., None]:
    """A replacement that ends the trace, because the model does this."""

    def refuse(trace: PaddleTrace, original: Original, /, *args: object, **kwargs: object) -> None:
        trace.recorder.stop(reason)

    return refuse


def _refusal_for_the_model(reason: str) -> Callable[..., object]:
    """The same, for a function that Python's own modules also call while a trace runs."""

    def refuse(trace: PaddleTrace, original: Original, /, *args: object, **kwargs: object) -> object:
        if _callers.model_may_use_result():
            trace.recorder.stop(reason)
        return original(*args, **kwargs)

    return refuse


replaces(paddle.static, "gradients")(_refusal("calls paddle.grad"))
replaces(paddle.Tensor, "__init__")(_refusal("calls paddle.Tensor()"))
replaces(paddle, "seed", "set_rng_state")(_refusal("seeds Paddle's random numbers"))
for _module, _name in _impure.RANDOM_FUNCTIONS:
    replaces(_module, _name)(_refusal(_DRAWS))
for _module, _name in _impure.CLOCK_FUNCTIONS:
    replaces(_module, _name)(_refusal_for_the_model("reads the clock"))
for _owner, _name in _impure.FILE_FUNCTIONS:
    replaces(_owner, _name)(_refusal_for_the_model("uses a file"))


def _apply_py_layer(trace: Any, original: Original, kind: type, /, *args: object, **kwargs: object) -> None:
    trace.recorder.stop(f"calls the PyLayer {kind.__name__}")


replaces(paddle.autograd.PyLayer, "apply")(classmethod(_apply_py_layer))


@replaces(*_impure.NEW_NUMPY_GENERATOR)
def _new_generator(trace: PaddleTrace, original: Original, seed: object = None) -> object:
    if seed is None:
        trace.recorder.stop(_DRAWS)
    return original(seed)


@replaces(*_impure.PYTHON_SEEDING)
def _seed_generator(
    trace: PaddleTrace, original: Original, generator: object, a: object = None, version: int = 2
) -> None:
    if a is None:
        trace.recorder.stop(_DRAWS)
    original(generator, a, version)
