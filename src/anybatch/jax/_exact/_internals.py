"""The private interfaces of JAX that the reader uses. tests/jax_exact/test_internals.py tests each."""

import os
from types import FrameType
from typing import Any

import jax
from jax._src import dtypes
from jax.extend.core import Jaxpr

SymbolicDimension: Any = type(jax.export.symbolic_shape("n")[0])
"""JAX's own class for an unknown length. Keras recognises lengths by it."""

_FRAMES_UP_TO_PMEAN = 12


def is_jaxs_own(jaxpr: Jaxpr) -> bool:
    """Whether a jaxpr is the trace of a function in JAX itself."""
    return str(jaxpr.debug_info.func_filename).startswith(os.path.dirname(jax.__file__) + os.sep)


def register_dimension(dimension: type) -> None:
    """Let instances of a subclass of that stand where a Python int may, as in `x / x.shape[1]`."""
    dtypes.register_weak_scalar_type(dimension)
    dtypes.python_scalar_types.add(dimension)
    dtypes.python_scalar_types_to_dtypes[dimension] = dtypes.python_scalar_types_to_dtypes[int]


def counts_windows(frame: FrameType) -> bool:
    """Whether this is where JAX clamps the length of a convolution's or a pooling's result at zero."""
    while frame.f_code.co_name in ("max_dim", "min_dim") and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code.co_name in ("stride_dim", "dilate_dim")


def reads_padding_amounts(frame: FrameType) -> bool:
    """Whether this is where `conv_general_dilated` turns explicit amounts of padding into ints."""
    if frame.f_code.co_name == "<genexpr>" and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code.co_name == "conv_general_dilated"


def counts_for_a_mean(frame: FrameType | None) -> bool:
    """Whether this is where `lax.pmean` turns the length of a mapped axis into the int that it divides by."""
    names: list[str] = []
    while frame is not None and len(names) < _FRAMES_UP_TO_PMEAN:
        names.append(frame.f_code.co_name)
        frame = frame.f_back
    return names[0] == "_const" and {"pmean", "_axis_size"} <= set(names)


def checks_an_index(frame: FrameType) -> bool:
    """Whether this is where `x[index]` asks if an index is an int. It takes no symbolic length otherwise."""
    return frame.f_code.co_name == "_is_integer_index"
