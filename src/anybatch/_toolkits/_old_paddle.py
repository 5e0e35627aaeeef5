"""What the toolkits take for granted of the Paddle and the NumPy that they were written for.

Each change here turns an error into the result that the toolkit used to get, and leaves alone what worked.
One that could hide a mistake applies only to calls from the toolkit's own modules.
tests/toolkits/test_old_paddle.py has a case for each.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType, SimpleNamespace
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
_QUANTIZATION = "paddle.static.quantization.post_training_quantization"


def restore_old_paddle(patches: Patches, package: str) -> None:
    old_numpy = _OldNumpy("numpy")
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == package and getattr(module, "np", None) is np:
            patches.set(module, "np", old_numpy)
    if not patches.is_first(__name__):
        return

    tensor = paddle.Tensor
    patches.set(tensor, "numpy", _scalars_take_an_index(tensor.numpy))
    patches.set(paddle, "concat", _scalars_concatenate(paddle.concat))
    for name in (f"__{short}__" for short in _OPERATORS):
        if hasattr(tensor, name):
            patches.set(tensor, name, _left_dtype_wins(getattr(tensor, name)))
    for name, kind in (("__int__", int), ("__float__", float), ("__index__", operator.index)):
        patches.set(tensor, name, _one_element_is_a_number(getattr(tensor, name), kind))
    patches.set(paddle._C_ops, "argsort", _argsort_takes_names(paddle._C_ops.argsort))
    patches.when_imported(_QUANTIZATION, partial(_calibrate_on_generators, patches))


def _called_by_toolkit() -> bool:
    """Whether the function that asks was called from a toolkit's module."""
    caller = sys._getframe(2).f_globals.get("__name__", "")
    return caller.partition(".")[0] in ("paddleseg", "ppdet")


class _OldNumpy(ModuleType):
    """What the toolkit's modules find under `np`: NumPy, with the names that 1.24, 2.0 and 2.4 removed."""

    Inf = np.inf
    float = float
    float_ = np.float64
    int = int

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    @staticmethod
    def reshape(a: Any, *args: Any, newshape: Any = None, **kwargs: Any) -> Any:
        if newshape is not None:
            args = (newshape, *args)
        return np.reshape(a, *args, **kwargs)


class _Scalar(np.ndarray[Any, Any]):
    """An array with no axes that may also be read as `array[0]`."""

    def __getitem__(self, index: Any) -> Any:
        if self.ndim == 0 and isinstance(index, int) and index == 0:
            index = ()
        return super().__getitem__(index)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A checkpoint must load without anybatch."""
        return np.asarray(self).__reduce_ex__(protocol)


def _scalars_take_an_index(numpy: Callable[..., Any]) -> Any:
    """Until Paddle 2.5, a loss had the shape [1], and was read as `loss.numpy()[0]`."""

    def to_numpy(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        array = numpy(tensor, *args, **kwargs)
        return array.view(_Scalar) if array.ndim == 0 and _called_by_toolkit() else array

    return to_numpy


def _scalars_concatenate(concat: Callable[..., Any]) -> Any:
    """Sums and single elements had the shape [1] too."""

    @wraps(concat)
    def concatenate(x: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(x, (list, tuple)) and any(map(_has_no_axes, x)) and _called_by_toolkit():
            x = [part.reshape([1]) if _has_no_axes(part) else part for part in x]
        return concat(x, *args, **kwargs)

    return concatenate


def _has_no_axes(value: Any) -> bool:
    return isinstance(value, paddle.Tensor) and value.ndim == 0


def _left_dtype_wins(method: Callable[..., Any]) -> Any:
    """Paddle 2 converted the right operand to the left one's dtype. Paddle 3 refuses, unless both are floats."""

    def apply(left: Any, right: Any) -> Any:
        try:
            return method(left, right)
        except TypeError:
            if not isinstance(right, paddle.Tensor) or right.dtype == left.dtype or not _called_by_toolkit():
                raise
        if "div" in method.__name__ and "floor" not in method.__name__ and not left.is_floating_point():
            left = left.astype("float32")
        return method(left, right.astype(left.dtype))

    return apply


def _argsort_takes_names(argsort: Callable[..., Any]) -> Any:
    """PaddleSeg 2.6's Lovasz losses call the operator as `argsort(x, "axis", 0, "descending", True)`."""

    def sort(x: Any, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], str):
            return paddle._legacy_C_ops.argsort(x, *args)
        return argsort(x, *args, **kwargs)

    return sort


def _one_element_is_a_number(convert: Callable[[Any], Any], kind: Callable[[Any], Any]) -> Any:
    """With NumPy 2.4, Paddle 3.3 cannot do `int(tensor)` for the shape [1]. Its own `flops` needs that."""

    def to_number(tensor: Any) -> Any:
        try:
            return convert(tensor)
        except TypeError:
            if any(length != 1 for length in tensor.shape):
                raise
        return kind(tensor.item())

    return to_number


def _calibrate_on_generators(patches: Patches, quantization: ModuleType) -> None:
    """The compression scripts calibrate on a generator function. Paddle 2.6 asserts that it is a loader."""
    if hasattr(quantization, "io"):
        patches.set(quantization, "io", SimpleNamespace(DataLoader=Callable))
