"""Each fix is pasted and its values are checked. Where none is right, none is printed."""

import numpy as np
import pytest

from tests.doctor.support import Made, batches, classes, examine, having, mended, only, picture, run, save
from tests.support import need

Image = need("PIL.Image")
RAMP = np.linspace(0, 1, 24 * 32).reshape(24, 32)
GREY, DEEP = (RAMP * 255).round().astype("uint8"), (RAMP * 65535).round().astype("uint16")
PHOTO = np.zeros((3, 32, 32), np.float32)


def one_odd(key, usual, odd, kind, **others):
    dataset = having(6, {**others, key: usual}, {2: {key: odd}})
    return dataset, only(examine(dataset), kind)


def after(key, usual, odd, kind, **others):
    """A usual value and the odd one, once mended."""
    dataset, finding = one_odd(key, usual, odd, kind, **others)
    samples = mended(finding, dataset)
    assert examine(samples).ok
    return np.asarray(samples[0][key]), np.asarray(samples[2][key])


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (Image.fromarray(GREY), Image.fromarray(DEEP)),
        (Image.fromarray(GREY).convert("RGB"), Image.fromarray(DEEP)),
        (Image.fromarray(DEEP), Image.fromarray(GREY).convert("RGBA")),
        (GREY, DEEP),
        (DEEP, GREY),
    ],
)
def test_8_and_16_bits_end_on_one_scale(usual, odd):
    same, other = after("image", usual, odd, "dtype" if isinstance(odd, np.ndarray) else "channels")
    assert (same == np.asarray(usual)).all()
    assert np.abs(other.astype(int) - same).max() <= np.iinfo(same.dtype).max / 255


def test_transparent_pixels_do_not_show_the_colour_under_them():
    odd = Image.new("RGBA", (32, 32), (0, 200, 0, 0))
    odd.putpixel((0, 0), (9, 9, 9, 255))
    same, other = after("image", picture(), odd, "channels")
    assert (other[0, 0].tolist(), other[5, 5].tolist()) == ([9] * 3, [255] * 3)
    assert (same == np.asarray(picture())).all()


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_colour_among_grey_is_averaged(dtype):
    colour = np.stack([GREY * 0, GREY * 0 + 240, GREY * 0 + 210], -1).astype(dtype)
    same, other = after("image", GREY[..., None].astype(dtype), colour, "channels")
    assert (same[..., 0] == GREY).all()
    assert (np.unique(other).tolist(), other.dtype) == ([150], dtype)


@pytest.mark.parametrize(
    "odd", [Image.fromarray(classes(values=(0, 2))).convert("P"), classes().astype("uint16") * 300]
)
def test_labels_in_another_mode_keep_their_classes(odd):
    if isinstance(odd, np.ndarray):
        odd = Image.fromarray(odd)
    else:
        odd.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    same, other = after("label", Image.fromarray(classes()), odd, "channels", image=PHOTO)
    assert (same == classes()).all()
    assert (other == np.asarray(odd)).all()


IN_ALPHA = np.dstack([classes() * 0] * 3 + [classes()])
NOISE = np.asarray(picture(mode="CMYK"))[..., [0, 1, 2, 0]]


@pytest.mark.parametrize(
    ("key", "usual", "odd"),
    [
        ("image", Image.fromarray(GREY), Image.fromarray(RAMP.astype("float32"))),
        ("parts", picture(mode="P"), picture(mode="L")),
        ("label", classes(), IN_ALPHA),
        ("image", NOISE, NOISE[..., :3]),
        ("image", NOISE[..., :3], NOISE),
        ("image", np.dstack([GREY] * 3), DEEP),
        ("image", RAMP.astype("float32"), GREY),
        ("label", classes().astype("int64"), classes() / 255),
        ("sound", np.zeros(2000, "float32"), np.zeros(2000, "int16")),
        ("points", np.zeros((2000, 3), "float32"), np.zeros(2000, "float32")),
        ("input_ids", np.ones(2000, int), np.ones((2, 2000), int)),
        ("input_ids", np.ones(20, int), np.ones(21, int)),
    ],
)
def test_no_code_is_printed_where_it_would_spoil_the_values(key, usual, odd):
    others = {"image": PHOTO} if key in ("label", "parts") else {}
    dataset = having(6, {**others, key: usual}, {2: {key: odd}})
    report = examine(dataset)
    assert not report.ok
    assert "def mend" not in str(report)
    assert "dtype=" not in report.loader


@pytest.mark.parametrize(("key", "odd"), [("input_ids", "int32"), ("labels", "uint8"), ("boxes", "float32")])
def test_dtypes_on_one_scale_are_widened(key, odd):
    values = np.array([[1, 2, 30, 20]])
    dataset, finding = one_odd(key, values, values.astype(odd), "dtype")
    assert [(batch[key] == values).all() for batch in batches(finding.fix, dataset)] == [True, True]


def test_an_image_is_not_trimmed_away_from_its_label():
    dataset = [{"image": picture(32 + (at == 2)), "label": classes(32 + (at == 2))} for at in range(6)]
    assert "def mend" not in only(examine(dataset), "off-by-one").fix


def test_only_label_files_are_rewritten(tmp_path):
    photos = [save(np.dstack([GREY] * 3), tmp_path / f"{at}.png") for at in range(4)]
    labels = [classes(24), classes(24), np.dstack([classes(24)] * 3), classes(24)]
    dataset = Made(4, lambda at: {"image": np.dstack([GREY] * 3), "label": labels[at]})
    dataset.files = photos
    assert ".save(" not in only(examine(dataset), "channels").fix
    del dataset.files
    dataset.masks = [save(label, tmp_path / f"{at}_mask.png") for at, label in enumerate(labels)]
    dataset.photos = photos
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    run(only(examine(dataset), "channels").fix)
    assert [file for file in tmp_path.iterdir() if file.read_bytes() != before.get(file)] == [
        dataset.masks[2]
    ]
    with Image.open(dataset.masks[2]) as label:
        assert np.array_equal(label, classes(24))
