"""The report says what it read and what it did not."""

import json

import numpy as np
import pytest

import anybatch as ab
from tests.doctor.support import classes, examine, faults, loaded, only, picture, save
from tests.support import need


def skipped(report, kind):
    return [entry for entry in report.skipped if entry.kind == kind]


def test_every_file_that_was_not_opened_is_accounted_for(tmp_path):
    save(picture(), tmp_path / "images" / "a.png")
    save(classes(), tmp_path / "labels" / "a.png")
    left = [save(picture(), tmp_path / "test" / "b.png")]
    for name in ("labels/a.txt", "images/a.json", "a.xml", "images/<b>clip.mp4", "images/c.HEIC"):
        left.append(tmp_path / name)
        left[-1].write_text("{}")
    save(picture(), tmp_path / ".cache" / "c.png")
    (tmp_path / "Thumbs.db").touch()
    report = examine(tmp_path)
    assert {file for entry in report.skipped for file in entry.files} == {
        *map(str, left),
        str(tmp_path / ".cache"),
    }
    assert (report.ok, report.checked) == (
        True,
        ("the headers of the image files", "the pixels of the label files"),
    )
    assert "No faults in what was checked" in str(report)
    assert len(json.loads(report.to_json())["skipped"]) == len(report.skipped) == 6
    need("jinja2")
    assert "&lt;b&gt;clip.mp4" in report.to_html()
    assert all(name in str(report) for name in ("a.xml", "clip.mp4", ".heic", "decode=True"))


def test_the_plain_verdict_needs_everything_read(tmp_path):
    save(picture(), tmp_path / "a.png")
    assert [entry.kind for entry in examine(tmp_path).skipped] == ["pixels"]
    assert "Read its 1 sample. No faults.\n" in str(examine(tmp_path, decode=True))
    stack = save(picture(), tmp_path / "b.tif", save_all=True, append_images=[picture()])
    assert examine(tmp_path, decode=True).skipped[0].files == (str(stack),)


def test_labels_that_were_read_as_images_are_named_and_not_converted(tmp_path):
    for at in range(2):
        save(picture(), tmp_path / "JPEGImages" / f"{at}.jpg")
    label = save(picture(mode="P"), tmp_path / "SegmentationClass" / "0.png")
    report = examine(tmp_path)
    assert [entry.files for entry in skipped(report, "annotations")] == [(str(label),)]
    assert "def mend" not in str(report)


def test_samples_fields_and_checks_that_were_left_out():
    nan = np.full(3, np.nan)
    dataset = [
        {"x": np.ones(n), "crops": [nan], "graph": object(), "raw": nan, "text": "a", "words": ["a"]}
        for n in range(1, 60)
    ]
    report = examine(dataset, limit=50, layouts={"raw": ab.Keep()})
    assert skipped(report, "samples")[0].message == "The 9 samples from index 50 on."
    assert [entry.path for entry in skipped(report, "field")] == ["crops", "graph", "raw"]
    assert "changes between reads, in all but" in skipped(report, "check")[0].message


@pytest.mark.parametrize("name", ["csr_matrix", "coo_array", "lil_array", "dok_array"])
def test_scipy_sparse_arrays_are_read(name):
    sparse = need("scipy.sparse")
    columns = 2**40 if name == "coo_array" else 10**6

    def make(value, rows):
        return getattr(sparse, name)(sparse.coo_array(([value], ([0], [5])), (rows, columns)))

    dataset = [{"x": np.ones(2), "tags": make(np.nan if at == 1 else 1.0, 2 + at)} for at in range(4)]
    report = examine(dataset)
    assert faults(report) == [("nan", "tags", (1,))]
    assert (report.fields[1].type, report.fields[1].axes) == ("sparse float64", ((2, 5), (columns, columns)))
    assert loaded(only(report, "nan").fix, dataset, "tags") == 3
