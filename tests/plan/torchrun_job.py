"""Trains under torchrun with a checkpoint at every step. Rank 1 is killed once, in the second epoch."""

import json
import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import anybatch as ab
from anybatch.torch import DataLoader
from tests.plan.datasets import Pictures

EPOCHS, KILLED_AT = 3, (1, 2)


def train(folder, *, dies=False):
    rank, dataset = dist.get_rank(), Pictures(45)
    loader = DataLoader(
        dataset,
        budget=16_000,
        shuffle=True,
        num_workers=1,
        layouts={"label": ab.Pad(fill=0), "boxes": ab.Pad()},
    )
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv2d(3, 1, 3, padding=1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    checkpoint, first = folder / "checkpoint.pt", 0
    if checkpoint.exists():
        saved, dies = torch.load(checkpoint, weights_only=True), False
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        first = saved["loader"]["epoch"]
    for epoch in range(first, EPOCHS):
        loader.set_epoch(epoch)
        for step, batch in enumerate(loader):
            if dies and rank == 1 and (epoch, step) == KILLED_AT:
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.zero_grad()
            targets = batch["label"] * batch["index"][:, None, None] / 45
            torch.nn.functional.mse_loss(model(batch["image"])[:, 0], targets).backward()
            optimizer.step()
            with open(folder / f"steps_{rank}.jsonl", "a") as log:
                print(json.dumps([epoch, batch["index"].tolist()]), file=log)
            if rank == 0:
                torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
            dist.barrier()


def main(folder):
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    train(folder / "killed", dies=True)
    train(folder / "whole")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
