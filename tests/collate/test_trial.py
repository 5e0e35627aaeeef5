"""A loader tries a few samples before it starts. They are not one batch, so no batch's capacity applies to them."""

import numpy as np
import pytest

import anybatch as ab
from anybatch._collate import check_batchable

LENGTHS = [3, 5, 4, 6, 2, 5, 6, 4]
SAMPLES = [{"x": np.ones(length, "float32")} for length in LENGTHS]


def test_more_samples_than_a_static_batch_size_pass():
    sampler = ab.BatchSampler(LENGTHS, batch_size=2, max_shapes=2)
    check_batchable(ab.Collate({"x": ab.Pad(axes=0, shapes=sampler.shapes)}, real="real"), SAMPLES, range(8))


@pytest.mark.parametrize(
    "layout",
    [ab.Pack(length=12), ab.Pack(length=6, rows=2), ab.Pack(offsets="offsets", max_samples=2)],
    ids=repr,
)
def test_more_samples_than_a_pack_holds_pass(layout):
    collate = ab.Collate({"x": layout})
    check_batchable(collate, SAMPLES, range(8))
    with pytest.raises(ab.BatchError, match="Cannot pack 'x'"):
        collate(SAMPLES)


def test_a_missing_fill_is_still_found():
    samples = [{"ids": [1] * length} for length in LENGTHS]
    with pytest.raises(ab.BatchError, match="it holds integers"):
        check_batchable(ab.Collate({"ids": ab.Pad(axes=0, shapes=[8])}), samples, range(8))
