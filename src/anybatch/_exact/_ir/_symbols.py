"""Sizes that differ between samples, as formulas over the sizes of the inputs.

Integer formulas are kept as polynomials in one normal form and interned. Two ways of computing the same size,
such as the two branches of a residual block, thus give the same object, and need no check when the model runs.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

Dim: TypeAlias = "int | Expr"
Terms: TypeAlias = "dict[tuple[Expr, ...], int]"
Memo: TypeAlias = "dict[Expr, Any]"

_interned: "WeakValueDictionary[Hashable, Expr]" = WeakValueDictionary()
_serials = itertools.count()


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
        self.op, self.args, self.real = op, args, real
        self.serial = next(_serials)

    def __add__(self, other: Dim) -> Dim:
        terms = _terms(self)
        for factors, weight in _terms(other).items():
            terms[factors] = terms.get(factors, 0) + weight
        return _polynomial(terms)

    def __mul__(self, other: Dim) -> Dim:
        terms: Terms = {}
        for (left, a), (right, b) in itertools.product(_terms(self).items(), _terms(other).items()):
            factors = tuple(sorted(left + right, key=lambda atom: atom.serial))
            terms[factors] = terms.get(factors, 0) + a * b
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
        if isinstance(other, int):
            if other < 0:
                return -self // -other
            return _over_constant(self, other) if other else apply(np.floor_divide, self, other)
        quotient = _quotient(self, other)
        (factors, weight), *others = _terms(other).items()
        if quotient is None and not others and weight != 1:
            # (b * n) // (2 * b) is n // 2.
            reduced = _quotient(self, _polynomial({factors: 1}))  # type: ignore[arg-type]
            quotient = None if reduced is None else reduced // weight
        return apply(np.floor_divide, self, other) if quotient is None else quotient

    def __rfloordiv__(self, other: int) -> Dim:
        quotient: Dim = apply(np.floor_divide, other, self)
        return quotient

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: int) -> Dim:
        rest: Dim = other - other // self * self
        return rest


def _intern(op: Any, args: tuple[Any, ...], real: bool) -> Expr:
    key = (op, args, tuple(map(type, args)))
    return _interned.get(key) or _interned.setdefault(key, Expr(op, args, real))


def symbol(index: int, *, real: bool = False) -> Expr:
    return _intern("symbol", (index, real), real)


def apply(function: Callable[..., Any], *args: Any, real: bool = False) -> Any:
    """`function(*args)`: a number if the arguments are, else a formula. It must work on arrays."""
    if not any(isinstance(arg, Expr) for arg in args):
        return np.asarray(function(*args)).item()
    return _intern(function, args, real)


def min_or_max(function: np.ufunc, a: Dim, b: Dim) -> Dim:
    """The minimum or the maximum, with a number last, so that both orders give one formula."""
    if not isinstance(a, Expr):
        a, b = b, a
    formula: Dim = apply(function, a, b if isinstance(b, Expr) else int(b))
    return formula


def is_real(number: Any) -> bool:
    return number.real if isinstance(number, Expr) else isinstance(number, float)


def product(dims: Any) -> Dim:
    total: Dim = math.prod(dims)
    return total


def batch_axis(shape: Sequence[Dim]) -> int | None:
    """The axis along which the model's own batch would hold its samples, if there is one."""
    for axis, length in enumerate(shape):
        if length is BATCH:
            return axis
    return 0 if shape and shape[0] is UNIT else None


def round_down(value: Any) -> Any:
    return np.floor(value).astype(np.int64)


def evaluate(size: Any, memo: Memo) -> Any:
    """The value of a formula, given numbers or arrays for its symbols in `memo`."""
    if not isinstance(size, Expr):
        return size
    if size not in memo:
        if size.op == "polynomial":
            memo[size] = sum(
                math.prod((evaluate(atom, memo) for atom in factors), start=weight)
                for factors, weight in size.args
            )
        else:
            memo[size] = size.op(*(evaluate(arg, memo) for arg in size.args))
    return memo[size]


