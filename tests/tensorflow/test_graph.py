import numpy as np
import pytest

import anybatch as ab
from tests.conformance import padded, ramp
from tests.tensorflow.streams import images, stream, tf

batch, _tf_data = ab.tensorflow.batch, ab.tensorflow._tf_data
STOPPED = tf.errors.InvalidArgumentError


def fixes(error):
    """The `layouts=` lines of a message, as values."""
    names = {name: getattr(ab, name) for name in ("Pad", "Pack", "Nested", "Drop", "Fields", "Keep")}
    names |= {"X_FILL": -1, "ROWS_FILL": -1}
    lines = [line.strip() for line in str(error).splitlines()]
    return [eval(line.removeprefix("layouts="), names) for line in lines if line.startswith("layouts=")]


def test_stock_batching_fails_where_ours_does_not():
    dataset = images([(8, 9), (10, 8)])
    with pytest.raises(
        STOPPED, match=r"Cannot (batch tensors with different shapes|add tensor to the batch)"
    ):
        list(dataset.batch(2))
    with pytest.raises(tf.errors.DataLossError):
        list(dataset.padded_batch(2, {"id": (), "image": (9, 9, 3)}))
    with pytest.raises(STOPPED):
        list(dataset.bucket_by_sequence_length(lambda s: tf.shape(s["image"])[:2], [9], [2, 2]))
    assert [one["image"].shape for one in batch(dataset, 2)] == [(2, 10, 9, 3)]


def test_samples_of_rank_six_and_up():
    arrays = [ramp(2, 1, 2, 1, 2, 3), ramp(1, 1, 2, 1, 2, 3)]
    dataset = stream([dict.fromkeys(("left", "packed", "nested"), array) for array in arrays])
    with pytest.raises(tf.errors.OpError):
        list(dataset.padded_batch(2))
    layouts = {"left": ab.Pad(axes=0, side="left", multiple_of=3), "packed": ab.Pack(), "nested": ab.Nested()}
    (one,) = batch(dataset, 2, layouts=layouts)
    np.testing.assert_array_equal(
        one["left"], padded([a[::-1] for a in arrays], 0, (3, 1, 2, 1, 2, 3))[:, ::-1]
    )
    np.testing.assert_array_equal(one["packed"], np.concatenate(arrays))
    assert one["nested"].to_list() == [array.tolist() for array in arrays]


@pytest.mark.parametrize("seed", range(6))
def test_the_graph_gives_what_the_collator_gives(seed):
    rng = np.random.default_rng(seed)
    rank = int(rng.integers(1, 5))
    axes = tuple(rng.permutation(rank)[: rng.integers(1, rank + 1)].tolist())

    def array(varying):
        return ramp(
            *(int(rng.integers(1, 6)) if axis in varying else 2 for axis in range(rank)), dtype="int32"
        )

    samples = [{"padded": array(axes), "packed": array(axes[:1]), "n": np.float32(n)} for n in range(5)]
    pad = {
        "side": ("left", "right")[seed % 2],
        "fill": (-1, -1, "edge")[seed % 3],
        "multiple_of": 1 + seed // 2,
    }
    pack = {"length": 4, "truncate": True, "fill": 9} if seed % 3 == 2 else {"length": (4, 9, 15), "fill": 9}
    layouts = {
        "padded": ab.Pad(axes=axes, mask="mask", dtype="int64", **pad),
        "packed": ab.Pack(axis=axes[0] - rank, offsets="at", positions="place", segments="owner", **pack),
    }
    size = 1 if "truncate" in pack else 3
    options = {"layouts": layouts, "with_sizes": True, "real": "real"}
    for at, found in enumerate(batch(stream(samples), size, **options)):
        expected = ab.Collate(**options)(samples[size * at : size * (at + 1)])
        tf.nest.map_structure(
            lambda a, b: np.testing.assert_array_equal(a.numpy(), b, strict=True), found, expected
        )


def test_the_sizes_of_a_tuple_with_a_mask_are_those_of_the_collator():
    samples = [(np.float32(n), ramp(n, 2)) for n in (1, 3)]
    options = {"layouts": {"0": ab.Drop(), "1": ab.Pad(axes=0, side="left", mask="mask")}, "with_sizes": True}
    ((_, found),) = batch(stream(samples), 2, **options)
    _, expected = ab.Collate(**options)(samples)
    np.testing.assert_equal({key: table.numpy() for key, table in found.items()}, expected)


