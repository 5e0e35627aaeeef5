"""`exact` agrees with the loop on generated programs. `make programs` checks many more seeds."""

from dataclasses import replace

from tests.programs import assert_agrees, batched_share, load, one_step, program_of
from tests.support import need

need("tensorflow")
TENSORFLOW = load("tensorflow")
SEEDS = range(20, 29)


def test_generated_programs_agree_with_the_loop():
    results = []
    for program in map(TENSORFLOW.generate, SEEDS):
        results.append(assert_agrees(TENSORFLOW, replace(program, batches=program.batches[:1])))
    # Agreement proves little if most batches fall back, or are refused.
    assert batched_share(results, "eager") > 0.7
    assert batched_share(results, "open", "static", "xla") > 0.6
    assert sum(result.differentiated for result in results) > len(SEEDS)


def test_every_recipe_fits_some_program():
    for seed, _ in enumerate(TENSORFLOW.recipes):
        assert program_of(TENSORFLOW, seed, each_recipe=True).steps


def test_a_gradient_that_differs_from_the_loops_is_caught():
    # Only under `exact` is a ragged length unknown.
    result = TENSORFLOW.check(one_step("v0 + (v0 - tf.stop_gradient(v0)) * (0 if v0.shape[1] else 0.01)"))
    assert (result.verdict, result.symptom) == ("wrong", "gradient")
