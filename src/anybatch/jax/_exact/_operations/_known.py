"""Arithmetic on lengths. Its results stay formulas, so that an index such as `t - 1` needs no gather by values."""

import operator
from typing import Any

import jax.numpy as jnp
import numpy as np

from anybatch._exact import Expr, traced
from anybatch.jax._exact._walk import ON_KNOWN, Equation, register

Known = traced.Known

_FEW_NUMBERS = 16
_ARITHMETIC: dict[str, Any] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
}


def _is_index_type(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind == "i" and dtype.itemsize >= 4


def _small_shape(equation: Equation) -> list[int] | None:
    shape = equation.eqn.outvars[0].aval.shape
    is_small = all(isinstance(length, int) for length in shape) and 0 < np.prod(shape) <= _FEW_NUMBERS
    return list(shape) if is_small else None


def _each(function: Any, *operands: Known) -> Any:
    return np.frompyfunc(function, len(operands), 1)(*[x.numbers for x in operands])


@register(ON_KNOWN, "dim_as_value")
def length(equation: Equation) -> Any:
    return equation.walk.lengths.formula(equation.params["dim"])


@register(ON_KNOWN, "convert_element_type")
def convert(equation: Equation, x: Known) -> Any:
    dtype = equation.dtype
    if x.shared and isinstance(dtype, np.dtype) and dtype.kind in "bf":
        with np.errstate(over="ignore"):
            return np.array(x.numbers.tolist(), x.dtype).astype(dtype).tolist()
    if not x.shared and jnp.issubdtype(dtype, jnp.floating) and x.dtype.kind == "i":
        # The formula is then computed in floating point, where `(h * w) ** 2` does not overflow.
        return x.numbers
    return x.numbers if _is_index_type(dtype) and _is_index_type(x.dtype) else None


@register(ON_KNOWN, *_ARITHMETIC)
def arithmetic(equation: Equation, *operands: Known) -> Any:
    if equation.dtype == np.float32 and all(x.shared for x in operands):
        with np.errstate(all="ignore"):
            return _ARITHMETIC[equation.name](*[x.numbers.astype(np.float32) for x in operands]).tolist()
    if not _is_index_type(equation.dtype):
        return None
    numbers = _each(_ARITHMETIC[equation.name], *operands)
    limit = np.iinfo(equation.dtype).max
    # JAX's integers wrap, and Python's do not.
    overflows = any(not isinstance(number, Expr) and abs(number) > limit for number in np.ravel(numbers))
    return None if overflows else numbers


@register(ON_KNOWN, "gt")
def is_greater(equation: Equation, a: Known, b: Known) -> Any:
    if not (a.shared and b.shared):
        return None
    return np.greater(a.numbers.astype(a.dtype), b.numbers.astype(b.dtype)).tolist()


@register(ON_KNOWN, "lt")
def is_less(equation: Equation, a: Known, b: Known) -> Any:
    """JAX asks this of every index, to count a negative one from the end."""
    if not _is_index_type(a.dtype) or a.rank or b.rank:
        return None
    guards = equation.builder.guards
    margin = a.numbers.item() - b.numbers.item()
    if traced.counts_samples(margin):
        margin = traced.for_one_sample(margin) if b.shared and b.numbers.item() == 0 else None
    if margin is not None and guards.is_never_negative(equation, margin):
        return False
    return True if margin is not None and guards.is_never_negative(equation, -margin - 1) else None


@register(ON_KNOWN, "select_n")
def select(equation: Equation, which: Known, *cases: Known) -> Any:
    return cases[int(which.numbers.item())].numbers if which.shared and not which.rank else None


@register(ON_KNOWN, "broadcast_in_dim")
def broadcast(equation: Equation, x: Known) -> Any:
    shape = _small_shape(equation)
    if shape is None or not _is_index_type(x.dtype):
        return None
    stretched = [1] * len(shape)
    for axis, own in zip(equation.params["broadcast_dimensions"], x.shape):
        stretched[axis] = own
    return np.broadcast_to(x.numbers.reshape(stretched), shape)


@register(ON_KNOWN, "concatenate")
def concatenate(equation: Equation, *pieces: Known) -> Any:
    return np.concatenate([x.numbers for x in pieces], equation.params["dimension"])


@register(ON_KNOWN, "squeeze", "copy", "stop_gradient", "pvary")
def same_numbers(equation: Equation, x: Known) -> Any:
    shape = _small_shape(equation)
    return None if shape is None else x.numbers.reshape(shape)
