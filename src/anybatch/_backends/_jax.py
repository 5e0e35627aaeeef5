"""JAX arrays and tracers."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anybatch._backends._base import Backend
from anybatch._core import Array, BatchWarning, cast_exactly, is_raw_dtype, storage_dtype

_X64 = 'jax.config.update("jax_enable_x64", True)'


def narrow_for_jax(array: Array, name: str = "an array") -> Array:
    """The array in the dtype that JAX stores it as. JAX itself would wrap 2**40 + 5 to 5 without a word."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    try:
        result = cast_exactly(array, dtype.name)
    except ValueError as error:
        raise ValueError(f"{error}, which is how JAX stores {array.dtype} without {_X64}") from error
    if dtype.kind in "fc" and not np.array_equal(result, array, equal_nan=True):
        message = (
            f"JAX rounds {name} from {array.dtype} to {dtype}. "
            f'Ask for that with Pad(dtype="{dtype}"), or keep every digit with {_X64}.'
        )
        warnings.warn(message, BatchWarning, stacklevel=1)
    return result


class JaxBackend(Backend):
    name = "jax"
    module = jnp

    def owns(self, value: object) -> bool:
        return isinstance(value, jax.Array)

    def dtype_name(self, array: Any) -> str:
        return str(array.dtype.name) if isinstance(array.dtype, np.dtype) else "object"

    def to_numpy(self, array: Any) -> Array:
        name = self.dtype_name(array)
        return np.asarray(array).view(storage_dtype(name)) if is_raw_dtype(name) else np.asarray(array)

    def from_numpy(self, array: Array, dtype: str | None = None) -> Any:
        try:
            raw = dtype is not None and is_raw_dtype(dtype)
            return jax.device_put(array.view(jnp.dtype(dtype)) if raw else narrow_for_jax(array))
        except TypeError as error:
            raise ValueError(f"jax has no {dtype or array.dtype}") from error

    def beside(self, value: Any, like: Any) -> Any:
        return value if isinstance(value, jax.Array) else jnp.asarray(narrow_for_jax(np.asarray(value)))


backend = JaxBackend()
