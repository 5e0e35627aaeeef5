"""What to try after a trace has failed: other sizes for the example, or an assumption about the sizes.

While it traces, a framework often asks whether two lengths are equal, and is told "no" unless their formulas are the
same. `Guards.denied` lists those questions. If the framework then raises, one of the last is probably why: a U-Net
concatenates tensors of heights `h` and `h // 2 * 2`. The next attempt assumes that equality, which becomes a guard.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from anybatch._core import BatchError
from anybatch._exact._ir import Expr, Length, symbolic
from anybatch._exact._traced._builder import Builder
from anybatch._exact._traced._guards import Guards, nearest_example
from anybatch._exact._traced._operands import SAMPLES

_RECENT_QUESTIONS = 12
"""How many of the last denied equalities are tried."""
_LAST_QUESTIONS = 3
"""A denied equality among so many of the last is taken for the cause of the error."""


@dataclass(frozen=True)
class Attempt:
    """What one trace of the model takes for granted."""

    example: Mapping[Expr, int]
    """The sizes for which questions are answered."""
    fixed: frozenset[Expr] = frozenset()
    """The symbols that the trace takes for constants."""
    assumed: frozenset[Expr] = frozenset()
    """Differences of lengths that the trace takes for zero."""
    why: str = ""
    """What has needed the constants, if that is not plain."""


def with_last_guard_true(attempt: Attempt, builder: Builder) -> Iterator[Attempt]:
    """A rule has declined. If the example's sizes are why, take other sizes."""
    conditions = dict(builder.guards.conditions)
    if not conditions:
        return
    last, guard = conditions.popitem()
    if not guard.expected and guard.place is builder.place:
        example = nearest_example(conditions, attempt.example, last)
        if example is not None:
            yield replace(attempt, example=example)


def with_an_equality_assumed(
    attempt: Attempt, guards: Guards, rows: Length, *, may_change_example: bool
) -> Iterator[Attempt]:
    """The framework has raised. Assume one of the last equalities that it asked about, if that can hold."""
    denied = list(dict.fromkeys(reversed(guards.denied)))[:_RECENT_QUESTIONS]
    of_sizes = [difference for difference in denied if not guards.grows_with_batch(difference)]
    for difference in of_sizes:
        if guards.example(difference) == 0:
            yield _assuming(attempt, guards, difference)
        # A length that equals a small number would stretch, or be empty. That is not what the model needs.
        elif may_change_example and len(_varying_terms(difference)) > 1:
            example = nearest_example(guards.conditions, attempt.example, symbolic(np.equal, difference, 0))
            if example is not None:
                yield _assuming(replace(attempt, example=example), guards, difference)

    # The rest is for code that is written for a batch of one.
    for difference in denied:
        if guards.grows_with_batch(difference) and guards.example(difference) == 0:
            _refuse_captured_batch(denied[:_LAST_QUESTIONS], rows)
            yield _assuming(attempt, guards, difference)


def _refuse_captured_batch(denied: Sequence[Expr], rows: Length) -> None:
    """Raise if the model has compared its batch size with that of this call, as it does for captured labels."""
    if rows != 1 and any(difference in (SAMPLES - rows, rows - SAMPLES) for difference in denied):
        raise BatchError(
            f"The model combines its batch with an array that has {rows} rows, like the batch, but is none of "
            "its arguments. Each sample would meet all of its rows. Pass it as an argument, with None for its "
            "sizes if it is not padded, for example:\n  exact(loss)(images, labels, (sizes, None))"
        )


def _assuming(attempt: Attempt, guards: Guards, difference: Expr) -> Attempt:
    """If the difference leaves a symbol one value, the trace takes that for a constant."""
    for size in attempt.example:
        if _varying_terms(difference) == [(size,)]:
            pinned = guards.conditions.get(symbolic(np.equal, size - attempt.example[size], 0))
            why = attempt.why if pinned is None else f"of {pinned.place}"
            return replace(attempt, fixed=attempt.fixed | {size}, why=why)
    return replace(attempt, assumed=attempt.assumed | {difference})


def _varying_terms(formula: Expr) -> list[tuple[Expr, ...]]:
    if formula.op != "polynomial":
        return [(formula,)]
    return [factors for factors, _ in formula.args if factors]
