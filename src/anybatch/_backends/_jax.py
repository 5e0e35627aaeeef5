"""JAX arrays and tracers."""

from __future__ import annotations

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from anybatch._backends._base import Backend
from anybatch._core import Array, BatchWarning, cast_exactly, is_raw_dtype, storage_dtype

_ENABLE_X64 = 'jax.config.update("jax_enable_x64", True)'


def narrow_for_jax(array: Array, name: str = "an array") -> Array:
    """The array in the dtype that JAX stores it as. JAX itself would silently wrap 2**40 + 5 to 5."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    try:
        result = cast_exactly(array, dtype.name)
    except ValueError as error:
        raise ValueError(f"{error}, which is how JAX stores {array.dtype} without {_ENABLE_X64}") from error
    if dtype.kind in "fc" and not np.array_equal(result, array, equal_nan=True):
        message = (
            f"JAX rounds {name} from {array.dtype} to {dtype}. "
            f'Ask for that with Pad(dtype="{dtype}"), or keep every digit with {_ENABLE_X64}.'
        )
        warnings.warn(message, BatchWarning, stacklevel=1)
    return result


class JaxBackend(Backend):
    name = "jax"
    module = jnp

    def owns(self, value: object) -> bool:
        return isinstance(value, jax.Array)

    def dtype_name(self, array: jax.Array) -> str:
        if not isinstance(array.dtype, np.dtype):  # A random key, for example.
            return "object"
        return str(array.dtype.name)

    def to_numpy(self, array: jax.Array) -> Array:
        name = self.dtype_name(array)
        if is_raw_dtype(name):
            return np.asarray(array).view(storage_dtype(name))
        return np.asarray(array)

    def from_numpy(self, array: Array, dtype: str | None = None) -> jax.Array:
        try:
            if dtype is not None and is_raw_dtype(dtype):
                return jax.device_put(array.view(jnp.dtype(dtype)))
            return jax.device_put(narrow_for_jax(array))
        except TypeError as error:
            raise ValueError(f"jax has no {dtype or array.dtype}") from error

    def to_device_of(self, value: ArrayLike, like: jax.Array) -> jax.Array:
        if isinstance(value, jax.Array):
            return value
        return jnp.asarray(narrow_for_jax(np.asarray(value)))


backend = JaxBackend()
