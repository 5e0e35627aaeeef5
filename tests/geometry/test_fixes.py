"""The fixes that geometry's errors print, pasted."""

import re

import numpy as np
import pytest

from anybatch import BatchError
from anybatch.geometry import Resize, restore
from tests.support import need

torch = need("torch")

IMAGE = np.zeros((8, 12, 3), np.uint8)


def printed(pattern, call, *arguments, **options):
    with pytest.raises(BatchError) as caught:
        call(*arguments, **options)
    return re.findall(pattern, str(caught.value))


@pytest.mark.parametrize(
    ("dtype", "classes", "ignored"), [("uint8", 2, 255), ("uint16", 300, 65_535), ("int64", 300, -100)]
)
def test_the_mask_fill_gives_the_loss_of_the_image_alone(dtype, classes, ignored):
    label = (np.arange(200, 296).reshape(8, 12) % classes).astype(dtype)
    sample, options = {"image": IMAGE, "label": label}, {"canvas": (12, 12), "masks": "label"}
    (fix,) = printed(r"mask_fill=.*", Resize(**options), sample)
    with pytest.raises(NameError, match="IGNORE_INDEX"):
        eval(f"dict({fix})")
    boxed = Resize(**options, **eval(f"dict({fix})", {"IGNORE_INDEX": ignored}))(sample)["label"]

    logits = torch.randn(1, classes, 12, 12, generator=torch.Generator().manual_seed(0))
    loss = torch.nn.CrossEntropyLoss(ignore_index=ignored)
    padded = loss(logits, torch.from_numpy(boxed).long()[None])
    torch.testing.assert_close(padded, loss(logits[:, :, 2:10], torch.from_numpy(label).long()[None]))


def test_the_mask_fill_keeps_the_others_and_covers_a_wildcard():
    ones = np.ones((8, 12), np.uint8)
    sample = {"image": IMAGE, "label": ones, "objects": [{"mask": ones}, {"mask": ones}]}
    options = {"canvas": (12, 12), "masks": ["label", "objects.*.mask"]}
    (fix,) = printed(r"mask_fill=.*", Resize(**options, mask_fill={"label": 9}), sample)
    out = Resize(**options, **eval(f"dict({fix})", {"IGNORE_INDEX": 7}))(sample)
    assert [out["label"][0, 0], *(each["mask"][0, 0] for each in out["objects"])] == [9, 7, 7]


def test_instance_masks_as_bool_need_no_number():
    resize, masks = Resize(canvas=(12, 12), masks="masks"), np.ones((2, 8, 12), np.uint8)
    assert printed("convert it to bool", resize, {"image": IMAGE, "masks": masks})
    assert resize({"image": IMAGE, "masks": masks.astype(bool)})["masks"].sum() == masks.sum()


@pytest.mark.parametrize(("shape", "columns"), [((12,), 2), ((2, 12), 2), ((0, 12), 3), ((2, 12), 3)])
def test_keypoints_in_one_run_get_their_axis(shape, columns):
    resize, keypoints = Resize(short=16, keypoints="points"), np.ones(shape)
    (fix,) = printed(r"keypoints\.reshape.*\)", resize, {"image": IMAGE, "points": keypoints})
    points = eval(fix, {"keypoints": keypoints, "POINTS": 12 // columns, "COLUMNS": columns})
    moved = resize({"image": IMAGE, "points": points})["points"]
    assert np.array_equal(moved, points * [2, 2, 1][:columns])


def test_boxes_are_found_before_or_after_their_labels():
    resize = Resize(short=16, boxes="boxes")
    for choice, boxes in enumerate([np.array([[1, 2, 3, 4, 9]]), np.array([[9, 1, 2, 3, 4]])]):
        fix = printed(r"boxes\[.*?\]", resize, {"image": IMAGE, "boxes": boxes})[choice]
        assert resize({"image": IMAGE, "boxes": eval(fix, {"boxes": boxes})})["boxes"].tolist() == [
            [2, 4, 6, 8]
        ]


@pytest.mark.parametrize(
    ("choice", "shape", "strided"), [(0, (3, 16, 24), (1, 4, 6)), (1, (16, 24, 3), (4, 6, 3))]
)
def test_the_canvas_is_found_in_either_channel_order(choice, shape, strided):
    record = Resize(short=16, record="geometry")({"image": IMAGE})["geometry"]
    logits = np.zeros(strided, np.float32)
    fix = printed(r"canvas=images.*?\]", restore, record, logits=logits)[choice]
    options = eval(f"dict({fix})", {"images": np.zeros((1, *shape))})
    assert restore(record, logits=logits, **options)["logits"].shape == [(1, 8, 12), (8, 12, 3)][choice]


@pytest.mark.parametrize("sample", [{"photo": IMAGE}, {"image": None}])
def test_optional_is_not_offered_for_the_image(sample):
    assert not printed("optional", Resize(short=4), sample)
