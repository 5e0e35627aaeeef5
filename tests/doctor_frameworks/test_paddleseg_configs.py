"""PaddleSeg configs. Each verdict and each fix is held against the datasets that PaddleSeg itself builds."""

import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import anybatch as ab
from tests.doctor.support import classes, faults, only, picture, run, save, write_pairs
from tests.support import need, run_python

paddleseg = need("paddleseg")

BASE = """\
batch_size: 1
iters: 1
train_dataset:
  type: Dataset
  dataset_root: data
  train_path: data/list.txt
  num_classes: 2
  transforms:
    - type: RandomHorizontalFlip
    - type: ResizeStepScaling
      min_scale_factor: 0.5
      max_scale_factor: 1.5
    - type: Normalize
val_dataset:
  type: Dataset
  dataset_root: data
  val_path: data/list.txt
  num_classes: 2
  mode: val
  transforms: [{type: Normalize}]
optimizer: {type: sgd}
lr_scheduler: {type: PolynomialDecay, learning_rate: 0.1}
loss: {types: [{type: CrossEntropyLoss}], coef: [1]}
model: {type: UNet}
"""
CROP = "{type: RandomPaddingCrop, crop_size: [48, 48]}"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pairs(Path("data"), values=(0, 1))
    Path("configs").mkdir()
    Path("configs/base.yml").write_text(BASE)
    Path("train.py").touch()


def config(train="", batch_size=2):
    text = f"_base_: base.yml\nbatch_size: {batch_size}\ntrain_dataset: {{mode: train, {train}}}\n"
    Path("configs/my run.yml").write_text(text)
    return "configs/my run.yml"


def paddlesegs_samples(file):
    made = paddleseg.cvlibs.Config(file)
    dataset = (made if hasattr(made, "train_dataset") else paddleseg.cvlibs.SegBuilder(made)).train_dataset
    return [dataset[at] for at in [*range(len(dataset))] * 4]


def stacks(file):
    return len({(sample["img"].shape, sample["label"].shape) for sample in paddlesegs_samples(file)}) == 1


def test_the_random_scale_is_named_by_its_line_in_the_base_file():
    file = config()
    report = ab.doctor(file)
    assert [fault[:2] for fault in faults(report)] == [("changing", "img")]
    finding = report.findings[0]
    assert (finding.severity, finding.split) == ("error", "train_dataset")
    assert "ResizeStepScaling (configs/base.yml:10)" in finding.message
    assert shlex.split(report.loader, comments=True) == ["anybatch", "run", "train.py", "--config", file]
    assert not stacks(file)

    lines = BASE.splitlines()
    lines.insert(
        int(re.search(r"above the step at configs/base.yml:(\d+)", finding.advice)[1]) - 1,
        f"    {finding.fix}",
    )
    Path("configs/base.yml").write_text("\n".join(lines))
    assert stacks(file)
    assert (ab.doctor(file).findings, ab.doctor(file).loader) == ((), "")


def test_batch_size_one_is_a_note_until_another_is_given():
    file = config(batch_size=1)
    report = ab.doctor(file)
    assert report.ok
    assert "ResizeStepScaling" in only(report, "changing").message
    report = ab.doctor(file, batch_size=16)
    assert not report.ok
    assert report.loader.endswith("--batch_size 16")


@pytest.mark.parametrize(
    ("steps", "kind", "words"),
    [
        ("{type: Normalize}", "ragged", "no step evens"),
        (
            "{type: Normalize}, {type: ResizeByLong, long_size: 24}",
            "aspect",
            "ResizeByLong (configs/my run.yml:3)",
        ),
        (
            f"{{type: ResizeRangeScaling}}, {CROP}, {{type: ResizeStepScaling}}",
            "changing",
            "ResizeStepScaling",
        ),
    ],
)
def test_other_causes_of_different_sizes(steps, kind, words):
    write_pairs(Path("data"), values=(0, 1), size=lambda at: (32, 32 + 8 * at))
    file = config(f"transforms: [{steps}]")
    report = ab.doctor(file)
    assert [(f.kind, f.severity) for f in report.findings] == [(kind, "error"), ("ragged", "note")]
    assert words in report.findings[0].message
    assert "--eval-batch-size" in report.loader
    assert ("im_padding_value: 0" in report.findings[0].fix) == (kind == "aspect")
    assert not stacks(file)
    assert stacks(config(report.findings[0].fix))


def test_a_label_saved_as_rgb_is_named_and_the_transforms_are_not():
    file = config(f"transforms: [{{type: ResizeStepScaling}}, {CROP}]")
    save(np.dstack([classes(values=(0, 1))] * 3), Path("data/labels/p2.png"))
    report = ab.doctor(file)
    assert [(f.kind, f.split, f.files) for f in report.findings] == [
        ("channels", split, ("data/labels/p2.png",)) for split in ("train_dataset", "val_dataset")
    ]
    need("jinja2")
    assert "in val_dataset" in report.to_html()
    run(report.findings[0].fix)
    assert stacks(file)


@pytest.mark.parametrize(("ignore_index", "kind"), [(255, "mask-values"), (9, "class")])
def test_masks_of_0_and_255_against_the_configs_ignore_index(ignore_index, kind):
    write_pairs(Path("data"), values=(0, 255))
    file = config(f"ignore_index: {ignore_index}, transforms: []")
    finding = ab.doctor(file).findings[0]
    assert (finding.kind, finding.split, len(finding.indices)) == (kind, "train_dataset", 4)
    run(finding.fix)
    assert np.unique([sample["label"] for sample in paddlesegs_samples(file)]).tolist() == [0, 1]
    assert ab.doctor(file).ok


