"""State that a replay could miss: changes to the model between calls, and the model's own memory."""

import collections
import math
import os
import random
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from anybatch import BatchWarning
from tests.exact.loop import assert_close, assert_exact, disturb, draw, exact, pad, torch
from tests.exact.test_model_code import BATCHES, Inside

nn = torch.nn
GAIN = 1
SETTINGS = {"deep": [types.SimpleNamespace(gain=1)]}


def helper():
    return inner_helper() * float(os.environ.get("ANYBATCH_TEST_GAIN", 1))


def inner_helper():
    return GAIN * SETTINGS["deep"][0].gain


class Tuned(nn.Module):
    shift = 0

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2)
        self.gain, self.flags, self.array, self.table = 1, set(), np.ones(2, np.float32), torch.ones(1)
        self.register_buffer("switch", torch.tensor(True))

    @property
    def bonus(self):
        return len(self.flags) + self.shift

    def forward(self, x):
        y = self.norm(self.conv(x)) * self.gain * helper() * float(self.array[0]) * self.table + self.bonus
        return y if not hasattr(self, "extra") else y + self.extra


CHANGES = {
    "attribute": lambda m, patch: setattr(m, "gain", 3),
    "new attribute": lambda m, patch: setattr(m, "extra", 3),
    "class attribute": lambda m, patch: patch.setattr(Tuned, "shift", 3),
    "method": lambda m, patch: patch.setattr(Tuned, "forward", lambda self, x: -self.conv(x)),
    "set": lambda m, patch: m.flags.add("a"),
    "array": lambda m, patch: m.array.fill(3),
    "plain tensor": lambda m, patch: m.table.fill_(3),
    "global": lambda m, patch: patch.setitem(globals(), "GAIN", 3),
    "deep setting": lambda m, patch: patch.setattr(SETTINGS["deep"][0], "gain", 3),
    "environment": lambda m, patch: patch.setenv("ANYBATCH_TEST_GAIN", "3"),
    "weights": lambda m, patch: disturb(m, seed=5),
    "parameter": lambda m, patch: setattr(m.conv, "bias", nn.Parameter(torch.ones(2))),
    "parameter data": lambda m, patch: setattr(m.conv.weight, "data", torch.ones(2, 2, 5, 5)),
    "submodule": lambda m, patch: setattr(m, "norm", nn.GroupNorm(1, 2)),
    "option of a layer": lambda m, patch: setattr(m.conv, "stride", (2, 2)),
    "frozen": lambda m, patch: m.conv.requires_grad_(False),
    "hook": lambda m, patch: m.conv.register_forward_hook(lambda _, __, y: y - y.mean()),
    "parametrisation": lambda m, patch: nn.utils.parametrizations.weight_norm(m.conv),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_model_is_recorded_again(name, monkeypatch):
    model, samples = disturb(Tuned()).eval(), draw(BATCHES[0])
    fast = assert_exact(model, samples, fast=exact(model))
    assert not fast.fallbacks
    CHANGES[name](model, monkeypatch)
    assert_exact(model, samples, fast=fast)
    assert bool(fast.fallbacks) == (name == "hook")


def test_a_branch_on_a_buffer_follows_the_buffer():
    model = Tuned().eval()
    model.forward = lambda x: x.sum() if model.switch else x.mean()
    fast = assert_exact(model, draw(BATCHES[0]))
    model.switch.fill_(False)
    assert_exact(model, draw(BATCHES[0]), fast=fast)


def test_a_shape_that_depends_on_a_buffer_follows_the_buffer():
    keep = torch.tensor([True, False, False])
    model = lambda x: x * len(torch.ones(3)[keep])  # noqa: E731
    fast = assert_exact(model, draw(BATCHES[0]))
    for index in (1, 2):
        keep[index] = True
        assert_exact(model, draw(BATCHES[0]), fast=fast)


def test_threads_may_share_a_model():
    model = disturb(Tuned()).eval()
    fast, jobs = exact(model, strict=True), [draw(shapes) for shapes in BATCHES * 3]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda samples: fast.per_sample(*pad(samples)), jobs, timeout=60))
    for outputs, samples in zip(found, jobs):
        for y, x in zip(outputs, samples):
            assert_close(y, model(x[None]))


