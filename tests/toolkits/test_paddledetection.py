"""PaddleDetection's own readers and `Trainer`, under `ab.patch`."""

import numpy as np
import paddle
import pytest
from ppdet.core import workspace
from ppdet.engine import Trainer
from ppdet.modeling.architectures import YOLOv3
from ppdet.modeling.heads import PPYOLOEHead

import anybatch as ab
from tests.support import data_path
from tests.toolkits.detection import (
    BOXES,
    KEEP_RATIO,
    SQUARE,
    evaluate,
    load,
    reader,
    train,
    write_coco,
    write_project,
)

PAD_BATCH = {"PadBatch": {"pad_to_stride": 32}}
PAD_GT = {"PadGT": {}}
R_CNN = {"architecture": "FasterRCNN", "FasterRCNN": {"rpn_head": "RPNHead"}}
SSD = {"architecture": "SSD", "SSD": {"ssd_head": "SSDHead"}}


def as_numpy(value):
    if isinstance(value, list):
        return [as_numpy(item) for item in value]
    return value if isinstance(value, float) else np.array(value)


def batches_of(path, kind, dataset="TrainDataset", workers=0, **options):
    config = load(path)
    loader = workspace.create(kind)(config[dataset], workers, **options)
    # `curr_iter` counts the reads of each worker.
    return [{key: as_numpy(value) for key, value in batch.items() if key != "curr_iter"} for batch in loader]


def assert_same(batches, expected):
    assert len(batches) == len(expected) > 0
    for batch, wanted in zip(batches, expected):
        assert batch.keys() == wanted.keys()
        for key, value in wanted.items():
            assert type(batch[key]) is type(value)
            np.testing.assert_equal(batch[key], value, key)
            assert getattr(batch[key], "dtype", None) == getattr(value, "dtype", None)


@pytest.mark.parametrize(
    ("model", "resize", "steps", "options", "fields"),
    [
        ({}, SQUARE, [PAD_GT], {}, BOXES),
        ({}, KEEP_RATIO, [PAD_BATCH, PAD_GT], {}, BOXES),
        (R_CNN, KEEP_RATIO, [PAD_BATCH], {"collate_batch": False}, [*BOXES, "gt_poly"]),
    ],
)
@pytest.mark.parametrize("workers", [0, 2])
def test_training_batches_are_those_of_the_models_own_reader(
    tmp_path, model, resize, steps, options, fields, workers
):
    own = reader(resize, 3, *steps, shuffle=False, **options)
    expected = batches_of(write_project(tmp_path, fields=fields, TrainReader=own, **model), "TrainReader")
    lacking = write_project(tmp_path, fields=fields, TrainReader=reader(resize, 3, shuffle=False), **model)
    with ab.patch():
        assert_same(batches_of(lacking, "TrainReader", workers=workers), expected)


def test_a_batch_with_equal_counts_has_the_form_of_the_others(tmp_path):
    path = write_project(tmp_path, TrainReader=reader(SQUARE, 2, shuffle=True))
    with ab.patch():
        masks = [batch["pad_gt_mask"] for batch in batches_of(path, "TrainReader")]
    assert {bool(mask.all()) for mask in masks} == {True, False}


def test_images_that_happen_to_agree_are_rounded_to_the_stride_too(tmp_path):
    write_coco(tmp_path, 4, sizes=[(48, 64), (48, 64), (64, 40), (48, 64)])
    with ab.patch():
        batches = batches_of(
            write_project(tmp_path, TrainReader=reader(KEEP_RATIO, 2, shuffle=False)), "TrainReader"
        )
    assert [batch["image"].shape for batch in batches] == [(2, 3, 64, 64)] * 2


def test_ssd_gets_the_zero_boxes_of_padbox(tmp_path):
    own = reader(SQUARE, 24, shuffle=False)
    own["sample_transforms"].append({"PadBox": {"num_max_boxes": 3}})
    expected = batches_of(write_project(tmp_path, TrainReader=own, **SSD), "TrainReader")
    with ab.patch():
        lacking = write_project(tmp_path, TrainReader=reader(SQUARE, 24, shuffle=False), **SSD)
        assert_same(batches_of(lacking, "TrainReader"), expected)


def test_a_reader_that_worked_is_unchanged(tmp_path, capfd):
    path = write_project(tmp_path, TrainReader=reader(KEEP_RATIO, 4, PAD_BATCH, PAD_GT, shuffle=True))
    expected = batches_of(path, "TrainReader")
    with ab.patch():
        assert_same(batches_of(path, "TrainReader"), expected)
    assert "anybatch" not in capfd.readouterr().err


def test_a_head_is_known_by_its_base_class_or_named(tmp_path, monkeypatch):
    for name, base in (("Derived", PPYOLOEHead), ("Novel", paddle.nn.Layer)):
        head = type(name, (base,), {"__module__": __name__, "__init__": lambda self: None})
        monkeypatch.setitem(globals(), name, head)
        config = load(write_project(tmp_path))
        workspace.register(head)
        config["YOLOv3"]["yolo_head"] = name
        with ab.patch():
            loader = workspace.create("TrainReader")(config["TrainDataset"], 0)
            if name == "Derived":
                assert "pad_gt_mask" in next(loader)
            else:
                with pytest.raises(ab.BatchError, match=r"(?s)this YOLOv3.*PadGT.*collate_batch: false"):
                    next(loader)


