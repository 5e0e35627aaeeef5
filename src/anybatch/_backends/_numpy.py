"""NumPy arrays and scalars."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from anybatch._backends._base import Backend, Shape
from anybatch._core import Array, is_raw_dtype, storage_dtype


@lru_cache(maxsize=256)
def _name(dtype: np.dtype[Any]) -> str:
    # NumPy works the name out afresh, in Python, on every access.
    return dtype.str if dtype.kind in "SUV" and not is_raw_dtype(dtype.name) else dtype.name


class NumpyBackend(Backend):
    name = "numpy"
    module = np

    def owns(self, value: object) -> bool:
        return isinstance(value, (np.ndarray, np.number, np.bool_))

    def dtype_name(self, array: Any) -> str:
        return _name(array.dtype)

    def shapes(self, arrays: Sequence[Any]) -> list[Shape]:
        return [array.shape for array in arrays]

    def to_numpy(self, array: Any) -> Array:
        name = _name(array.dtype)
        return np.asarray(array).view(storage_dtype(name)) if is_raw_dtype(name) else np.asarray(array)

    def to_numpy_all(self, arrays: Sequence[Any]) -> list[Array]:
        if arrays and is_raw_dtype(_name(arrays[0].dtype)):
            return super().to_numpy_all(arrays)
        return list(map(np.asarray, arrays))

    def from_numpy(self, array: Array, dtype: str | None = None) -> Any:
        if dtype is None or not is_raw_dtype(dtype):
            return array
        try:
            import ml_dtypes
        except ModuleNotFoundError as error:
            raise ValueError(f"NumPy has no {dtype} unless ml_dtypes is installed") from error
        return array.view(getattr(ml_dtypes, dtype))

    def check(self, arrays: Sequence[Any]) -> tuple[str, list[str]] | None:
        if any(hasattr(kind, "recordmask") for kind in set(map(type, arrays))):
            reason = "it holds masked arrays, whose masks would be lost (`array.filled(value)` settles them)"
            return reason, [type(array).__name__ for array in arrays]
        return None


backend = NumpyBackend()
