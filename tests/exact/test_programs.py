"""`exact` agrees with the loop on generated programs. `make programs` checks many more seeds."""

from dataclasses import replace

import pytest

from tests.programs import (
    KINDS_OF_TRACES,
    Batch,
    Field,
    Recipe,
    Sample,
    assert_agrees,
    minimal_script,
    shrink,
    unreached_kinds,
)
from tests.support import need

torch = need("torch")
from torch import nn  # noqa: E402

from tests.exact import programs  # noqa: E402
from tests.exact.programs._disputes import judge_gradient  # noqa: E402
from tests.exact.programs._loop import float64, run_loop  # noqa: E402
from tests.exact.programs._program import draw  # noqa: E402
from tests.exact.routes import ROUTES  # noqa: E402

TORCH = programs.FRAMEWORK
SEEDS = range(80)
SEQUENCE = (Field((2, "T")),)
RAGGED = (Sample(0, {"T": 3}), Sample(1, {"T": 18}), Sample(2, {"T": 11}))


def test_generated_programs_agree_with_the_loop():
    results = [assert_agrees(TORCH, TORCH.generate(seed)) for seed in SEEDS]
    # Agreement proves little if the engine falls back, or the loop raises, most of the time.
    assert sum(result.verdict == "right" for result in results) > 0.9 * len(SEEDS)
    assert sum(result.batched for result in results) > 0.5 * len(SEEDS)
    assert sum(result.differentiated for result in results) > len(SEEDS) * len(ROUTES)


def test_the_recipes_reach_every_kind_of_rule(monkeypatch):
    missing = unreached_kinds(monkeypatch)
    recipes = list(TORCH.recipes)
    if not hasattr(torch.nn.functional, "grouped_mm"):
        recipes = [recipe for recipe in recipes if "grouped_mm" not in recipe.template]
        missing.remove("grouped_product")
    # Every recipe runs once. Some offer several functions, so further rounds may be needed.
    for turn, recipe in enumerate(recipes * 5):
        program = next(TORCH.programs_ending_in(recipe, start=1000 * turn), None)
        assert program is not None, f"PyTorch rejects every step made from {recipe.template}"
        assert_agrees(TORCH, replace(program, batches=program.batches[:1]))
        if turn >= len(recipes) and missing <= KINDS_OF_TRACES:
            break
    assert missing == KINDS_OF_TRACES, "Add a line for each other kind to tests/exact/programs/_recipes.py."


def test_a_wrong_rule_is_caught_and_shrunk_to_a_script_that_shows_it(capsys):
    programs.define_sum_pairs("wrongly_filled", fill=1)
    recipe = Recipe("torch.ops.programs.wrongly_filled({x})")
    for program in TORCH.programs_ending_in(recipe):
        result = TORCH.check(program)
        if result.verdict == "wrong" and len(program.steps) > 1:
            break
    else:
        pytest.fail("No program shows the wrong fill.")

    small, _ = shrink(TORCH, program, result)
    assert len(small.steps) == len(small.batches) == len(small.outputs) == 1
    exec(minimal_script(TORCH, program, result), {})
    assert "verdict='wrong'" in capsys.readouterr().out


def test_a_seed_gives_one_program():
    assert TORCH.generate(7).script() == TORCH.generate(7).script()


def test_a_result_that_rounding_decides_is_not_called_wrong():
    class Model(nn.Module):
        def forward(self, x):
            return [(x.mean(-1) - x.flip(-1).cumsum(-1)[..., -1] / x.shape[-1]).sign()]

    assert programs.check(Model, SEQUENCE, [Batch(RAGGED, extra=2)]).verdict in ("right", "ill-conditioned")


@pytest.mark.parametrize(("fault", "verdict"), [(0, "ill-conditioned"), (1e-5, "wrong")])
def test_a_gradient_through_float32_may_differ_by_its_rounding_and_no_more(fault, verdict):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.empty(20))

        def forward(self, x):
            weight = self.weight.float().double()
            # Only under `exact` is a ragged size not a plain int. The term changes the gradient alone.
            share = 0 if type(x.shape[-1]) is int else fault
            return [x, weight + share * (weight - weight.detach())]

    result = programs.check(Model, SEQUENCE, [Batch(RAGGED, grad=True)], stops_gradients=True)
    assert result.verdict == verdict


@pytest.mark.parametrize(
    ("ours", "theirs", "winner"),
    [(1.0, 0.5, "exact"), (0.5, 1.0, "loop"), (0.3, 0.5, "loop"), (torch.nan, 1.0, "loop")],
)
def test_finite_differences_settle_a_dispute_about_a_gradient(ours, theirs, winner):
    class Model(nn.Module):
        def forward(self, x):
            return [x.sin()]

    samples = [draw(sample, SEQUENCE) for sample in RAGGED]
    with float64():
        true = run_loop(Model(), samples, grad=True).gradients[0, 0]
        found = judge_gradient(Model(), samples, (0, 0), true * ours, true * theirs, stops_gradients=False)
    assert found == winner


@pytest.mark.parametrize("stops_gradients", [False, True])
def test_the_loops_own_fault_in_batch_norm_is_not_held_against_exact(stops_gradients):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm2d(2).eval()

        def forward(self, x):
            return [self.norm(x).permute(2, 3, 0, 1).contiguous()]

    images = (Field((2, "T", 3)),)
    result = programs.check(Model, images, [Batch(RAGGED, grad=True)], stops_gradients=stops_gradients)
    assert (result.verdict, result.differentiated) == ("right", len(ROUTES))
