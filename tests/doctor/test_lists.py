"""PaddleSeg's list files, with no toolkit. tests/doctor_frameworks holds their verdicts against PaddleSeg's own."""

import numpy as np
import pytest

import anybatch as ab
from tests.doctor.support import classes, faults, only, picture, run, save, turned, write_pairs
from tests.support import need


@pytest.mark.parametrize("separator", [" ", "\t", ",", "|", "  "])
@pytest.mark.parametrize("ending", ["\n", " \r\n"])
def test_any_one_separator_is_no_fault(tmp_path, separator, ending):
    pairs = write_pairs(tmp_path, stem="street" if separator == " " else "old town")
    (tmp_path / "a.txt").write_bytes("".join(separator.join(pair) + ending for pair in pairs).encode())
    report = ab.doctor(tmp_path / "a.txt")
    assert (report.ok, report.read) == (True, 4)
    assert ("separator:" in str(report)) == (separator != " ")


def test_the_faulty_file_is_named_with_its_line(tmp_path):
    write_pairs(tmp_path)
    (tmp_path / "labels/p2.png").unlink()
    finding = only(ab.doctor(tmp_path / "list.txt"), "unreadable")
    assert finding.files == (str(tmp_path / "labels/p2.png"),)
    assert "take line 3 out" in finding.advice


def test_the_root_is_found_or_asked_for(tmp_path, monkeypatch):
    write_pairs(tmp_path / "data")
    far = tmp_path / "a/b/c/list.txt"
    far.parent.mkdir(parents=True)
    (tmp_path / "data/list.txt").rename(far)
    with pytest.raises(ab.BatchError, match="--images"):
        ab.doctor(far)
    assert ab.doctor(far, images=tmp_path / "data").ok
    monkeypatch.chdir(tmp_path / "data")
    assert ab.doctor(far).ok


@pytest.mark.parametrize("rest", ["", " 3", " a.xml"])
def test_a_list_with_no_label_images(tmp_path, rest):
    (tmp_path / "a.txt").write_text("".join(f"{image}{rest}\n" for image, _ in write_pairs(tmp_path)))
    report = ab.doctor(tmp_path / "a.txt")
    assert (report.ok, [field.path for field in report.fields]) == (True, ["image"])
    assert ("annotations" in [entry.kind for entry in report.skipped]) == bool(rest)


@pytest.mark.parametrize("content", [b"", b"cat\ndog\n", b"\xff\xfea\x00"])
def test_other_text_is_refused(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(ab.BatchError, match=r"a\.txt is not"):
        ab.doctor(tmp_path / "a.txt")


@pytest.mark.parametrize("count", [3, 22])
def test_labels_are_mended_in_their_files(tmp_path, count):
    pairs = write_pairs(tmp_path, count=count, values=(0, 255))
    for _, label in pairs[1:]:
        save(np.dstack([classes(values=(0, 255))] * 3), tmp_path / label)
    report = ab.doctor(tmp_path / "list.txt")
    assert [fault[0] for fault in faults(report)] == ["channels", "mask-values"]
    for finding in report.findings * 2:
        run(finding.fix)
    for _, label in pairs:
        with need("PIL.Image").open(tmp_path / label) as image:
            np.testing.assert_array_equal(image, classes(values=(0, 1)))


def test_palettes_and_rotations_are_judged_as_paddleseg_reads_them(tmp_path):
    write_pairs(tmp_path)
    save(need("PIL.Image").fromarray(classes()).convert("P"), tmp_path / "labels/p0.png")
    for at, label in ((1, classes(40, 32)), (2, classes(32, 40))):
        turned(picture(32, 40), tmp_path / f"images/p{at}.jpg")
        save(label, tmp_path / f"labels/p{at}.png")
    report = ab.doctor(tmp_path / "list.txt")
    assert faults(report) == [("exif", "label", (2,))]
    assert "def mend" not in str(report)
