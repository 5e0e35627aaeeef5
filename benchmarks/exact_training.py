"""Random batches through `exact` against planned ones: the accuracy where size gives the class away, and the speed."""

import time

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

BATCH, EPOCHS, TRAINED_ON, DIGIT = 32, 5, 1280, 32
WAYS = {
    "Planned, plain padding": (True, False),
    "Planned, `exact`": (True, True),
    "Random, plain padding": (False, False),
    "Random, `exact`": (False, True),
}


def pages():
    """Each digit somewhere on a blank page, whose size grows with the digit's value."""
    images, labels = load_digits(return_X_y=True)
    rng, samples = np.random.default_rng(0), []
    digits = F.interpolate(torch.tensor(images / 16).float().view(-1, 1, 8, 8), DIGIT, mode="bilinear")
    for at in rng.permutation(len(labels)):
        spare = 32 + 12 * labels[at] + rng.integers(12, size=2)
        top, left = rng.integers(spare + 1)
        page = F.pad(digits[at], (left, spare[1] - left, top, spare[0] - top))
        samples.append({"page": page, "label": int(labels[at])})
    return samples


def network():
    layers = []
    for inputs, outputs, stride in [(1, 16, 2), (16, 32, 2), (32, 64, 2), (64, 96, 1), (96, 96, 1)]:
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(96, 10))


class Training:
    def __init__(self, samples, seed, planned, is_exact):
        torch.manual_seed(seed)
        self.model, self.seconds = network(), 0.0
        self.call = exact(self.model, strict=True) if is_exact else lambda batch, sizes: self.model(batch)
        options = {"bucket": True, "seed": seed} if planned else {}
        self.loader = DataLoader(samples, BATCH, shuffle=True, with_sizes=True, **options)
        self.optimizer = torch.optim.Adam(self.model.parameters(), fused=True)
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.01, EPOCHS * len(self.loader))

    def epoch(self):
        for batch, sizes in self.loader:
            start = time.perf_counter()
            self.optimizer.zero_grad()
            F.cross_entropy(self.call(batch["page"], sizes["page"]), batch["label"]).backward()
            self.optimizer.step()
            self.schedule.step()
            self.seconds += time.perf_counter() - start

    def accuracy(self, samples):
        answers = torch.stack(predict(self.model, samples, inputs="page", progress=False)).argmax(1)
        return 100 * np.mean(answers.numpy() == [sample["label"] for sample in samples])


def digit_rows(seeds):
    samples = pages()
    accuracies, seconds = {name: [] for name in WAYS}, dict.fromkeys(WAYS, 0.0)
    for seed in range(seeds):
        runs = {name: Training(samples[:TRAINED_ON], seed, *way) for name, way in WAYS.items()}
        for _ in range(EPOCHS):
            for training in runs.values():
                training.epoch()
        for name, training in runs.items():
            accuracies[name].append(training.accuracy(samples[TRAINED_ON:]))
            seconds[name] += training.seconds
        print(accuracies, seconds, flush=True)
    planned = next(iter(seconds.values()))
    return [
        [name, f"{np.mean(own):.1f} ± {np.std(own, ddof=1):.1f}", f"{planned / seconds[name]:.2f}"]
        for name, own in accuracies.items()
    ]


def resnet_row(short, long, steps):
    """Speeds are in real pixels a second."""
    sizes, model, work, pixels = coco(short, long), torchvision.models.resnet18(), {}, {}
    plans = {"plain": list(ab.BatchSampler(sizes, batch_size=16)), "exact": random_batches(len(sizes), 0)}
    paddings = []
    for way, plan in plans.items():
        batches = [[torch.rand(3, *sizes[at]) for at in rows] for rows in typical(plan, sizes, steps)]
        work[way] = ways(model, batches)[way]
        pixels[way] = sum(sample.numel() for samples in batches for sample in samples)
        paddings.append(f"{np.mean(list(map(padding_of, batches))):.0%}")
    seconds = interleave(work, rounds=3)
    return [
        f"{short}/{long}",
        *paddings,
        f"{pixels['exact'] / seconds['exact'] / (pixels['plain'] / seconds['plain']):.2f}",
    ]


def run(scale: int = 1) -> str:
    seeds = 3 * scale
    speeds = [resnet_row(100, 171, 4 * scale), resnet_row(224, 384, 3 * scale), resnet_row(600, 1024, scale)]
    return f"""## Training on random batches

Each of scikit-learn's handwritten digits lies on a blank page of 64 to 183 pixels a side, and the page grows with the
digit's value. So a planned batch holds few classes. A network of five convolutions with BatchNorm trains on
{TRAINED_ON:,} pages for {EPOCHS} epochs in batches of {BATCH}, and is tested on the other 517 with `predict`. Accuracy
is in per cent, with the standard deviation over {seeds} seeds. Speed is that of the training steps, on
{torch.get_num_threads()} CPU threads, over the first row's.

{table(["Batches", "Accuracy", "Speed"], digit_rows(seeds))}

The next table is ResNet-18 in training on COCO's shapes, 16 to a batch. It gives the speed of `exact` on random batches
over that of plain padding on planned ones, in real pixels a second.

{table(["Images", "Padding when planned", "Padding at random", "Speed"], speeds)}"""


if __name__ == "__main__":
    main(run)
