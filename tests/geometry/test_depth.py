"""Images and label maps of more than 8 bits keep their values."""

import numpy as np
import pytest

from anybatch import BatchError
from anybatch.geometry import Resize, restore
from tests.support import need

torch = need("torch")
Image = need("PIL.Image")

MODES = {"I;16": "<u2", "I;16L": "<u2", "I;16B": ">u2", "I;16N": "=u2", "I": "=i4"}
FORMS = [*MODES, ">u2", "<i2", ">i4", "uint32", "torch.uint16", "torch.int16", "torch.int32", "torch.uint32"]
OPTIONS = [
    {"short": short, "interpolation": interpolation, "antialias": antialias}
    for short in (11, 37)
    for interpolation in ("bilinear", "bicubic")
    for antialias in (None, False)
]


def dtype_of(form):
    return np.dtype(MODES.get(form, form.removeprefix("torch.")))


def make(form, values):
    values = values.astype(dtype_of(form))
    if form in MODES:
        return Image.frombytes(form, values.shape[::-1], values.tobytes())
    return torch.from_numpy(values) if form.startswith("torch.") else values


def kind(image):
    return image.mode if isinstance(image, Image.Image) else image.dtype


@pytest.mark.parametrize("form", FORMS)
def test_the_whole_range_is_interpolated_as_floats_are_and_overshoot_is_clipped(form):
    limits = np.iinfo(dtype_of(form))
    values = np.random.default_rng(0).choice([limits.min, limits.max, 300, limits.max // 3], (24, 32))
    image = make(form, values)
    floats = torch.from_numpy(values).double() if form.startswith("torch.") else values.astype(np.float32)
    for options in OPTIONS:
        resize = Resize(image="", **options)
        resized, expected = resize(image), np.asarray(resize(floats), np.float64)
        assert kind(resized) == kind(image)
        error = np.abs(np.asarray(resized) - expected.clip(limits.min, limits.max)).max()
        assert error <= 0.5 + 4e-6 * (limits.max - limits.min), options


@pytest.mark.parametrize("form", ["I", ">i4", "int64", "torch.int32"])
def test_integers_that_float32_would_round_are_kept(form):
    values = 2**30 + np.arange(24 * 32).reshape(24, 32)
    assert np.array_equal(Resize(image="", short=24)(make(form, values)), values)
    for options in OPTIONS:
        resized = Resize(image="", **options)(make(form, np.full((24, 32), 2**30 + 1)))
        assert np.unique(resized).tolist() == [2**30 + 1]


@pytest.mark.parametrize("native", [np.asarray, torch.from_numpy])
def test_the_largest_int64_does_not_wrap_around(native):
    resized = Resize(image="", short=9, interpolation="bicubic")(native(np.full((4, 4), 2**63 - 1)))
    assert np.asarray(resized).min() > 2**62


@pytest.mark.parametrize("form", FORMS)
def test_large_ids_and_fills_survive_the_canvas_and_the_way_back(form):
    ids = np.random.default_rng(0).choice([0, 255, 257, 2049, 32_765], (8, 12))
    resize = Resize(canvas=(36, 36), masks="label", fill=1000, mask_fill=32_767, record="geometry")
    out = resize({"image": make(form, ids), "label": make(form, ids)})
    expected = np.pad(ids.repeat(3, 0).repeat(3, 1), ((6, 6), (0, 0)), constant_values=32_767)
    assert np.array_equal(out["label"], expected)
    assert np.unique(np.asarray(out["image"])[:6]).tolist() == [1000]
    back = restore(out["geometry"], masks=out["label"])["masks"]
    assert np.array_equal(back, ids)
    assert kind(back) == kind(make(form, ids))


@pytest.mark.parametrize("mode", ["P", "PA"])
def test_an_image_with_a_palette_gets_no_new_colours(mode):
    indices = np.random.default_rng(0).choice(np.uint8([0, 200]), (24, 32))
    image = Image.fromarray(indices).convert("P")
    image.putpalette([255, 0, 0] + [0, 255, 0] * 199 + [0, 0, 255])
    for options in OPTIONS:
        resized = Resize(image="", **options)(image.convert(mode))
        assert {colour for _, colour in resized.convert("RGB").getcolors()} == {(255, 0, 0), (0, 0, 255)}


def test_a_fill_beyond_float16_is_refused():
    with pytest.raises(BatchError, match="does not fit its float16"):
        Resize(image="", canvas=(9, 9), fill=65_535)(np.zeros((4, 6), np.float16))
