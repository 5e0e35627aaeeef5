"""PaddleSeg and PaddleDetection themselves: the examples, and the same recipes on real data."""

import re

import numpy as np
import paddle
import pytest

import anybatch as ab
from tests.support import data_path, need

# Both were written for Paddle 2 and older NumPy, and say so on most calls.
pytestmark = pytest.mark.filterwarnings("ignore", "error::anybatch.BatchWarning")


@pytest.fixture(scope="module")
def seg():
    need("paddleseg")
    return need("examples.paddleseg_random_scaling")


@pytest.fixture(scope="module")
def det():
    need("ppdet")
    return need("examples.paddledet_ragged_boxes")


def test_the_paddleseg_example_trains_and_scores_alike_at_any_batch_size(seg, capsys):
    seg.main()
    printed = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"epoch \d+: loss (\S+)", printed)]
    alone, batched = map(float, re.findall(r"mIoU at batch size \d+: (\S+)", printed))
    assert "stock loader: all input arrays must have the same shape" in printed
    assert "paddleseg.core.train: done" in printed
    assert losses[-1] < 0.7 * losses[0]
    assert batched == pytest.approx(alone, abs=1e-3)
    assert batched > 0.6


@pytest.fixture
def scenes(seg, tmp_path):
    root = data_path("seg")
    stems = sorted(path.stem for path in (root / "images").iterdir())
    lines = [f"{root}/images/{stem}.jpg|{root}/labels/{stem}.png\n" for stem in stems]
    (tmp_path / "list.txt").write_text("".join(lines * 2))
    steps = [seg.transforms.ResizeStepScaling(0.25, 0.5, 0.125), seg.transforms.Normalize()]
    return seg.Dataset(
        mode="train",
        transforms=steps,
        dataset_root=str(tmp_path),
        num_classes=151,
        train_path=str(tmp_path / "list.txt"),
        separator="|",
    )


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("route", ["our loader", "stock loader"])
def test_real_scenes_are_padded_with_grey_and_255(seg, scenes, route, workers):
    options = {"batch_size": 4, "num_workers": workers}
    if route == "our loader":
        loader = ab.paddle.DataLoader(scenes, layouts=seg.LAYOUTS, **options)
    else:
        loader = paddle.io.DataLoader(ab.paddle.Padded(scenes, seg.LAYOUTS), **options)
    first, last = loader
    assert (len(first["img"]), len(last["img"])) == (4, 2)
    padding = first["label"].numpy() == 255
    assert padding.any()
    np.testing.assert_array_equal(padding, (first["img"].numpy() == 0).all(1))


def test_a_label_saved_as_rgb_is_named(seg, tmp_path):
    seg.write_data(tmp_path, count=4)
    seg.Image.open(tmp_path / "2_label.png").convert("RGB").save(tmp_path / "2_label.png")
    with pytest.raises(ab.BatchError, match=r"(?s)'label'.*dataset index 2.*\(48, 48, 3\)"):
        list(ab.paddle.DataLoader(seg.open_dataset(tmp_path, "train"), batch_size=4, layouts=seg.LAYOUTS))


def test_the_paddledetection_example(det, capsys):
    det.main()
    printed = capsys.readouterr().out
    assert "PadBatch alone: all input arrays must have the same shape" in printed
    assert "gt_bbox [2, 5, 4], 7 real" in printed
    assert "gt_bbox [2, 0, 4], 0 real" in printed
    assert "calibration: {((2, 3, 160, 160), (2, 5, 4))}" in printed
    assert "boxes a batch: [5, 2, 5, 0]" in printed


@pytest.fixture(scope="module")
def coco(det):
    dataset = det.open_dataset(data_path("coco"), "images")
    return [dataset[index] for index in range(len(dataset))]


@pytest.mark.parametrize("workers", [0, 2])
def test_real_coco_batches_equal_those_of_padbatch_and_padgt(det, coco, workers):
    theirs = det.BatchCompose([{"PadBatch": {"pad_to_stride": 32}}, {"PadGT": {}}])
    batches = list(ab.paddle.DataLoader(coco, batch_size=4, layouts=det.LAYOUTS, num_workers=workers))
    assert (len(batches), batches[-1]["gt_bbox"].shape[1]) == (13, 0)
    for at, batch in enumerate(batches):
        expected = theirs([dict(sample) for sample in coco[4 * at : 4 * at + 4]])
        batch["pad_gt_mask"] = batch["pad_gt_mask"].astype("float32").unsqueeze(-1)
        assert batch.keys() - expected.keys() <= {"h", "w"}
        for key, array in expected.items():
            np.testing.assert_array_equal(batch[key].numpy(), array, key, strict=True)


def test_fixed_shapes_hold_every_box_or_raise(det, coco):
    batches = list(ab.paddle.DataLoader(coco, batch_size=5, layouts=det.fixed_layouts(160, 26)))
    assert {(tuple(b["image"].shape), tuple(b["gt_class"].shape)) for b in batches} == {
        ((5, 3, 160, 160), (5, 26, 1))
    }
    assert sum(int(batch["pad_gt_mask"].sum()) for batch in batches) == sum(len(s["gt_bbox"]) for s in coco)
    with pytest.raises(ab.BatchError, match=r"(?s)'(gt_|is_crowd).*larger than every static shape"):
        list(ab.paddle.DataLoader(coco, batch_size=5, layouts=det.fixed_layouts(160, 10)))
