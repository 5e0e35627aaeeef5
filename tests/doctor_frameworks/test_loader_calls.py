import numpy as np
import pytest

import anybatch as ab
from tests.doctor.support import Made, loaded
from tests.support import need


@pytest.mark.parametrize(("framework", "grey"), [("torch", 1), ("paddle", 1), ("jax", 1), ("tensorflow", 0)])
def test_the_loader_call_can_be_written_for_any_framework(framework, grey):
    need("grain" if framework == "jax" else framework)

    def make(index):
        shape = (1 if index < grey else 3, 8 + 3 * index, 8)
        return {"image": np.ones(shape, np.float32), "label": np.ones(shape[1:], np.int32)}

    dataset = Made(12, make)
    report = ab.doctor(dataset, framework=framework, batch_size=3)
    assert f".{framework}" in report.loader
    assert loaded(report.loader, dataset, "label") == 12 - grey
