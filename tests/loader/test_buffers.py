"""Shared buffers are reused, but never under a view that still lives."""

import copy
import gc
import multiprocessing
import pickle
import random
import sys
import threading
import time
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils import data

import anybatch as ab
from anybatch._transport import _segments
from anybatch.torch import DataLoader
from tests.loader.datasets import Images, as_tuples, check
from tests.loader.resources import segments
from tests.support import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="buffers are recycled on Linux only")

LOADERS = pytest.mark.parametrize("loader", [DataLoader, partial(data.DataLoader, collate_fn=ab.collate)])

VIEWS = {
    "slice": lambda image: image[0, 0, :9],
    "numpy": lambda image: image.numpy()[0, 0, :9],
    "detached": lambda image: image.detach()[0, 0, :9],
    "dlpack": lambda image: np.from_dlpack(image[0, 0, :9]),
    "memoryview": lambda image: memoryview(image.numpy()[0, 0, 0]),
    "storage": lambda image: torch.empty(0).set_(image.untyped_storage(), image.storage_offset(), (9,)),
    "pickled": lambda image: pickle.loads(pickle.dumps(image))[0, 0, :9],
    "copied": lambda image: copy.deepcopy(image)[0, 0, :9],
}


@LOADERS
def test_a_list_of_all_batches_stays_intact(loader):
    loader = loader(Images(100), batch_size=2, num_workers=1, persistent_workers=True)
    first = list(loader)
    for batch in loader:
        batch["image"].fill_(-1)
    del loader
    gc.collect()
    assert [index for batch in first for index in check(batch)] == list(range(100))


@LOADERS
def test_any_view_keeps_its_buffer_from_reuse(loader):
    kept, chance = [], random.Random(0)
    for batch in loader(Images(240), batch_size=2, num_workers=2):
        index = check(batch)[0]
        if chance.random() < 0.4:
            name = chance.choice(list(VIEWS))
            kept.append((name, index, VIEWS[name](batch["image"])))
        if len(kept) > 20:
            kept.pop(chance.randrange(len(kept)))
        assert [name for name, index, view in kept if np.asarray(view).flat[0] != index + 1] == []


def test_a_batch_saved_for_backward_is_not_overwritten():
    weight, loss = torch.ones((), requires_grad=True), 0
    for batch in DataLoader(Images(40), 2, num_workers=1):
        loss = loss + (batch["image"][:, 0, 0, 0] * weight).sum()
    loss.backward()
    assert weight.grad == sum(range(1, 41))


def test_a_forked_child_keeps_its_view_when_the_parent_lets_go():
    def wait_then_check(batch, go):
        sys.exit(not go.wait(30) or check(batch) != [0, 1])

    fork, batches = multiprocessing.get_context("fork"), iter(DataLoader(Images(40), 2, num_workers=1))
    go = fork.Event()
    child = fork.Process(target=wait_then_check, args=(next(batches), go))
    child.start()
    assert len(list(map(check, batches))) == 19
    go.set()
    child.join(30)
    assert child.exitcode == 0


def test_buffers_are_reused_and_rewritten_in_full():
    seen = set()
    for batch in DataLoader(Images(120), 2, True, num_workers=1):
        check(batch)
        batch["image"].fill_(-1)
        seen |= segments()
    assert 0 < len(seen) <= 8


@LOADERS
def test_holding_a_small_field_holds_no_buffer_and_no_descriptor(loader):
    process, before = pytest.importorskip("psutil").Process(), segments()
    labels, descriptors = [], []
    for batch in loader(Images(300), batch_size=2, num_workers=1):
        labels.append((batch["id"], batch["boxes"]))
        descriptors.append(process.num_fds())
    del batch
    assert segments() <= before
    assert max(descriptors[100:]) <= max(descriptors[:20]) + 2
    assert torch.cat([ids for ids, _ in labels]).tolist() == list(range(300))


