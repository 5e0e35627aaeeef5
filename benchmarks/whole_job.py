"""From JPEG files to ResNet-50 predictions and training steps, against batch size 1 and torchvision's recipe."""

import json
from bisect import bisect_right
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils import data
from torchvision.io import decode_image
from torchvision.models import resnet50
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from anybatch.geometry import Resize
from anybatch.torch import DataLoader, exact, predict
from benchmarks._harness import DATA, interleave, main, table
from benchmarks._workloads import as_tuples

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SHORT, LONG = (600, 1024) if DEVICE.type == "cuda" else (112, 191)
BATCH = 16
RESIZE = Resize(short=SHORT, long=LONG, image="")
# What torchvision's detectors do to a list of images before their backbone.
pad_in_model = GeneralizedRCNNTransform(SHORT, LONG, [0.0] * 3, [1.0] * 3).batch_images


class Jpegs(data.Dataset):
    def __init__(self, scale):
        self.images = json.loads((DATA / "coco" / "instances.json").read_text())["images"] * 2 * scale
        self.sizes = RESIZE.output_size([(image["height"], image["width"]) for image in self.images])

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        pixels = decode_image(DATA / "coco" / "images" / self.images[index]["file_name"], "RGB")
        return RESIZE(pixels) / 255, index


def aspect_groups(sizes):
    """Batches as torchvision's detection reference makes them: shuffled, within eight ranges of aspect ratio."""
    bounds, groups = (2 ** np.linspace(-1, 1, 7)).tolist(), {}
    for index in np.random.default_rng(0).permutation(len(sizes)).tolist():
        groups.setdefault(bisect_right(bounds, sizes[index][1] / sizes[index][0]), []).append(index)
    return [group[at : at + BATCH] for group in groups.values() for at in range(0, len(group), BATCH)]


def pipelines(dataset, model, shuffle):
    """For each way to batch, a function that runs one epoch and yields logits with their dataset indices."""
    workers = {"num_workers": 1, "persistent_workers": True, "pin_memory": DEVICE.type == "cuda"}
    single = data.DataLoader(dataset, 1, True, **workers)
    grouped = data.DataLoader(
        dataset, batch_sampler=aspect_groups(dataset.sizes), collate_fn=as_tuples, **workers
    )
    planned = DataLoader(dataset, BATCH, shuffle, sizes=dataset.sizes, with_sizes=True, **workers)
    fast = exact(model)

    def move(images):
        return images.to(DEVICE, memory_format=torch.channels_last, non_blocking=True)

    return {
        "Batch size 1": lambda: ((model(move(x)), y) for x, y in single),
        "torchvision's recipe": lambda: ((model(move(pad_in_model(x))), torch.tensor(y)) for x, y in grouped),
        "Planned, padded": lambda: ((model(move(x)), y) for (x, y), _ in planned),
        "Planned, `exact`": lambda: ((fast(move(x), sizes["0"]), y) for (x, y), sizes in planned),
    }


@torch.no_grad()
def evaluate(epoch):
    logits, indices = map(torch.cat, zip(*epoch()))
    return logits.cpu()[indices.argsort()]


def train(epoch, optimizer):
    for logits, indices in epoch():
        F.cross_entropy(logits, indices.to(DEVICE) % 1000).backward()
        optimizer.step()
        optimizer.zero_grad()


def calibrated(dataset):
    """A ResNet-50 whose norm statistics come from these images. Fresh ones would hide what padding does."""
    torch.manual_seed(0)
    model = resnet50()
    torch.optim.swa_utils.update_bn([torch.stack([dataset[i][0][:, :64, :64] for i in range(32)])], model)
    return model.to(DEVICE, memory_format=torch.channels_last).eval()


def run(scale: int = 1) -> str:
    torch.set_num_threads(1)
    dataset = Jpegs(scale)
    model = calibrated(dataset)
    ways, fast = pipelines(dataset, model, shuffle=False), exact(model)
    samples = data.DataLoader(dataset, None, num_workers=1, persistent_workers=True)
    work = {name: partial(evaluate, epoch) for name, epoch in ways.items()}
    work["`predict`"] = lambda: torch.stack(
        predict(fast, samples, batch_size=BATCH, inputs=0, progress=False)
    )
    logits = {name: job() for name, job in work.items()}
    alone = logits["Batch size 1"]
    predicting = interleave(work, rounds=3, warmup=0)
    ways = pipelines(dataset, model, shuffle=True)
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-4, momentum=0.9)
    training = interleave(
        {n: partial(train, epoch, optimizer) for n, epoch in ways.items()}, rounds=2, warmup=1
    )

    def speed(times, name):
        if name not in times:
            return ""
        return f"{len(dataset) / times[name]:.1f} ({times['Batch size 1'] / times[name]:.2f}x)"

    errors = {name: (found - alone).abs().max() / alone.abs().max() for name, found in logits.items()}
    rows = [[name, speed(predicting, name), speed(training, name), f"{errors[name]:.0e}"] for name in work]
    where = "the GPU" if DEVICE.type == "cuda" else "one CPU thread"
    return f"""## The whole job

50 COCO JPEG files, {2 * scale} times each, are decoded and resized to {SHORT}/{LONG} in one worker, and go through a
channels-last ResNet-50 in float32 on {where}, in batches of {BATCH}. Training takes an SGD step for every batch.
torchvision's recipe groups by aspect ratio, collates lists, and pads to multiples of 32 in the model.
Figures are images a second, and in brackets the speed-up over batch size 1.
The error is the largest change in a logit from batch size 1, over the largest logit.

{table(["Batches", "Predictions", "Training", "Error"], rows)}
"""


if __name__ == "__main__":
    main(run)
