"""NumPy arrays, which Pillow interpolates."""

from typing import Any

import numpy as np

from anybatch._backends import get_backend
from anybatch._core import Array, import_optional, is_raw_dtype
from anybatch.geometry._libraries._base import (
    Fill,
    Library,
    Size,
    integer_range,
    nearest_indices,
    paint,
    with_size,
)
from anybatch.geometry._libraries._doubles import resample_doubles

# CMYK, since Pillow would take a fourth channel of RGBA for opacity and multiply the others by it.
_MODES = {3: "RGB", 4: "CMYK"}

_SAFE_IN_FLOAT32 = 2**20
"""Up to here, float32 interpolates integers to a small fraction of 1."""


class NumpyLibrary(Library):
    def dtype_name(self, array: Any) -> str:
        return get_backend("numpy").dtype_name(array)

    def to_numpy(self, array: Any) -> Array:
        return np.asarray(array, np.float32 if is_raw_dtype(self.dtype_name(array)) else None)

    def from_numpy(self, values: Array, like: Any) -> Any:
        return values

    def resample(self, array: Any, axis: int, size: Size, method: str, antialias: bool | None) -> Any:
        pillow = import_optional("PIL.Image")
        from anybatch.geometry._libraries._pillow import library

        def resized(image: Any) -> Any:
            return library.resample(image, -2, size, method, antialias)

        def plane(values: Array) -> Any:
            if values.dtype == np.uint8:
                return np.asarray(resized(pillow.fromarray(values)))
            integers = values.dtype.kind in "iu"
            if integers and _exceeds_float32(values):
                result = resample_doubles(values, size, method, antialias)
            else:
                result = np.asarray(resized(pillow.fromarray(values.astype(np.float32, copy=False))))
            if not integers:
                return result
            return np.clip(np.rint(result, dtype=np.float64), *integer_range(self.dtype_name(values)))

        def colour(values: Array) -> Any:
            mode = _MODES[values.shape[-1]]
            return resized(
                pillow.frombuffer(mode, values.shape[1::-1], np.ascontiguousarray(values), "raw", mode, 0, 1)
            )

        interleaved = axis == -3 and array.dtype == np.uint8 and array.shape[-1] in _MODES
        if interleaved and array.ndim == 3:
            return np.array(colour(array))
        out = np.empty(with_size(array.shape, axis, size), array.dtype)
        if interleaved:
            for index in np.ndindex(array.shape[:-3]):
                out[index] = np.asarray(colour(array[index]))
            return out
        source, target = (np.moveaxis(each, -1, 0) if axis == -3 else each for each in (array, out))
        for index in np.ndindex(source.shape[:-2]):
            target[index] = plane(source[index])
        return out

    def nearest(self, array: Any, axis: int, size: Size) -> Any:
        # Rows are copied whole but columns one by one, so columns are picked where there are fewer rows.
        steps = [(axis, size[0]), (axis + 1, size[1])]
        for along, length in reversed(steps) if size[0] > array.shape[axis] else steps:
            array = array.take(nearest_indices(array.shape[along], length), along, mode="clip")
        return array

    def place(self, array: Any, axis: int, corner: Size, canvas: Size, fill: Fill) -> Any:
        out = np.empty(with_size(array.shape, axis, canvas), array.dtype)
        return paint(out, array, axis, corner, np.asarray(fill).astype(array.dtype))


def _exceeds_float32(integers: Array) -> bool:
    if integers.itemsize <= 2:
        return False
    return max(int(integers.max()), -int(integers.min())) > _SAFE_IN_FLOAT32


library = NumpyLibrary()
