"""Small variants of real architectures. `python -m benchmarks.exact_jax_zoo` checks them at full size."""

import pytest

from tests.jax_exact import models_equinox, models_flax, models_keras, models_plain
from tests.jax_exact.models import TOLERANCE, compare

ARCHITECTURES = [
    *models_plain.ARCHITECTURES,
    *models_flax.ARCHITECTURES,
    *models_equinox.ARCHITECTURES,
    *models_keras.ARCHITECTURES,
]


@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=lambda architecture: architecture.name)
def test_outputs_and_gradients_are_the_loops_where_plain_padding_is_wrong(architecture):
    errors = compare(architecture, full=False)
    assert errors.output < TOLERANCE
    assert errors.gradient < TOLERANCE
    assert errors.plain_padding > 30 * TOLERANCE
    assert errors.other_input > 100 * TOLERANCE
