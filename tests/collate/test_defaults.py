"""What is padded with no option, and what is refused, beyond the suite that every framework runs."""

import gc
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anybatch as ab
from tests.collate.faults import fault, mended
from tests.support import need

LARGE = 2**53 + 1


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


@pytest.mark.parametrize("layouts", [{"image": ab.Keep()}, {"image": ab.Pad(fill=0)}, {"image": ab.Pack()}])
def test_boxes_are_not_the_main_input_whatever_is_done_with_the_image(layouts):
    samples = [{"image": ones(9, 9, 3, dtype="uint8"), "rows": ones(n, 5)} for n in (1, 2)]
    fault(samples, ab.Collate(layouts), match="'rows'")


def test_kept_frames_outweigh_their_boxes():
    fault([{"frames": [ones(9, 9)] * 2, "rows": ones(n, 5)} for n in (1, 20)], match="'rows'")


def test_of_two_equal_fields_the_one_named_as_a_target_is_asked_about_in_any_order():
    samples = [{"mask": ones(n, 9), "x": ones(n, 9)} for n in (8, 9)]
    fault(samples, ab.Collate({"x": ab.Pad()}), match="'mask'")
    assert ab.Collate({"mask": ab.Pad(fill=-1)})(samples)["x"].shape == (2, 9, 9)


def test_every_typed_image_has_a_default():
    image = need("PIL.Image")
    batch = ab.collate([{side: image.new("RGB", (n, 9)) for side in ("left", "right")} for n in (8, 9)])
    assert batch["left"].shape == batch["right"].shape == (2, 9, 9, 3)


@pytest.mark.parametrize("options", [{"max_shapes": 1}, {"bucket": True, "multiple_of": 8}])
def test_a_layout_that_the_loader_adds_is_no_choice_of_the_user(options):
    need("torch")
    from anybatch.torch import DataLoader

    samples = [{"image": ones(3, 9 + n, 9), "depth": ones(9 + n, 9)} for n in range(4)]
    with pytest.raises(ab.BatchError, match="'depth'") as caught:
        list(DataLoader(samples, batch_size=2, **options))
    assert "shapes=" not in str(caught.value)
    assert "multiple_of" not in str(caught.value)


def test_a_loader_knows_a_misfit_label_in_a_batch_of_its_own():
    need("torch")
    from anybatch.torch import DataLoader

    samples = [
        {"image": ones(3, 9 + n, 20), "label": ones(9 + n, 20 - (n == 5), dtype="int64")} for n in range(16)
    ]
    layouts = {name: ab.Pad(fill=0, axes=(-2, -1), multiple_of=32) for name in ("image", "label")}
    with pytest.raises(ab.BatchError, match="dataset index 5"):
        list(DataLoader(samples, batch_size=1, layouts=layouts))


def test_a_loader_knows_labels_that_keep_their_own_size():
    need("torch")
    from anybatch.torch import DataLoader

    samples = [{"image": ones(3, 16, 16), "label": ones(16 + n, 16, dtype="int64")} for n in range(16)]
    assert len(list(DataLoader(samples, batch_size=2, fill=0))) == 8


def test_one_odd_sample_among_those_probed_does_not_excuse_the_rest():
    need("torch")
    from anybatch.torch import DataLoader

    samples = [ones(3, 9 + n, 20) for n in range(8)]
    samples[3] = ones(12, 20, 3)
    with pytest.raises(ab.BatchError, match=r"(?s)another order.*dataset index 3"):
        list(DataLoader(samples, batch_size=4))


def test_a_volume_of_another_depth_than_its_label_is_refused():
    samples = [{"image": ones(1, n, 9, 9), "label": ones(1, n - (n == 11), 9, 9)} for n in (9, 10, 11)]
    fault(samples, ab.Collate(fill=0), match="'label'.*batch item 2")


def test_two_photographs_need_not_have_one_size():
    samples = [(ones(3, 9, n), ones(3, 9, 12)) for n in (12, 12, 10)]
    assert ab.Collate(fill=0)(samples)[1].shape == (3, 3, 9, 12)


def test_one_and_three_masks_are_a_count():
    assert (
        ab.Collate(fill=0)([{"masks": ones(n, 9, 9, dtype="uint8")} for n in (1, 3)])["masks"].shape[1] == 3
    )


