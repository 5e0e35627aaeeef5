"""Architectures in Flax, linen and NNX."""

from functools import partial

import numpy as np

from tests.jax_exact.models import VOCABULARY, Architecture, Model, jax, random_weights
from tests.support import need

nn, nnx = need("flax.linen"), need("flax.nnx")
jnp = jax.numpy


def from_linen(module, example, **options):
    shapes = jax.eval_shape(module.init, jax.random.key(0), example)
    return Model(module.apply, random_weights(shapes, **options))


def from_nnx(make, **options):
    module = nnx.eval_shape(lambda: make(nnx.Rngs(0)))
    module.eval()
    graph, shapes = nnx.split(module)
    return Model(lambda state, x: nnx.merge(graph, state)(x), random_weights(shapes, **options))


def sinusoids(length, width):
    angles = jnp.arange(length)[:, None] / 10000 ** (jnp.arange(0, width, 2) / width)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


class ResNet(nn.Module):
    """With bottleneck blocks, which stride in their middle convolution."""

    depths: tuple[int, ...] = (3, 4, 6, 3)
    width: int = 64
    classes: int = 1000

    @nn.compact
    def __call__(self, x, train=False):
        def unit(x, features, size, strides=1):
            x = nn.Conv(features, (size, size), strides, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=not train)(x)

        x = nn.max_pool(nn.relu(unit(x, self.width, 7, 2)), (3, 3), (2, 2), "SAME")
        for stage, depth in enumerate(self.depths):
            width = self.width * 2**stage
            for block in range(depth):
                strides = 2 if stage and not block else 1
                y = nn.relu(unit(x, width, 1))
                y = unit(nn.relu(unit(y, width, 3, strides)), 4 * width, 1)
                if not block:
                    x = unit(x, 4 * width, 1, strides)
                x = nn.relu(x + y)
        return nn.Dense(self.classes)(x.mean((1, 2)))


class TransformerEncoder(nn.Module):
    """The base model of "Attention Is All You Need", with its norms first. It has no mask."""

    depth: int = 6
    width: int = 512
    heads: int = 8

    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(VOCABULARY, self.width)(ids) + sinusoids(ids.shape[1], self.width)
        for _ in range(self.depth):
            x += nn.MultiHeadDotProductAttention(self.heads)(nn.LayerNorm()(x))
            x += nn.Dense(self.width)(nn.relu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.LayerNorm()(x)


class Tagger(nn.Module):
    """Bidirectional LSTMs, which are not told the lengths."""

    depth: int = 2
    width: int = 256

    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(VOCABULARY, self.width)(ids)
        for _ in range(self.depth):
            x = nn.Bidirectional(*(nn.RNN(nn.OptimizedLSTMCell(self.width)) for _ in range(2)))(x)
        return nn.Dense(12)(x)


class DoubleConvolution(nnx.Module):
    def __init__(self, inputs, outputs, rngs):
        self.convolutions = nnx.List(nnx.Conv(each, outputs, (3, 3), rngs=rngs) for each in (inputs, outputs))
        self.norms = nnx.List(nnx.BatchNorm(outputs, rngs=rngs) for _ in range(2))

    def __call__(self, x):
        for convolution, norm in zip(self.convolutions, self.norms):
            x = nnx.relu(norm(convolution(x)))
        return x


class UNet(nnx.Module):
    def __init__(self, widths, rngs):
        steps = list(zip(widths[:0:-1], widths[-2::-1]))
        self.down = nnx.List(DoubleConvolution(*pair, rngs) for pair in zip((3, *widths), widths))
        self.up = nnx.List(nnx.ConvTranspose(*pair, (2, 2), (2, 2), rngs=rngs) for pair in steps)
        self.merge = nnx.List(DoubleConvolution(2 * width, width, rngs) for _, width in steps)
        self.head = nnx.Conv(widths[0], 19, (1, 1), rngs=rngs)

    def __call__(self, x):
        skips = []
        for block in self.down:
            if skips:
                x = nnx.max_pool(x, (2, 2), (2, 2))
            x = block(x)
            skips.append(x)
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1]):
            x = up(x)
            # Pooling has dropped the last row or column of an odd size.
            x = jnp.pad(x, [(0, 0), (0, skip.shape[1] - x.shape[1]), (0, skip.shape[2] - x.shape[2]), (0, 0)])
            x = merge(jnp.concatenate([skip, x], axis=-1))
        return self.head(x)


