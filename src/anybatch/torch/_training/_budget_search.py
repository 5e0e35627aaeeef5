"""Finding the largest budget from a few measured batches. Only NumPy is used here.

A trial step is slow, so bisecting the budget with real steps would take too long, and a budget has many batches of
which only the worst matters. The search asks a `MemoryModel` instead, and uses its trials to test that model:

    1. Measure a batch of the smallest budget.
    2. Find the largest budget at which the best fit keeps every batch within the target.
    3. Measure the batch of that budget which any plausible fit rates highest. That confirms the budget, or rules
       such fits out. Go back to 2, until each batch that matters is no larger than one that has passed.
    4. Measure a few large batches of other samples. An error there shows that memory follows something that the
       sizes do not tell, and the budget is lowered.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from anybatch._core import Array
from anybatch.torch._training._budget_plans import TINY, BudgetPlanner, PlannedBatches
from anybatch.torch._training._memory_model import CLOSE, MemoryModel

UNEXPLAINED = 0.04
"""A fit that misses by more than this share is not trusted, and the budget is lowered to match."""

_LOWEST_DISCOUNT = 0.75  # An untrusted budget is lowered to no less than this share.
_BELOW_FAILURE = 0.8  # After running out of memory unexpectedly, at most this share of that budget is safe.
_LARGEST_JUMP = 16  # From the largest budget that has been measured to the next that is tried.
_LARGE = 0.7  # A batch is large if it takes this share of the memory that steps may use.
_BEYOND_TRIED = 1.1  # A measure is worth a trial if some batch exceeds all trials in it by this factor.
_SPOT_CHECKS = 3
_CONFIRMING_TRIALS = 2  # The last trials confirm the budget, and those before may explore.


@dataclass(frozen=True)
class Trial:
    """One step that `fit_budget` measured.

    Attributes:
        budget: The budget under which the batch was planned.
        indices: The batch's dataset indices.
        peak: The step's peak memory in bytes, or None if memory ran out.
    """

    budget: int
    indices: list[int]
    peak: int | None


class BudgetSearch:
    """`measure(budget, indices)` runs a step. `idle` and `target` are those of `MemoryModel`.

    After `run`, `misfit` is the share by which the model missed a large trial at worst.
    """

    def __init__(
        self,
        planner: BudgetPlanner,
        measure: Callable[[int, list[int]], int | None],
        idle: int,
        target: float,
    ) -> None:
        self.planner = planner
        self.measure = measure
        self.idle = idle
        self.target = target
        self.model = MemoryModel(idle, target)
        self.trials: list[Trial] = []
        self.misfit = 0.0

    def run(self, max_trials: int) -> tuple[int, int] | None:
        """The budget and its predicted peak, or None if the least one is too much."""
        least = self.planner.least_budget
        planned = self.planner.plan(least)
        self._try(planned, planned.heaviest)
        spot_check_errors: list[float] = []
        while not self._has_failed(least) and len(self.trials) < max_trials:
            if not self._fills_target(planned):
                planned = self.planner.plan(self._largest_budget(self._ceiling(), pessimistic=False))
            batch = self._next_batch(planned, explore=len(self.trials) < max_trials - _CONFIRMING_TRIALS)
            if batch is not None:
                self._try(planned, batch)
                continue
            if len(spot_check_errors) == _SPOT_CHECKS:
                break
            error = self._spot_check(planned)
            if error is None:
                break
            spot_check_errors.append(error)
        if self._has_failed(least):
            return None

        errors = self._errors(self.model.fitted(np.array(self.model.measures)), self.model.peaks)
        errors_of_large = errors[self._is_large(self.model.peaks)].tolist()
        self.misfit = max(spot_check_errors + errors_of_large, default=0)
        budget = self._largest_budget(self._ceiling(final=True), pessimistic=True)
        if self.misfit > UNEXPLAINED:
            discounted = int(budget * max(1 - self.misfit, _LOWEST_DISCOUNT))
            budget = self._largest_budget(max(discounted, least), pessimistic=True)
        return budget, round(self._worst_peak(self.planner.plan(budget)))

    def _try(self, planned: PlannedBatches, batch: int) -> None:
        indices = planned.batches[batch].tolist()
        peak = self.measure(planned.budget, indices)
        self.trials.append(Trial(planned.budget, indices, peak))
        self.model.add(planned.measures[batch], peak)

    def _failed_budgets(self) -> list[int]:
        return [trial.budget for trial, peak in zip(self.trials, self.model.peaks) if peak > self.target]

    def _has_failed(self, budget: int) -> bool:
        """Whether a trial at this budget or a smaller one went over the target."""
        return any(failed <= budget for failed in self._failed_budgets())

    def _worst_peak(self, planned: PlannedBatches, *, pessimistic: bool = False) -> float:
        return float(self.model.predict(planned.measures, pessimistic=pessimistic).max())

    def _fills_target(self, planned: PlannedBatches) -> bool:
        """Whether the worst batch is predicted to be just within the target, so that the budget can stay."""
        is_close = 1 - CLOSE <= self._worst_peak(planned) / self.target <= 1
        return is_close and not self._has_failed(planned.budget) and not self.model.is_flat

    # Choosing a budget.

    def _unexpected_failures(self) -> list[tuple[int, Array]]:
        """The budget and the measures of each batch that ran out of memory although the best fit allows it."""
        failures = []
        for trial, measures in zip(self.trials, self.model.measures):
            if trial.peak is None and self.model.best_fit(measures) <= self.target:
                failures.append((trial.budget, measures))
        return failures

    def _ceiling(self, *, final: bool = False) -> int:
        """The most that is worth trying, or at the end the most that may be returned."""
        largest_measured = max(trial.budget for trial in self.trials if trial.peak is not None)
        ceilings: list[float] = [self.planner.most_budget]
        ceilings.append(largest_measured if final else largest_measured * _LARGEST_JUMP)
        ceilings += [failed - 1 for failed in self._failed_budgets()]
        for budget, measures in self._unexpected_failures():
            safe = self._safe_budget(budget, measures)
            # While there are trials left, the gap between the two is halved.
            ceilings.append(safe if final else math.sqrt(safe * budget))
        return max(int(min(ceilings)), self.planner.least_budget)

    def _safe_budget(self, failed_budget: int, measures: Array) -> float:
        """A budget at which a batch like one that ran out of memory would fit.

        Running out tells no peak. But a batch that is at most k times a measured one in every way takes at most k
        times its memory.
        """
        factors = (measures / np.maximum(self.model.measures, TINY))[:, 1:].max(1)
        most_needed: float = (factors * np.maximum(self.model.peaks - self.idle, 1)).min()
        share = min((self.target - self.idle) / most_needed, _BELOW_FAILURE)
        return max(failed_budget * share, self.planner.least_budget)

    def _largest_budget(self, ceiling: int, *, pessimistic: bool) -> int:
        """The largest budget up to `ceiling` whose predicted peak is within the target."""
        low = self.planner.least_budget
        high = budget = ceiling
        while True:
            peak = self._worst_peak(self.planner.plan(budget), pessimistic=pessimistic)
            if peak <= self.target:
                low = budget
            else:
                high = budget
            is_narrow = high - low <= max(1, low * CLOSE / 2)
            if is_narrow or 1 - CLOSE / 4 <= peak / self.target <= 1:
                return low

            # Planning is the slow part, so a guess in proportion comes before halving.
            aim = self.target * (1 - CLOSE / 8)
            guess = budget * (aim - self.idle) / max(peak - self.idle, 1)
            margin = (high - low) / 50
            if low + margin + 1 <= guess <= high - margin - 1:
                budget = round(guess)
            else:
                budget = round((low + high) / 2)

    # Choosing a batch.

    def _next_batch(self, planned: PlannedBatches, *, explore: bool) -> int | None:
        """The batch to measure next, or None if each that matters is no larger than one that has passed."""
        known_to_fit = np.zeros(len(planned.measures), bool)
        for measures, peak in zip(self.model.measures, self.model.peaks):
            if peak <= self.target:
                known_to_fit |= (planned.measures <= measures).all(1)
        for batch in self._candidates(planned, explore=explore):
            if not known_to_fit[batch]:
                return batch
        return None

    def _candidates(self, planned: PlannedBatches, *, explore: bool) -> list[int]:
        """The batches that matter, the most urgent first."""
        urgent = []
        if self.model.is_flat:
            urgent.append(planned.heaviest)
        for _, failed in reversed(self._unexpected_failures()):
            # The batch that comes nearest to the failed one in every measure.
            ratios = planned.measures[:, failed > 0] / failed[failed > 0]
            urgent.append(int(ratios.min(1).argmax()))

        likely_worst = int(self.model.predict(planned.measures).argmax())
        possibly_worst = [int(self.model.predict(planned.measures, pessimistic=True).argmax())]
        is_at_an_end = planned.budget in (self.planner.least_budget, self.planner.most_budget)
        if is_at_an_end or (explore and self._fills_target(planned)):
            possibly_worst += self._largest_by_each_measure(planned)

        if explore:
            return [*urgent, *possibly_worst, likely_worst]
        return [*urgent, likely_worst, *possibly_worst]

    def _largest_by_each_measure(self, planned: PlannedBatches) -> list[int]:
        """Those that go furthest beyond what has been tried come first."""
        beyond_tried = planned.measures.max(0) / np.maximum(np.max(self.model.measures, 0), TINY)
        largest = planned.measures.argmax(0)
        order = np.argsort(-beyond_tried, kind="stable")
        return [int(largest[measure]) for measure in order if beyond_tried[measure] > _BEYOND_TRIED]

    # Checking the model.

    def _spot_check(self, planned: PlannedBatches) -> float | None:
        """The model's error on the largest batch of mostly new samples, or None if there is no large one."""
        seen = np.zeros(self.planner.count)
        for trial in self.trials:
            seen[trial.indices] = 1
        predicted = self.model.predict(planned.measures)
        mostly_new = planned.batches.sums(seen) <= planned.batches.counts / 2
        suitable = mostly_new & self._is_large(predicted)
        if not suitable.any():
            return None
        batch = int(np.where(suitable, predicted, 0).argmax())
        self._try(planned, batch)
        return float(self._errors(predicted[batch], self.model.peaks[-1]))

    def _is_large(self, peaks: Array) -> Array:
        is_large: Array = peaks - self.idle > _LARGE * (self.target - self.idle)
        return is_large

    def _errors(self, predicted: Array, peaks: Array) -> Array:
        """Each error as a share of the target. A batch that ran out of memory took at least the target."""
        known = np.where(np.isinf(peaks), np.maximum(predicted, self.target), peaks)
        errors: Array = np.abs(predicted - known) / self.target
        return errors
