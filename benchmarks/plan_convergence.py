"""What planned batches cost in accuracy: a small model trained to convergence, over several seeds."""

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import anybatch as ab
from anybatch.torch import DataLoader
from benchmarks._harness import main, table

BATCH, EPOCHS, TRAINED_ON = 32, 15, 1280


class InkModel(nn.Module):
    """Padding has no ink, so it changes no output: only the make-up of the batches differs between runs."""

    def __init__(self, batch_norm):
        super().__init__()
        self.places = nn.EmbeddingBag(64, 64, mode="sum")
        self.head = nn.Sequential(
            nn.BatchNorm1d(64) if batch_norm else nn.Identity(), nn.ReLU(), nn.Linear(64, 10)
        )

    def forward(self, batch):
        return self.head(self.places(batch["places"], per_sample_weights=batch["ink"] / 4))


def digits():
    images, labels = load_digits(return_X_y=True)
    samples = [
        {"places": np.flatnonzero(image), "ink": np.float32(image[image > 0] / 16), "label": int(label)}
        for image, label in zip(images, labels)
    ]
    return [samples[at] for at in np.random.default_rng(0).permutation(len(samples))]


def fit(samples, batch_norm, seed, planning):
    """Accuracy on the held-out samples, and the mean loss of the last epoch."""
    torch.manual_seed(seed)
    model = InkModel(batch_norm)
    options = planning and planning | {"seed": seed}
    loader = DataLoader(samples[:TRAINED_ON], BATCH, shuffle=True, fill=0, **options)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, EPOCHS * len(loader))
    losses = []
    for batch in (batch for _ in range(EPOCHS) for batch in loader):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batch), batch["label"])
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    held_out = ab.Collate(fill=0, framework="torch")(samples[TRAINED_ON:])
    right = model.eval()(held_out).argmax(dim=1) == held_out["label"]
    return 100 * right.double().mean().item(), np.mean(losses[-len(loader) :])


def run(scale: int = 1) -> str:
    torch.set_num_threads(1)
    samples, seeds = digits(), 5 * scale
    lengths = np.array([len(sample["ink"]) for sample in samples[:TRAINED_ON]])
    by_class = lengths + 50 * np.array([sample["label"] for sample in samples[:TRAINED_ON]])
    ways = {
        "Random": {},
        "Planned": {"sizes": lengths},
        "Size gives the class away": {"sizes": by_class},
        "The same, `mixing=1`": {"sizes": by_class, "mixing": 1},
        "The same, `mixing=20`": {"sizes": by_class, "mixing": 20},
    }
    rows = []
    for name, planning in ways.items():
        rows.append([name])
        for batch_norm in (False, True):
            accuracy, loss = np.array([fit(samples, batch_norm, seed, planning) for seed in range(seeds)]).T
            rows[-1] += [f"{accuracy.mean():.1f} ± {accuracy.std(ddof=1):.1f}", f"{loss.mean():.3f}"]
    return f"""## What planning costs in accuracy

A two-layer network reads scikit-learn's handwritten digits as lists of inked pixels, {lengths.min()} to
{lengths.max()} long. It trains on {TRAINED_ON:,} of them for {EPOCHS} epochs in batches of {BATCH}, and is tested on
the other {len(samples) - TRAINED_ON}. Accuracy is in per cent, with the standard deviation over {seeds} seeds; the
loss is that of the last epoch. The last three rows are the worst case: the planner is given sizes that sort the
samples by class.

{table(["Batches", "Accuracy", "Training loss", "Accuracy with batch norm", "Training loss"], rows)}
"""


if __name__ == "__main__":
    main(run)
