"""The options of `Pad`, `Pack`, `Stack` and `Nested`."""

import numpy as np
import pytest

import anybatch as ab
from tests.collate.faults import fault, fixes, mended
from tests.support import need


def under(key, values):
    return [{key: value} for value in values]


def plain(batch):
    return {key: value.tolist() for key, value in batch.items()}


def test_each_axis_is_rounded_on_its_own():
    collate = ab.Collate({"x": ab.Pad(axes=(-2, -1), multiple_of=(8, 32), mask="mask")})
    batch = collate(under("x", [np.ones((3, 9, 20)), np.ones((3, 5, 33))]))
    assert (batch["x"].shape, batch["mask"].shape) == ((2, 3, 16, 64), (2, 16, 64))
    assert batch["mask"].sum((1, 2)).tolist() == [180, 165]


def test_the_smallest_static_shape_that_fits_is_taken():
    collate = ab.Collate({"": ab.Pad(axes=(0, 1), shapes=[(8, 8), (2, 6), (6, 2)])})
    assert [collate([np.ones(shape)]).shape[1:] for shape in ((1, 5), (5, 2), (3, 3))] == [
        (2, 6),
        (6, 2),
        (8, 8),
    ]
    assert mended([np.ones((1, 1)), np.ones((9, 1))], collate, match="larger.*batch item 1").shape == (
        2,
        9,
        1,
    )


@pytest.mark.parametrize("axis", [0, 2])
def test_a_fill_may_give_one_number_a_channel(axis):
    images = [np.moveaxis(np.zeros((3, n, n), "uint8"), 0, axis) for n in (9, 10)]
    batch = ab.Collate({"": ab.Pad(fill=(1, 2, 3))})(images)
    assert np.moveaxis(batch[0], axis, 0)[:, -1, -1].tolist() == [1, 2, 3]


def test_positions_follow_from_the_mask_of_left_padding():
    batch = ab.Collate({"x": ab.Pad(fill=0, side="left", mask="mask")})(under("x", [[7], [8, 9]]))
    assert (batch["mask"].cumsum(1) - 1)[batch["mask"]].tolist() == [0, 0, 1]
    assert batch["x"].tolist() == [[0, 7], [8, 9]]


def test_each_field_has_its_own_fill_and_length():
    samples = [{"ids": [1, 2, 3], "labels": [4]}, {"ids": [5], "labels": [6, 7]}]
    batch = ab.Collate({"labels": ab.Pad(fill=-100)}, fill=0)(samples)
    assert plain(batch) == {"ids": [[1, 2, 3], [5, 0, 0]], "labels": [[4, -100], [6, 7]]}


@pytest.mark.parametrize("absent", [{}, {"boxes": None}, {"boxes": []}, {"boxes": np.array([])}])
@pytest.mark.parametrize(("layout", "shape"), [(ab.Pad, (2, 2, 4)), (ab.Pack, (2, 4))])
def test_empty_stands_in_for_every_way_to_have_no_boxes(absent, layout, shape):
    collate = ab.Collate({"boxes": layout(empty=(0, 4), dtype="float32")})
    boxes = collate([{"id": 0, **absent}, {"id": 1, "boxes": np.ones((2, 4), "float32")}])["boxes"]
    assert (boxes.shape, boxes.dtype, boxes.sum()) == (shape, "float32", 8)
    nothing = collate([{"id": 0, **absent}] * 2)["boxes"]
    assert (nothing.shape[-2:], nothing.dtype) == ((0, 4), "float32")


def test_pack_gives_offsets_positions_and_segments():
    collate = ab.Collate({"x": ab.Pack(offsets="o", positions="p", segments="s")})
    batch = collate(under("x", [[5, 6], [], [7, 8, 9]]))
    assert plain(batch) == {
        "x": [5, 6, 7, 8, 9],
        "o": [0, 2, 2, 5],
        "p": [0, 1, 0, 1, 2],
        "s": [0, 0, 2, 2, 2],
    }
    assert batch["o"].dtype == "int32"


