"""A worker dies, a pass is abandoned or the program ends, at each of the moments that matter."""

import gc
import json
import multiprocessing.connection
import os
import signal
import struct
import threading
import time
import traceback
import weakref

import numpy as np
import pytest

from anybatch.paddle import DataLoader
from anybatch.paddle._loader import _workers
from tests.paddle.datasets import Rows, Stream, ids
from tests.support import run_python

DIED = r"has died \(signal 9"


def begin(loader):
    """A pass that has given one batch, and its workers."""
    before = set(multiprocessing.active_children())
    batches = iter(loader)
    next(batches)
    return batches, sorted(set(multiprocessing.active_children()) - before, key=lambda worker: worker.pid)


def kill(worker):
    os.kill(worker.pid, signal.SIGKILL)
    multiprocessing.connection.wait([worker.sentinel])


def test_a_worker_killed_while_the_caller_waits_is_an_error():
    def collate(samples):
        if samples[0]["id"] == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return samples

    # Paddle would notice only after this timeout, which is longer than the test's.
    with pytest.raises(RuntimeError, match=DIED):
        list(DataLoader(Rows(), num_workers=2, collate_fn=collate, timeout=600))


def test_a_worker_that_exits_is_named_with_its_code():
    with pytest.raises(RuntimeError, match=r"has died \(exit code 3"):
        list(DataLoader(Rows(), num_workers=2, collate_fn=lambda samples: os._exit(3)))


@pytest.mark.parametrize("which", [0, 1])
def test_a_death_during_the_step_is_raised_by_the_loader_and_not_inside_the_step(which):
    batches, workers = begin(DataLoader(Rows(100), num_workers=2))
    kill(workers[which])
    signal.raise_signal(signal.SIGCHLD)
    with pytest.raises(RuntimeError, match=DIED):
        list(batches)
    assert multiprocessing.connection.wait([workers[1 - which].sentinel], 20)
    # Ending quietly would pass for the end of the epoch.
    with pytest.raises(RuntimeError, match="cannot go on"):
        next(batches)


@pytest.mark.parametrize("which", [0, 1])
def test_a_pass_with_a_dead_worker_can_be_abandoned(which):
    batches, workers = begin(DataLoader(Rows(100), num_workers=2))
    kill(workers[which])
    del batches
    gc.collect()
    assert multiprocessing.connection.wait([workers[1 - which].sentinel], 20)


def send_half_a_message():
    frames = (frame.f_locals for frame, _ in traceback.walk_stack(None))
    queue = next(names["out_queue"] for names in frames if "out_queue" in names)
    queue._wlock.acquire()
    os.write(queue._writer.fileno(), struct.pack("!i", 1000) + b"the rest never comes")


def test_a_worker_that_leaves_in_the_middle_of_a_message_leaves_no_thread_behind():
    sent = multiprocessing.Event()

    def collate(samples):
        if not sent.is_set():
            send_half_a_message()
            sent.set()

    before = set(threading.enumerate())
    batches = iter(DataLoader(Rows(), num_workers=1, collate_fn=collate))
    started = set(threading.enumerate()) - before
    assert sent.wait(20)
    del batches
    for thread in started:
        thread.join(20)
    assert started
    assert not [thread for thread in started if thread.is_alive()]


def test_a_worker_killed_in_the_middle_of_a_message_is_an_error():
    def collate(samples):
        if samples[0]["id"] == 3:
            send_half_a_message()
            os.kill(os.getpid(), signal.SIGKILL)
        return samples

    with pytest.raises(RuntimeError, match=DIED):
        list(DataLoader(Rows(), num_workers=2, collate_fn=collate))


def test_a_worker_killed_before_its_batch_is_collected_is_an_error():
    def collate(samples):
        # The caller connects to the worker for the batch's memory. This one dies as it is called.
        multiprocessing.connection.deliver_challenge = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        return np.ones(1 << 20, "float32")

    with pytest.raises(RuntimeError, match=DIED):
        list(DataLoader(Rows(1), num_workers=1, collate_fn=collate))


def test_persistent_workers_are_replaced_after_a_death_between_passes():
    loader = DataLoader(Rows(6), batch_size=2, num_workers=2, persistent_workers=True)
    batches, workers = begin(loader)
    assert ids(batches) == [[2, 3], [4, 5]]
    kill(workers[0])
    assert ids(loader) == [[0, 1], [2, 3], [4, 5]]


def test_a_persistent_worker_killed_while_a_pass_begins_is_an_error():
    loader = DataLoader(Rows(6), batch_size=2, num_workers=2, persistent_workers=True)
    batches, workers = begin(loader)
    list(batches)
    # Stopped, it cannot answer the call to begin again, so the caller is still waiting when it dies.
    os.kill(workers[0].pid, signal.SIGSTOP)
    timer = threading.Timer(1, os.kill, (workers[0].pid, signal.SIGKILL))
    timer.start()
    try:
        outcome = ids(loader)
    except RuntimeError as error:
        outcome = str(error)
    timer.join()
    # On a machine that stalls for the whole second, the death comes first and the workers are replaced.
    assert "has died (signal 9" in outcome or outcome == [[0, 1], [2, 3], [4, 5]]


