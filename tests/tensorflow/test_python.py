import time
from pathlib import Path

import numpy as np
import pytest

import anybatch as ab
from anybatch._backends import get_backend
from anybatch._collate import aligned_empty
from tests.conformance import ramp
from tests.support import need
from tests.tensorflow.streams import random_sizes, tf

batch = ab.tensorflow.batch


def photos(count):
    return [{"id": at, "image": ramp(h, w, 3)} for at, (h, w) in enumerate(random_sizes(count))]


def ids(batches):
    return [one["id"].numpy()[one.get("real", ...)].tolist() for one in batches]


def shapes(spec):
    return tf.nest.map_structure(lambda part: part.shape.as_list(), spec)


def test_the_signature_fixes_only_channels_and_what_layouts_declare():
    samples = [{"image": ramp(9, 9, 3), "mel": ramp(7, 80), "label": ramp(9, 9), "y": 1}] * 40
    samples[17] = {"image": ramp(12, 8, 3), "mel": ramp(9, 80), "label": ramp(12, 8), "y": 2}
    dataset = batch(samples, 8, layouts={"mel": ab.Pad(axes=0, mask="frames")}, fill=0, drop_last=True)
    assert shapes(dataset.element_spec) == {
        "image": [8, None, None, 3],
        "mel": [8, None, 80],
        "frames": [8, None],
        "label": [8, None, None],
        "y": [8],
    }
    assert len(dataset) == 5
    assert [one["label"].shape[1] for one in dataset] == [9, 9, 12, 9, 9]


@pytest.mark.parametrize("late", [1.7, 2**40 + 1])
def test_a_late_value_is_never_cast_to_the_signature(late):
    def generate():
        return ({"y": np.array([value], np.int32 if value == 1 else None)} for value in [1] * 10 + [late])

    stock = tf.data.Dataset.from_generator(generate, output_signature={"y": tf.TensorSpec([1], tf.int32)})
    assert list(stock.as_numpy_iterator())[-1]["y"] == 1
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)'y'.*signature int32.*index 10.*dtype="):
        list(batch(generate, 1))


def test_text_lists_and_missing_fields_become_tensors():
    samples = [
        {"file": Path("a.jpg"), "captions": ["één", "two"], "tokens": [1, 2], "boxes": ramp(1, 4)},
        {"file": "b.jpg", "captions": [], "tokens": [3]},
    ]
    first, second = batch(samples, 1, fill=0, layouts={"boxes": ab.Pad(empty=(0, 4))})
    assert (first["file"].numpy().tolist(), first["captions"].to_list()) == (
        [b"a.jpg"],
        [["één".encode(), b"two"]],
    )
    assert (second["captions"].to_list(), second["boxes"].shape) == ([[]], (1, 0, 4))


def test_an_object_that_tf_data_cannot_carry_is_named():
    samples = [{"x": 1.0, "objects": [{"box": [1.0, 2.0]}]}]
    with pytest.raises(ab.BatchError, match=r"(?s)'objects'.*Drop\(\).*Fields\(\)"):
        batch(samples, 1)
    (one,) = batch(samples, 1, layouts={"objects": ab.Fields(), "objects.box": ab.Pad()})
    assert one["objects"]["box"].shape == (1, 1, 2)


def test_each_pass_has_a_new_order_that_the_seed_alone_decides():
    def passes(global_seed, **options):
        tf.random.set_seed(global_seed)
        dataset = batch(photos(20), 4, shuffle=True, bucket_by="image", **options)
        return ids(dataset), ids(dataset)

    try:
        first, second = passes(1)
        assert first != second
        assert passes(2, num_workers=2) == (first, second) != passes(1, seed=1)
        ranks = [passes(rank, rank=rank, world_size=2, real="real")[1] for rank in range(2)]
    finally:
        tf.random.set_seed(None)
    assert sorted(index for rank in ranks for one in rank for index in one) == list(range(20))


@pytest.mark.parametrize("done", [2, 5, 7])
def test_the_iterator_resumes_from_a_checkpoint_across_epochs(tmp_path, done):
    def make():
        return iter(batch(photos(20), 4, shuffle=True, bucket=True).repeat(3))

    iterator = make()
    before = ids(next(iterator) for _ in range(done))
    path = tf.train.Checkpoint(iterator=iterator).save(tmp_path / "state")
    fresh = make()
    tf.train.Checkpoint(iterator=fresh).restore(path)
    rest = ids(iterator)
    assert ids(fresh) == rest
    everything = before + rest
    assert everything[:5] != everything[5:10] != everything[10:]


def test_static_shapes_and_budgets_come_from_the_planner():
    dataset = batch(photos(30), budget=3000, max_shapes=2, real="real")
    found = {tuple(one["image"].shape) for one in dataset}
    assert len(found) == 2
    assert max(np.prod(shape[:3]) for shape in found) <= 3000
    assert sorted(index for one in ids(dataset) for index in one) == list(range(30))


def test_a_stream_is_bucketed_as_it_is_read():
    dataset = batch(lambda: iter(photos(30)), budget=3000)
    assert max(np.prod(one["image"].shape[:3]) for one in dataset) <= 3000
    assert sorted(index for one in ids(dataset) for index in one) == list(range(30))


