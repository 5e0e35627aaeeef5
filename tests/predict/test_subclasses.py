"""A tensor that carries more than its values gives on every route what it gives alone."""

import re
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import anybatch as ab
from anybatch.torch import predict
from tests.support import need

data = need("monai.data")
transforms = need("monai.transforms")
tv_tensors = need("torchvision.tv_tensors")

routes = pytest.mark.parametrize("route", ["fastest", "batched"])


def run(model, samples, route, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ab.BatchWarning)
        return predict(model, samples, route=route, batch_size=4, **options)


def scans(count=40, ragged=True):
    """Enough of them that the default route tries batches."""
    return [
        data.MetaTensor(
            torch.rand(1, 6 + at % 3 * ragged, 7),
            affine=torch.diag(torch.tensor([1.0 + at, 2, 1], dtype=torch.float64)),
            meta={"name": f"scan {at}"},
            applied_operations=[{"class": f"step {at}"}],
        )
        for at in range(count)
    ]


def assert_same(result, alone):
    assert type(result) is type(alone)
    assert_close(result.as_subclass(torch.Tensor), alone.detach().as_subclass(torch.Tensor))
    if isinstance(alone, data.MetaTensor):
        assert_close(result.affine, alone.affine)
        assert result.meta.get("name") == alone.meta.get("name")
        assert (result.applied_operations, result.is_batch) == (alone.applied_operations, alone.is_batch)


@routes
@pytest.mark.parametrize("ragged", [False, True])
def test_each_result_has_its_own_metadata(route, ragged):
    model, samples = nn.Conv2d(1, 2, 3, padding=1), scans(ragged=ragged)
    for sample, result in zip(samples, run(model, samples, route), strict=True):
        assert_same(result, model(sample[None])[0])


def measure(prior, image):
    """Reads the metadata, and gives it to only some of its outputs."""
    area = image.sum((1, 2, 3)) * image.affine[0, 0].float()
    return {"maps": (image * 2, prior + 1), "area": area}


@routes
@pytest.mark.parametrize("form", [dict, tuple])
def test_several_inputs_and_nested_outputs(route, form):
    samples = [{"prior": torch.rand(2 + at % 2), "image": scan} for at, scan in enumerate(scans())]
    results = run(measure, [s if form is dict else tuple(s.values()) for s in samples], route)
    for sample, result in zip(samples, results, strict=True):
        alone = measure(sample["prior"][None], sample["image"][None])
        for got, wanted in zip((*result["maps"], result["area"]), (*alone["maps"], alone["area"])):
            assert_same(got, wanted[0])


@routes
def test_invertd_maps_results_back_to_the_scans(route):
    prepare = transforms.Compose([transforms.Flipd("image", 0), transforms.DivisiblePadd("image", 4)])
    originals = [data.MetaTensor(scan.as_tensor(), affine=scan.affine) for scan in scans(5)]
    samples = [prepare({"image": scan}) for scan in originals]
    invert = transforms.Invertd("pred", prepare, orig_keys="image")
    for original, sample, result in zip(originals, samples, run(nn.ReLU(), samples, route, inputs="image")):
        assert_same(invert({**sample, "pred": result})["pred"], original)
        assert_same(prepare.inverse({"image": result})["image"], original)


class Scaled(torch.Tensor):
    """Keeps its scale only through indexing, and applies it in `relu`."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if function is torch.Tensor.__getitem__:
            result.scale = args[0].scale
        if function is torch.relu:
            result = result * args[0].scale
            result.scale = 1
        return result


@routes
def test_a_subclass_of_the_users_own_acts_as_it_does_alone(route):
    samples = [torch.rand(3 + at % 4).as_subclass(Scaled) for at in range(40)]
    for at, sample in enumerate(samples):
        sample.scale = at
    for sample, result in zip(samples, run(torch.relu, samples, route), strict=True):
        assert_same(result, torch.relu(sample[None])[0])
        assert result.scale == 1


@routes
def test_a_subclass_that_the_model_makes_is_returned_whole(route):
    def detect(images):
        return tv_tensors.BoundingBoxes(images[0, :2, :4], format="xywh", canvas_size=images.shape[-2:])

    samples = [torch.rand(5 + at % 3, 6) for at in range(40)]
    for sample, result in zip(samples, run(detect, samples, route), strict=True):
        assert_same(result, detect(sample[None]))
        assert tuple(result.canvas_size) == sample.shape


@routes
def test_a_subclass_that_comes_from_a_buffer_is_returned_whole(route):
    offset = data.MetaTensor(torch.rand(1, 1, 1, 1), meta={"name": "atlas"})
    samples = [torch.rand(1, 5 + at % 3, 6) for at in range(40)]
    for sample, result in zip(samples, run(lambda x: x + offset, samples, route), strict=True):
        assert_same(result, (sample[None] + offset)[0])


def test_a_single_box_stays_a_row_for_samples_that_hold_a_subclass():
    samples = [data.MetaTensor(torch.ones(count, 4)) for count in (1, 1, 3)]
    results = run(lambda x: x[0] * 2, samples, "fastest", buffer_size=2)
    assert [tuple(result.shape) for result in results] == [(1, 4), (1, 4), (3, 4)]


def test_tv_tensors_are_batched_unless_they_keep_their_type():
    model, samples = nn.Conv2d(1, 2, 1), [tv_tensors.Image(torch.rand(1, 4, n)) for n in (3, 4, 5)]
    for sample, result in zip(samples, predict(model, samples, route="batched"), strict=True):
        assert_same(result, model(sample[None])[0])
    with tv_tensors.set_return_type("TVTensor"), pytest.warns(ab.BatchWarning, match="each Image"):
        assert {type(result) for result in predict(model, samples, route="batched")} == {tv_tensors.Image}


def test_the_batched_route_warns_once_with_a_fix_that_batches():
    model, samples = nn.Conv2d(1, 2, 1), scans(6)
    with pytest.warns(ab.BatchWarning, match="each MetaTensor") as caught:
        kept = predict(model, samples, route="batched", batch_size=2)
    assert [warning.filename for warning in caught] == [__file__]
    fix = str(caught[0].message).splitlines()[-1].strip()
    plain = [eval(fix, {"tensor": sample, "torch": torch}) for sample in samples]
    assert_close(predict(model, plain, route="batched"), [result.as_tensor() for result in kept])


@pytest.mark.parametrize(
    "wrap",
    [lambda x: {"label": 3, "image": x}, lambda x: ("cat", x), lambda x: {"views": {"left": x}, "id": 1}],
)
def test_the_path_offered_for_inputs_is_the_arrays(wrap):
    model, images = nn.Conv1d(1, 2, 1), [torch.rand(1, n) for n in (3, 5)]
    samples = list(map(wrap, images))
    with pytest.raises(TypeError) as caught:
        predict(model, samples)
    (fix,) = re.findall("inputs=.*", str(caught.value))
    assert_close(predict(model, samples, **eval(f"dict({fix})")), predict(model, images))
