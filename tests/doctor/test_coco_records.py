"""A bad record is a finding on its sample, and the rest of the file is still read."""

import json

import numpy as np
import pytest

from tests.doctor.support import Made, examine, faults, only, picture, run, save, write_coco
from tests.support import need

need("PIL.Image")
GONE = object()
OUTSIDE = ("boxes", "annotations", (3,))


def change(table, key, value):
    def edit(content):
        content["annotations"][3]["bbox"] = [2, 2, 300, 200]
        content[table][1][key] = value
        if value is GONE:
            del content[table][1][key]

    return edit


@pytest.mark.parametrize(
    ("key", "value", "kind"),
    [
        *[
            ("bbox", box, "boxes")
            for box in ([1, 2, 3], [], None, "1,2,3,4", list("1234"), [[1, 2, 3, 4]], 7)
        ],
        *[("bbox", [1, 2, bad, 4], "boxes") for bad in (None, float("nan"), 10**400, True, -3, 0)],
        ("bbox", [-20, 2, 30, 20], "boxes"),
        ("bbox", [0.5, 0.5, 0.2, 0.2], "boxes"),
        *[(key, GONE, "record") for key in ("bbox", "id", "category_id", "area")],
        *[("category_id", bad, "record") for bad in (9, "1", None, [1])],
        ("id", [2], "record"),
        ("image_id", "1", "record"),
        ("area", -1, "record"),
        ("segmentation", None, "record"),
        ("segmentation", {"size": [32, 40], "counts": [1280]}, "blank"),
        ("iscrowd", "no", "record"),
        ("keypoints", [1, 2], "record"),
        *[("segmentation", bad, "segmentation") for bad in ([[]], [[1, 2, 3, 4]], [[1] * 7], [1] * 6, "x")],
        ("segmentation", [[[1, 2], [3, 4], [5, 6]]], "segmentation"),
        *[("segmentation", {"size": [32, 40], "counts": c}, "segmentation") for c in ([9], "9", "~", None)],
        ("segmentation", {"size": [40, 32], "counts": [1280]}, "segmentation"),
        ("segmentation", {"counts": [1280]}, "segmentation"),
    ],
    ids=lambda value: repr(value)[:20] if value is not GONE else "gone",
)
def test_a_bad_annotation(tmp_path, key, value, kind):
    report = examine(write_coco(tmp_path, change("annotations", key, value)))
    if value == [-20, 2, 30, 20]:
        assert faults(report) == [("boxes", "annotations", (1, 3))]
    else:
        assert faults(report) == [(kind, "annotations", (1,)), OUTSIDE]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("height", GONE),
        ("height", 0),
        ("width", None),
        ("width", "40"),
        ("file_name", GONE),
        ("file_name", 5),
    ],
)
@pytest.mark.parametrize("with_files", [True, False])
def test_a_bad_image_record(tmp_path, key, value, with_files):
    file = write_coco(tmp_path, change("images", key, value), images="images" if with_files else "far/away")
    assert faults(examine(file)) == [("record", "image", (1,)), OUTSIDE]


def test_records_that_do_not_fit_together(tmp_path):
    def edit(content):
        images, annotations = content["images"], content["annotations"]
        annotations[1]["id"] = annotations[0]["id"]
        images[3]["id"] = 2
        images[4]["width"] = 80
        annotations[4] = None
        images.append(None)

    report = examine(write_coco(tmp_path, edit, count=5))
    assert sorted(faults(report)) == [
        ("record", "annotations", ()),
        ("record", "annotations", (0, 1)),
        ("record", "image", (2, 3, 5)),
        ("record", "image", (4,)),
    ]
    assert 'annotations[3] has the "image_id" 3' in str(report)
    assert report.faulty == (0, 1, 2, 3, 5)


def test_a_dataset_whose_index_has_lost_an_annotation(tmp_path):
    dataset = Made(2, lambda _: np.ones(3))
    dataset.coco = need("pycocotools.coco").COCO(write_coco(tmp_path, change("annotations", "id", 1)))
    assert faults(examine(dataset)) == [("record", "", ())]


