"""What the model's own Python does: it reads sizes, writes in place, keeps state, and calls what has no rule."""

import math
import queue
import random
import threading
from types import SimpleNamespace

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from anybatch import BatchError, BatchWarning
from anybatch.paddle import exact
from tests.paddle_exact.compare import assert_exact, noise, pad

SEQUENCES = noise((9, 4), (5, 4), (12, 4), (6, 4))
GAIN = 2.0
MODES = {True: "upscale_in_train", False: "downscale_in_infer"}


class Module(nn.Layer):
    """A linear layer, and a forward that the test writes."""

    def __init__(self, function, **attributes):
        super().__init__()
        paddle.seed(0)
        self.linear = nn.Linear(4, 4)
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, self.linear(x))


def named(cases):
    return pytest.mark.parametrize("function", cases.values(), ids=cases.keys())


def in_place(self, x):
    y = x * 2
    y.add_(x.mean(1, True))
    y.scale_(3)
    F.relu_(y)
    return y + 1


def write_after_reshape(self, x):
    y = (x * 2).reshape([1, -1])
    y[:, -1].abs()
    y[:, 0] = 0
    return y


def partly_without_gradients(self, x):
    with paddle.no_grad():
        frozen = self.linear(x).mean(1, True) * 2
    used = x * 3
    first = used.sin()
    used.stop_gradient = True
    return first * frozen + used


def fills_an_empty_tensor(self, x):
    y = paddle.empty([1, x.shape[1] + 1, 4])
    y[:, 0], y[:, 1:] = 1, x
    return y


def passes_sizes(self, x):
    self.linear.steps = x.shape[1]
    return x.sum(1) / self.linear.steps


def writes_through_a_view(self, x):
    y = x * 2
    y[:, 0].zero_()
    return y


def counts_calls(self, x):
    self.calls += 1
    return x


def swallows_errors(self, x):
    try:
        steps = int(x.shape[1])
    except Exception:
        steps = 1
    return x * steps


