"""Rows whose only size is 0: empty samples, which fillers look like."""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf

import anybatch as ab
from anybatch.tensorflow import exact
from tests.tensorflow_exact.checks import assert_close

TOKENS = tf.constant([[1, 2, 3], [0, 0, 0], [4, 1, 0], [0, 0, 0]])
SIZES = tf.constant([[3], [0], [2], [0]])
TABLE = tf.Variable(np.arange(10, dtype="float32").reshape(5, 2) / 7)
BIAS = tf.Variable([1.0, -2.0])
WAYS = {"eager": lambda f: f, "graph": tf.function, "XLA": partial(tf.function, jit_compile=True)}


def bag(x, bias=BIAS):
    return tf.tanh(tf.reduce_sum(tf.gather(TABLE, x), 1) + bias)


def sample(row):
    return TOKENS[row : row + 1, : SIZES[row, 0]]


def with_gradients(function, *args):
    with tf.GradientTape() as tape:
        output = function(*args)
    return [output, *map(tf.convert_to_tensor, tape.gradient(output, [TABLE, BIAS]))]


def assert_same(way, batched, alone):
    found = WAYS[way](lambda sizes: with_gradients(batched, sizes))(SIZES)
    for ours, theirs in zip(found, with_gradients(alone)):
        assert_close(ours, theirs)


@pytest.mark.parametrize("way", WAYS)
def test_an_empty_sample_gets_its_own_result_and_gradient(way):
    assert_same(
        way, partial(exact(bag), TOKENS), lambda: tf.concat([bag(sample(row)) for row in range(4)], 0)
    )


@pytest.mark.parametrize("way", ["eager", "graph"])
def test_the_gradient_of_an_empty_sample_reaches_a_captured_tensor(way):
    assert_same(
        way,
        lambda sizes: exact(partial(bag, bias=BIAS * 0.5))(TOKENS, sizes),
        lambda: tf.concat([bag(sample(row), BIAS * 0.5) for row in range(4)], 0),
    )


@pytest.mark.parametrize("way", ["eager", "graph"])
def test_an_empty_sample_meets_its_own_label_beside_a_filler_that_holds_nan(way):
    labels = tf.constant([1, 2, 3, np.nan])

    def loss(x, y):
        return tf.reduce_mean((tf.reduce_sum(bag(x), 1) - y) ** 2)

    assert_same(
        way,
        lambda sizes: tf.reduce_sum(exact(loss)(TOKENS, labels, (sizes, None))),
        lambda: sum(loss(sample(row), labels[row : row + 1]) for row in range(3)),
    )


HOSTILE = {
    "NaN": lambda x: tf.reduce_mean(tf.gather(TABLE, x), 1) * BIAS,
    "an error": lambda x: tf.gather(TABLE, x)[:, 0] * BIAS,
    "a gradient of NaN": lambda x: tf.sqrt(
        tf.reduce_sum((tf.reduce_sum(tf.gather(TABLE, x), 1) * BIAS) ** 2, 1)
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", HOSTILE)
def test_a_filler_is_harmless_where_an_empty_sample_would_give(name, way):
    model = HOSTILE[name]
    assert_same(
        way,
        lambda sizes: tf.reduce_sum(exact(model)(TOKENS, sizes)),
        lambda: tf.reduce_sum(model(sample(0)) + model(sample(2))),
    )


def test_a_filler_is_harmless_where_xla_cannot_differentiate_an_empty_sample():
    def model(x):
        kernel = TABLE[:3, :, None] * BIAS
        return tf.reduce_sum(tf.nn.conv1d(tf.gather(TABLE, x), kernel, 1, "SAME"), 1)

    assert_same(
        "XLA",
        lambda sizes: tf.reduce_sum(exact(model)(TOKENS, sizes)),
        lambda: tf.reduce_sum(model(sample(0)) + model(sample(2))),
    )


def test_per_sample_gives_an_empty_sample_its_result():
    assert_close(exact(bag).per_sample(TOKENS, SIZES)[1], bag(sample(1)))
    assert exact(HOSTILE["NaN"]).per_sample(TOKENS, SIZES)[1] is None


def test_a_possible_filler_changes_no_state():
    calls = tf.Variable(0, trainable=False)

    def counted(x):
        calls.assign_add(1)
        return bag(x)

    tf.function(exact(counted))(TOKENS, SIZES)
    assert calls == 1


def classifier(**options):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((None,), dtype="int32")
    total = keras.layers.Lambda(lambda x: tf.reduce_sum(x, 1))(keras.layers.Embedding(5, 2)(tokens))
    model = keras.Model(tokens, keras.layers.Dense(1, bias_initializer="ones", **options)(total))
    model.compile("sgd", "mse")
    return model


def test_a_possible_filler_adds_no_loss():
    fast = exact(classifier(activity_regularizer="l2"))
    assert fast(TOKENS, SIZES)[1] == 1
    with_fillers = sum(fast.losses)
    fast(TOKENS[::2], SIZES[::2])
    assert_close(with_fillers, sum(fast.losses))


def batches(samples, **options):
    return ab.tensorflow.batch(samples, 4, layouts={"0": ab.Pad(fill=0)}, with_sizes=True, **options)


def labelled(*lengths):
    return [(np.ones(length, "int32"), np.float32(length)) for length in lengths]


@pytest.mark.filterwarnings("ignore:`shuffle=True` was passed")
@pytest.mark.parametrize("step", ["fit", "evaluate", "predict"])
def test_keras_refuses_an_empty_sample_rather_than_leave_it_out(step):
    dataset = batches(labelled(3, 2, 0)).prefetch(1)
    with pytest.raises(tf.errors.InvalidArgumentError, match="empty sample"):
        getattr(exact(classifier()), step)(dataset, verbose=0)


def test_keras_refuses_an_empty_sample_of_a_tf_data_dataset():
    samples = tf.data.Dataset.range(3).map(lambda length: (tf.ones([length], tf.int32), 1.0))
    with pytest.raises(tf.errors.InvalidArgumentError, match="empty sample"):
        exact(classifier()).evaluate(batches(samples), verbose=0)


def test_keras_tells_an_empty_sample_from_a_filler_by_the_flag():
    fast = exact(classifier())
    expected = fast.evaluate(batches(labelled(3, 2)), verbose=0)
    assert_close(fast.evaluate(batches(labelled(3, 2), max_shapes=1), verbose=0), expected)
    assert_close(fast.evaluate(batches(labelled(3, 2), max_shapes=1, real="real"), verbose=0), expected)
    with pytest.raises(tf.errors.InvalidArgumentError, match="empty sample"):
        fast.evaluate(batches(labelled(3, 2, 0), max_shapes=1, real="real"), verbose=0)


def test_keras_tells_an_empty_input_from_a_filler_by_the_sizes_of_its_target():
    samples = [(x, np.ones(1, "float32")) for x, _ in labelled(3, 0)]
    with pytest.raises(tf.errors.InvalidArgumentError, match="empty sample"):
        exact(classifier()).predict(batches(samples, max_shapes=1), verbose=0)


@pytest.mark.parametrize("way", ["eager", "graph"])
def test_a_batch_may_be_padded_to_no_length(way):
    assert_close(WAYS[way](exact(bag))(sample(1), SIZES[1:2]), bag(sample(1)))
