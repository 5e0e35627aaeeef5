import numpy as np
import pytest

import anybatch as ab
from tests.doctor.support import Made, batches, classes, examine, faults, mended, only, picture, run


def segmentation(values, wrap=np.asarray):
    return [{"image": picture(16 + n, 16), "label": wrap(classes(16 + n, 16, values))} for n in (0, 4, 8)]


@pytest.mark.parametrize("as_picture", [False, True])
def test_masks_of_0_and_255(as_picture):
    from PIL import Image

    dataset = segmentation((0, 255), Image.fromarray if as_picture else np.asarray)
    report = examine(dataset)
    assert faults(report) == [("mask-values", "label", (0, 1, 2))]
    after = mended(report.findings[0], dataset)
    assert np.unique(after[0]["label"]).tolist() == [0, 1]
    assert examine(after).ok


def test_255_is_no_trap_beside_other_classes_or_another_ignore_index():
    assert examine(segmentation((0, 255)) + segmentation((0, 1, 255))).ok
    dataset = segmentation((0, 255))
    report = examine(dataset, ignore_index=-100)
    assert report.ok
    assert batches(report.loader, dataset)[0]["label"].min() == -100
    own = Made(3, dataset.__getitem__)
    own.ignore_index = -1
    assert examine(own).ok


@pytest.mark.parametrize("options", [{"fill": 0}, {"layouts": {"label": ab.Pad(fill=2)}}])
def test_a_fill_that_is_a_real_class(options):
    dataset = segmentation((0, 1, 2))
    report = examine(dataset, **options)
    assert faults(report) == [("fill", "label", (0, 1, 2))]
    (batch,) = batches(report.findings[0].fix, dataset)
    assert ((batch["label"] == 255) == ~batch["image_mask"]).all()


def test_a_fill_that_is_ignored_or_absent_is_fine():
    assert examine(segmentation((0, 1, 255)), layouts={"label": ab.Pad(fill=255)}).ok
    assert examine(segmentation((1, 2)), fill=0).ok


def test_boxes_left_behind_by_a_resize_of_the_image():
    def shrink(image):
        return image[:, ::4, ::4]

    dataset = Made(
        4,
        lambda _: {
            "image": dataset.transform(np.zeros((3, 64, 128))),
            "boxes": np.array([[8.0, 8, 120, 60]]),
        },
    )
    dataset.transform = shrink
    finding = only(examine(dataset), "boxes")
    assert "shrink was observed to resize the image" in finding.message
    mend = run(finding.fix)["mend"]
    assert mend(dataset[0]["boxes"], (64, 128), (16, 32)).tolist() == [[2, 2, 30, 15]]


@pytest.mark.parametrize("box", [[0, 0, 64, 16], [0, 0, 16, 64], [0, 0, 1, 1], [0, 0, 66, 17]])
def test_boxes_inside_the_image_in_any_convention_are_fine(box):
    assert examine([{"image": np.zeros((3, 16, 64)), "boxes": np.array([box], float)}] * 3).ok


def test_a_layout_for_no_field_is_the_callers_mistake():
    with pytest.raises(ab.BatchError, match="Did you mean 'label'"):
        examine(segmentation((0, 1)), layouts={"lable": ab.Pad(fill=255)})
