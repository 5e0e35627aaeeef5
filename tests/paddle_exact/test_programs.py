"""`exact` agrees with the loop on generated programs. `make programs` checks many more seeds.

Paddle's programs are the quickest, so the comparison that JAX and TensorFlow share with it is tested here too.
"""

from dataclasses import replace

import pytest

from tests.programs import (
    Field,
    Recipe,
    assert_agrees,
    batched_share,
    load,
    minimal_script,
    one_step,
    program_of,
    shrink,
)
from tests.support import need

need("paddle")
PADDLE = load("paddle")
SEEDS = range(60)
# Only under `exact` is the input of another type, so this makes it differ from the loop.
IS_LOOP = "('Value' not in object.__repr__(v0))"


def test_generated_programs_agree_with_the_loop():
    results = [assert_agrees(PADDLE, PADDLE.generate(seed)) for seed in SEEDS]
    # Agreement proves little if most batches fall back, or are refused.
    assert batched_share(results, "eager") > 0.7
    assert sum(result.differentiated for result in results) > len(SEEDS)


def test_each_recipe_agrees_with_the_loop():
    results = []
    for seed, _ in enumerate(PADDLE.recipes):
        results.append(assert_agrees(PADDLE, program_of(PADDLE, seed, each_recipe=True)))
    assert batched_share(results, "eager") > 0.8


def test_a_wrong_result_is_caught_and_shrunk_to_a_script_that_shows_it(capsys):
    programs = PADDLE.programs_ending_in(Recipe(f"{{x}} + (0 if {IS_LOOP} else 0.01)"))
    program = next(program for program in programs if len(program.steps) > 1)
    result = PADDLE.check(program)
    assert (result.verdict, result.symptom) == ("wrong", "output")

    small, _ = shrink(PADDLE, program, result)
    assert len(small.steps) == len(small.batches) == len(small.outputs) == 1
    exec(minimal_script(PADDLE, program, result), {})
    assert "verdict='wrong'" in capsys.readouterr().out


@pytest.mark.parametrize(("faulty", "verdict"), [("not ", "wrong"), ("", "right")])
def test_finite_differences_tell_whose_gradient_is_wrong(faulty, verdict):
    # Rounding has no gradient. So the term is next to nothing, and yet changes one side's slope.
    term = "(v0 - (v0 * 1e6).round() / 1e6)"
    result = PADDLE.check(one_step(f"v0 + {term} * (0.1 if {faulty}{IS_LOOP} else 0)"))
    assert (result.verdict, result.loop_faults) == (verdict, verdict == "right")


def test_running_statistics_that_differ_from_the_loops_are_caught():
    # The shift leaves the layer's result as it is, and moves its running mean.
    program = one_step(f"self.m1_0(v0 + (0 if {IS_LOOP} else 1))")
    step = replace(program.steps[0], attributes=(("m1_0", "nn.BatchNorm1D(2)"),), pooled=True)
    result = PADDLE.check(replace(program, fields=(Field((2, "T")),), steps=(step,)))
    assert (result.verdict, result.symptom) == ("wrong", "state")
