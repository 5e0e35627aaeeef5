"""PaddleDetection configs. Each verdict and each fix is held against the readers that the toolkit itself builds."""

import copy
import json
from pathlib import Path

import pytest

import anybatch as ab
from tests.doctor.support import faults, only, picture, save, write_coco
from tests.support import need

workspace = need("ppdet.core.workspace")

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")

FIELDS = (
    "dataset_dir: data, image_dir: images, anno_path: instances.json, "
    "data_fields: [image, gt_bbox, gt_class, is_crowd]"
)
DATASETS = f"""\
metric: COCO
num_classes: 1
TrainDataset: !COCODataSet {{{FIELDS}}}
EvalDataset: {{name: COCODataSet, {FIELDS}}}
"""
STEPS = """\
  sample_transforms:
    - Decode: {}
    - Resize: {target_size: [32, 32], keep_ratio: false}
    - Permute: {}
"""
READERS = f"architecture: YOLOv3\nTrainReader:\n{STEPS}  batch_size: 2\nEvalReader:\n{STEPS}  batch_size: 1\n"
TARGETS = "batch_transforms: [{Gt2TTFTarget: {num_classes: 1}}]"


def second_box(content):
    content["annotations"].append(content["annotations"][2] | {"id": 9})


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_coco(Path("data"), second_box)
    Path("datasets.yml").write_text(DATASETS)
    Path("readers.yml").write_text(READERS)


def config(train="", more=""):
    Path("my.yml").write_text(f"_BASE_: [datasets.yml, readers.yml]\nTrainReader: {{{train}}}\n{more}")
    return "my.yml"


def stacks(file, reader_name="TrainReader"):
    """Whether the toolkit's own loader function takes the training set as one batch."""
    registry = workspace.global_config
    saved = dict(registry)
    registry.update({key: copy.copy(value) for key, value in saved.items()})
    try:
        workspace.load_config(file)
        dataset, reader = registry["TrainDataset"], workspace.create(reader_name)
    finally:
        registry.clear()
        registry.update(saved)
    dataset.parse_dataset()
    dataset.set_transform(reader._sample_transforms)
    dataset.set_kwargs()
    try:
        reader._batch_transforms([dataset[at] for at in range(len(dataset))])
    except ValueError as error:
        assert "same shape" in str(error)  # noqa: PT017
        return False
    return True


@pytest.mark.parametrize(
    ("architecture", "change"), [("YOLOv3", "PadGT"), ("FasterRCNN", "collate_batch: false")]
)
def test_the_reader_that_stacks_ragged_ground_truth_is_named(architecture, change):
    more = f"architecture: {architecture}"
    file = config("batch_transforms: [{PadBatch: {}}]", more)
    before = repr(workspace.global_config)
    report = ab.doctor(file)
    assert repr(workspace.global_config) == before
    assert faults(report) == [("ragged", "gt_bbox", (0, 2))]
    finding = report.findings[0]
    assert all(word in finding.message for word in ("TrainReader (my.yml:2)", "gt_class", "is_crowd"))
    assert "anybatch run tools/train.py -c my.yml" in report.loader
    assert "anybatch run --eval-batch-size 8 tools/eval.py -c my.yml" in report.loader
    assert change in finding.fix
    assert not stacks(file)
    assert stacks(config(finding.fix, more))
    assert ab.doctor(file).ok


@pytest.mark.parametrize("train", ["batch_transforms: [{PadGT: {}}]", "collate_batch: false", TARGETS])
def test_what_the_reader_mends_is_not_reported(train):
    assert stacks(config(train))
    assert [finding.split for finding in ab.doctor("my.yml").findings] == ["EvalDataset"]


def test_batch_size_one_and_voc_evaluation_are_no_fault():
    assert ab.doctor(config("batch_size: 1")).ok
    assert not ab.doctor("my.yml", batch_size=2).ok
    assert not ab.doctor(config("batch_size: 1", "EvalReader: {batch_size: 2}")).ok
    assert ab.doctor(config("batch_size: 1", "EvalReader: {batch_size: 2}\nmetric: VOC")).ok


def test_auto_compression_reads_the_training_set_through_the_evaluation_reader():
    reader = f"{DATASETS}EvalReader:\n{STEPS}  batch_size: 4\n"
    Path("reader.yml").write_text(reader)
    Path("slim.yaml").write_text("Global: {reader_config: reader.yml}")
    for file in ("reader.yml", "slim.yaml"):
        report = ab.doctor(file)
        finding = report.findings[0]
        assert (finding.split, finding.severity) == ("TrainDataset", "error")
        assert "EvalReader (reader.yml:5)" in finding.message
    assert report.loader.endswith("anybatch run run.py --config_path slim.yaml")
    assert not stacks("reader.yml", "EvalReader")
    Path("reader.yml").write_text(f"{reader}  {finding.fix}\n")
    assert stacks("reader.yml", "EvalReader")


