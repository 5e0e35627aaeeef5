"""Shared memory that a worker lends to the caller, and writes again once no view of it lives anywhere.

    worker                                     caller
    take() -> Lease, write the batch
    pickle: state = LENT, send descriptor  ->  map it; all arrays refer to one SegmentView
    its own views die                          the last view dies: state = FREE, unmap
    take() finds it FREE, and reuses it

If the caller forks while it holds a batch, another process has a view too, and neither knows when the other
is done. That segment becomes RETIRED instead: the worker lets go of it, and it ends with its last mapping.

Segments are anonymous files (`memfd_create`). They have no name to leak when a process is killed, and
the size of /dev/shm does not limit them. A mapping outlives its descriptor, so the caller holds none.
Other systems than Linux have no such files. There, PyTorch's tensors travel by PyTorch's own shared memory.
"""

import ctypes
import mmap
import os
import sys
import threading
import time
import weakref
from functools import cache
from multiprocessing import reduction
from typing import Any

import numpy as np

from anybatch._core import Array

# Asked of the C library, since conda builds Python without `os.memfd_create`.
AVAILABLE = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "memfd_create")

# The first page of a segment holds its state, in one byte that both processes see.
_HEADER = mmap.PAGESIZE
_FREE, _LENT, _RETIRED = 0, 1, 2
# Enough for deep prefetching. A caller that keeps more batches than this keeps their segments for good.
_POOL_SIZE = 32
# Free segments beyond these few are given back once they have gone unused for this long.
_SPARE_SEGMENTS = 2
_IDLE_SECONDS = 2.0
# A segment shrinks once it is this many times too large and over this size, to give back what one huge batch took.
_SHRINK_FACTOR = 32
_NEVER_SHRUNK_BYTES = 1 << 28
# Linux's constants for memfd_create and madvise.
_MFD_CLOEXEC = 1
_POPULATE_READ = 22
_POPULATE_WRITE = 23


@cache
def _libc() -> ctypes.CDLL:
    # Python's own mmap keeps a descriptor open for each mapping.
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [
        ctypes.c_void_p,
        ctypes.c_size_t,
        ctypes.c_int,
        ctypes.c_int,
        ctypes.c_int,
        ctypes.c_long,
    ]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    libc.memfd_create.argtypes = [ctypes.c_char_p, ctypes.c_uint]
    return libc


class _Mapping:
    """A segment in this process's address space, for as long as this object lives."""

    def __init__(self, descriptor: int, size: int) -> None:
        address = _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), f"Cannot map {size:,} bytes of shared memory for a batch")
        self.address: int = address
        self.size = size
        self._populated = 0
        self.state = ctypes.c_uint8.from_address(address)
        weakref.finalize(self, _libc().munmap, address, size).atexit = False

    def populate(self, size: int, advice: int) -> None:
        """Fault pages in with one call. Kernels before 5.14 refuse, and then fault them one by one."""
        start = self._populated - self._populated % mmap.PAGESIZE
        if size > self._populated:
            _libc().madvise(self.address + start, size - start, advice)
            self._populated = size


