"""`exact` under JAX's transforms, and on the batches of `anybatch.jax.batch`."""

from functools import partial

import numpy as np
import pytest

from tests.support import need

jax = need("jax")
need("grain")

import jax.numpy as jnp  # noqa: E402
from jax.sharding import AxisType, NamedSharding, PartitionSpec  # noqa: E402

import anybatch as ab  # noqa: E402
from anybatch.jax import exact  # noqa: E402
from tests.jax_exact.comparing import assert_close, padded, samples_of  # noqa: E402

(KERNEL,) = samples_of((3, 2, 4), seed=1)
SAMPLES = samples_of((7, 2), (4, 2), (1, 2))


def model(kernel, x):
    y = jax.lax.conv_general_dilated(x, kernel, (2,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))
    y = jax.nn.relu(y + 0.5)
    return (y / jnp.linalg.norm(x, axis=(1, 2), keepdims=True)).mean(1)


def loss(kernel, batch, sizes):
    return (exact(partial(model, kernel))(batch, sizes) ** 2).sum()


@jax.jit
@jax.value_and_grad
def loop_loss(kernel):
    return sum((model(kernel, sample[None]) ** 2).sum() for sample in SAMPLES)


def test_a_training_run_compiles_once_for_each_static_shape():
    lengths = np.random.default_rng(0).integers(1, 60, 45)
    samples = [{"x": x} for x in samples_of(*[(length, 2) for length in lengths])]
    batches = ab.jax.batch(samples, 8, max_shapes=3, with_sizes=True, shuffle=True, epochs=2)
    traced = []

    @jax.jit
    def step(kernel, batch, sizes):
        traced.append(batch["x"].shape)
        return jax.grad(lambda k: exact(lambda x: jnp.tanh(x @ k).mean())(batch["x"], sizes["x"]).sum())(
            kernel
        )

    total = sum(step(KERNEL[0], batch, sizes) for batch, sizes in batches)
    assert len(traced) == 3
    expected = 0
    for sample in samples:
        slope = 1 - np.tanh(sample["x"] @ KERNEL[0]) ** 2
        expected += 2 * sample["x"].T @ slope / slope.size
    assert_close(total, expected)


@pytest.mark.parametrize(
    "transform",
    [jax.value_and_grad, lambda function: jax.value_and_grad(jax.jit(function))],
    ids=["eager", "of jit"],
)
def test_filler_rows_add_nothing_to_a_gradient(transform):
    assert_close(transform(loss)(KERNEL, *padded(SAMPLES, fillers=1)), loop_loss(KERNEL))


@pytest.mark.parametrize("transform", [jax.jit, lambda function: function], ids=["traced", "on the host"])
def test_a_batch_of_fillers_alone_gives_zeros(transform):
    batch, sizes = padded(SAMPLES, fillers=1)
    value, gradient = transform(jax.value_and_grad(loss))(KERNEL, batch * np.nan, sizes * 0)
    assert value == 0
    assert not gradient.any()


def test_it_takes_forward_derivatives_and_maps_over_weights():
    batch, sizes = padded(SAMPLES)

    def slope(kernel, sizes):
        return jax.jvp(lambda kernel: loss(kernel, batch, sizes), [kernel], [jnp.ones_like(kernel)])[1]

    kernels = np.stack([KERNEL, -KERNEL])
    expected = [loop_loss(kernel)[1].sum() for kernel in kernels]
    assert_close(list(jax.jit(jax.vmap(slope, (0, None)))(kernels, sizes)), expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_batch_stays_sharded_over_its_first_axis(axis_type):
    mesh = jax.make_mesh((2,), ("data",), axis_types=(axis_type,))
    by_rows = NamedSharding(mesh, PartitionSpec("data"))
    batch, sizes = jax.device_put(padded(SAMPLES, fillers=1), by_rows)

    @jax.jit
    def step(kernel, batch, sizes):
        return exact(partial(model, kernel))(batch, sizes), jax.value_and_grad(loss)(kernel, batch, sizes)

    with jax.set_mesh(mesh):
        outputs, found = step(KERNEL, batch, sizes)
    assert outputs.sharding.is_equivalent_to(by_rows, 2)
    assert_close(found, loop_loss(KERNEL))


def test_it_runs_on_each_shard_of_shard_map():
    mesh = jax.make_mesh((2,), ("data",), axis_types=(AxisType.Auto,))
    whole, by_rows = PartitionSpec(), PartitionSpec("data")

    @jax.shard_map(mesh=mesh, in_specs=(whole, by_rows, by_rows), out_specs=whole)
    def total(kernel, batch, sizes):
        return jax.lax.psum(loss(kernel, batch, sizes), "data")

    assert_close(jax.jit(jax.value_and_grad(total))(KERNEL, *padded(SAMPLES, fillers=1)), loop_loss(KERNEL))


def test_each_sample_may_have_a_key_of_its_own():
    keys = jax.random.split(jax.random.key(0), 4)
    noisy = jax.vmap(lambda key, x: x.sum() + jax.random.normal(key))
    found = jax.jit(exact(noisy))(keys, padded(SAMPLES, fillers=1)[0], (None, padded(SAMPLES, fillers=1)[1]))
    assert_close(found, np.array([x.sum() + jax.random.normal(key) for key, x in zip(keys, SAMPLES)] + [0]))


def test_noise_is_drawn_for_each_sample():
    def dropout(key, x):
        each = jax.vmap(lambda own, row: row * jax.random.bernoulli(own, 0.5, row.shape))
        return x * jax.random.bernoulli(key, 0.5, x.shape), each(jax.random.split(key, x.shape[0]), x)

    batch, sizes = padded([np.ones((200, 2), np.float32), np.ones((150, 2), np.float32)])
    for kept in jax.jit(exact(dropout))(jax.random.key(0), batch, (None, sizes)):
        assert 0.4 < kept[1, :150].mean() < 0.6
        assert 0.4 < (kept[0, :150] == kept[1, :150]).mean() < 0.6
        assert not kept[1, 150:].any()


@jax.custom_jvp
def unusual(x):
    return jnp.sin(x)


unusual.defjvp(lambda primals, tangents: (unusual(*primals), 2 * unusual(*primals) * tangents[0]))


def test_a_custom_derivative_is_kept_to_the_second_order_and_refused_beyond_it():
    batch, sizes = padded(SAMPLES)

    def on_batch(function):
        return lambda gain: exact(lambda x: function(gain * x).sum())(batch, sizes).sum()

    def alone(function):
        return lambda gain: function(gain * np.concatenate(SAMPLES)).sum()

    def derivative(function, order):
        for _ in range(order):
            function = jax.grad(function)
        return jax.jit(function)(0.5)

    assert_close(derivative(on_batch(unusual), 2), derivative(alone(unusual), 2))
    assert_close(derivative(on_batch(jax.nn.softplus), 3), derivative(alone(jax.nn.softplus), 3))
    with pytest.raises(ab.BatchError, match="up to the second order"):
        derivative(on_batch(unusual), 3)
