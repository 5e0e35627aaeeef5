from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anybatch as ab
from tests.doctor.support import (
    Made,
    batches,
    classes,
    examine,
    faults,
    having,
    loaded,
    mended,
    only,
    picture,
)

RGB = np.zeros((3, 16, 16), np.float32)


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        ((3, 16, 16), (1, 16, 16)),
        ((3, 16, 16), (4, 16, 16)),
        ((3, 16, 16), (16, 16)),
        ((16, 16, 3), (16, 16)),
        ((16, 16, 3), (16, 16, 4)),
        ((1, 16, 16), (3, 16, 16)),
        ((2000,), (2, 2000)),
        ((2000,), (2000, 2)),
        ((1, 2000), (2, 2000)),
        ((1, 2000), (2000,)),
    ],
)
def test_other_channels_are_named_and_mended(usual, odd):
    dataset = having(
        9, {"x": np.ones(usual, np.float32)}, {at: {"x": np.ones(odd, np.float32)} for at in (2, 7)}
    )
    report = examine(dataset)
    assert faults(report) == [("channels", "x", (2, 7))]
    assert {sample["x"].shape for sample in mended(only(report, "channels"), dataset)} == {usual}
    assert loaded(report.loader, dataset, "x") == 7


@pytest.mark.parametrize("mode", ["L", "RGBA", "CMYK", "P"])
def test_pictures_in_another_mode(mode):
    dataset = [(picture(mode=mode if index == 1 else "RGB"), index) for index in range(2)]
    finding = only(examine(dataset), "channels")
    assert (finding.path, finding.indices) == ("0", (1,))
    assert mode in finding.seen[0]
    assert ab.collate(mended(finding, dataset))[0].shape == (2, 32, 32, 3)


@pytest.mark.parametrize("as_picture", [False, True])
def test_a_label_with_channels_is_blamed_even_where_most_have_them(as_picture):
    from PIL import Image

    wrap = Image.fromarray if as_picture else np.asarray
    labels = [classes() if index == 0 else np.dstack([classes()] * 3) for index in range(3)]
    dataset = [{"image": picture(), "label": wrap(label)} for label in labels]
    report = examine(dataset)
    assert faults(report) == [("channels", "label", (1, 2))]
    assert (ab.collate(mended(report.findings[0], dataset))["label"] == classes()).all()


def test_a_label_in_real_colours_is_not_cut_to_one_channel():
    dataset = having(5, {"image": RGB, "label": classes(16, 16)}, {3: {"label": np.asarray(picture(16, 16))}})
    finding = only(examine(dataset), "channels")
    assert "map each colour" in finding.advice
    assert loaded(finding.fix, dataset, "label") == 4


@pytest.mark.parametrize(
    ("kind", "odd", "left"),
    [
        ("rank", {"x": np.zeros((1, 3, 16, 16), np.float32)}, 11),
        ("dtype", {"x": RGB.astype(np.float64)}, 12),
        ("type", {"x": "photo.jpg"}, 11),
        ("type", {"y": "cat"}, 11),
        ("none", {"x": None}, 11),
        ("none", {"y": None}, 12),
        ("nan", {"x": RGB * np.nan}, 11),
        ("nan", {"x": RGB - np.inf}, 11),
        ("nan", {"y": float("nan")}, 11),
        ("outlier", {"x": np.zeros((3, 400, 400), np.float32)}, 11),
        ("size", {"x": np.zeros((3, 16, 24), np.float32)}, 12),
        ("unbatchable", {"y": 2**70}, 12),
    ],
)
def test_one_odd_sample_is_found_and_its_fix_runs(kind, odd, left):
    at = 0 if kind == "unbatchable" else 5
    dataset = having(12, {"x": RGB, "y": 1}, {at: odd})
    report = examine(dataset)
    assert faults(report) == [(kind, *odd, (at,))]
    assert not report.ok
    assert loaded(report.findings[0].fix, dataset, "x") == left


def test_large_finite_values_are_not_taken_for_infinity():
    assert examine([np.full(9, 3e38, np.float32), np.full(9, 6e4, np.float32)]).ok
    assert examine([np.full(9, 6e4, np.float16)] * 2).ok


def test_none_samples_and_tuples_of_another_length():
    dataset = [(RGB, 1), None, (RGB, 1), (RGB, 1, "extra"), (RGB, 1)]
    report = examine(dataset)
    assert sorted(faults(report)) == [("none", "", (1,)), ("type", "", (3,))]
    assert loaded(report.loader, dataset, "0") == 3


