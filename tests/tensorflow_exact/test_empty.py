"""Rows whose only size is 0 are fillers, unless `real_rows` or the dataset says that they are empty samples."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import anybatch as ab
from anybatch.tensorflow import exact
from tests.tensorflow_exact.checks import assert_close

TOKENS = tf.constant([[1, 2, 3], [0, 0, 0], [4, 1, 0], [0, 0, 0]])
SIZES = tf.constant([[3], [0], [2], [0]])
REAL = tf.constant([True, True, True, False])
TABLE = tf.Variable(np.arange(10, dtype="float32").reshape(5, 2) / 7)
BIAS = tf.Variable([1.0, -2.0])
REFUSED = r"\[has the sizes\] \[0"

pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True` was passed")


def bag(x):
    return tf.tanh(tf.reduce_sum(tf.gather(TABLE, x), 1) + BIAS)


def sample(row):
    return TOKENS[row : row + 1, : SIZES[row, 0]]


def with_gradients(function, *args):
    with tf.GradientTape() as tape:
        output = function(*args)
    return [output, *map(tf.convert_to_tensor, tape.gradient(output, [TABLE, BIAS]))]


def test_an_empty_sample_gets_its_own_loss_and_gradient_beside_a_filler_that_holds_nan():
    labels = tf.constant([1, 2, 3, np.nan])

    def loss(x, y):
        return tf.reduce_mean((tf.reduce_sum(bag(x), 1) - y) ** 2)

    def batched(sizes, real):
        return tf.reduce_sum(exact(loss)(TOKENS, labels, (sizes, None), real_rows=real))

    with pytest.warns(ab.BatchWarning, match="is empty"):
        found = with_gradients(batched, SIZES, REAL)
    expected = with_gradients(lambda: sum(loss(sample(row), labels[row : row + 1]) for row in range(3)))
    for ours, theirs in zip(found, expected):
        assert_close(ours, theirs)


def test_a_graph_refuses_an_empty_sample_and_skips_a_filler():
    fast = tf.function(exact(bag))
    with pytest.raises(tf.errors.InvalidArgumentError, match=REFUSED):
        fast(TOKENS, SIZES, real_rows=REAL)
    found = fast(TOKENS, SIZES, real_rows=tf.constant([True, False, True, False]))
    assert_close(found, bag(TOKENS[:1]) * [[1], [0], [0], [0]] + bag(sample(2)) * [[0], [0], [1], [0]])


@pytest.mark.parametrize("transform", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_a_batch_may_be_padded_to_no_length(transform):
    assert_close(transform(exact(bag))(sample(1), SIZES[1:2], real_rows=True), bag(sample(1)))


def test_the_model_is_never_run_on_an_empty_tensor_for_a_filler():
    # The kernel of this product ends the process if its input is empty.
    def model(x):
        return tf.reduce_sum(x[..., None] * tf.range(16.0), 1)

    waves = tf.cast(TOKENS, tf.float32)
    found = tf.function(exact(model))(waves, SIZES)
    assert_close(found, model(waves))


def classifier():
    keras.utils.set_random_seed(0)
    tokens = keras.Input((None,), dtype="int32")
    total = keras.layers.Lambda(lambda x: tf.reduce_sum(x, 1))(keras.layers.Embedding(5, 2)(tokens))
    model = keras.Model(tokens, keras.layers.Dense(1, bias_initializer="ones")(total))
    model.compile("sgd", "mse", metrics=["mae"])
    return model


def batches(samples, **options):
    return ab.tensorflow.batch(samples, 4, layouts={"0": ab.Pad(fill=0)}, with_sizes=True, **options)


def labelled(*lengths):
    return [(np.ones(length, "int32"), np.float32(length)) for length in lengths]


@pytest.mark.parametrize("step", ["fit", "evaluate", "predict"])
def test_keras_refuses_an_empty_sample_rather_than_leave_it_out(step):
    dataset = batches(labelled(3, 2, 0)).prefetch(1)
    with pytest.raises(tf.errors.InvalidArgumentError, match=REFUSED):
        getattr(exact(classifier()), step)(dataset, verbose=0)


def test_keras_refuses_an_empty_sample_of_a_tf_data_dataset():
    samples = tf.data.Dataset.range(3).map(lambda length: (tf.ones([length], tf.int32), 1.0))
    with pytest.raises(tf.errors.InvalidArgumentError, match=REFUSED):
        exact(classifier()).evaluate(batches(samples), verbose=0)


def test_keras_leaves_fillers_out_after_a_dataset_without_any():
    fast = exact(classifier())
    expected = fast.evaluate(batches(labelled(3, 2)), verbose=0)
    assert_close(fast.evaluate(batches(labelled(3, 2), max_shapes=1, fillers=True), verbose=0), expected)

    def filled(x):
        return tf.ensure_shape(tf.concat([x, tf.zeros_like(x)], 0), [4, *x.shape[1:]])

    by_hand = batches(labelled(3, 2)).map(lambda *element: tf.nest.map_structure(filled, element))
    assert_close(fast.evaluate(by_hand, verbose=0), expected)
    fast.evaluate(batches(labelled(3, 2)), verbose=0)
    fast.reset_metrics()
    assert_close(fast.test_step(next(iter(by_hand)))["loss"], expected[0])


def test_the_position_of_a_field_after_a_dropped_one_is_no_size():
    samples = [(x, "name", np.ones(1, "float32")) for x, _ in labelled(3, 2)]
    layouts = {"0": ab.Pad(fill=0), "1": ab.Drop()}
    dataset = ab.tensorflow.batch(samples, 4, layouts=layouts, with_sizes=True, max_shapes=1, fillers=True)
    assert len(exact(classifier()).predict(dataset, verbose=0)) == 2


def test_keras_tells_an_empty_input_from_a_filler_by_the_sizes_of_its_target():
    samples = [(x, np.ones(1, "float32")) for x, _ in labelled(3, 0)]
    with pytest.raises(tf.errors.InvalidArgumentError, match=REFUSED):
        exact(classifier()).predict(batches(samples, max_shapes=1, fillers=True), verbose=0)
