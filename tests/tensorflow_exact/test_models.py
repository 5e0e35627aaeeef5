"""Whole architectures. `python -m benchmarks.exact_tensorflow_models` checks the large ones too."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from anybatch import BatchWarning
from anybatch.tensorflow import exact
from benchmarks.exact_tensorflow_models import MODES, TOLERANCE, measure, padded
from benchmarks.exact_tensorflow_zoo import CASES, SMALL, calibrated, samples_of
from tests.tensorflow_exact.checks import THOROUGH, arrays, assert_close, assert_exact

IN_A_GRAPH = {"U-Net": "unknown", "Bidirectional LSTM with a Keras mask": "unknown"}


@pytest.mark.parametrize("name", [*SMALL, "MobileNetV3-Small"])
def test_a_model_gives_the_loops_outputs_and_gradients_where_plain_padding_does_not(name):
    errors = measure(CASES[name], MODES if THOROUGH else [IN_A_GRAPH.get(name, "eager")])
    assert errors.output < TOLERANCE
    assert errors.gradient < TOLERANCE
    assert errors.plain_padding > 100 * TOLERANCE


def test_in_training_a_batch_of_equal_samples_gives_the_plain_models_outputs_and_statistics():
    case = CASES["U-Net"]._replace(shapes=[(16, 8, 3)] * 3)
    model, twin, samples = calibrated(case), calibrated(case), samples_of(case)
    batch = np.pad(np.stack(samples), [(0, 0), (0, 8), (0, 16), (0, 0)], constant_values=np.nan)
    outputs = tf.function(exact(model).__call__)(batch, tf.constant(case.shapes), training=True)
    assert_close(outputs[:, :16, :8], twin(np.stack(samples), training=True))
    for ours, theirs in zip(model.non_trainable_weights, twin.non_trainable_weights):
        assert_close(ours, theirs)


LAYERS = {
    "group norm": lambda: layers.GroupNormalization(2),
    "groups": lambda: layers.Conv1D(4, 3, padding="same", groups=2),
    "upsampling": lambda: layers.UpSampling1D(2),
    "cropping": lambda: layers.Cropping1D((1, 2)),
    "backwards": lambda: layers.SimpleRNN(3, go_backwards=True),
    "masking": lambda: keras.Sequential([layers.Masking(), layers.GlobalAveragePooling1D()]),
    "swish": lambda: layers.Dense(3, activation="swish"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_the_loops_outputs_and_gradients(name):
    layer, samples = LAYERS[name](), arrays((7, 4), (4, 4), (5, 4))
    layer(samples[0][None])
    assert_exact(layer, samples)


def test_causal_attention_in_half_precision():
    class Attend(layers.Layer):
        def __init__(self):
            super().__init__(dtype="mixed_float16")
            self.attention = layers.MultiHeadAttention(2, 4, dtype="mixed_float16")

        def build(self, shape):
            self.attention(tf.zeros((1, 1, 4)), tf.zeros((1, 1, 4)))

        def call(self, x):
            return self.attention(x, x, use_causal_mask=True)

    layer, samples = Attend(), arrays((7, 4), (4, 4))
    expected = layer(samples[1][None])
    outputs = exact(layer, strict=True)(*padded(samples))
    assert outputs.dtype == tf.float16
    assert_close(outputs[1:, :4], expected, 1e-2)


def test_time_distributed_is_right_or_refused():
    """In a graph with an unknown number of steps, that of Keras 3.16 returns as many steps as there are samples."""
    layer, samples = layers.TimeDistributed(layers.Dense(3)), arrays((7, 4), (4, 4))
    expected = layer(samples[1][None])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*time_distributed reads x.shape", BatchWarning)
        assert_close(exact(layer)(*padded(samples))[1:, :4], expected)
