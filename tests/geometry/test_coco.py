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


def read(item, **options):
    return from_coco([ITEM, item], size=(8, 9), masks=True, keypoints=3, **options)


def runs(counts, size=(8, 9)):
    return {"segmentation": {"size": size, "counts": counts}}


def triangle(height, width):
    return tools.encode(np.asfortranarray(np.tri(height, width, dtype=np.uint8)))["counts"]


def test_a_sliver_beside_a_polygon_is_empty_and_not_a_box():
    masks = read({**ITEM, "segmentation": [[0, 0, 8, 7], *ITEM["segmentation"]]})["masks"]
    assert np.array_equal(masks[1], masks[0])


def test_what_is_odd_but_possible_is_read():
    odd = {"bbox": ["-1", "2.5", "0", "0"], "category_id": "7", "iscrowd": "0", "segmentation": []}
    arrays = read({**odd, "keypoints": None})
    assert (arrays["boxes"][1].tolist(), arrays["labels"][1]) == ([-1, 2.5, -1, 2.5], 7)
    assert not any(arrays[name][1].any() for name in ("masks", "keypoints", "iscrowd"))


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999, 1])
def test_compressed_run_lengths_are_read_as_pycocotools_wrote_them(share):
    mask = np.random.default_rng(0).random((150, 230)) < share
    encoded = tools.encode(np.asfortranarray(mask, np.uint8))
    for counts in encoded["counts"], encoded["counts"].decode():
        arrays = from_coco([{**ITEM, **runs(counts, mask.shape)}], size=mask.shape, masks=True)
        assert np.array_equal(arrays["masks"][0], mask)


RUN_FAULTS = [
    (runs([72], (9, 8)), r"\(width, height\)"),
    (runs([72], (8, 9, 1)), r"must be \[height, width\]"),
    (runs([70]), "cover 70 pixels, but 8 x 9 is 72"),
    (runs([70, 5]), "cover 75 pixels"),
    (runs([80, -8]), "run 1 has the length -8"),
    (runs([70.5, 2.5]), "run 0 has the length 70.5"),
    (runs([[70, 2]]), "must be a list of numbers"),
    (runs(None), "must be a list of numbers"),
    (runs(triangle(8, 5)), "cover 40 pixels"),
    (runs(triangle(8, 12).decode()), "cover 96 pixels"),
    (runs(""), "cover 0 pixels"),
    (runs("Y2O"), "run 1 has the length -1"),
    (runs("X2 0"), "corrupt at character 2"),
    (runs("X2\u00e9"), "corrupt at character 2"),
    (runs("o" * 99), "corrupt at character"),
    (runs("X2o"), "stop in the middle"),
]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *RUN_FAULTS,
        ({"bbox": [1, 2, -3, 4]}, r"width is negative in \[1, 2, -3, 4\]"),
        ({"bbox": [1, 2, 3, -0.5]}, "height is negative"),
        *(
            ({"bbox": box}, "4 finite numbers")
            for box in (
                [1, 2, 3],
                [1, 2, 3, 4, 0.9],
                [[1, 2], [3, 4]],
                [1, 2, np.nan, 4],
                [1, 2, 3, np.inf],
                [1, 2, 3, 1e39],
                [1, None, 3, 4],
                [1, 2, 3, "n/a"],
                "1234",
                None,
            )
        ),
        ({"category_id": 1.5}, "category_id must be a whole number"),
        ({"category_id": np.inf}, "category_id must be a whole number"),
        ({"keypoints": [1, 2, 2]}, "9 finite numbers"),
        ({"keypoints": [1, 2, 2] * 2 + [1, np.nan, 2]}, "nan at position 7"),
        ({"keypoints": [1, 2, 2] * 2 + [1, 2, "seen"]}, "'seen' at position 8"),
        ({"segmentation": {"counts": [72]}}, "have a 'size' and 'counts'"),
        ({"segmentation": None}, "must be polygons or a dict"),
        ({"segmentation": [[1, 2, 3, 4, 5, 6, 7]]}, "polygon 0 must be finite x, y pairs, but is 7 values"),
        ({"segmentation": [[1, 2, 3, 4, 5, np.nan]]}, "x, y pairs"),
        ({"segmentation": [[1, 1, 5, 5]]}, "at least 3 points"),
        ({"segmentation": [[1, 1, 5, 5, 1, 1e12]]}, "far outside"),
    ],
)
def test_a_faulty_annotation_is_named(change, message):
    with pytest.raises(ab.BatchError, match=rf"annotation 1 \(id 5\): .*{message}"):
        read({**ITEM, **change})


def test_a_missing_entry_and_an_unknown_category_are_named():
    with pytest.raises(ab.BatchError, match=r"annotation 1 \(id 5\): it has no 'bbox'"):
        read({"id": 5, "category_id": 1})
    with pytest.raises(ab.BatchError, match="category 9 is not in"):
        read({**ITEM, "category_id": 9}, categories={7: 0})


@pytest.mark.parametrize(("change", "message"), RUN_FAULTS)
def test_resize_refuses_the_same_run_lengths(change, message):
    with pytest.raises(ab.BatchError, match=f"'segmentation': .*{message}"):
        Resize(short=4, polygons="segmentation")({"image": np.zeros((8, 9), np.uint8), **change})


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
