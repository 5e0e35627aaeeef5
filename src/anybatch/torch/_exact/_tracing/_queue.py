"""x"""

from anybatch._exact import Rows
from anybatch.torch._exact._tracing._trace import TorchTrace

_MOST_WASTED_RUNS = 2


class SampleQueue:
    """The samples that have yet to run, and which of them to try together next.

    Where values decide the path, all samples are computed up to the point at which the first goes on alone. Were
    that to happen to each in turn, the work would grow with the square of their number.
    """

    def __init__(self, trace: TorchTrace, rows: Rows) -> None:
        self._trace, self.waiting = trace, rows
        self._wasted, self._evaluations = 0, trace.full_evaluations

    def next_rows(self) -> Rows:
        self._evaluations = self._trace.full_evaluations
        return self.waiting if self._wasted < _MOST_WASTED_RUNS else self.waiting[:1]

    def done(self, rows: Rows) -> None:
        self.waiting = tuple(row for row in self.waiting if row not in rows)
        if len(rows) == 1 and self._trace.full_evaluations > self._evaluations:
            self._wasted += 1
