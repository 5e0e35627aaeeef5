"""Rows whose only size is 0 are fillers, unless `real_rows` says that they are empty samples."""

import numpy as np
import paddle
import pytest

from anybatch.paddle import exact

WAVES = paddle.to_tensor([[1.0, 2, 3], [0, 0, 0], [4, 1, 0], [0, 0, 0]])
SIZES = np.array([[3], [0], [2], [0]])
REAL = paddle.to_tensor([True, True, True, False])
RUNS_ALONE = pytest.mark.filterwarnings("ignore:exact runs samples one at a time.* is empty")


class Model(paddle.nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.bias = self.create_parameter([2], default_initializer=paddle.nn.initializer.Assign([1.0, -2.0]))

    def forward(self, x, *others):
        return self.function(x, self.bias, *others)


def bag(x, bias):
    return paddle.tanh(x.sum(1, keepdim=True) / 9 + bias)


def sample(row):
    return paddle.to_tensor(WAVES.numpy()[row : row + 1, : SIZES[row, 0]])


def assert_same(model, found, expected):
    np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-5)
    gradients = [paddle.grad(x.sum(), model.bias)[0].numpy() for x in (found, expected)]
    np.testing.assert_allclose(*gradients, rtol=1e-5, equal_nan=False)


@RUNS_ALONE
def test_an_empty_sample_gets_its_own_result_and_gradient():
    model = Model(bag)
    fast = exact(model)
    expected = paddle.concat([model(sample(row)) for row in range(4)])
    assert_same(model, fast(WAVES, SIZES, real_rows=True), expected)
    assert_same(model, fast.per_sample(WAVES, SIZES, real_rows=REAL)[1], model(sample(1)))
    assert_same(model, fast(WAVES, 0 * SIZES, real_rows=True)[:1], model(sample(1)))


@RUNS_ALONE
def test_an_empty_sample_meets_its_own_label_beside_a_filler_that_holds_nan():
    labels = paddle.to_tensor([1, 2, 3, np.nan])
    model = Model(lambda x, bias, y: ((bag(x, bias).sum(1) - y) ** 2).mean())
    expected = sum(model(sample(row), labels[row : row + 1]) for row in range(3))
    assert_same(model, exact(model)(WAVES, labels, (SIZES, None), real_rows=REAL).sum(), expected)


def test_a_filler_reaches_no_kernel_that_crashes_on_an_empty_input():
    lstm = paddle.nn.LSTM(1, 2)
    model = Model(lambda x, bias: lstm(x.unsqueeze(2))[0].sum(1) * bias)
    assert_same(model, exact(model)(WAVES, SIZES).sum(), (model(sample(0)) + model(sample(2))).sum())


def test_a_batch_may_be_padded_to_no_length():
    model = Model(bag)
    assert_same(model, exact(model)(sample(1), SIZES[1:2], real_rows=True), model(sample(1)))


def test_a_batch_of_fillers_alone_leaves_batch_norm_as_it_was():
    norm = paddle.nn.BatchNorm1D(3)
    output = exact(norm)(paddle.full([2, 3, 4], np.nan), np.zeros((2, 2), int))
    assert not output.numpy().any()
    assert norm._variance.numpy().tolist() == [1, 1, 1]
    output.sum().backward()
    assert norm.weight.grad.tolist() == norm.bias.grad.tolist() == [0, 0, 0]
