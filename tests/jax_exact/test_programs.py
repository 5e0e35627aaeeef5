"""`exact` agrees with the loop on generated programs. Each must be compiled, so most seeds are for `make programs`."""

import pytest

from tests.programs import (
    KINDS_OF_TRACES,
    assert_agrees,
    batched_share,
    load,
    one_step,
    program_of,
    unreached_kinds,
)
from tests.support import need

need("jax")
need("flax")
JAX = load("jax")
SEEDS = range(6)


def test_generated_programs_agree_with_the_loop():
    results = [assert_agrees(JAX, JAX.generate(seed)) for seed in SEEDS]
    # Agreement proves little if most batches fall back, or are refused.
    assert batched_share(results, "eager", "host") > 0.7
    assert batched_share(results, "traced") > 0.6
    assert sum(result.differentiated for result in results) > len(SEEDS)


def test_every_recipe_fits_some_program():
    for seed, _ in enumerate(JAX.recipes):
        assert program_of(JAX, seed, each_recipe=True).steps


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("windows", "nn.{max_pool|avg_pool}"),
        ("draw", "jax.random.bernoulli"),
        ("each_position", "jnp.linalg.{inv"),
    ],
)
def test_the_recipes_reach_the_kinds_of_rule_that_pytorch_has_no_use_for(monkeypatch, kind, words):
    assert {"windows", "draw", "each_position"} == KINDS_OF_TRACES
    missing = unreached_kinds(monkeypatch)
    (recipe,) = [recipe for recipe in JAX.recipes if words in recipe.template]
    assert_agrees(JAX, next(JAX.programs_ending_in(recipe)))
    assert kind not in missing


def test_a_gradient_that_differs_from_the_loops_is_caught():
    # Only under `exact` is a ragged length not a plain int.
    result = JAX.check(
        one_step("v0 + (v0 - lax.stop_gradient(v0)) * (0 if type(v0.shape[1]) is int else 0.01)")
    )
    assert (result.verdict, result.symptom) == ("wrong", "gradient")