def test_pack_can_fix_the_total_and_the_offsets():
    layout = ab.Pack(offsets="o", segments="s", length=(4, 8), fill=0, max_samples=4)
    assert plain(ab.Collate({"x": layout})(under("x", [[5, 6], [7]]))) == {
        "x": [5, 6, 7, 0],
        "o": [0, 2, 3, 3, 3],
        "s": [0, 0, 1, -1],
    }


def test_pack_cuts_a_sample_only_when_told_to():
    collate = ab.Collate({"x": ab.Pack(length=3, fill=0)})
    assert mended(under("x", [[1, 2, 3, 4]]), collate, match="longer than 3")["x"].tolist() == [1, 2, 3]


def test_rows_round_trip():
    layouts = {"x": ab.Pack(length=4, rows=3, fill=0, segments="s")}
    tokens = [[1, 2], [3], [4, 5], [6, 7]]
    batch, sizes = ab.Collate(layouts, with_sizes=True)(under("x", tokens))
    assert batch["s"].tolist() == [[0, 0, 1, -1], [2, 2, 3, 3], [-1] * 4]
    assert [sample["x"].tolist() for sample in ab.uncollate(batch, sizes, layouts=layouts)] == tokens


def test_edges_are_shifted_by_their_graphs_nodes_and_back():
    graphs = [
        {"nodes": np.ones((3, 2)), "edges": np.array([[0, 1], [1, 2]])},
        {"nodes": np.ones((1, 2)), "edges": np.zeros((2, 0), int)},
        {"nodes": np.ones((2, 2)), "edges": np.array([[1], [0]])},
    ]
    layouts = {"nodes": ab.Pack(segments="graph"), "edges": ab.Pack(axis=1, shift_by="nodes")}
    batch, sizes = ab.Collate(layouts, with_sizes=True)(graphs)
    assert batch["edges"].tolist() == [[0, 1, 5], [1, 2, 4]]
    returned = ab.uncollate(batch, sizes, layouts=layouts)
    assert [graph["edges"].tolist() for graph in returned] == [graph["edges"].tolist() for graph in graphs]
    graphs[0]["edges"] = np.array([[0], [3]])
    fault(graphs, ab.Collate(layouts), match="outside its own.*batch item 0")


def test_pack_names_the_axis_that_varies():
    samples = [np.ones((2, 3)), np.ones((2, 5))]
    assert mended(samples, ab.Collate({"": ab.Pack()}), match="other axes").shape == (2, 8)


def test_stack_refuses_other_shapes():
    collate = ab.Collate({"": ab.Stack()})
    assert mended([np.ones((2, 60)), np.ones((2, 61))], collate, match=r"axis 1.*\(2, 61\)").shape == (
        2,
        2,
        61,
    )


@pytest.mark.parametrize("lengths", [(2, 5), (4, 4)], ids=["ragged", "happens to be uniform"])
def test_nested_keeps_the_declared_axis_ragged(lengths):
    torch = need("torch")
    clips = [torch.rand(3, length, 2) for length in lengths]
    batch, sizes = ab.Collate({"": ab.Nested(axis=1)}, with_sizes=True)(clips)
    assert [isinstance(n, int) for n in batch.shape] == [True, True, False, True]
    assert all(map(torch.equal, ab.uncollate(batch, sizes), clips))


def test_an_added_key_never_replaces_a_field():
    fault([{"x": [1.0], "mask": 1}], ab.Collate({"x": ab.Pad(mask="mask")}), match="already a key")


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: ab.Pad(multiple_of=32), "need the axes"),
        (lambda: ab.Pad(axes=0, multiple_of=0), "at least 1"),
        (lambda: ab.Pad(side="top"), "right"),
        (lambda: ab.Pad(fill="zero"), "edge"),
        (lambda: ab.Pad(mask=True), "key to store"),
        (lambda: ab.Pad(empty=(1, 4)), "no elements"),
        (lambda: ab.Pad(dtype="text"), "numeric dtype"),
        (lambda: ab.Pack(offsets="a", segments="a"), "one name twice"),
        (lambda: ab.Pack(rows=2), "one length"),
        (lambda: ab.Collate({"x": ab.Pad}), r"Pad\(\)"),
        (lambda: ab.Collate([{"x": 1}]), "takes an instance"),
        (lambda: ab.Collate(framework="pytorch"), "must be one of"),
    ],
)
def test_options_are_checked_at_once(build, words):
    with pytest.raises((TypeError, ValueError), match=words):
        build()


