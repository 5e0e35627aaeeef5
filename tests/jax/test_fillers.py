"""Static shapes with no filler rows, which samples in Keras' form get by default."""

from importlib.util import find_spec

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anybatch as ab
from tests.support import missing, need, run_python

need("jax")
need("grain")

PAIRS = [(np.ones((at + 1, 2), np.float32), np.int32(at)) for at in range(21)]
KERAS = """
import keras
import anybatch as ab
from tests.tensorflow.keras_cases import check_same_as_one_batch, own_weights

assert keras.backend.backend() == "jax"
model, samples = own_weights(keras)
check_same_as_one_batch(model, samples, ab.jax.batch(samples, 4, max_shapes=2, real="real"))
"""


def test_static_shapes_change_no_loss_metric_or_prediction_of_keras():
    if find_spec("keras") is None:
        missing("keras is not installed")
    run_python(["-c", KERAS], env={"KERAS_BACKEND": "jax"})


@pytest.mark.filterwarnings("ignore:The batch size is:anybatch.BatchWarning")
@settings(max_examples=40, deadline=None)
@given(
    sizes=st.lists(st.tuples(st.integers(5, 12), st.integers(5, 12)), min_size=1, max_size=40),
    limit=st.sampled_from([{"batch_size": 3}, {"batch_size": 8}, {"budget": 300}]),
    extra=st.sampled_from([{}, {"mixing": 0}, {"multiple_of": 4}, "groups"]),
    most=st.integers(1, 6),
)
def test_every_epoch_has_every_sample_and_all_epochs_keep_to_max_shapes(sizes, limit, extra, most):
    samples = [(np.ones((*size, 3), np.float32), np.int32(at)) for at, size in enumerate(sizes)]
    options = {"groups": np.arange(len(sizes)) % 2} if extra == "groups" else extra
    batches = list(ab.jax.batch(samples, max_shapes=most, shuffle=True, epochs=2, **limit, **options))
    assert sorted(np.concatenate([y for _, y in batches])) == sorted([*range(len(sizes))] * 2)
    assert len({x.shape for x, _ in batches}) <= most


def test_drawing_by_weight_leaves_room_for_the_short_batches_of_an_epoch():
    batches = ab.jax.batch(PAIRS, 4, max_shapes=4, shuffle=True, weights=np.arange(1, 22))
    assert len({x.shape for x, _ in batches}) <= 4
    assert sum(len(y) for _, y in batches) == 21


def test_several_processes_keep_their_filler_rows_and_say_so():
    options = {"max_shapes": 2, "real": "real", "rank": 0, "world_size": 2}
    with pytest.warns(ab.BatchWarning, match=r"(?s)one shape at each step.*Keras would count") as caught:
        default = ab.jax.batch(PAIRS, 4, **options)
    assert len(caught) == 1
    flags = [real.tolist() for *_, real in default]
    assert flags == [real.tolist() for *_, real in ab.jax.batch(PAIRS, 4, fillers=True, **options)]
    assert not np.all(flags)
    assert all(real.all() for *_, real in ab.jax.batch(PAIRS, 4, drop_last=True, **options))


def test_tuples_of_packed_fields_keep_their_filler_rows_and_say_so():
    with pytest.warns(ab.BatchWarning, match="packed fields"):
        batches = ab.jax.batch(PAIRS, 4, layouts={"0": ab.Pack()}, max_shapes=1, real="real")
    assert {(x.shape, real.shape) for x, _, real in batches} == {((78, 2), (4,))}
