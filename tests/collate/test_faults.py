"""Bad samples raise an error that names the field and the samples, and whose fix runs."""

import numpy as np
import pytest

import anybatch as ab
from tests.collate.faults import fault, fixes, mended
from tests.support import need


def under(values):
    return [{"x": value} for value in values]


def test_the_wording_of_an_error():
    labels = [{"label": np.ones((n, n), "int64")} for n in (512, 384)]
    assert fault(labels, match="label") == (
        "Cannot pad 'label': it holds integers, and 0 may be a real class, token or index.\n"
        "  batch item 0: int64 (512, 512)\n"
        "  batch item 1: int64 (384, 384)\n"
        "Give a fill:\n"
        '  Collate({"label": Pad(fill=IGNORE_INDEX)})\n'
        "Or keep each sample's own:\n"
        '  Collate({"label": Keep()})\n'
        "For IGNORE_INDEX, put the class that your loss ignores, its ignore_index."
    )
    assert mended(labels, match="label", IGNORE_INDEX=255)["label"][1, -1, -1] == 255


def test_a_large_batch_shows_a_few_offenders_and_counts_the_rest():
    message = fault([np.ones(n, "int32") for n in range(500)], match="and 496 more")
    assert len(message.splitlines()) < 12


@pytest.mark.parametrize(
    ("usual", "odd"),
    [((3, 32, 32), (1, 32, 32)), ((20, 30, 3), (25, 20, 4)), ((1, 16000), (2, 9000)), ((8000, 1), (9000, 2)),
     ((9, 3, 32, 32), (7, 1, 32, 32))],
)  # fmt: skip
def test_channels_are_never_invented_unless_the_axis_is_declared(usual, odd):
    samples = under([np.ones(usual), np.ones(usual), np.ones(odd)])
    assert "anybatch.doctor" in fault(samples, match="'x'.*as channels do.*batch item 2")
    assert mended(samples, match="channels")["x"].shape[1:] == tuple(map(max, usual, odd))


@pytest.mark.parametrize(("a", "b"), [((1, 4), (3, 4)), ((261, 4), (137, 4)), ((1, 17, 3), (3, 17, 3))])
def test_one_and_three_objects_are_not_channels(a, b):
    assert ab.collate([np.ones(a), np.ones(b)]).shape[1:] == max(a, b)


@pytest.mark.parametrize(("usual", "odd"), [((8, 8), (8, 8, 3)), ((16000,), (2, 16000)), ((), (2,))])
def test_another_rank_is_a_fault(usual, odd):
    samples = under([np.ones(usual), np.ones(odd), np.ones(usual)])
    assert len(mended(samples, match="'x'.*rank differs.*batch item 1.*channel")["x"]) == 3


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (np.uint8([1]), np.int64([300])),
        (np.float16([1]), np.float32([1e6])),
        (np.int64([1]), np.float32([2.5])),
    ],
)
def test_another_dtype_is_a_fault_whose_fix_changes_no_value(first, second):
    batch = mended(under([first, second]), match="'x'.*dtype differs")
    assert batch["x"].tolist() == [first.tolist(), second.tolist()]


@pytest.mark.parametrize(
    ("values", "words"),
    [([2**53 + 1, 0.5], "would round"), ([2**64, 1], "does not fit int64"), ([1, None], "is None"),
     ([1, "a"], "not numeric"), ([[2**64], [1]], "does not fit"), ([np.ones(2), "a"], "not numeric"),
     ([{"a": 1}, 2], "type differs"), ([np.ma.masked_array([1.0], [True])] * 2, "masks would be lost"),
     ([np.float32(1), np.int8(2)], "mixes")],
)  # fmt: skip
def test_values_that_would_change_are_refused_and_can_be_kept(values, words):
    kept = mended(under(values), match=f"'x'.*{words}")["x"]
    assert all(a is b for a, b in zip(kept, values, strict=True))


@pytest.mark.parametrize(("dtype", "fill"), [("uint8", -1), ("uint8", 127.5), ("float16", 1e6), ("bool", 2)])
def test_a_fill_must_fit_the_dtype(dtype, fill):
    samples = under([np.ones(1, dtype), np.ones(2, dtype)])
    assert mended(samples, ab.Collate(fill=fill), match="does not fit", X_FILL=0)["x"].dtype == dtype
    widened = mended(samples, ab.Collate({"x": ab.Pad(fill=fill)}), match="does not fit")
    assert widened["x"].tolist() == [[1, fill], [1, 1]]