@pytest.mark.parametrize("form", ["numpy", "torch", "PIL.Image"])
@pytest.mark.parametrize("last", [(9, 8), (8, 10)])
def test_a_list_of_frames_is_padded_as_a_clip(form, last):
    convert = getattr(need(form), {"numpy": "asarray", "torch": "from_numpy"}.get(form, "fromarray"))
    shapes = [[(8, 9)] * 5, [(9, 8), last]]
    clips = [[convert(np.full((*shape, 3), 7, "uint8")) for shape in clip] for clip in shapes]
    batch = ab.Collate({"x": ab.Pad(fill=None if form == "PIL.Image" else 0, mask="real")})(under("x", clips))
    assert type(batch["x"]).__module__ == ("torch" if form == "torch" else "numpy")
    assert batch["x"].shape == (2, 5, 9, max(9, last[1]), 3)
    assert (np.asarray(batch["x"]) == 7 * np.asarray(batch["real"])).all()
    assert batch["real"].sum() == 3 * (6 * 72 + last[0] * last[1])


def test_a_grey_frame_among_colour_ones_is_named():
    image = need("PIL.Image")
    clips = [[image.new(mode, (9, 9)) for mode in ("RGB", last)] for last in ("RGB", "RGB", "L")]
    fault(under("x", clips), ab.Collate({"x": ab.Pad()}), match="batch item 2: PIL images in mode L and RGB")


def test_a_mask_that_would_not_line_up_with_left_padding_is_refused():
    samples = [{"ids": [4] * n, "attention_mask": [1] * n} for n in (1, 2)]
    batch = mended(samples, ab.Collate({"ids": ab.Pad(side="left")}, fill=0), match="would not line up")
    assert batch["ids"].tolist() == [[0, 4], [4, 4]]
    assert batch["attention_mask"].tolist() == [[0, 1], [1, 1]]


def test_a_mask_may_replace_a_dropped_field():
    samples = [{"ids": [4] * n, "mask": [1] * n} for n in (1, 2)]
    (fix,) = fixes(fault(samples, ab.Collate({"ids": ab.Pad(mask="mask")}, fill=0), match="already a key"))
    batch = fix(samples)
    assert batch["mask"].dtype == bool
    assert batch["mask"].tolist() == [[True, False], [True, True]]


def test_patch_rows_are_joined_and_counted_even_beside_a_sample_of_text_alone():
    samples = [{"patches": np.ones((4, 6)), "grid": np.array([[1, 2, 2]])}, {}] * 2
    layouts = {"patches": ab.Pack(offsets="offsets", empty=(0, 6)), "grid": ab.Pack(empty=(0, 3))}
    batch = ab.Collate(layouts)(samples)
    assert (batch["patches"].shape, batch["grid"].shape) == ((8, 6), (2, 3))
    assert batch["offsets"].tolist() == [0, 4, 4, 8, 8]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("fill", [0, 7])
@pytest.mark.parametrize(
    "shapes",
    [[(3, 400, 500), (3, 500, 333)], [(400, 500, 3), (500, 333, 3)], [(3, 1100, 900), (3, 900, 1000)]],
)
def test_large_samples_have_the_fill_in_every_margin(shapes, fill, side):
    samples = [np.random.default_rng(0).random(shape, "float32") + 1 for shape in shapes]
    for sample, row in zip(samples, ab.Collate({"": ab.Pad(fill=fill, side=side)})(samples), strict=True):
        margins = [(gap, 0) if side == "left" else (0, gap) for gap in np.subtract(row.shape, sample.shape)]
        assert np.array_equal(row, np.pad(sample, margins, constant_values=fill))
