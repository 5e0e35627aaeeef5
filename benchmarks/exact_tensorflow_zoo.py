"""Keras models and a `tf.Module` over images, sequences and video, with weights under which padding matters."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers

VOCABULARY = 200
IMAGES = ((75, 64, 3), (50, 97, 3), (64, 66, 3))
SMALL_IMAGES = ((24, 32, 3), (40, 16, 3), (16, 24, 3))
FRAMES = ((23, 8), (9, 8), (16, 8))
TOKENS = ((11,), (4,), (7,))
CLIPS = ((9, 14, 12, 3), (4, 9, 17, 3), (6, 12, 12, 3))


class Case(NamedTuple):
    build: Callable[[], object]
    data: str
    shapes: tuple[tuple[int, ...], ...]
    dtype: str = "float32"


def application(name, **options):
    build = getattr(keras.applications, name)
    return build(weights=None, include_top=False, pooling="avg", input_shape=(None, None, 3), **options)


def normalised(x, convolution):
    return layers.ReLU()(layers.BatchNormalization()(convolution(x)))


def unet(width=8, depth=3):
    """Transposed convolutions and bilinear upsampling by turns. Sizes must be multiples of `2 ** depth`."""
    x = image = keras.Input((None, None, 3))
    skips = []
    for level in range(depth):
        skips.append(normalised(x, layers.Conv2D(width << level, 3, padding="same")))
        x = layers.MaxPooling2D()(skips[-1])
    x = normalised(x, layers.Conv2D(width << depth, 3, padding="same", dilation_rate=2))
    for level in reversed(range(depth)):
        if level % 2:
            x = layers.UpSampling2D(interpolation="bilinear")(x)
        else:
            x = layers.Conv2DTranspose(width << level, 3, strides=2, padding="same")(x)
        x = layers.Concatenate()([x, skips[level]])
        x = normalised(x, layers.Conv2D(width << level, 3, padding="same"))
    return keras.Model(image, layers.Conv2D(4, 1)(x))


class Positions(layers.Layer):
    """Adds a learned vector for each position."""

    def __init__(self, width):
        super().__init__()
        self.table = layers.Embedding(512, width)
        self.supports_masking = True

    def build(self, shape):
        self.table.build((None,))

    def call(self, x):
        return x + self.table(tf.range(tf.shape(x)[1]))


def encoded(x, width, depth, heads):
    x = Positions(width)(x)
    for _ in range(depth):
        attended = layers.MultiHeadAttention(heads, width // heads)(x, x)
        x = layers.LayerNormalization()(layers.Add()([x, attended]))
        mixed = layers.Dense(width)(layers.Dense(4 * width, activation="gelu")(x))
        x = layers.LayerNormalization()(layers.Add()([x, mixed]))
    return x


def transformer(width=32, depth=2, heads=4):
    tokens = keras.Input((None,), dtype="int32")
    x = encoded(layers.Embedding(VOCABULARY, width)(tokens), width, depth, heads)
    return keras.Model(tokens, layers.Dense(5)(layers.GlobalAveragePooling1D()(x)))


def vision_transformer(width=32, depth=2, heads=4):
    image = keras.Input((None, None, 3))
    patches = layers.Reshape((-1, width))(layers.Conv2D(width, 8, strides=8)(image))
    x = encoded(patches, width, depth, heads)
    return keras.Model(image, layers.Dense(5)(layers.GlobalAveragePooling1D()(x)))


def lstm(width=16):
    stack = [layers.LSTM(width, return_sequences=True), layers.LSTM(width), layers.Dense(5)]
    return keras.Sequential([keras.Input((None, 8)), *stack])


def bidirectional_gru(width=16):
    recurrent = layers.Bidirectional(layers.GRU(width, return_sequences=True))
    return keras.Sequential([keras.Input((None, 8)), recurrent, layers.Dense(5)])


def masked_tagger(width=16):
    """Token 0 is masked wherever it stands, also inside a sample."""
    embedding = layers.Embedding(VOCABULARY, width, mask_zero=True)
    recurrent = layers.Bidirectional(layers.LSTM(width, return_sequences=True))
    return keras.Sequential([keras.Input((None,), dtype="int32"), embedding, recurrent, layers.Dense(5)])


def temporal_convolutions(width=16):
    frames = keras.Input((None, 8))
    x = normalised(frames, layers.Conv1D(width, 5, strides=2, padding="same"))
    for dilation in (1, 2, 4):
        gate = layers.Conv1D(width, 3, padding="causal", dilation_rate=dilation, activation="tanh")(x)
        x = layers.Add()([x, layers.SeparableConv1D(width, 3, padding="same")(gate)])
    x = layers.AveragePooling1D(3, strides=2, padding="same")(x)
    return keras.Model(frames, layers.Dense(5)(layers.GlobalMaxPooling1D()(x)))


def video_convolutions(width=8):
    clip = keras.Input((None, None, None, 3))
    x = normalised(clip, layers.Conv3D(width, 3, strides=(1, 2, 2), padding="same"))
    x = layers.MaxPooling3D(2, padding="same")(x)
    x = layers.Add()([x, normalised(x, layers.Conv3D(width, 3, padding="same"))])
    return keras.Model(clip, layers.Dense(5)(layers.GlobalAveragePooling3D()(x)))


def convolutional_lstm(width=4):
    recurrent = layers.ConvLSTM2D(width, 3, padding="same")
    return keras.Sequential([keras.Input((None, 12, 12, 3)), recurrent, layers.GlobalAveragePooling2D()])


class StyleTransfer(tf.Module):
    """Reflected borders, instance normalisation, and a resize back to the input's own size."""

    def __init__(self, width=8):
        super().__init__()
        rng = np.random.default_rng(0)
        self.kernels = []
        for inputs, outputs in ((3, width), (width, width), (width, 3)):
            self.kernels.append(tf.Variable(rng.normal(0, 0.2, (3, 3, inputs, outputs)).astype("float32")))

    def convolve(self, x, kernel, stride):
        x = tf.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "REFLECT")
        x = tf.nn.conv2d(x, kernel, stride, "VALID")
        mean, variance = tf.nn.moments(x, (1, 2), keepdims=True)
        return (x - mean) * tf.math.rsqrt(variance + 1e-5)

    def __call__(self, image):
        x = tf.nn.leaky_relu(self.convolve(image, self.kernels[0], 2))
        x += self.convolve(x, self.kernels[1], 1)
        x = tf.image.resize(x, tf.shape(image)[1:3])
        return tf.tanh(self.convolve(x, self.kernels[2], 1))


