"""Which share of the data is this process's, and how it can reach the other processes.

The framework describes the job, and the options `rank` and `world_size` override its answer:

    >>> def second_of_four():
    ...     return Ranks.of_processes(1, 4)
    >>> ranks = RankSource(None, None, second_of_four).find()
    >>> ranks.rank, ranks.world_size
    (1, 4)
    >>> ranks = RankSource(None, 1, second_of_four).find()
    >>> ranks.rank, ranks.world_size, ranks.process
    (0, 1, 1)
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from anybatch._loader._foreign import (
    accelerate_processes_per_share,
    lightning_processes_per_share,
    xla_processes,
    xla_share_error,
)
from anybatch._plan import check_integer


class KeyValueStore(Protocol):
    """Keys and values that all processes of a job can reach, as in `torch.distributed.Store`."""

    def add(self, key: str, amount: int, /) -> int:
        """Add to a counter, which starts at 0, and return the sum."""

    def set(self, key: str, value: str, /) -> None: ...

    def get(self, key: str, /) -> bytes | str:
        """The value of a key that has been set."""


@dataclass(frozen=True)
class Ranks:
    """This process's place in a job, counted in three ways.

    The data is divided into `world_size` shares, and this process takes share `rank`. It is `member` of the
    `members` that must hold the same plan, and `process` of the job's `processes`. Usually the three counts are
    equal. Under tensor or context parallelism several members take the same share. With `world_size=1`, a
    process is the only member.
    """

    rank: int = 0
    world_size: int = 1
    member: int = 0
    members: int = 1
    process: int = 0
    processes: int = 1
    store: KeyValueStore | None = None
    timeout: float = 600.0
    """How many seconds the job's own collectives wait for a process."""
    thread_local: bool = False
    """Whether only the thread that asked would get this answer."""
    share_error: str | None = None
    """Why the job does not determine the share, so that the user must give it."""

    @staticmethod
    def of_processes(process: int, processes: int, store: KeyValueStore | None = None) -> Ranks:
        """A job in which each process takes a share of its own."""
        return Ranks(process, processes, process, processes, process, processes, store)

    @property
    def alone(self) -> bool:
        """Whether no other process can depend on this one's plan."""
        return self.members == 1 and self.processes == 1


FindJob = Callable[[], Ranks]
"""A framework's view of the job. It must be a module-level function, since samplers are pickled."""


def torch_job() -> Ranks:
    """The data-parallel ranks of `torch.distributed`, under whichever library has arranged the processes."""
    job = _process_group()
    xla_process, xla_count = xla_processes()
    if xla_count > 1:
        store = job.store if job.processes == xla_count else None
        job = Ranks.of_processes(xla_process, xla_count, store)
        return replace(job, thread_local=True, share_error=xla_share_error())
    if job.processes == 1:
        return job
    # In both libraries, the mesh axes along which processes take the same data come last.
    per_share = lightning_processes_per_share() or accelerate_processes_per_share()
    return replace(job, rank=job.process // per_share, world_size=job.processes // per_share)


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

    Trainers often start the process group after the loader has been built, so the answer cannot be cached.
    """

    def __init__(self, rank: int | None, world_size: int | None, find_job: FindJob = torch_job) -> None:
        if rank is not None:
            rank = check_integer("rank", rank, 0)
        if world_size is not None:
            world_size = check_integer("world_size", world_size, 1)
        self._rank = rank
        self._world_size = world_size
        self._find_job = find_job
        self._trainers_share: tuple[int, int] | None = None
        self._thread_rank: int | None = None
        self.find()  # Raises now for options that do not fit the job.

    @property
    def given(self) -> bool:
        """Whether the user's options choose the share."""
        if self._trainers_share is not None:
            return False
        return self._rank is not None or self._world_size is not None

    def follow_trainer(self, rank: int, world_size: int) -> None:
        """Take the share that a trainer assigns to this process, whatever the options say."""
        self._trainers_share = rank, world_size

    def find(self) -> Ranks:
        job = self._job()
        if self._trainers_share is not None:
            rank, world_size = self._trainers_share
            return replace(job, rank=rank, world_size=world_size)
        if not self.given:
            if job.share_error is not None:
                raise ValueError(job.share_error)
            return job
        rank, world_size = self._complete_options(job)
        # With more shares than processes, one process is inspecting them, or the job is another library's.
        store = job.store if 1 < world_size <= job.processes else None
        return replace(job, rank=rank, world_size=world_size, member=rank, members=world_size, store=store)

    def _job(self) -> Ranks:
        job = self._find_job()
        if not job.thread_local:
            return job
        # XLA's loader iterates in a thread of its own, which does not know the device of its caller.
        if self._thread_rank is None:
            self._thread_rank = job.rank
        return replace(job, rank=self._thread_rank, member=self._thread_rank, process=self._thread_rank)

    def _complete_options(self, job: Ranks) -> tuple[int, int]:
        world_size = self._world_size or job.world_size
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