class Reversed(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return -gradient


def with_out(self, x):
    result = paddle.zeros_like(x)
    paddle.matmul(x.detach(), self.linear.weight.detach(), out=result)
    return result


BATCHED = {
    "a branch on a size": lambda self, x: x.mean(1) if x.shape[1] > 6 else x.max(1),
    "a branch on paddle.shape": lambda self, x: x.mean(1) if paddle.shape(x)[1] % 2 else -x.mean(1),
    "min and max of sizes": lambda self, x: x[:, : min(x.shape[1], 8)].sum(1) / max(x.shape[1] - 6, 1),
    "rounding a size": lambda self, x: x[:, math.floor(x.shape[1] * 0.3) : round(x.shape[1] * 0.7)].sum(1),
    "a comparison of shapes": lambda self, x: x * (x.shape == (x * 2).shape) * (x.shape[::2] == (1, 4)),
    "the batch's size": lambda self, x: x * len(x) + sum(range(x.shape[0] + 2)) + int(x.shape[0]),
    "NumPy on sizes": lambda self, x: x.sum() / np.prod(x.shape[1:]) + np.float32(2) * x.shape[1],
    "NumPy's functions": lambda self, x: x.sum(1) / np.sqrt(x.shape[1]) * np.log(x.shape[1] + np.int64(1)),
    "in_dynamic_mode": lambda self, x: x * paddle.in_dynamic_mode(),
    "a new leaf": lambda self, x: x.detach().requires_grad_(True) * x,
    "an empty tensor": fills_an_empty_tensor,
    "recompute": lambda self, x: paddle.distributed.fleet.utils.recompute(self.linear, x),
    "isinstance": lambda self, x: (
        x * isinstance(x, paddle.Tensor) * isinstance(x.shape[1], int) * paddle.is_tensor(x)
    ),
    "a layer made in forward": lambda self, x: nn.AdaptiveAvgPool1D(2)(x.mT),
    "an array": lambda self, x: x * paddle.to_tensor(np.arange(4, dtype="float32")).to(x.place),
    "weights from parameters()": lambda self, x: (self.parameters()[1] * 2 + x) @ self.parameters()[0].T,
    "operations in place": in_place,
    "a write after a reshape": write_after_reshape,
    "no_grad and stop_gradient": partly_without_gradients,
    "sizes in attributes": passes_sizes,
}
ALONE = {
    "needs a size as a plain number": lambda self, x: sum(x[:, step] * step for step in range(x.shape[1])),
    "reads a tensor's values": lambda self, x: x if x.mean() > 0 else -x,
    "reads a tensor's values in Python": lambda self, x: x * float(self.linear.weight[0, 0]),
    "no rule covers kthvalue in the model": lambda self, x: x.kthvalue(2, 1)[0],
    "no rule covers indexing": lambda self, x: x[x > 0].sum(),
    "reads another view": writes_through_a_view,
    "calls the PyLayer Reversed": lambda self, x: Reversed.apply(x).mean(1),
    "plain number": swallows_errors,
    "passes the argument out=": with_out,
    "str": lambda self, x: x * len(f"{x.shape[1]}"),
    "calls paddle.grad": lambda self, x: paddle.grad(x.square().sum(), x, create_graph=True)[0],
    "calls paddle.Tensor": lambda self, x: x + paddle.Tensor(np.ones(4, "float32")),
}


@named(BATCHED)
def test_python_that_runs_on_the_batch(function):
    assert_exact(Module(function), SEQUENCES)


@pytest.mark.parametrize(("reason", "function"), ALONE.items(), ids=ALONE.keys())
def test_python_that_runs_one_sample_at_a_time(reason, function):
    model = Module(function)
    fast = exact(model)
    with pytest.warns(BatchWarning, match=reason):
        assert_exact(model, SEQUENCES, fast=fast)
    assert reason in fast.fallbacks[0]
    with pytest.raises(BatchError, match=reason):
        exact(model, strict=True)(*pad(SEQUENCES))


@pytest.mark.parametrize(
    "name", ["abs_", "clip_", "exp_", "floor_", "sigmoid_", "tanh_", "tril_", "zero_", "flatten_", "squeeze_"]
)
def test_a_method_in_place_changes_its_tensor(name):
    def function(x):
        y = x * 2
        getattr(y, name)(*[0.5] * (name == "clip_"))
        return y

    assert_exact(function, SEQUENCES)


def test_the_warning_points_at_the_callers_line():
    with pytest.warns(BatchWarning) as caught:
        exact(Module(ALONE["reads a tensor's values"]))(*pad(SEQUENCES))
    assert [warning.filename for warning in caught] == [__file__]


def test_side_effects_happen_for_each_sample_of_each_call():
    seen = []

    def appends(self, x):
        seen.append(x)
        return x

    counter = Module(counts_calls, calls=0)
    for model, count in ((counter, lambda: counter.calls), (Module(appends), lambda: len(seen))):
        fast = exact(model)
        with pytest.warns(BatchWarning, match="sets the attribute 'calls'|a call changes"):
            fast(*pad(SEQUENCES))
        before = count()
        fast(*pad(SEQUENCES))
        assert count() == 2 * before >= 2 * len(SEQUENCES)
    assert {type(x) for x in seen} == {paddle.Tensor}


def test_a_hook_sees_real_tensors_even_if_it_comes_later():
    model, shapes = Module(lambda self, x: x), []
    fast = exact(model)
    fast(*pad(SEQUENCES))
    model.linear.register_forward_post_hook(lambda layer, inputs, output: shapes.append(output.numpy().shape))
    with pytest.warns(BatchWarning, match=r"'linear' \(Linear\) has a hook"):
        fast(*pad(SEQUENCES))
    assert {shape[1:] for shape in shapes} == {sample.shape for sample in SEQUENCES}


def test_a_write_to_a_buffer_is_not_lost():
    model = Module(lambda self, x: x + self.total.add_(paddle.ones([1])), total=paddle.zeros([1]))
    with pytest.warns(BatchWarning, match="writes to one of the model's tensors"):
        exact(model)(*pad(SEQUENCES))
    assert model.total.item() >= len(SEQUENCES)


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: x * random.random(),
        lambda self, x: x * np.random.rand(),
        lambda self, x: x * self.rng.random(),
    ],
    ids=["Python", "NumPy", "its own generator"],
)
def test_a_random_choice_in_python_is_not_frozen(function):
    with pytest.warns(BatchWarning, match="draws random numbers|a call changes"):
        exact(Module(function, rng=np.random.default_rng(0)))(*pad(SEQUENCES))


def test_a_warning_names_what_makes_every_call_trace_again():
    model = Module(lambda self, x: x, history=[])
    fast = exact(model)

    def train():
        for step in range(8):
            model.history.append(step)
            fast(*pad(SEQUENCES))

    with pytest.warns(BatchWarning, match="in every call.*the attribute 'history' of Module") as caught:
        train()
    assert len(caught) == 1


def test_an_object_in_the_output_holds_real_tensors():
    with pytest.warns(BatchWarning, match="returns an object of the class SimpleNamespace"):
        results = exact(lambda x: (x, SimpleNamespace(y=x * 2))).per_sample(*pad(SEQUENCES))
    np.testing.assert_array_equal(results[1][1].y[0], SEQUENCES[1] * 2)


def traces_of(model):
    """A wrapper, and a list that grows whenever the model's Python runs."""
    fast, runs = exact(model, strict=True), []
    reader = fast._exact_driver.reader
    read = reader.read
    reader.read = lambda *arguments: runs.append(1) or read(*arguments)
    return fast, runs


def test_a_kept_tensor_is_the_padded_batch_and_passes_gradients():
    def keeps(self, x):
        self.features = x.tanh()
        self.has_run = True
        return self.features.mean(1)

    model = Module(keeps)
    fast, runs = traces_of(model)
    for samples in (SEQUENCES, SEQUENCES[:2], SEQUENCES[1:]):
        fast(*pad(samples))
        expected = [model.linear(paddle.to_tensor(sample)).tanh().numpy() for sample in samples]
        np.testing.assert_allclose(model.features.numpy(), pad(expected, 0)[0].numpy(), atol=1e-6)
    assert model.has_run
    assert len(runs) == 2
    model.features.sum().backward()
    assert np.abs(model.linear.weight.grad.numpy()).min() > 0


