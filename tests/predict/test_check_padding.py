import numpy as np
import pytest
import torch
from torch import nn

import anybatch as ab
from anybatch.torch import check_padding, predict
from tests.predict.models import classifier, images, trained
from tests.support import need


def sequences(*lengths, features=4):
    return [torch.randn(length, features) for length in lengths or (3, 9, 6)]


def test_the_second_convolution_reads_what_the_first_left_in_the_padding():
    model, samples = classifier(), images()
    report = check_padding(model, samples)
    assert (report.ok, report.module, report.cause) == (False, "3", "content")

    with torch.no_grad():
        batch = ab.collate(samples)
        alone = [model(sample[None])[0] for sample in samples]
        errors = [float((a - b).abs().max() / a.abs().max()) for a, b in zip(alone, model(batch))]
    assert (report.sample, report.error) == (np.argmax(errors), pytest.approx(max(errors), rel=1e-3))
    assert report.module_error > 0.01
    for words in ("4 of 5 samples", "padded to (3, 21, 24)", "'3' (Conv2d)", "padding's content", "predict("):
        assert words in str(report)
    torch.testing.assert_close(predict(model, samples), alone)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (nn.AdaptiveAvgPool2d(1), "amount"),
        (nn.GroupNorm(1, 3), "amount"),
        (nn.Upsample((8, 8)), "amount"),
        (nn.AdaptiveMaxPool2d(1), "content"),
        (nn.Conv2d(3, 3, 7, padding=3, padding_mode="reflect"), "content"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_the_module_and_the_cause_are_named(layer, cause):
    model = nn.Sequential(nn.Tanh(), nn.Sequential(nn.Identity(), layer), nn.Tanh())
    report = check_padding(model, [-image for image in images()])
    assert (report.module, report.cause) == ("1.1", cause)


def test_a_fill_of_another_value_leaks_at_once():
    model = nn.Sequential(nn.Conv2d(3, 2, 3, padding=1))
    assert check_padding(model, images()).ok
    assert check_padding(model, images(), fill=0.5).module == "0"


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.embed(x).mean(1))


def test_a_leak_between_two_modules_is_laid_to_their_parent():
    report = check_padding(nn.Sequential(nn.Tanh(), Pooled()), sequences())
    assert (report.module, report.cause) == ("1", "amount")
    assert "in the forward of '1' (Pooled), before it calls '1.head' (Linear)" in str(report)


class Patches(nn.Module):
    def forward(self, x):
        return x.flatten(2).transpose(1, 2)


def test_flattening_two_padded_axes_is_no_leak():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), Patches(), nn.Linear(4, 4), nn.Softmax(1))
    assert check_padding(model[:3], images()).ok
    assert check_padding(model, images()).module == "3"


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2)

    def forward(self, x, ignored=None):
        x = x.transpose(0, 1)
        return self.attention(x, x, x, key_padding_mask=ignored)[0]


def test_a_model_that_masks_properly_passes():
    model, samples = Encoder(), sequences()
    assert check_padding(model, samples).module == "attention"
    masked = [{"x": x, "ignored": torch.zeros(len(x), dtype=torch.bool)} for x in samples]
    report = check_padding(model, masked, fill={"ignored": True})
    assert (report.ok, report.cause) == (True, None)
    assert "does not change" in str(report)


def test_batch_mates_and_noise_are_told_from_padding():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    model[1].forward = lambda x: x - x[:, :1].mean(0)
    report = check_padding(model, sequences())
    assert (report.module, report.cause) == ("1", "batch")
    model[1].forward = lambda x: x + torch.rand_like(x)
    report = check_padding(model, sequences())
    assert (report.module, report.cause) == ("1", "random")


def test_nan_from_the_padding_is_a_leak():
    report = check_padding(lambda x: x.log().mul(x).sum(1), [torch.rand(n) + 1 for n in (2, 3)])
    assert (report.error, report.module, report.cause) == (float("inf"), None, "content")


def test_the_model_is_left_as_it_was():
    model = classifier().train()
    state = {key: value.clone() for key, value in model.state_dict().items()}
    assert check_padding(model, [(image, 0) for image in images()], inputs=0).module == "3"
    assert all(m.training and not m._forward_hooks and not m._forward_pre_hooks for m in model.modules())
    torch.testing.assert_close(model.state_dict(), state)


def test_half_precision_rounding_is_no_leak():
    model = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 4), nn.Softmax(1)).bfloat16()
    samples = [sample.bfloat16() for sample in sequences()]
    assert check_padding(model[:2], samples).ok
    assert check_padding(model, samples).module == "2"


def test_resnet_leaks_at_its_first_pooling():
    model = trained(need("torchvision").models.resnet18())
    report = check_padding(model, images((33, 41), (64, 50)))
    assert (report.module, report.cause) == ("maxpool", "content")


@pytest.mark.parametrize(
    ("samples", "options", "words"),
    [
        (sequences(3, 3), {}, "Nothing would be padded"),
        ([], {}, "Nothing would be padded"),
        ([torch.ones(2), torch.ones(2, 2)], {}, "Samples 0 and 1 make no batch"),
        ([{"x": x} for x in sequences()], {"fill": {"y": 1}}, "no field 'y'"),
        ([torch.ones(n, dtype=torch.uint8) for n in (1, 2)], {"fill": -1}, "does not fit uint8"),
        (sequences(), {"limit": 1}, "limit"),
    ],
)
def test_bad_input(samples, options, words):
    with pytest.raises(ValueError, match=words):
        check_padding(nn.Identity(), samples, **options)


def test_the_advice_repeats_the_inputs_and_gives_each_result_alone():
    model, samples = classifier(), [{"name": "a", "image": image} for image in images()]
    call = str(check_padding(model, samples, inputs="image")).splitlines()[-1].strip()
    results = eval(call, {"anybatch": need("anybatch"), "model": model, "samples": samples})
    torch.testing.assert_close(results, [model(sample["image"][None])[0] for sample in samples])
