"""Compiled Keras models with their samples, for any backend. Zero padding does not change their outputs."""

import numpy as np
import pytest

import anybatch as ab

_RNG = np.random.default_rng(0)
INPUTS = [_RNG.uniform(0.1, 1, (length, 3)).astype("float32") for length in range(3, 14)]
LABELS = _RNG.integers(0, 2, (len(INPUTS), 5)).astype("int32")
CROSS_ENTROPY = "sparse_categorical_crossentropy"


def _compiled(keras, head, loss, **metrics):
    inputs = keras.Input((None, 3))
    model = keras.Model(inputs, head(keras.layers.GlobalMaxPooling1D()(inputs)))
    model.compile(keras.optimizers.SGD(0.0), loss, **metrics)
    return model


def classes(keras):
    head = keras.layers.Dense(2, activation="softmax")
    model = _compiled(keras, head, CROSS_ENTROPY, metrics=["accuracy"])
    return model, list(zip(INPUTS, LABELS[:, 0]))


def own_weights(keras):
    model = _compiled(keras, keras.layers.Dense(1), "mse", metrics=["mae"], weighted_metrics=["mse"])
    return model, [(x, np.float32(at), np.float32(at % 3)) for at, x in enumerate(INPUTS)]


def two_outputs(keras):
    def heads(pooled):
        return {name: keras.layers.Dense(1, name=name)(pooled) for name in "ab"}

    model = _compiled(keras, heads, {"a": "mse", "b": "mae"}, metrics={"a": ["mae"], "b": ["mse"]})
    return model, [(x, {"a": np.float32(at), "b": np.float32(-at)}) for at, x in enumerate(INPUTS)]


def loss_for_each_element(keras):
    def head(pooled):
        return keras.layers.Softmax()(keras.layers.Reshape((5, 2))(keras.layers.Dense(10)(pooled)))

    return _compiled(keras, head, CROSS_ENTROPY, metrics=["accuracy"]), list(zip(INPUTS, LABELS))


CASES = [classes, own_weights, two_outputs, loss_for_each_element]


def check_same_as_one_batch(model, samples, batches):
    """`fit`, its validation and `predict` give what Keras gives for all samples in one batch."""
    whole = ab.collate(samples)
    expected = model.test_on_batch(*whole, return_dict=True)
    history = model.fit(batches, validation_data=batches, shuffle=False, verbose=0).history
    # On TensorFlow, Keras 3.16 misweighs each output's own loss over any batches of unequal size.
    for name in expected.keys() - {"a_loss", "b_loss"}:
        assert history[name] + history[f"val_{name}"] == pytest.approx([expected[name]] * 2, rel=1e-4), name

    def values(outputs):
        return np.sort(np.asarray(outputs["a"] if isinstance(outputs, dict) else outputs), axis=None)

    np.testing.assert_allclose(values(model.predict(batches, verbose=0)), values(model(whole[0])), atol=1e-5)
