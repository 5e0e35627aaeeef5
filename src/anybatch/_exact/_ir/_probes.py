"""What a formula seems to do, judged from its values for many sizes.

Some questions are hard to answer by algebra, such as how many zeros "SAME" padding can add. Evaluating the formula
for a thousand sizes answers them well:

    >>> from anybatch._exact._ir import symbol
    >>> h = symbol(0)
    >>> probed_range((h + 1) // 2 * 2 - h)
    (0, 1)

This is evidence and no proof. Whoever acts on it adds a guard, so a wrong guess refuses a sample and never changes
a result. The functions named `surely_...` do prove their answer, from the form of the formula.
"""

from functools import lru_cache

import numpy as np

from anybatch._core import Array
from anybatch._exact._ir._symbols import Dim, Expr, Memo, evaluate, symbols_in

_PROBES = 1024

_LARGE_ENOUGH = 2048
"""A length that no model finds too short."""


@lru_cache(maxsize=256)
def _sizes_for(number: int) -> Array:
    """Every small size, and some up to millions, in an order of this symbol's own."""
    generator = np.random.default_rng(abs(number))
    small = generator.permutation(_PROBES // 2) + 1
    large = 2 ** generator.uniform(9, 24, _PROBES // 2)
    return np.concatenate([small, large.astype(np.int64)])


@lru_cache(maxsize=1024)
def probe(formula: Dim) -> Array:
    """The formula's values for the probe sizes. One position holds the same sizes for every formula."""
    memo: Memo = {}
    for symbol in symbols_in([formula]):
        memo[symbol] = _sizes_for(symbol.args[0])
    with np.errstate(all="ignore"):
        return np.broadcast_to(evaluate(formula, memo), _PROBES)


def probed_range(formula: Dim) -> tuple[int, int]:
    values = probe(formula)
    return int(values.min()), int(values.max())


def seems_to_rise(formula: Expr) -> bool:
    """Whether no larger size gives a smaller value. Sizes that may be too small for a model are left out."""
    symbols = symbols_in([formula])
    base: Memo = {}
    for symbol in symbols:
        base[symbol] = _sizes_for(symbol.args[0])[: _PROBES // 2] + _LARGE_ENOUGH
    with np.errstate(all="ignore"):
        before = evaluate(formula, dict(base))
        for symbol in symbols:
            if (evaluate(formula, {**base, symbol: base[symbol] + 1}) < before).any():
                return False
    return True


def surely_rises(formula: Dim) -> bool:
    """Whether its form proves that it is never negative, and that no larger size gives a smaller value."""
    if not isinstance(formula, Expr):
        return formula >= 0
    if formula.op == "symbol":
        return True
    if formula.op == "polynomial":
        return all(weight > 0 and all(map(surely_rises, factors)) for factors, weight in formula.args)
    if formula.op is np.floor_divide and isinstance(formula.args[1], Expr):
        return False
    return formula.op in (np.floor_divide, np.minimum, np.maximum) and all(map(surely_rises, formula.args))


def surely_nonnegative(formula: Dim, shortest: int) -> bool:
    """Whether its form proves that it is at least 0 for all sizes from `shortest` on."""
    if not isinstance(formula, Expr) or formula.real:
        return False
    least: Memo = dict.fromkeys(symbols_in([formula]), shortest)
    constant = 0
    if formula.op == "polynomial":
        constant = dict(formula.args).get((), 0)
    return surely_rises(formula - constant) and bool(evaluate(formula, least) >= 0)
