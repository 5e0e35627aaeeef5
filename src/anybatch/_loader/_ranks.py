"""Which share of the data is this process's, and how it can reach the other processes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from anybatch._loader._foreign import _accelerate, _lightning, _xla
from anybatch._plan import check_integer


class Store(Protocol):
    """Keys and values that all processes of a job can reach. Using it is not a collective."""

    def add(self, key: str, amount: int, /) -> int:
        """Add to a counter, which starts at 0, and return the sum."""

    def set(self, key: str, value: str, /) -> None: ...

    def get(self, key: str, /) -> bytes | str:
        """The value of a key that has been set."""


@dataclass(frozen=True)
class Ranks:
    """This process's place in a job.

    The data is divided into `world_size` shares, and this process takes share `rank`. The `members` are
    those who must hold one plan. There are more of them than shares under tensor or context parallelism,
    where several processes take the same share.
    """

    rank: int = 0
    world_size: int = 1
    member: int = 0
    members: int = 1
    process: int = 0
    processes: int = 1
    store: Store | None = None
    timeout: float = 600.0
    """How many seconds the job's own collectives wait for a process."""
    of_thread: bool = False
    """Whether only the thread that asked would get this answer."""
    doubt: str | None = None
    """Why the share cannot be told, so that the user must give it."""

    @staticmethod
    def of_processes(process: int, processes: int, store: Store | None = None) -> Ranks:
        """A job in which each process takes a share of its own."""
        return Ranks(process, processes, process, processes, process, processes, store)

    @property
    def alone(self) -> bool:
        """Whether no other process can be counting on this one's plan."""
        return self.members == 1 and self.processes == 1


FindJob = Callable[[], Ranks]
"""A framework's view of the job. It is a module-level function, since samplers are pickled."""


def torch_job() -> Ranks:
    """The ranks of `torch.distributed`, as whichever library has arranged the processes divides the data."""
    job = _process_group()
    if _xla.is_running():
        process, processes = _xla.processes()
        if processes > 1:
            store = job.store if job.processes == processes else None
            job = Ranks.of_processes(process, processes, store)
            return replace(job, of_thread=True, doubt=_xla.doubt())
    if job.processes == 1:
        return job
    # Both libraries put the axes along which processes share their data last in the mesh.
    sharing = _lightning.processes_per_share() or _accelerate.processes_per_share()
    return replace(job, rank=job.process // sharing, world_size=job.processes // sharing)


def _process_group() -> Ranks:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return Ranks()
    # Private in torch 2.14, and the only way to it for every backend: tests/ranks/test_agreement.py.
    store = distributed.distributed_c10d._get_default_store()
    job = Ranks.of_processes(distributed.get_rank(), distributed.get_world_size(), store)
    return replace(job, timeout=store.timeout.total_seconds())


class RankSource:
    """The `rank` and `world_size` options, completed from the job at each use.

    Trainers often start the process group after the loader has been built.
    """

    def __init__(self, rank: int | None, world_size: int | None, find_job: FindJob = torch_job) -> None:
        self._rank = None if rank is None else check_integer("rank", rank, 0)
        self._world_size = None if world_size is None else check_integer("world_size", world_size, 1)
        self._find_job = find_job
        self._dealt: tuple[int, int] | None = None
        self._thread_rank: int | None = None
        self.find()

    @property
    def given(self) -> bool:
        """Whether the user has chosen the share."""
        return self._dealt is None and (self._rank is not None or self._world_size is not None)

    def follow(self, rank: int, world_size: int) -> None:
        """Take the share that a trainer deals to this process, whatever the options say."""
        self._dealt = rank, world_size

    def find(self) -> Ranks:
        job = self._job()
        if self._dealt is not None:
            return replace(job, rank=self._dealt[0], world_size=self._dealt[1])
        if not self.given:
            if job.doubt is not None:
                raise ValueError(job.doubt)
            return job
        rank, world_size = self._complete(job)
        # More shares than processes: the layout is being inspected, or the job is another library's.
        store = job.store if 1 < world_size <= job.processes else None
        return replace(job, rank=rank, world_size=world_size, member=rank, members=world_size, store=store)

    def _job(self) -> Ranks:
        job = self._find_job()
        if not job.of_thread:
            return job
        # XLA's loader iterates in a thread of its own, which does not know the device of its caller.
        if self._thread_rank is None:
            self._thread_rank = job.rank
        return replace(job, rank=self._thread_rank, member=self._thread_rank, process=self._thread_rank)

    def _complete(self, job: Ranks) -> tuple[int, int]:
        world_size = job.world_size if self._world_size is None else self._world_size
        if self._rank is not None:
            if self._rank >= world_size:
                raise ValueError(f"rank must be below world_size, which is {world_size}; got {self._rank}.")
            return self._rank, world_size
        if world_size == 1:
            return 0, 1
        if world_size == job.world_size:
            return job.rank, world_size
        if world_size == job.processes:
            return job.process, world_size
        raise ValueError(f"world_size={world_size} needs this process's rank too: rank=...")
