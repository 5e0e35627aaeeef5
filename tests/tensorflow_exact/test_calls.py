"""State, randomness, fallbacks and errors of a call."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import anybatch as ab
from anybatch.tensorflow import exact, predict
from benchmarks.exact_tensorflow_models import padded
from tests.tensorflow_exact.checks import arrays, assert_close, assert_exact

FRAMES = arrays((7, 3), (4, 3), (5, 3))
BATCH, SIZES = padded(FRAMES)


def alone(model, **options):
    return np.concatenate([model(tf.constant(frames[None]), **options) for frames in FRAMES])


def in_a_graph(model, **options):
    fast = exact(model)
    return tf.function(lambda batch, sizes: fast(batch, sizes), **options)(BATCH, tf.constant(SIZES))


def pooled(x):
    return tf.reduce_mean(x, 1)


def test_a_change_of_an_attribute_of_training_or_of_trainable_is_seen_by_the_next_call():
    norm, scale = layers.BatchNormalization(momentum=0.5), layers.Rescaling(2.0)
    model = keras.Sequential([keras.Input((None, 3)), scale, norm, layers.GlobalAveragePooling1D()])
    fast = exact(model, strict=True)
    assert_close(fast(BATCH, SIZES), alone(model))
    scale.scale = 3.0
    assert_close(fast(BATCH, SIZES), alone(model))
    fast.trainable = False
    assert_close(fast(BATCH, SIZES, training=True), alone(model))
    assert not norm.moving_mean.numpy().any()
    fast.trainable = True
    fast(BATCH, SIZES, training=True)
    assert_close(norm.moving_mean, 1.5 * np.concatenate(FRAMES).mean(0))


class Counting(tf.Module):
    def __init__(self):
        self.count = tf.Variable(1.0, trainable=False)
        self.gain = 1.0
        self.kernel = None

    def __call__(self, x):
        if self.kernel is None:
            self.kernel = tf.Variable(tf.ones(x.shape[-1]))
        before = self.count.read_value()
        self.count.assign_add(1.0)
        return pooled(x * self.kernel) * self.gain * before + self.count


@pytest.mark.parametrize("is_graph", [False, True])
def test_a_module_makes_reads_and_writes_its_variables_in_order_and_once_a_batch(is_graph):
    module = Counting()
    fast = exact(module, strict=True)
    fast.gain = 2.0
    call = tf.function(fast.__call__) if is_graph else fast
    for before in (1, 2):
        with tf.GradientTape() as tape:
            outputs = call(BATCH, tf.constant(SIZES))
        assert_close(outputs, 2 * before * alone(pooled) + before + 1)
        assert_close(tape.gradient(outputs, fast.trainable_variables)[0], 2 * before * alone(pooled).sum(0))


def test_a_tensor_that_the_model_closes_over_gets_its_gradient():
    gain = tf.ones(3)
    with tf.GradientTape() as tape:
        tape.watch(gain)
        outputs = exact(lambda x: pooled(x * gain))(BATCH, SIZES)
    assert_close(tape.gradient(outputs, gain), alone(pooled).sum(0))


@pytest.mark.parametrize("noise", ["keras", "tensorflow"])
def test_dropout_draws_anew_for_each_sample_and_each_call(noise):
    layer = layers.Dropout(0.5)
    fast = exact(lambda x: layer(x, training=True) if noise == "keras" else tf.nn.dropout(x, 0.5))

    def twice():
        return [fast(tf.ones((2, 300)), tf.constant([[300], [200]])) for _ in range(2)]

    for first, second in (twice(), tf.function(twice)()):
        assert np.unique(first).tolist() == [0, 2]
        assert 0.8 < np.mean(first[1, :200]) < 1.2
        assert not first[1, 200:].numpy().any()
        assert not np.array_equal(first[0, :200], first[1, :200])
        assert not np.array_equal(first, second)


def test_several_inputs_and_outputs_and_texts():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [1.0, 2.0]), -1.0)

    def model(x, words, *, gain):
        return {"joined": tf.concat([x[..., 0], table.lookup(words)], 1) * gain, "total": tf.reduce_sum(x)}

    words = tf.constant([["a", "b"], ["b", "a"], ["c", ""]])
    fast = exact(model, strict=True, with_sizes=True)
    for call in (fast, tf.function(fast.__call__)):
        outputs, sizes = call(BATCH, words, (tf.constant(SIZES), tf.constant([[2], [1], [1]])), gain=2)
        assert sizes["joined"].numpy().tolist() == [[9], [5], [6]]
        assert_close(outputs["joined"][1, :6], 2 * np.array([*FRAMES[1][:, 0], 2, 0]))
        assert_close(outputs["total"], [frames.sum() for frames in FRAMES])
    assert fast.per_sample(BATCH, words, (SIZES, None), gain=1)[1]["joined"].shape == (1, 6)


def positive_part(x):
    return pooled(x)[:, 0] * tf.reduce_sum(tf.boolean_mask(x, x > 0))


@tf.custom_gradient
def clipped_gradient(x):
    return tf.identity(x), lambda upstream: tf.clip_by_norm(upstream, 0.1)


def by_length(x):
    return pooled(x) * (2 if x.shape[1] == 4 else 1)


CANNOT_BATCH = {
    "Where": positive_part,
    "custom gradient": lambda x: pooled(clipped_gradient(x)),
    "numpy": lambda x: tf.constant(x.numpy().mean(1)),
    r"by_length\(\) .* reads x.shape": by_length,
}


@pytest.mark.parametrize("reason", CANNOT_BATCH)
def test_what_cannot_run_as_a_batch_runs_per_sample_or_raises_with_its_name(reason):
    model = CANNOT_BATCH[reason]
    fast = exact(model)
    with pytest.warns(ab.BatchWarning, match=reason) as caught:
        assert_close(fast(BATCH, SIZES), alone(model))
    assert caught[0].filename == __file__
    assert len(fast.fallbacks) == 1
    with pytest.raises(ab.BatchError, match=reason):
        exact(model, strict=True)(BATCH, SIZES)
    with pytest.raises(ab.BatchError, match=reason):
        in_a_graph(
            model, input_signature=[tf.TensorSpec([None, None, 3]), tf.TensorSpec([None, 2], tf.int64)]
        )


def test_a_branch_on_a_length_raises_in_a_graph_of_static_shapes_too():
    with pytest.raises(tf.errors.InvalidArgumentError, match="branches on a length"):
        in_a_graph(by_length)


def test_python_may_read_the_static_shape_if_that_changes_nothing():
    def model(x):
        _, steps, channels = x.shape
        steps = tf.shape(x)[1] if steps is None else steps
        return tf.reshape(x, [-1, steps * channels]) / channels

    originals = dict(vars(tf.TensorShape))
    assert_exact(model, FRAMES, "eager", "static")
    assert dict(vars(tf.TensorShape)) == originals


def test_a_branch_on_the_number_of_channels_is_followed_in_a_graph():
    def model(x):
        return pooled(x) * (2 if x.shape[-1] == 3 else 1)

    assert_close(in_a_graph(model), alone(model))


def test_a_fallback_moves_state_once_for_each_sample():
    total = tf.Module()
    total.sum = tf.Variable(0.0, trainable=False)

    class Summing(tf.Module):
        def __init__(self):
            self.total = total

        def __call__(self, x):
            self.total.sum.assign_add(tf.reduce_sum(x))
            return pooled(x)

    with pytest.warns(ab.BatchWarning, match="writes one sample's values"):
        exact(Summing())(BATCH, SIZES)
    assert_close(total.sum, np.concatenate(FRAMES).sum())


def test_batch_norm_in_training_never_runs_per_sample():
    model = keras.Sequential([layers.BatchNormalization(), layers.Lambda(positive_part, output_shape=())])
    with pytest.raises(ab.BatchError, match="BatchNorm in training needs all the samples"):
        exact(model)(BATCH, SIZES, training=True)


def test_a_statistic_of_one_channel_never_runs_per_sample_but_a_mean_of_everything_does():
    def centred(axes):
        return lambda x: positive_part(x[..., :1] - tf.reduce_mean(x[..., :1], axes, keepdims=True))

    with pytest.raises(ab.BatchError, match="BatchNorm in training needs all the samples"):
        exact(centred([0, 1]))(BATCH, SIZES)
    with pytest.warns(ab.BatchWarning, match="Where"):
        exact(centred(None))(BATCH, SIZES)


def test_an_assertion_sees_the_real_elements_alone():
    def model(x):
        tf.debugging.assert_positive(x, "must be positive")
        return pooled(tf.debugging.check_numerics(x, "must be finite"))

    fast = exact(model, strict=True)
    assert_close(fast(tf.abs(BATCH), SIZES), alone(lambda x: pooled(tf.abs(x))))
    with pytest.raises(tf.errors.InvalidArgumentError, match="must be positive"):
        fast(BATCH, SIZES)


def test_a_sample_that_the_model_rejects_raises_or_under_xla_is_nan():
    def model(x):
        return pooled(tf.nn.conv1d(x, tf.ones((5, 3, 1)), 1, "VALID"))

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"batch item\] \[1\] \[has the sizes\] \[4 3\]"):
        in_a_graph(model)
    assert np.isnan(in_a_graph(model, jit_compile=True))[:, 0].tolist() == [False, True, False]


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="exact takes a Keras model"):
        exact(layers.Dense)
    with pytest.raises(ab.BatchError, match="RaggedTensor"):
        exact(pooled)(tf.ragged.constant([[1.0], [1.0, 2.0]]), [[1], [2]])


def test_predict_gives_each_samples_own_result_in_order():
    stack = [layers.Conv1D(2, 3, padding="same", bias_initializer="ones"), layers.BatchNormalization()]
    model = keras.Sequential(
        [keras.Input((None, 3)), *stack, layers.Dropout(0.5), layers.Conv1D(2, 3, 2, "same")]
    )
    samples = arrays(*[(length, 3) for length in (9, 3, 20, 4, 8, 19, 3)])
    for given in (model, exact(model)):
        results = predict(given, samples, batch_size=3, strict=True)
        for result, sample in zip(results, samples, strict=True):
            assert_close(result, model(sample[None])[0])


def test_predict_checks_each_new_length_of_a_model_that_reads_the_static_shape():
    samples = arrays(*[(length, 3) for length in (9, 8, 5, 4, 3, 2, 1, 1)])
    with pytest.warns(ab.BatchWarning, match="reads x.shape"):
        results = predict(by_length, samples, batch_size=2)
    assert_close(results, [by_length(sample[None])[0] for sample in samples])


def test_predict_names_the_sample_that_fails():
    samples = [np.array(tokens, "int32") for tokens in ([1, 2], [1, 7, 2], [0])]
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?i)sample 1"):
        predict(lambda tokens: tf.gather(tf.ones((4, 2)), tokens), samples)


def test_a_strided_pointwise_convolution_of_few_channels_avoids_the_kernel_that_corrupts_the_heap():
    """The loop would meet that kernel too, so the reference is a product."""
    batch, sizes = padded(arrays((3, 5, 2), (4, 1, 2)), margin=1)
    weight = tf.Variable(arrays((1, 1, 2, 2))[0])

    def model(x):
        shape = tf.shape(x)
        return tf.nn.conv2d_transpose(tf.nn.conv2d(x, weight, 2, "SAME"), weight, shape, 2, "SAME")

    def reference(x):
        rows, columns = (tf.cast(1 - tf.range(tf.shape(x)[axis]) % 2, x.dtype) for axis in (1, 2))
        return (
            x @ tf.matmul(weight[0, 0], weight[0, 0], transpose_b=True) * (rows[:, None] * columns)[..., None]
        )

    def gradients(function):
        with tf.GradientTape() as tape:
            output = exact(function, strict=True)(batch, sizes)
            loss = tf.reduce_sum(tf.sin(output))
        return output, tape.gradient(loss, weight)

    traced = tf.function(lambda: gradients(model), autograph=False).get_concrete_function()
    of_weights = [op for op in traced.graph.get_operations() if op.type == "Conv2DBackpropFilter"]
    assert len(of_weights) == 2
    for op in of_weights:
        assert max(op.get_attr("strides")) == 1 or op.inputs[0].shape[-1] >= 16
    for found, expected in zip(traced(), gradients(reference)):
        assert_close(found, expected)
