"""Random programs and ragged batches, on which `exact` must agree with a loop over the samples.

    python -m tests.programs --framework torch --count 20000 --jobs 2    # a sweep; failures are shrunk and printed
    python -m tests.programs --framework jax --each-recipe --count 300   # short programs, for each recipe in turn
    python -m tests.programs --framework paddle --show 17                # one seed's program, as a script

A seed gives the same program for as long as the recipes and the version of the framework stay the same.

For all frameworks          _templates   the recipes' notation     _growing     a program from a seed
                            _shrink      a failure made small      _sweep       many seeds, counted
For those that trace        _tracing     programs and models       _comparison  the routes beside the loop
                            _loop        the reference             _jax, _tensorflow, _paddle and their recipes
For PyTorch                 tests.exact.programs
"""

from tests.programs._assertions import (
    KINDS_OF_TRACES,
    assert_agrees,
    batched_share,
    one_step,
    unreached_kinds,
)
from tests.programs._batches import (
    Batch,
    Field,
    Sample,
    corner,
    length_names,
    pad,
    random_fields,
    random_samples,
)
from tests.programs._framework import Framework, load
from tests.programs._growing import MOST_ELEMENTS, Grower
from tests.programs._program import Program, Step
from tests.programs._result import Result
from tests.programs._shrink import shrink
from tests.programs._sweep import minimal_script, program_of
from tests.programs._templates import Recipe, Recipes

__all__ = [
    "KINDS_OF_TRACES",
    "MOST_ELEMENTS",
    "Batch",
    "Field",
    "Framework",
    "Grower",
    "Program",
    "Recipe",
    "Recipes",
    "Result",
    "Sample",
    "Step",
    "assert_agrees",
    "batched_share",
    "corner",
    "length_names",
    "load",
    "minimal_script",
    "one_step",
    "pad",
    "program_of",
    "random_fields",
    "random_samples",
    "shrink",
    "unreached_kinds",
]
