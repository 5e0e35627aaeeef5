"""Saved iterators. The files in stored/ are never rewritten: every later version must open them."""

import json
from pathlib import Path

import numpy as np
import pytest
from packaging.version import Version

import anybatch as ab
from tests.tensorflow.streams import tf

STORED = Path(__file__).parent / "stored"
SAMPLES = [{"id": at, "wave": np.ones(at * 37 % 23 + 1, np.float32)} for at in range(22)]


def in_graph():
    return tf.data.Dataset.range(22).map(lambda at: {"id": at, "wave": tf.ones([at * 37 % 23 + 1])})


CASES = {
    "in_order": (SAMPLES.copy, {"batch_size": 4}),
    "shuffled": (SAMPLES.copy, {"batch_size": 4, "shuffle": True, "seed": 7, "num_workers": 2}),
    "budget": (SAMPLES.copy, {"budget": 50, "shuffle": True, "rank": 1, "world_size": 2}),
    "static": (SAMPLES.copy, {"batch_size": 4, "max_shapes": 2, "shuffle": True, "real": "real"}),
    "graph": (in_graph, {"batch_size": 4}),
    "graph_buckets": (lambda: in_graph().shuffle(22, seed=3), {"batch_size": 4, "bucket": True}),
    "graph_static": (in_graph, {"batch_size": 4, "max_shapes": 2, "real": "real"}),
}


def iterator(name):
    source, options = CASES[name]
    return iter(ab.tensorflow.batch(source(), **options).repeat(3))


def ids(batches):
    return [batch["id"].numpy()[batch.get("real", ...)].tolist() for batch in batches]


@pytest.mark.parametrize("name", CASES)
def test_a_version_1_checkpoint_resumes_with_the_batches_that_followed_it(name):
    if Version(tf.__version__) < Version("2.22" if name.startswith("graph") else "2.15"):
        pytest.skip("TensorFlow 2.22 saved it, and this older one builds other iterators")
    resumed = iterator(name)
    tf.train.Checkpoint(iterator=resumed).read(str(STORED / f"{name}_v1")).assert_consumed()
    assert ids(resumed) == json.loads((STORED / "next_v1.json").read_text())[name]


PAIRS = {
    "pairs_static": (
        lambda: [(sample["wave"], np.int32(sample["id"])) for sample in SAMPLES],
        {"shuffle": True},
    ),
    "graph_pairs_static": (
        lambda: tf.data.Dataset.range(22).map(lambda at: (tf.ones([at * 37 % 23 + 1]), at)),
        {},
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_version_1_checkpoint_of_pairs_resumes_with_its_filler_rows_and_never_without(name):
    if Version(tf.__version__) < Version("2.22"):
        pytest.skip("TensorFlow 2.22 saved it, and this older one builds other iterators")

    def resumed(**fillers):
        source, options = PAIRS[name]
        batches = ab.tensorflow.batch(source(), 4, max_shapes=4, real="real", **options, **fillers)
        iterator = iter(batches.repeat(2))
        tf.train.Checkpoint(iterator=iterator).read(str(STORED / f"{name}_v1"))
        return [[list(x.shape), y.numpy().tolist(), real.numpy().tolist()] for x, y, real in iterator]

    assert resumed(fillers=True) == json.loads((STORED / "pairs_next_v1.json").read_text())[name]
    with pytest.raises(tf.errors.OpError, match=r"fillers=True|Failed to restore"):
        resumed()


@pytest.mark.parametrize(
    "change", [{"budget": 60}, {"seed": 1}, {"rank": 0}, {"world_size": 3}, {"shuffle": False}], ids=str
)
def test_a_checkpoint_of_another_plan_is_refused(tmp_path, change):
    options = CASES["budget"][1]
    saved = iter(ab.tensorflow.batch(SAMPLES, **options))
    next(saved)
    path = tf.train.Checkpoint(iterator=saved).write(str(tmp_path / "state"))
    other = iter(ab.tensorflow.batch(SAMPLES, **options | change))
    with pytest.raises(tf.errors.OpError, match="Cannot resume"):
        tf.train.Checkpoint(iterator=other).read(path) and list(other)
