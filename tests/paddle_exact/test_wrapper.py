"""The result of `exact` as the model, and the forms of its inputs and outputs."""

import copy
import pickle

import numpy as np
import paddle
import pytest
from paddle import nn

import anybatch as ab
from anybatch.paddle import DataLoader, check_padding, exact, predict
from tests.paddle_exact.compare import noise, pad

IMAGES = noise((3, 9, 14), (3, 12, 7), (3, 10, 11))


def network():
    paddle.seed(0)
    model = nn.Sequential(nn.Conv2D(3, 4, 3, padding=1), nn.BatchNorm2D(4), nn.MaxPool2D(2))
    model.eval()
    return model


def test_it_has_the_models_weights_attributes_and_mode():
    model = network()
    fast = exact(model)
    assert isinstance(fast, nn.Sequential)
    assert (len(fast), fast[0], fast.sublayers()) == (3, model[0], model.sublayers())
    assert list(map(id, fast.parameters())) == list(map(id, model.parameters()))
    assert list(fast.state_dict()) == list(model.state_dict())
    assert fast.train() is fast
    assert model[1].training
    fast.note = "kept"
    assert model.note == "kept"
    fast.set_state_dict({name: x * 0 for name, x in model.state_dict().items()})
    assert not model[0].weight.any()


def test_a_layer_that_holds_it_holds_the_model():
    model = network()
    outer = nn.LayerDict({"body": exact(model)})
    assert list(outer.state_dict()) == [f"body.{name}" for name in model.state_dict()]
    outer.train()
    assert model.training
    assert model[1].training


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_has_its_own_model(duplicate):
    fast = exact(nn.Sequential(nn.AvgPool2D(3, 2, 1)), with_sizes=True)
    expected, _ = fast(*pad(IMAGES))
    twin = duplicate(fast)
    assert twin[0] is not fast[0]
    np.testing.assert_array_equal(twin(*pad(IMAGES))[0], expected)


def test_its_own_hooks_see_the_batch():
    model, seen = network(), []
    fast = exact(model, strict=True)
    fast.register_forward_post_hook(lambda layer, inputs, output: seen.append(list(output.shape)))
    fast(*pad(IMAGES))
    assert seen == [[3, 4, 6, 7]]


def test_a_loaders_batch_goes_in_and_uncollate_takes_the_output():
    model = network()
    samples = [{"image": image, "label": 1} for image in IMAGES]
    ((batch, sizes),) = DataLoader(samples, batch_size=3, with_sizes=True)
    output, output_sizes = exact(model, with_sizes=True)(batch["image"], sizes["image"])
    for got, image in zip(ab.uncollate(output, output_sizes), IMAGES, strict=True):
        np.testing.assert_allclose(got, model(paddle.to_tensor(image[None]))[0], atol=1e-5)
    assert not output[1, :, :, 3:].any()


def test_several_inputs_and_an_option():
    paddle.seed(0)
    layer = nn.TransformerDecoderLayer(4, 2, 8)
    layer.eval()
    targets, memories = noise((3, 4), (6, 4), (5, 4)), noise((7, 4), (2, 4), (4, 4))
    (target, target_sizes), (memory, memory_sizes) = pad(targets), pad(memories)
    results = exact(layer, strict=True).per_sample(
        target, memory, tgt_mask=None, sizes=(target_sizes, memory_sizes)
    )
    for got, pair in zip(results, zip(targets, memories), strict=True):
        np.testing.assert_allclose(got, layer(*[paddle.to_tensor(x[None]) for x in pair]), atol=1e-5)


def test_the_input_is_neither_written_to_nor_returned():
    def function(x):
        x[:, 0] = 0
        return x

    batch, sizes = pad(IMAGES, 1)
    before = batch.numpy()
    for model in (function, nn.Identity()):
        exact(model, strict=True)(batch, sizes).zero_()
        np.testing.assert_array_equal(batch, before)


def test_a_sample_that_the_model_rejects_is_named():
    with pytest.raises(ab.BatchError, match=r"batch item 1, of shape \(3, 2, 9\), fails in the model"):
        exact(nn.Conv2D(3, 2, 5))(*pad(noise((3, 9, 9), (3, 2, 9), (3, 8, 7))))


def test_predict_and_check_padding_take_it_for_the_model():
    fast = exact(network())
    assert [list(x.shape) for x in predict(fast, IMAGES)] == [[4, 4, 7], [4, 6, 3], [4, 5, 5]]
    assert check_padding(fast, IMAGES, fill=1).module == "0"


@pytest.mark.parametrize("model", [nn.ReLU, None])
def test_what_is_no_model_is_refused(model):
    with pytest.raises(TypeError, match="exact takes a model"):
        exact(model)
