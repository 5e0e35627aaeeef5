"""`anybatch.paddle.DataLoader` as a stock loader that never hangs and never changes data."""

import dataclasses
import gc
import inspect
import multiprocessing
import os
import select
import signal
import subprocess
import sys
import threading
import time
import traceback

import numpy as np
import paddle
import pytest

import anybatch as ab
from anybatch.paddle import DataLoader
from tests.paddle.datasets import Rows, Stream, ids

workers = pytest.mark.parametrize("workers", [0, 2])


def text_of(caught):
    return "".join(traceback.format_exception(caught.value))


def test_stock_arguments_keep_their_names_and_places():
    stock = list(inspect.signature(paddle.io.DataLoader).parameters)
    assert list(inspect.signature(DataLoader).parameters)[: len(stock)] == stock
    loader = DataLoader(Rows(5), None, None, True, None, 2, False, True, None, 0, False, prefetch_factor=3)
    assert isinstance(loader, paddle.io.DataLoader)
    assert (len(loader), len(iter(loader))) == (2, 2)
    assert (loader.use_buffer_reader, loader.prefetch_factor) == (False, 3)
    assert ids(loader()) == [[0, 1], [2, 3]]


def test_every_stock_argument_can_be_given_by_position():
    stock = inspect.signature(paddle.io.DataLoader).parameters
    arguments = {name: parameter.default for name, parameter in stock.items()}
    arguments |= {"dataset": Rows(5), "prefetch_factor": 3, "timeout": 7, "persistent_workers": True}
    loader = DataLoader(*arguments.values())
    assert (loader.prefetch_factor, loader.timeout, loader._persistent_workers) == (3, 7, True)


def test_a_mistyped_option_is_answered_with_the_nearest():
    with pytest.raises(TypeError, match=r"no option 'max_shape'\. Did you mean 'max_shapes'"):
        DataLoader(Rows(5), max_shape=4)


def test_the_shuffled_order_is_the_stock_one():
    orders = []
    for kind in (paddle.io.DataLoader, DataLoader):
        np.random.seed(3)
        orders.append(ids(kind([{"id": at} for at in range(20)], batch_size=4, shuffle=True)))
    assert orders[0] == orders[1] != np.arange(20).reshape(5, 4).tolist()


@workers
def test_an_error_in_the_dataset_is_raised_in_its_turn(workers):
    batches = iter(DataLoader(Rows(8, broken=5), batch_size=2, num_workers=workers))
    assert ids([next(batches), next(batches)]) == [[0, 1], [2, 3]]
    with pytest.raises(KeyError, match="no such file") as caught:
        next(batches)
    assert "in __getitem__\n    raise self.error" in text_of(caught)
    assert "dataset index 5" in text_of(caught)
    assert ids(batches) == [[6, 7]]


@workers
def test_an_error_in_collate_fn_is_raised(workers):
    with pytest.raises(ValueError, match="same shape") as caught:
        list(
            DataLoader(
                Rows(),
                batch_size=2,
                num_workers=workers,
                collate_fn=paddle.io.dataloader.collate.default_collate_fn,
            )
        )
    assert "in default_collate_fn" in text_of(caught)
    assert "dataset indices 0, 1" in text_of(caught)


@workers
def test_an_error_in_the_sampler_is_raised_after_its_good_batches(workers):
    def sampler():
        yield from ([at] for at in range(7))
        raise OSError("the index is gone")

    received = []
    with pytest.raises(OSError, match="index is gone") as caught:
        received.extend(iter(DataLoader(Rows(), batch_sampler=sampler(), num_workers=workers)))
    assert ids(received) == [[at] for at in range(7)]
    assert "in sampler" in text_of(caught)


class TwoArguments(Exception):
    def __init__(self, path, line):
        super().__init__(f"{path}:{line}")


@pytest.mark.parametrize(
    ("workers", "error", "arrives_as", "words"),
    [
        (0, StopIteration(), ab.BatchError, "StopIteration"),
        (2, StopIteration(), ab.BatchError, "StopIteration"),
        (0, SystemExit("enough"), SystemExit, "enough"),
        (2, TwoArguments("a.txt", 3), RuntimeError, "TwoArguments: a.txt:3"),
    ],
)
def test_awkward_errors_arrive_too(workers, error, arrives_as, words):
    with pytest.raises(arrives_as, match=words):
        list(DataLoader(Rows(4, 1, error), num_workers=workers, probe=0))


def test_a_batch_that_cannot_be_pickled_is_an_error():
    with pytest.raises(ab.BatchError, match="dataset indices 0 cannot be pickled"):
        list(DataLoader(Rows(), num_workers=2, collate_fn=lambda samples: threading.Lock()))