def stateful(self, x):
    y = (
        F.dropout(x, 0.5, training=False, mode=MODES[self.child.training])
        * self.gain
        * self.settings.gain
        * self.gains["a"][0]
    )
    return (y * GAIN * paddle.to_tensor(self.array) * self.buffer + self.child(x) * type(self).SCALE).mean(1)


class Stateful(Module):
    SCALE = 1.0

    def __init__(self):
        settings = {"gain": 2, "settings": SimpleNamespace(gain=3.0), "gains": {"a": [0.5]}}
        super().__init__(
            stateful, array=np.ones(4, "float32"), buffer=paddle.ones([4]), child=nn.Tanh(), **settings
        )
        self.eval()


CHANGES = {
    "a sublayer's mode": lambda model, patch: model.child.train(),
    "an attribute": lambda model, patch: setattr(model, "gain", 3),
    "a plain object": lambda model, patch: setattr(model.settings, "gain", 4.0),
    "a list in a dict": lambda model, patch: model.gains["a"].insert(0, 7.0),
    "an array": lambda model, patch: model.array.fill(2),
    "a global": lambda model, patch: patch.setitem(globals(), "GAIN", 5.0),
    "a class attribute": lambda model, patch: patch.setattr(Stateful, "SCALE", 2.0),
    "a sublayer": lambda model, patch: setattr(model, "child", nn.Sigmoid()),
    "a parameter": lambda model, patch: setattr(
        model.linear, "bias", paddle.create_parameter([4], "float32")
    ),
    "a parameter's values": lambda model, patch: model.linear.weight.set_value(paddle.eye(4)),
    "a buffer": lambda model, patch: setattr(model, "buffer", paddle.full([4], 3.0)),
    "a buffer's values": lambda model, patch: model.buffer.scale_(3),
}


@named(CHANGES)
def test_no_trace_goes_stale(function, monkeypatch):
    model = Stateful()
    fast = exact(model, strict=True)
    before = fast(*pad(SEQUENCES)).numpy()
    function(model, monkeypatch)
    assert not np.allclose(fast(*pad(SEQUENCES)).numpy(), before)
    assert_exact(model, SEQUENCES, fast=fast)


def test_a_parameter_that_is_unfrozen_gets_gradients():
    model = Module(lambda self, x: x.mean(1))
    fast = exact(model, strict=True)
    model.linear.weight.stop_gradient = True
    assert_exact(model, SEQUENCES, fast=fast)
    model.linear.weight.stop_gradient = False
    assert_exact(model, SEQUENCES, fast=fast)


def test_a_function_follows_the_tensors_and_layers_that_it_names():
    weight, layer = paddle.to_tensor(np.eye(4, dtype="float32"), stop_gradient=False), nn.Tanh()

    def function(x):
        return layer(x @ (weight * 2).T).mean(1)

    fast = exact(function, strict=True)
    assert_exact(function, SEQUENCES, fast=fast, weights=[weight])
    weight.set_value(weight + 1)
    assert_exact(function, SEQUENCES, fast=fast, weights=[weight])
    layer = nn.Sigmoid()
    assert_exact(function, SEQUENCES, fast=fast, weights=[weight])


def test_each_mode_is_traced_once():
    model = Stateful()
    fast, runs = traces_of(model)
    for samples in (SEQUENCES, SEQUENCES[:2], SEQUENCES[1:]):
        for switch in (fast.train, fast.eval):
            switch()
            model.gain = float("2")
            fast(*pad(samples))
    assert len(runs) == 2


def test_the_model_and_paddle_are_left_as_they_were():
    def snapshot():
        owners = [paddle.Tensor, paddle.pir.Value, nn.Layer, paddle.autograd.PyLayer, *model.sublayers(True)]
        return [{name: id(value) for name, value in vars(owner).items()} for owner in owners]

    for function in (passes_sizes, ALONE["calls the PyLayer Reversed"], lambda self, x: 1 / 0):
        model = Module(function)
        before = snapshot()
        try:
            exact(model, strict=True)(*pad(SEQUENCES))
        except BatchError:
            assert function is not passes_sizes
        assert snapshot() == before
        assert paddle.in_dynamic_mode()


def test_other_threads_stay_eager_during_a_trace():
    def waits(self, x):
        thread = threading.Thread(target=lambda: results.put((paddle.ones([2]) * 2)[:1].tolist()))
        thread.start()
        thread.join(20)
        return x

    results = queue.SimpleQueue()
    exact(Module(waits), strict=True)(*pad(SEQUENCES))
    assert results.get_nowait() == [2.0]


def test_equal_numbers_of_two_types_stay_apart():
    outputs = exact(lambda x: (x * 3.0, (x > 0).astype("int64") * 3))(paddle.ones([2, 4]), [4, 2])
    assert [output.dtype for output in outputs] == [paddle.float32, paddle.int64]
