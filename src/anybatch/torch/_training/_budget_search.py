"""Finding the largest budget from a few measured batches. Only NumPy is used here.

Peak memory is modelled as a constant plus a few measures of a batch, such as its padded elements or
their square. Which measures is unknown, so every small set of them is fitted. The best fit proposes
a budget. The batch tried next is the one that any plausible fit fears most, so that a trial either
confirms the budget or rules such fits out.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from anybatch._core import Array
from anybatch.torch._training._budget_plans import Planning, Plans

UNEXPLAINED = 0.04
"""A fit that misses by more than this share is not trusted, and the budget is lowered to match."""

_LARGEST_JUMP = 16
_CLOSE = 0.02
_PLAUSIBLE = 0.004
_PER_MEASURE = 0.001
_MOST_FITS = 32
_SPOT_CHECKS = 3
_LARGE = 0.7


@dataclass(frozen=True)
class Trial:
    """One measured step. `peak` is None if memory ran out."""

    budget: int
    indices: list[int]
    peak: int | None


class Search:
    """`measure(budget, indices)` runs a step; `rest` is the memory that is held between steps.

    After `run`, `misfit` is the share by which the fit missed a large trial at worst.
    """

    def __init__(
        self, planning: Planning, measure: Callable[[int, list[int]], int | None], rest: int, target: float
    ) -> None:
        self.planning, self.measure, self.rest, self.target = planning, measure, rest, target
        self.trials: list[Trial] = []
        self.misfit = 0.0
        self._rows: list[Array] = []
        self._peaks = np.empty(0)  # Infinite where memory ran out.
        self._fits = np.empty((0, 0))
        self._floor = 0.0
        self._flat = False  # Whether every trial so far peaked at the floor.

    def run(self, steps: int) -> tuple[int, int] | None:
        """The budget and its predicted peak, or None if the least one is too much."""
        least, surprises = self.planning.least, list[float]()
        plans = self.planning.at(least)
        self._try(plans, plans.heaviest)
        while not self._fails(least) and len(self.trials) < steps:
            if not self._settled(plans):
                plans = self.planning.at(self._solve(self._ceiling(), careful=False))
            # The last steps confirm the budget, and those before may explore.
            batch = self._next_batch(plans, explore=len(self.trials) < steps - 2)
            if batch is not None:
                self._try(plans, batch)
            elif len(surprises) < _SPOT_CHECKS and (surprise := self._spot_check(plans)) is not None:
                surprises.append(surprise)
            else:
                break
        if self._fails(least):
            return None
        misses = self._miss(self._expect(np.array(self._rows), careful=False), self._peaks)
        self.misfit = max([*surprises, *misses[self._large(self._peaks)].tolist()], default=0)
        budget = self._solve(self._ceiling(final=True), careful=True)
        if self.misfit > UNEXPLAINED:
            budget = self._solve(max(int(budget * max(1 - self.misfit, 0.75)), least), careful=True)
        return budget, round(self._worst(self.planning.at(budget)))

    def _fails(self, budget: int) -> bool:
        return any(t.budget <= budget and peak > self.target for t, peak in zip(self.trials, self._peaks))

    def _try(self, plans: Plans, batch: int) -> None:
        indices = plans.batches[batch].tolist()
        peak = self.measure(plans.budget, indices)
        self.trials.append(Trial(plans.budget, indices, peak))
        self._rows.append(plans.measures[batch])
        self._peaks = np.append(self._peaks, math.inf if peak is None else peak)
        if np.isfinite(self._peaks[0]):
            self._fit()

    def _spot_check(self, plans: Plans) -> float | None:
        """Try the largest batch of samples not yet seen. An error shows that memory follows something else."""
        seen = np.zeros(self.planning.count)
        for trial in self.trials:
            seen[trial.indices] = 1
        expected = self._predict(plans, careful=False)
        fresh = (plans.batches.sums(seen) <= plans.batches.counts / 2) & self._large(expected)
        if not fresh.any():
            return None
        batch = int(np.where(fresh, expected, 0).argmax())
        self._try(plans, batch)
        return float(self._miss(expected[batch], self._peaks[-1]))

    def _large(self, peaks: Array) -> Array:
        large: Array = peaks - self.rest > _LARGE * (self.target - self.rest)
        return large

    def _miss(self, expected: Array, peaks: Array) -> Array:
        """The error as a share of the target. A batch that ran out took at least the target."""
        known = np.where(np.isinf(peaks), np.maximum(expected, self.target), peaks)
        misses: Array = np.abs(expected - known) / self.target
        return misses

    def _fit(self) -> None:
        rows, peaks, empty = np.array(self._rows), self._peaks, np.eye(len(self._rows[0]))[0]
        too_large, on_floor, measured = rows[np.isinf(peaks)], rows[:0], np.isfinite(peaks)
        # Small batches may all peak alike, in the optimiser's update, and then tell nothing of large ones.
        floor = np.abs(peaks - peaks[0]) < _CLOSE * (peaks[0] - self.rest)
        if (rows[floor, 1] > 1.1 * rows[0, 1]).any():
            self._flat = not (measured & (peaks > peaks[0]) & ~floor).any()
            self._floor, on_floor, measured = peaks[0], rows[floor], measured & ~floor
        if self._flat:
            self._fits = empty[None] * peaks[0]
            return
        rows, peaks = np.vstack([empty, rows[measured]]), np.append(self.rest, peaks[measured])
        weights = np.clip((peaks - self.rest) / max(peaks.max() - self.rest, 1), 0.1, 1) ** 2
        scales = np.maximum(rows.max(0), 1e-30)
        left, right = rows / scales * weights[:, None], peaks / peaks.max() * weights
        fits = []
        for size in range(1, min(len(rows) - 1, 3) + 1):
            for chosen in combinations(range(1, rows.shape[1]), size):
                columns = [0, *chosen]
                solution, _, rank, _ = np.linalg.lstsq(left[:, columns], right, rcond=1e-9)
                if rank == len(columns) and (solution[1:] > 0).all():
                    fit = np.zeros(rows.shape[1])
                    fit[columns] = solution / scales[columns] * peaks.max()
                    shortfall = (1 - too_large @ fit / self.target).max(initial=0)
                    excess = ((on_floor @ fit - self._floor) / self.target).max(initial=0)
                    error = max(np.abs(left[:, columns] @ solution - right).max(), shortfall, excess)
                    fits.append((round(error + _PER_MEASURE * size, 6), fit))
        fits.sort(key=lambda entry: entry[0])
        fits = fits or [(0.0, empty * peaks.max())]
        self._fits = np.array([fit for score, fit in fits[:_MOST_FITS] if score <= fits[0][0] + _PLAUSIBLE])

    def _expect(self, rows: Array, careful: bool) -> Array:
        peaks: Array = (rows @ self._fits[: None if careful else 1].T).max(1, initial=self._floor)
        return peaks

    def _predict(self, plans: Plans, careful: bool) -> Array:
        """Each batch's peak by the best fit or by the most fearful one, and as measured where it was."""
        peaks = self._expect(plans.measures, careful)
        for row, peak in zip(self._rows, self._peaks):
            smaller = (plans.measures <= row).all(1)
            peaks[smaller] = np.minimum(peaks[smaller], peak)
        for row, peak in zip(self._rows, self._peaks):
            peaks[(plans.measures == row).all(1)] = peak
        for row, peak in zip(self._rows, self._peaks):
            if peak > self.target:  # No batch that is larger in every way takes less.
                larger = (plans.measures >= row).all(1)
                peaks[larger] = np.maximum(peaks[larger], peak)
        return peaks

    def _worst(self, plans: Plans, careful: bool = False) -> float:
        return float(self._predict(plans, careful).max())

    def _settled(self, plans: Plans) -> bool:
        close = 1 - _CLOSE <= self._worst(plans) / self.target <= 1
        return close and not self._fails(plans.budget) and not self._flat

    def _unexplained(self) -> list[tuple[int, Array]]:
        """The budget and the measures of each batch that ran out although the best fit allows it."""
        return [
            (trial.budget, row)
            for trial, row in zip(self.trials, self._rows)
            if trial.peak is None and row @ self._fits[0] <= self.target
        ]

    def _ceiling(self, *, final: bool = False) -> int:
        """The most that is worth trying, or at the end the most that may be returned."""
        passed = max(trial.budget for trial in self.trials if trial.peak is not None)
        ceilings: list[float] = [self.planning.most, passed * (1 if final else _LARGEST_JUMP)]
        ceilings += [t.budget - 1 for t, peak in zip(self.trials, self._peaks) if peak > self.target]
        for budget, row in self._unexplained():
            # Running out tells no peak. But a batch that is at most k times a measured one in every way
            # takes at most k times its memory, which gives a budget that is safe. The gap is halved.
            growth = (row / np.maximum(self._rows, 1e-30))[:, 1:].max(1)
            need = (growth * np.maximum(self._peaks - self.rest, 1)).min()
            safe = max(budget * min((self.target - self.rest) / need, 0.8), self.planning.least)
            ceilings.append(safe if final else math.sqrt(safe * budget))
        return max(int(min(ceilings)), self.planning.least)

    def _solve(self, ceiling: int, *, careful: bool) -> int:
        """The largest budget up to `ceiling` whose predicted peak is within the target."""
        low, high, budget = self.planning.least, ceiling, ceiling
        while True:
            worst = self._worst(self.planning.at(budget), careful)
            low, high = (budget, high) if worst <= self.target else (low, budget)
            if high - low <= max(1, low * _CLOSE / 2) or 1 - _CLOSE / 4 <= worst / self.target <= 1:
                return low
            # Planning is the slow part, so a guess in proportion comes before halving.
            guess = budget * (self.target * (1 - _CLOSE / 8) - self.rest) / max(worst - self.rest, 1)
            margin = (high - low) / 50
            budget = round(guess if low + margin + 1 <= guess <= high - margin - 1 else (low + high) / 2)

    def _next_batch(self, plans: Plans, *, explore: bool) -> int | None:
        """A batch that no trial has vouched for, or None if those that matter are all covered."""
        covered = np.zeros(len(plans.measures), bool)
        for row, peak in zip(self._rows, self._peaks):
            covered |= (plans.measures <= row).all(1) & (peak <= self.target)
        # The largest likeness of each batch that ran out for no known reason.
        suspects = [
            int((plans.measures[:, row > 0] / row[row > 0]).min(1).argmax()) for _, row in self._unexplained()
        ]
        if self._flat:
            suspects.append(plans.heaviest)
        likely, feared = (int(self._predict(plans, careful).argmax()) for careful in (False, True))
        champions = [feared]
        if (explore and self._settled(plans)) or plans.budget in (self.planning.least, self.planning.most):
            # The leader of each measure, those furthest beyond what has been tried first.
            reach = plans.measures.max(0) / np.maximum(np.max(self._rows, 0), 1e-30)
            leaders = plans.measures.argmax(0)
            champions += [int(leaders[at]) for at in np.argsort(-reach, kind="stable") if reach[at] > 1.1]
        order = [*champions, likely] if explore else [likely, *champions]
        return next((batch for batch in (*suspects[::-1], *order) if not covered[batch]), None)