class ConformerBlock(nnx.Module):
    def __init__(self, width, heads, kernel, rngs):
        def feed_forward():
            wide = [
                nnx.Linear(width, 4 * width, rngs=rngs),
                nnx.silu,
                nnx.Linear(4 * width, width, rngs=rngs),
            ]
            return nnx.Sequential(nnx.LayerNorm(width, rngs=rngs), *wide)

        self.first, self.last = feed_forward(), feed_forward()
        self.attention = nnx.Sequential(
            nnx.LayerNorm(width, rngs=rngs), nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs)
        )
        self.convolution = nnx.Sequential(
            nnx.LayerNorm(width, rngs=rngs),
            nnx.Linear(width, 2 * width, rngs=rngs),
            nnx.glu,
            nnx.Conv(width, width, kernel, feature_group_count=width, rngs=rngs),
            nnx.BatchNorm(width, rngs=rngs),
            nnx.silu,
            nnx.Linear(width, width, rngs=rngs),
        )
        self.norm = nnx.LayerNorm(width, rngs=rngs)

    def __call__(self, x):
        x += 0.5 * self.first(x)
        x += self.attention(x)
        x += self.convolution(x)
        return self.norm(x + 0.5 * self.last(x))


class Conformer(nnx.Module):
    """Conformer-S over 80 filter banks, with absolute positions."""

    def __init__(self, depth, width, kernel, rngs):
        self.subsample = nnx.List(nnx.Conv(each, width, (3, 3), 2, rngs=rngs) for each in (1, width))
        self.project = nnx.Linear(20 * width, width, rngs=rngs)
        self.blocks = nnx.Sequential(*(ConformerBlock(width, 4, kernel, rngs) for _ in range(depth)))

    def __call__(self, x):
        x = x[..., None]
        for convolution in self.subsample:
            x = nnx.relu(convolution(x))
        x = self.project(x.reshape(*x.shape[:2], -1))
        return self.blocks(x + sinusoids(*x.shape[1:]))


class R2Plus1D(nn.Module):
    """A residual network for video, whose convolutions are split into one over space and one over time."""

    depths: tuple[int, ...] = (2, 2, 2, 2)
    width: int = 64

    @nn.compact
    def __call__(self, x):
        convolution = partial(nn.Conv, use_bias=False)
        norm = partial(nn.BatchNorm, use_running_average=True)

        def split(x, features, size, space_stride, time_stride):
            middle = 3 * size**2 * x.shape[-1] * features // (size**2 * x.shape[-1] + 3 * features)
            x = nn.relu(norm()(convolution(middle, (1, size, size), (1, space_stride, space_stride))(x)))
            return norm()(convolution(features, (3, 1, 1), (time_stride, 1, 1))(x))

        x = nn.relu(split(x, self.width, 7, 2, 1))
        for stage, depth in enumerate(self.depths):
            width = self.width * 2**stage
            for block in range(depth):
                strides = 2 if stage and not block else 1
                y = split(nn.relu(split(x, width, 3, strides, strides)), width, 3, 1, 1)
                if strides == 2:
                    x = norm()(convolution(width, (1, 1, 1), strides)(x))
                x = nn.relu(x + y)
        return nn.Dense(400)(x.mean((1, 2, 3)))


IMAGE, CLIP = np.zeros((1, 32, 32, 3), np.float32), np.zeros((1, 4, 16, 16, 3), np.float32)
TOKENS = np.zeros((1, 4), np.int32)


def resnet50(full):
    return from_linen(ResNet() if full else ResNet((1, 1), 4, 10), IMAGE, gain=1.0)


def transformer(full):
    return from_linen(TransformerEncoder() if full else TransformerEncoder(1, 16, 2), TOKENS)


def lstm(full):
    return from_linen(Tagger() if full else Tagger(1, 8), TOKENS)


def r2plus1d(full):
    return from_linen(R2Plus1D(), CLIP)


def unet(full):
    return from_nnx(partial(UNet, (64, 128, 256, 512, 1024) if full else (4, 8)))


def conformer(full):
    return from_nnx(partial(Conformer, 16, 144, 32), gain=1.0)


ARCHITECTURES = [
    Architecture("ResNet-50", "Flax linen", "images", resnet50, [(70, 81, 3), (45, 66, 3), (64, 33, 3)]),
    Architecture("Transformer encoder", "Flax linen", "sequences", transformer, [(23,), (9,), (16,)]),
    Architecture("Bidirectional LSTM", "Flax linen", "sequences", lstm, [(23,), (9,), (16,)]),
    Architecture("U-Net", "Flax NNX", "images", unet, [(40, 45, 3), (27, 34, 3), (32, 19, 3)]),
]
FULL_SIZE_ONLY = [
    Architecture(
        "R(2+1)D-18", "Flax linen", "video", r2plus1d, [(8, 24, 27, 3), (5, 17, 22, 3), (7, 20, 15, 3)]
    ),
    Architecture("Conformer-S", "Flax NNX", "sequences", conformer, [(70, 80), (33, 80), (52, 80)]),
]
