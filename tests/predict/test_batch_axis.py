"""A result loses the axis that was the batch's, whatever other axes happen to have length 1."""

import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import anybatch as ab
from anybatch.torch import predict

routes = pytest.mark.parametrize("route", ["fastest", "batched"])


def run(model, samples, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ab.BatchWarning)
        return predict(model, samples, **options)


def with_boxes(*counts):
    return [torch.cat([torch.ones(count, 4), -torch.ones(2 + at, 4)]) for at, count in enumerate(counts)]


@routes
@pytest.mark.parametrize("counts", [(1, 1, 3, 1, 0), (1, 1, 1), (3, 1), (1,)])
def test_a_single_box_stays_a_row(route, counts):
    results = run(lambda x: x[0][x[0, :, 0] > 0], with_boxes(*counts), route=route, buffer_size=2)
    assert_close(results, [torch.ones(count, 4) for count in counts])


@routes
def test_the_batch_axis_need_not_be_the_first_of_length_one(route):
    samples = [torch.rand(1, 3, length) for length in (4, 5, 1)]
    results = run(lambda x: x.permute(1, 2, 0, 3), samples, route=route)
    assert_close(results, samples)


@routes
def test_outputs_of_different_forms_each_lose_their_own_axis(route):
    def model(x):
        if x.shape[1] > 3:
            return {"y": x[None, :, :, None].transpose(1, 2)}
        return {"y": x, "short": x.sum(1)}

    samples = [torch.rand(length) for length in (2, 5, 3, 6)]
    for sample, result in zip(samples, run(model, samples, route=route), strict=True):
        short = {"y": sample, "short": sample.sum()}
        assert_close(result, {"y": sample[None, :, None]} if len(sample) > 3 else short)


def test_samples_that_run_alone_run_once():
    calls = []
    model = nn.Conv1d(1, 2, 1)
    model.register_forward_hook(lambda *_: calls.append(None))
    predict(model, [torch.rand(1, length) for length in (4, 5, 6)], batch_size=1)
    assert len(calls) == 3


def through_numpy(x):
    return torch.from_numpy(x.numpy().transpose(1, 0, 2) * 2)


@routes
def test_an_axis_that_leaves_pytorch_is_found_all_the_same(route):
    samples = [torch.rand(1, length) for length in (4, 5, 6)]
    assert_close(run(through_numpy, samples, route=route), [sample * 2 for sample in samples])


def test_a_count_that_passed_for_the_batch_axis_is_refused_with_a_fix():
    class Tagged(torch.Tensor):
        threshold = 0

    def detect(x):
        return x[x[..., 0] > x.threshold]

    samples = [boxes.as_subclass(Tagged) for boxes in with_boxes(1, 1, 3)]
    with pytest.raises(ab.BatchError, match=r"batch axis for sample \d") as caught:
        predict(detect, samples, buffer_size=2)
    fix = eval(f"dict({str(caught.value).splitlines()[-1]})")
    assert [tuple(result.shape) for result in predict(detect, samples, **fix)] == [(1, 4), (1, 4), (3, 4)]


@routes
def test_the_batch_axis_can_be_kept(route):
    model, samples = nn.Conv1d(1, 2, 1), [torch.rand(1, length) for length in (4, 5, 6)]
    results = predict(model, samples, route=route, keep_batch_axis=True)
    assert_close(results, [model(sample[None]) for sample in samples])
