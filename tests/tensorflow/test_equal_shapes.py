"""`mixing=0` in the graph, beside the planner's batches for a Python dataset."""

import numpy as np
import pytest

import anybatch as ab
from tests.tensorflow.streams import images, random_sizes, tf

batch = ab.tensorflow.batch
SIZES = random_sizes(60, low=6, high=11)


def summary(batches):
    """Each batch's shape, with the rounded sizes of its real samples. Those must be one."""
    found, seen = [], []
    for one in batches:
        indices = one["id"].numpy()[one["real"].numpy()]
        (size,) = {tuple(size) for size in (SIZES[indices] + 1) // 2 * 2}
        found.append((size, len(indices), tuple(one["image"].shape)))
        seen += indices.tolist()
    assert sorted(seen) == list(range(len(SIZES)))
    return sorted(found)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4},
        {"batch_size": 3, "multiple_of": 2},
        {"budget": 250, "multiple_of": 2},
        {"budget": 250, "batch_size": 3},
        {"batch_size": 4, "max_shapes": 2, "multiple_of": 2},
    ],
    ids=str,
)
def test_the_graph_makes_the_batches_that_the_planner_makes(options):
    options = {"bucket": True, "mixing": 0, "real": "real", **options}
    dataset = images(SIZES)
    assert summary(batch(dataset, **options)) == summary(batch(list(dataset.as_numpy_iterator()), **options))


def test_a_large_field_that_varies_late_is_not_padded_and_a_small_one_is():
    def make(at):
        late = tf.ones((300 + at // 519, 5))
        return {"early": tf.ones((300 + at // 260, 5)), "late": late, "boxes": tf.ones((at % 3, 1))}

    batches = list(batch(tf.data.Dataset.range(520).map(make), 520, bucket=True, mixing=0, fill=0))
    assert sorted(len(one["late"]) for one in batches) == [1, 259, 260]
    assert all(np.all(one["early"]) and np.all(one["late"]) for one in batches)


def test_a_sample_over_the_budget_is_still_refused():
    with pytest.raises(tf.errors.InvalidArgumentError, match="budget of 50"):
        list(batch(images(SIZES), budget=50, mixing=0))


def test_other_mixing_needs_indices():
    with pytest.raises(ValueError, match="mixing above 0 needs a Python dataset"):
        batch(images(SIZES), 4, bucket=True, mixing=2)
