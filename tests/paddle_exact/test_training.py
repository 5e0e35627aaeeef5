"""BatchNorm and dropout in training, optimisers, second derivatives and autocast."""

import copy

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from anybatch import BatchError
from anybatch.paddle import exact
from anybatch.paddle._exact._kernels import _padding
from tests.paddle_exact.compare import TOLERANCE, assert_exact, error, gradients_of, loss_of, noise, pad

pytestmark = pytest.mark.filterwarnings("ignore:When training, we now always track")

IMAGES = noise((3, 9, 14), (3, 12, 7), (3, 10, 11))


class Network(nn.Layer):
    def __init__(self):
        super().__init__()
        paddle.seed(0)
        self.first = nn.Conv2D(3, 4, 3, padding=1, bias_attr=False)
        self.second = nn.Conv2D(4, 4, 3, 2, 1, bias_attr=False)
        self.norms = nn.LayerList([nn.BatchNorm2D(4), nn.BatchNorm(4), nn.BatchNorm1D(4)])

    def forward(self, x):
        x = self.norms[0](self.first(x))
        x = self.norms[1](self.second(F.relu(x) + x))
        return x, self.norms[2](x.max([2, 3]))

    def on_each(self, samples):
        """A loop, in which BatchNorm gets the elements of all samples side by side."""
        samples = together(self.norms[0], [self.first(x) for x in samples])
        samples = together(self.norms[1], [self.second(F.relu(x) + x) for x in samples])
        pooled = self.norms[2](paddle.concat([x.max([2, 3]) for x in samples]))
        return list(zip(samples, pooled.split(len(samples))))


def together(norm, samples):
    line = norm(paddle.concat([x.reshape([1, 4, 1, -1]) for x in samples], 3))
    parts = line.split([x.shape[2] * x.shape[3] for x in samples], 3)
    return [part.reshape(x.shape) for part, x in zip(parts, samples)]


@pytest.fixture(params=["NumPy writes to the memory", "as on another device"])
def either_kernels(request, monkeypatch):
    if request.param == "as on another device":
        monkeypatch.setattr(_padding, "_IN_NUMPY", {})


@pytest.mark.usefixtures("either_kernels")
@pytest.mark.parametrize("fillers", [0, 2])
def test_batch_norm_takes_the_real_elements_of_the_whole_batch(fillers):
    model = Network()
    twin = copy.deepcopy(model)
    expected = twin.on_each([paddle.to_tensor(sample[None]) for sample in IMAGES])
    batch, sizes = pad(IMAGES + [np.zeros((0, 0, 0), "float32")] * fillers)
    got = exact(model, strict=True).per_sample(batch, sizes)
    assert got[len(IMAGES) :] == [None] * fillers
    for own, alone in zip(got, expected):
        assert max(map(error, own, alone)) < TOLERANCE
    for x, y in zip(model.state_dict().values(), twin.state_dict().values()):
        assert error(x, y) < TOLERANCE

    weights, twins = ([x for x in own.parameters() if not x.stop_gradient] for own in (model, twin))
    gradients = gradients_of(expected, twins)
    scale = max(np.abs(x).max() for x in gradients)
    for x, y in zip(gradients_of(got[: len(IMAGES)], weights), gradients):
        assert error(x, y, scale) < TOLERANCE


@pytest.mark.usefixtures("either_kernels")
def test_resampling_and_filling_are_the_same_by_either_kernels():
    def function(x):
        pyramid = F.interpolate(F.adaptive_avg_pool2d(x, 3), x.shape[2:], mode="bilinear")
        return F.interpolate(F.max_pool2d(pyramid + x, 3, 2, "SAME"), scale_factor=2)

    assert_exact(function, IMAGES)


def test_batch_norm_in_training_is_never_split():
    model = nn.Sequential(nn.BatchNorm2D(3), nn.LocalResponseNorm(3))
    with pytest.raises(BatchError, match="BatchNorm in training needs all the samples"):
        exact(model)(*pad(IMAGES))
    assert not model[0]._mean.any()


@pytest.mark.parametrize("dropout", [nn.Dropout(0.5), nn.Dropout2D(0.5)], ids=["elements", "channels"])
def test_dropout_draws_for_each_sample_and_each_call(dropout):
    paddle.seed(0)
    batch, sizes = pad([np.ones((64, 3, width), "float32") for width in (4, 2, 4)])
    batch.stop_gradient = False
    fast = exact(dropout, strict=True)
    first, second = fast(batch, sizes), fast(batch, sizes)
    assert set(np.unique(first)) == {0, 2}
    assert not np.array_equal(first[0], first[2])
    assert not np.array_equal(first, second)
    first.sum().backward()
    np.testing.assert_array_equal(batch.grad, first)


