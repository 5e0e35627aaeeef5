"""Masked reductions, and cropping a model's output."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anybatch as ab
from tests.support import need

torch = need("torch")

SHAPES = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=4)


@pytest.mark.parametrize("name", ["sum", "mean", "var", "max"])
@given(shapes=SHAPES, framework=st.sampled_from(["numpy", "torch"]))
def test_a_masked_reduction_equals_that_of_each_sample(name, shapes, framework):
    arrays = [np.random.default_rng(at).normal(-3, size=(2, *shape)) for at, shape in enumerate(shapes)]
    collate = ab.Collate({"": ab.Pad(axes=(1, 2), fill=np.nan, mask="mask")}, framework=framework)
    found = getattr(ab.masked, name)(*collate(arrays), axis=(2, 3))
    expected = [getattr(array, name)((1, 2)) if array.size else [0, 0] for array in arrays]
    np.testing.assert_allclose(found, expected, atol=1e-12)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=4))
def test_masked_softmax_equals_that_of_each_sample(lengths):
    scores = [torch.arange(float(n)) * 200 for n in lengths]
    weights = ab.masked.softmax(*ab.Collate({"": ab.Pad(fill=np.inf, mask="mask")})(scores))
    for row, own in zip(weights, scores):
        torch.testing.assert_close(row, torch.cat([own.softmax(0), torch.zeros(len(row) - len(own))]))


@pytest.mark.parametrize("name", ["sum", "mean", "var", "max", "softmax"])
def test_nan_in_the_padding_and_empty_samples_reach_no_gradient(name):
    batch = torch.tensor([[1.0, 3.0, np.nan], [np.nan] * 3], requires_grad=True)
    mask = ~batch.isnan()
    (getattr(ab.masked, name)(batch, mask) ** 2).sum().backward()
    assert batch.grad.isfinite().all()
    assert batch.grad[mask].any()
    assert not batch.grad[~mask].any()


def test_a_half_precision_mean_does_not_overflow():
    mean = ab.masked.mean(torch.full((1, 100_000), 100.0).half(), torch.ones(1, 100_000, dtype=torch.int64))
    assert (mean.item(), mean.dtype) == (100, torch.float16)


def test_a_mask_that_fits_no_axes_is_refused():
    with pytest.raises(ValueError, match="fits neither"):
        ab.masked.mean(np.ones((2, 3, 4)), np.ones((2, 3), bool), axis=2)


def test_feature_maps_are_cropped_to_what_each_sample_alone_would_give():
    images = [torch.rand(3, *size) for size in ((17, 30), (32, 9))]
    batch, sizes = ab.Collate(with_sizes=True)(images)
    model = torch.nn.Conv2d(3, 5, 3, stride=4, padding=1)
    features = ab.uncollate({"map": model(batch), "score": torch.arange(2)}, sizes[""], stride=4)
    for at, image in enumerate(images):
        torch.testing.assert_close(features[at]["map"], model(image))
        assert features[at]["score"] == at
    mask = ab.mask(sizes[""], like=model(batch), axes=(-2, -1), stride=4)
    assert mask.sum((1, 2)).tolist() == [5 * 8, 8 * 3]


def test_an_output_whose_axes_are_in_doubt_is_not_guessed():
    with pytest.raises(ab.BatchError, match="Name them"):
        ab.uncollate(np.ones((2, 5, 5)), np.array([3, 5]))


@pytest.mark.parametrize(
    ("rows", "mask"),
    [([[1.0], [2.0, 3.0, 4.0]], None), ([[1.0], [5.0], [2.0, 3.0]], None), ([[1.0], [2.0, 3.0]], "mask")],
)
def test_left_padding_is_not_cropped_from_the_right_unnoticed(rows, mask):
    collate = ab.Collate({"x": ab.Pad(side="left", mask=mask)}, with_sizes=True)
    batch, sizes = collate([{"x": row} for row in rows])
    assert [sample["x"].tolist() for sample in ab.uncollate(batch, sizes)] == rows
    with pytest.raises(ab.BatchError, match="layouts=layouts"):
        ab.uncollate(batch, {"x": sizes["x"]})


def test_sizes_describe_masks_and_left_padding():
    layouts = {"x": ab.Pad(axes=(2, 1), multiple_of=4, side="left", mask="mask")}
    _, sizes = ab.Collate(layouts, with_sizes=True)([{"x": np.ones((3, 1, 5))}, {"x": np.ones((3, 4, 2))}])
    assert {key: table.tolist() for key, table in sizes.items()} == {
        "x": [[3, 1, 5], [3, 4, 2]],
        "x.left_padding": [[0, 3, 3], [0, 0, 6]],
        "mask": [[1, 5], [4, 2]],
        "mask.left_padding": [[3, 3], [0, 6]],
    }


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("path", "wrap", "place"),
    [
        ("", lambda x: x, 1),
        ("0", lambda x: (x, 7), 2),
        ("*", lambda x: (x,), 1),
        ("x", lambda x: {"x": x}, "mask"),
        ("*", lambda x: {"x": x}, "mask"),
    ],
)
def test_a_mask_has_sizes_at_its_place_and_is_left_out_given_the_layouts(path, wrap, place, side):
    samples, layouts = [wrap(np.ones(n)) for n in (1, 3)], {path: ab.Pad(mask="mask", side=side)}
    batch, sizes = ab.Collate(layouts, with_sizes=True)(samples)
    assert sizes[str(place)].tolist() == batch[place].sum(1, keepdims=True).tolist()
    np.testing.assert_equal(ab.uncollate(batch, sizes, layouts=layouts), samples)
    if path:
        assert [one[place].tolist() for one in ab.uncollate(batch, sizes)] == [[True], [True] * 3]


def test_packed_rows_are_not_taken_for_as_many_samples():
    layouts = {"x": ab.Pack(length=4, rows=2)}
    batch, sizes = ab.Collate(layouts, with_sizes=True)([{"x": [1.0, 2.0]}, {"x": [0.0]}])
    assert sizes["x.packed_row"].tolist() == [[0], [0]]
    with pytest.raises(ab.BatchError, match="layouts=layouts"):
        ab.uncollate(batch, sizes)


def test_a_field_that_drop_moved_keeps_its_path_and_its_table():
    layouts = {"0": ab.Pad(mask="mask"), "1": ab.Drop(), "2": ab.Pad()}
    _, sizes = ab.Collate(layouts, with_sizes=True)([([1.0] * n, "name", [2.0] * (3 - n)) for n in (1, 2)])
    assert (sizes["2"].tolist(), sizes["2.dropped_before"].tolist()) == ([[2], [1]], [[1], [1]])


@given(SHAPES, st.sampled_from([0, 7, "edge", np.nan, (1, 2, 3)]))
def test_right_padding_is_cropped_without_the_layouts(shapes, fill):
    arrays = [np.random.default_rng(at).normal(size=(3, *shape)) for at, shape in enumerate(shapes)]
    collate = ab.Collate({"x": ab.Pad(axes=(1, 2), fill=fill, mask="mask")}, with_sizes=True)
    returned = ab.uncollate(*collate([{"x": array} for array in arrays]))
    assert [sample["x"].tolist() for sample in returned] == [array.tolist() for array in arrays]


@pytest.mark.parametrize("layout", [ab.Pack(), ab.Pack(length=8)])
@pytest.mark.parametrize("lengths", [(3, 1, 2), (0, 2)])
def test_the_output_of_a_packed_field_is_split_into_its_samples(layout, lengths):
    samples = [torch.rand(n, 4) for n in lengths]
    packed, sizes = ab.Collate({"": layout}, with_sizes=True)(samples)
    parts = ab.uncollate({"score": packed.sum(1)}, sizes[""], layouts={"": layout})
    assert all(torch.allclose(p["score"], s.sum(1)) for p, s in zip(parts, samples, strict=True))


def test_a_packed_output_is_told_its_layout_and_must_add_up():
    with pytest.raises(ab.BatchError, match=r'layouts=\{"": Pack\(\)\}'):
        ab.uncollate(np.ones((5, 7)), np.array([[2], [3]]))
    with pytest.raises(ab.BatchError, match="add up to 5"):
        ab.uncollate(np.ones((6, 7)), np.array([[2], [3]]), layouts={"": ab.Pack()})


def test_each_sequence_of_packed_rows_has_its_own_mean():
    samples = [{"x": torch.rand(n)} for n in (3, 4, 2, 5)]
    batch = ab.Collate({"x": ab.Pack(length=8, rows=2, segments="segments")})(samples)
    means = ab.masked.mean(batch["x"].expand(4, -1, -1), batch["segments"] == torch.arange(4)[:, None, None])
    assert torch.allclose(means, torch.stack([sample["x"].mean() for sample in samples]))


def test_a_window_that_leaves_a_query_no_key_gives_finite_gradients():
    at, scores = torch.arange(4), torch.rand(1, 4, 4, requires_grad=True)
    allowed = (at[:, None] >= at) & (at[:, None] - at < 2) & (at < 2)
    weights = ab.masked.softmax(scores, allowed[None], axis=-1)
    weights.square().sum().backward()
    assert weights[0, 3].tolist() == [0] * 4
    assert scores.grad.isfinite().all()
