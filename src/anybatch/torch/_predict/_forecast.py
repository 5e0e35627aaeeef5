"""Whether samples are faster in a batch or as plain calls, by the cost model of `exact`. Nothing is timed.

A batch starts each kernel and reads each weight once for several samples. It pays for that with the Python of `exact`,
and with copies of its inputs and results. `exact` runs samples alone where that is faster, so padding costs no more.
Each call through `exact` shows what these amounts are for the model, and they are scaled to the next batch.
"""

import math
from collections.abc import Sequence

from anybatch._exact import CostEstimate, DeviceRates, prediction
from anybatch.torch._predict._items import Item, count_bytes

# The seconds that the Python of `exact` takes.
_SECONDS_PER_CALL = 1e-3
_SECONDS_PER_OPERATION = 5e-5
_SECONDS_PER_FALLBACK_CALL = 2e-4

_COPIES = 4
"""How often a batch copies each byte of its inputs and results."""
_REALISED_SHARE = 0.5
"""The share of a batch's possible saving that we count on. Uneven sizes take some, and the rates are rough."""
_REPEATED_SHARE = 0.25
"""The share of its work that a batch with a fallback is taken to do twice."""
_BYTES_PER_INPUT_ELEMENT = 16
"""A guess at the size of the model's largest tensor, for use before the model has run."""


class BatchForecast:
    def __init__(self, rates: DeviceRates) -> None:
        self._rates = rates
        self._estimate: CostEstimate | None = None
        self._samples = 0
        self._elements = 0
        self._result_bytes = 0
        self._fell_back = False

    def update(
        self, items: Sequence[Item], estimate: CostEstimate, result_bytes: int, *, fell_back: bool
    ) -> None:
        """Take the amounts of a call through `exact` on these samples."""
        self._estimate = estimate
        self._samples = len(items)
        self._elements = max(prediction.count_elements(items), 1)
        self._result_bytes = result_bytes
        self._fell_back = fell_back

    def width(self, batch: Sequence[Item]) -> int:
        """How many samples of a planned batch to run next. Its largest sample is first."""
        if self._estimate is None:
            elements = max(prediction.count_elements(batch[:1]), 1)
            fit_in_cache = self._rates.cache / _BYTES_PER_INPUT_ELEMENT / elements
            return int(min(max(fit_in_cache, 1), len(batch)))
        scale = prediction.count_elements(batch) / self._elements
        saved = self._seconds_saved(self._estimate, len(batch), scale)
        spent = self._seconds_spent(self._estimate, batch, scale)
        return len(batch) if saved > spent else 1

    def _seconds_saved(self, estimate: CostEstimate, count: int, scale: float) -> float:
        # `exact` splits a batch into groups that fit the cache, and each group starts the kernels again.
        groups = math.ceil(scale * estimate.largest / self._rates.cache)
        groups = min(max(groups, 1), count)
        if self._samples == 1:
            seconds_per_group = estimate.fixed
        else:
            seconds_per_group = estimate.shared / (self._samples - 1)
        return _REALISED_SHARE * (count - groups) * seconds_per_group

    def _seconds_spent(self, estimate: CostEstimate, batch: Sequence[Item], scale: float) -> float:
        seconds = _SECONDS_PER_CALL + _SECONDS_PER_OPERATION * estimate.operations
        seconds += _SECONDS_PER_FALLBACK_CALL * estimate.own_calls * len(batch) / self._samples
        copied_bytes = scale * self._result_bytes + count_bytes([item.tensors for item in batch])
        seconds += _COPIES * copied_bytes * self._rates.byte
        if self._fell_back:
            seconds += _REPEATED_SHARE * scale * estimate.work
        return seconds
