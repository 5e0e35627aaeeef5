"""What the toolkits take for granted of the Paddle and the NumPy that they were written for.

    the toolkit's code                                                    fails on
    `loss.numpy()[0]`, `concat` of scalars, the Lovasz losses' `argsort`  Paddle 2.6 and 3
    post-training quantisation on a generator function                    Paddle 2.6
    a float tensor times an integer one                                   Paddle 3
    `int` of a tensor with one element, as in `paddle.flops`              NumPy 2.4
    `np.int`, `np.float`, `np.float_`, `np.Inf`, `newshape=`              NumPy 1.24, 2.0 and 2.4

Each change here turns an error into the result that the toolkit used to get, and leaves alone what worked. One that
could hide a mistake applies only to calls from the toolkit's own modules. tests/toolkits/test_old_paddle.py has a case
for each. The toolkits' `_install` modules have two more, for `one_hot` and for the VOC metric.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType, SimpleNamespace
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
import paddle

from anybatch._patching import Patcher

_Function: TypeAlias = Callable[..., Any]

_OPERATORS = "add sub mul truediv div floordiv mod pow eq ne lt le gt ge"
_QUANTIZATION = "paddle.static.quantization.post_training_quantization"


def restore_old_paddle(patcher: Patcher, package: str) -> None:
    old_numpy = _OldNumpy("numpy")
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == package and getattr(module, "np", None) is np:
            patcher.set(module, "np", old_numpy)
    if not patcher.is_first(__name__):
        return

    tensor = paddle.Tensor
    patcher.set(tensor, "numpy", _scalars_take_an_index(tensor.numpy))
    patcher.set(paddle, "concat", _scalars_concatenate(paddle.concat))
    for short_name in _OPERATORS.split():
        name = f"__{short_name}__"
        if hasattr(tensor, name):
            patcher.set(tensor, name, _left_dtype_wins(getattr(tensor, name)))
    for name, kind in (("__int__", int), ("__float__", float), ("__index__", operator.index)):
        patcher.set(tensor, name, _one_element_is_a_number(getattr(tensor, name), kind))
    patcher.set(paddle._C_ops, "argsort", _argsort_takes_names(paddle._C_ops.argsort))
    patcher.when_imported(_QUANTIZATION, partial(_calibrate_on_generators, patcher))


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

    def __getattr__(self, name: str) -> object:
        return getattr(np, name)

    @staticmethod
    def reshape(a: Any, *args: Any, newshape: object = None, **kwargs: Any) -> object:
        if newshape is not None:
            args = (newshape, *args)
        return np.reshape(a, *args, **kwargs)


class _IndexableScalar(np.ndarray[Any, Any]):
    """An array with no axes that may also be read as `array[0]`."""

    def __getitem__(self, index: Any) -> Any:
        if self.ndim == 0 and isinstance(index, int) and index == 0:
            index = ()
        return super().__getitem__(index)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A checkpoint must load without anybatch."""
        return np.asarray(self).__reduce_ex__(protocol)


def _scalars_take_an_index(numpy: _Function) -> _Function:
    """Until Paddle 2.5, a loss had the shape [1], and was read as `loss.numpy()[0]`."""

    def to_numpy(tensor: paddle.Tensor, *args: object, **kwargs: object) -> object:
        array = numpy(tensor, *args, **kwargs)
        return array.view(_IndexableScalar) if array.ndim == 0 and _called_by_toolkit() else array

    return to_numpy


def _scalars_concatenate(concat: _Function) -> _Function:
    """Sums and single elements had the shape [1] too."""

    @wraps(concat)
    def concatenate(x: paddle.Tensor, *args: object, **kwargs: object) -> paddle.Tensor:
        if isinstance(x, (list, tuple)) and any(map(_has_no_axes, x)) and _called_by_toolkit():
            x = [part.reshape([1]) if _has_no_axes(part) else part for part in x]
        return concat(x, *args, **kwargs)

    return concatenate


def _has_no_axes(value: object) -> bool:
    return isinstance(value, paddle.Tensor) and value.ndim == 0


def _left_dtype_wins(method: _Function) -> _Function:
    """Paddle 2 converted the right operand to the left one's dtype. Paddle 3 refuses, unless both are floats."""

    def apply(left: paddle.Tensor, right: paddle.Tensor) -> paddle.Tensor:
        try:
            return method(left, right)
        except TypeError:
            if not isinstance(right, paddle.Tensor) or right.dtype == left.dtype or not _called_by_toolkit():
                raise
        is_true_division = "div" in method.__name__ and "floor" not in method.__name__
        if is_true_division and not left.is_floating_point():
            left = left.astype("float32")
        return method(left, right.astype(left.dtype))

    return apply


def _argsort_takes_names(argsort: _Function) -> _Function:
    """PaddleSeg 2.6's Lovasz losses call the operator as `argsort(x, "axis", 0, "descending", True)`."""

    def sort(x: paddle.Tensor, *args: object, **kwargs: object) -> paddle.Tensor:
        if args and isinstance(args[0], str):
            return paddle._legacy_C_ops.argsort(x, *args)
        return argsort(x, *args, **kwargs)

    return sort


def _one_element_is_a_number(convert: _Function, kind: _Function) -> _Function:
    """With NumPy 2.4, Paddle 3.3 cannot do `int(tensor)` for the shape [1]. Its own `flops` needs that."""

    def to_number(tensor: paddle.Tensor) -> object:
        try:
            return convert(tensor)
        except TypeError:
            if any(length != 1 for length in tensor.shape):
                raise
        return kind(tensor.item())

    return to_number


def _calibrate_on_generators(patcher: Patcher, quantization: ModuleType) -> None:
    """The compression scripts calibrate on a generator function. Paddle 2.6 asserts that it is a loader."""
    if hasattr(quantization, "io"):
        patcher.set(quantization, "io", SimpleNamespace(DataLoader=Callable))
