"""A source is read as it would be without us: its head, its split and its length."""

import os
import threading

import numpy as np
import pytest

import anybatch as ab
from tests.support import need

need("jax")
grain = need("grain")


def clips(count):
    return [{"id": np.int32(index), "wave": np.ones(8, np.float32)} for index in range(count)]


def ids(batches):
    return sorted(int(index) for batch in batches for index in batch["id"])


SPLITS = {
    "a slice": lambda shuffled: shuffled[:15],
    "every other": lambda shuffled: shuffled[::2],
    "mapped": lambda shuffled: shuffled.map(dict).seed(1)[5:].map(dict),
    "shuffled again": lambda shuffled: shuffled[:15].shuffle(seed=1),
    "mixed": lambda shuffled: grain.MapDataset.mix([shuffled[:5], shuffled[5:15]])[:8],
    "repeated": lambda shuffled: shuffled.repeat(2)[10:30],
    "concatenated": lambda shuffled: grain.MapDataset.concatenate([shuffled[:5], shuffled[15:]]),
}


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("options", [{}, {"bucket": True, "shuffle": True}], ids=["plain", "planned"])
def test_a_split_of_a_shuffled_source_holds_in_every_epoch(split, options):
    part = SPLITS[split](grain.MapDataset.source(clips(20)).shuffle(seed=0))
    own = sorted(int(sample["id"]) for sample in part)
    batches = ab.jax.batch(part, 4, **options)
    assert [ids(batches) for _ in range(3)] == [own] * 3


@pytest.mark.parametrize(
    "between",
    [
        lambda noisy: noisy.shuffle(seed=0),
        lambda noisy: noisy.repeat(2),
        lambda noisy: grain.MapDataset.mix([noisy[:3].shuffle(seed=0), noisy[3:]]),
    ],
    ids=["shuffle", "repeat", "mix"],
)
def test_random_map_below_a_split_still_draws_anew(between):
    noisy = grain.MapDataset.source(clips(8)).random_map(
        lambda sample, rng: {**sample, "noise": np.float32(rng.random())}, seed=0
    )
    batches = ab.jax.batch(between(noisy)[:4], 4)
    (first,), (second,) = batches, batches
    assert first["id"].tolist() == second["id"].tolist()
    assert not np.isin(first["noise"], second["noise"]).any()


@pytest.mark.parametrize("options", [{}, {"bucket": True}])
def test_a_stream_that_can_be_read_once_keeps_its_head(options):
    samples = iter(clips(30))
    assert ids(ab.jax.batch(lambda: samples, 4, **options)) == list(range(30))


def test_set_epoch_reaches_a_stream():
    class Epochs:
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            yield {"id": np.int32(self.epoch)}

    batches = ab.jax.batch(Epochs(), 1, epochs=2)
    batches.set_epoch(5)
    assert ids(batches) == [5, 6]


def test_a_dataset_that_grows_is_seen_whole_or_refused():
    samples = clips(6)
    plain, planned = ab.jax.batch(samples, 4), ab.jax.batch(samples, 4, bucket=True)
    samples += clips(9)[6:]
    assert ids(plain) == list(range(9))
    with pytest.raises(ab.BatchError, match="has 9 samples, but had 6"):
        ids(planned)


@pytest.mark.parametrize(
    ("source", "saved", "now"),
    [
        (clips(24), {"rank": 0, "world_size": 2}, {"rank": 0, "world_size": 3}),
        (clips(24), {"bucket": True, "rank": 0, "world_size": 2}, {"bucket": True, "world_size": 1}),
        (clips(24).__iter__, {}, {"batch_size": 3}),
    ],
    ids=["plain", "planned", "a stream"],
)
def test_a_state_of_another_world_size_or_other_options_is_refused(source, saved, now):
    batches = iter(ab.jax.batch(source, **{"batch_size": 4} | saved))
    next(batches)
    with pytest.raises(ValueError, match="Cannot resume"):
        iter(ab.jax.batch(source, **{"batch_size": 4} | now)).set_state(batches.get_state())


def test_a_dataset_that_cannot_be_copied_takes_the_fix_that_is_printed():
    class Connected:
        def __init__(self):
            self.lock, self.pid = threading.Lock(), os.getpid()

        def __len__(self):
            return 12

        def __getitem__(self, index):
            assert os.getpid() == self.pid
            return {"id": np.int32(index), "wave": np.ones(index + 5, np.float32)}

    dataset, options = Connected(), {"max_shapes": 2, "real": "real"}
    with pytest.raises(ab.BatchError, match=r"find_sizes\(dataset, num_workers=0\)"):
        ab.jax.batch(dataset, 4, **options)
    batches = ab.jax.batch(dataset, 4, sizes=ab.find_sizes(dataset, num_workers=0), **options)
    assert sum(int(batch["real"].sum()) for batch in batches) == 12
