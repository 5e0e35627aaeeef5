"""`uncollate` returns the samples or raises, also where the batch's positions are not those of a sample."""

import numpy as np
import pytest

import anybatch as ab


def as_lists(samples):
    return [[np.asarray(value).tolist() for value in sample] for sample in samples]


@pytest.mark.parametrize("real", [None, "real"])
@pytest.mark.parametrize("dropped", range(4))
@pytest.mark.parametrize(
    "layout",
    [
        ab.Pad(fill=0),
        ab.Pad(fill=0, mask="mask"),
        ab.Pad(fill=0, mask="mask", side="left"),
        ab.Pack(offsets="offsets", segments="segments"),
    ],
    ids=repr,
)
def test_a_tuple_comes_back_without_its_dropped_position(layout, dropped, real):
    kept = [[[5], [1.0, 2.0], 3], [[6, 7, 8], [4.0], 9]]
    samples = [(*values[:dropped], "name", *values[dropped:]) for values in kept]
    layouts = {str(dropped): ab.Drop(), "1" if dropped == 0 else "0": layout}
    batch, sizes = ab.Collate(layouts, with_sizes=True, real=real)(samples)
    flags = batch[-1] if real else None
    assert as_lists(ab.uncollate(batch, sizes, layouts=layouts, real=flags)) == kept


def test_a_dropped_position_asks_for_the_layouts():
    collate = ab.Collate({"0": ab.Drop(), "1": ab.Pack(offsets="offsets")}, with_sizes=True)
    with pytest.raises(ab.BatchError, match=r"(?s)Drop\(\) has moved.*layouts=layouts"):
        ab.uncollate(*collate([("a", [5]), ("b", [6, 7])]))


def test_the_flag_at_the_end_of_a_tuple_is_not_taken_for_the_mask():
    collate = ab.Collate({"0": ab.Pad(fill=0, mask="mask")}, with_sizes=True, real="real")
    samples = ab.uncollate(*collate([([5], 1), ([6, 7], 2)]), layouts=collate.layouts)
    assert as_lists(samples) == [[[5], 1, True], [[6, 7], 2, True]]


@pytest.mark.parametrize("key", ["edge_index", "bonds"])
def test_shifted_indices_ask_for_the_layouts(key):
    graphs = [
        {"x": np.ones((3, 2)), key: np.array([[0, 1], [1, 2]])},
        {"x": np.ones((2, 2)), key: np.array([[1], [0]])},
    ]
    collate = ab.Collate({"x": ab.Pack(), key: ab.Pack(axis=1, shift_by="x")}, with_sizes=True)
    batch, sizes = collate(graphs)
    with pytest.raises(ab.BatchError, match=r"(?s)indices into 'x'.*layouts=layouts"):
        ab.uncollate(batch, sizes)
    assert ab.uncollate(batch, sizes, layouts=collate.layouts)[1][key].tolist() == [[1], [0]]


def test_packed_tokens_that_count_upwards_need_no_layouts():
    samples = [{"ids": [0, 1, 2], "labels": [0, 1, 2]}, {"ids": [3, 4], "labels": [3, 4]}]
    batch, sizes = ab.Collate({"*": ab.Pack()}, with_sizes=True)(samples)
    assert ab.uncollate(batch, sizes)[1]["ids"].tolist() == [3, 4]
