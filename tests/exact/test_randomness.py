"""Noise is each sample's own, a choice is the batch's, and a seed means what it does in a plain call."""

import random

import numpy as np
import pytest

from anybatch import BatchWarning
from tests.exact.loop import assert_close, draw, exact, pad, torch
from tests.exact.test_model_code import BATCHES

nn, F = torch.nn, torch.nn.functional
DRAWS = {
    "random": random.random,
    "numpy": np.random.rand,
    "torch": lambda: torch.rand(()).item(),
    "torch, with an axis": lambda: float(torch.randn(1) * 2),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_random_choice_is_made_once_for_each_batch(name):
    fast = exact(lambda x: x.sum() * 0 + DRAWS[name](), strict=True)
    found = [set(fast(*pad(draw(BATCHES[0]))).tolist()) for _ in range(4)]
    assert [len(each) for each in found] == [1] * 4
    assert len(set.union(*found)) == 4


NOISE = {
    "no axes": lambda x: torch.randn(()),
    "by len": lambda x: torch.rand(len(x)),
    "a fixed shape": lambda x: torch.randn(1, 1, 1),
    "dropout of a constant": lambda x: F.dropout(torch.arange(30.0).exp().sqrt()).sum(),
    "into a new tensor": lambda x: torch.empty(1, 1).normal_(),
    "a distribution": lambda x: torch.distributions.Normal(0.0, 1.0).sample((2,)).sum(),
    "a permutation": lambda x: (torch.randperm(30) * torch.arange(30.0).sin()).sum(),
}


@pytest.mark.filterwarnings("ignore::anybatch.BatchWarning")
@pytest.mark.parametrize("name", NOISE)
def test_noise_in_arithmetic_is_each_samples_own(name):
    torch.manual_seed(0)
    found = exact(lambda x: (x.sum() * 0 + NOISE[name](x)).sum())(*pad(draw(BATCHES[1])))
    assert len(set(found.tolist())) == 4


def test_one_sample_draws_what_a_plain_call_draws():
    def model(x):
        return F.dropout(F.dropout(x + torch.randn_like(x)) + 1)

    (x,) = draw([(2, 9, 7)])
    results = []
    for call in (lambda: exact(model)(x[None], [x.shape]), lambda: model(x[None])):
        torch.manual_seed(3)
        results.append((call(), torch.rand(())))
    torch.testing.assert_close(*results)


def forked(x):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return F.dropout(x + torch.randn_like(x))


def same_mask_twice(x):
    x = F.dropout(x, 1e-9)
    state, first = torch.get_rng_state(), F.dropout(x)
    torch.set_rng_state(state)
    return first - F.dropout(x)


SEEDED = {
    "the caller's own seed": lambda x: (torch.manual_seed(0), x * torch.randn(2, 1, 1))[1],
    "in a fork": forked,
    "a generator": lambda x: x * torch.rand(2, 1, 1, generator=torch.Generator().manual_seed(1)),
    "an earlier state": same_mask_twice,
}


@pytest.mark.parametrize("name", SEEDED)
def test_a_seed_inside_the_model_gives_each_sample_the_numbers_that_it_would_get_alone(name):
    samples = draw(BATCHES[0])
    torch.manual_seed(0)
    with pytest.warns(BatchWarning, match="sets a seed"):
        found = exact(SEEDED[name]).per_sample(*pad(samples))
    for y, x in zip(found, samples, strict=True):
        assert_close(y, SEEDED[name](x[None]))


def test_a_call_without_noise_leaves_a_new_seed_as_it_is():
    torch.manual_seed(0)
    state = torch.get_rng_state()
    exact(lambda x: x * 2 if x.isfinite().all() else x)(*pad(draw(BATCHES[0])))
    assert torch.equal(torch.get_rng_state(), state)


def test_random_numbers_that_the_model_keeps_are_the_same_for_all_samples():
    class Projecting(nn.Module):
        projection = None

        def forward(self, x):
            if self.projection is None:
                self.projection = torch.randn(2, 2)
            return x.movedim(1, 3) @ self.projection

    model, samples = Projecting(), draw(BATCHES[0])
    for y, x in zip(exact(model, strict=True).per_sample(*pad(samples)), samples, strict=True):
        assert_close(y, model(x[None]))


RANDOM = {
    "dropout": nn.Dropout(0.5),
    "channels": nn.Dropout1d(0.5),
    "noise": lambda x: x * (torch.rand_like(x) < 0.5) * 2,
    "drop path": lambda x: x * torch.empty(x.shape[0], 400, 1).bernoulli_(0.5) * 2,
}


@pytest.mark.parametrize("name", RANDOM)
def test_each_sample_draws_its_own_random_numbers(name):
    fast, arguments = exact(RANDOM[name], strict=True), pad([torch.ones(400, 3), torch.ones(400, 2)])
    torch.manual_seed(0)
    first, second = fast(*arguments), fast(*arguments)
    torch.manual_seed(0)
    assert torch.equal(fast(*arguments), first)
    assert not torch.equal(first, second)
    assert not torch.equal(first[0, :, :2], first[1, :, :2])
    assert first[..., :2].mean() == pytest.approx(1, abs=0.15)
    assert not first[1, :, 2].any()
