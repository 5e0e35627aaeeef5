"""`ab.collate` in `paddle.io.DataLoader`, against each way in which that loader hangs or changes data."""

import dataclasses
import threading
import traceback

import numpy as np
import paddle
import pytest

import anybatch as ab
from tests.paddle.datasets import Rows, ids

workers = pytest.mark.parametrize("workers", [0, 2])
thread_dies = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")


def load(samples, workers=0, collate=ab.collate, **options):
    options = options or {"batch_size": 2}
    return paddle.io.DataLoader(samples, num_workers=workers, collate_fn=collate, **options)


def with_a_grey_image():
    samples = [{"image": np.ones((9, 9, 3), "float32"), "id": at} for at in range(8)]
    samples[5]["image"] = np.ones((9, 9, 1), "float32")
    return samples


@workers
def test_our_error_is_raised_in_its_turn_with_dataset_indices(workers):
    batches = iter(load(with_a_grey_image(), workers))
    assert ids([next(batches), next(batches)]) == [[0, 1], [2, 3]]
    with pytest.raises(ab.BatchError, match=r"(?s)'image'.*dataset index 5 \(batch item 1\)") as caught:
        next(batches)
    assert "in check_shapes" in "".join(traceback.format_exception(caught.value))
    assert ids(batches) == [[6, 7]]


@thread_dies
def test_our_error_gets_through_a_function_of_the_users():
    batches = iter(load(with_a_grey_image(), collate=lambda samples: ab.collate(samples) | {"more": 1}))
    assert [next(batches)["more"], next(batches)["more"]] == [1, 1]
    with pytest.raises(ab.BatchError, match="'image'"):
        next(batches)


@workers
def test_a_function_of_the_users_can_catch_our_error(workers):
    def collate(samples):
        try:
            return ab.collate(samples)
        except ab.BatchError:
            return ab.collate(samples[:1])

    assert ids(load(with_a_grey_image(), workers, collate)) == [[0, 1], [2, 3], [4], [6, 7]]


def test_a_value_that_cannot_be_pickled_is_named():
    samples = [{"x": np.ones(2), "lock": threading.Lock()} for _ in range(2)]
    with pytest.raises(ab.BatchError, match=r"(?s)'lock'.*cannot be pickled"):
        list(load(samples, 2))
    assert list(next(iter(load(samples, 0, ab.Collate({"lock": ab.Drop()}))))) == ["x"]


@workers
@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([{"a": "x", "b": None}] * 3, [{"a": ["x", "x"], "b": [None, None]}, {"a": ["x"], "b": [None]}]),
        ([("a", "b")] * 3, [[["a", "a"], ["b", "b"]], [["a"], ["b"]]]),
        (["a", "b", "c"], [["a", "b"], ["c"]]),
    ],
    ids=["dict", "tuple", "text"],
)
def test_batches_with_no_array_arrive(workers, samples, expected):
    assert list(load(samples, workers)) == expected


def test_a_batch_with_no_sample_left_does_not_end_the_epoch_unnoticed():
    with pytest.raises(ab.BatchError, match="end of the epoch"):
        list(load([None, None, 1, 2], collate=ab.Collate(skip_none=True)))


@dataclasses.dataclass
class Record:
    x: object


def test_a_dataclass_arrives_as_a_dict_of_tensors():
    (batch,) = load([Record(np.ones(1)), Record(np.ones(2))])
    assert batch["x"].tolist() == [[1, 0], [1, 1]]
    assert isinstance(batch["x"], paddle.Tensor)


@pytest.mark.parametrize(
    "collate", [ab.collate, lambda samples: ab.collate(samples)], ids=["direct", "wrapped"]
)
def test_empty_arrays_get_through_shared_memory(collate):
    samples = [{"boxes": np.ones((count, 4), "float32")} for count in (0, 0, 1, 0, 0, 0)]
    boxes = [batch["boxes"] for batch in load(samples, 2, collate)]
    assert [(tuple(b.shape), b.dtype) for b in boxes] == [((2, n, 4), paddle.float32) for n in (0, 1, 0)]


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
@pytest.mark.parametrize("layout", [ab.Pad(), ab.Keep()], ids=["padded", "kept"])
def test_a_dtype_that_paddle_lacks_is_refused(dtype, layout):
    samples = [{"depth": np.full(2, 1000, dtype)}] * 2
    with pytest.raises(ab.BatchError, match=rf"(?s)'depth.*paddle has no {dtype}"):
        list(load(samples, collate=ab.Collate({"depth": layout})))
    (batch,) = load(samples, collate=ab.Collate({"depth": ab.Pad(dtype="float32")}))
    assert batch["depth"].tolist() == [[1000, 1000]] * 2


@pytest.mark.parametrize("array", [np.array(["a"]), np.array([None])], ids=["text", "objects"])
def test_an_array_that_would_kill_the_queue_is_refused(array):
    with pytest.raises(ab.BatchError, match="'names"):
        list(load([{"names": array}] * 2, collate=ab.Collate({"names": ab.Keep()})))


@workers
def test_bfloat16_arrives_as_bfloat16(workers):
    import ml_dtypes

    samples = [
        {"a": np.full(n, 1.5, ml_dtypes.bfloat16), "b": paddle.full([n], 2.5, "bfloat16")} for n in (1, 2)
    ]
    (batch,) = load(samples, workers, collate=ab.Collate(fill=0))
    assert batch["a"].dtype == batch["b"].dtype == paddle.bfloat16
    assert batch["a"].astype("float32").tolist() == [[1.5, 0], [1.5, 1.5]]
    assert batch["b"].astype("float32").tolist() == [[2.5, 0], [2.5, 2.5]]


class Transposed(Rows):
    def __getitem__(self, index):
        tensor = (paddle.arange(6.0).reshape([2, 3]) + index).T
        return {"x": tensor, "kept": tensor}


def test_tensors_from_quick_workers_arrive_with_their_values_in_order():
    batches = list(load(Transposed(120), 2, ab.Collate({"kept": ab.Keep()})))
    expected = [np.arange(6.0).reshape(2, 3).T + index for index in range(120)]
    np.testing.assert_array_equal(np.concatenate([batch["x"].numpy() for batch in batches]), expected)
    np.testing.assert_array_equal([one.numpy() for batch in batches for one in batch["kept"]], expected)


@pytest.mark.parametrize(("workers", "shared"), [(0, False), (2, False), (2, True)])
def test_large_batches_stay_intact_while_their_memory_is_used_again(workers, shared):
    samples = [np.full((3, 100 + index, 120), index + 1, "float32") for index in range(60)]
    batches = [*iter(load(samples, workers, batch_size=2, use_shared_memory=shared))]
    for at, batch in zip(range(0, 60, 2), batches, strict=True):
        np.testing.assert_array_equal(batch.numpy(), ab.collate(samples[at : at + 2]))


@workers
def test_text_that_looks_like_a_placeholder_stays_text(workers):
    (batch,) = load([{"x": 1.0, "name": "_paddle_field_0"}] * 2, workers)
    assert batch["name"] == ["_paddle_field_0"] * 2
    assert batch["x"].tolist() == [1, 1]


@workers
def test_our_sampler_serves_as_batch_sampler(workers):
    sampler = ab.BatchSampler([index % 5 + 1 for index in range(20)], budget=8)
    loader = load(Rows(20), workers, batch_sampler=sampler)
    assert ids(loader) == list(sampler)
    assert len(loader) == len(sampler)
