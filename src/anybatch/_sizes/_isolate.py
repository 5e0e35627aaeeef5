"""Cutting a forked process off from what it still shares with its parent, on Linux.

A fork copies the program's objects, but not the kernel's. A read in the child moves the parent's position
in an open file, takes the parent's data out of a pipe or a socket, and a write to shared memory shows in
both. After `isolate`:

    open files             can be read from the same position, which is now the child's own
    pipes, sockets, logs   swallow what is written, and fail when they are read
    shared memory          is copied on write; if it has no file, like a lock, it is copied at once, up to 256 MB
"""

import ctypes
import fcntl
import mmap
import os
import signal
import stat
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

# Linux's constants, which Python does not export.
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_MREMAP_MAYMOVE = 1
_MREMAP_FIXED = 2
_PR_SET_PDEATHSIG = 1

_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_MOST_COPIED_BYTES = 1 << 28
_PLAIN_MEMORY = ("/dev/shm/", "/dev/zero", "/SYSV")
_STANDARD_STREAMS = (0, 1, 2)


def isolate(keep: int) -> None:
    """Isolate this process. The descriptor `keep` stays as it is."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    for number in signal.valid_signals():
        # A handler of the program's, such as one that saves a checkpoint, must not run twice.
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)

    targets = {}
    for name in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):  # The listing's own descriptor has been closed.
            targets[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    del targets[keep]
    _copy_shared_memory_on_write(libc, targets)

    devnull = os.open(os.devnull, os.O_WRONLY)
    for descriptor in targets:
        try:
            shared = not _make_private(descriptor)
        except OSError:
            shared = True
        if shared:
            os.dup2(devnull, descriptor, inheritable=os.get_inheritable(descriptor))
    sys.stdout = sys.stderr = os.fdopen(devnull, "w", encoding="utf-8", errors="replace")


def _make_private(descriptor: int) -> bool:
    """Whether this descriptor can stay usable. A file is opened again, for reading only."""
    if descriptor in _STANDARD_STREAMS:
        return False
    mode = os.fstat(descriptor).st_mode
    if stat.S_ISDIR(mode) or stat.S_ISCHR(mode):
        return True
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    if not stat.S_ISREG(mode) or flags & (os.O_WRONLY | os.O_APPEND):
        return False
    reopened = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
    try:
        os.lseek(reopened, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(reopened, descriptor, inheritable=os.get_inheritable(descriptor))
    finally:
        os.close(reopened)
    return True


def _copy_shared_memory_on_write(libc: ctypes.CDLL, targets: Mapping[int, str]) -> None:
    """Map each writable shared file again in place, privately: shared tensors and counters, and memmaps."""
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [
        ctypes.c_void_p,
        ctypes.c_size_t,
        ctypes.c_int,
        ctypes.c_int,
        ctypes.c_int,
        ctypes.c_long,
    ]
    # Shared memory is usually deleted at once, and can then be reached only through its descriptor.
    open_files = {}
    for descriptor, target in targets.items():
        open_files[target, os.fstat(descriptor).st_ino] = f"/proc/self/fd/{descriptor}"

    without_file = []
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        if " rw-s " not in line:
            continue
        span, _, offset, _, inode, *name = line.split(maxsplit=5)
        start, stop = (int(address, 16) for address in span.split("-"))
        path = "".join(name)
        path = open_files.get((path, int(inode)), path)
        if os.path.isfile(path):
            with suppress(OSError), open(path, "rb") as file:
                flags = mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
                libc.mmap(start, stop - start, _READ_WRITE, flags, file.fileno(), int(offset, 16))
        elif path.startswith(_PLAIN_MEMORY):
            without_file.append((stop - start, start))

    # Locks come first, being smallest. This process may be killed while it holds one.
    room = _MOST_COPIED_BYTES
    for size, start in sorted(without_file):
        room -= size
        if room >= 0:
            _replace_with_copy(libc, start, size)


def _replace_with_copy(libc: ctypes.CDLL, start: int, size: int) -> None:
    copy = libc.mmap(None, size, _READ_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if copy != ctypes.c_void_p(-1).value:
        ctypes.memmove(copy, start, size)
        length = ctypes.c_size_t(size)
        flags = _MREMAP_MAYMOVE | _MREMAP_FIXED
        libc.mremap(ctypes.c_void_p(copy), length, length, flags, ctypes.c_void_p(start))
