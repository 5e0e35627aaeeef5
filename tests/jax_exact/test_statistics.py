"""BatchNorm in training takes the real elements of the whole batch, and moves its statistics once."""

from functools import partial

import numpy as np
import pytest

from tests.support import need

jax = need("jax")
need("grain")
linen, nnx, equinox, keras = map(need, ["flax.linen", "flax.nnx", "equinox", "keras"])

import jax.numpy as jnp  # noqa: E402

import anybatch as ab  # noqa: E402
from anybatch.jax import exact  # noqa: E402
from tests.jax_exact.comparing import assert_close, assert_row, padded, samples_of, score  # noqa: E402

SAMPLES = [sample + shift for shift, sample in enumerate(samples_of((7, 3), (2, 3), (4, 3)))]
BATCH, SIZES = padded(SAMPLES, (9, 3), fillers=1)
REAL = np.concatenate(SAMPLES)


def assert_normalised(outputs, eps=1e-5):
    for row, sample in enumerate(SAMPLES):
        assert_row(outputs, row, (sample - REAL.mean(0)) / np.sqrt(REAL.var(0) + eps))
    assert not outputs[-1].any()


def by_mask(x):
    mask = (x[..., :1] < 99).astype(x.dtype)
    mean = (x * mask).sum((0, 1)) / mask.sum()
    return (x - mean) / jnp.sqrt((((x - mean) * mask) ** 2).sum((0, 1)) / mask.sum() + 1e-5)


def with_merged_batch(x):
    flat = x.reshape(-1, 3)
    return ((flat - flat.mean(0)) / jnp.sqrt(flat.var(0) + 1e-5)).reshape(x.shape)


def by_product(x):
    deviations = x - x.mean((0, 1))
    count = x.shape[0] * x.shape[1]
    return deviations / jnp.sqrt(jnp.einsum("btc,btc->c", deviations, deviations) * (1 / count) + 1e-5)


def plain(x):
    return (x - x.mean((0, 1), keepdims=True)) / jnp.sqrt(x.var((0, 1)) + 1e-5)


@pytest.mark.parametrize("function", [plain, by_mask, by_product, with_merged_batch])
def test_batch_norm_in_plain_arithmetic(function):
    def loss(batch, sizes):
        outputs = exact(function)(batch, sizes)
        return score(outputs), outputs

    gradient, outputs = jax.jit(jax.grad(loss, has_aux=True))(BATCH, SIZES)
    assert_normalised(outputs)
    expected = jax.jit(jax.grad(lambda x: score(function(x))))(REAL[None])[0]
    for row, own in enumerate(np.split(expected, [7, 9])):
        assert_row(gradient, row, own)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.reshape(1, -1, 3).mean(1)[0],
        lambda x: x.reshape(len(x), -1, 3).mean(1)[0],
        lambda x: jax.nn.softmax(x.reshape(-1, 3), axis=0),
        lambda x: x.sum(0),
        lambda x: (x * x).sum((0, 1)) / jnp.abs(x).sum((0, 1)),
    ],
)
def test_any_other_reduction_over_the_batch_axis_is_each_samples_own(function):
    outputs = jax.jit(exact(function))(BATCH, SIZES)
    for row, sample in enumerate(SAMPLES):
        assert_row(outputs, row, jax.jit(function)(sample[None]))


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_statistic_divided_by_one_samples_length_is_refused(order):
    with pytest.raises(ab.BatchError, match="no rule covers div"):
        exact(lambda x: x.sum((0, 1)) / x.shape[order[0]] / x.shape[order[1]])(BATCH, SIZES)


def test_statistics_that_count_with_len_are_refused():
    with pytest.raises(ab.BatchError, match=r"x.shape\[0\] in place of len"):
        exact(lambda x: x.mean(1).reshape(len(x), -1).mean(0))(BATCH, SIZES)


def test_linen_returns_its_new_statistics():
    model = linen.BatchNorm(use_running_average=False, momentum=0.5)
    variables = model.init(jax.random.key(0), BATCH[:1, :1])
    apply = partial(model.apply, variables, mutable=["batch_stats"])
    outputs, updates = jax.jit(exact(apply))(BATCH, SIZES)
    assert_normalised(outputs)
    assert_close(updates["batch_stats"], {"mean": REAL.mean(0) / 2, "var": (1 + REAL.var(0)) / 2})


@pytest.mark.parametrize("transform", [nnx.jit, lambda function: function], ids=["jit", "eager"])
def test_nnx_updates_its_statistics_and_its_keys_once(transform):
    rngs = nnx.Rngs(0)
    norm, dropout = nnx.BatchNorm(3, momentum=0.5, rngs=rngs), nnx.Dropout(1e-9, rngs=rngs)

    @transform
    def step(model, batch, sizes):
        return exact(lambda x: model(x))(batch, sizes)

    outputs = step(nnx.Sequential(norm, dropout), BATCH, SIZES)
    assert_normalised(outputs)
    assert_close(norm.mean[...], REAL.mean(0) / 2)
    assert dropout.rngs.count[...] == 1


