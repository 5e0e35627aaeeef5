import io

import numpy as np
import pytest

from tests.doctor.support import Made, examine, faults, mended, only, picture, save
from tests.support import data_path, need

Image = need("PIL.Image")
ROWS, COLUMNS = np.mgrid[:96, :128]


def disc(x, radius=26):
    return ((ROWS - 48) ** 2 + (COLUMNS - x) ** 2 < radius**2).astype(np.uint8)


def scene(at):
    return np.maximum(disc(34 + at) * 7, disc(90, 20 + at) * 15)


def jpeg(quality):
    def damage(mask):
        Image.fromarray(mask).save(file := io.BytesIO(), "JPEG", quality=quality)
        return np.array(Image.open(file))

    return damage


def bilinear(mask):
    large = Image.fromarray(mask.repeat(2, 0).repeat(2, 1))
    return np.array(large.resize(mask.shape[::-1], Image.Resampling.BILINEAR))


def samples(masks):
    return [{"image": np.zeros((3, *np.shape(mask)[:2]), np.float32), "label": mask} for mask in masks]


DAMAGES = pytest.mark.parametrize("damage", [jpeg(100), jpeg(90), jpeg(60), bilinear])


@DAMAGES
@pytest.mark.parametrize("wrap", [np.asarray, Image.fromarray, lambda mask: mask.astype("int64")])
def test_noisy_masks_of_two_classes_are_given_back(damage, wrap):
    dataset = samples([wrap(damage(disc(50 + at) * 255)) for at in range(4)])
    report = examine(dataset, ignore_index=-100)
    assert faults(report) == [("mask-values", "label", (0, 1, 2, 3))]
    after = mended(report.findings[0], dataset)
    assert np.count_nonzero(np.asarray(after[0]["label"]) != disc(50)) <= 4
    assert np.asarray(after[0]["label"]).dtype == np.asarray(dataset[0]["label"]).dtype


@DAMAGES
def test_a_noisy_class_map_is_found_and_never_thresholded(damage):
    masks = [scene(at) for at in range(6)]
    assert examine(samples(masks)).ok
    masks[2] = damage(masks[2])
    report = examine(samples(masks))
    assert faults(report) == [("mask-values", "label", (2,))]
    assert "def mend" not in report.findings[0].fix


def test_noise_beside_an_ignored_area_is_not_taken_for_two_classes():
    masks = [jpeg(90)(np.where(ROWS < 13, 255, disc(50 + at)).astype(np.uint8)) for at in range(4)]
    assert "def mend" not in only(examine(samples(masks)), "mask-values").fix


@pytest.mark.parametrize("damage", [jpeg(90), bilinear])
def test_noise_along_level_edges(damage):
    bands = np.select([ROWS < 21, ROWS < 53], [40, 9], 0).astype(np.uint8)
    assert examine(samples([bands] * 3)).ok
    assert only(examine(samples([damage(bands)] * 3)), "mask-values").indices == (0, 1, 2)


def test_a_rectangle_at_the_best_quality_is_still_two_classes():
    box = ((ROWS > 20) & (ROWS < 60) & (COLUMNS > 13) & (COLUMNS < 70)).astype(np.uint8)
    dataset = samples([jpeg(100)(box * 255)] * 2)
    assert (mended(only(examine(dataset), "mask-values"), dataset)[0]["label"] == box).all()


def test_a_photograph_as_the_target_may_be_a_jpeg(tmp_path):
    with Image.open(save(picture(), tmp_path / "a.jpg")) as photo:
        assert examine([{"image": picture(), "target": photo}] * 2).ok


def test_label_files_saved_as_jpeg(tmp_path):
    for at in range(3):
        save(picture(96, 128), tmp_path / "images" / f"{at}.jpg")
        save(disc(50 + at), tmp_path / "masks" / f"{at}.{'jpg' if at == 1 else 'png'}")
    assert only(examine(tmp_path), "mask-values").seen == ("a JPEG file",)


def test_masks_from_two_tools_are_brought_to_0_and_1():
    dataset = samples([disc(50), disc(51) * 255, disc(52)])
    finding = only(examine(dataset), "mask-values")
    assert finding.indices == (1,)
    assert [(s["label"] == disc(50 + at)).all() for at, s in enumerate(mended(finding, dataset))] == [
        True
    ] * 3


def test_outlines_thin_lines_and_soft_targets_are_no_noise():
    outlined = np.where(disc(50, 27) > disc(50), 255, disc(50) * 3).astype(np.uint8)
    lanes = sum((ROWS // 2 + 15 * lane == COLUMNS) * lane for lane in range(1, 5))
    for mask in (outlined, disc(50, 27) + disc(50), lanes, bilinear(disc(50) * 255)[..., None] / 255):
        assert examine(samples([mask] * 3)).ok


def test_real_class_maps_are_clean_at_any_size_and_noisy_after_jpeg():
    maps = [np.array(Image.open(file)) for file in sorted(data_path("seg/labels").iterdir())]
    for step in (1, 4, 8):
        assert examine(samples([own[::step, ::step] for own in maps])).ok
    assert only(examine(samples(map(jpeg(95), maps))), "mask-values").indices == (0, 1, 2)


@pytest.mark.parametrize(
    ("empty", "value", "severity"),
    [(range(8), 0, "warning"), ([5], 0, "warning"), ([5], 255, "warning"), (range(4), 0, "note")],
)
def test_masks_with_nothing_in_them(empty, value, severity):
    masks = [np.full_like(scene(0), value) if at in empty else scene(at) for at in range(8)]
    report = examine(samples(masks))
    assert (only(report, "blank").indices, only(report, "blank").severity) == (tuple(empty), severity)
    assert report.faulty == ()


def test_a_crop_that_misses_the_object_and_an_empty_padding_mask_are_no_fault(tmp_path):
    masks = [disc(30 if at else 100) for at in range(6)]
    image, padding = np.zeros((3, 96, 64)), np.zeros((96, 64), bool)
    dataset = Made(6, lambda at: {"image": image, "label": masks[at][:, :64], "padding_mask": padding})
    dataset.masks = [save(mask, tmp_path / f"{at}.png") for at, mask in enumerate(masks)]
    dataset.images = [save(picture(), tmp_path / f"{at}.jpg") for at in range(6)]
    assert only(examine(dataset), "blank").severity == "note"
