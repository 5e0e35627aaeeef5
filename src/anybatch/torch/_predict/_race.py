"""Choosing how many samples to run at once, by timing the real work. No sample is run twice for it.

Batches pay where a call costs more than its arithmetic: on a GPU, or for small samples. For large samples on
a CPU they lose, to padding and to the cache. So each class of sizes has a race of its own.
"""

from collections import deque
from statistics import median_low

_STEP = 4
_MARGIN = 1.1
"""The next width is tried unless this one is slower than the best by more than this."""
_CLEARLY = 1.5
"""A width that is this much slower than the best in one run gets no second."""
_EXCUSES = 3
"""How many runs of a width are set aside because they did work that later runs are spared."""
_PATIENCE = 30
"""The losers run again once the winner has had this many times the seconds that they took."""
_SHORTEST_TRIAL = 0.03
"""Seconds. A batch with less work than this mostly times the Python of `exact`, and says nothing of a wider one."""


class Race:
    """Widths 1, 4, 16 and so on up to `most`, for samples of about one size."""

    def __init__(self, most: int) -> None:
        self.widths: list[int] = [
            _STEP**power for power in range(most.bit_length()) if _STEP**power < most
        ] + [most]
        self._costs: dict[int, deque[float]] = {width: deque(maxlen=5) for width in self.widths}
        self._seconds = dict.fromkeys(self.widths, 0.0)
        self._excused = dict.fromkeys(self.widths, 0)
        self._quickest_single = float("inf")

    def next_width(self) -> int:
        best, lowest = 1, float("inf")
        for width in self.widths:
            if 1 < width < self.widths[-1] and width * self._quickest_single < _SHORTEST_TRIAL:
                continue
            costs = self._costs[width]
            # The very first run warms up the model, and a narrow loss may be chance.
            if not costs or (len(costs) == 1 and (width == 1 or lowest <= costs[0] < _CLEARLY * lowest)):
                return width
            cost = median_low(costs)
            if cost > _MARGIN * lowest:
                break
            if cost < lowest:
                best, lowest = width, cost
        lost = sum(self._seconds.values()) - self._seconds[best]
        if self._seconds[best] > _PATIENCE * lost > 0:
            for width in self.widths:
                self._seconds[width] = 0
                if width != best:
                    self._costs[width].clear()
        return best

    def record(self, count: int, elements: int, seconds: float, *, prepared: bool = False) -> None:
        """Note a run. What is left over from a batch stands for the next width up."""
        width = next(width for width in self.widths if width >= count)
        self._seconds[width] += seconds
        if count == 1:
            self._quickest_single = min(self._quickest_single, seconds)
        if prepared and self._excused[width] < _EXCUSES:
            self._excused[width] += 1
        else:
            self._costs[width].append(seconds / max(elements, 1))
