"""`predict` gives each sample's own result, in order, from a few compiled shapes."""

import itertools
from functools import partial

import numpy as np
import pytest

import anybatch as ab
from anybatch._exact import prediction
from tests.jax_exact.models import jax, random_weights
from tests.jax_exact.models_equinox import eqx
from tests.jax_exact.models_flax import nnx
from tests.jax_exact.models_keras import keras
from tests.support import need

anybatch_jax = need("anybatch.jax")
exact, predict = anybatch_jax.exact, anybatch_jax.predict
jnp = jax.numpy


def clips(*lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal((length, 4), np.float32) for length in lengths]


def centred(x):
    """It takes NumPy's arrays too, so that the loop compiles nothing."""
    return (x + 1) - (x + 1).mean(axis=1, keepdims=True)


def assert_as_alone(results, model, samples):
    assert len(results) == len(samples)
    for result, sample in zip(results, samples):
        assert isinstance(result, jax.Array)
        np.testing.assert_allclose(result, model(sample[None])[0], atol=1e-5, strict=True)


@pytest.fixture
def compilations():
    seen = []

    def listener(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listener)


@pytest.fixture
def padded_shapes(monkeypatch):
    seen, run_groups = [], prediction.ArrayRunner._through_exact

    def watched(runner, items):
        seen.append((runner._static_shape.rows, *items[0].shapes[0]))
        return run_groups(runner, items)

    monkeypatch.setattr(prediction.ArrayRunner, "_through_exact", watched)
    return seen


def test_many_sizes_compile_once(compilations):
    samples = clips(*np.random.default_rng(0).permutation(np.arange(2, 72)))
    results, report = predict(centred, samples, with_report=True)
    assert len(compilations) == 1
    assert_as_alone(results, centred, samples)
    assert (report.batched, report.batches, report.reasons) == (70, 5, {})


def test_more_shapes_are_compiled_where_padding_would_cost_more(padded_shapes):
    # A token counts for many values.
    samples = [np.arange(length, dtype=np.int32) for length in [*range(3, 40), 5000, 4000] * 2]
    results = predict(lambda ids: ids.max(1), samples, max_shapes=2)
    assert [int(result) for result in results] == [len(sample) - 1 for sample in samples]
    assert {shape[1] for shape in padded_shapes} == {39, 5000}


def test_the_budget_limits_the_padded_batch(padded_shapes):
    samples = clips(5, 9, 50, 7, 8, 6)
    assert_as_alone(predict(centred, samples, budget=120), centred, samples)
    assert sorted(padded_shapes) == [(1, 50, 4), (3, 9, 4), (3, 9, 4)]


def test_an_endless_stream_is_read_as_needed_and_stops_compiling(padded_shapes):
    read = []

    def stream():
        for position in itertools.count():
            read.extend(clips(3 + position * 7 % 20, seed=position))
            yield read[-1]

    results = list(itertools.islice(predict(centred, stream(), lazy=True, batch_size=4, buffer_size=8), 60))
    assert len(read) == 64
    assert_as_alone(results, centred, read[:60])
    assert len(set(padded_shapes)) <= 2


def test_the_batch_axis_is_taken_from_wherever_it_is():
    def model(x):
        return {"time_first": x.swapaxes(0, 1), "total": x.sum(), "pair": (x[:, :1], None)}

    samples = clips(3, 6)
    for result, sample in zip(predict(model, samples), samples):
        np.testing.assert_array_equal(result["time_first"], sample, strict=True)
        np.testing.assert_allclose(result["total"], sample.sum(), atol=1e-5, strict=True)
        assert (result["pair"][0].shape, result["pair"][1]) == ((1, 4), None)
    kept = predict(model, samples, keep_batch_axis=True)[0]
    assert (kept["time_first"].shape, kept["total"].shape) == ((3, 1, 4), ())


def test_the_signature_decides_what_the_model_gets():
    def model(ids, gain, top: int = 1, cuts=(0, 0)):
        assert (top, cuts) == (2, [1, 2, 3])
        return ids.mean(1) * gain * top

    samples = []
    for index, ids in enumerate([[1, 2, 6], [4], [5, 7]]):
        samples.append({"ids": ids, "gain": index + 1.0, "top": 2, "cuts": [1, 2, 3], "text": str(ids)})
    results, report = predict(model, samples, with_report=True)
    assert [float(result) for result in results] == [6, 16, 36]
    assert (report.batched, report.left_out) == (3, ("text",))


