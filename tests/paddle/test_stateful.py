"""Our loader reads a dataset just as Paddle's does, whatever a read changes."""

import numpy as np
import paddle
import pytest

from anybatch.paddle import DataLoader
from tests.support import run_python


class Changing(paddle.io.Dataset):
    def __init__(self):
        self.stored, self.reads, self.generator = np.arange(1, 13), 0, np.random.default_rng(0)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.stored[index] *= 2
        self.reads += 1
        return {"marks": np.array([index, self.stored[index], self.reads, self.generator.integers(99)])}


class Epochs(paddle.io.IterableDataset):
    epoch = -1

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ({"epoch": self.epoch, "wave": np.ones(length, np.float32)} for length in (5, 9, 6))


def marks(loader):
    return [batch["marks"].tolist() for _ in range(2) for batch in loader]


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.parametrize("bucket", [False, True])
def test_samples_and_dataset_come_out_as_under_the_stock_loader(workers, bucket):
    ours, stock = Changing(), Changing()
    seen = marks(DataLoader(ours, batch_size=4, bucket=bucket, **workers))
    batches = [[row[0] for row in batch] for batch in seen[:3]]
    assert seen == marks(paddle.io.DataLoader(stock, batch_sampler=batches, **workers))
    assert (ours.reads, ours.stored.tolist()) == (stock.reads, stock.stored.tolist())


@pytest.mark.parametrize("bucket", [False, True])
@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_set_epoch_reaches_a_stream(bucket, workers):
    loader = DataLoader(Epochs(), batch_size=2, bucket=bucket, **workers)
    for epoch in (3, 0):
        loader.set_epoch(epoch)
        assert {seen for batch in loader for seen in batch["epoch"].tolist()} == {epoch}


FORKSERVER = """
import multiprocessing
from anybatch.paddle import DataLoader
from tests.paddle.datasets import Rows, ids

multiprocessing.set_start_method("forkserver")
multiprocessing.set_forkserver_preload(["anybatch.paddle"])
print(sorted(index for batch in ids(DataLoader(Rows(), budget=12, num_workers=2)) for index in batch))
"""


def test_workers_may_be_started_by_a_fork_server():
    assert run_python(["-c", FORKSERVER], timeout=90).stdout.splitlines()[-1] == str(list(range(12)))