def test_worker_init_fn_sees_the_dataset_and_its_error_is_raised():
    def start(worker):
        assert type(paddle.io.get_worker_info().dataset) is Rows
        paddle.io.get_worker_info().dataset.broken = 1 // (worker - 1)

    batches = iter(DataLoader(Rows(), num_workers=2, worker_init_fn=start))
    assert ids([next(batches)]) == [[0]]
    with pytest.raises(ZeroDivisionError):
        next(batches)


@dataclasses.dataclass
class Record:
    x: object


@workers
def test_whatever_collate_fn_returns_arrives(workers):
    grid = np.arange(6.0).reshape(2, 3)
    results = [
        None,
        "_paddle_field_0",
        {"names": ["a"], "range": range(2)},
        Record(grid.T),
        (np.zeros((2, 0, 4), "float32"), np.array(3), paddle.to_tensor(grid).T, grid.astype(">f8")),
        [np.array([1000], "uint16"), np.array([1], "uint32"), np.array(["a"]), np.array([None])],
    ]
    got = list(DataLoader(range(6), num_workers=workers, collate_fn=lambda samples: results[samples[0]]))
    assert got[:3] == results[:3]
    assert all(isinstance(tensor, paddle.Tensor) for tensor in (got[3].x, *got[4]))
    assert (got[3].x + 0).tolist() == (got[4][2] + 0).tolist() == grid.T.tolist()
    assert (tuple(got[4][0].shape), got[4][1].tolist(), got[4][3].tolist()) == ((2, 0, 4), 3, grid.tolist())
    assert [(type(a), a.dtype, a.tolist()) for a in got[5]] == [
        (type(a), a.dtype, a.tolist()) for a in results[5]
    ]


def test_writing_to_a_batch_leaves_the_dataset_alone():
    samples = [{"x": np.ones(3, "float32")}]
    (batch,) = DataLoader(samples, batch_size=None)
    batch["x"].zero_()
    assert samples[0]["x"].tolist() == [1, 1, 1]


class Images(Rows):
    def __getitem__(self, index):
        image = np.full((3, 100 + index, 120), index + 1, "float32")
        return {"image": image, "kept": paddle.to_tensor(image), "half": paddle.full([2], index, "bfloat16")}


@pytest.mark.parametrize("shared", [True, False])
def test_large_batches_stay_intact_while_later_ones_are_written(shared):
    options = {"num_workers": 2, "use_shared_memory": shared, "layouts": {"kept": ab.Keep()}}
    kept = [batch for at, batch in enumerate(DataLoader(Images(40), batch_size=2, **options)) if at % 3 == 0]
    for batch, first in zip(kept, range(0, 40, 6), strict=True):
        images = [Images()[first + at]["image"] for at in (0, 1)]
        np.testing.assert_array_equal(batch["image"].numpy(), ab.collate(images))
        np.testing.assert_array_equal(batch["kept"][1].numpy(), images[1])
        assert batch["half"].astype("float32")[:, 0].tolist() == [first, first + 1]


@workers
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_stream_arrives_as_from_the_stock_loader(workers, drop_last):
    options = {"batch_size": 2, "num_workers": workers, "drop_last": drop_last}
    stock = ids(batch for batch in paddle.io.DataLoader(Stream(11), collate_fn=ab.collate, **options))
    assert ids(list(DataLoader(Stream(11), **options))) == stock


@workers
def test_an_error_in_a_stream_is_raised(workers):
    with pytest.raises(KeyError, match="no such file"):
        list(DataLoader(Stream(broken=5), batch_size=2, num_workers=workers))


@pytest.mark.parametrize("dataset", [Rows(13), Stream(13)], ids=["indexed", "stream"])
def test_persistent_workers_give_whole_passes_after_a_broken_off_one(dataset):
    def collate(samples):
        return ab.collate(samples) | {"process": os.getpid()}

    loader = DataLoader(dataset, batch_size=2, num_workers=2, persistent_workers=True, collate_fn=collate)
    first = list(loader)
    abandoned = iter(loader)
    next(abandoned)
    third = list(loader)
    assert sorted(np.concatenate(ids(first))) == list(range(13))
    assert ids(third) == ids(first)
    assert {batch["process"] for batch in third} == {batch["process"] for batch in first}
    with pytest.raises(RuntimeError, match="later pass"):
        next(abandoned)


@workers
def test_leaving_the_loop_ends_its_thread_and_workers(workers):
    gc.collect()
    before = {*multiprocessing.active_children(), *threading.enumerate()}
    for _ in DataLoader(Rows(100), num_workers=workers, timeout=1):
        started = {*multiprocessing.active_children(), *threading.enumerate()} - before
        break
    assert started
    deadline = time.monotonic() + 20
    while any(one.is_alive() for one in started) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not [one for one in started if one.is_alive()]


