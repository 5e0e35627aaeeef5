"""One suite that every backend runs through its real loader. Subclass `Conformance` and give its hooks."""

from typing import NamedTuple

import numpy as np
import pytest

import anybatch as ab
from anybatch._backends import backend_of


class Pair(NamedTuple):
    tokens: object
    label: object


def ramp(*shape, dtype="float32"):
    """An array with no zero in it, whose values differ along every axis."""
    return (np.arange(int(np.prod(shape))) % 100 + 1).reshape(shape).astype(dtype)


def padded(arrays, fill=0, shape=None):
    """The reference: `np.pad`, one sample at a time."""
    shape = shape or np.max([array.shape for array in arrays], axis=0)
    widths = [[(0, full - n) for full, n in zip(shape, array.shape)] for array in arrays]
    return np.stack([np.pad(array, width, constant_values=fill) for array, width in zip(arrays, widths)])


class Conformance:
    framework: str
    """The backend that batches must belong to."""
    workers = (0, 2)
    slow_workers = False
    """If so, only the tests that ask for `load_anywhere` start workers."""
    narrowed: dict = {}  # noqa: RUF012
    """The dtypes that the framework stores as others, by name."""
    lacks = ()
    """Dtypes that the framework must refuse, naming the field."""
    keeps_tuples = True
    errors = (ab.BatchError,)
    """What a fault in the data is raised as."""

    def batches(self, samples, *, batch_size, workers, **options):
        """An iterable of batches, in dataset order. `options` are those of `Collate`."""
        raise NotImplementedError

    def array(self, values):
        """A NumPy array as the dataset would hold it."""
        return values

    def strings(self, kept):
        """A kept field of text, as a list of `str`."""
        return kept

    def pytest_generate_tests(self, metafunc):
        if "workers_used" in metafunc.fixturenames:
            everywhere = "load_anywhere" in metafunc.fixturenames or not self.slow_workers
            metafunc.parametrize("workers_used", self.workers if everywhere else self.workers[:1])

    @pytest.fixture
    def load(self, workers_used):
        def native(node):
            if isinstance(node, dict):
                return {key: native(value) for key, value in node.items()}
            if isinstance(node, tuple):
                return getattr(node, "_make", tuple)(map(native, node))
            return self.array(node) if isinstance(node, np.ndarray) else node

        def load(samples, layouts=None, *, batch_size=None, **options):
            options |= {"layouts": layouts, "batch_size": batch_size or len(samples), "workers": workers_used}
            return list(self.batches(list(map(native, samples)), **options))

        return load

    @pytest.fixture
    def load_anywhere(self, load):
        return load

    def host(self, array):
        backend = backend_of(array)
        assert backend is not None, type(array)
        assert backend.name == self.framework
        return backend.to_numpy(array)

    def same(self, array, expected, dtype=None):
        expected = np.asarray(expected, dtype)
        found = self.host(array)
        assert found.dtype.name == self.narrowed.get(expected.dtype.name, expected.dtype.name)
        assert found.shape == expected.shape
        np.testing.assert_array_equal(found, expected)

    def test_a_detection_dataset_arrives_whole_and_in_order(self, load_anywhere):
        shapes = [(9, 12, 2), (11, 8, 0), (8, 8, 0), (10, 9, 0), (12, 12, 3)]
        samples = [
            {
                "image": ramp(h, w, 3),
                "label": ramp(h, w, dtype="uint8"),
                "target": {"boxes": ramp(n, 4), "classes": ramp(n, dtype="int32")},
                "id": at,
                "name": f"{at}.jpg",
            }
            for at, (h, w, n) in enumerate(shapes)
        ]
        layouts = {
            "image": ab.Pad(axes=(0, 1), mask="pixels"),
            "label": ab.Pad(fill=255),
            "target.boxes": ab.Pack(offsets="offsets"),
            "target.classes": ab.Pad(fill=-1),
            "name": ab.Keep(),
        }
        batches = load_anywhere(samples, layouts, batch_size=2, with_sizes=True)
        assert len(batches) == 3
        for at, (batch, sizes) in enumerate(batches):
            own = samples[2 * at : 2 * at + 2]
            boxes = [s["target"]["boxes"] for s in own]
            assert set(batch) == {"image", "pixels", "label", "target", "id", "name"}
            assert set(sizes) == {"image", "pixels", "label", "target.boxes", "target.classes"}
            self.same(batch["image"], padded([s["image"] for s in own]))
            self.same(batch["label"], padded([s["label"] for s in own], 255))
            self.same(batch["pixels"], padded([s["label"] > 0 for s in own]))
            self.same(batch["target"]["boxes"], np.concatenate(boxes))
            self.same(batch["target"]["offsets"], np.cumsum([0, *map(len, boxes)]), "int32")
            self.same(batch["target"]["classes"], padded([s["target"]["classes"] for s in own], -1))
            self.same(batch["id"], [s["id"] for s in own], "int64")
            self.same(sizes["image"], [s["image"].shape for s in own], "int64")
            self.same(sizes["pixels"], [s["image"].shape[:2] for s in own], "int64")
            assert self.strings(batch["name"]) == [s["name"] for s in own]

    def test_a_fault_reaches_the_caller_with_its_field(self, load_anywhere):
        samples = [{"a": {"image": ramp(9, 9, 3)}} for _ in range(40)]
        samples[3] = {"a": {"image": ramp(9, 9, 1)}}
        with pytest.raises(self.errors, match=r"(?s)a\.image.*channels"):
            load_anywhere(samples, batch_size=2)

    def test_batch_size_one_keeps_the_batch_axis(self, load):
        arrays = [ramp(2, 3), ramp(1, 5), ramp(0, 2)]
        batches = load([{"x": array} for array in arrays], {"x": ab.Pad(mask="mask")}, batch_size=1)
        assert len(batches) == 3
        for batch, array in zip(batches, arrays):
            self.same(batch["x"], array[None])
            self.same(batch["mask"], array[None] > 0)

    def test_equal_shapes_are_stacked_and_need_no_fill(self, load):
        arrays = [ramp(2, 3, dtype="int32") + at for at in range(3)]
        (batch,) = load([{"x": x, "y": x} for x in arrays], {"y": ab.Stack()})
        self.same(batch["x"], arrays)
        self.same(batch["y"], arrays)

    @pytest.mark.parametrize("counts", [(2, 0), (0, 0)], ids=["one empty", "all empty"])
    def test_empty_fields_keep_their_rank_and_dtype(self, load, counts):
        arrays = [ramp(n, 4) for n in counts]
        layouts = {"padded": ab.Pad(axes=0, mask="mask"), "packed": ab.Pack(offsets="offsets")}
        (batch,) = load([{"padded": array, "packed": array} for array in arrays], layouts)
        self.same(batch["padded"], padded(arrays))
        self.same(batch["mask"], padded(arrays)[..., 0] > 0)
        self.same(batch["packed"], np.concatenate(arrays))
        self.same(batch["offsets"], [0, counts[0], counts[0]], "int32")

    def test_a_batch_of_nothing_but_empty_arrays_arrives(self, load):
        batches = load([{"boxes": ramp(n, 4)} for n in (1, 2, 0, 0, 3)], batch_size=2)
        assert [tuple(batch["boxes"].shape) for batch in batches] == [(2, 2, 4), (2, 0, 4), (1, 3, 4)]

    def test_tuples_keep_their_positions(self, load):
        (batch,) = load([Pair(ramp(n), n) for n in (1, 3)])
        assert type(batch) is Pair or not self.keeps_tuples
        self.same(batch[0], padded([ramp(1), ramp(3)]))
        self.same(batch[1], [1, 3], "int64")

    def test_dtypes_are_kept(self, load):
        names = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
        (batch,) = load([{name: ramp(n, dtype=name) for name in names} for n in (2, 3)], fill=0)
        for name in names:
            self.same(batch[name], padded([ramp(2, dtype=name), ramp(3, dtype=name)]))

    @pytest.mark.parametrize(("dtype", "value"), [("uint16", 1000), ("int64", 2**40 + 5)])
    def test_a_value_arrives_unchanged_or_is_refused(self, workers_used, dtype, value):
        samples = [{"depth": np.full(n, value, dtype)} for n in (1, 2)]
        options = {"batch_size": 2, "workers": workers_used, "fill": 0}
        if dtype in self.lacks or dtype in self.narrowed:
            with pytest.raises(self.errors, match="depth"):
                list(self.batches(samples, **options))
        else:
            (batch,) = self.batches(samples, **options)
            self.same(batch["depth"], [[value, 0], [value, value]], dtype)

    def test_pad_options(self, load):
        arrays = [ramp(2, 3, 2), ramp(3, 1, 2)]
        layouts = {
            "rounded": ab.Pad(axes=(0, 1), multiple_of=(2, 5), fill=-1),
            "static": ab.Pad(axes=(0, 1), shapes=[(9, 9), (2, 8), (4, 3)]),
            "left": ab.Pad(axes=(0, 1), side="left", mask="mask"),
            "edge": ab.Pad(fill="edge"),
            "coloured": ab.Pad(axes=(0, 1), fill=(7, 9)),
            "half": ab.Pad(dtype="float16"),
            "dropped": ab.Drop(),
        }
        (batch,) = load([dict.fromkeys(layouts, array) for array in arrays], layouts)
        plain, left = padded(arrays), padded([array[::-1, ::-1] for array in arrays])[:, ::-1, ::-1]
        edge = [np.pad(a, [(0, 3 - a.shape[0]), (0, 3 - a.shape[1]), (0, 0)], "edge") for a in arrays]
        self.same(batch["rounded"], padded(arrays, -1, (4, 5, 2)))
        self.same(batch["static"], padded(arrays, 0, (4, 3, 2)))
        self.same(batch["left"], left)
        self.same(batch["mask"], left[..., 0] > 0)
        self.same(batch["edge"], edge)
        self.same(batch["coloured"], np.where(plain > 0, plain, (7, 9)), "float32")
        self.same(batch["half"], plain, "float16")
        assert "dropped" not in batch

    def test_pack_options(self, load):
        samples = [
            {"nodes": ramp(n, 2), "edges": np.array([[0] * e, [n - 1] * e], "int32")}
            for n, e in ((2, 1), (3, 2))
        ]
        layouts = {
            "nodes": ab.Pack(offsets="at", positions="place", segments="owner", length=7, max_samples=3),
            "edges": ab.Pack(axis=1, shift_by="nodes"),
        }
        (batch,) = load(samples, layouts)
        self.same(batch["nodes"], np.concatenate([ramp(2, 2), ramp(3, 2), np.zeros((2, 2), "float32")]))
        self.same(batch["at"], [0, 2, 5, 5], "int32")
        self.same(batch["place"], [0, 1, 0, 1, 2, 0, 0], "int64")
        self.same(batch["owner"], [0, 0, 1, 1, 1, -1, -1], "int64")
        self.same(batch["edges"], [[0, 2, 2], [1, 4, 4]], "int32")

    def test_static_shapes_fill_the_last_batch_with_marked_rows(self, load):
        shapes = ab.BatchSampler([2, 2, 4], batch_size=2, max_shapes=2).shapes
        samples = [{"x": ramp(n), "id": n} for n in (2, 2, 4)]
        first, last = load(samples, {"x": ab.Pad(axes=0, shapes=shapes, mask="m")}, batch_size=2, real="real")
        self.same(first["real"], [True, True])
        self.same(last["x"], [ramp(4), np.zeros(4)], "float32")
        self.same(last["m"], [[True] * 4, [False] * 4])
        self.same(last["id"], [4, 0], "int64")
        self.same(last["real"], [True, False])

    def test_rank_seven(self, load):
        arrays = [ramp(1, 2, 1, 2, 1, 2, 3), ramp(2, 1, 2, 1, 2, 1, 2)]
        (batch,) = load([{"x": array} for array in arrays], {"x": ab.Pad(mask="mask")})
        self.same(batch["x"], padded(arrays))
        self.same(batch["mask"], padded(arrays) > 0)

    def test_uncollate_mask_and_masked_work_on_the_batch(self, load):
        arrays = [ramp(3, 2), ramp(1, 2), ramp(0, 2)]
        layouts = {"packed": ab.Pack()}
        ((batch, sizes),) = load([{"x": x, "packed": x} for x in arrays], layouts, fill=-5, with_sizes=True)
        for sample, array in zip(ab.uncollate(batch, sizes, layouts=layouts), arrays, strict=True):
            self.same(sample["x"], array)
            self.same(sample["packed"], array)
        x = batch["x"]
        mask = ab.mask(sizes["x"], like=x, axes=0)
        self.same(ab.mask(sizes["x"], like=x), padded(arrays) > 0)
        for name in ("sum", "mean", "max", "var"):
            expected = [getattr(np, name)(array, axis=0) if len(array) else [0, 0] for array in arrays]
            np.testing.assert_allclose(self.host(getattr(ab.masked, name)(x, mask, axis=1)), expected, 1e-6)
        weights = padded([np.exp(array) / np.exp(array).sum(0) for array in arrays])
        np.testing.assert_allclose(self.host(ab.masked.softmax(x, mask, axis=1)), weights, 1e-5)

    @pytest.mark.parametrize(
        ("arrays", "layout", "words"),
        [
            ([ramp(1, dtype="int32"), ramp(2, dtype="int32")], ab.Pad(), "0 may be a real class"),
            ([ramp(1, dtype="uint8"), ramp(2, dtype="uint8")], ab.Pad(fill=-1), "does not fit uint8"),
            ([ramp(1), ramp(9)], ab.Pad(axes=0, shapes=[2, 4]), "larger than every static shape"),
            ([ramp(1, 2), ramp(2, 3)], ab.Pad(axes=0), "differ along axis 1"),
            ([ramp(1), ramp(2)], ab.Stack(), "differ along axis 0"),
            ([ramp(1, 2), ramp(2, 3)], ab.Pack(), "differ along other axes"),
            ([ramp(1), ramp(2) / 4], ab.Pad(dtype="int32", fill=0), "does not fit int32"),
        ],
        ids=["no fill", "bad fill", "too large", "undeclared axis", "stack", "pack", "lossy dtype"],
    )
    def test_bad_input_names_the_field(self, load, arrays, layout, words):
        with pytest.raises(self.errors, match=rf"(?s)target\.x.*{words}"):
            load([{"target": {"x": array}} for array in arrays], {"target.x": layout})

    def test_a_mistyped_path_gets_the_nearest_name(self, load):
        with pytest.raises(self.errors, match="Did you mean 'image'"):
            load([{"image": ramp(2)}], {"imgae": ab.Pad()})

    @pytest.mark.parametrize(
        ("images", "targets", "dtype"),
        [
            ([(9, 9, 3), (9, 9, 3)], [(2, 5), (6, 5)], "float32"),
            ([(9, 12, 3), (11, 8, 3)], [(9, 12, 1), (11, 8, 1)], "float32"),
            ([(9, 12, 3), (11, 8, 3)], [(9, 12, 3), (11, 8, 3)], "float32"),
            ([(9, 12, 3), (11, 8, 3)], [(5, 9, 12), (6, 11, 8)], "bool"),
        ],
        ids=["rows", "float mask", "second image", "masks that outweigh their image"],
    )
    def test_a_target_is_not_padded_until_the_user_has_chosen(self, load, images, targets, dtype):
        samples = [{"image": ramp(*a), "target": ramp(*b, dtype=dtype)} for a, b in zip(images, targets)]
        with pytest.raises(self.errors, match=r"(?s)'target'.*mask=.*fill="):
            load(samples)
        expected = padded([sample["target"] for sample in samples])
        self.same(load(samples, fill=0)[0]["target"], expected)
        self.same(load(samples, with_sizes=True)[0][0]["target"], expected)
        self.same(load(samples, {"*": ab.Pad()})[0]["target"], expected)

    def test_the_largest_field_alone_has_a_default_fill(self, load):
        samples = [{"pose": ramp(4, 4), "sound": ramp(n)} for n in (30, 20)]
        self.same(load(samples)[0]["sound"], padded([ramp(30), ramp(20)]))
        with pytest.raises(self.errors, match="'sound'"):
            load([*samples, {"pose": ramp(4, 4), "sound": ramp(5)}])

    @pytest.mark.parametrize(
        ("usual", "odd", "words"),
        [
            ((12, 9, 3), (9, 10, 1), "as channels do"),
            ((1, 1, 2000), (1, 2, 1500), "as channels do"),
            ((1, 3, 9, 9), (1, 1, 9, 9), "as channels do"),
            ((4, 3, 9, 9), (4, 1, 9, 9), "as channels do"),
            ((3, 12, 9), (12, 10, 3), "another order"),
            ((3, 6, 9, 9), (7, 3, 9, 9), "another order"),
            ((2, 1500), (1200, 2), "another order"),
            ((90, 20), (20, 70), "another order"),
            ((10, 300), (300, 10), "another order"),
            ((13, 20, 20), (20, 20, 13), "another order"),
            ((2, 9, 9, 3), (2, 9, 9, 4), "as channels do"),
        ],
    )
    def test_a_faulty_sample_is_refused_until_its_axes_are_declared(self, load, usual, odd, words):
        arrays = [ramp(*usual), ramp(*usual), ramp(*odd)]
        with pytest.raises(self.errors, match=rf"(?s)'x'.*{words}.*(item 2|\[\[2 )"):
            load([{"x": array} for array in arrays])
        (batch,) = load([{"x": array} for array in arrays], {"x": ab.Pad(axes=range(len(odd)))})
        self.same(batch["x"], padded(arrays))

    @pytest.mark.parametrize(
        "shapes",
        [
            [(3, 3, 9, 9), (4, 3, 9, 9)],
            [(3, 1, 9, 9), (3, 4, 9, 9), (3, 3, 9, 9)],
            [(1, 9, 9, 3), (3, 9, 9, 3)],
            [(1, 1, 9, 9), (3, 1, 9, 9)],
            [(1, 3, 9, 9), (1, 4, 9, 9)],
            [(48, 64), (64, 48), (48, 70)],
            [(3, 20, 90), (3, 80, 20)],
        ],
        ids=str,
    )
    def test_counts_and_portraits_are_ragged_and_no_fault(self, load, shapes):
        arrays = [ramp(*shape) for shape in shapes]
        self.same(load([{"x": array} for array in arrays])[0]["x"], padded(arrays))

    @pytest.mark.parametrize("stride", [1, 2])
    def test_a_label_that_does_not_fit_its_image_is_refused(self, load, stride):
        sizes = [(20, 30), (24, 22), (28, 26), (22, 32)]
        labels = [ramp(h // stride, w // stride, dtype="uint8") for h, w in sizes]
        samples = [{"image": ramp(*size, 3), "label": label} for size, label in zip(sizes, labels)]
        self.same(load(samples, {"label": ab.Pad(fill=255)})[0]["label"], padded(labels, 255))
        samples[2]["label"] = labels[2] = labels[2][:, :-2]
        with pytest.raises(self.errors, match=r"(?s)'label'.*not that of 'image'.*(item 2|\[\[2 )"):
            load(samples, {"label": ab.Pad(fill=255)})
        self.same(load(samples, {"label": ab.Pad(fill=255, own_size=True)})[0]["label"], padded(labels, 255))

    def test_a_mask_is_never_padded_on_the_other_side_than_its_tokens(self, load):
        samples = [{"ids": ramp(n, dtype="int32"), "attention_mask": np.ones(n, "int32")} for n in (1, 2)]
        with pytest.raises(self.errors, match="would not line up"):
            load(samples, {"ids": ab.Pad(side="left")}, fill=0)

    @pytest.mark.parametrize(
        ("value", "dtype"), [(2**24 + 1, "float32"), (2**31 - 1, "float32"), (2049, "float16")]
    )
    def test_no_integer_is_rounded_by_a_conversion(self, load, value, dtype):
        layouts = {"x": ab.Pad(dtype=dtype)}
        self.same(load([{"x": np.int32([2048, -5])}], layouts)[0]["x"], [[2048, -5]], dtype)
        with pytest.raises(self.errors, match=f"does not fit {dtype}"):
            load([{"x": np.int32([1, value])}], layouts)
