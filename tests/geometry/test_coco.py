import numpy as np
import pytest

import anybatch as ab
from anybatch.geometry import Resize, from_coco, restore
from tests.geometry.scoring import average_precision, detections
from tests.support import need

torch = need("torch")
datasets = need("torchvision.datasets")
tools = need("pycocotools.mask")

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning:pycocotools")

ITEM = {"id": 5, "bbox": [1, 2, 3, 4], "category_id": 7, "segmentation": [[1, 2, 4, 2, 4, 6, 1, 6]]}


@pytest.mark.filterwarnings("error")
def test_no_annotations_give_the_same_types_as_some():
    some, none = (from_coco(items, size=(8, 9), masks=True, keypoints=17) for items in ([ITEM], []))
    expected = {
        "boxes": ((4,), np.float32),
        "labels": ((), np.int64),
        "iscrowd": ((), bool),
        "masks": ((8, 9), bool),
        "keypoints": ((17, 3), np.float32),
    }
    for arrays in some, none:
        assert {name: (array.shape[1:], array.dtype) for name, array in arrays.items()} == expected
    assert ab.Collate(fill=0)([none, some])["masks"].sum((1, 2, 3)).tolist() == [0, 12]


def test_options_shape_the_arrays():
    arrays = from_coco(
        [{**ITEM, "keypoints": [5, 4, 2]}],
        size=(8, 10),
        box_format="yxyx",
        normalized=True,
        keypoints=1,
        categories={7: 0},
        framework="torch",
    )
    torch.testing.assert_close(arrays["boxes"], torch.tensor([[0.25, 0.1, 0.75, 0.4]]))
    assert (arrays["keypoints"].tolist(), arrays["labels"].tolist()) == ([[[0.5, 0.5, 2]]], [0])


def test_a_polygon_of_two_points_is_empty_and_not_a_box():
    assert not from_coco([{**ITEM, "segmentation": [[1, 1, 5, 5]]}], size=(8, 9), masks=True)["masks"].any()


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"id": 5, "category_id": 1}, r"annotation 1 \(id 5\): it has no 'bbox'"),
        ({**ITEM, "bbox": [1, 2, 3]}, "4 finite numbers"),
        ({**ITEM, "category_id": 9}, "category 9 is not in"),
        ({**ITEM, "segmentation": {"size": [9, 8], "counts": [72]}}, r"\(width, height\)"),
        ({**ITEM, "segmentation": {"size": [8, 9], "counts": [70]}}, "cover 70 pixels"),
        ({**ITEM, "segmentation": [[1, 2, 3, 4, 5, 6, 7]]}, "x, y pairs"),
    ],
)
def test_a_faulty_annotation_is_named(item, message):
    with pytest.raises(ab.BatchError, match=message):
        from_coco([ITEM, item], size=(8, 9), masks=True, categories={7: 0})


def test_real_masks_are_those_of_pycocotools(coco):
    _, truth = coco
    for image_id, image in truth.imgs.items():
        items = truth.imgToAnns[image_id]
        arrays = from_coco(items, size=(image["height"], image["width"]), masks=True)
        assert arrays["iscrowd"].tolist() == [bool(item["iscrowd"]) for item in items]
        for mask, item in zip(arrays["masks"], items, strict=True):
            assert np.array_equal(mask, truth.annToMask(item))


@pytest.mark.parametrize("compressed", [False, True])
def test_raw_annotations_move_with_their_image(coco, compressed):
    _, truth = coco
    info, items = truth.imgs[87038], truth.imgToAnns[87038]
    if compressed:
        items = [{**item, "segmentation": truth.annToRLE(item)} for item in items]
    size = info["height"], info["width"]
    before = from_coco(items, size=size, masks=True)
    resize = Resize(
        canvas=(900, 900),
        image="0",
        boxes="1.*.bbox",
        box_format="xywh",
        polygons="1.*.segmentation",
        masks="2",
    )
    _, moved, expected = resize(np.zeros(size, np.uint8), items, before["masks"])
    after = from_coco(moved, size=(900, 900), masks=True)
    overlap = (after["masks"] & expected).sum((1, 2)) / (after["masks"] | expected).sum((1, 2))
    assert overlap[before["iscrowd"] | compressed].min() == 1
    assert np.median(overlap) > 0.9
    np.testing.assert_allclose(after["boxes"][:, ::2], before["boxes"][:, ::2] * 900 / size[1], rtol=1e-5)


@pytest.mark.parametrize("limits", [{"short": 600, "long": 1024}, {"canvas": (320, 320)}])
def test_ground_truth_resized_batched_and_restored_scores_one(coco, limits):
    folder, truth = coco
    resize = Resize(**limits, image="0", boxes="1.boxes", record="1.geometry")
    dataset = datasets.CocoDetection(
        folder,
        folder.parent / "instances.json",
        transforms=lambda image, items: resize(image, from_coco(items, framework="torch")),
    )
    collate = ab.Collate(fill=0, with_sizes=True, framework="torch")
    results, ids = [], iter(dataset.ids)
    for (_, batch), sizes in torch.utils.data.DataLoader(dataset, batch_size=8, collate_fn=collate):
        boxes = restore(batch["geometry"], boxes=batch["boxes"], to_format="xywh")["boxes"]
        for row, count in enumerate(sizes["1.boxes"][:, 0]):
            results += detections(next(ids), boxes[row, :count], batch["labels"][row, :count])
    assert len(results) == len(truth.anns)
    np.testing.assert_allclose(
        [result["bbox"] for result in results],
        [item["bbox"] for image_id in dataset.ids for item in truth.imgToAnns[image_id]],
        atol=1e-3,
    )
    assert average_precision(truth, results) == pytest.approx(1, abs=1e-9)