@given(st.lists(st.tuples(st.integers(5, 200), st.integers(5, 200)), min_size=1, max_size=5), st.booleans())
def test_sound_images_and_labels_of_any_size_are_never_refused(sizes, channels_last):
    samples = []
    for height, width in sizes:
        image = ones(height, width, 3) if channels_last else ones(3, height, width)
        samples.append({"image": image, "label": ones(height, width, dtype="uint8")})
    batch = ab.Collate({"label": ab.Pad(fill=255)})(samples)
    assert (batch["label"] == 1).sum() == sum(height * width for height, width in sizes)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([LARGE, np.float64(0.5)], None),
        ([2**24 + 1, np.float32(0.5)], None),
        ([[2**24 + 1, 0.5], np.float32([0.5])], None),
        ([[LARGE, np.float64(0.5)], [1.5]], None),
        ([[LARGE], np.array([0.5])], None),
        ([np.int64([2**63 - 1])], "float64"),
        ([np.uint64([2**64 - 1])], "float64"),
        ([[2**24 + 1, 0.5]], "float32"),
        ([2**24 + 1, 0.5], "float32"),
        ([np.int16([257])], "bfloat16"),
    ],
    ids=str,
)
def test_no_integer_is_rounded(values, dtype):
    layouts = {"x": ab.Pad(dtype=dtype)} if dtype else None
    fault([{"x": value} for value in values], ab.Collate(layouts), match="'x'.*(round|does not fit)")


def test_floats_may_round_and_so_may_a_whole_fill():
    samples = [{"x": [16777217.0, 0.1]}, {"x": [3]}]
    batch = ab.Collate({"x": ab.Pad(dtype="float32", fill=-(10**9) - 1)})(samples)
    assert batch["x"].tolist() == np.float32([[2**24, 0.1], [3, -1e9]]).tolist()


def test_no_dtype_is_offered_that_would_round():
    samples = [{"x": np.int64([LARGE])}, {"x": np.float64([0.5])}]
    assert mended(samples, match="No one dtype")["x"][0].tolist() == [LARGE]


@pytest.mark.parametrize("layout", [ab.Keep(), ab.Drop()])
@pytest.mark.parametrize("path", ["flip", "meta.flip"])
def test_a_kept_or_dropped_key_may_be_missing_from_a_whole_batch(layout, path):
    collate = ab.Collate({path: layout})
    with_it = collate([{"x": 1}, {"x": 2, **({"flip": "h"} if path == "flip" else {"meta": {"flip": "h"}})}])
    without = collate([{"x": 1}, {"x": 2}])
    assert list(with_it) == list(without)
    found = [batch.get("meta", batch).get("flip") for batch in (with_it, without)]
    assert found == ([[None, "h"], [None, None]] if layout == ab.Keep() else [None, None])


def test_a_mistyped_key_that_is_kept_is_pointed_out():
    with pytest.warns(ab.BatchWarning, match="Did you mean 'boxes'"):
        ab.Collate({"boxs": ab.Keep()})([{"boxes": ones(1, 4)}])


def test_samples_are_freed_with_no_help_from_the_cycle_collector():
    samples = [{"image": ones(3, 9, n), "rows": ones(n, 4)} for n in (8, 9)]
    alive = weakref.ref(samples[0]["image"])
    gc.disable()
    try:
        ab.Collate({"rows": ab.Pad(mask="real")})(samples)
        del samples
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("wrap", [lambda x, y: (x, {"masks": y}), lambda x, y: {"input": x, "masks": y}])
def test_masks_that_outweigh_an_unnamed_image_are_no_main_input(wrap):
    fault([wrap(ones(3, 9, 9), ones(n, 9, 9)) for n in (5, 6)], match="masks'")


def test_a_stack_beside_a_typed_image_is_no_main_input():
    image = need("PIL.Image").new("RGB", (9, 9))
    fault([(image, ones(n, 9, 9)) for n in (5, 6)], match="'1'")


@pytest.mark.parametrize("key", ["clip_image", "video_frame"])
def test_a_key_that_only_mentions_a_clip_does_not_excuse_a_grey_image(key):
    fault([{key: ones(channels, 9, 9)} for channels in (3, 1)], match="as channels do")


def test_masks_with_their_objects_on_the_last_axis_fit_their_image():
    samples = [{"image": ones(20, 9 + n, 3), "masks": ones(20, 9 + n, n, dtype="bool")} for n in (2, 6)]
    assert ab.Collate(fill=0)(samples)["masks"].shape == (2, 20, 15, 6)
    samples[1]["masks"] = ones(20, 14, 6, dtype="bool")
    fault(samples, ab.Collate(fill=0), match="not that of 'image'")


def test_two_sequences_of_features_need_not_have_one_length():
    samples = [{"source": ones(9, 16), "target": ones(n, 16)} for n in (9, 12)]
    assert ab.Collate(fill=0)(samples)["target"].shape == (2, 12, 16)


def test_a_list_with_a_gap_does_not_turn_a_loaders_tensor_into_a_list():
    need("torch")
    from anybatch.torch import DataLoader

    samples = [{"x": [1.0, None] if at == 5 else [1.0, 2.0]} for at in range(64)]
    with pytest.raises(ab.BatchError, match="'x'"):
        list(DataLoader(samples, batch_size=4))
