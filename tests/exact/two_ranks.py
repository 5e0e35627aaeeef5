"""Two ranks train on different sizes. Their gradient must be the mean of the loop's."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.exact.loop import assert_close, disturb, draw, exact, pad


def build():
    torch.manual_seed(0)
    return disturb(
        nn.Sequential(nn.Conv1d(2, 3, 3, padding=1), nn.GroupNorm(1, 3), nn.Conv1d(3, 1, 3, padding=1))
    )


def work(rank, store):
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), world_size=2, rank=rank)
    for wrap in (lambda m: DistributedDataParallel(exact(m)), lambda m: exact(DistributedDataParallel(m))):
        model, twin = build(), build()
        fast = wrap(model)
        for step in range(2):
            batches = [draw([(2, 4 + step), (2, 9)], step), draw([(2, 5), (2, 5 + step), (2, 5)], 7)]
            fast(*pad(batches[rank])).square().sum().backward()
            (sum(twin(x[None]).square().sum() for batch in batches for x in batch) / 2).backward()
        for a, b in zip(model.parameters(), twin.parameters()):
            assert_close(a.grad, b.grad)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.multiprocessing.start_processes(work, (sys.argv[1],), 2, start_method="fork")
