import json
import struct
import zlib

import numpy as np
import pytest

import anybatch as ab
from tests.doctor.support import classes, examine, faults, loaded, only, picture, run, save, turned
from tests.support import data_path, need

Image = need("PIL.Image")


def photos(folder, count=4, suffix="jpg"):
    return [save(picture(32, 40 + 4 * at), folder / f"{at}.{suffix}") for at in range(count)]


def pairs(folder, values=(0, 1, 2), ending=""):
    images = photos(folder / "images")
    return images, [
        save(classes(32, 40 + 4 * at, values), folder / "labels" / f"{at}{ending}.png") for at in range(4)
    ]


def test_a_healthy_folder_is_not_decoded(tmp_path, monkeypatch):
    files = photos(tmp_path / "cats") + photos(tmp_path / "dogs", suffix="PNG")
    (tmp_path / "cats" / "._0.jpg").write_bytes(b"resource fork")
    (tmp_path / "cats" / "again").symlink_to(tmp_path)
    dataset = [{"image": Image.open(file).convert("RGB")} for file in files]
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", None)
    report = examine(tmp_path)
    monkeypatch.undo()
    assert (report.ok, report.read, report.fields[0].axes) == (True, 8, ((32, 32), (40, 52), (3, 3)))
    assert loaded(report.loader, dataset, "image") == 8


def test_files_in_other_modes_are_named(tmp_path):
    files = photos(tmp_path, 6)
    save(picture(mode="L"), files[1])
    save(picture(mode="CMYK"), files[4])
    finding = only(examine(tmp_path), "channels")
    assert finding.files == (str(files[1]), str(files[4]))
    assert {run(finding.fix)["mend"](Image.open(file)).mode for file in files} == {"RGB"}


@pytest.mark.parametrize("suffix", ["jpg", "png", "gif", "webp"])
def test_broken_files_are_named_and_can_be_left_out(tmp_path, suffix):
    files = photos(tmp_path, suffix=suffix)
    files[0].write_bytes(files[0].read_bytes() + b"\0" * 100)
    files[1].write_bytes(files[1].read_bytes()[:-150])
    files[2].write_bytes(b"")
    finding = only(examine(tmp_path), "unreadable")
    assert finding.indices == (1, 2)
    assert run(finding.fix, files=files)["files"] == [files[0], files[3]]


def test_many_broken_files_can_be_left_out_too(tmp_path):
    files = photos(tmp_path, 1) + [tmp_path / f"x{at}.jpg" for at in range(25)]
    for file in files[1:]:
        file.write_text("404")
    assert run(only(examine(tmp_path), "unreadable").fix, files=files)["files"] == files[:1]


def test_decode_finds_what_a_header_does_not_show(tmp_path):
    files = photos(tmp_path, suffix="bmp")
    files[1].write_bytes(files[1].read_bytes()[:-500])
    assert faults(examine(tmp_path, decode=True)) == [("unreadable", "image", (1,))]


@pytest.mark.parametrize("side", [10_000, 60_000])
def test_a_decompression_bomb_is_refused_unopened(tmp_path, side):
    files = photos(tmp_path, suffix="png")
    content = files[2].read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    files[2].write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    report = examine(tmp_path, decode=True)
    assert faults(report) == [("bomb", "image", (2,))]
    assert files[2] not in run(report.findings[0].fix, files=files)["files"]
    assert "2.png" in report.to_html()


@pytest.mark.parametrize("ending", ["", "_mask"])
def test_label_files_are_paired_by_name(tmp_path, ending):
    images, labels = pairs(tmp_path, ending=ending)
    assert examine(tmp_path / "images", labels=tmp_path / "labels").ok
    labels[1].rename(labels[1].with_name("stray.png"))
    save(classes(32, 32), labels[2])
    report = examine(tmp_path)
    assert faults(report) == [("missing", "label", (1,)), ("mismatch", "label", (2,))]
    assert "stray.png" in only(report, "unused").message
    assert only(report, "mismatch").files == (str(labels[2]),)
    assert images[1] not in run(only(report, "missing").fix, files=images)["files"]


def test_a_label_file_saved_as_rgb_is_rewritten_without_loss(tmp_path):
    labels = pairs(tmp_path)[1]
    save(Image.open(labels[3]).convert("RGB"), labels[3])
    finding = only(examine(tmp_path), "channels")
    assert finding.files == (str(labels[3]),)
    run(finding.fix)
    assert examine(tmp_path).ok
    assert (np.asarray(Image.open(labels[3])) == classes(32, 52)).all()


def test_label_files_of_0_and_255(tmp_path):
    pairs(tmp_path, (0, 255))
    assert [kind for kind, *_ in faults(examine(tmp_path))] == ["mask-values"]


def test_a_label_drawn_on_the_turned_image(tmp_path):
    images, _ = pairs(tmp_path)
    turned(picture(44, 32), images[1])
    finding = only(examine(tmp_path), "exif")
    assert (finding.severity, finding.files) == ("warning", (str(images[1]),))
    assert "have an EXIF rotation" in finding.message
    assert run(finding.fix)["mend"](Image.open(images[1])).size == (44, 32)


def test_a_label_drawn_on_the_stored_image(tmp_path):
    need("cv2")
    images, _ = pairs(tmp_path)
    turned(picture(32, 44), images[1])
    finding = only(examine(tmp_path), "exif")
    assert finding.severity == "note"
    assert run(finding.fix)["mend"](str(images[1])).shape == (32, 44, 3)


def write_coco(folder, **changes):
    images = [{"id": at, "file_name": f"{at}.jpg", "height": 32, "width": 40 + 4 * at} for at in range(4)]
    annotations = [{"id": at, "image_id": at, "bbox": [2, 2, 30, 20]} for at in range(4)]
    (folder / "coco.json").write_text(json.dumps({"images": images, "annotations": annotations, **changes}))
    return folder / "coco.json"


def test_a_coco_file_against_its_images(tmp_path):
    files, coco = photos(tmp_path / "elsewhere"), write_coco(tmp_path)
    assert examine(coco).ok
    assert "not found" in examine(coco).name
    files[0].unlink()
    turned(picture(44, 32), files[1])
    save(picture(64, 96), files[2])
    report = examine(coco, images=tmp_path / "elsewhere")
    assert faults(report) == [
        ("unreadable", "image", (0,)),
        ("exif", "annotations", (1,)),
        ("boxes", "annotations", (2,)),
    ]


def test_the_real_folders_are_healthy():
    for name, count in (("coco/instances.json", 50), ("coco/images", 50), ("seg", 3)):
        report = examine(data_path(name))
        assert (faults(report), report.read) == ([], count)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"images": []}, "not a COCO file"),
        ({"annotations": {"0": 1}}, "must be a list"),
    ],
)
def test_a_file_that_is_not_coco_is_refused(tmp_path, changes, words):
    with pytest.raises(ab.BatchError, match=words):
        examine(write_coco(tmp_path, **changes))


def test_folders_with_nothing_to_examine(tmp_path):
    with pytest.raises(ab.BatchError, match="no images under"):
        examine(tmp_path)
    with pytest.raises(ab.BatchError, match="no file or folder"):
        examine(tmp_path / "absent")
    photos(tmp_path / "a")
    save(classes(), tmp_path / "b" / "other.png")
    with pytest.raises(ab.BatchError, match="cannot be paired"):
        examine(tmp_path / "a", labels=tmp_path / "b")