def test_a_new_worker_does_not_hang_on_the_garbage_of_an_old_pass():
    gc.disable()
    try:
        cycle = [iter(DataLoader(Rows(2), num_workers=1, timeout=1))]
        list(cycle[0])
        time.sleep(1.2)  # Paddle's thread lets go of the iterator after one timeout.
        cycle.append(cycle)
        del cycle
        assert ids(DataLoader(Rows(1), num_workers=1, worker_init_fn=lambda _: gc.collect())) == [[0]]
    finally:
        gc.enable()


BUSY_FORK = """
import os, signal, time
held = []

def allocate():
    signal.alarm(20)
    held.clear()
    [[] for _ in range(2_000_000)]
    signal.alarm(0)

os.register_at_fork(after_in_child=allocate)
from anybatch.paddle import DataLoader
old = DataLoader([1, 2], num_workers=1, timeout=1)
cycle = [iter(old)]
list(cycle[0])
time.sleep(1.2)
cycle.append(cycle)
held.append(cycle)
del cycle
print(len(list(DataLoader([1, 2, 3], num_workers=1))))
"""


def test_a_new_worker_does_not_hang_when_another_fork_hook_sets_off_a_collection():
    done = subprocess.run([sys.executable, "-c", BUSY_FORK], capture_output=True, text=True, timeout=90)
    assert done.stdout == "3\n", done.stderr


@pytest.mark.parametrize("enabled", [True, False])
def test_garbage_collection_stays_as_the_user_set_it(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        assert list(DataLoader(Rows(1), num_workers=1, collate_fn=lambda _: gc.isenabled())) == [enabled]
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_workers_end_when_their_caller_is_killed():
    reading, writing = os.pipe()

    def train():
        for _ in DataLoader(Rows(100), num_workers=2):
            os.kill(os.getpid(), signal.SIGKILL)

    caller = multiprocessing.get_context("fork").Process(target=train)
    caller.start()
    os.close(writing)
    with open(reading, "rb") as pipe:
        assert select.select([pipe], [], [], 20)[0], "a worker still holds the pipe"
    caller.join()
    assert caller.exitcode == -signal.SIGKILL


@pytest.fixture
def static_graph():
    paddle.enable_static()
    with paddle.static.program_guard(paddle.static.Program()):
        yield
    paddle.disable_static()


@workers
def test_a_static_graph_is_fed_through_paddles_own_queue(static_graph, workers):
    boxes = paddle.static.data("boxes", [None, None, 4], "float32")
    shape = paddle.shape(boxes)
    # Paddle 2.6 cannot add up a tensor with no elements.
    total = paddle.concat([boxes, paddle.zeros([2, 1, 4])], axis=1).sum()
    samples = [{"boxes": np.ones((count, 4), "float32"), "name": "a"} for count in (1, 3, 0, 0)]
    loader = DataLoader(samples, [boxes], return_list=False, batch_size=2, num_workers=workers)
    executor = paddle.static.Executor()
    results = [executor.run(feed=feed[0], fetch_list=[total, shape]) for feed in loader]
    assert [(each[0], each[1].tolist()) for each in results] == [(16, [2, 3, 4]), (0, [2, 0, 4])]
    with pytest.raises(KeyError, match="no such file"):
        list(DataLoader(Rows(4, broken=2), num_workers=workers))


@workers
@pytest.mark.skipif(not paddle.device.cuda.device_count(), reason="needs a GPU")
def test_batches_arrive_on_the_gpu(workers):
    samples = [{"boxes": np.ones((count, 4), "float32")} for count in (1, 3, 0, 0)]
    batches = list(DataLoader(samples, places="gpu:0", batch_size=2, num_workers=workers))
    assert [float(batch["boxes"].sum()) for batch in batches] == [16, 0]
    assert not any(batch["boxes"].place.is_cpu_place() for batch in batches)


@pytest.mark.filterwarnings("ignore:To copy construct from a tensor")
def test_paddles_high_level_model_fits_on_it():
    class Mean(paddle.nn.Linear):
        def forward(self, x):
            return super().forward(x.sum(1))

    model = paddle.Model(Mean(2, 1))
    model.prepare(paddle.optimizer.SGD(0.01, model.parameters()), paddle.nn.MSELoss())
    samples = [(np.ones((n, 2), "float32"), np.full(1, n, "float32")) for n in (1, 2, 3, 4) * 2]
    loader = DataLoader(samples, batch_size=2, bucket=True, shuffle=True)
    model.fit(loader, epochs=4, verbose=0)
    assert model.evaluate(loader, verbose=0)["loss"][0] < 0.5


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"collate_fn": list, "fill": 0}, r"anybatch.Collate\(fill=0\)"),
        ({"batch_sampler": [[0]], "bucket": True}, "cannot go with batch_sampler"),
        ({"batch_size": None, "fill": 0}, "nothing is collated"),
        ({"mixing": 2}, "bucket=True"),
        ({"places": ["cpu", "cpu"]}, "one device"),
    ],
)
def test_options_that_contradict_each_other_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        DataLoader(Rows(), **options)
