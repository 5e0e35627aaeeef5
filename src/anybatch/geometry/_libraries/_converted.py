"""Paddle and JAX arrays, which go through NumPy and come back in their own library."""

from typing import Any

from anybatch._backends import Backend, backend_of
from anybatch._core import Array, is_raw_dtype
from anybatch.geometry._libraries._base import Fill, Library, Size
from anybatch.geometry._libraries._numpy import library as host


def _backend(array: Any) -> Backend:
    backend = backend_of(array)
    assert backend is not None
    return backend


class ConvertedLibrary(Library):
    def dtype_name(self, array: Any) -> str:
        return _backend(array).dtype_name(array)

    def to_numpy(self, array: Any) -> Array:
        backend = _backend(array)
        return backend.to_numpy(
            backend.cast(array, "float32") if is_raw_dtype(self.dtype_name(array)) else array
        )

    def from_numpy(self, values: Array, like: Any) -> Any:
        return _backend(like).from_numpy(values)

    def resample(self, array: Any, axis: int, size: Size, method: str, antialias: bool | None) -> Any:
        return self._back(host.resample(self.to_numpy(array), axis, size, method, antialias), array)

    def nearest(self, array: Any, axis: int, size: Size) -> Any:
        return self._back(host.nearest(self.to_numpy(array), axis, size), array)

    def place(self, array: Any, axis: int, corner: Size, canvas: Size, fill: Fill) -> Any:
        return self._back(host.place(self.to_numpy(array), axis, corner, canvas, fill), array)

    def _back(self, values: Array, like: Any) -> Any:
        result, dtype = self.from_numpy(values, like), self.dtype_name(like)
        return _backend(like).cast(result, dtype) if is_raw_dtype(dtype) else result


library = ConvertedLibrary()
