"""Rows whose only size is 0: empty samples, which fillers look like."""

import numpy as np
import paddle
import pytest

from anybatch.paddle import exact

WAVES = paddle.to_tensor([[1.0, 2, 3], [0, 0, 0], [4, 1, 0], [0, 0, 0]])
SIZES = np.array([[3], [0], [2], [0]])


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


def test_an_empty_sample_gets_its_own_result_and_gradient():
    model = Model(bag)
    assert_same(model, exact(model)(WAVES, SIZES), paddle.concat([model(sample(row)) for row in range(4)]))
    assert_same(model, exact(model).per_sample(WAVES, SIZES)[1], model(sample(1)))
    assert_same(model, exact(model)(WAVES, 0 * SIZES)[:1], model(sample(1)))


def test_an_empty_sample_meets_its_own_label_beside_a_filler_that_holds_nan():
    labels = paddle.to_tensor([1, 2, 3, np.nan])
    model = Model(lambda x, bias, y: ((bag(x, bias).sum(1) - y) ** 2).mean())
    expected = sum(model(sample(row), labels[row : row + 1]) for row in range(3))
    assert_same(model, exact(model)(WAVES, labels, (SIZES, None)).sum(), expected)


HOSTILE = {
    "NaN": lambda x, bias: x.sum(1, keepdim=True) / x.abs().sum(1, keepdim=True) * bias,
    "an error": lambda x, bias: x[:, 1].unsqueeze(1) * bias,
    "a gradient of NaN": lambda x, bias: ((x.sum(1, keepdim=True) * bias) ** 2).sum(1).sqrt(),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_filler_is_harmless_where_an_empty_sample_would_give(name):
    model = Model(HOSTILE[name])
    assert_same(model, exact(model)(WAVES, SIZES).sum(), (model(sample(0)) + model(sample(2))).sum())


def test_a_batch_may_be_padded_to_no_length():
    model = Model(bag)
    assert_same(model, exact(model)(sample(1), SIZES[1:2]), model(sample(1)))


def test_a_batch_of_fillers_alone_leaves_batch_norm_as_it_was():
    norm = paddle.nn.BatchNorm1D(3)
    output = exact(norm)(paddle.full([2, 3, 4], np.nan), np.zeros((2, 2), int))
    assert not output.numpy().any()
    assert norm._variance.numpy().tolist() == [1, 1, 1]
