"""`check_padding` names the first layer or operation that leaks, and why."""

import sys
from functools import partial

import numpy as np
import pytest

from tests.jax_exact.models import jax, random_weights
from tests.jax_exact.models_equinox import eqx, from_equinox
from tests.jax_exact.models_flax import from_linen, nn, nnx
from tests.jax_exact.models_keras import keras
from tests.support import need

check_padding = need("anybatch.jax").check_padding
jnp = jax.numpy

# The tests share these shapes, and so the compiled operations.
CLIPS = [np.random.default_rng(frames).standard_normal((frames, 4), np.float32) for frames in (5, 9)]


def first_difference(report):
    return str(report).partition("First difference: ")[2].partition(", by ")[0]


def line_of(function, offset):
    return f"test_check_padding.py:{function.__code__.co_firstlineno + offset}"


def centred(x):
    x = jnp.tanh(x) + 1
    return jnp.exp(x - x.mean(axis=1, keepdims=True))


@pytest.mark.parametrize(
    "wrap", [lambda function: function, jax.jit, jax.checkpoint], ids=["plain", "jit", "remat"]
)
def test_plain_code_is_given_by_its_operation_and_line(wrap):
    report = check_padding(wrap(centred), CLIPS)
    assert (report.ok, report.cause, report.module, report.sample) == (False, "amount", "", 0)
    assert first_difference(report).startswith(f"mean at {line_of(centred, 2)} (`return jnp.exp(")
    assert "anybatch.jax.exact(model)(batch, sizes)" in str(report)
    assert "anybatch.jax.predict(model, samples)" in str(report)


def test_a_model_that_masks_is_ok():
    def masked(x, mask, scale=1.0):
        assert type(scale) is float
        return scale * x.mean(axis=1, where=mask[..., None])

    samples = [{"x": x, "mask": np.ones(len(x), bool), "scale": 2.0, "name": "a"} for x in CLIPS]
    assert check_padding(masked, samples).ok
    assert not check_padding(masked, samples, fill={"mask": True}).ok


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Conv(4, (3,))(nn.Conv(4, (3,))(x))


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        return LinenBlock(name="block")(x).mean(1)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_linen_layer_is_named_by_its_path(is_compiled):
    model = partial(*from_linen(LinenNet(), CLIPS[0][None]))
    if is_compiled:
        model = jax.jit(model)
    report = check_padding(model, CLIPS)
    # The outer layer of the expression is made first, and runs second.
    assert (report.module, report.cause) == ("block/Conv_0", "content")
    assert first_difference(report) == "'block/Conv_0' (Conv)"


class Pooled(nnx.Module):
    def __call__(self, x):
        return x.mean(1)


def test_an_nnx_module_runs_in_evaluation_mode_and_is_left_as_it_was():
    rngs = nnx.Rngs(0)
    norm = nnx.BatchNorm(4, rngs=rngs)
    model = nnx.Sequential(norm, nnx.Dropout(0.5, rngs=rngs), nnx.Sequential(Pooled()))
    report = check_padding(model.__call__, CLIPS)
    assert (report.module, report.cause) == ("layers.2.layers.0", "amount")
    assert first_difference(report).startswith(f"mean at {line_of(Pooled.__call__, 1)}")
    assert first_difference(report).endswith("in 'layers.2.layers.0' (Pooled)")
    assert not norm.use_running_average
    assert not np.asarray(norm.mean[...]).any()


def test_an_equinox_layer_is_named_under_vmap():
    def make(key):
        return eqx.nn.Sequential([eqx.nn.Conv1d(4, 4, 1, key=key), eqx.nn.GroupNorm(2, 4)])

    report = check_padding(partial(*from_equinox(make)), CLIPS)
    assert (report.module, report.cause) == ("layers.1", "amount")
    assert first_difference(report) == "'layers.1' (GroupNorm)"


def test_a_keras_layer_is_named():
    layers = [keras.layers.Conv1D(4, 3, padding="same", name=name) for name in ("first", "second")]
    model = keras.Sequential([keras.Input((None, 4)), *layers])
    model.set_weights(random_weights(model.get_weights()))
    report = check_padding(model, [(clip, "label") for clip in CLIPS], inputs=0)
    assert (report.module, report.cause) == ("second", "content")
    assert "anybatch.jax.predict(model, samples, inputs=0)" in str(report)


def test_statistics_of_the_batch_are_not_blamed_on_padding():
    def across(x):
        return x - x.mean(axis=0)

    report = check_padding(across, CLIPS)
    assert report.cause == "batch"
    assert line_of(across, 1) in first_difference(report)


def test_a_model_that_cannot_be_traced_is_judged_by_its_outputs():
    report = check_padding(lambda x: np.asarray(x).mean(1), CLIPS)
    assert (report.ok, report.cause, report.module) == (False, "amount", None)


def test_a_profiler_keeps_its_hook():
    def profiler(frame, event, argument):
        pass

    assert check_padding(Pooled(), CLIPS).module == ""
    assert sys.getprofile() is None
    sys.setprofile(profiler)
    try:
        report = check_padding(Pooled(), CLIPS)
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)
    assert line_of(Pooled.__call__, 1) in first_difference(report)