def test_what_paddleseg_copes_with_is_no_fault():
    """A crop's padding is no mask of 0 and 255, and OpenCV reads grey as colour."""
    save(picture(mode="L"), Path("data/images/p1.jpg"))
    assert ab.doctor(config(f"transforms: [{CROP}]")).findings == ()
    write_pairs(Path("data"), values=(0, 255))
    report = ab.doctor(config("ignore_index: 300, num_classes: 256, transforms: []"))
    assert [finding.split for finding in report.findings] == ["val_dataset"]


def test_a_crop_that_pads_with_another_value_than_the_ignore_index():
    finding = only(ab.doctor(config(f"ignore_index: 9, transforms: [{CROP}]")), "class")
    assert "RandomPaddingCrop (configs/my run.yml:3) pads labels with 255" in finding.message
    assert ab.doctor(config(f"ignore_index: 9, transforms: [{CROP[:-1]}, {finding.fix}}}]")).ok


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ("images/p0", "\ufeffimages/p0", 1),
        ("p3.png\n", "p3.png\n\n", 5),
        ("p1.jpg ", "p1.jpg\t", 2),
        ("p1.jpg ", "p1.jpg  ", 2),
        (" labels/p2.png", "", 3),
        ("images/p2.jpg", "images/p 2.jpg", 3),
    ],
)
def test_the_lines_that_paddleseg_refuses_are_named(old, new, line):
    file, listed = config("transforms: []"), Path("data/list.txt")
    save(picture(), Path("data/images/p 2.jpg"))
    listed.write_text(listed.read_text().replace(old, new), "utf-8")
    with pytest.raises(Exception, match=r"format incorrect|NoneType|read The image"):
        paddlesegs_samples(file)
    for target in (file, listed):
        finding = ab.doctor(target).findings[0]
        assert (finding.kind, finding.severity) == ("record", "error")
        assert f"data/list.txt:{line} " in finding.details[0]


def test_a_dataset_that_does_not_inherit_and_its_own_separator():
    Path("data/other.txt").write_text(Path("data/list.txt").read_text().replace(" ", "|"))
    entry = "type: Dataset, dataset_root: data, train_path: data/other.txt, num_classes: 2, transforms: []"
    assert ab.doctor(config(f"_inherited_: false, separator: '|', {entry}")).findings == ()
    assert 'separator " "' in ab.doctor(config(f"_inherited_: false, {entry}")).findings[0].message


def test_nothing_is_downloaded():
    entry = "_inherited_: false, type: OpticDiscSeg, transforms: []"
    for root, words in (("", "downloads nothing"), (", dataset_root: data/disc", "no folder data/disc")):
        finding = ab.doctor(config(entry + root)).findings[0]
        assert (finding.severity, words in finding.message) == ("error", True)
    assert not Path("data/disc").exists()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: [1", "not valid YAML"),
        ("- 1", "holds no keys"),
        ("name: build", "not the config of"),
        ("_base_: absent.yml", "absent.yml, a base of a.yml"),
        ("_base_: a.yml", "its own bases"),
        ("train_dataset: {type: Mine}", "import its module"),
        ("batch_size: '4'", "a.yml:1: batch_size must be a whole number"),
        ("train_dataset: 3", "train_dataset .a.yml:1."),
    ],
)
def test_bad_configs_get_a_message(text, words):
    Path("a.yml").write_text(text)
    with pytest.raises(ab.BatchError, match=words):
        ab.doctor("a.yml")


def test_a_missing_toolkit_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "paddleseg", None)
    with pytest.raises(ModuleNotFoundError, match="pip install paddleseg"):
        ab.doctor(config())


def test_the_command_takes_a_checkout_in_the_working_folder(tmp_path):
    """In a new process, where Paddle 2.6 crashes unless zlib is loaded before it."""
    Path("paddleseg").symlink_to(Path(paddleseg.__file__).parent)
    # As the installed command does, this keeps the working folder off the path.
    program = "import sys; del sys.path[0]; from anybatch._cli import main; sys.exit(main())"
    done = run_python(["-c", program, "doctor", config(), "--num-workers", "2"], check=False, cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    assert str(tmp_path / "paddleseg") in done.stdout
    assert "configs/base.yml:10" in done.stdout


def write_a_third_class():
    file = Path("data", Path("data/list.txt").read_text().splitlines()[1].split()[1])
    with Image.open(file) as image:
        label = np.array(image)
    label[0, 0] = 2
    Image.fromarray(label).save(file)


def test_a_class_that_the_crop_leaves_out_is_found():
    write_a_third_class()
    report = ab.doctor(config("transforms: [{type: RandomPaddingCrop, crop_size: [4, 4]}]"))
    found = [(finding.split, finding.indices) for finding in report.findings if finding.kind == "class"]
    assert found == [("train_dataset", (1,)), ("val_dataset", (1,))]


def test_a_class_that_only_the_model_lacks_is_found():
    write_a_third_class()
    three = BASE.replace("num_classes: 2", "num_classes: 3")
    Path("configs/base.yml").write_text(three)
    assert ab.doctor(config(batch_size=1)).ok
    Path("configs/base.yml").write_text(three.replace("UNet", "UNet, num_classes: 2"))
    assert {fault[0] for fault in faults(ab.doctor(config(batch_size=1)))} == {"class"}