@pytest.mark.parametrize(("value", "dtype"), [([300], "uint8"), ([1.5], "int64"), ([1e6], "float16")])
@pytest.mark.parametrize("form", [list, np.array])
def test_a_conversion_that_changes_a_value_is_refused(value, dtype, form):
    fault(under([form(value)]), ab.Collate({"x": ab.Pad(dtype=dtype)}), match=f"does not fit {dtype}")


@pytest.mark.parametrize("absent", [{}, {"boxes": None}, {"boxes": np.array([])}])
def test_absent_boxes_ask_for_their_empty_shape(absent):
    samples = [{"id": 1, **absent}, {"id": 2, "boxes": np.ones((2, 4))}]
    assert mended(samples, match=r"'boxes'.*batch item 0.*empty=\(0, 4\)")["boxes"].shape == (2, 2, 4)


def test_tuples_of_different_lengths_are_not_cut_to_the_shortest():
    samples = under([(1, 2), (3,)])
    kept, padded = (fix(samples)["x"] for fix in fixes(fault(samples, match="length differs"), X_FILL=-1))
    assert kept == [(1, 2), (3,)]
    assert padded.tolist() == [[1, 2], [3, -1]]


def test_images_of_different_modes_are_named():
    image = need("PIL.Image")
    samples = under([image.new(mode, (9, 9)) for mode in ("RGB", "RGB", "CMYK")])
    fault(samples, match=r'batch item 2: PIL image in mode CMYK.*convert\("RGB"\)')


def test_two_libraries_in_one_field_are_a_fault():
    fault(under([np.ones(2, "float32"), need("torch").ones(2)]), match="'x'.*different libraries")


def test_a_cyclic_sample_is_refused():
    sample = {"x": 1, "loop": {}}
    sample["loop"]["back"] = sample
    assert list(mended([sample], match="contains itself.*'loop'")) == ["x"]


def test_a_sample_that_doubles_at_every_level_is_refused_at_once():
    node = {}
    node["left"] = node["right"] = node
    fault([{"tree": node}], match="contains itself")
    twice = []
    twice += [twice, twice]
    fault(under([twice]), ab.Collate({"x": ab.Pad()}), match="contains itself")


def test_an_absurdly_deep_sample_is_refused():
    node = 1
    for _ in range(5000):
        node = {"in": node}
    fault([node], match="more than 32 levels")


def test_a_batch_beyond_memory_names_its_cause_before_allocating():
    huge = np.broadcast_to(np.float32(1), (3, 10**6, 10**6))
    samples = under([np.ones((3, 9, 9), "float32")] * 3 + [huge])
    message = fault(samples, match=r"would take .* GB.*batch item 3: float32 \(3, 1000000, 1000000\)")
    assert "batch item 0" not in message
    assert fixes(message)[0](samples)["x"][3] is huge


def test_a_tall_and_a_wide_sample_are_both_named():
    samples = [np.ones((1, 1)), np.ones((10**6, 5)), np.ones((5, 10**6))]
    fault(samples, match="would take.*batch item 1.*batch item 2")


@pytest.mark.parametrize(
    "odd",
    [{"x": np.ones((1, 20, 9))}, {"x": np.ones((20, 9))}, {"x": np.ones((3, 20, 9), "uint8")}, {}, {"x": "a"},
     {"x": {"a": 1}}],
)  # fmt: skip
def test_the_odd_sample_is_named_first_though_every_size_differs(odd):
    samples = under([np.ones((3, 10 + n, 9)) for n in range(16)])
    samples[9] = odd
    assert fault(samples, match="'x'").splitlines()[1].startswith("  batch item 9:")


def test_a_number_under_a_wildcard_with_axes_is_told_its_layout():
    collate = ab.Collate({"*": ab.Pad(fill=0, axes=0, multiple_of=8)})
    assert mended([{"label": 1}, {"label": 2}], collate, match="Stack")["label"].tolist() == [1, 2]


def test_metadata_whose_arrays_differ_by_source_is_offered_to_be_kept():
    samples = [{"meta": {"spacing": np.ones(2)}}, {"meta": {"dose": 1.0}}]
    assert fixes(fault(samples, match="lack it"))[-1](samples)["meta"] == [s["meta"] for s in samples]