def test_images_that_differ_name_their_step():
    steps = "[{Decode: {}}, {RandomResize: {target_size: [[32, 64], [48, 96]]}}, {Permute: {}}]"
    finding = ab.doctor(config(f"sample_transforms: {steps}")).findings[0]
    assert (finding.kind, finding.path) == ("changing", "image")
    assert "RandomResize (my.yml:2)" in finding.message
    assert stacks(config(f"sample_transforms: {steps}, {finding.fix}"))


def test_faulty_files_and_classes():
    content = json.loads(Path("data/instances.json").read_text())
    content["categories"].append({"id": 2, "name": "dog"})
    content["annotations"][3]["category_id"] = 2
    Path("data/instances.json").write_text(json.dumps(content))
    Path("data/images/p0.png").unlink()
    Path("data/images/p1.png").write_text("<html>")
    save(picture(32, 40, "L"), Path("data/images/p2.png"))
    # Mixup puts the damaged image into other samples too.
    mixed = "mixup_epoch: 0, sample_transforms: [{Decode: {}}, {Mixup: {}}, {Permute: {}}]"
    report = ab.doctor(config(f"collate_batch: false, {mixed}", "EvalDataset: null"))
    assert only(report, "raises").files == ("data/images/p1.png",)
    assert "data/images/p0.png" in only(report, "record").details[0]
    assert (only(report, "class").fix, len(report.findings)) == ("num_classes: 2", 3)


def test_a_batch_step_that_raises_is_named():
    finding = ab.doctor(config("batch_transforms: [{PadGT: {}}, {Gt2Solov2Target: {}}]")).findings[0]
    assert (finding.kind, "Gt2Solov2Target (my.yml:2) raised on a batch" in finding.message) == (
        "raises",
        True,
    )


def test_nothing_is_downloaded():
    Path("datasets.yml").write_text(DATASETS.replace("dataset_dir: data", "dataset_dir: dataset/spine_coco"))
    with pytest.raises(
        ab.BatchError, match=r"no folder dataset/spine_coco, the dataset_dir at datasets\.yml:3"
    ):
        ab.doctor(config())


@pytest.mark.parametrize(
    ("head", "fix"),
    [
        ("PPYOLOEHead", "batch_transforms: [{PadGT: {}}]"),
        ("SSDHead", "batch_transforms: [{PadBox: {num_max_boxes: 2}}]"),
        ("DETRHead", "collate_batch: false"),
        ("RetinaHead", "collate_batch: false"),
    ],
)
def test_the_fix_has_the_form_that_the_head_reads(head, fix):
    model = f"architecture: Mine\nMine: {{backbone: ResNet, head: {head}}}"
    assert ab.doctor(config(more=model)).findings[0].fix == fix
    assert stacks(config(fix))


def test_no_form_is_guessed_for_an_unknown_head():
    report = ab.doctor(config(more="architecture: Mine\nMine: {head: MyHead}"))
    assert (report.findings[0].path, report.findings[0].fix) == ("gt_bbox", "")
    assert "train.py" not in report.loader


def test_boxes_are_padded_before_the_targets_with_room_for_mixup():
    before = "{NormalizeBox: {}}, {BboxXYXY2XYWH: {}}, {Permute: {}}"
    targets = "{Gt2YoloTarget: {anchors: [[8, 8]], anchor_masks: [[0]], downsample_ratios: [8]}}"
    train = f"mixup_epoch: 0, batch_transforms: [{before}, {targets}]"
    train += (
        ", sample_transforms: [{Decode: {}}, {Mixup: {}}, {Resize: {target_size: 32, keep_ratio: false}}]"
    )
    finding = ab.doctor(config(train, "YOLOv3: {yolo_head: YOLOv3Head}")).findings[0]
    assert "{PadBox: {num_max_boxes: 4}}, {Gt2YoloTarget" in finding.fix
    assert "drops boxes beyond num_max_boxes" in finding.advice


def test_images_are_not_padded_where_that_changes_boxes_or_scores():
    steps = "sample_transforms: [{Decode: {}}, {RandomResize: {target_size: [[32, 64], [48, 96]]}}, {Permute: {}}]"
    train = f"{steps}, collate_batch: false, batch_transforms: [{{NormalizeBox: {{}}}}]"
    report = ab.doctor(config(train, f"EvalReader: {{batch_size: 2, {steps}}}"))
    assert [finding.fix for finding in report.findings] == ["", "batch_size: 1"]
    assert "train.py" not in report.loader


def test_a_key_that_the_reader_drops_is_not_called_ragged():
    steps = "[{Decode: {}}, {RandomFlip: {}}, {Resize: {target_size: 32, keep_ratio: false}}]"
    assert "flipped" not in ab.doctor(config(f"sample_transforms: {steps}")).findings[0].message


def test_a_record_that_the_toolkit_cannot_parse_is_blamed_on_its_file():
    content = json.loads(Path("data/instances.json").read_text())
    content["annotations"][0]["category_id"] = 99
    Path("data/instances.json").write_text(json.dumps(content))
    with pytest.raises(ab.BatchError, match=r"KeyError: 99\. A record in data/instances\.json"):
        ab.doctor(config())
