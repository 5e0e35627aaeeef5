"""Whether samples are faster in a batch or alone, by the cost model of `exact`. Nothing is timed.

A batch starts each kernel and reads each weight once for several samples. It pays for that with the Python of `exact`,
and with copies of its inputs and results. `exact` runs samples alone where that is faster, so padding costs no more.
Each call through `exact` tells what these amounts are for the model, and they are scaled to the next batch.
"""

import math
from collections.abc import Sequence

import numpy as np

from anybatch._exact import Estimate, Rates, prediction
from anybatch.torch._predict._items import Item, count_bytes

_FOR_A_CALL = 1e-3
_FOR_AN_OPERATION = 5e-5
_FOR_A_SAMPLES_OWN_CALL = 2e-4
"""Seconds of Python in `exact`."""
_COPIES = 4
_SURE_PART = 0.5
"""Of the seconds that a batch could save. Uneven sizes take some, and the rates are rough."""
_DONE_TWICE = 0.25
"""The part of its work that a batch with a fallback is taken to repeat."""
_WIDENS = 16
"""Before the model has run: the bytes of its largest tensor for each element of its input."""


class BatchForecast:
    def __init__(self, rates: Rates) -> None:
        self._rates = rates
        self._estimate: Estimate | None = None
        self._samples = self._elements = self._result_bytes = 0
        self._fell_back = False

    def update(
        self, items: Sequence[Item], estimate: Estimate, result_bytes: int, *, fell_back: bool
    ) -> None:
        """From a call through `exact`."""
        self._estimate, self._result_bytes, self._fell_back = estimate, result_bytes, fell_back
        self._samples, self._elements = len(items), max(prediction.count_elements(items), 1)

    def width(self, batch: Sequence[Item]) -> int:
        """How many of a planned batch to run next. Its largest sample is first."""
        estimate, rates, count = self._estimate, self._rates, len(batch)
        if estimate is None:
            return int(
                np.clip(rates.cache / _WIDENS / max(prediction.count_elements(batch[:1]), 1), 1, count)
            )
        scale = prediction.count_elements(batch) / self._elements
        runs = min(max(math.ceil(scale * estimate.largest / rates.cache), 1), count)
        for_a_run = estimate.fixed if self._samples == 1 else estimate.shared / (self._samples - 1)
        saved = _SURE_PART * (count - runs) * for_a_run

        python = _FOR_A_CALL + _FOR_AN_OPERATION * estimate.operations
        python += _FOR_A_SAMPLES_OWN_CALL * estimate.own_calls * count / self._samples
        moved = scale * self._result_bytes + count_bytes([item.tensors for item in batch])
        spent = python + _COPIES * moved * rates.byte + self._fell_back * _DONE_TWICE * scale * estimate.work
        return count if saved > spent else 1
