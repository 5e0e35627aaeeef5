"""Comparing `exact` with a loop over the samples."""

import jax
import jax.numpy as jnp
import numpy as np

from anybatch.jax import exact


def samples_of(*shapes, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.normal(size=shape).astype(np.float32) for shape in shapes]


def padded(samples, shape=None, *, fillers=0):
    """A batch with NaN in the padding and in its filler rows, and its sizes."""
    sizes = np.array([sample.shape for sample in samples] + [[0] * samples[0].ndim] * fillers, np.int32)
    fill = np.nan if samples[0].dtype.kind == "f" else 10**6
    batch = np.full((len(sizes), *(shape or sizes.max(0))), fill, samples[0].dtype)
    for row, sample in zip(batch, samples):
        row[tuple(map(slice, sample.shape))] = sample
    return batch, sizes


def assert_close(found, expected, tolerance=1e-4):
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        one, other = np.asarray(one, np.float64), np.asarray(other, np.float64)
        assert one.shape == other.shape
        # A gradient that should be zero, as that of a scale before a normalisation, is all rounding.
        scale = np.abs(other[np.isfinite(other)]).max(initial=0.01)
        np.testing.assert_allclose(one, other, rtol=0, atol=tolerance * scale)


def assert_row(batch, row, expected):
    """The row holds the sample's output, which has no batch axis, and zeros after it."""
    own = np.array(batch[row])
    corner = tuple(map(slice, np.shape(expected)))
    assert_close(own[corner], expected)
    if own.ndim:
        own[corner] = 0
        assert not own.any()


def score(output):
    """A loss to which zeros add nothing."""
    return jnp.sin(output.astype(jnp.float32) * 0.7).sum()


def assert_equals_loop(function, samples, shape=None):
    """For `function(weight, batch)` under jit, with a filler row: outputs, their sizes and both gradients."""
    batch, sizes = padded(samples, shape, fillers=1)
    weight = jnp.float32(0.8)

    def on_batch(weight, batch, sizes):
        output, tables = exact(lambda x: function(x * weight), with_sizes=True)(batch, sizes)
        return score(output), (output, tables[""])

    def alone(weight, sample):
        output = function(sample[None] * weight)
        return score(output), output

    def for_all(weight, samples):
        return [jax.grad(alone, (0, 1), has_aux=True)(weight, sample) for sample in samples]

    gradients, (outputs, table) = jax.jit(jax.grad(on_batch, (0, 1), has_aux=True))(weight, batch, sizes)
    expected = jax.jit(for_all)(weight, samples)
    for row, ((_, input_gradient), output) in enumerate(expected):
        own = output[0] if output.ndim == outputs.ndim else output
        assert table[row].tolist() == list(own.shape)
        assert_row(outputs, row, own)
        assert_row(gradients[1], row, input_gradient)
    assert not np.any(outputs[-1])
    assert not np.any(table[-1])
    assert not np.any(gradients[1][-1])
    assert_close(gradients[0], sum(own[0] for own, _ in expected), 1e-3)
