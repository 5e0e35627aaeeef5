"""People store records beside cached samples and predictions, so records_v1.json must be read for ever."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from anybatch import BatchError
from anybatch.geometry import Resize, restore

STORED = json.loads(Path(__file__).with_name("records_v1.json").read_text("utf-8"))


@pytest.mark.parametrize("as_stored", [list, np.int32, np.int64, np.float32])
@pytest.mark.parametrize("case", STORED)
def test_version_1_is_read(case, as_stored):
    results = restore(as_stored(case["record"]), **{key: np.array(x) for key, x in case["given"].items()})
    for key, expected in case["restored"].items():
        np.testing.assert_allclose(results[key], expected, atol=1e-5)


@pytest.mark.parametrize("case", STORED)
def test_version_1_is_written(case):
    sample = Resize(**case["options"], record="geometry")({"image": np.zeros(case["size"], np.uint8)})
    assert sample["geometry"].tolist() == case["record"]


def test_a_newer_version_is_refused():
    with pytest.raises(BatchError, match=r"(?s)version 2.*pip install \."):
        restore([2, *STORED[0]["record"][1:], 7], boxes=[])


@pytest.mark.parametrize("damage", [float("nan"), float("inf"), 0.5, -1])
def test_a_damaged_record_is_refused(damage):
    with pytest.raises(BatchError, match="not a geometry record"):
        restore([1, damage, *STORED[0]["record"][2:]], boxes=[])


def test_a_resize_that_the_first_release_pickled_still_runs():
    stored = pickle.loads(Path(__file__).with_name("resize-0.1.0.pickle").read_bytes())
    fields = {"boxes": "objects.*.box", "masks": "label", "record": "geometry"}
    built = Resize(canvas=(8, 12), fill=(1, 2, 3), mask_fill={"label": 255}, **fields)
    sample = {
        "image": np.arange(243, dtype=np.uint8).reshape(9, 9, 3),
        "label": np.eye(9, dtype=np.uint8),
        "objects": [{"box": np.array([0.0, 1.0, 2.0, 3.0])}],
    }
    assert vars(stored) == vars(built)
    np.testing.assert_equal(stored(sample), built(sample))
    np.testing.assert_equal(pickle.loads(pickle.dumps(stored))(sample), built(sample))
