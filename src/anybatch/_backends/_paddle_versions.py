"""What differs between Paddle 2.6 and 3.x. No other module asks which of them it runs on.

tests/paddle runs on the oldest and on the newest release that we support.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np
import paddle
from paddle.base import core

from anybatch._core import Array

_VERSION = tuple(int(part) for part in paddle.__version__.split(".")[:2])

# What the loader's queue carries. Paddle 3.0 renamed both.
DenseTensor = getattr(core, "DenseTensor", None) or core.LoDTensor
DenseTensorArray = getattr(core, "DenseTensorArray", None) or core.LoDTensorArray

# `exact` reads a model's operations in Paddle's intermediate representation, which Paddle 3.0 made the default.
PADDLE_HAS_PIR = _VERSION >= (3, 0)

# Paddle 3.3 multiplies a length by a scale factor in float64.
PADDLE_SCALES_IN_FLOAT64 = _VERSION >= (3, 3)

# Paddle 3.3 gives shapes a class that equals both lists and tuples.
PADDLE_HAS_SHAPE_CLASS = _VERSION >= (3, 3)

HAS_FLOAT8 = hasattr(paddle, "float8_e4m3fn")

# Paddle 3.2 gave `device=` to the functions that make tensors, along with `new_empty`.
_TAKES_DEVICE = hasattr(paddle.Tensor, "new_empty")


def host_array(tensor: paddle.Tensor) -> Array:
    """A CPU tensor that has elements, in NumPy: a view, or in Paddle 2.6 a copy."""
    if hasattr(tensor, "__dlpack__"):
        return np.from_dlpack(tensor if tensor.stop_gradient else tensor.detach())
    return np.asarray(tensor.numpy())


def refuses_empty(tensor: paddle.Tensor) -> bool:
    """Whether the tensor has no elements, on a Paddle where most operations then raise."""
    return _VERSION < (3, 3) and 0 in tensor.shape


def same_place(one: paddle.Tensor, other: paddle.Tensor) -> bool:
    """Whether two tensors are on one device. In Paddle 2.6, `==` on their places compares identities."""
    return str(one.place) == str(other.place)


def create_paddle_tensor(
    function: Callable[..., paddle.Tensor], *arguments: object, dtype: str, like: paddle.Tensor
) -> paddle.Tensor:
    """Call a function such as `paddle.empty`, for a tensor on the device of `like`."""
    if _TAKES_DEVICE:
        return function(*arguments, dtype=dtype, device=like.place)
    tensor = function(*arguments, dtype=dtype)
    if same_place(tensor, like):
        return tensor
    return paddle.to_tensor(tensor, place=like.place)


@cache
def max_shares_gradient() -> bool:
    """Whether equal maxima share the gradient of `max`, as they do that of `amax`. In Paddle 3.0 each gets it all."""
    with paddle.enable_grad():
        x = paddle.to_tensor([1.0, 1.0], stop_gradient=False)
        return bool(paddle.grad(paddle._C_ops.max(x, [0], False), x)[0][0] < 1)


def in_auto_data_parallel_mode() -> bool:
    """Whether `enable_auto_dp` has been called, on a Paddle that has it."""
    module = getattr(paddle.distributed.auto_parallel, "auto_dp_utils", None)
    return module is not None and bool(module.in_auto_dp_mode())
