"""People store records beside cached samples and predictions, so records_v1.json must be read for ever."""

import json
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
