"""Two ranks under torchrun, on gloo over the loopback interface."""

import socket
import sys

from tests.support import run_python


def torchrun(module, *args, check=True):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={port}"
    env = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }
    return run_python([*launcher.split(), "-m", module, *args], env=env, check=check, timeout=150)