def test_what_tools_write_for_sound_objects_is_no_fault(tmp_path):
    mask = np.asfortranarray(np.asarray(picture(32, 40, "1")), np.uint8)
    packed = need("pycocotools.mask").encode(mask)

    def edit(content):
        shapes = [
            [],
            {"size": [32, 40], "counts": [80, 1200]},
            {**packed, "counts": packed["counts"].decode()},
        ]
        for annotation, shape in zip(content["annotations"], shapes):
            annotation["segmentation"] = shape
        content["images"][0]["height"] = 32.0

    assert examine(write_coco(tmp_path, edit)).findings == ()


@pytest.mark.parametrize(
    "name",
    [
        "images\\p1.png",
        "C:\\Users\\Ana\\set\\Images\\p1.png",
        "/home/ana/set/p1.png",
        "P1.PNG",
        " p1.png\xa0",
        "/data/local-files/?d=p%31.png",
        "..\\..\\upload\\p1.png",
    ],
)
def test_a_name_from_another_machine(tmp_path, name):
    report = examine(write_coco(tmp_path, change("images", "file_name", name)))
    assert faults(report) == [("path", "image", (1,)), OUTSIDE]
    mend = run(only(report, "path").fix)["mend"]
    assert (mend(name), mend("p0.png")) == ("p1.png", "p0.png")


def test_the_images_are_found_when_every_name_is_foreign(tmp_path):
    def edit(content):
        for image in content["images"]:
            image["file_name"] = "D:\\job\\" + image["file_name"]

    assert faults(examine(write_coco(tmp_path, edit))) == [("path", "image", (0, 1, 2, 3))]
    far = examine(write_coco(tmp_path / "b", edit, images="far/away"))
    assert (only(far, "path").severity, far.checked[0]) == ("warning", "the image sizes on record")


def test_two_names_are_not_taken_for_one_file(tmp_path):
    def edit(content):
        content["images"][1]["file_name"], content["images"][2]["file_name"] = "train\\p1.png", "val\\p1.png"

    report = examine(write_coco(tmp_path, edit))
    assert faults(report) == [("unreadable", "image", (1, 2))]
    assert "another machine" in report.findings[0].advice


def test_a_dataset_that_opens_a_name_in_another_case(tmp_path):
    save(picture(), tmp_path / "a.JPG")
    if (tmp_path / "a.jpg").exists():
        pytest.skip("this file system ignores case")
    finding = only(examine(Made(1, lambda _: (tmp_path / "a.jpg").read_bytes())), "unreadable")
    assert "letter case" in finding.advice


@pytest.mark.parametrize(
    ("file", "images"),
    [
        ("instances.json", "images"),
        ("annotations/instances_default.json", "images/default"),
        ("train/_annotations.coco.json", "train"),
        ("labels.json", "photos"),
    ],
)
def test_the_coco_file_in_a_folder_is_read(tmp_path, file, images):
    write_coco(tmp_path, change("images", "note", ""), file, images)
    extra = save(picture(32, 40), tmp_path / images / "extra.png")
    (tmp_path / "notes.json").write_text("{}")
    report = examine(tmp_path)
    assert (faults(report), report.read) == ([OUTSIDE], 5)
    assert only(report, "unused").files == (str(extra),)


def test_several_coco_files_are_named_with_their_calls(tmp_path):
    files = [write_coco(tmp_path / split, images=".") for split in ("train", "valid")]
    report = examine(tmp_path)
    assert report.read == 8
    for file in files:
        assert f"ab.doctor({json.dumps(str(file))})" in str(report)


def test_a_coco_file_that_is_cut_short_does_not_end_the_folder(tmp_path):
    file = write_coco(tmp_path)
    file.write_bytes(file.read_bytes()[:-20])
    report = examine(tmp_path)
    assert report.read == 4
    assert [entry.files for entry in report.skipped if "not valid JSON" in entry.message] == [(str(file),)]
