"""What a trace takes for granted about the sizes.

A trace is lowered for one *example*, and every question about sizes is answered as for that. Each answer becomes a
guard. With the example `h = 64`, adding tensors of heights `h` and `h // 2 * 2` leaves the guard that `h` is even:

    >>> from anybatch._exact._ir import symbol
    >>> h = symbol(0)
    >>> guards = Guards({h: 64})
    >>> guards.holds("add", np.equal, h, h // 2 * 2)
    True
    >>> passes_guards(guards.conditions, {h: np.array([10, 11])}, 2).tolist()
    [True, False]
    >>> first_failed_guard(guards.conditions, {h: 11})
    'add'
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from anybatch._core import Array
from anybatch._exact._ir import (
    Dim,
    Expr,
    Memo,
    Number,
    evaluate,
    min_or_max,
    probe,
    substitute,
    symbolic,
    symbols_in,
)
from anybatch._exact._traced._operands import SAMPLES, counts_samples, for_one_sample

_LONGEST_EXAMPLE = 1 << 14


class Guard(NamedTuple):
    expected: bool
    place: object
    """Its text names the operation, or the line of the model, that asked."""


class NeedsConstants(Exception):
    """These lengths must be the same in all samples. The next attempt takes their symbols for constants."""

    def __init__(self, lengths: Iterable[Dim], reason: str) -> None:
        super().__init__(reason)
        self.symbols = frozenset(symbols_in(lengths))


class Guards:
    """The guards of one attempt at a trace."""

    def __init__(self, example: Mapping[Expr, int], assumed: Iterable[Expr] = ()) -> None:
        self.conditions: dict[Expr, Guard] = {}
        self.assumed = frozenset(assumed)
        """Differences of lengths that an earlier attempt has shown the model to need to be zero."""
        self.denied: list[Expr] = []
        """Differences that the framework has asked about, and was told are not zero. See `surely_equal`."""
        self._memo: Memo = {**example, SAMPLES: 1}

    def example(self, size: Number) -> Any:
        """The example's value of a formula. Whoever acts on it must add a guard."""
        if not isinstance(size, Expr):
            return size
        with np.errstate(all="ignore"):
            return np.asarray(evaluate(size, self._memo)).item()

    def grows_with_batch(self, size: Dim) -> bool:
        """Whether a formula has another value for two samples than for one."""
        return counts_samples(size) and self.example(substitute(size, {SAMPLES: 2})) != self.example(size)

    def add(self, condition: Expr, expected: bool, place: object) -> None:
        """Add a guard. `place` names, for messages, what has asked for it."""
        own = for_one_sample(condition)
        if isinstance(own, Expr):
            self.conditions.setdefault(own, Guard(expected, place))

    def is_never_negative(self, place: object, size: Dim) -> bool:
        """Whether a formula is at least 0 for all sizes that the trace accepts so far. "No" needs no guard."""
        if not isinstance(size, Expr):
            return size >= 0
        negative = probe(size) < 0
        if self.example(size) < 0:
            return False
        for condition, guard in self.conditions.items():
            if not negative.any():
                break
            # Hardly any probe passes a guard that two lengths are equal.
            if condition.op is np.greater_equal and guard.expected:
                negative &= probe(condition)
        return not negative.any() and self.holds(place, np.greater_equal, size, 0)

    def larger(self, place: object, a: Dim, b: Dim) -> Dim:
        """The maximum, in the simplest formula."""
        if self.is_never_negative(place, a - b):
            return a
        if self.is_never_negative(place, b - a):
            return b
        return min_or_max(np.maximum, a, b)

    def smaller(self, place: object, a: Dim, b: Dim) -> Dim:
        if self.is_never_negative(place, b - a):
            return a
        if self.is_never_negative(place, a - b):
            return b
        return min_or_max(np.minimum, a, b)

    def holds(self, place: object, test: Callable[..., object], *args: Number) -> bool:
        """Test sizes on the example, and keep the trace to samples for which the answer is the same."""
        condition = symbolic(test, *args)
        if not isinstance(condition, Expr):
            return bool(condition)
        answer = bool(self.example(condition))
        self.add(condition, answer, place)
        return answer

    def surely_equal(self, place: object, a: Dim, b: Dim) -> bool:
        """For a framework's own code, which is right for all sizes when it is told "no", unless it then raises.

        So "no" needs no guard. After an error, the next attempt may assume one of the denied equalities.
        """
        difference = a - b
        if not isinstance(difference, Expr):
            return difference == 0
        if difference in self.assumed or -difference in self.assumed:
            return self.holds(place, np.equal, difference, 0)
        self.denied.append(difference)
        return False


def passes_guards(conditions: Mapping[Expr, Guard], values: Mapping[Expr, Array | int], count: int) -> Array:
    """For each of `count` samples, whether it passes all guards. The values are arrays or numbers."""
    memo: Memo = dict(values)
    passed = np.ones(count, bool)
    with np.errstate(all="ignore"):
        for condition, guard in conditions.items():
            passed &= evaluate(condition, memo) == guard.expected
    return passed


def nearest_example(
    conditions: Mapping[Expr, Guard], example: Mapping[Expr, int], wanted: Expr
) -> dict[Expr, int] | None:
    """An example that passes the guards and makes `wanted` true.

    It differs from this one in one symbol, or else in all that have that symbol's value.
    """
    lengths = np.arange(1, _LONGEST_EXAMPLE)
    conditions = {**conditions, wanted: Guard(True, None)}
    for symbol in reversed(symbols_in([wanted])):
        alike = [other for other, length in example.items() if length == example[symbol]]
        for changed in ([symbol], alike):
            values: dict[Expr, Array | int] = {**example, **dict.fromkeys(changed, lengths)}
            found = lengths[passes_guards(conditions, values, len(lengths))]
            if found.size:
                nearest = int(found[np.abs(found - example[symbol]).argmin()])
                return {**example, **dict.fromkeys(changed, nearest)}
    return None


def first_failed_guard(conditions: Mapping[Expr, Guard], values: Mapping[Expr, int]) -> object:
    """The place of the first guard that one sample does not pass. None if it passes all."""
    for condition, guard in conditions.items():
        if not passes_guards({condition: guard}, values, 1)[0]:
            return guard.place
    return None
