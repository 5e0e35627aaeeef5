"""Paddle's stock loader in any other program, under `ab.patch`."""

import os
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import paddle
import pytest

import anybatch as ab

Pair = namedtuple("Pair", "left right")


@dataclass
class Record:
    values: np.ndarray


class Clips(paddle.io.Dataset):
    def __init__(self, lengths, broken=None):
        self.files = [f"clips/{at}.wav" for at in range(len(lengths))]
        self.lengths, self.broken = lengths, broken

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        if index == self.broken:
            raise OSError("cannot decode")
        info = paddle.io.get_worker_info()
        assert info is None or info.dataset is self
        wave = np.full(self.lengths[index], index + 1, "float32") + np.float32(np.random.rand())
        return {"wave": wave, "id": index, "rate": [8000, 1], "pair": Pair(0.5, "a"), "pid": os.getpid()}


class Stream(paddle.io.IterableDataset):
    def __iter__(self):
        return (np.ones(length, "float32") for length in range(1, 6))


def plain(value):
    if isinstance(value, dict):
        return {key: plain(inner) for key, inner in value.items() if key != "pid"}
    if isinstance(value, (list, tuple)):
        return type(value), [plain(inner) for inner in value]
    if isinstance(value, Record):
        return type(value.values)
    return (value.dtype, value.tolist()) if isinstance(value, paddle.Tensor) else value


def own_collate(samples):
    return Pair(np.stack([sample["wave"] for sample in samples]), Record(np.ones(2)))


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"collate_fn": own_collate}])
def test_batches_that_stacked_are_unchanged(options):
    def two_epochs():
        np.random.seed(0)
        loader = paddle.io.DataLoader(Clips([4] * 10), batch_size=4, shuffle=True, **options)
        assert len(iter(paddle.io.DataLoader(Clips([]), batch_size=4))) == 0
        return [plain(batch) for _ in range(2) for batch in loader()]

    before = two_epochs()
    with ab.patch():
        assert two_epochs() == before


@pytest.mark.parametrize("workers", [0, 2])
def test_only_the_ragged_field_is_ours(workers):
    with ab.patch(fill=-1):
        first, second = paddle.io.DataLoader(Clips([2, 3, 3, 3]), batch_size=2, num_workers=workers)
    assert first["wave"].floor().tolist() == [[1, 1, -1], [2, 2, 2]]
    assert (
        plain(first["rate"])
        == plain(second["rate"])
        == (list, [(paddle.int64, [8000] * 2), (paddle.int64, [1, 1])])
    )
    assert plain(first["pair"]) == plain(second["pair"])


def test_a_stream_is_padded():
    with ab.patch():
        assert [list(batch.shape) for batch in paddle.io.DataLoader(Stream(), batch_size=2)] == [
            [2, 2],
            [2, 4],
            [1, 5],
        ]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"collate_fn": own_collate}])
def test_an_error_of_the_dataset_names_its_file(options):
    with ab.patch(), pytest.raises(OSError, match=r"(?s)cannot decode.*index 5: clips/5\.wav"):
        list(paddle.io.DataLoader(Clips([3] * 8, broken=5), batch_size=2, **options))


def test_persistent_workers_live_through_the_epochs():
    with ab.patch():
        loader = paddle.io.DataLoader(Clips([2, 3] * 4), batch_size=2, num_workers=2, persistent_workers=True)
        first, second = ({pid for batch in loader for pid in batch["pid"].tolist()} for _ in range(2))
    assert first == second
    assert len(first) == 2


def test_bucketing_keeps_each_ranks_share():
    dataset = Clips(np.random.default_rng(0).integers(1, 100, 403).tolist())

    def epoch(**options):
        sampler = paddle.io.DistributedBatchSampler(dataset, 8, num_replicas=2, rank=1, shuffle=True)
        with ab.patch(**options):
            batches = list(paddle.io.DataLoader(dataset, batch_sampler=sampler))
        ids = sorted(index for batch in batches for index in batch["id"].tolist())
        return (
            ids,
            [len(batch["id"]) for batch in batches],
            sum(int((batch["wave"] == 0).sum()) for batch in batches),
        )

    *stock, padding = epoch()
    *bucketed, less_padding = epoch(bucket=True)
    assert bucketed == stock
    assert less_padding < padding / 2


def test_a_collator_that_is_set_between_epochs_is_used():
    loader = paddle.io.DataLoader(Clips([2, 2]), batch_size=2)
    with ab.patch():
        assert isinstance(next(iter(loader)), dict)
        loader.collate_fn = lambda samples: paddle.to_tensor([7.0], stop_gradient=False)
        (batch,) = loader
    assert (batch.tolist(), batch.stop_gradient) == ([7], True)
