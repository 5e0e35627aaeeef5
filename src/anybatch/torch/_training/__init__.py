"""Training within a memory limit: `fit_budget` finds what fits, and `accumulate` survives what does not."""

from anybatch.torch._training._accumulate import accumulate
from anybatch.torch._training._fit_budget import Budget, fit_budget

__all__ = ["Budget", "accumulate", "fit_budget"]
