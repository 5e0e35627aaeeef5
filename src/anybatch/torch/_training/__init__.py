"""Training within a memory limit: `fit_budget` finds what fits, and `accumulate` recovers from what does not.

Modules of `fit_budget`, in the order that data flows:
    _fit_budget: The function, which checks its options and ties the rest together.
    _budget_plans: Plans batches under any budget, and describes each by a few measures.
    _budget_search: Chooses the batches to try, and the budget to return.
    _trial_steps, _meters: Run the user's step on a batch, and measure its peak memory.
    _memory_model: Predicts the peak of every batch from the few that were measured.
    _snapshot: Puts back what the trial steps changed.

Modules of `accumulate`:
    _accumulate: The function, and its retries after running out of memory.
    _cut: Slices a micro-batch that did not fit.
    _gradients: The running sum of gradients.
    _backward: A backward pass that announces each leaf before it adds to that leaf's gradient.

Both use `_ddp`, which lets ranks work without communicating, and `_modules`.
"""

from anybatch.torch._training._accumulate import accumulate
from anybatch.torch._training._budget_search import Trial
from anybatch.torch._training._fit_budget import Budget, fit_budget

__all__ = ["Budget", "Trial", "accumulate", "fit_budget"]
