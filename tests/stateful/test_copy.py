"""Dtypes and sizes come from a copy of the dataset. Where there can be none, the loader asks for them."""

import mmap
import multiprocessing
import os
import queue
import socket
import sqlite3
import threading
import time

import numpy as np
import pytest
import torch

import anybatch as ab
from anybatch._sizes import _copy, _fork
from anybatch.torch import DataLoader
from tests.stateful import datasets

forks = pytest.mark.skipif(not _fork.AVAILABLE, reason="only on Linux is the copy a forked process")
TYPED = {"labels": ab.Pad(fill=-1, dtype="int64")}


class Labelled:
    """The first batch of two has no labels at all, so only another sample can show their dtype."""

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.touch(index)
        return {"wave": np.ones(index + 5, np.float32), "labels": [7] * (index // 2)}

    def touch(self, index):
        pass


def first_labels(dataset, **options):
    return next(iter(DataLoader(dataset, 2, fill=-1, **options)))["labels"]


@forks
def test_shared_memory_logs_and_databases_show_no_read(tmp_path, capfd):
    class Recording(Labelled):
        def touch(self, index):
            counter.value += 1
            table[index] = nameless[index] = 1
            print("read", index, file=log, flush=True)
            print("read", index, flush=True)
            assert database.execute("select count(*) from rows").fetchone() == (0,)

    counter = multiprocessing.Value("i", 0)
    table = np.memmap(tmp_path / "table", np.uint8, "w+", shape=12)
    nameless = np.frombuffer(mmap.mmap(-1, 12), np.uint8)
    database = sqlite3.connect(tmp_path / "database")
    database.execute("create table rows (value)")
    with open(tmp_path / "log", "w") as log:
        loader = DataLoader(Recording(), 2, fill=-1, bucket=True)
        assert (counter.value, table.sum(), (tmp_path / "log").read_text()) == (0, 0, "")
        assert not nameless.any()
        assert capfd.readouterr().out == ""
        assert {batch["labels"].dtype for batch in loader} == {torch.int64}
    assert counter.value == 12
    database.close()


@forks
def test_a_dataset_that_reads_a_connection_keeps_its_data_and_is_asked_for_dtype_and_sizes():
    class Remote(Labelled):
        def touch(self, index):
            assert self.near.recv(1) == bytes([index])

    dataset = Remote()
    dataset.near, far = socket.socketpair()
    with dataset.near, far:
        far.sendall(bytes([0, 1, *range(12)]))
        with pytest.raises(ab.BatchError, match=r"(?s)labels.*dtype=DTYPE"):
            first_labels(dataset)
        with pytest.raises(ab.BatchError, match="sizes="):
            DataLoader(dataset, 2, bucket=True, fill=-1)
        loader = DataLoader(dataset, 2, layouts=TYPED)
        assert [batch["labels"].dtype for batch in loader] == [torch.int64] * 6


@forks
def test_a_dataset_that_waits_for_a_thread_is_cloned_or_refused_and_never_hangs(monkeypatch):
    monkeypatch.setattr(_copy, "_STALL_SECONDS", 0.2)
    requests, answers = queue.Queue(), queue.Queue()

    def serve():
        for index in iter(requests.get, None):
            answers.put(index)

    class Served(Labelled):
        reads = 0

        def touch(self, index):
            self.reads += 1
            requests.put(index)
            assert answers.get() == index

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    dataset = Served()
    assert first_labels(dataset).dtype == torch.int64
    assert dataset.reads == 2

    dataset.lock = threading.Lock()
    with pytest.raises(ab.BatchError, match=r"sizes=ab.find_sizes\(dataset, num_workers=0\)"):
        DataLoader(dataset, 2, bucket=True, fill=-1)
    loader = DataLoader(dataset, 2, layouts=TYPED, sizes=ab.find_sizes(dataset, num_workers=0))
    assert sum(len(batch["wave"]) for batch in loader) == 12
    requests.put(None)
    thread.join(20)


def test_without_a_fork_a_clone_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(_fork, "AVAILABLE", False)
    traits = [datasets.in_place, datasets.counter, datasets.shared_counter, datasets.own_generators]
    path = datasets.write_records(tmp_path / "records")
    dataset = datasets.Stateful(path, traits)
    assert len(DataLoader(dataset, 4, bucket=True)) == 6
    assert dataset.state() == datasets.Stateful(path, traits).state()


def test_a_clone_does_not_clean_up_after_the_dataset(tmp_path, monkeypatch):
    class Temporary(Labelled):
        def __del__(self):
            (tmp_path / "cleaned").touch()

    monkeypatch.setattr(_fork, "AVAILABLE", False)
    dataset = Temporary()
    assert first_labels(dataset).dtype == torch.int64
    assert not (tmp_path / "cleaned").exists()


@forks
def test_a_decoder_that_crashes_is_named_and_leaves_no_process():
    class Crashing(Labelled):
        def touch(self, index):
            if index == 5:
                os._exit(1)

    children = pytest.importorskip("psutil").Process().children
    before = children()
    with pytest.raises(ab.BatchError, match="died"):
        DataLoader(Crashing(), 2, bucket=True, fill=-1)
    assert children() == before


def test_a_dataset_that_grows_is_seen_whole_or_refused():
    samples = [{"wave": np.ones(length, np.float32)} for length in range(5, 11)]
    plain, planned = DataLoader(samples, 2), DataLoader(samples, 2, bucket=True)
    samples.append(samples[0])
    assert sum(len(batch["wave"]) for batch in plain) == 7
    with pytest.raises(ab.BatchError, match="has 7 samples, but had 6"):
        list(planned)


@forks
def test_a_copy_that_is_given_up_leaves_the_datasets_lock_free(monkeypatch):
    class Locking(Labelled):
        def touch(self, index):
            with self.lock:
                time.sleep(60)

    monkeypatch.setattr(_copy, "_STALL_SECONDS", 0.2)
    dataset = Locking()
    dataset.lock = multiprocessing.get_context("fork").Lock()
    DataLoader(dataset, 2)
    assert dataset.lock.acquire(block=False)


def test_samples_grouped_after_loading_are_read_as_the_stock_loader_reads_them():
    class InBulk(Labelled):
        def __getitem__(self, index):
            return np.ones(np.random.randint(5, 99), np.float32)

        def __getitems__(self, indices):
            return [2 * self[index] for index in indices]

    with pytest.warns(ab.BatchWarning, match="change between reads"):
        loader = DataLoader(InBulk(), 4, bucket=True)
    assert {float(batch.max()) for batch in loader} == {2}
