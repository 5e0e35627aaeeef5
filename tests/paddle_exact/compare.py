"""`exact` on a batch with NaN in its padding, against the model on each sample alone."""

from typing import NamedTuple

import numpy as np
import paddle

from anybatch.paddle import exact

TOLERANCE = 1e-4


class Errors(NamedTuple):
    """The largest differences, each as a share of its tensor's scale."""

    outputs: float
    gradients: float


def pad(samples, fill=np.nan, extra=0):
    """A batch, and its sizes. Integers are padded with an index that no table has."""
    sizes = np.array([sample.shape for sample in samples])
    is_ragged = sizes.min(0) < sizes.max(0)
    if samples[0].dtype.kind != "f" and np.isnan(fill):
        fill = 10**6
    batch = np.full((len(samples), *(sizes.max(0) + extra * is_ragged)), fill, samples[0].dtype)
    for row, sample in zip(batch, samples):
        row[corner(sample.shape)] = sample
    return paddle.to_tensor(batch), sizes


def corner(shape):
    return tuple(map(slice, shape))


def tensors_in(output):
    if isinstance(output, dict):
        output = list(output.values())
    if isinstance(output, (list, tuple)):
        return [tensor for item in output for tensor in tensors_in(item)]
    return [output] if isinstance(output, paddle.Tensor) else []


def error(got, expected, scale=None):
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    assert got.shape == expected.shape
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(got[~finite], expected[~finite])
    gap = np.abs(got[finite] - expected[finite]).max(initial=0)
    return np.inf if np.isnan(gap) else gap / (scale or np.abs(expected[finite]).max(initial=0) or 1)


def loss_of(outputs):
    """Each element has a weight of its own. None if no output has a gradient."""
    terms = []
    for x in tensors_in(outputs):
        if x.is_floating_point() and not x.stop_gradient:
            weights = np.random.default_rng(0).normal(size=x.shape)
            terms.append((x * paddle.to_tensor(weights, x.dtype)).sum())
    return sum(terms) if terms else None


def gradients_of(outputs, tensors):
    for x in tensors:
        x.clear_gradient(False)
    losses = [loss for loss in map(loss_of, outputs) if loss is not None]
    if losses:
        sum(losses).backward()
    return [np.zeros(x.shape) if x.grad is None else x.grad.numpy() for x in tensors]


def measure(model, samples, *, fast=None, extra=0, weights=()):
    """The gradients are those of the inputs and of the weights."""
    if isinstance(model, paddle.nn.Layer):
        weights = [x for x in model.parameters() if not x.stop_gradient]
    batch, sizes = pad(samples, extra=extra)
    inputs = [paddle.to_tensor(sample[None]) for sample in samples]
    is_float = samples[0].dtype.kind == "f"
    for x in (batch, *inputs):
        x.stop_gradient = not is_float

    expected = [model(x.clone()) for x in inputs]
    before = batch.numpy()
    got = (exact(model, strict=True) if fast is None else fast).per_sample(batch, sizes)
    np.testing.assert_array_equal(batch.numpy(), before)
    output_errors = []
    for own, alone in zip(got, expected, strict=True):
        for x, y in zip(tensors_in(own), tensors_in(alone), strict=True):
            assert x.dtype == y.dtype
            output_errors.append(error(x.numpy(), y.numpy()))

    expected = gradients_of(expected, [*inputs, *weights])
    to_batch, *to_weights = gradients_of(got, [batch, *weights])
    gradient_errors = [error(to_batch, pad([x[0] for x in expected[: len(inputs)]], 0, extra)[0].numpy())]
    expected = expected[len(inputs) :]
    # A gradient that would be zero, such as that of a bias before a normalisation, is all rounding.
    floor = 1e-2 * max((np.abs(x).max() for x in expected), default=0)
    for x, y in zip(to_weights, expected):
        gradient_errors.append(error(x, y, max(np.abs(y).max(), floor)))
    return Errors(max(output_errors), max(gradient_errors))


def assert_exact(model, samples, **options):
    errors = measure(model, samples, **options)
    assert max(errors) < TOLERANCE, errors


def noise(*shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]
