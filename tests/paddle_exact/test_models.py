"""Real architectures, made small. `python -m benchmarks.exact_paddle_zoo` checks them at their full size."""

import paddle
import pytest

import anybatch as ab
from anybatch.paddle import exact
from tests.paddle_exact.compare import TOLERANCE, assert_exact, error, gradients_of, pad, tensors_in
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


@pytest.mark.filterwarnings("ignore", "error::anybatch.BatchWarning")
@pytest.mark.parametrize("name", ["PaddleSeg BiSeNetV2", "M5"])
def test_in_training_padded_samples_of_one_size_give_what_their_plain_batch_gives(name):
    entry = ZOO[name]
    model, samples = in_float64(
        entry.model(small=True), entry.samples([entry.shapes[1]] * 2 + [entry.shapes[0]])
    )
    for layer in model.sublayers(include_self=True):
        layer.training = not isinstance(layer, paddle.nn.Dropout)
    fast = exact(model, strict=True)
    # After samples of two sizes, the trace no longer takes the lengths for constants.
    fast(*pad(samples[1:]))
    batch, sizes = pad(samples)
    got = fast.per_sample(batch, sizes * [[1], [1], [0]])[:2]
    whole = tensors_in(model(pad(samples[:2])[0]))
    expected = [[x[row : row + 1] for x in whole] for row in range(2)]
    assert max(map(error, tensors_in(got), tensors_in(expected))) < TOLERANCE
    weights = [x for x in model.parameters() if not x.stop_gradient]
    gradients = gradients_of(expected, weights)
    scale = max(abs(x).max() for x in gradients)
    assert max(error(x, y, scale) for x, y in zip(gradients_of(got, weights), gradients)) < TOLERANCE
