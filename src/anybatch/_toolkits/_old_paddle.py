"""What the toolkits take for granted of the Paddle and the NumPy that they were written for.

Each change here turns an error into the result that the toolkit used to get. What worked is left alone, and
so is every caller but the toolkit's own modules. tests/toolkits/test_old_paddle.py has a case for each.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import paddle

from anybatch._patching import Patches

_OPERATORS = (
    "add",
    "sub",
    "mul",
    "truediv",
    "div",
    "floordiv",
    "mod",
    "pow",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
)
_NUMPY_ALIASES = {"bool": bool, "float": float, "int": int, "object": object}


def restore_old_paddle(patches: Patches, package: str) -> None:
    def called_by_toolkit() -> bool:
        caller = sys._getframe(2).f_globals.get("__name__", "")
        return bool(caller.partition(".")[0] == package)

    tensor = paddle.Tensor
    patches.set(tensor, "numpy", _scalars_take_an_index(tensor.numpy, called_by_toolkit))
    patches.set(paddle, "concat", _scalars_concatenate(paddle.concat, called_by_toolkit))
    for name in (f"__{operator}__" for operator in _OPERATORS):
        if hasattr(tensor, name):
            patches.set(tensor, name, _left_dtype_wins(getattr(tensor, name), called_by_toolkit))
    for name, kind in (("__int__", int), ("__float__", float), ("__index__", int)):
        patches.set(tensor, name, _one_element_is_a_number(getattr(tensor, name), kind))
    for name, kind in _NUMPY_ALIASES.items():
        if name not in vars(np):
            # NumPy 1.24 removed these.
            patches.set(np, name, kind)


class _Scalar(np.ndarray[Any, Any]):
    """An array with no axes that may also be read as `array[0]`."""

    def __getitem__(self, index: Any) -> Any:
        if self.ndim == 0 and isinstance(index, int) and index == 0:
            index = ()
        return super().__getitem__(index)


def _scalars_take_an_index(numpy: Callable[..., Any], called_by_toolkit: Callable[[], bool]) -> Any:
    """Until Paddle 2.5, a loss had the shape [1], and was read as `loss.numpy()[0]`."""

    def to_numpy(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        array = numpy(tensor, *args, **kwargs)
        return array.view(_Scalar) if array.ndim == 0 and called_by_toolkit() else array

    return to_numpy


def _scalars_concatenate(concat: Callable[..., Any], called_by_toolkit: Callable[[], bool]) -> Any:
    """Sums and single elements had the shape [1] too."""

    @wraps(concat)
    def concatenate(x: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(x, (list, tuple)) and any(map(_has_no_axes, x)) and called_by_toolkit():
            x = [part.reshape([1]) if _has_no_axes(part) else part for part in x]
        return concat(x, *args, **kwargs)

    return concatenate


def _has_no_axes(value: Any) -> bool:
    return isinstance(value, paddle.Tensor) and value.ndim == 0


def _left_dtype_wins(operator: Callable[..., Any], called_by_toolkit: Callable[[], bool]) -> Any:
    """Paddle 2 converted the right operand to the left one's dtype. Paddle 3 refuses, unless both are floats."""

    def apply(left: Any, right: Any) -> Any:
        try:
            return operator(left, right)
        except TypeError:
            if not isinstance(right, paddle.Tensor) or right.dtype == left.dtype or not called_by_toolkit():
                raise
        if "div" in operator.__name__ and "floor" not in operator.__name__ and not left.is_floating_point():
            left = left.astype("float32")
        return operator(left, right.astype(left.dtype))

    return apply


def _one_element_is_a_number(convert: Callable[[Any], Any], kind: type) -> Any:
    """With NumPy 2.4, Paddle 3.3 cannot do `int(tensor)` for the shape [1]. Its own `flops` needs that."""

    def to_number(tensor: Any) -> Any:
        try:
            return convert(tensor)
        except TypeError:
            if any(length != 1 for length in tensor.shape):
                raise
        return kind(tensor.item())

    return to_number
