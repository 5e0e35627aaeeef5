"""One small function for each way that JAX's primitives meet the padding. Generated programs combine them."""

import numpy as np
import pytest

from tests.support import need

jax = need("jax")
need("grain")

import jax.numpy as jnp  # noqa: E402
from jax import lax  # noqa: E402

from tests.jax_exact.comparing import assert_equals_loop, samples_of  # noqa: E402

SMALL, POINT, LARGE, TABLE, SQUARE = samples_of(
    (3, 3, 2, 4), (1, 1, 2, 4), (7, 7, 2, 4), (40, 2), (2, 2), seed=1
)


def convolve(x, kernel, strides, padding, **options):
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=layout, **options)


@jax.custom_vjp
def reverse_gradient(x, strength):
    return x


reverse_gradient.defvjp(
    lambda x, strength: (x, (x, strength)),
    lambda saved, g: (-saved[1] * g / jnp.sqrt(1 + (g * g).mean()), (g * saved[0]).sum()),
)


@jax.custom_jvp
def rounded(x):
    return jnp.round(x)


rounded.defjvp(lambda primals, tangents: (rounded(*primals), tangents[0] * primals[0].shape[1]))


def recur(x):
    def step(state, item):
        state = jnp.tanh(state @ SQUARE + jnp.log(jnp.abs(item)))
        return state, state

    last, states = lax.scan(step, jnp.zeros((x.shape[0], 2)), x.swapaxes(0, 1), reverse=True)
    return states.swapaxes(0, 1) + last[:, None]


def halve_until_small(x):
    """Each sample takes its own number of steps."""
    large = lambda count: jnp.abs(lax.stop_gradient(x)).sum() / 2**count > 1  # noqa: E731
    return x * lax.while_loop(large, lambda count: count + 1, 0)


IMAGES = {
    "same with a stride": lambda x: jax.nn.relu(convolve(x, LARGE, (4, 2), "SAME")),
    "same with a stride beyond the window": lambda x: convolve(x, POINT, (2, 3), "SAME"),
    "same as explicit amounts": lambda x: convolve(
        x, SMALL, (2, 2), lax.padtype_to_pads(x.shape[1:3], (3, 3), (2, 2), "SAME")
    ),
    "transposed": lambda x: lax.conv_transpose(x, SMALL, (2, 2), "SAME"),
    "max pooling": lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
    "global pooling": lambda x: lax.reduce_window(x, 0.0, lax.add, (1, *x.shape[1:3], 1), (1,) * 4, "VALID"),
    "statistics of a whole sample": lambda x: (x - x.mean()) / x.std(),
    "flattening": lambda x: jax.nn.softmax(x.reshape(x.shape[0], -1, 2), 1).reshape(x.shape) * 9,
    "resizing": lambda x: jax.image.resize(x[:, ::2], x.shape, "nearest"),
    "padding to a multiple": lambda x: jnp.pad(
        x, ((0, 0), (0, -x.shape[1] % 4), (0, 0), (0, 0)), constant_values=1.5
    ),
    "padding between elements": lambda x: lax.pad(x, x.sum(), [(0, 0, 0), (1, -1, 2), (0, 0, 0), (0, 0, 0)]),
}

SEQUENCES = {
    "slices": lambda x: jnp.concatenate([x[:, -3:], x[:, :4], x[:, ::-2], x[:, x.shape[1] // 2 :]], 1),
    "a table of positions": lambda x: x + jnp.asarray(TABLE)[: x.shape[1]] + x[:, -1, None],
    "sizes as numbers": lambda x: x * jnp.linspace(0, 1, x.shape[1])[:, None] / np.sqrt(x.shape[1]),
    "sorting": lambda x: lax.cumsum(jnp.sort(x, 1), 1, reverse=True) + lax.top_k(x[..., 0], 2)[0][:, None],
    "lookups": lambda x: (
        jnp.take_along_axis(x, x.argmax(1, keepdims=True), 1)
        * jnp.take(TABLE, (jnp.abs(x[..., 0]) * 5).astype(int), 0)
    ),
    "writes": lambda x: lax.dynamic_update_slice_in_dim(
        x.at[:, 0].set(1).at[:, -2:].add(x[:, :2]), x[:, :1], 50, 1
    ),
    "segments": jax.vmap(lambda x: jax.ops.segment_sum(x, (x[:, 0] > 0).astype(int), 2)),
    "attention": lambda x: jax.nn.dot_product_attention(*[x[:, :, None]] * 3, is_causal=True),
    "a reversed loop": recur,
    "a loop over a length": lambda x: lax.fori_loop(
        0, x.shape[1], lambda step, total: total * 0.5 + jnp.take(x, step, 1), x.sum(1)
    ),
    "lengths as indices": lambda x: (
        x[:, x.shape[1] // 2] * x[:, x.shape[1] - 1] * isinstance(x.shape[1], int)
    ),
    "wrapping and empty padding": lambda x: jnp.pad(
        jnp.pad(x, ((0, 0), (2, 1), (0, 0)), "wrap"), ((0, 0), (2, 0), (0, 0)), "maximum"
    ),
    "a derivative that calls its function": jax.nn.softplus,
    "a product of lengths beyond 32 bits": lambda x: x * (1e-12 * (x.shape[1] * 1000) ** 3),
    "a while loop": halve_until_small,
    "a branch for each sample": lambda x: lax.cond(x.sum() > 0, lambda y: y * 2, lambda y: y - y.max(), x),
    "a checkpoint": jax.checkpoint(lambda x: jnp.tanh(x - x.mean(1, keepdims=True))),
    "custom derivatives": lambda x: reverse_gradient(rounded(x) + x, jnp.float32(0.5)),
    "functions of last axes": lambda x: (
        jnp.abs(jnp.fft.rfft(x + 3)) @ jnp.linalg.cholesky(x.mT @ x + jnp.eye(2))
    ),
    "code for a batch of one": lambda x: x.squeeze(0).sum(1),
}


@pytest.mark.parametrize("name", IMAGES)
def test_images_get_their_own_results(name):
    assert_equals_loop(IMAGES[name], samples_of((7, 6, 2), (4, 9, 2)), (8, 10, 2))


@pytest.mark.parametrize("name", SEQUENCES)
def test_sequences_get_their_own_results(name):
    assert_equals_loop(SEQUENCES[name], samples_of((7, 2), (3, 2)), (9, 2))


EMPTY_OR_SHORT = {
    "sums": lambda x: jnp.tanh(x @ SQUARE + 1).sum(1),
    "centring": lambda x: (x - x.mean(1, keepdims=True)) @ SQUARE,
    "neighbours": lambda x: jnp.concatenate([x[:, 2:] * x[:, :-2], jnp.ones((x.shape[0], 1, 2))], 1),
}


@pytest.mark.parametrize("name", EMPTY_OR_SHORT)
def test_a_sample_may_have_no_elements(name):
    shortest = 2 if name == "neighbours" else 0
    assert_equals_loop(EMPTY_OR_SHORT[name], samples_of((5, 2), (shortest, 2)), (6, 2))