def substitute(size: Any, replacements: dict[Expr, Any]) -> Any:
    """A formula with numbers or other formulas in place of some symbols. `replacements` gains its parts."""
    if not isinstance(size, Expr) or (size.op == "symbol" and size not in replacements):
        return size
    if size not in replacements:
        if size.op == "polynomial":
            total = 0
            for factors, weight in size.args:
                total += math.prod([substitute(atom, replacements) for atom in factors], start=weight)
            replacements[size] = total
        else:
            args = [substitute(arg, replacements) for arg in size.args]
            is_whole_division = size.op is np.floor_divide and not size.real
            replacements[size] = (
                args[0] // args[1] if is_whole_division else apply(size.op, *args, real=size.real)
            )
    return replacements[size]


def in_floating_point(size: Any) -> Any:
    """A polynomial as a real formula, if its terms could overflow 32 bits."""
    if not isinstance(size, Expr) or size.op != "polynomial":
        return size
    if all(len(factors) < 2 and abs(weight) <= 128 for factors, weight in size.args):
        return size
    total: Any = 0.0
    for factors, weight in size.args:
        term: Any = float(weight)
        for atom in factors:
            term = apply(np.multiply, term, atom, real=True)
        total = apply(np.add, total, term, real=True)
    return total


def as_text(size: Any, names: dict[Expr, str]) -> str:
    """A formula for a message. Symbols without a name are called size0, size1 and so on."""
    if not isinstance(size, Expr):
        return str(size)
    if size.op == "symbol":
        return names.get(size, f"size{size.args[0]}")
    if size.op != "polynomial":
        return f"{size.op.__name__}({', '.join(as_text(arg, names) for arg in size.args)})"
    terms = []
    for factors, weight in reversed(size.args):
        parts = [as_text(atom, names) for atom in factors]
        terms.append("*".join(parts if parts and weight == 1 else [str(weight), *parts]))
    return " + ".join(terms).replace("+ -", "- ")


def symbols_in(formulas: Iterable[Any]) -> list[Expr]:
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
    return dict(size.args) if size.op == "polynomial" else {(size,): 1}


def _order(factors: tuple[Expr, ...]) -> tuple[int, list[int]]:
    return len(factors), [atom.serial for atom in factors]


def _polynomial(terms: Terms) -> Dim:
    kept = sorted(((factors, w) for factors, w in terms.items() if w), key=lambda term: _order(term[0]))
    if not kept or not kept[-1][0]:
        return kept[0][1] if kept else 0
    if len(kept) == 1 and len(kept[0][0]) == 1 and kept[0][1] == 1:
        return kept[0][0][0]
    return _intern("polynomial", tuple(kept), False)


def _over_constant(size: Expr, divisor: int) -> Dim:
    terms = _terms(size)
    uneven = [weight for factors, weight in terms.items() if factors and weight % divisor]
    if uneven and max(uneven) < 0:
        # Rounding up is written both as -(-h // 2) and as (h + 1) // 2.
        return -((divisor - 1 - size) // divisor)
    whole = _polynomial({factors: weight // divisor for factors, weight in terms.items()})
    rest = {factors: weight % divisor for factors, weight in terms.items() if weight % divisor}
    varying = [factors for factors in rest if factors]
    if not varying:
        return whole
    common = math.gcd(divisor, *(rest[factors] for factors in varying))
    rest, divisor = {factors: weight // common for factors, weight in rest.items()}, divisor // common
    atom, *others = varying[0]
    if len(varying) == 1 and not others and rest[varying[0]] == 1 and atom.op is np.floor_divide:
        inner, by = atom.args
        if isinstance(by, int) and by > 0:
            nested: Dim = (inner + rest.get((), 0) * by) // (by * divisor)
            return whole + nested
    part: Dim = apply(np.floor_divide, _polynomial(rest), divisor)
    return whole + part


def _quotient(size: Dim, divisor: Expr) -> "Dim | None":
    """Polynomial long division, or None where it leaves a remainder."""
    leading, weight = max(_terms(divisor).items(), key=lambda term: _order(term[0]))
    quotient: Dim = 0
    for _ in range(64):
        if size == 0:
            return quotient
        factors, amount = max(_terms(size).items(), key=lambda term: _order(term[0]))
        left = list(factors)
        if amount % weight or any(left.count(atom) < leading.count(atom) for atom in leading):
            return None
        for atom in leading:
            left.remove(atom)
        term = _polynomial({tuple(left): amount // weight})
        quotient, size = quotient + term, size - divisor * term
    return None