def test_an_error_in_the_dataset_keeps_its_text():
    class Broken(list):
        def __getitem__(self, index):
            if index == 1:
                raise OSError("1.jpg is truncated")
            return super().__getitem__(index)

    with pytest.raises(tf.errors.OpError, match=r"1\.jpg is truncated"):
        list(batch(Broken(photos(3)), 2))


def test_an_aligned_buffer_is_shared_both_ways():
    backend, buffer = get_backend("tensorflow"), aligned_empty((64, 64), np.dtype("float32"))
    assert backend.to_numpy(backend.from_numpy(buffer)).ctypes.data == buffer.ctypes.data


def test_a_misaligned_buffer_is_copied():
    backend, buffer = get_backend("tensorflow"), aligned_empty((4100,), np.dtype("float32"))[4:]
    buffer[:] = 1
    tensor = backend.from_numpy(buffer)
    assert not np.shares_memory(backend.to_numpy(tensor), buffer)
    assert float(tf.reduce_sum(tensor * 2)) == 8192


def test_bfloat16_is_padded_as_bfloat16():
    samples = [tf.fill([n], tf.constant(1.5, tf.bfloat16)) for n in (1, 2)]
    graph = tf.data.Dataset.range(1, 3).map(lambda n: tf.fill([n], tf.constant(1.5, tf.bfloat16)))
    for one in ab.Collate(fill=-1)(samples), *batch(samples, 2, fill=-1), *batch(graph, 2, fill=-1):
        assert (one.dtype, tf.cast(one, tf.float32).numpy().tolist()) == (
            tf.bfloat16,
            [[1.5, -1], [1.5, 1.5]],
        )


def test_masked_means_work_in_a_graph_with_unknown_shapes():
    def mean(batch, sizes):
        return ab.masked.mean(batch, ab.mask(sizes[""], like=batch), axis=1)

    dataset = batch([ramp(1), ramp(3)], 2, with_sizes=True).map(mean)
    assert [means.numpy().tolist() for means in dataset] == [[1, 2]]


@pytest.mark.parametrize("workers", [0, 2])
def test_only_workers_read_at_once_and_a_pass_can_be_left_while_they_do(workers):
    reading, most = [], []

    class Slow(list):
        def __getitem__(self, index):
            reading.append(index)
            most.append(len(reading))
            time.sleep(0.003)
            reading.pop()
            return super().__getitem__(index)

    dataset = batch(Slow(photos(40)), 2, num_workers=workers)
    assert len(ids(dataset)) == 20
    assert max(most) <= max(workers, 1)
    assert ids(next(iter(dataset)) for _ in range(3)) == [[0, 1]] * 3


@pytest.mark.parametrize("options", [{}, {"bucket": True}])
def test_a_stream_is_opened_once_a_pass_and_keeps_its_head(options):
    samples, opened = iter(photos(30)), []
    batches = batch(lambda: opened.append(True) or samples, 4, **options)
    assert sorted(index for one in ids(batches) for index in one) == list(range(30))
    assert len(opened) == 1


def test_an_indexed_dataset_is_read_once_a_pass():
    class Doubling:
        def __init__(self):
            self.waves = [np.ones(length, np.float32) for length in range(5, 25)]

        def __len__(self):
            return 20

        def __getitem__(self, index):
            self.waves[index] *= 2
            return self.waves[index]

    dataset = Doubling()
    assert {float(tf.reduce_max(one)) for one in batch(dataset, 4, bucket=True)} == {2}
    assert {float(wave.max()) for wave in dataset.waves} == {2}


def test_a_stream_with_set_epoch_keeps_its_head_unless_it_is_told_another_epoch():
    class Epochs:
        def __init__(self, once):
            self.epoch, self.samples = 0, iter(photos(20)) if once else photos(20)

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            shift = 100 * self.epoch
            return ({**sample, "id": sample["id"] + shift} for sample in self.samples)

    assert ids(batch(Epochs(once=True), 20)) == [list(range(20))]
    batches = batch(stream := Epochs(once=False), 20)
    stream.set_epoch(1)
    assert ids(batches) == [list(range(100, 120))]


def test_a_hugging_face_dataset_in_the_tensorflow_format():
    rows = {
        "routes": [[[1.0], [1.0, 2.0]], [[1.0], [2.0]], []],
        "ids": [[1], [2, 3], []],
        "text": list("abc"),
    }
    dataset = need("datasets").Dataset.from_dict(rows).with_format("tensorflow")
    layouts = {"routes": ab.Pad(empty=(0, 0))}
    (loaded,) = ab.tensorflow.batch(dataset, 3, layouts=layouts, fill=0)
    assert loaded["routes"].numpy().tolist() == [[[1, 0], [1, 2]], [[1, 0], [2, 0]], [[0, 0], [0, 0]]]
    assert loaded["text"].numpy().tolist() == [b"a", b"b", b"c"]
    sliced = ab.Collate(fill=0)(dataset.select_columns("ids")[:3])
    assert sliced["ids"].numpy().tolist() == loaded["ids"].numpy().tolist() == [[1, 0], [2, 3], [0, 0]]
