"""EXIF rotations that sizes do not show, and datasets that deal with them."""

import numpy as np
import pytest

from tests.doctor.support import Made, examine, faults, only, picture, run, save, turned, write_coco
from tests.support import need

Image, ImageOps = need("PIL.Image"), need("PIL.ImageOps")
T = Image.Transpose
STORED = {2: T.FLIP_LEFT_RIGHT, 3: T.ROTATE_180, 5: T.TRANSPOSE, 6: T.ROTATE_90, 8: T.ROTATE_270}


def photos(folder, size, orientation, label_as_stored=False):
    label = np.zeros(size, np.uint8)
    label[: size[0] // 3, : size[1] // 2] = 1
    for at in range(4):
        photo, own = Image.fromarray(label * 200).convert("RGB"), Image.fromarray(label)
        if at == 2:
            photo = photo.transpose(STORED[orientation])
            own = own.transpose(STORED[orientation]) if label_as_stored else own
        turned(photo, folder / "images" / f"{at}.jpg", orientation if at == 2 else 1)
        save(own, folder / "labels" / f"{at}.png")


def resizing(folder, prepare=lambda image: image, size=(24, 24)):
    def read(at):
        with Image.open(dataset.images[at]) as photo, Image.open(dataset.labels[at]) as label:
            photo = prepare(photo)
            if size:
                photo, label = photo.resize(size), label.resize(size, Image.Resampling.NEAREST)
            return {"image": np.asarray(photo), "label": np.asarray(label)}

    dataset = Made(4, read)
    dataset.labels, dataset.images = (sorted((folder / name).iterdir()) for name in ("labels", "images"))
    return dataset


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("size", [(48, 48), (32, 48)])
def test_a_rotation_is_found_until_the_dataset_applies_it(tmp_path, size, orientation):
    photos(tmp_path, size, orientation)
    for dataset in (tmp_path, resizing(tmp_path)):
        finding = only(examine(dataset), "exif")
        assert (finding.severity, finding.indices) == ("warning", (2,))
    cured = resizing(tmp_path, run(finding.fix)["mend"])
    assert examine(cured).findings == ()
    assert ((cured[2]["image"][..., 0] > 100) == cured[2]["label"]).mean() > 0.97


@pytest.mark.parametrize("size", [None, (24, 24)])
def test_a_dataset_that_turns_what_was_labelled_as_stored_is_told_not_to(tmp_path, size):
    photos(tmp_path, (32, 48), 6, label_as_stored=True)
    assert examine(resizing(tmp_path, size=size)).ok
    finding = only(examine(resizing(tmp_path, ImageOps.exif_transpose, size)), "exif")
    assert finding.severity == "warning"
    assert "IMREAD_IGNORE_ORIENTATION" in finding.fix


def test_a_random_flip_does_not_hide_what_the_dataset_does(tmp_path):
    photos(tmp_path, (48, 48), 6)
    flips = iter([True, False] * 100)

    def flip(image):
        return ImageOps.mirror(image) if next(flips) else image

    assert faults(examine(resizing(tmp_path, flip))) == [("exif", "image", (2,))]
    assert examine(resizing(tmp_path, lambda image: flip(ImageOps.exif_transpose(image)))).ok


def test_a_swap_that_no_tag_explains_gets_no_code_that_does_nothing(tmp_path):
    photos(tmp_path, (32, 48), 6)
    save(picture(48, 32), tmp_path / "images" / "2.jpg")
    finding = only(examine(tmp_path), "exif")
    assert "have no EXIF rotation" in finding.message
    assert "exif_transpose" not in finding.fix


def test_coco_boxes_on_turned_photographs(tmp_path):
    def edit(content):
        content["annotations"][2]["bbox"] = [2, 20, 20, 19]

    file = write_coco(tmp_path, edit)
    turned(picture(32, 40), tmp_path / "images" / "p1.png", 3)
    turned(picture(32, 40), tmp_path / "images" / "p2.png", 6)
    assert faults(examine(file)) == [("exif", "annotations", (2,)), ("exif", "image", (1,))]


def test_a_picture_that_still_has_its_tag_needs_no_file_name(tmp_path):
    photos(tmp_path, (48, 48), 6)
    listed = resizing(tmp_path)
    dataset = []
    for image, label in zip(listed.images, listed.labels):
        with Image.open(image) as photo, Image.open(label) as mask:
            dataset.append({"image": photo.convert("RGB"), "label": np.asarray(mask)})
    assert faults(examine(dataset)) == [("exif", "image", (2,))]
    assert examine([{**sample, "image": ImageOps.exif_transpose(sample["image"])} for sample in dataset]).ok
