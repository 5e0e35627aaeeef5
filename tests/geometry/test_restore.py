import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anybatch as ab
from anybatch.geometry import Resize, renormalize, restore
from tests.support import need

torch = need("torch")

FORMATS = ["xyxy", "xywh", "cxcywh", "yxyx"]
LIBRARIES = pytest.mark.parametrize("native", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])


def record(height, width, **options):
    return Resize(record="geometry", **options)({"image": np.zeros((height, width), bool)})["geometry"]


@given(
    st.integers(1, 5000),
    st.integers(1, 5000),
    st.sampled_from([{"short": 60, "long": 102}, {"canvas": (64, 97)}, {"pixels": 9999}, {"long": 1333}]),
    st.sampled_from(FORMATS),
    st.booleans(),
)
def test_boxes_and_keypoints_round_trip_to_a_thousandth_of_a_pixel(
    height, width, limits, box_format, normalized
):
    if "canvas" in limits:  # Float32 cannot place a sliver more finely in the middle of a canvas.
        limits = {**limits, "align": "center" if max(height, width) < 4 * min(height, width) else "corner"}
    order = "yx" if box_format == "yxyx" else "xy"
    extent = np.tile((height, width) if order == "yx" else (width, height), 2)
    fractions = np.random.default_rng(height).random((20, 4))
    boxes = (fractions if normalized else fractions * extent).astype(np.float32)
    options = {"box_format": box_format, "keypoint_format": order, "normalized": normalized}
    resize = Resize(**limits, **options, boxes="boxes", keypoints="points", record="geometry")
    image = np.broadcast_to(False, (height, width))
    out = resize({"image": image, "boxes": boxes, "points": boxes.reshape(-1, 2, 2)})
    back = restore(out["geometry"], boxes=out["boxes"], keypoints=out["points"])
    expected = boxes * extent if normalized else boxes
    np.testing.assert_allclose(back["boxes"], expected, atol=1e-3, rtol=0)
    np.testing.assert_allclose(back["keypoints"].reshape(-1, 4), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("source", FORMATS)
@pytest.mark.parametrize("target", FORMATS)
def test_formats_convert_and_clip(source, target):
    outside = {
        "xyxy": [-4, 8, 20, 60],
        "xywh": [-4, 8, 24, 52],
        "cxcywh": [8, 34, 24, 52],
        "yxyx": [8, -4, 60, 20],
    }
    inside = {
        "xyxy": [0, 4, 10, 20],
        "xywh": [0, 4, 10, 16],
        "cxcywh": [5, 12, 10, 16],
        "yxyx": [4, 0, 20, 10],
    }
    back = restore(
        record(20, 30, short=40),
        boxes=[outside[source]],
        keypoints=[[-2, 90, 0.5]],
        box_format=source,
        to_format=target,
        clip=True,
    )
    assert back == {"boxes": [inside[target]], "keypoints": [[0, 20, 0.5]]}


def padded_batch(native, **options):
    samples = [
        {
            "image": native(np.ones((3, height, width), np.float32)),
            "label": native(np.arange(height * width).reshape(height, width)),
            "boxes": native(np.full((count, 4), 0.5, np.float32)),
        }
        for height, width, count in [(20, 30, 2), (33, 14, 0), (9, 9, 1)]
    ]
    resize = Resize(short=45, long=80, masks="label", boxes="boxes", record="geometry", **options)
    pad = {"axes": (-2, -1), "multiple_of": 32}
    collate = ab.Collate({"image": ab.Pad(fill=-1000, **pad), "label": ab.Pad(fill=-1, **pad)}, fill=0)
    return samples, collate([resize(sample) for sample in samples])


@LIBRARIES
@pytest.mark.parametrize("options", [{}, {"canvas": (90, 90), "fill": -1000, "mask_fill": -1}])
def test_a_batch_is_cropped_before_it_is_resized(native, options):
    samples, batch = padded_batch(native, **options)
    back = restore(batch["geometry"], masks=batch["label"], logits=batch["image"], boxes=batch["boxes"])
    assert type(back["boxes"]) is type(batch["boxes"])
    for sample, label, logits, boxes in zip(
        samples, back["masks"], back["logits"], back["boxes"], strict=True
    ):
        assert type(label) is type(logits) is type(sample["label"])
        np.testing.assert_array_equal(label, sample["label"])
        np.testing.assert_allclose(logits, sample["image"], rtol=1e-5)
        np.testing.assert_allclose(boxes[: len(sample["boxes"])], sample["boxes"], atol=1e-5)


@LIBRARIES
@pytest.mark.parametrize("last", [False, True])
def test_maps_with_a_stride_line_up_and_take_in_no_padding(native, last):
    geometry = record(50, 75, canvas=(128, 150))  # Rows 14 to 114 are real: cells 3 to 28 of stride 4.
    logits = np.stack(np.meshgrid(np.arange(32) * 4 + 2, np.arange(40) * 4 + 2, indexing="ij")).astype(
        np.float32
    )
    logits[:, :3] = logits[:, 29:] = logits[:, :, 38:] = 1e6
    given = native(np.moveaxis(logits, 0, -1) if last else logits)
    back = restore(geometry, logits=given, masks=given, canvas=(128, 160))
    smooth, blocky = (np.moveaxis(np.asarray(back[key]), -1 if last else 0, 0) for key in ("logits", "masks"))
    centres = np.stack(np.meshgrid(np.arange(50) * 2 + 15, np.arange(75) * 2 + 1, indexing="ij"))
    np.testing.assert_allclose(smooth[:, 1:-1, 1:-1], centres[:, 1:-1, 1:-1], atol=1e-3)
    np.testing.assert_allclose([smooth, blocky], [centres, centres], atol=2)


def test_logits_equal_cropping_and_interpolating():
    logits = torch.randn(5, 64, 64)
    expected = torch.nn.functional.interpolate(logits[None, :, :40, :60], (20, 30), mode="bilinear")[0]
    for scores in logits, logits.numpy():
        back = restore(record(20, 30, short=40), logits=scores)["logits"]
        np.testing.assert_allclose(back, expected, atol=1e-5)


@LIBRARIES
@pytest.mark.parametrize("box_format", ["cxcywh", "yxyx"])
def test_normalised_boxes_are_right_on_the_padded_batch(native, box_format):
    samples, batch = padded_batch(native, normalized=True, box_format=box_format)
    canvas, order = batch["image"].shape[-2:], 1 if box_format == "yxyx" else -1
    boxes = renormalize(batch["geometry"], canvas=canvas, boxes=batch["boxes"])["boxes"]
    np.testing.assert_allclose(np.asarray(boxes[0, 0, :2]) * canvas[::order], [22.5, 34][::order], rtol=1e-6)
    listed = renormalize(batch["geometry"], canvas=canvas, boxes=list(batch["boxes"]))["boxes"]
    np.testing.assert_array_equal(np.stack(listed), boxes)
    for back in (
        restore(batch["geometry"], boxes=boxes, canvas=canvas),
        restore(batch["geometry"], boxes=batch["boxes"]),
    ):
        for row in 0, 2:
            centre = np.divide(samples[row]["label"].shape, 2)[::order]
            np.testing.assert_allclose(back["boxes"][row, 0, :2], centre, atol=1e-4)


def test_lists_of_results_and_of_records_are_taken():
    records = [record(20, 30, short=40), record(10, 10, short=40)]
    back = restore(records, boxes=[torch.full((2, 4), 8.0, dtype=torch.bfloat16), torch.zeros(0, 4)])["boxes"]
    assert [boxes.tolist() for boxes in back] == [[[4] * 4] * 2, []]
    assert back[0].dtype == torch.float32


def test_filler_rows_give_nothing():
    records = np.stack([record(20, 30, short=40), np.zeros(12, np.int32)])
    back = restore(records, masks=np.ones((2, 40, 60)), boxes=np.full((2, 1, 4), 2.0))
    assert [mask.size for mask in back["masks"]] == [600, 0]
    assert back["boxes"][:, 0, 0].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ({"logits": np.zeros((2, 5, 10, 15))}, r"batch item 0.*has a stride.*canvas=images.shape"),
        ({"logits": np.zeros((2, 5, 10, 30)), "canvas": (40, 60)}, "at any one stride"),
        ({"logits": np.zeros((2, 64, 64, 64))}, "channel order is ambiguous"),
        ({"logits": np.zeros((2, 40, 60), int)}, "Pass it as masks="),
        ({"boxes": np.zeros((5, 4))}, "2 records, but 5 entries"),
        ({"boxes": np.zeros((2, 1, 4)), "canvas": (60, 40)}, "smaller than the resized image"),
    ],
)
def test_results_that_cannot_be_right_are_explained(results, message):
    with pytest.raises(ab.BatchError, match=message):
        restore([record(20, 30, short=40)] * 2, **results)


@pytest.mark.parametrize("wrong", [np.array([400, 500]), np.arange(12), np.ones((2, 2, 12)), {"geometry": 1}])
def test_other_values_are_not_taken_for_records(wrong):
    with pytest.raises(ab.BatchError, match="not a geometry record"):
        restore(wrong, boxes=[])
