"""A worker dies at each of the moments that matter. The loader answers with its own error, or goes on."""

import gc
import multiprocessing.connection
import os
import signal
import struct
import threading
import traceback

import numpy as np
import pytest

from anybatch.paddle import DataLoader
from tests.paddle.datasets import Rows, ids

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
