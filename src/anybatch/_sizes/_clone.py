"""A copy of a dataset in this process, for where a fork cannot serve."""

import inspect
import io
import pickle
from math import prod
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from anybatch._backends import backend_of
from anybatch._core import storage_dtype

_MOST_BYTES = 1 << 30


def clone(dataset: object) -> Any:
    """The dataset as a spawned worker would get it. Classes and functions, lambdas too, are shared.

    Raises for one that holds what cannot be copied, such as an open file, or more than a gigabyte.
    """
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump((dataset, pickler.finalised))
    file.seek(0)
    copy, finalised = _Unpickler(file, pickler.shared).load()
    for part in finalised:
        # The finaliser of a copy would close or delete what the original still uses.
        kind = type(part)
        part.__class__ = type(kind.__name__, (kind,), {"__slots__": (), "__del__": lambda _: None})
    return copy


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.shared: list[object] = []
        self.finalised: list[object] = []
        self._file = file

    def persistent_id(self, value: Any) -> int | None:
        read_only = isinstance(value, np.ndarray) and not value.flags.writeable
        if read_only or isinstance(value, (type, FunctionType, ModuleType)):
            self.shared.append(value)
            return len(self.shared) - 1
        return None

    def reducer_override(self, value: Any) -> Any:
        coming = 0
        if backend := backend_of(value):
            name = backend.dtype_name(value)
            coming = prod(value.shape) * storage_dtype(name).itemsize
        if self._file.tell() + coming > _MOST_BYTES:
            raise MemoryError("it holds more than a gigabyte")
        if inspect.isfunction(getattr(type(value), "__del__", None)):
            self.finalised.append(value)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, shared: list[object]) -> None:
        super().__init__(file)
        self._shared = shared

    def persistent_load(self, position: int) -> object:
        return self._shared[position]
