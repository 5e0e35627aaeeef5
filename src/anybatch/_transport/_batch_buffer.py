"""Where the arrays of one batch lie on their way out of a worker.

A segment of shared memory costs a descriptor and a mapping, so all large arrays of a batch share one. The
collator writes its padded arrays straight into it. Arrays that exist already, such as those of kept fields, are
copied in when they are packed. Small arrays travel as bytes inside the pickle.

    >>> buffer = BatchBuffer()
    >>> (images,) = buffer.allocate([((8, 3, 64, 64), np.dtype("float32"))], later=[])
    >>> images[...] = 1
    >>> float(unpack_array(*buffer.pack(images)).mean())
    1.0
"""

import os
from functools import cache
from math import prod
from multiprocessing import parent_process
from multiprocessing.util import Finalize
from typing import Any, TypeAlias

import numpy as np

from anybatch._collate import ALIGNMENT, ArraySpec, aligned_empty
from anybatch._core import Array
from anybatch._transport import _segments

# In bytes. For smaller arrays, and smaller batches, a segment costs more than pickling them.
_SMALLEST_SHARED_ARRAY = 2048
_SMALLEST_SHARED_BATCH = 1 << 17
# The receiver copies small arrays out of the segment, so that keeping the labels does not keep the images.
# Those are all arrays up to this size, and larger ones that together make at most one part in eight.
_ALWAYS_COPIED_BYTES = 1 << 16
_COPIED_ONE_PART_IN = 8

_Location: TypeAlias = bytes | tuple[_segments.SegmentView, int, bool]
"""An array's own bytes. Or its segment, its offset there, and whether the receiver is to copy it out."""

PackedArray: TypeAlias = tuple[_Location, tuple[int, ...], str, tuple[int, ...] | None]
"""The arguments of `unpack_array`."""


class BatchBuffer:
    """One batch's segment, handed out array by array."""

    def __init__(self) -> None:
        self._lease: _segments.Lease | None = None
        self._bytes_used = 0
        self._largest_copied = 0
        if parent_process() is not None:
            _exit_if_orphaned(os.getpid())

    def allocate(self, specs: list[ArraySpec], later: list[int]) -> list[Array]:
        """Arrays to write now. Room is left for arrays of `later` bytes, which `pack` will copy in."""
        sizes = [prod(shape) * dtype.itemsize for shape, dtype in specs] + later
        shared_sizes = sorted(size for size in sizes if size >= _SMALLEST_SHARED_ARRAY)
        total = sum(map(_aligned, shared_sizes))
        if total >= _SMALLEST_SHARED_BATCH and _segments.AVAILABLE:
            self._lease = _segments.take(total)
            self._largest_copied = _largest_copied(shared_sizes)

        arrays = []
        for shape, dtype in specs:
            array = self._new_shared_array(shape, dtype)
            if array is None:
                array = aligned_empty(shape, dtype)
            arrays.append(array)
        return arrays

    def pack(self, array: Array) -> PackedArray:
        """The picklable form of an array. `unpack_array` restores it, with the same order of axes in memory."""
        axis_order = None
        if not array.flags.c_contiguous:
            axis_order = tuple(sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])))
            array = array.transpose(axis_order)
        offset = self._offset_of(array)
        if offset is None:
            shared = self._new_shared_array(array.shape, array.dtype)
            if shared is not None:
                shared[...] = array
                offset = self._offset_of(shared)

        location: _Location
        if self._lease is None or offset is None:
            location = array.tobytes()
        else:
            location = self._lease, offset, array.nbytes <= self._largest_copied
        return location, array.shape, array.dtype.str, axis_order

    def _new_shared_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array | None:
        """None if the array is too small to share, or if there is no room for it."""
        size = prod(shape) * dtype.itemsize
        offset = self._bytes_used
        if self._lease is None or size < _SMALLEST_SHARED_ARRAY or offset + size > self._lease.size:
            return None
        self._bytes_used += _aligned(size)
        return self._lease.array(offset, shape, dtype)

    def _offset_of(self, array: Array) -> int | None:
        """None if the array is not in the segment."""
        if self._lease is None or array.nbytes < _SMALLEST_SHARED_ARRAY or not array.flags.c_contiguous:
            return None
        offset: int = array.ctypes.data - self._lease.address
        return offset if 0 <= offset < self._lease.size else None


def unpack_array(
    location: _Location, shape: tuple[int, ...], dtype: str, axis_order: tuple[int, ...] | None
) -> Array:
    if isinstance(location, bytes):
        array: Array = np.ndarray(shape, dtype, bytearray(location))
    else:
        view, offset, copy_out = location
        array = view.array(offset, shape, np.dtype(dtype))
        if copy_out:
            array = array.copy()
    if axis_order is None:
        return array
    return array.transpose(np.argsort(axis_order))


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _largest_copied(ascending_sizes: list[int]) -> int:
    """The size up to which the receiver copies arrays out. Arrays of equal size are treated alike."""
    total = sum(ascending_sizes)
    limit = _ALWAYS_COPIED_BYTES
    copied = 0
    for size in ascending_sizes:
        copied += size
        if _COPIED_ONE_PART_IN * copied > total:
            return max(_ALWAYS_COPIED_BYTES, min(limit, size - 1))
        limit = max(limit, size)
    return limit


@cache
def _exit_if_orphaned(pid: int) -> None:
    """If its parent is killed, a worker must not wait at exit for pickled batches to leave a full pipe.

    `pid` makes the cache run this once in each process.
    """
    parent = os.getppid()

    def exit_at_once() -> None:
        if os.getppid() != parent:
            os._exit(0)

    Finalize(None, exit_at_once, exitpriority=0)
