"""Sizes that differ between samples, as formulas over the sizes of the inputs.

The model computes with a sample's height as if it were a number. `exact` gives it a symbol, and arithmetic on the
symbol builds a formula, which is later evaluated for all samples at once:

    >>> h = symbol(0)
    >>> after_stride_2 = (h + 2 * 1 - 3) // 2 + 1
    >>> evaluate(after_stride_2, {h: np.array([5, 8])}).tolist()
    [3, 4]

Integer formulas are kept as polynomials in one normal form, and are interned. Two ways to compute the same size,
such as the two branches of a residual block, thus give the same object and need no check when the model runs:

    >>> after_stride_2 is -(-h // 2)
    True

The factors of a polynomial's terms are called atoms. An atom is a symbol or a function such as a floor division.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from anybatch._core import Array

Dim: TypeAlias = "int | Expr"
"""The length of an axis: a constant, or a formula if it differs between samples."""
Terms: TypeAlias = "dict[tuple[Expr, ...], int]"
"""A polynomial: the integer weight of each product of atoms. The constant term has the key `()`."""
Memo: TypeAlias = "dict[Expr, Any]"
"""The values of formulas: numbers, or arrays with an entry for each sample. `evaluate` adds those that it computes."""

_interned: "WeakValueDictionary[Hashable, Expr]" = WeakValueDictionary()
_serials = itertools.count()

_LONGEST_DIVISION = 64
"""The number of steps after which a polynomial long division gives up."""
_SMALL_WEIGHT = 128
"""A length times a weight up to this fits into 32 bits."""


class _BatchAxis(int):
    pass


class _UnitAxis(int):
    pass


BATCH: int = _BatchAxis(1)
"""The length of the axis that the model takes for its batch. Shapes carry it, so outputs are joined there."""
UNIT: int = _UnitAxis(1)
"""The length of a first axis that the model made to be 1, as in `loss[None]`, and that no sample's size decides."""


class Expr:
    """A symbol, a polynomial, or a NumPy function of other formulas. Equal formulas are one object."""

    def __init__(self, op: Any, args: tuple[Any, ...], real: bool) -> None:
        self.op = op
        """`"symbol"`, `"polynomial"`, or the function that is applied to `args`."""
        self.args = args
        """For a symbol its number and `real`, for a polynomial the items of its `Terms`, and else the operands."""
        self.real = real
        """Whether the values are floats."""
        self.serial = next(_serials)
        """Orders the atoms of a term, and the terms of a polynomial."""

    def __add__(self, other: Dim) -> Dim:
        terms = _terms(self)
        for factors, weight in _terms(other).items():
            terms[factors] = terms.get(factors, 0) + weight
        return _polynomial(terms)

    def __mul__(self, other: Dim) -> Dim:
        terms: Terms = {}
        for left, left_weight in _terms(self).items():
            for right, right_weight in _terms(other).items():
                factors = tuple(sorted(left + right, key=lambda atom: atom.serial))
                terms[factors] = terms.get(factors, 0) + left_weight * right_weight
        return _polynomial(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        quotient: Dim | None = None
        if isinstance(other, Expr):
            quotient = _divide_by_formula(self, other)
        elif other < 0:
            quotient = -self // -other
        elif other > 0:
            quotient = _divide_by_constant(self, other)
        if quotient is None:
            quotient = symbolic(np.floor_divide, self, other)
        return quotient

    def __rfloordiv__(self, other: int) -> Dim:
        quotient: Dim = symbolic(np.floor_divide, other, self)
        return quotient

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: int) -> Dim:
        rest: Dim = other - other // self * self
        return rest


Number: TypeAlias = int | float | Expr
"""A plain number, or a formula for a number that differs between samples."""


def _intern(op: Any, args: tuple[Any, ...], real: bool) -> Expr:
    key = (op, args, tuple(map(type, args)))
    return _interned.get(key) or _interned.setdefault(key, Expr(op, args, real))


def symbol(index: int, *, real: bool = False) -> Expr:
    """The symbol with this number. With `real`, it stands for floats."""
    return _intern("symbol", (index, real), real)


