"""Real architectures, made small. `python -m benchmarks.exact_paddle_zoo` checks them at their full size."""

import paddle
import pytest

import anybatch as ab
from tests.paddle_exact.compare import assert_exact
from tests.paddle_exact.zoo import ZOO, in_float64, with_gradients

# They have no small form, and no operation that the others lack.
LARGE = ("PaddleDetection DarkNet-53, YOLOv3FPN",)


@pytest.mark.filterwarnings("ignore", "error::anybatch.BatchWarning")
@pytest.mark.parametrize("name", [name for name in ZOO if name not in LARGE])
def test_outputs_and_gradients_are_the_loops_where_padding_changes_them(name):
    entry = ZOO[name]
    model, samples = in_float64(entry.model(small=True), entry.samples()[:2])
    with paddle.no_grad():
        assert ab.check_padding(model, samples).error > 1e-2
    assert_exact(with_gradients(model), samples)
