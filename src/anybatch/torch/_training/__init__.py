"""Training within a memory limit: `fit_budget` finds what fits, and `accumulate` survives what does not."""
