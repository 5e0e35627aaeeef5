"""What holds for every sample."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anybatch as ab
from anybatch._core._tree import leaves
from tests.support import need

torch = need("torch")

DTYPES = ["bool", "uint8", "int16", "int64", "float16", "float32", "float64", "complex64"]
LIBRARIES = st.sampled_from([np.asarray, torch.from_numpy])


def values(shape, dtype, seed):
    return np.asarray(np.random.default_rng(seed).integers(1, 100, shape)).astype(dtype)


@st.composite
def columns(draw, count, *, ranks=(0, 5), one_axis=False):
    """`count` arrays of one rank and dtype, and the axes that may differ."""
    rank, dtype = draw(st.integers(*ranks)), draw(st.sampled_from(DTYPES))
    ragged = [draw(st.integers(0, rank - 1))] if one_axis else [a for a in range(rank) if draw(st.booleans())]
    base = [draw(st.integers(1, 3)) for _ in range(rank)]
    shapes = [
        [draw(st.integers(0, 5)) if a in ragged else n for a, n in enumerate(base)] for _ in range(count)
    ]
    return [values(shape, dtype, at) for at, shape in enumerate(shapes)], tuple(ragged)


@st.composite
def fields(draw, count, name):
    """One field's values and its layout."""
    kind = draw(st.sampled_from(["default", "pad", "pack", "keep", "number", "text"]))
    if kind in ("number", "text"):
        element = st.text(max_size=3) if kind == "text" else st.integers(-(2**63), 2**63 - 1)
        return [draw(element) for _ in range(count)], None
    if kind == "pack":
        arrays, (axis,) = draw(columns(count, ranks=(1, 3), one_axis=True))
        return arrays, ab.Pack(axis=axis, offsets=f"{name}_offsets", segments=f"{name}_segments")
    arrays, axes = draw(columns(count))
    if kind == "pad":
        side, multiple = draw(st.sampled_from(["left", "right"])), draw(st.integers(1, 3))
        fill = draw(st.sampled_from([0, 1, "edge"]))
        return arrays, ab.Pad(axes=axes, side=side, multiple_of=multiple, fill=fill, mask=f"{name}_mask")
    return arrays, ab.Keep() if kind == "keep" else None


@st.composite
def datasets(draw):
    count, library = draw(st.integers(1, 5)), draw(LIBRARIES)
    drawn = {path: draw(fields(count, path.replace(".", ""))) for path in ("a", "b.0", "b.1.c")}
    rows = zip(*([library(v) if isinstance(v, np.ndarray) else v for v in c] for c, _ in drawn.values()))
    layouts = {path: layout for path, (_, layout) in drawn.items() if layout}
    return [{"a": a, "b": (b, {"c": c})} for a, b, c in rows], layouts


def assert_same(found, expected):
    found, expected = dict(leaves(found)), dict(leaves(expected))
    assert found.keys() == expected.keys()
    for path, value in expected.items():
        np.testing.assert_array_equal(np.asarray(found[path]), np.asarray(value), strict=True)


@settings(max_examples=300)
@given(datasets())
def test_uncollate_returns_the_samples_and_collating_leaves_them_untouched(dataset):
    samples, layouts = dataset
    before = copy.deepcopy(samples)
    batch, sizes = ab.Collate(layouts, fill=0, with_sizes=True)(samples)
    returned = ab.uncollate(batch, sizes, layouts=layouts)
    assert len(returned) == len(samples)
    for found, sample, original in zip(returned, samples, before):
        assert_same(found, original)
        assert_same(sample, original)


@settings(max_examples=200)
@given(st.data(), LIBRARIES, st.sampled_from(["left", "right"]), st.sampled_from([0, 1, "edge"]))
def test_padding_and_mask_equal_numpys_own(data, library, side, fill):
    arrays, _ = data.draw(columns(data.draw(st.integers(1, 4)), ranks=(1, 4)))
    collate = ab.Collate({"x": ab.Pad(fill=fill, side=side, mask="mask")}, with_sizes=True)
    batch, sizes = collate([{"x": library(array)} for array in arrays])
    full = np.max([array.shape for array in arrays], axis=0)
    for at, array in enumerate(arrays):
        widths = [(n - m, 0) if side == "left" else (0, n - m) for n, m in zip(full, array.shape)]
        mode = {"mode": "edge"} if fill == "edge" and array.size else {"constant_values": fill == 1}
        np.testing.assert_array_equal(batch["x"][at], np.pad(array, widths, **mode))
        np.testing.assert_array_equal(batch["mask"][at], np.pad(np.ones(array.shape, bool), widths))
    np.testing.assert_array_equal(ab.mask(sizes["x"], like=batch["x"], side=side), batch["mask"])


@given(st.data(), st.integers(1, 4))
def test_the_shortcut_for_equal_shapes_gives_what_the_general_path_does(data, count):
    shape, dtype = data.draw(st.lists(st.integers(0, 3), max_size=3)), data.draw(st.sampled_from(DTYPES))
    other = data.draw(
        st.sampled_from([st.integers(-9, 9), st.floats(-9, 9), st.booleans(), st.text(max_size=2)])
    )
    samples = [(torch.from_numpy(values(shape, dtype, at)), {"y": data.draw(other)}) for at in range(count)]
    quick, (general, _) = ab.collate(samples), ab.Collate(with_sizes=True)(samples)
    assert [type(value) for _, value in leaves(quick)] == [type(value) for _, value in leaves(general)]
    assert_same(quick, general)


@given(datasets(), st.data())
def test_structure_and_dtypes_do_not_depend_on_which_samples_share_a_batch(dataset, data):
    samples, layouts = dataset
    collate = ab.Collate(layouts, fill=0)
    alone = collate([data.draw(st.sampled_from(samples))])

    def outline(batch):
        return [
            (path, type(v), getattr(v, "dtype", None), getattr(v, "ndim", None)) for path, v in leaves(batch)
        ]

    assert outline(alone) == outline(collate(samples))


@given(datasets())
def test_a_collator_survives_pickling_and_its_repr_rebuilds_it(dataset):
    samples, layouts = dataset
    collate = ab.Collate(layouts, fill=0)
    expected = repr(collate(samples))
    names = {name: getattr(ab, name) for name in ("Collate", "Pad", "Pack", "Keep")}
    for twin in (pickle.loads(pickle.dumps(collate)), eval(repr(collate), names)):
        assert repr(twin(samples)) == expected


def test_a_collator_cannot_be_changed():
    layouts = {"x": ab.Pad(fill=7)}
    collate = ab.Collate(layouts)
    layouts["x"] = ab.Drop()
    assert collate([{"x": [1]}, {"x": []}])["x"].tolist() == [[1], [7]]
    with pytest.raises(AttributeError):
        collate.fill = 1
    with pytest.raises(TypeError, match="cannot change"):
        collate.layouts["x"] = ab.Drop()


@given(
    st.lists(
        st.lists(st.lists(st.integers(0, 9), max_size=3), min_size=1, max_size=3), min_size=1, max_size=4
    )
)
def test_nested_lists_round_trip_with_a_mask_a_level(routes):
    layouts = {"x": ab.Pad(fill=-1, mask=("vehicles", "stops"), dtype="int64")}
    batch, sizes = ab.Collate(layouts, with_sizes=True)([{"x": route} for route in routes])
    assert batch["vehicles"].sum(1).tolist() == list(map(len, routes))
    assert (batch["stops"] == (batch["x"] >= 0)).all()
    returned = ab.uncollate(batch, sizes, layouts=layouts)
    assert [[row.tolist() for row in sample["x"]] for sample in returned] == routes
