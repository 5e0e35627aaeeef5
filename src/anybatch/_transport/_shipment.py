"""Where the arrays of one batch lie on their way out of a worker."""

import os
from functools import cache
from math import prod
from multiprocessing import parent_process
from multiprocessing.util import Finalize
from typing import Any

import numpy as np

from anybatch._collate import ALIGNMENT, ArraySpec, aligned_empty
from anybatch._core import Array
from anybatch._transport import _segments

# Smaller arrays, and smaller batches, travel inside the pickle: a segment costs more than their bytes.
_SMALL_ARRAY, _SMALL_BATCH = 2048, 1 << 17
# The caller copies arrays up to this size out of the segment, so keeping one does not keep the rest.
_ALWAYS_COPIED = 1 << 16


class Shipment:
    """One batch's segment, handed out piece by piece."""

    def __init__(self) -> None:
        self._lease: _segments.Lease | None = None
        self._used = self._copied = 0
        if parent_process() is not None:
            _exit_if_orphaned(os.getpid())

    def allocate(self, specs: list[ArraySpec], later: list[int]) -> list[Array]:
        """Arrays to write now, with room left for arrays of `later` bytes that `pack` will copy in."""
        sizes = [prod(shape) * dtype.itemsize for shape, dtype in specs] + later
        shared = sorted(size for size in sizes if size >= _SMALL_ARRAY)
        total = sum(size + -size % ALIGNMENT for size in shared)
        if total >= _SMALL_BATCH and _segments.AVAILABLE:
            self._lease, self._copied = _segments.take(total), _copy_limit(shared)
        return [aligned_empty(*spec) if (room := self._room(*spec)) is None else room for spec in specs]

    def pack(self, array: Array) -> tuple[Any, ...]:
        """The picklable arguments from which `unpack` makes the array again, with the same order of axes."""
        order = None
        if not array.flags.c_contiguous:
            order = tuple(sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])))
            array = array.transpose(order)
        offset = self._offset(array)
        if offset is None and (room := self._room(array.shape, array.dtype)) is not None:
            room[...] = array
            offset = self._offset(room)
        place = array.tobytes() if offset is None else (self._lease, offset, array.nbytes <= self._copied)
        return place, array.shape, array.dtype.str, order

    def _room(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array | None:
        size, start = prod(shape) * dtype.itemsize, self._used
        if self._lease is None or size < _SMALL_ARRAY or start + size > self._lease.size:
            return None
        self._used += size + -size % ALIGNMENT
        return self._lease.array(start, shape, dtype)

    def _offset(self, array: Array) -> int | None:
        if self._lease is None or array.nbytes < _SMALL_ARRAY or not array.flags.c_contiguous:
            return None
        offset: int = array.ctypes.data - self._lease.address
        return offset if 0 <= offset < self._lease.size else None


@cache
def _exit_if_orphaned(pid: int) -> None:
    """Once its caller is killed, a worker must not wait at exit for inline batches to leave a full pipe."""
    caller = os.getppid()
    Finalize(None, lambda: os.getppid() == caller or os._exit(0), exitpriority=0)


def _copy_limit(sizes: list[int]) -> int:
    """The largest size such that all arrays up to it make an eighth of the batch at most."""
    limit, total, copied = _ALWAYS_COPIED, sum(sizes), 0
    for size in sizes:
        copied += size
        if 8 * copied > total:
            return max(_ALWAYS_COPIED, min(limit, size - 1))
        limit = max(limit, size)
    return limit


def unpack(place: Any, shape: tuple[int, ...], dtype: str, order: tuple[int, ...] | None) -> Array:
    if isinstance(place, bytes):
        array: Array = np.ndarray(shape, dtype, bytearray(place))
    else:
        window, offset, copy = place
        array = window.array(offset, shape, np.dtype(dtype))
        array = array.copy() if copy else array
    return array if order is None else array.transpose(np.argsort(order))