def test_under_boxes_that_are_fractions_images_are_padded_only_for_a_model_that_reads_the_mask(tmp_path):
    def batches(transformer):
        model = {"architecture": "DETR", "DETR": {"transformer": transformer, "detr_head": "DETRHead"}}
        own = reader(KEEP_RATIO, 4, {"NormalizeBox": {}}, shuffle=False)
        with ab.patch():
            return batches_of(write_project(tmp_path, TrainReader=own, **model), "TrainReader")

    first = batches("DETRTransformer")[0]
    np.testing.assert_array_equal(first["pad_mask"].sum((1, 2)), first["im_shape"].round().prod(1))
    with pytest.raises(ab.BatchError, match="NormalizeBox"):
        batches("NoNeck")


@pytest.fixture
def static_graph():
    paddle.enable_static()
    yield
    paddle.disable_static()


def calibration_config(folder, resize, *steps):
    """As the auto-compression script has it: readers and datasets, and no model."""
    path = write_project(folder, EvalReader=reader(resize, 5, *steps), architecture=None)
    root = data_path("coco")
    source = f'{{dataset_dir: "{root}", image_dir: images, anno_path: instances.json, data_fields: {BOXES}}}'
    lines = [line for line in path.read_text().splitlines() if not line.startswith("TrainDataset")]
    path.write_text("\n".join([*lines, f"TrainDataset: !COCODataSet {source}"]))
    return path


