"""Static shapes with no filler rows, which samples in Keras' form get by default."""

from collections import namedtuple

import numpy as np
import pytest

import anybatch as ab
from tests.tensorflow.streams import stream, tf

batch = ab.tensorflow.batch
PAIRS = [(np.full((at % 23 + 1, 2), at + 1, np.float32), np.int32(at)) for at in range(42)]
ROUTES = pytest.mark.parametrize("source", [list, stream], ids=["python", "graph"])


def shapes_of(batches, samples=PAIRS):
    """The shapes of the inputs, after checking that each sample came once and that no other row did."""
    batches = [(x.numpy(), y.numpy()) for x, y, *_ in batches]
    assert sorted(np.concatenate([y for _, y in batches])) == [y for _, y in samples]
    for x, y in batches:
        np.testing.assert_array_equal(x[:, 0, 0], y + 1)
    return {x.shape for x, _ in batches}


@ROUTES
@pytest.mark.parametrize("limit", [{"batch_size": 4}, {"budget": 60}], ids=str)
def test_short_batches_count_towards_max_shapes_in_all_epochs_together(source, limit):
    shuffled = {"shuffle": True} if source is list else {}
    samples = PAIRS if source is list else stream(PAIRS).shuffle(42, seed=0)
    batches = batch(samples, max_shapes=5, **limit, **shuffled)
    assert 3 <= len(shapes_of(batches) | shapes_of(batches)) <= 5


@pytest.mark.parametrize("options", [{}, {"sizes": [23]}], ids=str)
def test_one_shape_gets_a_batch_size_that_divides_the_samples(options):
    counted = stream(PAIRS).apply(tf.data.experimental.assert_cardinality(42))
    for batches in (batch(PAIRS, 8, max_shapes=1), batch(counted, 8, max_shapes=1, **options)):
        assert batches.element_spec[0].shape == (7, 23, 2)
        assert shapes_of(batches) == {(7, 23, 2)}


def test_samples_of_one_shape_get_no_filler_rows_either():
    even = [(x[:1], y) for x, y in PAIRS]
    dataset = tf.data.Dataset.from_tensor_slices(ab.collate(even))
    assert shapes_of(batch(dataset, 8, max_shapes=1)) == {(7, 1, 2)}
    assert shapes_of(batch(dataset, 8, max_shapes=2)) == {(8, 1, 2), (2, 1, 2)}


@ROUTES
def test_a_much_lower_batch_size_is_reported_and_the_fix_restores_it(source):
    with pytest.warns(ab.BatchWarning, match=r"(?s)batch size is 1 and not 8.*drop_last=True"):
        assert shapes_of(batch(source(PAIRS[:13]), 8, max_shapes=1), PAIRS[:13]) == {(1, 13, 2)}
    assert [x.shape for x, _ in batch(source(PAIRS[:13]), 8, max_shapes=1, drop_last=True)] == [(8, 13, 2)]


def test_sizes_that_may_be_of_other_samples_leave_room_for_every_short_batch():
    shapes = shapes_of(batch(stream(PAIRS), 4, max_shapes=4, sizes=[5, 10, 15, 23]))
    assert {length for _, length, _ in shapes} == {10, 23}
    with pytest.warns(ab.BatchWarning, match="may add shapes beyond max_shapes"):
        assert shapes_of(batch(stream(PAIRS), 4, max_shapes=1, sizes=[23])) == {(4, 23, 2), (2, 23, 2)}


def test_buckets_that_were_full_when_read_may_end_in_short_batches_later():
    first_length = tf.Variable(2)
    dataset = tf.data.Dataset.range(4).map(lambda at: tf.ones([tf.gather([first_length, 2, 9, 9], at)]))
    batches = batch(dataset, 2, max_shapes=2)
    first_length.assign(9)
    assert sorted(tuple(x.shape) for x in batches) == [(1, 2), (1, 9), (2, 9)]


def test_an_endless_dataset_has_no_short_batch_and_keeps_all_its_shapes():
    batches = batch(stream(PAIRS).repeat(), 4, max_shapes=4, sizes=[5, 10, 15, 23])
    assert batches.element_spec[0].shape[0] == 4
    assert {x.shape[1] for x, _ in batches.take(12)} == {5, 10, 15, 23}


