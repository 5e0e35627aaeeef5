"""The memory that this process may use: the machine's, or less if a Linux control group says so.

A limit on any group above the process's own applies too. Slurm, for one, limits the job and runs the process
two or three groups below it. Two files say where the groups' folders are:

    /proc/self/cgroup      4:memory:/slurm/job_7/step_0                       the process's group
    /proc/self/mountinfo   ... /slurm /sys/fs/cgroup/memory ... - cgroup ...  the group at the top of a mount

Here the folders are /sys/fs/cgroup/memory/job_7/step_0 and the two above it. In a container the top of the
mount is usually the process's own group.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from math import inf
from pathlib import Path, PurePosixPath

# Version 1 writes "no limit" as the largest multiple of the page size that fits in 63 bits.
_NO_LIMIT_FROM = 1 << 62


@dataclass(frozen=True)
class _Mount:
    version: int
    top_group: PurePosixPath
    folder: Path


@cache
def memory_limit(root: Path = Path("/")) -> float:
    """Bytes of memory in this machine or container, or infinity if that is unknown."""
    return min(_physical_memory(), cgroup_limit(root))


def cgroup_limit(root: Path) -> float:
    """The least memory limit on this process's groups, or infinity. `root` holds `proc` and `sys`."""
    own_groups = _own_groups(root)
    limit = inf
    for mount in _mounts(root):
        own_group = own_groups.get(mount.version, mount.top_group)
        for position, folder in enumerate(_folders(mount, own_group)):
            if mount.version == 2:
                limit = min(limit, _parse_limit(_read(folder / "memory.max")))
            elif position == 0 or _read(folder / "memory.use_hierarchy").strip() != "0":
                limit = min(limit, _version_1_limit(folder))
    return limit


def _physical_memory() -> float:
    # Windows has no sysconf, and a system that cannot tell answers -1.
    with suppress(AttributeError, ValueError, OSError):
        pages = os.sysconf("SC_PHYS_PAGES")
        if pages > 0:
            return pages * os.sysconf("SC_PAGE_SIZE")
    return inf


def _own_groups(root: Path) -> dict[int, PurePosixPath]:
    """The process's memory group in each version. A machine may have both."""
    groups = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, _, rest = line.partition(":")
        controllers, _, group = rest.partition(":")
        if line.startswith("0::"):
            groups[2] = PurePosixPath(group)
        elif "memory" in controllers.split(","):
            groups[1] = PurePosixPath(group)
    return groups


def _mounts(root: Path) -> list[_Mount]:
    """The mounts that may hold memory limits, or their usual places if none is listed."""
    mounts = []
    for line in _read(root / "proc/self/mountinfo").splitlines():
        before, _, after = line.partition(" - ")
        place, filesystem = before.split(" "), after.split(" ")
        if len(place) < 5:
            continue
        top_group = PurePosixPath(_unescape(place[3]))
        folder = root / _unescape(place[4]).lstrip("/")
        if filesystem[0] == "cgroup2":
            mounts.append(_Mount(2, top_group, folder))
        elif filesystem[0] == "cgroup" and "memory" in filesystem[-1].split(","):
            mounts.append(_Mount(1, top_group, folder))
    if mounts:
        return mounts
    top_group = PurePosixPath("/")
    return [_Mount(2, top_group, root / "sys/fs/cgroup"), _Mount(1, top_group, root / "sys/fs/cgroup/memory")]


def _folders(mount: _Mount, own_group: PurePosixPath) -> list[Path]:
    """The folders of the own group and of those above it, lowest first. None if the mount shows other groups."""
    if not own_group.is_relative_to(mount.top_group):
        return []
    below_top = own_group.relative_to(mount.top_group)
    if ".." in below_top.parts:
        return []
    return [mount.folder / group for group in (below_top, *below_top.parents)]


def _version_1_limit(folder: Path) -> float:
    limit = _parse_limit(_read(folder / "memory.limit_in_bytes"))
    # This figure also covers the groups above the top of the mount, such as a container's pod.
    for line in _read(folder / "memory.stat").splitlines():
        name, _, value = line.partition(" ")
        if name == "hierarchical_memory_limit":
            limit = min(limit, _parse_limit(value))
    return limit


def _parse_limit(text: str) -> float:
    """Infinity for "max", and for anything else that no running process can have as its limit."""
    with suppress(ValueError):
        limit = int(text)
        if 0 < limit < _NO_LIMIT_FROM:
            return limit
    return inf


def _unescape(path: str) -> str:
    """The table of mounts gives spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), path)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