def test_an_empty_sample_is_no_filler_and_no_samples_give_no_results():
    results = predict(lambda x: x.sum(1) + 1, [np.ones(length, np.float32) for length in (3, 0, 2)])
    assert [float(result) for result in results] == [4, 1, 3]
    assert predict(centred, []) == []


def test_statistics_of_the_batch_are_each_samples_own():
    def normalised(x):
        return x - x.mean((0, 1))

    samples = clips(3, 6, 4)
    assert_as_alone(predict(normalised, samples, strict=True), normalised, samples)


WRAPPINGS = {
    "module": lambda model: model,
    "method": lambda model: model.__call__,
    "partial": partial,
    "closure": lambda model: lambda x: model(x),
}


@pytest.mark.parametrize("wrap", WRAPPINGS.values(), ids=WRAPPINGS)
def test_an_nnx_module_runs_in_evaluation_mode_and_is_left_as_it_was(wrap):
    rngs = nnx.Rngs(0)
    norm = nnx.BatchNorm(4, rngs=rngs)
    samples = clips(3, 6)
    model = nnx.Sequential(norm, nnx.Dropout(0.5, rngs=rngs), centred)
    results = predict(wrap(model), samples, strict=True)
    assert_as_alone(results, lambda x: centred(x / np.float32(np.sqrt(1 + norm.epsilon))), samples)
    assert not norm.use_running_average
    assert not np.asarray(norm.mean[...]).any()


def test_an_equinox_module_runs_in_inference_mode_under_vmap():
    samples = clips(3, 6)
    assert_as_alone(predict(jax.vmap(eqx.nn.Dropout(0.5)), samples, strict=True), lambda x: x, samples)


def test_a_keras_model_takes_its_inputs_as_one_argument():
    frames, gain = keras.Input((None, 4)), keras.Input((1,))
    features = keras.layers.Conv1D(2, 3, strides=2, padding="same", kernel_initializer="zeros")(frames)
    model = keras.Model([frames, gain], keras.layers.GlobalAveragePooling1D()(features) * gain)
    model.set_weights(random_weights(model.get_weights()))
    samples = [(clip, np.float32([len(clip)])) for clip in clips(5, 8)]
    for result, (clip, own_gain) in zip(predict(model, samples, strict=True), samples):
        np.testing.assert_allclose(result, model([clip[None], own_gain[None]])[0], atol=1e-5)


def test_a_failing_sample_is_named():
    with pytest.raises(
        TypeError, match=r"^Sample 2, of shape \(5, 3\), fails in the model, as it would alone"
    ):
        predict(lambda x: x @ jnp.ones((4, 2)), [*clips(3, 6), np.ones((5, 3), np.float32)])


def reads_values(x):
    return x * float(x[0, 0, 0])


def test_what_cannot_be_batched_runs_alone_with_one_warning_or_raises():
    samples = clips(3, 3, 4, 4)
    with pytest.warns(ab.BatchWarning, match="one at a time") as caught:
        results, report = predict(reads_values, samples, batch_size=2, with_report=True)
    assert [warning.filename for warning in caught] == [__file__]
    assert_as_alone(results, reads_values, samples)
    assert (report.batched, report.partly_batched) == (0, 4)
    for strictly in (
        partial(predict, reads_values, strict=True),
        partial(predict, exact(reads_values, strict=True)),
    ):
        with pytest.raises(ab.BatchError, match="cannot run as a batch"):
            strictly(samples)


def test_a_field_named_sizes_reaches_the_model():
    samples = [{"x": clip, "sizes": np.float32(len(clip))} for clip in clips(3, 4)]
    with pytest.warns(ab.BatchWarning, match="named sizes"):
        results = predict(lambda x, sizes: x[:, 0, 0] * sizes, samples)
    np.testing.assert_allclose(results, [sample["x"][0, 0] * sample["sizes"] for sample in samples])


def test_half_precision_is_kept():
    samples = [jnp.asarray(np.arange(length), jnp.bfloat16) for length in (3, 5)]
    results = predict(lambda x: x[:, ::-1], samples)
    assert (results[0].dtype, results[0].tolist()) == (jnp.bfloat16, [2, 1, 0])


@pytest.mark.parametrize("option", ["batch_size", "budget", "buffer_size", "max_shapes"])
def test_options_are_checked_at_once(option):
    with pytest.raises(ValueError, match=option):
        predict(centred, clips(3), lazy=True, **{option: 0})
