"""Architectures in Equinox. Its layers take one sample with its channels first, and `vmap` makes the batch."""

from tests.jax_exact.models import Architecture, Model, jax, random_weights
from tests.support import need

eqx = need("equinox")
jnp = jax.numpy


def from_equinox(make):
    module = eqx.filter_eval_shape(make, jax.random.key(0))
    shapes, rest = eqx.partition(module, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))

    def apply(weights, batch):
        return jax.vmap(eqx.nn.inference_mode(eqx.combine(weights, rest)))(jnp.moveaxis(batch, -1, 1))

    return Model(apply, random_weights(shapes, outputs_first=True, gain=1.0))


def at_each_pixel(layer):
    return jax.vmap(jax.vmap(layer, 1, 1), 1, 1)


class ConvNeXtBlock(eqx.Module):
    spatial: eqx.nn.Conv2d
    norm: eqx.nn.LayerNorm
    mlp: eqx.nn.MLP
    gain: jax.Array

    def __init__(self, width, key):
        self.spatial = eqx.nn.Conv2d(width, width, 7, padding=3, groups=width, key=key)
        self.norm = eqx.nn.LayerNorm(width)
        self.mlp = eqx.nn.MLP(width, width, 4 * width, 1, jax.nn.gelu, key=key)
        self.gain = jnp.ones((width, 1, 1))

    def __call__(self, x):
        return x + self.gain * at_each_pixel(lambda pixel: self.mlp(self.norm(pixel)))(self.spatial(x))


class ConvNeXt(eqx.Module):
    downsample: list
    norms: list
    stages: list
    head: eqx.nn.Linear

    def __init__(self, depths, widths, key):
        self.downsample = [eqx.nn.Conv2d(3, widths[0], 4, 4, key=key)]
        self.downsample += [eqx.nn.Conv2d(*pair, 2, 2, key=key) for pair in zip(widths, widths[1:])]  # noqa: RUF007
        self.norms = [eqx.nn.LayerNorm(width) for width in (widths[0], *widths)]
        self.stages = [
            [ConvNeXtBlock(width, key) for _ in range(depth)] for depth, width in zip(depths, widths)
        ]
        self.head = eqx.nn.Linear(widths[-1], 1000, key=key)

    def __call__(self, x):
        x = at_each_pixel(self.norms[0])(self.downsample[0](x))
        for index, stage in enumerate(self.stages):
            if index:
                x = self.downsample[index](at_each_pixel(self.norms[index])(x))
            for block in stage:
                x = block(x)
        return self.head(self.norms[-1](x.mean((1, 2))))


class EncoderLayer(eqx.Module):
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP
    norms: list

    def __init__(self, width, heads, key):
        self.attention = eqx.nn.MultiheadAttention(heads, width, key=key)
        self.mlp = eqx.nn.MLP(width, width, 4 * width, 1, jax.nn.gelu, key=key)
        self.norms = [eqx.nn.LayerNorm(width) for _ in range(2)]

    def __call__(self, x):
        x = jax.vmap(self.norms[0])(x + self.attention(x, x, x))
        return jax.vmap(self.norms[1])(x + jax.vmap(self.mlp)(x))


class Wav2Vec2(eqx.Module):
    """Its first convolution is normalised over the whole recording, which no attention mask can mend."""

    convolutions: list
    first_norm: eqx.nn.GroupNorm
    project: eqx.nn.Linear
    positions: eqx.nn.Conv1d
    norms: list
    layers: list

    def __init__(self, windows, channels, width, heads, depth, position_kernel, key):
        self.convolutions = []
        for index, (size, stride) in enumerate(windows):
            inputs = channels if index else 1
            self.convolutions.append(eqx.nn.Conv1d(inputs, channels, size, stride, use_bias=False, key=key))
        self.first_norm = eqx.nn.GroupNorm(channels, channels)
        self.project = eqx.nn.Linear(channels, width, key=key)
        self.positions = eqx.nn.Conv1d(
            width, width, position_kernel, padding=position_kernel // 2, groups=16, key=key
        )
        self.norms = [eqx.nn.LayerNorm(channels), eqx.nn.LayerNorm(width)]
        self.layers = [EncoderLayer(width, heads, key) for _ in range(depth)]

    def __call__(self, x):
        x = jax.nn.gelu(self.first_norm(self.convolutions[0](x)))
        for convolution in self.convolutions[1:]:
            x = jax.nn.gelu(convolution(x))
        x = jax.vmap(lambda frame: self.project(self.norms[0](frame)))(x.T)
        x = jax.vmap(self.norms[1])(x + jax.nn.gelu(self.positions(x.T)[:, :-1]).T)
        for layer in self.layers:
            x = layer(x)
        return x


def convnext(full):
    depths, widths = ((3, 3, 9, 3), (96, 192, 384, 768)) if full else ((1, 0), (4, 8))
    return from_equinox(lambda key: ConvNeXt(depths, widths, key))


def wav2vec2(full):
    windows = [(10, 5), *[(3, 2)] * 4, *[(2, 2)] * 2]
    return from_equinox(lambda key: Wav2Vec2(windows, 512, 768, 12, 12, 128, key))


ARCHITECTURES = [
    Architecture("ConvNeXt-T", "Equinox", "images", convnext, [(70, 81, 3), (45, 66, 3), (64, 33, 3)]),
]
FULL_SIZE_ONLY = [
    Architecture("wav2vec 2.0 base", "Equinox", "sequences", wav2vec2, [(6000, 1), (2901, 1), (4444, 1)]),
]