@pytest.mark.parametrize("source", [stream, list], ids=["graph", "python"])
@pytest.mark.parametrize("axis", [0, 1])
def test_nested_gives_a_ragged_tensor(source, axis):
    arrays = [np.moveaxis(ramp(n, 2, 3), 0, axis) for n in (2, 0, 1)]
    (one,) = batch(source([{"x": x} for x in arrays]), 3, layouts={"x": ab.Nested(axis=axis)})
    assert one["x"].to_list() == [array.tolist() for array in arrays]
    assert one["x"].shape[-1] == 3


def test_images_can_be_ragged_in_height_and_width():
    dataset = images([(2, 3), (4, 1)])
    with pytest.raises(STOPPED, match="last axis that varies") as caught:
        list(batch(dataset, 2, layouts={"image": ab.Nested()}))
    (one,) = batch(dataset, 2, layouts=fixes(caught.value)[0])
    assert one["image"].to_list() == next(iter(dataset.ragged_batch(2)))["image"].to_list()


@pytest.mark.parametrize("fillers", [0, 1])
def test_ragged_none_and_string_components_that_padded_batch_rejects_arrive(fillers):
    polygons = [[[1.0, 2.0], [3.0]], [], [[], [4.0]]]
    words = [[b"a"], [b"b", b"c"], []]
    dataset = tf.data.Dataset.from_tensor_slices(
        (tf.ragged.constant(polygons), tf.ragged.constant(words), [1, 2, 3])
    )
    dataset = dataset.map(
        lambda polygons, words, n: {"polygons": polygons, "words": words, "n": n, "no": None}
    )
    with pytest.raises(TypeError):
        dataset.padded_batch(3)
    (one,) = batch(dataset, 3 + fillers, real="real", max_shapes=fillers or None)
    assert one["polygons"].to_list() == polygons + [[]] * fillers
    assert one["words"].to_list() == words + [[]] * fillers
    assert one["no"] is None


def test_a_mask_follows_a_bare_tensor_or_the_fields_of_a_tuple():
    lengths = tf.data.Dataset.range(1, 3)
    ((x, mask),) = batch(lengths.map(lambda n: tf.ones([n])), 2, layouts={"": ab.Pad(mask="mask")})
    assert x.numpy().tolist() == mask.numpy().tolist() == [[1, 0], [1, 1]]
    ((_, y, mask),) = batch(lengths.map(lambda n: (tf.ones([n]), n)), 2, layouts={"0": ab.Pad(mask="mask")})
    assert (y.numpy().tolist(), mask.shape) == ([1, 2], (2, 2))


@pytest.mark.parametrize(
    ("arrays", "layout", "words"),
    [
        ([ramp(1, dtype="int32"), ramp(2, dtype="int32")], ab.Pad(), "0 may be a real class"),
        ([ramp(1, 2), ramp(2, 3)], ab.Pad(axes=0), "differ along axis 1"),
        ([ramp(9, 9, 3), ramp(9, 9, 1)], ab.Pad(), "as channels do"),
        ([ramp(2, 1000), ramp(1, 1001)], ab.Pad(), "as channels do"),
        ([ramp(1, 2), ramp(2, 3)], ab.Pack(), "other axes than 0"),
    ],
)
def test_the_fix_in_an_error_works(arrays, layout, words):
    dataset = stream([{"x": array} for array in arrays])
    with pytest.raises(STOPPED, match=rf"(?s)'x'.*{words}.*shapes") as caught:
        list(batch(dataset, 2, layouts={"x": layout}))
    (one,) = batch(dataset, 2, layouts=fixes(caught.value)[0])
    assert one["x"].shape == padded(arrays).shape


def test_one_and_three_boxes_are_not_taken_for_channels():
    (one,) = batch(stream([{"boxes": ramp(1, 4)}, {"boxes": ramp(3, 4)}]), 2)
    assert one["boxes"].shape == (2, 3, 4)


@pytest.mark.parametrize(
    ("value", "dtype"), [(np.int64(2**40 + 1), "int32"), (np.int8(-1), "uint8"), (np.float32(1e6), "float16")]
)
def test_a_conversion_that_would_change_a_value_stops(value, dtype):
    with pytest.raises(STOPPED, match=f"'x'.*does not fit {dtype}"):
        list(batch(tf.data.Dataset.from_tensors({"x": value}), layouts={"x": ab.Pad(dtype=dtype)}))


