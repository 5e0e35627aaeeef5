"""PaddleSeg's two causes of one error message, and PaddleDetection's ragged boxes."""

import numpy as np
import pytest

import anybatch as ab
from tests.doctor.support import batches, classes, faults, loaded, mended, only, picture, run, save
from tests.support import data_path, need

paddle, paddleseg = need("paddle"), need("paddleseg")
T = paddleseg.transforms


def segmentation(root, transforms, values=(0, 1), rgb=()):
    for at in range(6):
        label = classes(64, 64, values)
        save(picture(64, 64), root / f"{at}.jpg")
        save(np.dstack([label] * 3) if at in rgb else label, root / f"{at}.png")
    (root / "train.txt").write_text("".join(f"{at}.jpg {at}.png\n" for at in range(6)))
    return paddleseg.datasets.Dataset(
        transforms=transforms,
        dataset_root=str(root),
        num_classes=2,
        mode="train",
        train_path=str(root / "train.txt"),
    )


def stacks(dataset):
    """Whether Paddle's own collator takes the whole dataset."""
    samples = [{key: dataset[at][key] for key in ("img", "label")} for at in range(len(dataset))]
    try:
        paddle.io.dataloader.collate.default_collate_fn(samples)
    except ValueError:
        return False
    return True


def test_a_random_scale_with_no_crop_after_it(tmp_path):
    dataset = segmentation(
        tmp_path, [T.ResizeStepScaling(0.75, 1.5, 0.25), T.RandomHorizontalFlip(), T.Normalize()]
    )
    report = ab.doctor(dataset, batch_size=2)
    assert [fault[:2] for fault in faults(report)] == [("changing", "img")]
    finding = report.findings[0]
    assert "ResizeStepScaling (dataset.transforms.transforms[0]) was observed" in finding.message
    assert "anybatch.paddle" in report.loader
    assert loaded(report.loader, dataset, "label") == 6
    assert not stacks(dataset)
    run(finding.fix, dataset=dataset)
    assert stacks(dataset)
    assert dataset[0]["img"].shape == (3, 64, 64)
    assert ab.doctor(dataset).ok


def test_one_label_saved_as_rgb(tmp_path):
    steps = [T.ResizeStepScaling(0.75, 1.5, 0.25), T.RandomPaddingCrop((64, 64)), T.Normalize()]
    dataset = segmentation(tmp_path, steps, rgb=[4])
    report = ab.doctor(dataset)
    assert faults(report) == [("channels", "label", (4,))]
    assert report.findings[0].files == (str(tmp_path / "4.png"),)
    assert "ResizeStepScaling" not in str(report)
    assert loaded(report.loader, dataset, "label") == 5
    assert not stacks(dataset)
    run(report.findings[0].fix)
    assert stacks(dataset)


def test_both_causes_and_the_masks_that_teach_nothing(tmp_path):
    dataset = segmentation(tmp_path, [T.ResizeStepScaling(0.75, 1.5, 0.25)], values=(0, 255), rgb=[1])
    report = ab.doctor(dataset)
    assert {kind for kind, *_ in faults(report)} == {"channels", "changing", "mask-values"}
    assert np.unique(mended(only(report, "mask-values"), dataset)[0]["label"]).tolist() == [0, 1]


def test_a_missing_label_file_is_the_one_named(tmp_path):
    dataset = segmentation(tmp_path, [T.Normalize()])
    (tmp_path / "2.png").unlink()
    assert only(ab.doctor(dataset), "unreadable").files == (str(tmp_path / "2.png"),)


def detection(*transforms):
    need("ppdet")
    from ppdet.data.reader import Compose
    from ppdet.data.source import COCODataSet

    fields = ["image", "gt_bbox", "gt_class", "is_crowd"]
    dataset = COCODataSet(str(data_path("coco")), "images", "instances.json", fields, sample_num=6)
    dataset.parse_dataset()
    dataset.set_kwargs()
    dataset.set_transform(Compose([{"Decode": {}}, *transforms, {"Permute": {}}]))
    return dataset


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_box_counts_that_differ():
    dataset = detection({"Resize": {"target_size": [64, 64], "keep_ratio": False}})
    report = ab.doctor(dataset, batch_size=6)
    assert report.ok
    assert dataset._curr_iter == 0
    finding = only(report, "ragged")
    assert all(name in finding.message for name in ("gt_bbox", "gt_class", "is_crowd"))
    assert "PadGT" in finding.advice
    assert finding.files[0].endswith(".jpg")
    (batch,) = batches(finding.fix, dataset)
    assert int(batch["gt_bbox_mask"].sum()) == sum(len(record["gt_bbox"]) for record in dataset.roidbs)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_random_resize_in_paddledetection():
    dataset = detection(
        {"RandomResize": {"target_size": [[32, 64], [48, 96], [64, 128]], "keep_ratio": True}}
    )
    finding = only(ab.doctor(dataset), "changing")
    assert "RandomResize (dataset.transform.transforms_cls[1]) was observed" in finding.message
    assert loaded(finding.fix, dataset, "image") == 6
