"""Two ranks on gloo over the loopback interface: under torchrun, or forked with the variables that it sets."""

import multiprocessing
import os
import socket
import sys
import time
import warnings
from multiprocessing.connection import wait

from tests.support import run_python

SECONDS = 150
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def torchrun(module, *args, check=True):
    launcher = (
        f"-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={free_port()}"
    )
    return run_python([*launcher.split(), "-m", module, *args], env=ENVIRONMENT, check=check, timeout=SECONDS)


def fork_ranks(function, *args):
    """Call `function` in two ranks that have no process group yet. Forks need not import the trainers again."""
    fork, port = multiprocessing.get_context("fork"), free_port()
    ranks = [fork.Process(target=_rank, args=(rank, port, function, args)) for rank in (0, 1)]
    deadline = time.monotonic() + SECONDS
    for rank in ranks:
        rank.start()
    try:
        while running := [rank.sentinel for rank in ranks if rank.exitcode is None]:
            assert not any(rank.exitcode for rank in ranks), "a rank has failed"
            assert wait(running, deadline - time.monotonic()), "a rank hangs"
        assert [rank.exitcode for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()


def _rank(rank, port, function, args):
    os.environ.update(
        ENVIRONMENT,
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        GROUP_RANK="0",
        WORLD_SIZE="2",
        LOCAL_WORLD_SIZE="2",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        TORCHELASTIC_RUN_ID="none",
    )
    # As in a new interpreter, a warning is no error.
    warnings.resetwarnings()
    function(*args)