@pytest.mark.parametrize(
    ("resize", "steps", "workers"), [(SQUARE, [], 0), (KEEP_RATIO, [], 2), (KEEP_RATIO, [PAD_BATCH], 0)]
)
@pytest.mark.usefixtures("static_graph")
def test_calibration_on_real_coco_has_one_shape_and_every_box(tmp_path, resize, steps, workers):
    with ab.patch():
        batches = batches_of(
            calibration_config(tmp_path, resize, *steps), "EvalReader", workers=workers, return_list=True
        )
    dataset = workspace.global_config["TrainDataset"]
    most = max(len(record["gt_bbox"]) for record in dataset.roidbs)
    side = 48 if resize is SQUARE else 64
    shapes = {(batch["image"].shape, batch["gt_bbox"].shape, batch["pad_gt_mask"].shape) for batch in batches}
    assert shapes == {((5, 3, side, side), (5, most, 4), (5, most, 1))}
    for index in range(5 * len(batches)):
        sample, batch, row = dataset[index], batches[index // 5], index % 5
        real = batch["pad_gt_mask"][row, :, 0] == 1
        np.testing.assert_array_equal(batch["gt_bbox"][row, real], sample["gt_bbox"])
        np.testing.assert_array_equal(batch["gt_class"][row, real], sample["gt_class"])
        _, height, width = sample["image"].shape
        np.testing.assert_array_equal(batch["image"][row, :, :height, :width], sample["image"])


@pytest.mark.usefixtures("static_graph")
def test_the_compression_scripts_evaluation_is_not_taken_for_calibration(tmp_path):
    with ab.patch():
        batches = batches_of(
            calibration_config(tmp_path, KEEP_RATIO), "EvalReader", "EvalDataset", return_list=True
        )
    assert len(batches) >= 20
    for batch in batches:
        np.testing.assert_allclose([batch["image"].shape[2:]], batch["im_shape"], atol=1)


def test_a_calibration_size_that_is_too_small_cuts_nothing(tmp_path):
    path = calibration_config(tmp_path, KEEP_RATIO)
    with (
        ab.patch(calibration_size=(48, 64)),
        pytest.raises(ab.BatchError, match=r"(?s)--calibration-size \d+ 64.*\.jpg"),
    ):
        batches_of(path, "EvalReader", return_list=True)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_broken_image_ends_the_run_with_its_name(tmp_path, workers):
    path = write_project(tmp_path)
    (tmp_path / "shelf_13.png").write_bytes(b"not a picture")
    with ab.patch(), pytest.raises(Exception, match=r"dataset index 13: \S*shelf_13\.png"):
        batches_of(path, "TrainReader", workers=workers)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shelves")
    paddle.seed(0)
    np.random.seed(0)
    with ab.patch():
        weights = train(write_project(folder, epoch=40))
        return folder, weights, evaluate(write_project(folder), weights)


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes, forward = [], YOLOv3.forward
    monkeypatch.setattr(
        YOLOv3, "forward", lambda model, data: sizes.append(len(data["image"])) or forward(model, data)
    )
    return sizes


def test_evaluation_in_batches_gives_the_ap_of_batch_size_one(trained, batch_sizes):
    folder, weights, alone = trained
    padded = write_project(folder, EvalReader=reader(KEEP_RATIO, 8, {"PadBatch": {"pad_to_stride": 8}}))
    with ab.patch():
        assert abs(evaluate(padded, weights)[0] - alone[0]) > 1e-3
    batch_sizes.clear()
    with ab.patch(eval_batch_size=8):
        np.testing.assert_allclose(evaluate(padded, weights), alone, atol=5e-5)
    assert alone[0] > 0.15
    assert max(batch_sizes) == 8
    assert len(batch_sizes) < 12


def test_an_evaluation_that_did_not_stack_is_not_padded(trained):
    folder, weights, _ = trained
    with ab.patch():
        scores = [
            evaluate(write_project(folder, EvalReader=reader(KEEP_RATIO, size)), weights) for size in (1, 8)
        ]
    assert scores[0][0] > 0.05
    np.testing.assert_allclose(scores[1], scores[0], atol=5e-5)


@pytest.mark.parametrize("spoil", ["scale_factor", "image"])
def test_a_model_written_for_one_image_is_evaluated_so(trained, monkeypatch, capfd, spoil):
    folder, weights, alone = trained
    forward = YOLOv3.forward

    def by_the_first_image(model, data):
        first = data[spoil][:1]
        return forward(model, data | {spoil: paddle.concat([first] * len(data[spoil]))})

    monkeypatch.setattr(YOLOv3, "forward", by_the_first_image)
    with ab.patch(eval_batch_size=8):
        np.testing.assert_allclose(evaluate(write_project(folder), weights), alone, atol=5e-5)
    assert "other boxes in a batch than alone" in capfd.readouterr().err


def test_boxes_that_a_batch_moves_by_less_than_a_pixel_are_noticed(trained, monkeypatch, capfd):
    folder, weights, alone = trained
    forward = YOLOv3.forward

    def moved_in_a_batch(model, data):
        outputs = forward(model, data)
        if len(data["image"]) > 1:
            outputs["bbox"] = outputs["bbox"] + paddle.to_tensor([0, 0, 0.9, 0.9, 0.9, 0.9])
        return outputs

    monkeypatch.setattr(YOLOv3, "forward", moved_in_a_batch)
    with ab.patch(eval_batch_size=8):
        np.testing.assert_allclose(evaluate(write_project(folder), weights), alone, atol=5e-5)
    assert "other boxes in a batch than alone" in capfd.readouterr().err


def test_masks_are_those_of_batch_size_one(tmp_path):
    """The files of 48 x 64 and of 24 x 32 are resized to one shape. Mask R-CNN would mix up their sizes."""
    write_coco(tmp_path, 8, sizes=[(48, 64), (24, 32)])
    pooling = {"resolution": 7, "sampling_ratio": 0, "aligned": True}
    mask_r_cnn = {
        "architecture": "MaskRCNN",
        "MaskRCNN": {
            "backbone": "SmallBackbone",
            "neck": "NoNeck",
            "rpn_head": "RPNHead",
            "bbox_head": "BBoxHead",
            "mask_head": "MaskHead",
            "bbox_post_process": "BBoxPostProcess",
            "mask_post_process": "MaskPostProcess",
        },
        "RPNHead": {
            "anchor_generator": {"anchor_sizes": [16], "strides": [8]},
            "test_proposal": {"pre_nms_top_n": 20, "post_nms_top_n": 6},
        },
        "BBoxHead": {"head": "TwoFCHead", "bbox_assigner": "BBoxAssigner", "roi_extractor": pooling},
        "TwoFCHead": {"out_channel": 8},
        "MaskHead": {"head": "MaskFeat", "roi_extractor": pooling},
        "MaskFeat": {"num_convs": 1, "out_channel": 8},
        "BBoxPostProcess": {"decode": "RCNNBox", "nms": {"name": "MultiClassNMS", "keep_top_k": 3}},
        "MaskPostProcess": {"binary_thresh": 0.3},
    }

    def masks(**options):
        paddle.seed(0)
        with ab.patch(**options):
            trainer = Trainer(load(write_project(tmp_path, **mask_r_cnn)), mode="eval")
            metric, found = trainer._metrics[0], []
            metric.accumulate = lambda: found.extend(metric.results["mask"])
            trainer.evaluate()
        return sorted(
            (mask["image_id"], mask["segmentation"]["size"], mask["segmentation"]["counts"]) for mask in found
        )

    alone = masks()
    assert len(alone) == 24
    assert masks(eval_batch_size=3) == alone


def test_the_voc_metric_is_that_of_batch_size_one(trained, batch_sizes):
    folder, weights, _ = trained
    (folder / "labels.txt").write_text("red\ngreen\n")

    def mean_ap(**options):
        config = load(write_project(folder, metric="VOC", map_type="integral"))
        dataset = config["EvalDataset"] = config["TrainDataset"]
        dataset.get_label_list = lambda: str(folder / "labels.txt")
        with ab.patch(**options):
            trainer = Trainer(config, mode="eval")
            trainer.model.set_dict(weights)
            metric, scores = trainer._metrics[0], []
            metric.evaluate_difficult = True
            metric.log = lambda: scores.extend(metric.get_results()["bbox"])
            trainer.evaluate()
        return scores[0]

    alone = mean_ap()
    assert alone > 0.3
    assert mean_ap(eval_batch_size=4) == pytest.approx(alone, abs=5e-5)
    assert max(batch_sizes) == 4
