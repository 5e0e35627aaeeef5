import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from anybatch.tensorflow import check_padding

rng = np.random.default_rng(0)
FRAMES = [rng.normal(size=(length, 3)).astype("float32") for length in (5, 12, 8)]


def test_a_model_that_ignores_padding_passes():
    assert check_padding(keras.Sequential([layers.Dense(4), layers.Dropout(0.5)]), FRAMES).ok


def test_the_first_layer_that_leaks_is_named_inside_a_nested_model():
    inner = keras.Sequential(
        [
            layers.Dense(4, bias_initializer="ones"),
            layers.Conv1D(4, 3, padding="same", name="wide"),
            layers.GlobalAveragePooling1D(),
        ],
        name="backbone",
    )
    frames = keras.Input((None, 3))
    report = check_padding(keras.Model(frames, layers.Dense(2)(inner(frames))), FRAMES)
    assert (report.ok, report.module, report.cause) == (False, "backbone.wide", "content")
    assert "'backbone.wide' (Conv1D)" in str(report)
    assert "anybatch.tensorflow.exact(model)(batch, sizes)" in str(report)


def test_a_recurrent_layer_is_named_and_not_its_cell():
    model = keras.Sequential([layers.Dense(4), layers.GRU(3, name="memory")])
    assert check_padding(model, FRAMES).module == "memory"


class Centre(tf.Module):
    @tf.function
    def __call__(self, x):
        return x - tf.reduce_mean(x, 1, keepdims=True)


class Double(tf.Module):
    def __call__(self, x):
        return 2 * x


class Quadruple(Double):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Stack(tf.Module):
    def __init__(self, *blocks):
        self.blocks = list(blocks)
        self.calls = tf.Variable(0, trainable=False)

    def __call__(self, x, training):
        assert training is False
        self.calls.assign_add(1)
        for block in self.blocks:
            x = block(x)
        return x


def test_a_module_is_named_by_its_attribute_and_left_as_it_was():
    model = Stack(Double(), Quadruple(), Centre(), Centre(), layers.Dense(2))
    kinds = [Stack, Double, Quadruple, Centre, layers.Dense]
    before = [vars(kind).get("__call__") for kind in kinds]
    assert check_padding(model, FRAMES).module == "blocks.2"
    assert [vars(kind).get("__call__") for kind in kinds] == before
    assert model.calls.numpy() == 0
    assert not tf.config.functions_run_eagerly()


def test_an_error_in_the_model_leaves_no_trace():
    class FailsWhenWatched(tf.Module):
        def __call__(self, x):
            if tf.config.functions_run_eagerly():
                raise KeyError("watched")
            return tf.reduce_mean(x, 1)

    original = FailsWhenWatched.__call__
    with pytest.raises(KeyError, match="watched"):
        check_padding(FailsWhenWatched(), FRAMES)
    assert FailsWhenWatched.__call__ is original
    assert not tf.config.functions_run_eagerly()


def test_code_between_layers_is_laid_to_the_layer_that_runs_it():
    class Block(layers.Layer):
        def __init__(self):
            super().__init__(name="block")
            self.dense = layers.Dense(2, name="after")

        def build(self, shape):
            self.dense.build(shape)

        def call(self, x):
            return self.dense(x / tf.cast(tf.shape(x)[1], x.dtype))

    report = check_padding(keras.Sequential([layers.Dense(3), Block()]), FRAMES)
    assert report.module == "block"
    assert "before it calls 'block.after'" in str(report)
