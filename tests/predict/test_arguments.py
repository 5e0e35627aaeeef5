"""Which fields of a sample reach the model, as what, and what `predict` says about it."""

import functools
import itertools

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.testing import assert_close

import anybatch as ab
from anybatch.torch import check_padding, predict
from tests.predict.models import RowByRow, classifier, images

routes = pytest.mark.parametrize("route", ["fastest", "batched"])


def waves(count=4):
    return [torch.rand(5 + at) for at in range(count)]


def last_line(problem):
    return eval(f"dict({str(problem).splitlines()[-1]})")


@routes
def test_options_stay_plain_and_a_samples_own_numbers_become_tensors(route):
    def model(x, length, top: "int | Tensor", label=None, scale=1.0, flip=None, cuts=(0, 1), **more):
        assert [type(option) for option in (top, scale, flip, more["shift"])] == [int, float, bool, int]
        assert cuts == [1, 2, 3, 4]
        return x[:, :top] * scale + length[:, None] + label[:, None] + more["shift"] + more["gain"][:, None]

    # The list is as long as the batch.
    options = {"top": 2, "scale": 0.5, "flip": True, "cuts": [1, 2, 3, 4], "shift": 3}
    samples = []
    for at, x in enumerate(waves()):
        samples.append({"x": x, "length": len(x), "label": at, "gain": np.float32(at), **options})
    results, report = predict(model, samples, route=route, with_report=True)
    assert_close(results, [s["x"][:2] * 0.5 + s["length"] + 2 * s["label"] + 3 for s in samples])
    assert report.batched == 4


@routes
def test_an_option_in_a_tuple_stays_plain(route):
    def model(x, axis: int):
        assert type(axis) is int
        return x.sum(axis)

    samples = waves()
    assert_close(predict(model, [(x, 1) for x in samples], route=route), [x.sum() for x in samples])


def test_a_partial_keeps_the_models_mode_and_signature():
    class Scaled(nn.Dropout):
        def forward(self, x, scale):
            return super().forward(x) * scale

    model, samples = Scaled().train(), waves()
    rows = [{"x": x, "text": "a"} for x in samples]
    assert_close(predict(functools.partial(model, scale=2), rows, route="batched"), [x * 2 for x in samples])
    assert model.training


@routes
def test_columns_that_the_model_does_not_take_are_left_out(route):
    samples = [{"id": at, "x": x, "text": str(at), "words": ["a"] * at} for at, x in enumerate(waves())]
    results, report = predict(lambda x, bias=None: x.mean(1), samples, route=route, with_report=True)
    assert_close(results, [sample["x"].mean() for sample in samples])
    assert report.left_out == ("id", "text", "words")
    assert "'text'" in str(report)


def takes_the_dict(x):
    return x["x"].sum(1) * x["scale"]


def takes_a_scale_for_each_sample(x, scale=1.0):
    return (x * scale[:, None]).sum(1)


@routes
@pytest.mark.parametrize("model", [takes_the_dict, takes_a_scale_for_each_sample])
def test_a_model_whose_signature_misleads_gets_every_field_as_a_tensor(route, model):
    samples = [{"x": x, "scale": at / 2} for at, x in enumerate(waves())]
    results, report = predict(model, samples, route=route, with_report=True)
    assert_close(results, [sample["x"].sum() * sample["scale"] for sample in samples])
    assert (report.samples, report.left_out) == (4, ())
    assert check_padding(model, samples).ok


def test_a_parameter_that_is_annotated_as_a_dict_gets_the_dict():
    def model(x: dict[str, Tensor]):
        return x

    samples = [{"x": x, "y": x + 1} for x in waves()]
    assert_close(predict(model, samples), samples)


@routes
def test_a_field_may_be_called_sizes(route):
    samples = [{"x": x, "sizes": [len(x), 1]} for x in waves()]
    results = predict(lambda x, sizes: x.sum(1) / sizes[:, 0], samples, route=route)
    assert_close(results, [sample["x"].mean() for sample in samples])


@routes
def test_a_column_that_keeps_samples_apart_is_named_with_a_fix(route):
    def model(batch):
        return batch["x"].sum(1)

    samples = [{"x": x, "text": str(at), "language": "en"} for at, x in enumerate(waves())]
    with pytest.warns(ab.BatchWarning, match="differ in 'text', and") as caught:
        results, report = predict(model, samples, route=route, buffer_size=2, with_report=True)
    assert [warning.filename for warning in caught] == [__file__]
    assert report.reasons == {"no other sample has the same 'text'": 4}
    mended, report = predict(
        model, samples, route="batched", with_report=True, **last_line(caught[0].message)
    )
    assert report.batched == 4
    assert_close(mended, results)


def test_the_report_counts_every_sample_and_says_why_some_ran_alone():
    model, samples = classifier(), images()
    _, report = predict(model, samples, batch_size=2, route="batched", with_report=True)
    assert (report.samples, report.batched, report.alone, report.batches) == (5, 4, 1, 2)
    _, report = predict(model, samples, with_report=True, batch_size=1)
    assert report.reasons == {"batch_size is 1": 5}
    _, report = predict(model, samples, route="batched", budget=10, with_report=True)
    assert (report.alone, "budget" in str(report)) == (5, True)
    _, report = predict(model, samples * 8, with_report=True)
    assert report.samples == 40
    assert sum(report.reasons.values()) == report.alone


def test_a_batch_with_a_fallback_counts_as_partly_batched():
    model = nn.Sequential(nn.Conv2d(3, 2, 1), RowByRow())
    with pytest.warns(ab.BatchWarning):
        _, report = predict(model, images(), route="batched", with_report=True)
    assert (report.batched, report.partly_batched, [*report.reasons.values()]) == (0, 5, [5])


def test_the_report_of_a_lazy_run_grows_as_results_are_read():
    stream = (torch.ones(1 + at % 3) for at in itertools.count())
    results, report = predict(torch.relu, stream, lazy=True, buffer_size=4, route="batched", with_report=True)
    assert report.samples == 0
    list(itertools.islice(results, 5))
    assert (report.samples, report.batched) == (8, 8)
