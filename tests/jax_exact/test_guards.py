"""What cannot run on a batch runs one sample at a time or raises. It never gives another result."""

import math
from functools import partial

import numpy as np
import pytest

from tests.support import need

jax = need("jax")
need("grain")

import jax.numpy as jnp  # noqa: E402

import anybatch as ab  # noqa: E402
from anybatch.jax import exact  # noqa: E402
from tests.jax_exact.comparing import assert_close, assert_row, padded, samples_of  # noqa: E402

SAMPLES = samples_of((6, 2), (3, 2), (4, 2))
BATCH, SIZES = padded(SAMPLES, (8, 2), fillers=1)

# JAX raises one of these in place of the error of a callback.
AT_RUN_TIME = (ValueError, jax.errors.JaxRuntimeError)

ON_SIZES = {
    "text": lambda x: x * {"3": 2}.get(f"{x.shape[1]}", 1),
    "str": lambda x: x * 2 if str(x.shape[1]) == "3" else x,
    "equality": lambda x: x * 2 if x.shape[1] == 3 else x,
    "truth": lambda x: x * 2 if x.shape[1] % 2 else x,
    "order": lambda x: x * 2 if x.shape[1] < 4 else x,
    "shapes": lambda x: x * 2 if x.shape[1:] != x[:, : x.shape[1] // 2 * 2].shape[1:] else x,
    "membership": lambda x: x * {3: 2, 5: 2}.get(x.shape[1], 1),
    "a number": lambda x: x * math.sqrt(x.shape[1]),
    "inside jit": jax.jit(lambda x: x * 2 if x.shape[1] == 3 else x),
}
WITHOUT_A_RULE = {
    "fft": lambda x: jnp.fft.fft(x, axis=1).real,
    "cannot be traced": lambda x: x * float(x.sum()),
}


def assert_rows(function, outputs):
    for row, sample in enumerate(SAMPLES):
        assert_row(outputs, row, function(jnp.asarray(sample[None]))[0])
    assert not outputs[-1].any()


@pytest.mark.parametrize("name", ON_SIZES)
def test_python_that_depends_on_a_size_gives_each_sample_its_path(name):
    assert_rows(ON_SIZES[name], exact(ON_SIZES[name], strict=True)(BATCH, SIZES))


@pytest.mark.parametrize("name", ["truth", "a number"])
def test_under_jit_a_sample_on_another_path_raises_with_the_line(name):
    with pytest.raises(
        AT_RUN_TIME, match=r"batch item 1, of sizes \(3, 2\), does not fit .*test_guards.py:\d+"
    ):
        jax.jit(exact(ON_SIZES[name]))(BATCH, SIZES).block_until_ready()


@pytest.mark.parametrize("name", WITHOUT_A_RULE)
def test_what_has_no_rule_runs_per_sample_or_raises_with_its_name(name):
    function = WITHOUT_A_RULE[name]
    fast = exact(function)
    with pytest.warns(ab.BatchWarning, match=name) as caught:
        assert_rows(function, fast(BATCH, SIZES))
    assert caught[0].filename == __file__
    assert name in fast.fallbacks[0]
    with pytest.raises(ab.BatchError, match=name):
        exact(function, strict=True)(BATCH, SIZES)
    with pytest.raises(AT_RUN_TIME, match=name):
        jax.jit(fast)(BATCH, SIZES).block_until_ready()


def test_lengths_that_must_agree_are_found_whatever_the_padded_shape():
    def with_skip(x, y):
        coarse = x[:, : x.shape[1] // 2 * 2 : 2]
        return jnp.concatenate([jnp.repeat(coarse, 2, 1), x + y], -1).mean(1)

    samples = samples_of((6, 2), (4, 2))
    (x, sizes), (y, _) = padded(samples, (7, 2)), padded(samples, (9, 2))
    fast = jax.jit(exact(with_skip))
    assert_close(
        fast(x, y, (sizes, sizes)), np.concatenate([with_skip(own[None], own[None]) for own in samples])
    )
    odd = np.array([[6, 2], [3, 2]], np.int32)
    with pytest.raises(AT_RUN_TIME, match="batch item 1"):
        fast(x, y, (odd, odd)).block_until_ready()


@pytest.mark.parametrize("wrong", [(9, 2), (-1, 2), (0, 2), (3, 1)])
def test_traced_sizes_that_do_not_fit_raise(wrong):
    sizes = SIZES.copy()
    sizes[2] = wrong
    with pytest.raises(AT_RUN_TIME, match="batch item 2"):
        PRODUCT(BATCH, sizes).block_until_ready()


PRODUCT = jax.jit(exact(lambda x: (x @ jnp.ones((2, 3))).max(1)))


def test_a_sample_that_the_model_rejects_is_named():
    with pytest.raises(ab.BatchError, match=r"batch item 1, of shape \(3, 2\), fails in the model"):
        exact(lambda x: x.reshape(x.shape[0], x.shape[1] // 2, 4))(BATCH, SIZES)


def test_python_state_is_read_on_every_call():
    settings = {"gain": 1.0}
    fast = exact(lambda x: x.sum(1) * settings["gain"])
    before = fast(BATCH, SIZES)
    settings["gain"] = 3.0
    assert_close(fast(BATCH, SIZES), 3 * before)


def test_outputs_keep_their_structure_and_their_batch_axis():
    def model(scale, batch):
        x = batch["x"] * scale
        return {"states": jnp.stack([x.sum(1)] * 4), "rest": (x[0], x.sum() + batch["label"][0], "text")}

    batch, sizes = {"x": BATCH, "label": np.arange(4.0, dtype=np.float32)}, {"x": SIZES}
    fast = exact(partial(model, 2.0), with_sizes=True)
    outputs, tables = fast(batch, sizes)
    assert outputs["states"].shape == (4, 4, 2)
    assert outputs["rest"][2] == "text"
    assert tables["rest.0"].tolist() == SIZES.tolist()
    assert_close(outputs["rest"][1], np.array([2 * x.sum() + row for row, x in enumerate(SAMPLES)] + [0]))

    *own, filler = fast.per_sample(batch, sizes)
    assert filler is None
    alone = model(2.0, {"x": SAMPLES[1][None], "label": batch["label"][1:2]})
    assert_close([own[1]["states"], *own[1]["rest"][:2]], [alone["states"], *alone["rest"][:2]])


@pytest.mark.filterwarnings("ignore::anybatch.BatchWarning")
def test_a_count_of_one_is_not_taken_for_the_batch_axis():
    batch = np.array([[1.0, -1.0, -1.0], [2.0, 3.0, 9.0]], np.float32)
    assert exact(lambda x: x[x > 0])(batch, [3, 2]).tolist() == [[1, 0], [2, 3]]


def test_python_values_that_differ_between_samples_make_no_batch():
    fast = exact(lambda x: (x, int(x.shape[1])))
    with pytest.raises(ab.BatchError, match="per_sample"):
        fast(BATCH, SIZES)
    assert [own[1] for own in fast.per_sample(BATCH, SIZES)[:3]] == [6, 3, 4]
    with pytest.raises(ab.BatchError, match="per_sample"):
        exact(lambda x: (x, jnp.asarray(2.0 if x.shape[1] > 4 else 1.0)))(BATCH, SIZES)


def test_labels_that_the_function_closes_over_are_refused():
    labels = jnp.ones((len(BATCH), 2))
    with pytest.raises(ab.BatchError, match="Pass it as an argument"):
        jax.jit(exact(lambda x: (x.sum(1) * labels).mean()))(BATCH, SIZES)


def test_the_padding_may_be_longer_than_a_table_of_positions():
    def with_positions(x):
        return x + jnp.arange(12.0).reshape(6, 2)[: x.shape[1]]

    assert_rows(with_positions, jax.jit(exact(with_positions))(BATCH, SIZES))
