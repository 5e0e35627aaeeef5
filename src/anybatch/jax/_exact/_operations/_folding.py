"""Arithmetic on lengths. Its results stay formulas, so that an index such as `t - 1` needs no gather by values.

Each function gives the numbers or formulas of the result, or None if it has to be computed when the model runs.
"""

import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from anybatch._exact import Expr, traced
from anybatch.jax._exact._walk import FOLDERS, Equation, register

Known = traced.Known

_MOST_ELEMENTS = 16
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
}


def _is_index_type(dtype: traced.DType) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind == "i" and dtype.itemsize >= 4


def _small_shape(equation: Equation) -> list[int] | None:
    shape = equation.eqn.outvars[0].aval.shape
    is_small = all(isinstance(length, int) for length in shape) and 0 < np.prod(shape) <= _MOST_ELEMENTS
    if not is_small:
        return None
    return list(shape)


@register(FOLDERS, "dim_as_value")
def length(equation: Equation) -> object:
    return equation.walk.lengths.formula(equation.params["dim"])


@register(FOLDERS, "convert_element_type")
def convert(equation: Equation, x: Known) -> object:
    dtype = equation.dtype
    if x.shared and isinstance(dtype, np.dtype) and dtype.kind in "bf":
        with np.errstate(over="ignore"):
            return np.array(x.numbers.tolist(), x.dtype).astype(dtype).tolist()
    if not x.shared and jnp.issubdtype(dtype, jnp.floating) and x.dtype.kind == "i":
        # The formula is then computed in floating point, where `(h * w) ** 2` does not overflow.
        return x.numbers
    if _is_index_type(dtype) and _is_index_type(x.dtype):
        return x.numbers
    return None


@register(FOLDERS, *_ARITHMETIC)
def arithmetic(equation: Equation, *operands: Known) -> object:
    if equation.dtype == np.float32 and all(x.shared for x in operands):
        with np.errstate(all="ignore"):
            return _ARITHMETIC[equation.name](*[x.numbers.astype(np.float32) for x in operands]).tolist()
    if not _is_index_type(equation.dtype):
        return None
    elementwise = np.frompyfunc(_ARITHMETIC[equation.name], len(operands), 1)
    numbers = elementwise(*[x.numbers for x in operands])
    limit = np.iinfo(equation.dtype).max
    # JAX's integers wrap, and Python's do not.
    overflows = any(not isinstance(number, Expr) and abs(number) > limit for number in np.ravel(numbers))
    return None if overflows else numbers


@register(FOLDERS, "gt")
def is_greater(equation: Equation, a: Known, b: Known) -> object:
    if not (a.shared and b.shared):
        return None
    return np.greater(a.numbers.astype(a.dtype), b.numbers.astype(b.dtype)).tolist()


@register(FOLDERS, "lt")
def is_less(equation: Equation, a: Known, b: Known) -> object:
    """JAX asks this of every index, to count a negative one from the end."""
    if not _is_index_type(a.dtype) or a.rank or b.rank:
        return None
    guards = equation.builder.guards
    margin = a.numbers.item() - b.numbers.item()
    if traced.counts_samples(margin):
        compares_with_zero = b.shared and b.numbers.item() == 0
        if not compares_with_zero:
            return None
        margin = traced.for_one_sample(margin)
    if guards.is_never_negative(equation, margin):
        return False
    if guards.is_never_negative(equation, -margin - 1):
        return True
    return None


@register(FOLDERS, "select_n")
def select(equation: Equation, which: Known, *cases: Known) -> object:
    if not which.shared or which.rank:
        return None
    return cases[int(which.numbers.item())].numbers


@register(FOLDERS, "broadcast_in_dim")
def broadcast(equation: Equation, x: Known) -> object:
    shape = _small_shape(equation)
    if shape is None or not _is_index_type(x.dtype):
        return None
    stretched = [1] * len(shape)
    for axis, own in zip(equation.params["broadcast_dimensions"], x.shape):
        stretched[axis] = own
    return np.broadcast_to(x.numbers.reshape(stretched), shape)


@register(FOLDERS, "concatenate")
def concatenate(equation: Equation, *pieces: Known) -> object:
    return np.concatenate([x.numbers for x in pieces], equation.params["dimension"])


@register(FOLDERS, "squeeze", "copy", "stop_gradient", "pvary")
def same_numbers(equation: Equation, x: Known) -> object:
    shape = _small_shape(equation)
    return None if shape is None else x.numbers.reshape(shape)
