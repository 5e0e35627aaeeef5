"""torchvision's detectors take a list of images and a list of targets, and pad for themselves."""

import pytest

import anybatch as ab
from tests.support import need

torch, detection = need("torch"), need("torchvision.models.detection")
tv_tensors = need("torchvision.tv_tensors")
from anybatch.torch import DataLoader  # noqa: E402


def sample(index):
    height, width = (32, 64 - index) if index % 2 else (64 - index, 32)
    boxes = torch.tensor([[2.0, 3, 20, 25], [8, 1, 30, 14]])[: index % 3]
    target = {
        "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(height, width)),
        "labels": torch.ones(len(boxes), dtype=torch.int64),
        "image_id": index,
    }
    return tv_tensors.Image(torch.rand(3, height, width)), target


def detector():
    backbone = torch.nn.Conv2d(3, 4, 8, stride=8)
    backbone.out_channels = 4
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    return detection.FasterRCNN(backbone, 2, min_size=32, max_size=64, rpn_anchor_generator=anchors)


@pytest.mark.parametrize("workers", [0, 1])
def test_faster_rcnn_trains_on_kept_lists_as_on_the_usual_tuples(workers):
    dataset, model = [sample(index) for index in range(12)], detector()
    loader = DataLoader(dataset, 3, True, layouts={"*": ab.Keep()}, bucket=True, num_workers=workers)
    seen = []
    for images, targets in loader:
        seen += (ids := [target["image_id"] for target in targets])
        assert len({index % 2 for index in ids}) == 1, "portrait and landscape share a batch"
        assert [target["boxes"].canvas_size for target in targets] == [image.shape[1:] for image in images]
        torch.manual_seed(0)
        losses = model(images, targets)
        torch.manual_seed(0)
        torch.testing.assert_close(losses, model(*zip(*(dataset[index] for index in ids))))
        sum(losses.values()).backward()
    assert sorted(seen) == list(range(12))
    assert len(model.eval()(images)) == 3


def test_a_budget_counts_the_pixels_that_the_detector_will_pad_to():
    loader = DataLoader([sample(i) for i in range(12)], layouts={"*": ab.Keep()}, budget=5000, multiple_of=32)
    assert [len(images) for images, _ in loader] == [2] * 6
