"""Those of Paddle's functions that would do otherwise in a program than in a plain call."""

import sys
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import paddle

from anybatch._exact import is_real, traced
from anybatch.paddle._exact import _callers, _draws, _pir
from anybatch.paddle._exact._operations import Operation, read
from anybatch.paddle._exact._sizes import Size, number_of
from anybatch.paddle._exact._stand_ins import Original, as_value, overwrite
from anybatch.paddle._exact._trace import Trace, replaces


@replaces(*_pir.IN_PLACE_LOOKUP)
def _in_place(trace: Trace, original: Original, name: str) -> Any:
    module, _, function = name.rpartition(".")

    def run(*args: Any, **kwargs: Any) -> Any:
        if not args:
            trace.recorder.stop(f"calls {function}_ with keywords alone")
        result = getattr(sys.modules[module], function)(*args, **kwargs)
        return overwrite(trace, as_value(trace, args[0]), result)

    return run


replaces(*_pir.VIEW_TEST)(lambda trace, original, value: False)
replaces(*_pir.CONVERSION)(lambda trace, original, tensor: as_value(trace, tensor))


@replaces(paddle, "in_dynamic_mode")
@replaces(paddle.framework, "in_dynamic_mode")
def _is_eager(trace: Trace, original: Original) -> bool:
    return _callers.is_the_model()


@replaces(paddle, "is_tensor")
def _is_tensor(trace: Trace, original: Original, *args: Any, **kwargs: Any) -> bool:
    is_size = Size in map(type, [*args, *kwargs.values()])
    return not (is_size and _callers.is_the_model()) and bool(original(*args, **kwargs))


@replaces(paddle.static, "gradients")
def _gradients(trace: Trace, original: Original, *args: Any, **kwargs: Any) -> None:
    trace.recorder.stop("calls paddle.grad")


@replaces(*_pir.NEW_TENSOR)
def _to_tensor(
    trace: Trace, original: Original, data: Any, dtype: Any = None, stop_gradient: bool = True
) -> Any:
    items = data if isinstance(data, (list, tuple)) else [data]
    numbers = list(map(number_of, items))
    if Size in map(type, items) and None not in numbers:
        own = paddle.float32 if any(map(is_real, numbers)) else paddle.int64
        data = trace.recorder.value(traced.Known(numbers if items is data else numbers[0], own))
    elif issubclass(type(data), (_pir.Value, paddle.Tensor)):
        data = paddle.assign(as_value(trace, data)).detach()
    return original(data, dtype, stop_gradient)


@replaces(*_pir.NUMBERS_AS_VALUES)
def _as_values(trace: Trace, original: Original, numbers: Sequence[Any], dtype: Any = "int32") -> list[Any]:
    return [value.reshape([]) if value.ndim else value for value in original(numbers, dtype)]


@replaces(*_pir.BROADCAST_SHAPE)
def _broadcast_shape(
    trace: Trace, original: Original, first: Sequence[Any], second: Sequence[Any]
) -> list[Any]:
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
def _pixel_unshuffle(trace: Trace, original: Original, x: Any, factor: int, layout: str) -> Any:
    """Paddle cannot infer its result from an unknown length."""
    x = as_value(trace, x)

    def compute(builder: traced.Builder) -> Any:
        arguments = {"x": trace.recorder.operand(x), "downscale_factor": factor, "data_format": layout}
        return read(builder, Operation("pixel_unshuffle", arguments, []))[0]

    return trace.recorder.computed("pixel_unshuffle", compute, [x])


@replaces(paddle.Tensor, "__init__")
def _new_tensor(trace: Trace, original: Original, *args: Any, **kwargs: Any) -> None:
    trace.recorder.stop("calls paddle.Tensor()")


def _own_gradient(trace: Trace, original: Original, kind: type, /, *args: Any, **kwargs: Any) -> None:
    trace.recorder.stop(f"calls the PyLayer {kind.__name__}")


replaces(paddle.autograd.PyLayer, "apply")(classmethod(_own_gradient))  # type: ignore[arg-type]


def _draw(trace: Trace, original: Original, *args: Any, **kwargs: Any) -> None:
    trace.recorder.stop("draws random numbers in Python or NumPy")


for _module, _name in _draws.FUNCTIONS:
    replaces(_module, _name)(_draw)


@replaces(*_draws.NEW_NUMPY_GENERATOR)
def _new_generator(trace: Trace, original: Original, seed: Any = None) -> Any:
    if seed is None:
        _draw(trace, original)
    return original(seed)


@replaces(*_draws.PYTHON_SEEDING)
def _seed_generator(
    trace: Trace, original: Original, generator: Any, a: Any = None, version: int = 2
) -> None:
    if a is None:
        _draw(trace, original)
    original(generator, a, version)


@replaces(paddle, "seed", "set_rng_state")
def _seed(trace: Trace, original: Original, *args: Any, **kwargs: Any) -> None:
    trace.recorder.stop("seeds Paddle's random numbers")