def test_the_first_batch_is_a_full_one():
    samples = [*PAIRS, (np.full((500, 2), 43, np.float32), np.int32(42))]
    assert next(iter(batch(samples, 4, max_shapes=4, real="real", fillers=True)))[2].numpy().sum() == 1
    assert len(next(iter(batch(samples, 4, max_shapes=4)))[0]) == 4


Named = namedtuple("Named", "x y")
X, Y = np.ones((2, 2), np.float32), np.int32(1)


@ROUTES
@pytest.mark.parametrize(
    ("sample", "fillers", "rows", "items"),
    [
        (X, None, 1, 2),
        ((X, Y), None, 1, 3),
        ((X, X), None, 1, 2),
        ((X, Y, Y), None, 1, 3),
        ((X, Y, Y), True, 2, 4),
        ((X, Y, Y, Y), None, 2, 5),
        (Named(X, Y), None, 2, 3),
        ({"x": X}, False, 1, 2),
    ],
)
def test_the_form_of_the_samples_decides_on_filler_rows_and_their_flag(source, sample, fillers, rows, items):
    *_, last = batch(source([sample] * 3), 2, max_shapes=2, real="real", fillers=fillers)
    assert len(last) == items
    assert {len(part) for part in tf.nest.flatten(last)} == {rows}


@ROUTES
def test_packed_fields_keep_their_filler_rows_and_say_so(source):
    samples = [({"x": x, "packed": x}, y) for x, y in PAIRS[:3]]
    options = {"layouts": {"0.packed": ab.Pack()}, "max_shapes": 1, "real": "real"}
    with pytest.warns(ab.BatchWarning, match=r"(?s)packed fields.*Keras would count.*fillers=True"):
        *_, last = batch(source(samples), 2, **options)
    assert last[2].numpy().tolist() == [True, False]
    with pytest.raises(ValueError, match="fillers=False cannot be kept"):
        batch(source(samples), 2, fillers=False, **options)


def test_batches_are_split_so_that_no_rank_repeats_a_sample():
    ranks = [list(batch(PAIRS, 5, rank=rank, world_size=4)) for rank in range(4)]
    assert [len(batches) for batches in ranks] == [3] * 4
    shapes_of(one for batches in ranks for one in batches)
    with pytest.warns(ab.BatchWarning, match=r"(?s)no sample left.*Keras would count"):
        *_, last = batch(PAIRS, 1, rank=3, world_size=4, real="real")
    assert last[2].numpy().tolist() == [False]


def test_splitting_static_batches_for_the_ranks_is_reported():
    with pytest.warns(ab.BatchWarning, match="split so that all ranks"):
        ranks = [batch(PAIRS, 8, max_shapes=2, rank=rank, world_size=4) for rank in range(4)]
    shapes_of(one for batches in ranks for one in batches)


def test_a_checkpoint_of_batches_with_filler_rows_resumes_under_the_option_that_its_error_names(tmp_path):
    def iterator(**options):
        return iter(batch(PAIRS, 4, max_shapes=4, real="real", **options))

    saved = iterator(fillers=True)
    next(saved)
    path = tf.train.Checkpoint(iterator=saved).write(str(tmp_path / "state"))
    refused, resumed = iterator(), iterator(fillers=True)
    with pytest.raises(tf.errors.OpError, match=r"(?s)Cannot resume.*fillers=True"):
        tf.train.Checkpoint(iterator=refused).read(path) and list(refused)
    tf.train.Checkpoint(iterator=resumed).read(path)
    assert [y.numpy().tolist() for _, y, _ in resumed] == [y.numpy().tolist() for _, y, _ in saved]


def test_a_pack_without_max_shapes_needs_no_filler_rows():
    samples = [({"padded": x, "packed": x}, y) for x, y in PAIRS[:9]]
    shapes = ab.BatchSampler([len(x) for x, _ in PAIRS[:9]], batch_size=4, max_shapes=1).shapes
    packed = {"0.packed": ab.Pack(offsets="offsets")}
    static = packed | {"0.padded": ab.Pad(axes=0, shapes=shapes)}
    for source in (samples, lambda: iter(samples), stream(samples)):
        batches = batch(source, 4, layouts=static, fill=0, real="real")
        assert np.concatenate([y for _, y, _ in batches]).tolist() == list(range(9))
    shares = [batch(samples, 4, layouts=packed, fill=0, real="real", rank=at, world_size=2) for at in (0, 1)]
    assert sorted(np.concatenate([y for share in shares for _, y, _ in share])) == list(range(9))
