"""Comparing `exact` with the loop. ANYBATCH_THOROUGH=1 does it in every mode, which takes some minutes."""

import os

import numpy as np

from benchmarks.exact_tensorflow_models import MODES, TOLERANCE, errors_of, loop

THOROUGH = bool(os.environ.get("ANYBATCH_THOROUGH"))


def arrays(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype("float32") for shape in shapes]


def assert_exact(model, samples, *modes, only=False):
    """Outputs, their sizes and all gradients, with NaN in the padding and no fallback."""
    alone = loop(model, samples)
    for mode in MODES if THOROUGH and not only else modes or ["eager"]:
        output, gradient = errors_of(model, samples, alone, mode)
        assert output < TOLERANCE, mode
        assert gradient < TOLERANCE, mode


def assert_close(found, expected, tolerance=TOLERANCE):
    found, expected = np.asarray(found), np.asarray(expected)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * max(np.abs(expected).max(), 1e-3))
