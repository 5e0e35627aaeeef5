"""The order in which samples run when they take different paths through a module."""

import itertools
from collections.abc import Iterable

from anybatch._exact import Rows
from anybatch.torch._exact._tracing._trace import TorchTrace

_MOST_WASTED_RUNS = 2


class SampleQueue:
    """The samples that have yet to run, and which of them to try together next.

    Where values decide the path, all samples are computed up to the branch, and then the first may go on alone. If that
    happened to each sample in turn, the work would grow with the square of their number. So after a few such runs the
    samples are tried one at a time.
    """

    def __init__(self, trace: TorchTrace, rows: Rows) -> None:
        self._trace = trace
        self.waiting = rows
        self._wasted_runs = 0
        self._evaluations = trace.full_evaluations

    def next_rows(self) -> Rows:
        self._evaluations = self._trace.full_evaluations
        if self._wasted_runs < _MOST_WASTED_RUNS:
            return self.waiting
        return self.waiting[:1]

    def done(self, rows: Rows) -> None:
        self.waiting = tuple(row for row in self.waiting if row not in rows)
        has_computed_others = self._trace.full_evaluations > self._evaluations
        if len(rows) == 1 and has_computed_others:
            self._wasted_runs += 1


def union_of_rows(groups: Iterable[Rows]) -> Rows:
    """The samples of groups that share none, in the order of the batch."""
    return tuple(sorted(itertools.chain.from_iterable(groups)))
