"""Where no rule follows the batch axis, a trial run on two samples finds it, and leaves the model as it was."""

import copy

import pytest

from tests.exact.loop import assert_close, draw, exact, pad, torch

nn = torch.nn
SHAPES = [(4, 5), (4, 9), (4, 7)]
pytestmark = pytest.mark.filterwarnings("ignore::anybatch.BatchWarning")


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


UPDATES = {
    "in place": lambda module, mean: module.average.mul_(0.9).add_(mean),
    "through data": lambda module, mean: module.codes.data.mul_(0.9).add_(mean),
    "by out": lambda module, mean: torch.add(module.average, mean, out=module.average),
    "of a list": lambda module, mean: torch._foreach_add_([module.average], [mean]),
    "new buffer": lambda module, mean: setattr(module, "average", 0.9 * module.average + mean),
    "new data": lambda module, mean: setattr(module.codes, "data", 0.9 * module.codes.data + mean),
    "new parameter": lambda module, mean: setattr(module, "codes", nn.Parameter(module.codes + mean)),
    "new attribute": lambda module, mean: setattr(module, "total", module.total + mean),
}


class Quantiser(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.update, self.total = update, torch.zeros(4)
        self.average, self.codes = nn.Buffer(torch.zeros(4)), nn.Parameter(torch.zeros(4))

    def forward(self, x):
        x.data_ptr()
        y = StraightThrough.apply(x)
        self.update(self, x.detach().mean((0, 2)))
        return y.mean(2)


@pytest.mark.parametrize("name", UPDATES)
def test_a_models_tensors_move_once_for_each_sample(name):
    model, samples = Quantiser(UPDATES[name]), draw(SHAPES)
    twin = copy.deepcopy(model)
    assert_close(exact(model)(*pad(samples)), torch.cat([twin(x[None]) for x in samples]))
    for attribute in ("average", "codes", "total"):
        assert_close(getattr(model, attribute), getattr(twin, attribute))


def test_a_layer_that_writes_its_statistics_keeps_the_batch_axis():
    model = nn.Sequential(nn.InstanceNorm1d(4, track_running_stats=True), nn.AdaptiveMaxPool1d(1))
    twin, samples = copy.deepcopy(model), draw(SHAPES)
    assert_close(exact(model)(*pad(samples)), torch.cat([twin(x[None]) for x in samples]))
    assert_close(model[0].running_mean, twin[0].running_mean)


@pytest.mark.parametrize("accumulates", [False, True])
def test_a_model_may_differentiate_its_own_activations(accumulates):
    class Model(nn.Conv1d):
        def forward(self, x):
            hidden = super().forward(x)
            if accumulates:
                hidden.sum().backward(retain_graph=True)
            return torch.autograd.grad(hidden.tanh().sum(), hidden)[0].mean(2)

    model, samples = Model(4, 3, 3), draw(SHAPES)
    twin = copy.deepcopy(model)
    assert_close(exact(model)(*pad(samples)), torch.cat([twin(x[None]) for x in samples]))
    assert_close(model.weight.grad, twin.weight.grad)
