"""Rows whose only size is 0 are fillers, unless `real_rows` says that they are empty samples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import anybatch as ab
from anybatch.jax import exact
from tests.jax_exact.comparing import assert_close

TOKENS = np.array([[1, 2, 3], [0, 0, 0], [4, 1, 0], [0, 0, 0]], np.int32)
SIZES = np.array([[3], [0], [2], [0]], np.int32)
REAL = np.array([True, True, True, False])
WEIGHTS = {"table": np.arange(10, dtype="float32").reshape(5, 2) / 7, "bias": np.array([1, -2], "float32")}
EACH_WAY = pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["traced", "on the host"])


def embedded(weights, x):
    return jnp.take(weights["table"], x, axis=0)


def bag(x, weights=WEIGHTS):
    return jnp.tanh(embedded(weights, x).sum(1) + weights["bias"])


def sample(row):
    return TOKENS[row : row + 1, : SIZES[row, 0]]


def alone(model, rows):
    return jnp.concatenate([model(sample(row)) for row in rows])


@EACH_WAY
def test_an_empty_sample_gets_its_own_loss_and_gradient_beside_a_filler_that_holds_nan(transform):
    labels = np.array([1, 2, 3, np.nan], "float32")

    def loss(weights, x, y):
        return ((bag(x, weights).sum(1) - y) ** 2).mean()

    def batched(weights, sizes, real):
        return exact(loss)(weights, TOKENS, labels, ("shared", sizes, None), real_rows=real).sum()

    def looped(weights):
        return sum(loss(weights, sample(row), labels[row : row + 1]) for row in range(3))

    found = transform(jax.value_and_grad(batched))(WEIGHTS, SIZES, REAL)
    assert_close(found, jax.jit(jax.value_and_grad(looped))(WEIGHTS))


@EACH_WAY
def test_without_flags_such_a_row_is_a_filler_in_a_second_model_too(transform):
    def run(sizes):
        features, feature_sizes = exact(lambda x: embedded(WEIGHTS, x), with_sizes=True)(TOKENS, sizes)
        return exact(lambda x: x.mean(1))(features, feature_sizes[""])

    found = transform(run)(SIZES)
    assert_close(found[::2], alone(lambda x: embedded(WEIGHTS, x).mean(1), [0, 2]))
    assert not found[1::2].any()


def test_the_flags_of_a_loader_tell_its_fillers_from_empty_samples():
    samples = [{"ids": sample(row)[0]} for row in range(3)]
    options = {"layouts": {"ids": ab.Pad(fill=0)}, "max_shapes": 1, "real": "real", "with_sizes": True}
    ((batch, sizes),) = ab.jax.batch(samples, 4, **options)
    found = jax.jit(exact(bag))(batch["ids"], sizes["ids"], real_rows=batch["real"])
    assert_close(found[:3], alone(bag, range(3)))
    assert not found[3].any()


def test_true_stands_for_every_row_and_a_batch_may_hold_only_empty_samples():
    assert_close(exact(bag).per_sample(TOKENS, SIZES, real_rows=True)[1], bag(sample(1)))
    assert exact(bag).per_sample(TOKENS, SIZES, real_rows=REAL)[3] is None
    assert_close(exact(bag)(sample(1), SIZES[1:2], real_rows=True), bag(sample(1)))
    assert_close(jax.jit(exact(bag))(sample(1), SIZES[1:2], real_rows=True), bag(sample(1)))


def test_statistics_count_an_empty_sample_and_no_filler():
    def centred(x):
        features = bag(x)
        return features - features.mean(0)

    features = alone(bag, range(3))
    found = jax.jit(lambda flags: exact(centred)(TOKENS, SIZES, real_rows=flags))(REAL)
    assert_close(found[:3], features - features.mean(0))
    assert not found[3].any()


@EACH_WAY
def test_a_sample_that_a_rank_repeats_runs_though_it_is_not_flagged(transform):
    found = transform(exact(bag))(sample(0), SIZES[:1], real_rows=np.array([False]))
    assert_close(found, bag(sample(0)))


def test_an_empty_sample_that_the_model_rejects_is_named():
    fast = jax.jit(exact(lambda x: embedded(WEIGHTS, x).max(1)))
    with pytest.raises(Exception, match=r"batch item 1, of sizes \(0,\)") as raised:
        fast(TOKENS, SIZES, real_rows=REAL).block_until_ready()
    assert "batch item 3" not in str(raised.value)


def test_the_flags_may_be_sharded():
    rows = NamedSharding(jax.make_mesh((2,), ("rows",)), PartitionSpec("rows"))
    tokens, sizes, real = jax.device_put((TOKENS, SIZES, REAL), rows)
    found = np.asarray(jax.jit(exact(bag))(tokens, sizes, real_rows=real))
    assert_close(found[:3], alone(bag, range(3)))


@EACH_WAY
@pytest.mark.parametrize("flags", [REAL[:3], REAL[:, None], np.arange(4)], ids=["short", "table", "indices"])
def test_other_things_than_a_flag_for_each_row_are_refused(flags, transform):
    with pytest.raises(ab.BatchError, match="one boolean for each row"):
        transform(exact(bag))(TOKENS, SIZES, real_rows=flags)
