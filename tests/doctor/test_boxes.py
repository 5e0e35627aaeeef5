import numpy as np
import pytest

from tests.doctor.support import Made, examine, faults, having, only, run

IMAGE = np.zeros((3, 100, 100), np.float32)
CORNERS = [[60.0, 10, 90, 20], [5, 5, 30, 30]]


@pytest.mark.parametrize("wrap", [np.array, list])
@pytest.mark.parametrize(
    "odd", [[[10.0, 10, -5, 20]], [[60.0, 10, 30, 20]], [[1.0, 2, 3]], [[1.0, 2, 3, 4, 5]]]
)
def test_a_bad_box_among_corners(wrap, odd):
    dataset = having(6, {"image": IMAGE, "boxes": wrap(CORNERS)}, {4: {"boxes": wrap(odd)}})
    if wrap is list and len(odd[0]) != 4:
        dataset[4]["boxes"] = [*odd, CORNERS[0]]
    assert faults(examine(dataset)) == [("boxes", "boxes", (4,))]


@pytest.mark.parametrize(
    "to_format", [lambda p, s: (p, p + s), lambda p, s: (p, s), lambda p, s: (p + s / 2, s)]
)
@pytest.mark.parametrize("scale", [1, 100])
@pytest.mark.parametrize("smallest", [0.05, 0.6])
def test_sound_boxes_in_any_format_are_no_fault(to_format, scale, smallest):
    rng = np.random.default_rng(0)
    sides = rng.uniform(smallest, 1, (60, 2, 2))
    boxes = np.concatenate(to_format(rng.uniform(0, 1 - sides), sides), axis=2) * scale
    padding = np.full((1, 4), -1.0)
    assert examine([{"image": IMAGE, "boxes": np.vstack([own, padding])} for own in boxes]).ok


def test_annotations_in_a_dataset_are_checked_without_an_image():
    dataset = [
        {"objects": [{"bbox": [1, 1, 5, 5]}, {"bbox": box}]} for box in ([1, 1, 2, 2], [1, 1, -2, 2], [1])
    ]
    assert sorted(faults(examine(dataset))) == [("boxes", "objects", (1,)), ("boxes", "objects", (2,))]


def test_one_stray_box_is_not_told_to_be_scaled():
    dataset = having(
        6, {"image": IMAGE, "boxes": np.array(CORNERS)}, {2: {"boxes": np.array([[5.0, 5, 400, 400]])}}
    )
    report = examine(dataset)
    assert (report.findings[0].fix, report.faulty) == (report.loader, (2,))


def stepping(step, boxes):
    dataset = Made(3, lambda _: {"image": dataset.step(np.zeros((3, 64, 128))), "boxes": boxes})
    dataset.step = step
    return only(examine(dataset), "boxes")


def test_boxes_left_behind_by_a_crop_are_not_told_to_be_scaled():
    def centre_crop(image):
        return image[:, 24:40, 48:80]

    finding = stepping(centre_crop, np.array([[8.0, 8, 120, 60]]))
    assert "centre_crop was observed to crop" in finding.message
    assert "def mend" not in finding.fix


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_scaled_boxes_keep_their_fractions_and_their_order(dtype):
    boxes = np.array([[9, 9, 120, 60]], dtype)
    mend = run(stepping(lambda image: image[:, ::2, ::4], boxes).fix)["mend"]
    scaled = mend(boxes, (64, 128), (32, 32))
    assert (scaled.tolist(), scaled.dtype) == ([[2.25, 4.5, 30, 30]], "float32")
    assert mend(boxes[:, [1, 0, 3, 2]], (64, 128), (32, 32), x_first=False).tolist() == [[4.5, 2.25, 30, 30]]


def test_scaled_annotations_take_their_polygons_and_points_along():
    entry = {
        "bbox": [8, 8, 100, 40],
        "area": 80,
        "segmentation": [[8, 8, 16, 8, 16, 16]],
        "keypoints": [8, 8, 2],
    }
    mend = run(stepping(lambda image: image[:, ::2, ::4], [entry]).fix)["mend"]
    assert mend([entry], (64, 128), (32, 32)) == [
        {"bbox": [2, 4, 25, 20], "area": 10, "segmentation": [[2, 4, 4, 4, 4, 8]], "keypoints": [2, 4, 2]}
    ]
