"""Python that branches on `x.shape[1]`, which is None in a trace, is right or refused."""

import math

import numpy as np
import pytest
import tensorflow as tf

import anybatch as ab
from anybatch.tensorflow import exact
from tests.tensorflow_exact.checks import arrays, assert_close

SAMPLES = arrays((7, 2), (12, 2))
BATCH, SIZES = ab.collate([{"x": sample} for sample in SAMPLES])["x"], np.array([[7, 2], [12, 2]])
SPECS = [tf.TensorSpec([None, None, 2]), tf.TensorSpec([None, 2], tf.int64)]
# These are not among the constants of the functions below, where the made-up samples get their lengths.
WINDOW, SPECIAL, LONG, STRIDE = 7, {7}, 2000, 3


def pooled(x):
    return tf.reduce_mean(x, 1)


def in_a_graph(model):
    return tf.function(lambda x, sizes: exact(model)(x, sizes), input_signature=SPECS)(BATCH, SIZES)


def alone(model):
    return np.concatenate([model(tf.constant(sample[None])) for sample in SAMPLES])


def by_window(x):
    return pooled(x) * (2 if x.shape[1] == WINDOW else 1)


def by_remainder(x):
    _, steps, _ = x.shape
    return pooled(x) * (2 if steps is not None and steps % STRIDE else 1)


def steps_of(x):
    """It holds no number that would suggest a length to try."""
    _, steps, _ = x.shape
    return steps


BRANCHES = {
    "a global": by_window,
    "a set": lambda x: pooled(x) * (2 if x.shape[1] in SPECIAL else 1),
    "a whole shape": lambda x: pooled(x) * (2 if x.shape[1:] == (WINDOW, 2) else 1),
    "a later tensor": lambda x: pooled(x) * (2 if x[:, ::STRIDE].shape.as_list()[1] == STRIDE else 1),
    "a long sample": lambda x: pooled(x) * (2 if (x.shape[1] or 0) > LONG else 1),
    "a remainder": by_remainder,
    "int": lambda x: pooled(x) * (2 if int(x.shape[1] or 0) > LONG else 1),
    "int of a length from a helper": lambda x: pooled(x) * (2 if int(steps_of(x) or 0) > LONG else 1),
    "a rounded length": lambda x: pooled(x) * (2 if math.ceil((x.shape[1] or 0) / STRIDE) > LONG else 1),
    "a NumPy function": lambda x: pooled(x) * (2 if np.maximum(x.shape[1] or 0, 1) > LONG else 1),
    "a NumPy array": lambda x: pooled(x) * (2 if np.array(x.shape[1] or 0) > LONG else 1),
    "a NumPy scalar": lambda x: pooled(x) * (2 if np.int64(x.shape[1] or 0) > LONG else 1),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_that_made_up_samples_would_miss_is_refused_in_a_graph(name):
    with pytest.raises(ab.BatchError, match=r"reads x\.shape"):
        in_a_graph(BRANCHES[name])


def test_in_a_graph_of_static_shapes_the_shorter_sample_is_refused():
    with pytest.raises(tf.errors.InvalidArgumentError, match="branches on a length"):
        tf.function(exact(by_window))(tf.constant(BATCH), tf.constant(SIZES))


def test_a_branch_is_refused_in_a_model_that_reads_a_tensor_of_the_enclosing_graph():
    @tf.function(input_signature=[*SPECS, tf.TensorSpec(())])
    def step(batch, sizes, gain):
        return exact(lambda x: by_window(x * gain))(batch, sizes)

    with pytest.raises(ab.BatchError, match=r"reads x\.shape"):
        step(tf.constant(BATCH), tf.constant(SIZES), tf.constant(2.0))


def test_a_branch_is_followed_in_a_model_that_draws_random_numbers():
    def model(x):
        return by_window(x + 0 * tf.random.uniform(tf.shape(x)))

    with pytest.warns(ab.BatchWarning, match=r"reads x\.shape"):
        assert_close(exact(model)(tf.constant(BATCH), SIZES), alone(model))


def test_a_branch_inside_a_cached_function_is_refused_by_every_call():
    inner = tf.function(by_window)
    for _ in range(2):
        with pytest.raises(ab.BatchError, match=r"reads x\.shape"):
            exact(lambda x: inner(x))(tf.constant(BATCH), SIZES)
        with pytest.raises(ab.BatchError, match=r"reads x\.shape"):
            in_a_graph(lambda x: inner(x))


def validating(x):
    y = 2 * x
    assert x.shape[1] == y.shape[1]
    if x.shape[1] is not None and x.shape[1] > LONG:
        raise ValueError("too long")
    return pooled(y)


def branching_in_the_graph(x):
    steps = x.shape[1] or tf.shape(x)[1]
    y = pooled(x)
    if steps > WINDOW:
        y = 2 * y
    return y


def converting_its_channels(x):
    scores = tf.matmul(x, x, transpose_b=True) / math.sqrt(x.shape[-1])
    steps = scores.shape[-1] or tf.shape(scores)[-1]
    return pooled(scores @ x) / tf.cast(steps, x.dtype)


def padding_to_a_multiple(x):
    steps = steps_of(x) or tf.shape(x)[1]
    missing = -steps % 5
    if missing > 0:
        x = tf.pad(x, [[0, 0], [0, missing], [0, 0]])
    return pooled(x)


def negating_a_length(x):
    steps = x.shape[1] or tf.shape(x)[1]
    return pooled(tf.pad(x[:, -(steps // 2 + 1) :], [[0, 0], [0, -steps % 4], [0, 0]]))


@pytest.mark.parametrize(
    "model",
    [
        validating,
        branching_in_the_graph,
        converting_its_channels,
        padding_to_a_multiple,
        negating_a_length,
        lambda x: tf.function(validating)(x),
    ],
)
def test_a_comparison_that_changes_no_result_is_accepted_in_a_graph(model):
    assert_close(in_a_graph(model), alone(model))
