"""Two workers under `tf.distribute`, each given what a multi-worker strategy would give it."""

from itertools import islice

import numpy as np
import pytest

import anybatch as ab
from tests.support import need
from tests.tensorflow.streams import stream, tf

input_lib = need("tensorflow.python.distribute.input_lib")
input_util = need("tensorflow.python.distribute.input_util")

SAMPLES = [(np.ones((4 + at % 7, 2), np.float32), np.int64(at)) for at in range(19)]


def read_as_keras_does(dataset, worker):
    """The labels of each step. Keras takes as many steps as the cardinality says, where that is known."""
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    devices = input_lib.InputWorkers([("/device:CPU:0", strategy.extended.worker_devices)])
    context = tf.distribute.InputContext(
        num_input_pipelines=2, input_pipeline_id=worker, num_replicas_in_sync=2
    )
    pieces = input_util.get_distributed_dataset(
        dataset, devices, strategy, num_replicas_in_sync=2, input_context=context
    )
    steps = int(dataset.cardinality())
    return [labels.numpy().tolist() for _, labels in islice(pieces, steps if steps > 0 else None)]


@pytest.mark.parametrize(
    "make",
    [
        lambda rank: ab.tensorflow.batch(SAMPLES, 4, shuffle=True, rank=rank, world_size=2).prefetch(1),
        lambda rank: ab.tensorflow.batch(SAMPLES, budget=30, rank=rank, world_size=2),
        lambda rank: ab.tensorflow.batch(SAMPLES, 4, shuffle=True, max_shapes=4),
        lambda rank: ab.tensorflow.batch(stream(SAMPLES), 4, bucket=True),
    ],
    ids=["a share", "a planned share", "all samples", "all samples in the graph"],
)
def test_the_workers_see_every_sample_once_in_equal_steps(make):
    first, second = (read_as_keras_does(make(worker), worker) for worker in range(2))
    assert len(first) == len(second)
    assert sorted(label for step in first + second for label in step) == list(range(19))


def test_a_share_has_its_length():
    share = ab.tensorflow.batch(SAMPLES, 4, rank=1, world_size=2)
    assert len(share) == len(list(share)) == 3
