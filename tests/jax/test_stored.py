"""Saved iterator states. The JSON files are never rewritten: every later version must open them."""

import json
from pathlib import Path

import numpy as np
import pytest

import anybatch as ab
from tests.support import need

need("jax")
grain = need("grain")

FILES = ("states_v1.json", "sources_v1.json")
SAMPLES = [{"id": np.int32(at), "wave": np.ones(at * 37 % 101 + 1, np.float32)} for at in range(14)]
CASES = {
    "in order": (SAMPLES, {"batch_size": 4}),
    "shuffled": (SAMPLES, {"batch_size": 4, "shuffle": True, "seed": 7}),
    "budget": (SAMPLES, {"budget": 250, "shuffle": True, "rank": 1, "world_size": 2}),
    "static": (SAMPLES, {"batch_size": 4, "max_shapes": 2, "shuffle": True, "real": "real"}),
    "stream": (SAMPLES.__iter__, {"batch_size": 4, "bucket": True, "shuffle": True}),
    "stream with an odd buffer": (
        (SAMPLES * 6).__iter__,
        {"batch_size": 4, "bucket": True, "shuffle": True, "buffer_size": 7},
    ),
    "source that shuffles itself": (grain.MapDataset.source(SAMPLES).shuffle(seed=2), {"batch_size": 4}),
}


def iterator(name):
    dataset, options = CASES[name]
    return iter(ab.jax.batch(dataset, epochs=3, **options))


def ids(batches):
    return [
        np.asarray(batch["id"])[np.asarray(batch.get("real", True))].ravel().tolist() for batch in batches
    ]


@pytest.mark.parametrize("name", CASES)
def test_a_version_1_state_resumes_with_the_batches_that_followed_it(name):
    stored = {}
    for file in FILES:
        stored |= json.loads(Path(__file__).with_name(file).read_text())
    saved, resumed = stored[name], iterator(name)
    resumed.set_state(saved["state"])
    assert ids(resumed) == saved["next"]


def test_a_newer_state_asks_for_a_newer_anybatch():
    with pytest.raises(ValueError, match=r"(?s)version 2.*git pull && pip install"):
        iterator("in order").set_state({"version": 2})


def test_a_version_1_state_of_a_split_finishes_its_epoch_and_then_keeps_to_the_split():
    saved = json.loads(Path(__file__).with_name("splits_v1.json").read_text())
    split = grain.MapDataset.source(SAMPLES).shuffle(seed=2)[:12]
    resumed = iter(ab.jax.batch(split, 4, epochs=3))
    resumed.set_state(saved["state"])
    resumed.set_state(resumed.get_state())
    batches = ids(resumed)
    assert batches[:2] == saved["rest of the epoch"]
    assert [index for batch in batches[2:] for index in batch] == [sample["id"] for sample in split]


def test_a_version_1_state_of_pairs_finishes_its_pass_with_its_filler_rows():
    pairs = [(np.ones(at * 37 % 23 + 1, np.float32), np.int32(at)) for at in range(22)]
    saved = json.loads(Path(__file__).with_name("pairs_v1.json").read_text())
    batches = ab.jax.batch(pairs, 4, max_shapes=4, shuffle=True, epochs=2, real="real")
    resumed, again = iter(batches), iter(batches)
    resumed.set_state(saved["state"])
    again.set_state(resumed.get_state())
    for iterator in (resumed, again):
        assert [[list(x.shape), y.tolist(), real.tolist()] for x, y, real in iterator] == saved["next"]
    assert all(real.all() for _, _, real in batches)
