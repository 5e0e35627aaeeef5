"""Without `exact`, the driver of `predict` batches samples of equal shapes, and only where that changes nothing."""

import numpy as np
import pytest

import anybatch as ab
from anybatch._exact import prediction

SAMPLES = [np.random.default_rng(seed).random((length, 2)) for seed, length in enumerate((3, 5, 3, 4, 3, 5))]


class Runner(prediction.ArrayRunner):
    framework = "numpy"


def predict(model, *, budget=None, strict=False):
    runner = Runner(model, None, batch_size=16, budget=budget, keep_batch_axis=False, strict=strict)
    options = {"inputs": None, "lazy": False, "buffer_size": None, "progress": False}
    return prediction.predict_samples(runner, SAMPLES, with_report=True, **options)


def assert_results(results, function):
    for result, sample in zip(results, SAMPLES, strict=True):
        np.testing.assert_allclose(result, function(sample), strict=True)


def test_equal_shapes_share_a_batch_wherever_its_axis_goes():
    results, report = predict(lambda x: x.swapaxes(0, 1) - x.mean(1))
    assert_results(results, lambda x: x - x.mean(0))
    assert (report.batched, report.batches, report.alone) == (5, 2, 1)
    assert predict(lambda x: x, budget=12)[1].batched == 2


@pytest.mark.parametrize(
    ("model", "alone", "reason"),
    [
        (lambda x: x - x.mean(), lambda x: x - x.mean(), "differs between a batch and a sample alone"),
        (lambda x: x - x[:1], lambda x: 0 * x, "differs between a batch and a sample alone"),
        (lambda x: x[x > 0.5], lambda x: x[x > 0.5], "has no batch axis"),
    ],
    ids=["mean", "first row", "selection"],
)
def test_a_model_that_mixes_its_samples_runs_them_alone(model, alone, reason):
    with pytest.warns(ab.BatchWarning, match=reason):
        results, report = predict(model)
    assert_results(results, alone)
    assert report.alone == len(SAMPLES)
    with pytest.raises(ab.BatchError, match=reason):
        predict(model, strict=True)


def test_a_batch_that_runs_out_of_memory_is_halved():
    def model(x):
        if len(x) > 2:
            raise MemoryError
        return 2 * x

    assert_results(predict(model)[0], lambda x: 2 * x)
