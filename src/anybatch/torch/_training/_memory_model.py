"""Predicting the peak memory of every batch from the few that were measured. Only NumPy is used here.

Peak memory is modelled as a constant plus up to three measures of a batch, such as its padded elements or their
square. Which measures is unknown, so every small set of them is fitted by least squares, and all the fits that are
nearly as good as the best are kept.

Here the measures are a constant, the length and its square, and the memory is 100 bytes plus the square:

    >>> model = MemoryModel(idle=100, target=5000)
    >>> for length in 10, 20, 40:
    ...     model.add(np.array([1.0, length, length**2]), peak=100 + length**2)
    >>> model.predict(np.array([[1.0, 60, 3600]])).round().tolist()
    [3700.0]
"""

import math
from itertools import combinations

import numpy as np

from anybatch._core import Array
from anybatch.torch._training._budget_plans import TINY

CLOSE = 0.02
"""Two peaks or budgets that differ by less than this share are taken for equal."""

_MOST_TERMS = 3
_MOST_FITS = 32

# A fit's score is its largest error, as a share of the peak, plus a penalty for each measure that it uses.
_PENALTY_PER_TERM = 0.001
_PLAUSIBLE_SCORE_GAP = 0.004

_COST = 1  # The column of the measures that holds a batch's cost.


class MemoryModel:
    """`idle` is the memory that is held between steps, and `target` the most that a step should take.

    Attributes:
        measures: Those of each measured batch.
        peaks: Their peaks, infinite where memory ran out.
        is_flat: Whether batches of different sizes have all had the same peak so far.
    """

    def __init__(self, idle: int, target: float) -> None:
        self.idle = idle
        self.target = target
        self.measures: list[Array] = []
        self.peaks = np.empty(0)
        self.is_flat = False
        self._fits = np.empty((0, 0))  # A coefficient for each measure, best fit first.
        self._floor = 0.0  # The least peak of any batch, once one has been seen.

    def add(self, measures: Array, peak: int | None) -> None:
        """Take in one measured batch. Its peak is None if memory ran out."""
        self.measures.append(measures)
        self.peaks = np.append(self.peaks, math.inf if peak is None else peak)
        if np.isfinite(self.peaks[0]):
            self._refit()

    def best_fit(self, measures: Array) -> float:
        """One batch's peak by the best fit alone."""
        return float(measures @ self._fits[0])

    def fitted(self, measures: Array, *, pessimistic: bool = False) -> Array:
        """Each batch's peak by the best fit, or by whichever plausible fit gives the highest."""
        fits = self._fits if pessimistic else self._fits[:1]
        peaks: Array = (measures @ fits.T).max(1, initial=self._floor)
        return peaks

    def predict(self, measures: Array, *, pessimistic: bool = False) -> Array:
        """As `fitted`, corrected by what the measured batches prove."""
        peaks = self.fitted(measures, pessimistic=pessimistic)
        trials = list(zip(self.measures, self.peaks))
        for tried, peak in trials:
            # No batch that is smaller in every way takes more.
            smaller = (measures <= tried).all(1)
            peaks[smaller] = np.minimum(peaks[smaller], peak)
        for tried, peak in trials:
            peaks[(measures == tried).all(1)] = peak
        for tried, peak in trials:
            if peak > self.target:
                # No batch that is larger in every way takes less.
                larger = (measures >= tried).all(1)
                peaks[larger] = np.maximum(peaks[larger], peak)
        return peaks

    def _refit(self) -> None:
        measures = np.array(self.measures)
        peaks = self.peaks
        no_batch = np.eye(measures.shape[1])[0]  # Only the constant.
        informative = np.isfinite(peaks)
        on_floor = measures[:0]

        # Small batches may all peak alike, in the optimiser's update, and then tell nothing of large ones.
        like_first = np.abs(peaks - peaks[0]) < CLOSE * (peaks[0] - self.idle)
        if (measures[like_first, _COST] > 1.1 * measures[0, _COST]).any():
            informative &= ~like_first
            on_floor = measures[like_first]
            self._floor = peaks[0]
            self.is_flat = not (informative & (peaks > peaks[0])).any()
        if self.is_flat:
            self._fits = no_batch[None] * peaks[0]
            return

        known_measures = np.vstack([no_batch, measures[informative]])
        known_peaks = np.append(self.idle, peaks[informative])
        scored = self._score_fits(known_measures, known_peaks, measures[np.isinf(peaks)], on_floor)
        if not scored:
            self._fits = no_batch[None] * known_peaks.max()
            return
        scored.sort(key=lambda entry: entry[0])
        worst_plausible = scored[0][0] + _PLAUSIBLE_SCORE_GAP
        self._fits = np.array([fit for score, fit in scored[:_MOST_FITS] if score <= worst_plausible])

    def _score_fits(
        self, measures: Array, peaks: Array, ran_out: Array, on_floor: Array
    ) -> list[tuple[float, Array]]:
        """Every fit with positive coefficients, and its score.

        A fit must also put the batches in `ran_out` above the target, and those in `on_floor` below the floor.
        """
        # The budget depends on the large batches, so they weigh most.
        highest = peaks.max()
        weights = np.clip((peaks - self.idle) / max(highest - self.idle, 1), 0.1, 1) ** 2
        scales = np.maximum(measures.max(0), TINY)
        design = measures / scales * weights[:, None]
        observed = peaks / highest * weights

        scored = []
        for terms in range(1, min(len(measures) - 1, _MOST_TERMS) + 1):
            for chosen in combinations(range(1, measures.shape[1]), terms):
                columns = [0, *chosen]
                solution, _, rank, _ = np.linalg.lstsq(design[:, columns], observed, rcond=1e-9)
                if rank < len(columns) or not (solution[1:] > 0).all():
                    continue
                fit = np.zeros(measures.shape[1])
                fit[columns] = solution / scales[columns] * highest
                residual = np.abs(design[:, columns] @ solution - observed).max()
                shortfall = (1 - ran_out @ fit / self.target).max(initial=0)
                excess = ((on_floor @ fit - self._floor) / self.target).max(initial=0)
                score = max(residual, shortfall, excess) + _PENALTY_PER_TERM * terms
                scored.append((round(score, 6), fit))
        return scored
