"""Real architectures, and how each is compared with a loop over its samples.

Every model comes at full size. Those that the tests run also come narrow or shallow, with the same kinds of layer.
Weights are drawn by NumPy, since JAX would compile its generator for each shape.
"""

import re
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tests.support import need

jax = need("jax")

TOLERANCE = 1e-4
GARBAGE = 1_000_003
"""The padding of tokens. It is outside every vocabulary."""
VOCABULARY = 1000
QUICK_COMPILATION = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}

_NEAR_ONE = re.compile(r"scale|gamma|var|norm\S*weight")


class Model(NamedTuple):
    apply: Callable[[Any, Any], Any]
    """From the weights and a batch to one array."""
    weights: Any


class Architecture(NamedTuple):
    name: str
    library: str
    data: str
    build: Callable[[bool], Model]
    """Takes whether to build it at full size."""
    shapes: list[tuple[int, ...]]
    """Of the samples. The first holds the others. Tokens have one axis, and everything else more."""


class Errors(NamedTuple):
    """Each is the largest difference from the loop, as a share of the largest value."""

    output: float
    gradient: float
    plain_padding: float
    other_input: float
    """What other values of the same shape do to an output."""


def random_weights(shapes, *, outputs_first=False, gain=1.5):
    """Kernels that keep the signal's scale, with biases, gains and running statistics that are not neutral."""
    rng = np.random.default_rng(0)

    def draw(path, leaf):
        name = jax.tree_util.keystr(path).lower()
        if sum(length > 1 for length in leaf.shape) < 2 or "bias" in name:
            if _NEAR_ONE.search(name) and "bias" not in name:
                return rng.uniform(0.7, 1.3, leaf.shape).astype(np.float32)
            return 0.2 * rng.standard_normal(leaf.shape, np.float32)
        inputs = prod(leaf.shape[1:] if outputs_first else leaf.shape[:-1])
        if "embedding" in name:
            inputs = 1
        elif "depthwise" in name or "dwconv" in name:
            inputs = prod(leaf.shape[:-2])
        return np.float32(np.sqrt(gain / inputs)) * rng.standard_normal(leaf.shape, np.float32)

    return jax.tree.map_with_path(draw, shapes)


def random_sample(rng, shape):
    if len(shape) == 1:
        return rng.integers(1, VOCABULARY, shape, np.int32)
    # Each channel has a level of its own, as in a photograph. Noise alone would vanish in a global mean.
    return rng.standard_normal(shape, np.float32) + rng.standard_normal(shape[-1], np.float32)


def padded(arrays, shape, fill):
    batch = np.full(shape, fill, arrays[0].dtype)
    for row, array in zip(batch, arrays):
        row[tuple(map(slice, array.shape))] = array
    return batch


def difference(found, expected, floor=0.0):
    found, expected = np.asarray(found), np.asarray(expected)
    if found.shape != expected.shape or not np.isfinite(found).all():
        return float("inf")
    return float(np.abs(found - expected).max() / max(np.abs(expected).max(), floor))


def _with_gradients(function):
    """The output, and the gradients of a loss that weighs each position of each sample differently."""

    def run(weights, batch, salts, *rest):
        floats = [weights, batch] if batch.dtype.kind == "f" else [weights]
        output, pull_back = jax.vjp(lambda weights, x=batch: function(weights, x, *rest), *floats)
        phases = salts.reshape(-1, *[1] * (output.ndim - 1))
        for axis in range(1, output.ndim):
            phases = phases + jax.lax.broadcasted_iota(np.int32, output.shape, axis) * (2 * axis + 1)
        return output, pull_back((phases % 11 - 4.5).astype(output.dtype))

    return run


def compare(architecture, *, full):
    """Under `jit` with traced sizes, on a batch with NaN in its padding and a filler row."""
    from anybatch.jax import exact

    apply, weights = architecture.build(full)
    rng = np.random.default_rng(1)
    shapes = architecture.shapes if full else architecture.shapes[:2]
    samples = [random_sample(rng, shape) for shape in shapes]
    options = None if full else QUICK_COMPILATION
    salts = np.arange(len(samples) + 1, dtype=np.int32)

    alone = jax.jit(_with_gradients(apply), compiler_options=options)
    loop = [jax.device_get(alone(weights, x[None], salts[row : row + 1])) for row, x in enumerate(samples)]

    sizes = np.array([*shapes, [0] * len(shapes[0])], np.int32)
    is_ragged = sizes[:-1].min(0) < sizes[:-1].max(0)
    fill = GARBAGE if samples[0].dtype.kind == "i" else np.nan
    batch = padded(samples, (len(sizes), *(sizes.max(0) + 3 * is_ragged)), fill)
    fast = exact(apply, strict=True)
    together = _with_gradients(lambda weights, x, sizes: fast(weights, x, ("shared", sizes)))
    output, gradients = jax.jit(together, compiler_options=options)(weights, batch, salts, sizes)

    outputs = [own[0] for own, _ in loop]
    expected = padded(outputs, output.shape, 0)
    output_error = max(difference(output[:-1], expected[:-1]), float(np.abs(output[-1]).max()))
    zero_padded = alone(weights, padded(samples[1:2], (1, *shapes[0]), 0), salts[:1])[0][0]
    other = alone(weights, random_sample(rng, shapes[0])[None], salts[:1])[0][0]
    return Errors(
        output_error,
        _gradient_error(gradients, [own for _, own in loop]),
        difference(np.asarray(zero_padded)[tuple(map(slice, outputs[1].shape))], outputs[1]),
        difference(other, outputs[0]),
    )


def _gradient_error(found, loop):
    expected = jax.tree.leaves(jax.tree.map(lambda *parts: sum(parts), *[own[0] for own in loop]))
    # A gradient that is zero but for rounding, such as that of a key's bias, is held to the scale of the others.
    floor = 1e-2 * max(np.abs(gradient).max() for gradient in expected)
    errors = [difference(*pair, floor) for pair in zip(jax.tree.leaves(found[0]), expected, strict=True)]
    if len(found) == 2:
        errors.append(difference(found[1], padded([own[1][0] for own in loop], found[1].shape, 0)))
    return max(errors)
