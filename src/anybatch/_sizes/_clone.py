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


def clone(dataset: object) -> object:
    """The dataset as a spawned worker would get it. Classes and functions, lambdas too, are shared.

    Raises for one that holds what cannot be copied, such as an open file, or more than a gigabyte.
    """
    file = io.BytesIO()
    pickler = _ClonePickler(file)
    # The list is filled while the dataset is pickled, so its clone holds the clones of those objects.
    pickler.dump((dataset, pickler.with_finalisers))
    file.seek(0)
    copy, with_finalisers = _CloneUnpickler(file, pickler.shared).load()
    for part in with_finalisers:
        # The finaliser of a copy would close or delete what the original still uses.
        kind = type(part)
        part.__class__ = type(kind.__name__, (kind,), {"__slots__": (), "__del__": lambda _: None})
    return copy


class _ClonePickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.shared: list[object] = []
        self.with_finalisers: list[object] = []
        self._file = file

    def persistent_id(self, value: object) -> int | None:
        """What is not copied is pickled as its position in `shared`."""
        read_only = isinstance(value, np.ndarray) and not value.flags.writeable
        if read_only or isinstance(value, (type, FunctionType, ModuleType)):
            self.shared.append(value)
            return len(self.shared) - 1
        return None

    def reducer_override(self, value: Any) -> Any:
        array_bytes = 0
        backend = backend_of(value)
        if backend is not None:
            dtype = storage_dtype(backend.dtype_name(value))
            array_bytes = prod(value.shape) * dtype.itemsize
        if self._file.tell() + array_bytes > _MOST_BYTES:
            raise MemoryError("it holds more than a gigabyte")
        if inspect.isfunction(getattr(type(value), "__del__", None)):
            self.with_finalisers.append(value)
        return NotImplemented


class _CloneUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, shared: list[object]) -> None:
        super().__init__(file)
        self._shared = shared

    def persistent_load(self, position: int) -> object:
        return self._shared[position]