@pytest.mark.parametrize(
    "loader",
    [
        partial(data.DataLoader, collate_fn=ab.Collate({"": ab.Keep()})),
        partial(DataLoader, collate_fn=as_tuples),
        partial(DataLoader, fill=0),
    ],
    ids=["kept", "the user's own", "padded"],
)
def test_a_batch_of_more_tensors_than_descriptors_travels_as_one_buffer(loader):
    samples = [{key: torch.full((600 + at,), float(key)) for key in range(600)} for at in range(2)]
    before = segments()
    (batch,) = loader(samples, batch_size=2, num_workers=1)
    assert len(segments() - before) <= 1
    last = batch[1][599] if isinstance(batch, list) else batch[599][1]
    assert torch.equal(last, samples[1][599])
    assert not samples[1][599].is_shared()
    assert not last.is_shared()


def test_two_loaders_at_once():
    first, second = (DataLoader(Images(40), 2, shuffle, num_workers=1) for shuffle in (False, True))
    seen = [(check(a), check(b)) for a, b in zip(first, second)]
    assert sorted(index for _, indices in seen for index in indices) == list(range(40))


def test_abandoned_iterators_leave_nothing_behind():
    process, loader = pytest.importorskip("psutil").Process(), DataLoader(Images(100), 2, num_workers=2)
    states, others = [], set(threading.enumerate())
    for _ in range(4):
        check(next(iter(loader)))
        gc.collect()
        # A closed queue leaves it to its feeder thread to close the pipes.
        for thread in set(threading.enumerate()) - others:
            thread.join(20)
            assert not thread.is_alive()
        states.append((segments(), process.num_fds(), len(process.children())))
    assert states[-1] == states[1]


def send_on(batch, queue):
    queue.put(batch)
    return queue.get(timeout=30)


@LOADERS
@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_batch_and_its_numpy_view_outlive_a_queue(loader, num_workers):
    queue, kept = multiprocessing.get_context("fork").Queue(), []
    for batch in loader(Images(40), batch_size=2, num_workers=num_workers):
        view = batch["image"].numpy()
        assert check(send_on(batch, queue)) == check(batch)
        kept.append((view, view.copy()))
    del batch
    gc.collect()
    assert all(np.array_equal(view, saved) for view, saved in kept)
    queue.close()
    queue.join_thread()


def test_forking_in_the_loop_strands_no_buffer():
    loader = DataLoader(Images(80), 2, num_workers=1, persistent_workers=True)
    most, inherited = 0, segments()
    for batch in loader:
        child = multiprocessing.get_context("fork").Process(target=check, args=(batch,))
        child.start()
        child.join(30)
        assert child.exitcode == 0
        most = max(most, len(segments(loader._iterator._workers[0].pid) - inherited))
    assert 0 < most <= 8


def test_an_idle_worker_gives_back_the_buffers_of_batches_that_were_held(monkeypatch):
    monkeypatch.setattr(_segments, "_IDLE_SECONDS", 0.2)
    loader = DataLoader(Images(40), 2, num_workers=1, persistent_workers=True)
    inherited = segments()
    held = list(loader)
    worker = loader._iterator._workers[0].pid
    assert len(segments(worker) - inherited) >= 20
    del held
    deadline = time.monotonic() + 20
    while len(segments(worker) - inherited) > 3 and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(segments(worker) - inherited) <= 3


@LOADERS
def test_equal_shapes_take_the_shortcut_and_their_views_outlive_a_queue(loader, monkeypatch):
    monkeypatch.delattr(ab.Collate.__base__, "_read")
    samples = [(torch.full((3, 64, 64), float(index)), index) for index in range(40)]
    queue, kept = multiprocessing.get_context("fork").Queue(), []
    for batch in loader(samples, batch_size=2):
        views = [tensor.numpy() for tensor in batch]
        send_on(batch, queue)
        kept.append(views)
    assert [labels.tolist() for _, labels in kept] == [[index, index + 1] for index in range(0, 40, 2)]
    assert all((images == labels[:, None, None, None]).all() for images, labels in kept)
    queue.close()
    queue.join_thread()


def test_buffers_are_shared_on_a_python_built_without_memfd_create():
    program = (
        "import os; vars(os).pop('memfd_create', None); from anybatch._transport import _segments;"
        "lease = _segments.take(1 << 20); print(_segments.AVAILABLE, os.get_inheritable(lease._segment.descriptor));"
        "print('memfd:anybatch' in open('/proc/self/maps').read())"
    )
    assert run_python(["-c", program]).stdout.split() == ["True", "False", "True"]