def test_an_edge_outside_its_graph_and_an_overfull_pack_stop():
    samples = [{"count": n, "edges": np.array([0, 1] * n)} for n in (2, 1)]
    with pytest.raises(STOPPED, match="outside its own sample's 'count'"):
        list(batch(stream(samples), 2, layouts={"edges": ab.Pack(shift_by="count")}))
    with pytest.raises(STOPPED, match=r"'edges'.*more than the length 5"):
        list(batch(stream(samples), 2, layouts={"edges": ab.Pack(length=5, fill=0)}))


def test_unknown_rank_names_the_field_and_the_fix_works():
    files = tf.data.Dataset.from_tensors(tf.io.encode_png(tf.ones((4, 5, 3), tf.uint8)))
    with pytest.raises(ab.BatchError, match=r"(?s)'a\.image'.*rank is unknown.*expand_animations=False"):
        batch(files.map(lambda data: {"a": {"image": tf.io.decode_image(data)}}), 2)
    decoded = files.map(lambda data: tf.io.decode_image(data, channels=3, expand_animations=False))
    assert [one.shape for one in batch(decoded, 2)] == [(1, 4, 5, 3)]


def test_a_sparse_field_is_batched_as_tf_data_batches_it():
    dense = tf.data.Dataset.range(5).map(lambda n: {"x": tf.ones([n + 1]), "tags": tf.range(n)[None] % 2})
    dataset = dense.map(lambda sample: {**sample, "tags": tf.sparse.from_dense(sample["tags"])})
    for one, wanted in zip(batch(dataset, 2), dataset.map(lambda s: s["tags"]).batch(2), strict=True):
        for part in ("indices", "values", "dense_shape"):
            assert getattr(one["tags"], part).numpy().tolist() == getattr(wanted, part).numpy().tolist()
    static = batch(dataset, 3, max_shapes=1, real="real")
    assert [tf.sparse.to_dense(one["tags"]).shape[0] for one in static] == [3, 3]
    with pytest.raises(ab.BatchError, match=r"(?s)'tags'.*sparse.*to_dense"):
        batch(dataset, 2, layouts={"tags": ab.Pad(fill=0)})


def test_every_fix_for_float_targets_gives_back_just_the_real_rows():
    dataset = stream([{"image": ramp(9, 9, 3), "rows": ramp(n, 5)} for n in (1, 3)])
    with pytest.raises(STOPPED, match="'rows'") as caught:
        list(batch(dataset, 2))
    masked, filled, kept = (next(iter(batch(dataset, 2, layouts=fix))) for fix in fixes(caught.value))
    wanted = np.concatenate([ramp(1, 5), ramp(3, 5)]).ravel().tolist()
    assert masked["rows"][masked["rows_mask"]].numpy().ravel().tolist() == wanted
    assert filled["rows"][filled["rows"] != -1].numpy().tolist() == wanted
    assert kept["rows"].flat_values.numpy().ravel().tolist() == wanted


def test_a_layout_that_buckets_add_is_no_choice_of_the_user():
    dataset = stream([{"image": ramp(9, 9 + n, 3), "rows": ramp(n, 5)} for n in (1, 3)])
    with pytest.raises(STOPPED, match="'rows'"):
        list(batch(dataset, 2, max_shapes=1, real="real"))


def test_a_kept_or_dropped_key_may_be_missing_from_the_elements():
    (one,) = batch(stream([{"x": ramp(2)}]), 2, layouts={"flip": ab.Keep(), "note": ab.Drop()})
    assert one.keys() == {"x", "flip"}
    assert one["flip"] is None


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shuffle": True}, r"dataset\.shuffle"),
        ({"rank": 0, "world_size": 2}, r"dataset\.shard"),
        ({"bucket_by": "imgae"}, "Did you mean 'image'"),
        ({"bucket": True, "weights": [1, 2]}, "weights needs a Python dataset"),
        ({"multiple_of": 8}, "bucket=True"),
        ({"max_shapes": 2}, "filler rows"),
        ({"batch_size": 0}, "at least 1"),
    ],
)
def test_options_that_cannot_work_are_refused_at_once(options, words):
    with pytest.raises(ValueError, match=words):
        batch(images([(8, 8), (9, 9)]), **{"batch_size": 2} | options)


def test_the_private_map_is_found_and_the_public_one_gives_the_same(monkeypatch):
    def batches():
        return list(batch(images([(8, 9), (10, 8), (8, 8)]), 2, bucket=True).as_numpy_iterator())

    assert _tf_data.inline_map() is not None
    expected = batches()
    monkeypatch.setattr(_tf_data, "inline_map", lambda: None)
    np.testing.assert_equal(batches(), expected)
