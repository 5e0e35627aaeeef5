"""NumPy arrays and scalars."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from anybatch._backends import _host_images
from anybatch._backends._base import Backend, Shape
from anybatch._backends._host_images import CanvasFill, HeightWidth
from anybatch._core import Array, is_raw_dtype, storage_dtype


@lru_cache(maxsize=256)
def _name(dtype: np.dtype[np.generic]) -> str:
    # NumPy works the name out afresh, in Python, on every access.
    if dtype.kind in "SUV" and not is_raw_dtype(dtype.name):
        return dtype.str
    return dtype.name


class NumpyBackend(Backend):
    name = "numpy"
    module = np

    def owns(self, value: object) -> bool:
        return isinstance(value, (np.ndarray, np.number, np.bool_))

    def dtype_name(self, array: Array) -> str:
        return _name(array.dtype)

    def shapes(self, arrays: Sequence[Array]) -> list[Shape]:
        return [array.shape for array in arrays]

    def to_numpy(self, array: Array) -> Array:
        name = _name(array.dtype)
        if is_raw_dtype(name):
            return np.asarray(array).view(storage_dtype(name))
        return np.asarray(array)

    def to_numpy_all(self, arrays: Sequence[Array]) -> list[Array]:
        if arrays and is_raw_dtype(_name(arrays[0].dtype)):
            return super().to_numpy_all(arrays)
        return list(map(np.asarray, arrays))

    def from_numpy(self, array: Array, dtype: str | None = None) -> Array:
        if dtype is None or not is_raw_dtype(dtype):
            return array
        try:
            import ml_dtypes
        except ModuleNotFoundError as error:
            raise ValueError(f"NumPy has no {dtype} unless ml_dtypes is installed") from error
        extended_dtype: type[np.generic] = getattr(ml_dtypes, dtype)
        return array.view(extended_dtype)

    def check(self, arrays: Sequence[Array]) -> tuple[str, list[str]] | None:
        if any(hasattr(kind, "recordmask") for kind in set(map(type, arrays))):
            reason = "it holds masked arrays, whose masks would be lost (`array.filled(value)` settles them)"
            return reason, [type(array).__name__ for array in arrays]
        return None

    def asarray(self, value: ArrayLike, dtype: str) -> Array:
        return np.asarray(value, dtype)

    def interpolate(
        self, image: Array, axis: int, size: HeightWidth, method: str, antialias: bool | None
    ) -> Array:
        return _host_images.interpolate(image, axis, size, method, antialias)

    def resize_nearest(self, image: Array, axis: int, size: HeightWidth) -> Array:
        return _host_images.resize_nearest(image, axis, size)

    def pad_to_canvas(
        self, image: Array, axis: int, corner: HeightWidth, canvas: HeightWidth, fill: CanvasFill
    ) -> Array:
        return _host_images.pad_to_canvas(image, axis, corner, canvas, fill)


backend = NumpyBackend()
