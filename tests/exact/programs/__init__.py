"""Random programs and ragged batches, on which `exact` must agree with a loop over the samples.

    python -m tests.exact.programs --count 20000 --jobs 2    # a sweep; failures are shrunk and printed
    python -m tests.exact.programs --show 17                 # one seed's program, as a script

A seed gives the same program for as long as the recipes and the version of PyTorch stay the same.
"""

from tests.exact.programs._batches import Batch, Field, Sample
from tests.exact.programs._check import check, check_program
from tests.exact.programs._generate import generate
from tests.exact.programs._operators import define_sum_pairs
from tests.exact.programs._recipes import FAMILIES, Recipe
from tests.exact.programs._shrink import shrink
from tests.exact.programs._sweep import minimal_script, summary, sweep

__all__ = [
    "FAMILIES",
    "Batch",
    "Field",
    "Recipe",
    "Sample",
    "check",
    "check_program",
    "define_sum_pairs",
    "generate",
    "minimal_script",
    "shrink",
    "summary",
    "sweep",
]
