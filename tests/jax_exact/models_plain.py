"""Architectures in plain `jax.numpy` and `jax.lax`."""

from itertools import pairwise

import numpy as np

from tests.jax_exact.models import Architecture, Model, jax, random_weights

jnp, lax = jax.numpy, jax.lax


def _layer(*shape):
    return {
        "kernel": jax.ShapeDtypeStruct(shape, np.float32),
        "bias": jax.ShapeDtypeStruct(shape[-1:], np.float32),
    }


def _convolve(layer, x, strides=1):
    rank = x.ndim - 2
    axes = "DHW"[-rank:]
    layout = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
    y = lax.conv_general_dilated(x, layer["kernel"], (strides,) * rank, "SAME", dimension_numbers=layout)
    return y + layer["bias"]


def _dense(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def _max_pool(x, window):
    return lax.reduce_window(x, -np.inf, lax.max, (1, *window, 1), (1, *window, 1), "SAME")


def c3d(full):
    """Three-dimensional convolutions and pooling, with a global mean in place of the fixed-size layers."""
    stages = [[64], [128], [256, 256], [512, 512], [512, 512]] if full else [[4], [8]]
    shapes, width = {"stages": []}, 3
    for stage in stages:
        shapes["stages"].append([_layer(3, 3, 3, *pair) for pair in pairwise([width, *stage])])
        width = stage[-1]
    shapes["head"] = _layer(width, 101)

    def apply(weights, x):
        for index, stage in enumerate(weights["stages"]):
            for layer in stage:
                x = jax.nn.relu(_convolve(layer, x))
            x = _max_pool(x, (2 if index else 1, 2, 2))
        return _dense(weights["head"], x.mean((1, 2, 3)))

    return Model(apply, random_weights(shapes))


def fcn(full):
    """FCN-8s on VGG-16: the scores of three strides, resized and added."""
    stages = [[64] * 2, [128] * 2, [256] * 3, [512] * 3, [512] * 3] if full else [[4], [8]]
    shapes, width = {"stages": []}, 3
    for stage in stages:
        shapes["stages"].append([_layer(3, 3, *pair) for pair in pairwise([width, *stage])])
        width = stage[-1]
    shapes["scores"] = [_layer(stage[-1], 21) for stage in stages[-3:]]

    def resized(x, like):
        return jax.image.resize(x, (*like.shape[:3], x.shape[3]), "bilinear", antialias=False)

    def apply(weights, images):
        x, features = images, []
        for stage in weights["stages"]:
            for layer in stage:
                x = jax.nn.relu(_convolve(layer, x))
            x = _max_pool(x, (2, 2))
            features.append(x)
        scores = None
        for layer, feature in zip(weights["scores"][::-1], features[::-1]):
            own = _dense(layer, feature)
            scores = own if scores is None else own + resized(scores, own)
        return resized(scores, images)

    return Model(apply, random_weights(shapes))


def _gru(weights, x, *, reverse):
    def step(state, projected):
        reset, update, new = jnp.split(projected, 3, axis=-1)
        own_reset, own_update, own_new = jnp.split(_dense(weights["state"], state), 3, axis=-1)
        update = jax.nn.sigmoid(update + own_update)
        candidate = jnp.tanh(new + jax.nn.sigmoid(reset + own_reset) * own_new)
        state = update * state + (1 - update) * candidate
        return state, state

    start = jnp.zeros((x.shape[0], weights["state"]["kernel"].shape[0]))
    return lax.scan(step, start, _dense(weights["input"], x).swapaxes(0, 1), reverse=reverse)[1].swapaxes(
        0, 1
    )


def deep_speech(full):
    """Deep Speech 2: strided convolutions over a normalised spectrogram, and bidirectional GRUs."""
    width, depth = (800, 5) if full else (8, 1)

    def cell():
        return {"input": _layer(width, 3 * width), "state": _layer(width, 3 * width)}

    shapes = {
        "convolutions": [_layer(11, 40, width), _layer(11, width, width)],
        "layers": [(cell(), cell()) for _ in range(depth)],
        "head": _layer(width, 29),
    }

    def apply(weights, x):
        x = (x - x.mean(1, keepdims=True)) / (x.std(1, keepdims=True) + 1e-5)
        for layer, strides in zip(weights["convolutions"], (2, 1)):
            x = jnp.clip(_convolve(layer, x, strides), 0, 20)
        for forward, backward in weights["layers"]:
            x = _gru(forward, x, reverse=False) + _gru(backward, x, reverse=True)
        return jax.nn.log_softmax(_dense(weights["head"], x))

    return Model(apply, random_weights(shapes))


ARCHITECTURES = [
    Architecture("FCN-8s", "jax.numpy", "images", fcn, [(70, 81, 3), (45, 66, 3), (64, 33, 3)]),
    Architecture("Deep Speech 2", "jax.numpy", "sequences", deep_speech, [(50, 40), (23, 40), (36, 40)]),
    Architecture("C3D", "jax.numpy", "video", c3d, [(8, 24, 27, 3), (5, 17, 22, 3), (7, 20, 15, 3)]),
]
