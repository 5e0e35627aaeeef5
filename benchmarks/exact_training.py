"""Random batches through `exact` against planned ones: the accuracy where size gives the class away, and the speed."""

import multiprocessing
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from sklearn.datasets import load_digits
from torch import nn

import anybatch as ab
from anybatch.torch import DataLoader, exact, predict
from benchmarks._harness import interleave, main, table
from benchmarks._plan_tables import coco, random_batches
from benchmarks._ways import padding_of, ways
from benchmarks.plan_training import typical

BATCH, EPOCHS, TRAINED_ON, DIGIT = 32, 3, 1280, 40
WAYS = {"Planned, with plain padding": True, "Random, through `exact`": False}


def pages():
    """Each digit somewhere on a blank page, whose size grows with the digit's value."""
    images, labels = load_digits(return_X_y=True)
    rng, samples = np.random.default_rng(0), []
    digits = F.interpolate(torch.tensor(images / 16).float().view(-1, 1, 8, 8), DIGIT, mode="bilinear")
    for at in rng.permutation(len(labels)):
        spare = 88 + 14 * labels[at] + rng.integers(14, size=2)
        top, left = rng.integers(spare + 1)
        page = F.pad(digits[at], (left, spare[1] - left, top, spare[0] - top))
        samples.append({"page": page, "label": int(labels[at])})
    return samples


def network():
    layers = []
    for inputs, outputs, stride in [(1, 32, 2), (32, 64, 2), (64, 96, 2), (96, 128, 1), (128, 128, 1)]:
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def fit(seed, planned):
    """The accuracy, and the seconds of the training steps."""
    torch.manual_seed(seed)
    samples, model, seconds = pages(), network(), 0.0
    fast, options = exact(model, strict=True), {"bucket": True, "seed": seed} if planned else {}
    loader = DataLoader(samples[:TRAINED_ON], BATCH, shuffle=True, with_sizes=True, **options)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, EPOCHS * len(loader))
    for batch, sizes in (step for _ in range(EPOCHS) for step in loader):
        start = time.perf_counter()
        optimizer.zero_grad()
        logits = model(batch["page"]) if planned else fast(batch["page"], sizes["page"])
        F.cross_entropy(logits, batch["label"]).backward()
        optimizer.step()
        schedule.step()
        seconds += time.perf_counter() - start
    held_out = samples[TRAINED_ON:]
    answers = torch.stack(predict(model, held_out, inputs="page", progress=False)).argmax(1)
    return 100 * np.mean(answers.numpy() == [sample["label"] for sample in held_out]), seconds


def in_a_new_process(function, *arguments):
    """What one training has left in the heap would spare the next one its page faults."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def digit_rows(seeds):
    runs = [[in_a_new_process(fit, seed, planned) for planned in WAYS.values()] for seed in range(seeds)]
    accuracies, seconds = np.transpose(runs)
    return [
        [name, f"{own.mean():.1f} ± {own.std(ddof=1):.1f}", f"{seconds[0].sum() / taken.sum():.2f}"]
        for name, own, taken in zip(WAYS, accuracies, seconds)
    ]


def resnet_row(short, long, steps):
    """Each batch runs once, as in training, so that the cost of new shapes counts."""
    sizes, model = coco(short, long), torchvision.models.resnet18()
    plans = {"plain": list(ab.BatchSampler(sizes, batch_size=16)), "exact": random_batches(len(sizes), 0)}
    chosen = {way: typical(plan, sizes, steps) for way, plan in plans.items()}
    seconds, pixels, paddings = Counter(), Counter(), Counter()
    for step in range(-1, steps):
        for way, batches in chosen.items():
            # The first step warms up, on other images.
            samples = [torch.rand(3, *sizes[at]) for at in (batches[step] if step >= 0 else range(16))]
            (taken,) = interleave({way: ways(model, [samples])[way]}, rounds=1, warmup=0).values()
            if step >= 0:
                seconds[way] += taken
                pixels[way] += sum(sample.numel() for sample in samples)
                paddings[way] += padding_of(samples) / steps
    ours, theirs = (pixels[way] / seconds[way] for way in ("exact", "plain"))
    return [f"{short}/{long}", f"{paddings['plain']:.0%}", f"{paddings['exact']:.0%}", f"{ours / theirs:.2f}"]


def run(scale: int = 1) -> str:
    seeds = 3 * scale
    speeds = [
        resnet_row(100, 171, 20 * scale),
        resnet_row(224, 384, 8 * scale),
        resnet_row(600, 1024, 2 * scale),
    ]
    return f"""## Training on random batches

Each of scikit-learn's handwritten digits lies on a blank page of 128 to 267 pixels a side, and the page grows with the
digit's value. So a planned batch holds few classes. A network of five convolutions with BatchNorm trains on
{TRAINED_ON:,} pages for {EPOCHS} epochs in batches of {BATCH}, and is tested on the other 517 with `predict`. Accuracy
is in per cent, with the standard deviation over {seeds} seeds. Speed is that of the training steps, on
{torch.get_num_threads()} CPU threads, over the first row's. Each training has a process of its own.

{table(["Batches", "Accuracy", "Speed"], digit_rows(seeds))}

The next table is ResNet-18 in training on COCO's shapes, 16 to a batch. It gives the speed of `exact` on random batches
over that of plain padding on planned ones, in real pixels a second. Each batch runs once, so its shapes are new.

{table(["Images", "Padding when planned", "Padding at random", "Speed"], speeds)}"""


if __name__ == "__main__":
    main(run)