def test_the_model_is_recorded_once_for_any_number_of_batches(capsys):
    model = nn.Sequential(
        Inside(lambda x: print("ran") or x), nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2)
    )
    fast = exact(model)
    for shapes in BATCHES * 2:
        fast.train()(*pad(draw(shapes)))
        fast.eval()(*pad(draw(shapes)))
    assert capsys.readouterr().out == "ran\n" * 3


class Counting(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.calls, self.seen, self.recent = kind, 0, [], collections.deque(maxlen=2)
        self.register_buffer("total", torch.zeros(()))
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, x):
        if self.kind == "attribute":
            self.calls += 1
        elif self.kind == "buffer":
            self.total += 1
        elif self.kind == "parameter":
            self.weight.data.mul_(1.1)
        elif self.kind == "after a fallback":
            self.weight.data.add_(math.sqrt(x.shape[2]))
        elif self.kind == "average":
            self.total.lerp_(x.mean(), 0.5)
        elif self.kind == "replaced":
            self.total = self.total + x.mean()
        elif self.kind == "list":
            self.seen.append(x.shape[2])
        else:
            self.recent.append(x.mean())
        return x * (self.calls + self.total + sum(self.seen) + sum(self.recent) + self.weight.detach())


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    "kind", ["attribute", "buffer", "parameter", "after a fallback", "average", "replaced", "list", "deque"]
)
def test_a_model_with_memory_runs_as_the_loop_does(kind, nested):
    model, twin = (nn.Sequential(Counting(kind), nn.Tanh()) if nested else Counting(kind) for _ in range(2))
    fast = exact(model)
    with pytest.warns(BatchWarning, match="the model"):
        found = [y for shapes in BATCHES for y in fast.per_sample(*pad([x / 50 for x in draw(shapes)]))]
    for y, x in zip(found, [x / 50 for shapes in BATCHES for x in draw(shapes)], strict=True):
        assert_close(y, twin(x[None]))


def test_a_cache_filled_once_stays_batched():
    class Cached(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(20.0)
            return x + self.table[: x.shape[3]]

    fast = exact(Cached(), strict=True)
    for shapes in BATCHES:
        assert_exact(Cached(), draw(shapes), fast=fast)


def test_a_cache_that_grows_with_the_sizes_is_right():
    class Growing(nn.Module):
        table = torch.zeros(0)

        def forward(self, x):
            if len(self.table) < x.shape[3]:
                self.table = torch.arange(x.shape[3]).sin()
            return x + self.table[: x.shape[3]]

    fast = exact(nn.Sequential(Growing()))
    for shapes in BATCHES:
        assert_exact(Growing(), draw(shapes), fast=fast)


def test_hooks_see_each_sample_once():
    model, seen = nn.Sequential(nn.Conv2d(2, 2, 1)), []
    model[0].register_forward_hook(lambda _, __, y: seen.append(y.shape[1:]))
    with pytest.warns(BatchWarning, match="has a hook on '0'"):
        exact(model)(*pad(draw(BATCHES[0])))
    assert seen == BATCHES[0]


DRAWS = {
    "random": random.random,
    "numpy": np.random.rand,
    "generator": np.random.default_rng(0).random,
    "built-in method": random.Random(0).random,
    "system": random.SystemRandom().random,
    "torch": lambda: torch.rand(()).item(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_choices_are_made_again_for_each_batch(name):
    fast = exact(lambda x, draw=DRAWS[name]: x.sum() * 0 + draw(), strict=True)
    assert len({fast(*pad(draw(BATCHES[0])))[0].item() for _ in range(4)}) == 4