@pytest.mark.parametrize(
    ("kind", "gap"), [("missing", {}), ("none", {"boxes": None}), ("empty", {"boxes": []})]
)
def test_absent_boxes_get_an_empty_shape_and_no_sample_is_lost(kind, gap):
    dataset = [{"image": RGB, **({"boxes": np.ones((n, 4), np.float32)} if n else gap)} for n in (0, 2, 3, 0)]
    report = examine(dataset)
    assert faults(report) == [(kind, "boxes", (0, 3))]
    (batch,) = batches(report.findings[0].fix, dataset)
    assert sorted(batch["boxes_mask"].sum(axis=1)) == [0, 0, 2, 3]
    assert examine(dataset, layouts={"boxes": ab.Pad(empty=(0, 4))}).ok


def test_a_clip_with_one_frame_too_many_can_be_trimmed():
    dataset = [{"video": np.zeros((3, 60 + (index == 2), 8, 8), np.float32)} for index in range(4)]
    report = examine(dataset)
    assert faults(report) == [("off-by-one", "video", (2,))]
    assert examine(mended(report.findings[0], dataset)).findings == ()


def test_a_portrait_among_landscapes_points_to_exif():
    dataset = having(10, {"image": picture(24, 32)}, {4: {"image": picture(32, 24)}})
    assert faults(examine(dataset)) == [("exif", "image", (4,))]


def test_labels_that_do_not_match_their_images():
    dataset = [{"image": picture(20 + n, 40), "mask": classes(20 + n, 40)} for n in range(8)]
    dataset[2]["mask"], dataset[5]["mask"] = classes(40, 22), classes(24, 40)
    report = examine(dataset)
    assert faults(report) == [("exif", "mask", (2,)), ("mismatch", "mask", (5,))]
    assert only(report, "mismatch").seen == ("label 24 x 40, image 25 x 40",)
    assert loaded(only(report, "mismatch").fix, dataset, "mask") == 6


def test_boxes_and_labels_of_different_counts():
    dataset = [(RGB, {"boxes": np.ones((n, 4)), "labels": np.ones(n - (n == 3), int)}) for n in (1, 2, 3, 4)]
    report = examine(dataset)
    assert faults(report) == [("mismatch", "1.labels", (2,))]
    assert loaded(report.loader, dataset, "0") == 3


def test_many_faulty_samples_are_not_listed_in_the_loader_call():
    dataset = [{"x": RGB[: 1 if index % 3 == 0 else 3]} for index in range(90)]
    report = examine(dataset)
    assert report.faulty == tuple(range(0, 90, 3))
    assert len(str(report).splitlines()) < 45
    assert loaded(report.loader, dataset, "x") == 60


def test_metadata_with_keys_of_its_own_is_kept():
    dataset = Made(700, lambda index: {"x": RGB, "meta": {f"tag{index}": index}})
    report = examine(dataset)
    assert report.ok
    assert [field.path for field in report.fields] == ["x", "meta"]
    assert loaded(report.loader, dataset, "meta") == 700


Pair = namedtuple("Pair", "x y")


@dataclass
class Record:
    x: object
    y: object


@given(
    st.sampled_from([lambda x, y: {"x": x, "y": y}, lambda x, y: (x, y), lambda x, y: [x, y], Pair, Record]),
    st.lists(st.sampled_from([(3, 8, 9), (3, 9, 12), (1, 8, 9), (8, 9), None]), min_size=1, max_size=8),
    st.lists(
        st.sampled_from([[], [1], [1, 2], [0.5], (1, 2, 3), 3, "a", None, np.ones((2, 4)), {"z": 1}]),
        min_size=8,
        max_size=8,
    ),
    st.sampled_from(["uint8", "float32"]),
)
def test_the_loader_call_delivers_every_sample_that_is_not_called_faulty(build, shapes, others, dtype):
    dataset = [build(shape and np.zeros(shape, dtype), other) for shape, other in zip(shapes, others)]
    report = examine(dataset, batch_size=8)
    if len(report.faulty) < len(dataset):
        (batch,) = batches(report.loader, dataset)
        x = batch["x"] if isinstance(batch, dict) else batch.x if hasattr(batch, "x") else batch[0]
        whole = '"": ab.Keep()' in report.loader
        assert len(batch if whole else x) == len(dataset) - len(report.faulty)
