"""The chosen route does little work on padding, and adds few operations."""

import copy
import pickle

import numpy as np
import pytest

from tests.exact.loop import draw, exact, pad, torch
from tests.exact.routes import tokens
from tests.support import need

from torch.utils.flop_counter import FlopCounterMode  # isort: skip
from anybatch._exact import tight_groups  # isort: skip
from benchmarks._models import Bert, UNet, conformer  # isort: skip
from benchmarks._ways import operators, ways  # isort: skip

nn = torch.nn


def multiplications(function, *arguments):
    with torch.no_grad():
        # The first call also rehearses.
        function(*arguments)
        with FlopCounterMode(display=False) as counter:
            function(*arguments)
    return counter.get_total_flops()


def test_linear_layers_do_no_arithmetic_on_padding():
    model, samples = Bert(128, 2, 2, words=50).eval(), tokens([60, 5, 31, 8, 12, 47, 3, 20])
    needed = sum(multiplications(model, sample[None]) for sample in samples)
    assert multiplications(exact(model), *pad(samples)) <= 1.1 * needed
    assert multiplications(exact(model, route="padded"), *pad(samples)) > 2 * needed


@pytest.mark.parametrize("training", [False, True])
def test_a_large_image_among_small_ones_runs_apart_from_them(training):
    model, samples = UNet(16, 1).train(training), draw([(3, 20, 20 + n) for n in range(7)] + [(3, 150, 160)])
    needed = sum(multiplications(model, sample[None]) for sample in samples)
    assert multiplications(exact(model), *pad(samples)) <= 1.1 * needed


def test_padding_beyond_the_longest_sample_is_cut_off_and_put_back():
    model, samples = nn.Conv1d(64, 64, 9, padding=4), draw([(64, 50), (64, 49)])
    batch, sizes = pad(samples, extra=3000)
    assert multiplications(exact(model), batch, sizes) == multiplications(model, batch[..., :50])
    assert exact(model)(batch, sizes).shape == batch.shape


def test_a_batch_without_much_padding_stays_one_batch():
    model, samples = UNet(8, 2), draw([(3, 32, 40 - n % 2) for n in range(8)])
    counts = [
        operators(work).count("convolution") for work in map(ways(model, [samples]).get, ("exact", "plain"))
    ]
    assert counts[0] == counts[1]


@pytest.mark.parametrize("seed", range(20))
def test_groups_hold_each_sample_once_and_cost_no_more_than_the_whole(seed):
    rng = np.random.default_rng(seed)
    lengths, fixed = rng.integers(1, 100, (rng.integers(1, 4), rng.integers(1, 40))), 10 ** rng.uniform(0, 5)

    def price(groups):
        return (fixed + groups.counts * groups.longest.prod(axis=0),) * 2

    groups = tight_groups(lengths, lengths, price)
    assert sorted(np.concatenate(groups)) == list(range(lengths.shape[1]))
    costs = [
        fixed + len(rows) * lengths[:, rows].max(axis=1).prod() for rows in (*groups, np.concatenate(groups))
    ]
    assert sum(costs[:-1]) <= costs[-1]


@pytest.mark.parametrize("name", ["resnet", "u-net", "conformer"])
def test_few_operations_are_added(name):
    images = draw([(3, 32 - n, 40 - 2 * n) for n in range(4)])
    model, samples = {
        "resnet": lambda: (need("torchvision").models.resnet18(), images),
        "u-net": lambda: (UNet(4), images),
        "conformer": lambda: (conformer(64), draw([(50 - n, 80) for n in range(4)])),
    }[name]()
    for training, most in ((False, 1.5), (True, 2)):
        work = ways(model.train(training), [samples])
        assert len(operators(work["exact"])) <= most * len(operators(work["plain"]))


def test_a_route_is_kept_by_a_copy_and_a_wrong_one_is_refused():
    batch, sizes = pad(draw([(200, 8), (3, 8)]))
    fast = pickle.loads(pickle.dumps(copy.deepcopy(exact(nn.Linear(8, 8), route="packed"))))
    assert multiplications(fast, batch, sizes) == 2 * 203 * 8 * 8
    with pytest.raises(ValueError, match="route must be one of"):
        exact(fast, route="quick")
