"""ResNet training throughput on COCO's shapes, by the way that images are batched."""

from functools import partial

import numpy as np
import torch
import torchvision

import anybatch as ab
from benchmarks._harness import interleave, main, table
from benchmarks._plan_tables import BATCH, aspect_groups, coco, random_batches


def train(model, optimizer, batches):
    for images in batches:
        optimizer.zero_grad()
        labels = torch.zeros(len(images), dtype=torch.int64, device=images.device)
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    if images.is_cuda:
        torch.cuda.synchronize()


def typical(batches, sizes, count):
    """Full batches at evenly spaced quantiles of padding, so that a few stand for the whole epoch."""
    full = [batch for batch in batches if len(batch) == max(map(len, batches[:20]))]
    full.sort(key=lambda batch: sizes[batch].max(axis=0).prod() / sizes[batch].prod(axis=1).sum())
    return [full[int(at)] for at in (np.arange(count) + 0.5) / count * len(full)]


def run(scale: int = 1) -> str:
    gpu = torch.cuda.is_available()
    device, depth, short, long, steps = ("cuda", 50, 600, 1024, 24) if gpu else ("cpu", 18, 100, 171, 4)
    torch.set_num_threads(1)
    sizes, model = coco(short, long), torchvision.models.get_model(f"resnet{depth}").to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    plans = {
        "Batch size 1": [[index] for index in range(len(sizes))],
        "Random padding": random_batches(len(sizes), 0),
        "Aspect groups": aspect_groups(sizes, 0),
        "anybatch": list(ab.BatchSampler(sizes, batch_size=BATCH)),
    }
    work, pixels, padding = {}, {}, {}
    for name, plan in plans.items():
        chosen = typical(plan, sizes, steps * scale * (8 if len(plan) == len(sizes) else 1))
        batches = [ab.collate([torch.rand(3, *sizes[at]) for at in batch]).to(device) for batch in chosen]
        pixels[name] = sizes[np.concatenate(chosen)].prod(axis=1).sum()
        padding[name] = 1 - pixels[name] / sum(batch[:, 0].numel() for batch in batches)
        work[name] = partial(train, model, optimizer, batches)
    times = interleave(work, rounds=3)
    speeds = {name: pixels[name] / sizes.prod(axis=1).mean() / times[name] for name in plans}
    rows = [
        [name, f"{padding[name]:.1%}", f"{speed:.1f}", f"{speeds['anybatch'] / speed:.2f}"]
        for name, speed in speeds.items()
    ]
    where = torch.cuda.get_device_name() if gpu else "one CPU thread"
    return f"""## Training throughput

Forward, backward and SGD step of ResNet-{depth} on {where}, with COCO's shapes resized to {short}/{long} and batches
of {BATCH}. Loading is left out, and every shape has been seen before. Images are counted by their real pixels, in
units of the mean image.

{table(["Batching", "Padding", "Images a second", "anybatch's speed-up"], rows)}
"""


if __name__ == "__main__":
    main(run)
