"""Rows whose only size is 0: empty samples, which fillers look like."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from anybatch.jax import exact
from tests.jax_exact.comparing import assert_close

TOKENS = np.array([[1, 2, 3], [0, 0, 0], [4, 1, 0], [0, 0, 0]], np.int32)
SIZES = np.array([[3], [0], [2], [0]], np.int32)
WEIGHTS = {"table": np.arange(10, dtype="float32").reshape(5, 2) / 7, "bias": np.array([1, -2], "float32")}
EACH_WAY = pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["traced", "on the host"])


def embedded(weights, x):
    return jnp.take(weights["table"], x, axis=0)


def bag(weights, x):
    return jnp.tanh(embedded(weights, x).sum(1) + weights["bias"])


def sample(row):
    return TOKENS[row : row + 1, : SIZES[row, 0]]


@EACH_WAY
def test_an_empty_sample_gets_its_own_result_and_gradient(transform):
    def batched(weights, sizes):
        output = exact(lambda x: bag(weights, x))(TOKENS, sizes)
        return output.sum(), output

    def alone(weights):
        output = jnp.concatenate([bag(weights, sample(row)) for row in range(4)])
        return output.sum(), output

    found = transform(jax.grad(batched, has_aux=True))(WEIGHTS, SIZES)
    assert_close(found, jax.grad(alone, has_aux=True)(WEIGHTS))
    slope = jax.jvp(lambda weights: transform(batched)(weights, SIZES)[0], [WEIGHTS], [WEIGHTS])
    assert_close(slope, jax.jvp(lambda weights: alone(weights)[0], [WEIGHTS], [WEIGHTS]))


@EACH_WAY
def test_an_empty_sample_meets_its_own_label_beside_a_filler_that_holds_nan(transform):
    labels = np.array([1, 2, 3, np.nan], "float32")

    def loss(weights, x, y):
        return ((bag(weights, x).sum(1) - y) ** 2).mean()

    def batched(weights, sizes):
        return exact(loss)(weights, TOKENS, labels, ("shared", sizes, None)).sum()

    def alone(weights):
        return sum(loss(weights, sample(row), labels[row : row + 1]) for row in range(3))

    assert_close(transform(jax.value_and_grad(batched))(WEIGHTS, SIZES), jax.value_and_grad(alone)(WEIGHTS))


HOSTILE = {
    "NaN": lambda weights, x: embedded(weights, x).mean(1) * weights["bias"],
    "an error": lambda weights, x: embedded(weights, x).max(1) * weights["bias"],
    "a gradient of NaN": lambda weights, x: jnp.sqrt(
        ((embedded(weights, x).sum(1) * weights["bias"]) ** 2).sum(1)
    ),
}


@EACH_WAY
@pytest.mark.parametrize("name", HOSTILE)
def test_a_filler_is_harmless_where_an_empty_sample_would_give(name, transform):
    model = HOSTILE[name]

    def batched(weights, sizes):
        return exact(lambda x: model(weights, x))(TOKENS, sizes).sum()

    def alone(weights):
        return model(weights, sample(0)).sum() + model(weights, sample(2)).sum()

    assert_close(transform(jax.value_and_grad(batched))(WEIGHTS, SIZES), jax.value_and_grad(alone)(WEIGHTS))


def test_an_empty_sample_has_its_own_shapes_and_a_batch_may_hold_no_other():
    def model(x):
        return jnp.pad(embedded(WEIGHTS, x), ((0, 0), (1, 0), (0, 0)), constant_values=5), embedded(
            WEIGHTS, x
        )

    (padded, _), sizes = jax.jit(exact(model, with_sizes=True))(TOKENS, SIZES)
    assert [table[1].tolist() for table in sizes.values()] == [[1, 2], [0, 2]]
    assert padded[1, :, 0].tolist() == [5, 0, 0, 0]
    assert_close(exact(model).per_sample(TOKENS, SIZES)[1], model(sample(1)))
    assert_close(exact(model).per_sample(TOKENS, 0 * SIZES)[0], model(sample(1)))
    assert exact(model)(TOKENS, 0 * SIZES)[0][:, 0, 0].tolist() == [5] * 4
    assert exact(lambda x: x.mean(1)).per_sample(TOKENS, SIZES)[1] is None


def test_a_possible_filler_counts_in_no_statistic():
    def centred(x):
        features = bag(WEIGHTS, x)
        return features - features.mean(0)

    found = jax.jit(exact(centred))(TOKENS, SIZES)
    assert_close(found[::2], exact(centred)(TOKENS[::2], SIZES[::2]))


def test_an_empty_sample_runs_in_a_shard_map():
    labels = np.arange(4, dtype="float32")
    mesh = jax.sharding.Mesh(jax.devices()[:2], ["rows"])

    def model(weights, x, y):
        return bag(weights, x).sum(1) * y

    def on_shard(weights, x, y, sizes):
        return exact(lambda x, y: model(weights, x, y))(x, y, (sizes, None))

    rows = PartitionSpec("rows")
    sharded = jax.shard_map(on_shard, mesh=mesh, in_specs=(PartitionSpec(), rows, rows, rows), out_specs=rows)
    found = jax.jit(jax.grad(lambda weights: sharded(weights, TOKENS, labels, SIZES).sum()))(WEIGHTS)
    expected = jax.grad(lambda weights: sum(model(weights, sample(row), row).sum() for row in range(4)))(
        WEIGHTS
    )
    assert_close(found, expected)


@EACH_WAY
def test_a_batch_may_be_padded_to_no_length(transform):
    assert_close(transform(exact(lambda x: bag(WEIGHTS, x)))(sample(1), SIZES[1:2]), bag(WEIGHTS, sample(1)))