class SegmentView:
    """One batch's bytes. It lives exactly as long as some array made from it."""

    def __init__(self, mapping: _Mapping, size: int) -> None:
        self._mapping = mapping
        self.address = mapping.address + _HEADER
        self.size = size
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.address, False),
        }

    def array(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return np.ndarray(shape, dtype, np.asarray(self), offset)


class _SharedSegment:
    def __init__(self, size: int) -> None:
        self.descriptor: int = _libc().memfd_create(b"anybatch", _MFD_CLOEXEC)
        if self.descriptor == -1:
            code = ctypes.get_errno()
            raise OSError(code, f"Cannot create shared memory for a batch: {os.strerror(code)}")
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.lease: weakref.ref[Lease] | None = None
        self.free_since: float | None = None
        self.resize(size)

    def resize(self, size: int) -> None:
        # Untouched pages cost nothing, and the room saves mapping again for a slightly larger batch.
        os.ftruncate(self.descriptor, 2 * size)
        self.mapping = _Mapping(self.descriptor, 2 * size)

    def is_free(self) -> bool:
        viewed_by_worker = self.lease is not None and self.lease() is not None
        return not viewed_by_worker and self.mapping.state.value == _FREE


class Lease(SegmentView):
    """The worker's view of a segment. Pickling it lends the segment, and gives a `SegmentView` on arrival."""

    def __init__(self, segment: _SharedSegment, size: int) -> None:
        super().__init__(segment.mapping, size)
        self._segment = segment
        self._sent = False
        segment.lease = weakref.ref(self)

    def __reduce__(self) -> tuple[object, ...]:
        if self._sent:
            # With two borrowers, the first to finish would free it under the other.
            _pool.retire(self._segment)
        self._sent = True
        self._mapping.state.value = _LENT
        return _borrow, (reduction.DupFd(self._segment.descriptor), self.size)


class _Pool:
    """This process's segments, least recently taken first."""

    def __init__(self) -> None:
        self._segments: list[_SharedSegment] = []
        self._lock = threading.Lock()
        self._trimmer: threading.Thread | None = None

    def take(self, size: int) -> Lease:
        needed = _HEADER + size
        with self._lock:
            self._drop_retired()
            segment = self._pop_free()
            if segment is None:
                segment = _SharedSegment(needed)
            elif not needed <= segment.mapping.size <= max(_SHRINK_FACTOR * needed, _NEVER_SHRUNK_BYTES):
                segment.resize(needed)
            self._segments.append(segment)
            del self._segments[:-_POOL_SIZE]
            segment.free_since = None
            lease = Lease(segment, size)
            if self._trimmer is None and len(self._segments) > _SPARE_SEGMENTS:
                self._trimmer = threading.Thread(target=self._trim, name="anybatch-trim", daemon=True)
                self._trimmer.start()
        segment.mapping.populate(needed, _POPULATE_WRITE)
        return lease

    def retire(self, segment: _SharedSegment) -> None:
        with self._lock:
            self._segments = [other for other in self._segments if other is not segment]

    def _pop_free(self) -> _SharedSegment | None:
        # The most recent one is the likeliest to be in the cache.
        for segment in reversed(self._segments):
            if segment.is_free():
                self._segments.remove(segment)
                return segment
        return None

    def _drop_retired(self) -> None:
        self._segments = [segment for segment in self._segments if segment.mapping.state.value != _RETIRED]

    def _trim(self) -> None:
        """A persistent worker takes no segment between epochs, so a thread gives back those it will not need."""
        while self._trimmer is threading.current_thread():
            time.sleep(_IDLE_SECONDS / 4)
            self._drop_idle()

    def _drop_idle(self) -> None:
        now = time.monotonic()
        with self._lock:
            self._drop_retired()
            free = [segment for segment in self._segments if segment.is_free()]
            for segment in free[:-_SPARE_SEGMENTS]:
                if segment.free_since is None:
                    segment.free_since = now
                if now - segment.free_since >= _IDLE_SECONDS:
                    self._segments.remove(segment)
            if len(self._segments) <= _SPARE_SEGMENTS:
                self._trimmer = None


_pool = _Pool()
_forks = 0
"""How often this process has forked."""


def take(size: int) -> Lease:
    """`size` bytes of shared memory that nothing else views, holding whatever they held before."""
    return _pool.take(size)


def _borrow(handle: Any, size: int) -> SegmentView:
    descriptor = handle.detach()
    try:
        mapping = _Mapping(descriptor, _HEADER + size)
    finally:
        os.close(descriptor)
    mapping.populate(_HEADER + size, _POPULATE_READ)
    view = SegmentView(mapping, size)
    weakref.finalize(view, _give_back, mapping, _forks).atexit = False
    return view


def _give_back(mapping: _Mapping, forks_when_borrowed: int) -> None:
    mapping.state.value = _FREE if forks_when_borrowed == _forks else _RETIRED


def _before_fork() -> None:
    global _forks
    _forks += 1


def _in_child() -> None:
    global _pool
    _pool = _Pool()


if AVAILABLE:
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
