"""Records of the Object Detection API, written by TensorFlow and read without it."""

import io
import json

import numpy as np
import pytest

import anybatch as ab
from anybatch._cli import main
from tests.doctor.support import batches, faults, only, picture
from tests.support import need

tf = need("tensorflow")

OBJECT = "image/object/"


def encoded(mode="RGB", kind="JPEG", height=40):
    picture(height, 50, mode).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def example(at, changes=()):
    boxes = at % 3
    values = {
        "image/encoded": [encoded(height=40 + at)],
        "image/filename": [b"shelf_%d.jpg" % at],
        "image/height": [40 + at],
        "image/width": [50],
        f"{OBJECT}class/label": [300] * boxes,
    }
    for side, place in {"xmin": 0.0, "ymin": 0.2, "xmax": 1.0, "ymax": 0.9}.items():
        values[f"{OBJECT}bbox/{side}"] = [place] * boxes
    lists = {bytes: "bytes_list", int: "int64_list", float: "float_list"}
    features = {
        key: {lists[type(value[0])]: {"value": value}} if value else {}
        for key, value in (values | dict(changes)).items()
    }
    return tf.train.Example(features={"feature": features}).SerializeToString()


def write(file, records, compression=""):
    with tf.io.TFRecordWriter(str(file), compression) as writer:
        for record in records:
            writer.write(record)
    return file


def readable(file, compression=""):
    """How many records TensorFlow gives before DataLossError."""
    records, count = iter(tf.data.TFRecordDataset(str(file), compression)), 0
    with pytest.raises(tf.errors.DataLossError):  # noqa: PT012
        for _ in records:
            count += 1
    return count


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_shards_as_a_folder_a_pattern_or_a_list(tmp_path, compression, capsys):
    grey = {"image/encoded": [encoded("L", height=45)]}
    shards = []
    for shard in range(2):
        records = [example(at, grey if at == 5 else {}) for at in range(4 * shard, 4 * shard + 4)]
        shards.append(str(write(tmp_path / f"train.record-0000{shard}-of-00002", records, compression)))
    (tmp_path / "label_map.pbtxt").touch()
    for target in (tmp_path, tmp_path / "train.record-?????-of-00002", shards):
        report = ab.doctor(target)
        assert faults(report) == [("channels", "image", (5,))]
        assert report.findings[0].files == (f"{shards[1]}, record 1 (shelf_5.jpg)",)
    assert main(["doctor", *shards, "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["read"] == 8
    assert main(["doctor", shards[0]]) == 0
    assert ab.doctor(tmp_path, limit=2).stopped == "limit"


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({f"{OBJECT}bbox/xmax": [1.0, 47.0]}, "boxes", "xmax 47"),
        ({f"{OBJECT}bbox/xmin": [-0.1, 0.0]}, "boxes", "outside 0 to 1"),
        ({f"{OBJECT}bbox/ymin": [0.95, 0.2]}, "boxes", "inside out"),
        ({f"{OBJECT}bbox/ymin": [0.9, 0.2]}, "boxes", "no height"),
        ({f"{OBJECT}bbox/ymin": [np.nan, 0.2]}, "boxes", "finite"),
        ({f"{OBJECT}bbox/ymax": [0.9]}, "record", "bbox/ymax has 1, and the others have 2"),
        ({f"{OBJECT}class/text": [b"tin"] * 3}, "record", "class/text has 3"),
        ({f"{OBJECT}class/label": []}, "record", "none in class/label"),
        ({f"{OBJECT}class/label": [1, -1]}, "record", "holds -1"),
        ({f"{OBJECT}bbox/xmin": [0, 0]}, "record", "not a float_list"),
        ({"image/height": [50], "image/width": [42]}, "record", "stated as 50 x 42, the image is 42 x 50"),
        ({"image/encoded": [encoded(kind="TIFF", height=42)]}, "record", "a TIFF file"),
        ({"image/encoded": [encoded(height=42)[:-200]]}, "unreadable", "truncated"),
        ({"image/encoded": [b"<html>"]}, "unreadable", "cannot identify"),
        ({"image/encoded": []}, "unreadable", "no bytes"),
    ],
)
def test_a_faulty_record_is_named(tmp_path, changes, kind, words):
    report = ab.doctor(write(tmp_path / "data", [example(at, changes if at == 2 else {}) for at in range(6)]))
    assert [(fault[0], fault[2]) for fault in faults(report)] == [(kind, (2,))]
    finding = report.findings[0]
    assert words in finding.message + finding.seen[0]
    assert "shelf_2.jpg" in finding.files[0]


@pytest.mark.parametrize(("compression", "flipped"), [("", None), ("", 3), ("", 1500), ("GZIP", None)])
def test_damage_is_found_at_the_record_where_tensorflow_stops(tmp_path, compression, flipped):
    records = [example(at) for at in range(6)]
    file = write(tmp_path / "a.tfrecord", records, compression)
    content = bytearray(file.read_bytes())
    if flipped is None:
        del content[len(content) * 6 // 10 :]
    else:
        content[sum(len(record) + 16 for record in records[:2]) + flipped] ^= 1
    file.write_bytes(content)
    assert only(ab.doctor(file), "unreadable").indices == (readable(file, compression),)


def test_a_large_record_in_a_compressed_file_and_the_page(tmp_path):
    large = {"notes": [np.random.default_rng(0).bytes(3 << 20)], "image/height": [1]}
    file = write(tmp_path / "a.tfrecord.gz", [example(0), example(1, large), example(2)], "GZIP")
    report = ab.doctor(file)
    assert faults(report) == [("record", "image", (1,))]
    assert "notes" in str(report.skipped)
    need("jinja2")
    assert "data:image/jpeg" in report.to_html()


def test_the_loader_call_batches_the_decoded_records(tmp_path):
    report = ab.doctor(write(tmp_path / "a.record", map(example, range(3))))
    signature = {
        "image": tf.TensorSpec([None, None, 3], tf.uint8),
        "boxes": tf.TensorSpec([None, 4]),
        "classes": tf.TensorSpec([None], tf.int64),
    }
    samples = [
        {"image": np.ones((40 + n, 50, 3)), "boxes": np.ones((n, 4)), "classes": [1] * n} for n in range(3)
    ]
    dataset = tf.data.Dataset.from_generator(lambda: iter(samples), output_signature=signature)
    assert sum(batch["boxes_mask"].numpy().sum() for batch in batches(report.loader, dataset)) == 3


def test_other_files_are_refused(tmp_path):
    (tmp_path / "text.record").write_text("x" * 40)
    other = tf.train.Example(features={"feature": {"tokens": {"int64_list": {"value": [1]}}}})
    write(tmp_path / "other.record", [other.SerializeToString()])
    write(tmp_path / "empty.record", [])
    for name, words in (("text", "not a TFRecord"), ("other", "but 'tokens'"), ("empty", "no records")):
        with pytest.raises(ab.BatchError, match=words):
            ab.doctor(tmp_path / f"{name}.record")


def test_an_absent_shard_is_listed_as_not_read(tmp_path):
    def unread():
        return [entry.message for entry in ab.doctor(tmp_path).skipped if entry.kind == "files"]

    for shard in (0, 2):
        write(tmp_path / f"train.record-0000{shard}-of-00003", [example(shard, {})], "")
    assert unread() == [f"1 of the 3 shards of {tmp_path / 'train.record'}, missing or not given."]
    write(tmp_path / "train.record-00001-of-00003", [example(1, {})], "")
    assert not unread()