LARGE_IMAGES = ((96, 80, 3), (75, 111, 3), (84, 90, 3))
APPLICATIONS = {
    "ResNet-50": Case(partial(application, "ResNet50"), "images", IMAGES),
    "MobileNetV2": Case(partial(application, "MobileNetV2"), "images", IMAGES),
    "MobileNetV3-Small": Case(
        partial(application, "MobileNetV3Small", include_preprocessing=False), "images", IMAGES
    ),
    "EfficientNet-B0": Case(partial(application, "EfficientNetB0"), "images", IMAGES),
    "EfficientNetV2-B0": Case(partial(application, "EfficientNetV2B0"), "images", IMAGES),
    "ConvNeXt-Tiny": Case(partial(application, "ConvNeXtTiny"), "images", IMAGES),
    "DenseNet-121": Case(partial(application, "DenseNet121"), "images", IMAGES),
    # In float32, rounding of 7e-6 in its outputs grows to 2e-2 in its gradients.
    "Inception-v3, in float64": Case(partial(application, "InceptionV3"), "images", LARGE_IMAGES, "float64"),
    "Xception": Case(partial(application, "Xception"), "images", LARGE_IMAGES),
    "VGG-16": Case(partial(application, "VGG16"), "images", IMAGES),
}
SMALL = {
    "U-Net": Case(unet, "images", SMALL_IMAGES),
    "Vision Transformer": Case(vision_transformer, "images", SMALL_IMAGES),
    "Style transfer (tf.Module)": Case(StyleTransfer, "images", ((21, 30, 3), (33, 14, 3), (16, 17, 3))),
    "Transformer encoder": Case(transformer, "tokens", TOKENS),
    "LSTM": Case(lstm, "frames", FRAMES),
    "Bidirectional GRU": Case(bidirectional_gru, "frames", FRAMES),
    "Bidirectional LSTM with a Keras mask": Case(masked_tagger, "tokens", TOKENS),
    "Dilated Conv1D": Case(temporal_convolutions, "frames", FRAMES),
    "Conv3D": Case(video_convolutions, "video", CLIPS),
    "ConvLSTM": Case(convolutional_lstm, "video", ((5, 12, 12, 3), (2, 12, 12, 3), (3, 12, 12, 3))),
}
CASES = APPLICATIONS | SMALL


def samples_of(case, seed=0):
    rng = np.random.default_rng(seed)
    samples = []
    for shape in case.shapes:
        if case.data == "tokens":
            tokens = rng.integers(1, VOCABULARY, shape, np.int32)
            tokens[1] = 0
            samples.append(tokens)
        else:
            samples.append(rng.normal(rng.normal(0, 0.3), 1, shape).astype(case.dtype))
    return samples


def calibrated(case):
    """The model with random biases and scales, and with the running statistics of data like its samples.

    As Keras initialises them, deep models give nearly the same output for any input, and would hide a leak.
    """
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy(case.dtype)
    try:
        model = case.build()
    finally:
        keras.mixed_precision.set_global_policy("float32")
    if not isinstance(model, keras.Model):
        return model
    rng = np.random.default_rng(1)
    for weight in model.trainable_weights:
        if len(weight.shape) == 1 or "bias" in weight.name:
            weight.assign_add(rng.normal(0, 0.1, weight.shape).astype(case.dtype))
    norms = [layer for layer in model.layers if isinstance(layer, layers.BatchNormalization)]
    if not norms:
        return model
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.momentum = 0.0
    alike = case._replace(shapes=case.shapes[:1] * 4)
    model(np.stack(samples_of(alike, seed=2)), training=True)
    for norm, momentum in zip(norms, momenta):
        norm.momentum = momentum
        # A channel that these few samples leave nearly constant would magnify rounding.
        norm.moving_variance.assign(norm.moving_variance + 0.1 * tf.reduce_mean(norm.moving_variance))
    return model