def test_noise_is_each_samples_own():
    paddle.seed(0)

    def function(x):
        return (
            x * 0 + paddle.randn([3, 1, 1]),
            paddle.uniform(x.shape, min=2, max=3),
            paddle.randint(0, 99, [8]),
        )

    normal, uniform, integers = exact(function, strict=True)(*pad(IMAGES))
    assert len(np.unique(normal[:, :, 0, 0])) == 9
    assert 2 <= uniform[0, :, :9].min() < uniform[0, :, :9].max() <= 3
    assert not np.array_equal(integers[0], integers[1])


def test_an_optimiser_trains_the_model_as_a_loop_would():
    paddle.seed(0)
    model = nn.Sequential(
        nn.Conv2D(3, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.GELU(), nn.AdaptiveAvgPool2D(1)
    )
    twin, fast = copy.deepcopy(model), exact(model, strict=True)

    def loop(batch, sizes):
        return paddle.concat([twin(paddle.to_tensor(sample[None])) for sample in IMAGES])

    for run, parameters in ((fast, fast.parameters()), (loop, twin.parameters())):
        optimiser = paddle.optimizer.Momentum(0.5, parameters=parameters)
        for _ in range(3):
            run(*pad(IMAGES)).square().sum().backward()
            optimiser.step()
            optimiser.clear_grad()
    assert max(map(error, model.parameters(), twin.parameters())) < TOLERANCE


def test_a_gradient_that_the_caller_shares_is_not_written_to():
    batch, sizes = pad(IMAGES)
    batch.stop_gradient = False
    other = paddle.zeros(batch.shape)
    other.stop_gradient = False
    (exact(lambda x: x.cos())(batch, sizes) + other * 1).sum().backward()
    assert (other.grad == 1).all()
    np.testing.assert_allclose(batch.grad, pad([-np.sin(sample) for sample in IMAGES], 0)[0], atol=1e-6)


def test_second_derivatives():
    paddle.seed(0)
    model = nn.Sequential(nn.Conv2D(3, 2, 3, padding=1), nn.Tanh(), nn.Conv2D(2, 2, 3, padding=1), nn.Tanh())

    def penalty(run, x, *sizes):
        x.stop_gradient = False
        (slope,) = paddle.grad(run(x, *sizes).sum(), x, create_graph=True)
        return paddle.grad((slope * slope).sum(), model[0].weight)[0]

    expected = sum(penalty(model, paddle.to_tensor(sample[None])) for sample in IMAGES)
    assert error(penalty(exact(model, strict=True), *pad(IMAGES)), expected) < TOLERANCE


def test_outputs_have_no_gradient_under_no_grad():
    fast = exact(nn.Conv2D(3, 2, 3), strict=True)
    with paddle.no_grad():
        assert fast(*pad(IMAGES)).stop_gradient
    assert not fast(*pad(IMAGES)).stop_gradient


@pytest.mark.filterwarnings("ignore:amp_guard can only")
def test_autocast_inside_the_model_does_nothing_on_a_cpu_as_in_a_plain_call():
    linear = nn.Linear(3, 3)

    def function(x):
        with paddle.amp.auto_cast(dtype="bfloat16"):
            return linear(x.transpose([0, 2, 3, 1]))

    assert_exact(function, IMAGES)


def test_a_lone_sample_that_cannot_be_batched_leaves_the_statistics_alone():
    norm = nn.BatchNorm2D(3)
    batch = paddle.ones([1, 3, 4, 5])
    with pytest.raises(BatchError, match="BatchNorm in training"):
        exact(nn.Sequential(norm, _ReadsValues()))(batch, [[3, 4, 5]])
    assert not norm._mean.numpy().any()


class _ReadsValues(nn.Layer):
    def forward(self, x):
        return x * float(x.sum())


def batch_statistics_in_evaluation():
    layer = nn.BatchNorm2D(2, use_global_stats=False)
    layer.eval()
    return layer


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Upsample([1], mode="linear", align_mode=0, data_format="NCW"), (2, 9)),
        (batch_statistics_in_evaluation, (2, 3, 4)),
    ],
)
def test_gradients_fit_the_outputs_also_where_paddles_own_do_not(make, shape):
    model, step = make(), 1e-2
    _, sample, direction = noise(shape, shape, shape)
    batch, sizes = pad([sample])
    batch.stop_gradient = False
    (gradient,) = gradients_of(exact(model, strict=True).per_sample(batch, sizes), [batch])

    def loss(at):
        return loss_of(model(paddle.to_tensor(at[None], stop_gradient=False))).item()

    slope = (loss(sample + step * direction) - loss(sample - step * direction)) / (2 * step)
    assert (gradient[0] * direction).sum() == pytest.approx(slope, rel=1e-2)
