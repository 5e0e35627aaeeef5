"""Padding, randomness and balance on the sizes of real datasets."""

import numpy as np
import pytest

import anybatch as ab
from anybatch.geometry import Resize
from tests.support import data_path


def columns(name, *headers):
    rows = np.genfromtxt(data_path(f"shapes/{name}.csv"), delimiter=",", names=True, dtype=np.int64)
    return np.stack([rows[header] for header in headers], axis=1)


def coco():
    return Resize(short=600, long=1024).output_size(columns("coco_val2017", "height", "width"))


def multi30k():
    return dict(zip(("source", "target"), columns("multi30k_en_de", "source_tokens", "target_tokens").T))


@pytest.mark.parametrize(
    ("table", "padding", "multiple", "static_padding"),
    [
        (coco, 0.02, 32, 0.05),
        (lambda: columns("imagenet_val", "height", "width"), 0.10, 32, 0.27),
        (lambda: columns("ucf101", "frames"), 0.03, 1, 0.145),
        (lambda: columns("librispeech", "samples"), 0.035, 1, 0.16),
        (multi30k, 0.02, 1, 0.13),
    ],
    ids=["COCO", "ImageNet", "UCF101", "LibriSpeech", "Multi30k"],
)
def test_batches_are_tight_and_still_random(table, padding, multiple, static_padding):
    sizes = table()
    for seed in range(3):
        stats = ab.BatchSampler(sizes, batch_size=16, seed=seed).stats()
        assert stats.padding <= padding
        assert stats.repeat_mates <= 0.10
    static = ab.BatchSampler(sizes, batch_size=16, max_shapes=8, multiple_of=multiple).stats()
    assert static.padding <= static_padding
    assert static.distinct_shapes == 8


def test_packed_rows_are_full():
    assert ab.BatchSampler(multi30k()["source"], pack=256).stats().padding <= 0.01


def test_eight_ranks_have_batches_of_like_cost():
    sizes = coco()
    shares = [ab.BatchSampler(sizes, budget=10_000_000, rank=rank, world_size=8) for rank in range(8)]
    costs = np.array([[len(batch) * sizes[batch].max(axis=0).prod() for batch in share] for share in shares])
    imbalance = (costs.max(axis=0) / costs.mean(axis=0)).mean()
    assert imbalance <= 1.05
    assert shares[0].stats().rank_imbalance == pytest.approx(imbalance)


def test_a_thousand_ranks_share_a_large_table_exactly():
    sizes = np.tile(coco(), (40, 1))
    sampler = ab.BatchSampler(sizes, budget=10_000_000, rank=1023, world_size=1024)
    plan = sampler._plan()
    shares = [plan.share(rank) for rank in range(1024)]
    assert [index for batch in sampler for index in batch] == shares[-1]
    assert np.array_equal(np.sort(np.concatenate(shares)), np.arange(len(sizes)))
    stats = sampler.stats()
    assert (stats.fillers, stats.steps) == (0, len(sampler))
    assert stats.padding <= 0.02
    assert stats.rank_imbalance <= 1.1