def symbolic(function: Callable[..., Any], *args: Any, real: bool = False) -> Any:
    """`function(*args)`: a number if all arguments are numbers, and else a formula.

    The function must accept NumPy arrays. `real` says that it gives floats.
    """
    if not any(isinstance(arg, Expr) for arg in args):
        return np.asarray(function(*args)).item()
    return _intern(function, args, real)


def min_or_max(function: np.ufunc, a: Dim, b: Dim) -> Dim:
    """`np.minimum` or `np.maximum` of two lengths. A constant goes last, so that both orders give one formula."""
    if not isinstance(a, Expr):
        a, b = b, a
    if not isinstance(b, Expr):
        b = int(b)
    formula: Dim = symbolic(function, a, b)
    return formula


def is_float_size(number: object) -> bool:
    """Whether a number or a formula is a float."""
    if isinstance(number, Expr):
        return number.real
    return isinstance(number, float)


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = math.prod(dims)
    return total


def ceil_divide(length: Dim, divisor: Dim) -> Dim:
    return -(-length // divisor)


def batch_axis(shape: Sequence[Dim]) -> int | None:
    """The axis along which the model's own batch would hold its samples, if there is one."""
    for axis, length in enumerate(shape):
        if length is BATCH:
            return axis
    if shape and shape[0] is UNIT:
        return 0
    return None


def round_down(value: float | Array) -> Array:
    """The floor as an integer, for use in formulas."""
    rounded: Array = np.floor(value).astype(np.int64)
    return rounded


def evaluate(size: Number, memo: Memo) -> Any:
    """The value of a formula, given numbers or arrays for its symbols in `memo`."""
    if not isinstance(size, Expr):
        return size
    if size in memo:
        return memo[size]
    if size.op == "polynomial":
        value = 0
        for factors, term in size.args:
            for atom in factors:
                term = term * evaluate(atom, memo)
            value = value + term
    else:
        value = size.op(*[evaluate(arg, memo) for arg in size.args])
    memo[size] = value
    return value


def substitute(size: Number, replacements: dict[Expr, Number]) -> Any:
    """A formula with numbers or other formulas in place of some symbols. `replacements` serves as a cache."""
    if not isinstance(size, Expr):
        return size
    if size in replacements:
        return replacements[size]
    if size.op == "symbol":
        return size
    if size.op == "polynomial":
        result = 0
        for factors, weight in size.args:
            result += math.prod([substitute(atom, replacements) for atom in factors], start=weight)
    else:
        args = [substitute(arg, replacements) for arg in size.args]
        if size.op is np.floor_divide and not size.real:
            # The operator brings the quotient into the normal form.
            result = args[0] // args[1]
        else:
            result = symbolic(size.op, *args, real=size.real)
    replacements[size] = result
    return result


def in_floating_point(size: Number) -> Number:
    """A polynomial as a real formula, if its terms could overflow 32 bits."""
    if not isinstance(size, Expr) or size.op != "polynomial":
        return size
    if all(len(factors) < 2 and abs(weight) <= _SMALL_WEIGHT for factors, weight in size.args):
        return size
    total: Number = 0.0
    for factors, weight in size.args:
        term: Number = float(weight)
        for atom in factors:
            term = symbolic(np.multiply, term, atom, real=True)
        total = symbolic(np.add, total, term, real=True)
    return total


def format_size(size: Number, names: dict[Expr, str]) -> str:
    """A formula for a message. Symbols without a name are called size0, size1 and so on."""
    if not isinstance(size, Expr):
        return str(size)
    if size.op == "symbol":
        return names.get(size, f"size{size.args[0]}")
    if size.op != "polynomial":
        return f"{size.op.__name__}({', '.join(format_size(arg, names) for arg in size.args)})"
    terms = []
    for factors, weight in reversed(size.args):
        parts = [format_size(atom, names) for atom in factors]
        if weight != 1 or not parts:
            parts.insert(0, str(weight))
        terms.append("*".join(parts))
    return " + ".join(terms).replace("+ -", "- ")


def symbols_in(formulas: Iterable[object]) -> list[Expr]:
    """The symbols that these formulas are made of, in the order of their numbers."""
    seen: set[Expr] = set()
    waiting = list(formulas)
    while waiting:
        item = waiting.pop()
        if isinstance(item, tuple):
            waiting += item
        elif isinstance(item, Expr) and item not in seen:
            seen.add(item)
            waiting += item.args
    return sorted((item for item in seen if item.op == "symbol"), key=lambda item: item.args)


def _terms(size: Dim) -> Terms:
    if not isinstance(size, Expr):
        return {(): int(size)}
    if size.op == "polynomial":
        return dict(size.args)
    return {(size,): 1}


def _term_order(term: tuple[tuple[Expr, ...], int]) -> tuple[int, list[int]]:
    """Sorts terms by their degree, and then by their atoms."""
    factors, _ = term
    return len(factors), [atom.serial for atom in factors]


def _polynomial(terms: Terms) -> Dim:
    """The normal form: a constant, a single atom, or the sorted terms whose weight is not 0."""
    kept = [(factors, weight) for factors, weight in terms.items() if weight]
    if not kept:
        return 0
    if len(kept) == 1:
        factors, weight = kept[0]
        if not factors:
            return weight
        if len(factors) == 1 and weight == 1:
            return factors[0]
    kept.sort(key=_term_order)
    return _intern("polynomial", tuple(kept), False)


def _divide_by_constant(size: Expr, divisor: int) -> Dim:
    """`size // divisor` in the normal form, for a positive divisor."""
    terms = _terms(size)
    indivisible = [weight for factors, weight in terms.items() if factors and weight % divisor]
    if indivisible and max(indivisible) < 0:
        # Rounding up is written both as -(-h // 2) and as (h + 1) // 2.
        return -((divisor - 1 - size) // divisor)

    # (5 * h + 3) // 2 is 2 * h + 1 + (h + 1) // 2.
    whole = _polynomial({factors: weight // divisor for factors, weight in terms.items()})
    rest = {factors: weight % divisor for factors, weight in terms.items() if weight % divisor}
    varying = [factors for factors in rest if factors]
    if not varying:
        return whole

    # (2 * h + 1) // 4 is h // 2.
    common = math.gcd(divisor, *(rest[factors] for factors in varying))
    rest = {factors: weight // common for factors, weight in rest.items()}
    divisor //= common

    # (h // 2 + 1) // 3 is (h + 2) // 6.
    atom, *others = varying[0]
    is_one_atom = len(varying) == 1 and not others and rest[varying[0]] == 1
    if is_one_atom and atom.op is np.floor_divide:
        dividend, inner_divisor = atom.args
        if isinstance(inner_divisor, int) and inner_divisor > 0:
            nested: Dim = (dividend + rest.get((), 0) * inner_divisor) // (inner_divisor * divisor)
            return whole + nested
    part: Dim = symbolic(np.floor_divide, _polynomial(rest), divisor)
    return whole + part


def _divide_by_formula(size: Expr, divisor: Expr) -> "Dim | None":
    """`size // divisor`, if the divisor's atoms cancel."""
    terms = _terms(divisor)
    quotient = _long_division(size, terms)
    if quotient is not None or len(terms) > 1:
        return quotient
    # (b * n) // (2 * b) is n // 2.
    ((factors, weight),) = terms.items()
    if weight == 1:
        return None
    reduced = _long_division(size, {factors: 1})
    if reduced is None:
        return None
    return reduced // weight


def _long_division(size: Dim, divisor_terms: Terms) -> "Dim | None":
    """Polynomial long division. None if it leaves a remainder."""
    divisor = _polynomial(divisor_terms)
    divisor_factors, divisor_weight = max(divisor_terms.items(), key=_term_order)
    quotient: Dim = 0
    for _ in range(_LONGEST_DIVISION):
        if size == 0:
            return quotient
        factors, weight = max(_terms(size).items(), key=_term_order)
        if weight % divisor_weight:
            return None
        remaining = list(factors)
        for atom in divisor_factors:
            if atom not in remaining:
                return None
            remaining.remove(atom)
        term = _polynomial({tuple(remaining): weight // divisor_weight})
        quotient = quotient + term
        size = size - divisor * term
    return None
