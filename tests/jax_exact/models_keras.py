"""Architectures of `keras.applications` and Keras' own layers, on JAX. A shallow variant stops at an early layer."""

from functools import partial

import numpy as np

from tests.jax_exact.models import Architecture, Model, jax, random_sample, random_weights
from tests.support import need

keras = need("keras")
layers = keras.layers

IMAGES = [(70, 81, 3), (45, 66, 3), (64, 33, 3)]


def from_keras(make, *, calibration_shape=None):
    assert keras.backend.backend() == "jax", "Set KERAS_BACKEND=jax before Keras is imported."
    with keras.StatelessScope(initialize_variables=False):
        model = make()
    variables = [*model.trainable_variables, *model.non_trainable_variables]
    floats = {v.path: jax.ShapeDtypeStruct(v.shape, v.dtype) for v in variables if v.dtype == "float32"}

    def call(weights, batch, training=False):
        values = [weights.get(v.path, np.zeros(v.shape, v.dtype)) for v in variables]
        count = len(model.trainable_variables)
        return model.stateless_call(values[:count], values[count:], batch, training=training)

    weights = random_weights(floats)
    if calibration_shape is not None:
        weights |= _measured_statistics(model, partial(call, weights), calibration_shape)
    return Model(lambda weights, batch: call(weights, batch)[0], weights)


def _measured_statistics(model, call, shape):
    """Those of one batch. With arbitrary running statistics, a deep network's output forgets its input."""
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    rng = np.random.default_rng(2)
    batch = np.stack([random_sample(rng, shape) for _ in range(8)])
    values = jax.jit(lambda batch: call(batch, training=True)[1])(batch)
    measured = zip(model.non_trainable_variables, jax.device_get(values))
    return {variable.path: value for variable, value in measured if "moving" in variable.path}


def application(name, last_shallow_layer, full, **options):
    def make():
        body = getattr(keras.applications, name)(
            include_top=False, weights=None, input_shape=(None, None, 3), **options
        )
        features = body.output if full else body.get_layer(last_shallow_layer).output
        return keras.Model(body.input, layers.Dense(10)(layers.GlobalAveragePooling2D()(features)))

    return from_keras(make, calibration_shape=(64, 64, 3) if full or name == "EfficientNetB0" else None)


def conv_lstm(full):
    """It predicts the next frame. Keras needs frames of a fixed size for it, so only their number varies."""

    def make():
        x = clips = keras.Input((None, 16, 16, 3))
        for size in (5, 3, 1):
            x = layers.ConvLSTM2D(64, size, padding="same", return_sequences=True)(x)
            x = layers.BatchNormalization()(x)
        return keras.Model(clips, layers.Conv3D(3, 3, padding="same")(x))

    return from_keras(make)


def _images(name, application_name, last_shallow_layer=None, **options):
    build = partial(application, application_name, last_shallow_layer, **options)
    return Architecture(name, "Keras", "images", build, IMAGES)


ARCHITECTURES = [
    _images("MobileNetV3", "MobileNetV3Large", "expanded_conv_3_project_bn", include_preprocessing=False),
    _images("EfficientNet-B0", "EfficientNetB0", "block2a_project_bn"),
]
FULL_SIZE_ONLY = [
    _images("ResNet-50", "ResNet50"),
    Architecture("ConvLSTM", "Keras", "video", conv_lstm, [(6, 16, 16, 3), (3, 16, 16, 3), (5, 16, 16, 3)]),
]
