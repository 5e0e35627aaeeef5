"""torchvision's detectors: the detections of batch size 1, which their own batches do not give."""

import pytest
import torch
from torch.testing import assert_close

from anybatch.torch import check_padding, predict
from tests.predict.models import trained
from tests.support import data_path, need

torchvision = need("torchvision")
Image = need("PIL.Image")
detection = torchvision.models.detection

SMALL = {"min_size": 64, "max_size": 128, "num_classes": 3}
FEW = {"rpn_post_nms_top_n_test": 12, "box_detections_per_img": 5, "box_score_thresh": 0.0}


def backbone(**options):
    norm = torchvision.ops.FrozenBatchNorm2d
    body = torchvision.models.resnet18(norm_layer=norm)
    layers = {f"layer{n}": str(n - 1) for n in (1, 2, 3, 4)}
    return detection.backbone_utils.BackboneWithFPN(body, layers, [64, 128, 256, 512], 16, **options)


class Mirrored(detection.FasterRCNN):
    """Asks its transform about another image than the one it was given."""

    def forward(self, images):
        return super().forward([image.flip(-1) for image in images])


def retinanet():
    sizes = tuple((size,) for size in (8, 16, 32, 64, 128))
    anchors = detection.anchor_utils.AnchorGenerator(sizes, ((1.0,),) * 5)
    model = detection.RetinaNet(
        backbone(), anchor_generator=anchors, score_thresh=0, detections_per_img=5, **SMALL
    )
    for weight in model.head.classification_head.parameters():
        weight.data.normal_(0, 0.05)
    return model


MODELS = {
    "faster": lambda: detection.FasterRCNN(backbone(), **SMALL, **FEW),
    "mask": lambda: detection.MaskRCNN(backbone(), **SMALL, **FEW),
    "retinanet": retinanet,
    "subclass": lambda: Mirrored(backbone(), **SMALL, **FEW),
}


@pytest.fixture(scope="module")
def photos():
    paths = sorted((data_path("coco") / "images").iterdir())[:4]
    return [torchvision.transforms.functional.to_tensor(Image.open(path))[:, ::5, ::5] for path in paths]


@pytest.mark.parametrize("name", MODELS)
def test_detections_are_those_of_batch_size_one(name, photos):
    model = trained(MODELS[name]())
    with torch.no_grad():
        alone, stock = [model([photo])[0] for photo in photos], model(photos)
    assert all(len(found["boxes"]) == 5 for found in alone)
    assert max((a["boxes"] - b["boxes"]).abs().max() for a, b in zip(alone, stock)) > 1
    modules = dict(model.named_modules())
    assert_close(predict(model.train(), photos, route="batched"), alone, atol=2e-3, rtol=1e-4)
    assert model.training
    assert dict(model.named_modules()) == modules


def test_samples_with_targets_need_inputs(photos):
    model, dataset = trained(MODELS["faster"]()), [(photo, {"image_id": 1}) for photo in photos[:2]]
    with pytest.raises(TypeError, match=r"image:\n  inputs='photo'$"):
        predict(model, [{"masks": torch.ones(2, 9, 9, dtype=torch.bool), "photo": photos[0]}])
    with pytest.raises(TypeError, match="inputs=TRANSFORM"):
        predict(model, [(Image.new("RGB", (9, 9)), {})])
    with pytest.raises(TypeError, match="inputs=0"):
        predict(model, dataset)
    assert_close(predict(model, dataset, inputs=0)[1], model([photos[1]])[0])


def test_check_padding_looks_at_the_backbone(photos):
    report = check_padding(trained(MODELS["faster"]()), photos)
    assert not report.ok
    assert report.module.startswith("backbone.body.layer1")
