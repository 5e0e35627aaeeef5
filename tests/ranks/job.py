"""Real ranks on gloo over the loopback interface. They are forked, so a job starts in a fraction of a second."""

import multiprocessing
import os
import tempfile
import traceback
import warnings
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import torch.distributed as dist

from anybatch.torch import DataLoader

SECONDS = 60


@dataclass
class Refused:
    """A rank raised one of the errors that a loader may raise."""

    message: str


def run_ranks(count, function, *, patience=20.0):
    """What `function(rank)` gives in each of `count` processes. Ranks wait `patience` seconds for each other."""
    fork = multiprocessing.get_context("fork")
    pipes = [fork.Pipe() for _ in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            fork.Process(target=_rank, args=(rank, count, function, folder, patience, pipes[rank][1]))
            for rank in range(count)
        ]
        try:
            for process in processes:
                process.start()
            answers = []
            for rank, (pipe, _) in enumerate(pipes):
                assert pipe.poll(SECONDS), f"rank {rank} hangs"
                result, crash = pipe.recv()
                assert crash is None, crash
                answers.append(result)
            return answers
        finally:
            for process in processes:
                process.kill()
                process.join()
            for ends in pipes:
                for end in ends:
                    end.close()


def _rank(rank, count, function, folder, patience, pipe):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(count),
        LOCAL_WORLD_SIZE=str(count),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT="0",
        GLOO_SOCKET_IFNAME="lo",
        ANYBATCH_RANK_TIMEOUT=str(patience),
    )
    warnings.filterwarnings("ignore", module="lightning|accelerate|torch")
    try:
        store = dist.FileStore(f"{folder}/store", count)
        timeout = timedelta(seconds=SECONDS)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timeout)
        pipe.send((attempt(function, rank), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))
    pipe.recv()  # Until it is killed, since the other ranks may still need its connections.


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except ValueError as error:
        return Refused(str(error))


def clips(count=41, seed=0):
    lengths = np.random.default_rng(seed).integers(2, 30, count)
    return [{"x": np.ones(length, np.float32), "index": at} for at, length in enumerate(lengths)]


def lengths(samples):
    return [len(sample["x"]) for sample in samples]


def planned(samples=None, **options):
    return DataLoader(samples or clips(), **{"budget": 90, "shuffle": True, "real": "real"} | options)


def indices(batches):
    return [batch["index"][batch["real"]].tolist() for batch in batches]


def flat(*shares):
    return sorted(index for share in shares for batch in share for index in batch)