class Slow(Rows):
    """Logs where each read begins and ends. From sample 8 on, a read takes a while."""

    def __init__(self):
        super().__init__(100)
        self.log = []
        self.slowed = threading.Event()

    def __getitem__(self, index):
        self.log.append(("begin", index))
        if index >= 8:
            self.slowed.set()
            time.sleep(0.2)
        self.log.append(("end", index))
        return super().__getitem__(index)


@pytest.mark.parametrize("kind", ["indexed", "stream", "bucketed stream"])
def test_a_break_without_workers_lets_one_sample_finish_and_reads_no_more(kind):
    rows = dataset = Slow()
    if kind != "indexed":
        dataset = Stream()
        dataset.rows = rows
    options = {"budget": 1000, "buffer_size": 8} if kind == "bucketed stream" else {}
    before = set(threading.enumerate())
    batches = iter(DataLoader(dataset, batch_size=8, probe=0, **options))
    next(batches)
    assert rows.slowed.wait(20)
    del batches
    assert not set(threading.enumerate()) - before
    event, index = rows.log[-1]
    assert event == "end"
    assert index < 15, "it finished the batch"


def test_an_abandoned_pass_is_freed_without_the_garbage_collector():
    rows = Slow()
    alive = weakref.ref(rows)
    gc.disable()
    try:
        batches = iter(DataLoader(rows, batch_size=8, probe=0))
        assert rows.slowed.wait(20)
        del batches, rows
        # Paddle keeps the latest iterator.
        list(DataLoader(Rows(1)))
        assert alive() is None
    finally:
        gc.enable()


def test_a_read_that_blocks_holds_up_neither_the_break_nor_the_next_pass(monkeypatch):
    monkeypatch.setattr(_workers, "_SAMPLE_WAIT_SECONDS", 0.1)
    blocked, released = threading.Event(), threading.Event()

    class BlocksOnce(Rows):
        def __getitem__(self, index):
            if index == 1 and not blocked.is_set():
                blocked.set()
                released.wait()
            return super().__getitem__(index)

    loader = DataLoader(BlocksOnce(3), probe=0)
    for _ in loader:
        assert blocked.wait(20)
        break
    try:
        assert ids(loader) == [[0], [1], [2]]
    finally:
        released.set()


# Importing Paddle takes seconds, so one process forks a child for each ending. Each child exits in full.
# An abort is a race, but its cause is not: the child fails if a thread of the loader outlives the exit functions.
ENDINGS = """
import atexit, json, multiprocessing, os, signal, sys, threading, time

def check_threads():
    if reads != "blocked" and any("_thread_loop" in thread.name for thread in threading.enumerate()):
        os._exit(70)

atexit.register(check_threads)

import numpy as np
import paddle
from anybatch.paddle import DataLoader
from anybatch.paddle._loader import _workers

_workers._SAMPLE_WAIT_SECONDS = 0.3

class Indexed(paddle.io.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        if index >= 2:
            reading.set()
            if reads == "slow":
                time.sleep(0.1)
            while reads == "blocked":
                time.sleep(60)
            while reads == "endless":
                paddle.ones([64, 64]) + 1
        return np.ones(index % 3 + 1, "float32")

class Stream(paddle.io.IterableDataset):
    def __iter__(self):
        return map(Indexed().__getitem__, range(1000))

held = []

def train(dataset, workers, ending):
    options = {"num_workers": int(workers != "none"), "persistent_workers": workers == "persistent"}
    loader = DataLoader(Stream() if dataset == "stream" else Indexed(), batch_size=2, probe=0, **options)
    held.append(loader)
    if ending == "held":
        held.append(iter(loader))
        next(held[-1])
        reading.wait()
        # Paddle sees to its latest iterator only.
        list(DataLoader([1]))
        return
    for _ in loader:
        reading.wait()
        if ending == "raise":
            raise KeyError("in the loop")
        if ending == "exit":
            sys.exit(3)
        break

statuses = {}
for case in json.loads(sys.argv[1]):
    child = os.fork()
    if child == 0:
        signal.alarm(30)
        reading = multiprocessing.Event()
        reads, *arguments = case.split()
        # Only a thread that is blocked uses up this time.
        _workers._THREAD_WAIT_SECONDS = 0.1 if reads == "blocked" else 10
        train(*arguments)
        sys.exit()
    statuses[case] = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
print(json.dumps(statuses), flush=True)
os._exit(0)
"""


def test_a_program_that_ends_during_a_pass_exits_with_its_own_status():
    expected = {
        "slow indexed none break": 0,
        "slow stream none raise": 1,
        "slow indexed none held": 0,
        "endless indexed none exit": 3,
        "blocked stream none break": 0,
        "blocked indexed none held": 0,
        "slow stream workers held": 0,
        "endless indexed persistent break": 0,
    }
    done = run_python(["-c", ENDINGS, json.dumps(list(expected))], timeout=90)
    assert json.loads(done.stdout.splitlines()[-1]) == expected, done.stderr
