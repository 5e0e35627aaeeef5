"""`predict` and `check_padding`. This file runs on Paddle 2.6 too."""

import numpy as np
import paddle
import pytest
from paddle import nn

from anybatch._backends._paddle_versions import PADDLE_HAS_PIR
from anybatch.paddle import check_padding, exact, predict
from tests.paddle_exact.compare import noise

SHAPES = [(3, 9, 14), (3, 12, 7), (3, 10, 11), (3, 9, 14), (3, 11, 11), (3, 12, 7), (3, 9, 14)]


class Classifier(nn.Layer):
    def __init__(self):
        super().__init__()
        paddle.seed(0)
        self.stem = nn.Sequential(
            nn.Conv2D(3, 4, 1), nn.BatchNorm2D(4), nn.Sigmoid(), nn.Conv2D(4, 4, 3, padding=1)
        )
        self.dropout = nn.Dropout(0.5)

    def forward(self, image, gain=1.0):
        features = self.dropout(self.stem(image)) * gain
        return {"features": features, "logits": features.mean([2, 3])}


class Centred(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2D(3, 4, 1), nn.ReLU()

    def forward(self, x):
        x = self.first(x)
        return self.second(x - x.mean([2, 3], keepdim=True))


def assert_as_alone(results, model, images, **options):
    model.eval()
    assert len(results) == len(images)
    for result, image in zip(results, images):
        for name, expected in model(paddle.to_tensor(image[None]), **options).items():
            assert result[name].stop_gradient
            np.testing.assert_allclose(result[name].numpy(), expected[0].numpy(), atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*one at a time" if not PADDLE_HAS_PIR else "error")
@pytest.mark.parametrize("convert", [np.asarray, paddle.to_tensor], ids=["arrays", "tensors"])
def test_each_sample_gets_its_own_result_in_order(convert):
    model, images = Classifier(), noise(*SHAPES)
    results, report = predict(model, list(map(convert, images)), batch_size=4, with_report=True)
    assert model.training
    assert model.dropout.training
    assert report.batched == (7 if PADDLE_HAS_PIR else 5)
    assert_as_alone(results, model, images)


def test_a_dataset_of_dicts_is_read_lazily_by_the_models_signature():
    images = noise(*[SHAPES[0]] * 5)

    class Scenes(paddle.io.Dataset):
        def __len__(self):
            return len(images)

        def __getitem__(self, index):
            return {"image": images[index], "gain": 2.0, "label": index}

    model = Classifier()
    assert_as_alone(list(predict(model, Scenes(), lazy=True)), model, images, gain=2.0)


def test_a_sample_that_the_model_rejects_is_named():
    images = noise(*SHAPES[:2], (2, 9, 9), SHAPES[0])
    with pytest.raises(ValueError, match=r"(?i)sample 2"):
        predict(Classifier(), images)


@pytest.mark.parametrize(
    ("model", "layer", "said"),
    [(Classifier, "stem.3", "'stem.3' (Conv2D)"), (Centred, "", "before it calls 'second' (ReLU)")],
)
def test_check_padding_names_the_first_layer_that_leaks(model, layer, said):
    model = model()
    report = check_padding(model, noise(*SHAPES))
    assert (report.ok, report.module) == (False, layer)
    assert said in str(report)
    assert ("anybatch.paddle.exact(model)" in str(report)) == PADDLE_HAS_PIR
    assert model.training
    assert not any(own._forward_pre_hooks or own._forward_post_hooks for own in model.sublayers(True))


def test_check_padding_passes_a_model_that_reads_no_padding():
    assert check_padding(nn.Sequential(nn.Conv2D(3, 4, 1), nn.BatchNorm2D(4)), noise(*SHAPES)).ok


@pytest.mark.skipif(PADDLE_HAS_PIR, reason="for Paddle 2.6")
def test_exact_says_that_it_needs_paddle_3():
    with pytest.raises(RuntimeError, match=r"(?s)needs Paddle 3.*predict"):
        exact(Classifier())