def test_keras_updates_its_statistics_once():
    norm = keras.layers.BatchNormalization(momentum=0.5)
    model = keras.Sequential([keras.Input((None, 3)), norm])

    @jax.jit
    def step(trainable, others, batch, sizes):
        return exact(partial(model.stateless_call, trainable, others, training=True))(batch, sizes)

    values = [
        [variable.value for variable in part] for part in (norm.trainable_weights, norm.non_trainable_weights)
    ]
    outputs, (mean, _) = step(*values, BATCH, SIZES)
    assert_normalised(outputs, norm.epsilon)
    assert_close(mean, REAL.mean(0) / 2)
    assert not norm.moving_mean.numpy().any()

    assert_normalised(exact(model)(BATCH, SIZES, training=True), norm.epsilon)
    assert_close(norm.moving_mean.numpy(), REAL.mean(0) / 2)


def test_equinox_weighs_the_real_elements_of_the_whole_batch():
    norm, state = equinox.nn.make_with_state(equinox.nn.BatchNorm)(3, "batch", mode="batch")
    apply = jax.vmap(norm, (0, None), (0, None), axis_name="batch")
    outputs, _ = jax.jit(exact(lambda x: apply(x, state)))(BATCH.mT, SIZES[:, ::-1])
    assert_normalised(outputs.mT)


def test_samples_that_cannot_share_a_trace_cannot_train_batch_norm():
    with pytest.raises(ab.BatchError, match="BatchNorm in training needs all the samples"):
        exact(lambda x: plain(x) * (2 if x.shape[1] > 3 else 1))(BATCH, SIZES)


def test_a_model_that_runs_per_sample_cannot_train_batch_norm():
    with pytest.raises(ab.BatchError, match="BatchNorm in training needs all the samples"):
        exact(lambda x: jax.debug.callback(len, x) or plain(x))(BATCH, SIZES)


def test_a_model_that_cannot_be_traced_cannot_train_batch_norm():
    norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    with pytest.raises(ab.BatchError, match="BatchNorm in training needs all the samples"):
        exact(lambda x: norm(x * float(x.sum())))(BATCH, SIZES)
    assert not norm.mean[...].any()


def test_a_write_that_would_be_lost_is_refused():
    class Counter(nnx.Module):
        def __init__(self):
            self.calls = jnp.zeros(())

        def __call__(self, x):
            self.calls = self.calls + 1
            return x

    with pytest.raises(ab.BatchError, match="replaces an attribute"):
        exact(Counter(), strict=True)(BATCH, SIZES)


def test_a_batch_of_filler_rows_alone_leaves_the_statistics_as_they_were():
    batch, sizes = np.ones((2, 9, 3), np.float32), jnp.zeros((2, 2), jnp.int32)
    norm = linen.BatchNorm(use_running_average=False, momentum=0.5)
    variables = jax.tree.map(lambda x: x + 2, norm.init(jax.random.key(0), batch))

    @jax.jit
    def step(variables, batch, sizes):
        return exact(partial(norm.apply, variables, mutable=["batch_stats"]))(batch, sizes)[1]

    assert_close(step(variables, batch, sizes)["batch_stats"], variables["batch_stats"])
    on_host = partial(norm.apply, jax.tree.map(np.asarray, variables), mutable=["batch_stats"])
    assert_close(exact(on_host)(batch, sizes)[1]["batch_stats"], variables["batch_stats"])

    module = nnx.BatchNorm(3, momentum=0.5, rngs=nnx.Rngs(0))
    exact(module)(batch, sizes)
    assert_close(module.var[...], np.ones(3))

    layer = keras.layers.BatchNormalization(momentum=0.5)
    layer.build(batch.shape)
    exact(layer)(batch, sizes=sizes, training=True)
    assert_close(layer.moving_variance.value, np.ones(3))


@pytest.mark.parametrize("mode", ["ema", "batch"])
def test_a_batch_of_filler_rows_alone_leaves_the_statistics_of_equinox_as_they_were(mode):
    norm, state = equinox.nn.make_with_state(equinox.nn.BatchNorm)(3, "batch", momentum=0.5, mode=mode)

    def step(state, batch, sizes):
        on_batch = jax.vmap(lambda x: norm(x.T, state), out_axes=(0, None), axis_name="batch")
        return exact(on_batch)(batch, sizes)[1]

    assert_close(step(state, BATCH, 0 * SIZES), state)
    state = step(state, BATCH, SIZES)
    assert_close(step(state, BATCH, 0 * SIZES), state)
    assert_close(jax.jit(step)(state, BATCH, 0 * SIZES), state)


def test_an_equinox_state_may_hold_a_random_key_beside_its_statistics():
    norm = equinox.nn.BatchNorm(3, "batch", mode="ema")
    key = equinox.nn.StateIndex(jax.random.key(0))

    def model(x, state):
        output, new = norm(x.T, state)
        return output, new.set(key, jax.random.fold_in(new.get(key), 1))

    fast = exact(jax.vmap(model, in_axes=(0, None), out_axes=(0, None), axis_name="batch"))
    sizes = SIZES * (np.arange(len(SIZES)) == 0)[:, None]
    _, new = fast(BATCH, equinox.nn.State((norm, key)), (sizes, "shared"))
    assert new.get(key) == jax.random.fold_in(jax.random.key(0), 1)
