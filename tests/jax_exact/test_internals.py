"""What the reader assumes of JAX's private interfaces."""

import numpy as np
import pytest

from tests.support import need

jax = need("jax")
need("grain")

import jax.numpy as jnp  # noqa: E402

from anybatch.jax import exact  # noqa: E402

BATCH, SIZES = np.ones((2, 9, 1), np.float32), np.array([[9, 1], [4, 1]], np.int32)


def seen_in_trace(function):
    seen = []
    jax.eval_shape(exact(lambda x: seen.append(function(x)) or x), BATCH, SIZES)
    return seen[-1]


def convolve(x, padding):
    return jax.lax.conv_general_dilated(
        x, jnp.ones((3, 1, 1)), (2,), padding, None, None, ("NWC", "WIO", "NWC")
    )


def test_a_length_is_one_of_jaxs_symbolic_dimensions():
    assert seen_in_trace(lambda x: jax.export.is_symbolic_dim(x.shape[1] // 2))


def test_a_length_is_weakly_typed_like_a_python_int():
    assert seen_in_trace(lambda x: jnp.multiply(x.astype(jnp.int8), x.shape[1]).dtype) == jnp.int8


def test_the_number_of_windows_is_not_clamped():
    assert seen_in_trace(lambda x: repr(convolve(x, "VALID").shape[1])) == ("floor_divide(size0 + 1, 2) - 1")


def test_formulas_pass_through_explicit_amounts_of_padding():
    for amounts in (lambda t: (t % 2, 1), lambda t: (1, t % 2), lambda t: (t % 2, t % 3)):

        def lengths(x, amounts=amounts):
            sides = amounts(x.shape[1])
            return str(convolve(x, [sides]).shape[1]), str((x.shape[1] + sum(sides) - 3) // 2 + 1)

        found, expected = seen_in_trace(lengths)
        assert found == expected


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_pmean_divides_by_the_number_of_real_samples(dtype):
    mean = jax.vmap(lambda x: jax.lax.pmean(x.sum(0), "batch"), out_axes=None, axis_name="batch")
    batch, sizes = np.ones((3, 9, 1), dtype), np.array([[9, 1], [4, 1], [0, 0]], np.int32)
    assert jax.jit(exact(mean))(batch, sizes).tolist() == [6.5]
