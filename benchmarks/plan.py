"""Padding and randomness on the sizes of real datasets, against Hugging Face's and Lhotse's samplers."""

import sys
import warnings
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from lhotse import CutSet, MonoCut
from lhotse.dataset import DynamicBucketingSampler
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from transformers.trainer_pt_utils import LengthGroupedSampler

import anybatch as ab
from benchmarks._harness import main, plot_path, table
from benchmarks._plan_tables import BATCH, aspect_groups, chunks, coco, columns, imagenet, random_batches

MIXINGS = (1, 2, 4, 8, 16, 32, 64)
BUCKETS = (10, 30, 100)


def tables():
    """Each table's fields, its target, and the multiple and target for static shapes."""
    source, target = columns("multi30k_en_de", "source_tokens", "target_tokens").T
    return {
        "COCO at 600/1024": ({"image": coco()}, "2%", 32, "5%"),
        "ImageNet, native": ({"image": imagenet()}, "10%", 32, "27%"),
        "UCF101 frames": ({"video": columns("ucf101", "frames")}, "3%", 1, "14.5%"),
        "LibriSpeech": ({"audio": columns("librispeech", "samples")}, "3.5%", 1, "16%"),
        "Multi30k, two fields": ({"source": source[:, None], "target": target[:, None]}, "2%", 1, ""),
    }


def elements(fields):
    return sum(shapes.prod(axis=1) for shapes in fields.values())


def score(fields, plan, epochs):
    """Mean padding and repeat mates of `plan(epoch)`, counted the same way for every sampler."""
    data, labels, paddings = elements(fields), [], []
    for epoch in range(epochs):
        batches = plan(epoch)
        order, counts = np.concatenate(batches), np.array([len(batch) for batch in batches])
        assert np.array_equal(np.sort(order), np.arange(len(data))), "a sampler lost or repeated samples"
        tops = {name: np.maximum.reduceat(s[order], counts.cumsum() - counts) for name, s in fields.items()}
        paddings.append(1 - data.sum() / (counts * elements(tops)).sum())
        labels.append(np.repeat(np.arange(len(counts)), counts)[np.argsort(order)])
    mates = [pairs(one * len(data) + following) / pairs(one) for one, following in pairwise(labels)]
    return np.mean(paddings), np.mean(mates)


def pairs(labels):
    counts = np.unique(labels, return_counts=True)[1]
    return (counts * (counts - 1)).sum() / 2


def ours(fields, mixing, epoch):
    sampler = ab.BatchSampler(fields, batch_size=BATCH, mixing=mixing)
    sampler.set_epoch(epoch)
    return list(sampler)


def hugging_face(fields, epoch):
    generator = torch.Generator().manual_seed(epoch)
    return chunks(list(LengthGroupedSampler(BATCH, lengths=elements(fields).tolist(), generator=generator)))


def as_cuts(fields):
    """Shuffled, as Lhotse advises for a manifest, since it reads through a buffer."""
    seconds = (elements(fields) / elements(fields).mean()).tolist()
    order = np.random.default_rng(0).permutation(len(seconds)).tolist()
    return CutSet([MonoCut(str(at), 0, seconds[at], 0) for at in order])


def lhotse(cuts, buckets, epoch):
    sampler = DynamicBucketingSampler(cuts, max_cuts=BATCH, num_buckets=buckets, shuffle=True)
    sampler.set_epoch(epoch)
    return [[int(cut.id) for cut in batch] for batch in sampler]


def compare(fields, epochs):
    """For each sampler, its score at each setting. None is its default."""
    cuts, shapes = as_cuts(fields), fields.get("image")
    few = (
        len(cuts) < 10_000
    )  # Lhotse takes most of this benchmark's time, so it is swept on small tables only.
    plans = {
        "Random": {None: partial(random_batches, len(cuts))},
        "Aspect groups": {} if shapes is None else {None: partial(aspect_groups, shapes)},
        "Hugging Face": {None: partial(hugging_face, fields)},
        "Lhotse": {buckets: partial(lhotse, cuts, buckets) for buckets in BUCKETS if buckets == 30 or few},
        "anybatch": {mixing: partial(ours, fields, mixing) for mixing in (None, *MIXINGS)},
    }
    return {
        name: {setting: score(fields, plan, epochs) for setting, plan in settings.items()}
        for name, settings in plans.items()
    }


def plot(results):
    figure = Figure(figsize=(11, 6), layout="constrained")
    *panels, spare = figure.subplots(2, 3).ravel()
    for panel, (title, samplers) in zip(panels, results.items()):
        for at, (name, scores) in enumerate(samplers.items()):
            swept = {setting: found for setting, found in scores.items() if setting or len(scores) == 1}
            padding, mates = np.reshape(list(swept.values()), (-1, 2)).T
            panel.loglog(mates, padding, marker="xs^Do"[at], markersize=5, color=f"C{4 - at}", label=name)
            for setting in filter(None, swept):
                where = swept[setting][::-1]
                offset = (-10, -10) if name == "anybatch" else (4, 4)
                panel.annotate(setting, where, offset, textcoords="offset points", size=7, color=f"C{4 - at}")
        panel.set(title=title, xlabel="Repeat mates", ylabel="Padding", ylim=(2e-3, 1))
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_formatter(PercentFormatter(1, decimals=1))
        panel.grid(alpha=0.3)
    spare.axis("off")
    spare.legend(*panels[0].get_legend_handles_labels(), loc="center", title="Lower left is better")
    figure.savefig(plot_path("padding_and_randomness.png"), dpi=80)


def cell(scores, setting=None):
    return "{:.1%} ({:.1%})".format(*scores[setting]) if scores else ""


def static_row(name, fields, multiple, goal):
    stats = ab.BatchSampler(fields, batch_size=BATCH, max_shapes=8, multiple_of=multiple).stats()
    return [name, multiple, f"{stats.padding:.1%}", goal, f"{stats.fillers / stats.samples:.1%}"]


def rank_row(budget):
    stats = ab.BatchSampler(coco(), budget=budget, rank=0, world_size=8).stats()
    return [
        f"{budget:,}",
        f"{stats.mean_batch_size:.1f}",
        f"{stats.padding:.1%}",
        f"{stats.rank_imbalance:.3f}",
    ]


def run(scale: int = 1) -> str:
    warnings.filterwarnings("ignore", "You are using DynamicBucketingSampler with an eagerly read")
    work = tables()
    results = {name: compare(fields, 1 + scale) for name, (fields, *_) in work.items()}
    if scale == 1 and "--dry" not in sys.argv:
        plot(results)
    rows = [
        [name, *(cell(s, 30 if peer == "Lhotse" else None) for peer, s in found.items()), work[name][1]]
        for name, found in results.items()
    ]
    static = [static_row(name, fields, multiple, goal) for name, (fields, _, multiple, goal) in work.items()]
    sentences = work["Multi30k, two fields"][0]
    filled = [1 - ab.BatchSampler(s, pack=256).stats().padding for s in (sentences["source"], sentences)]
    return f"""## Padding and randomness

Batches of {BATCH}. Padding is the share of batch elements that are not data. In brackets are the repeat mates: the
share of an epoch's same-batch pairs that meet again in the next, for which the target is at most 10%. Hugging Face's
`LengthGroupedSampler` and Lhotse's `DynamicBucketingSampler` (30 buckets) group by one number, and are given each
sample's count of elements. Aspect groups follow the rule of torchvision's detection recipe.

{table(["Sizes", *next(iter(results.values())), "Target"], rows)}

![Padding against repeat mates](plots/padding_and_randomness.png)

The numbers on the curves are `mixing` for anybatch, and `num_buckets` for Lhotse.

With `max_shapes=8`:

{table(["Sizes", "`multiple_of`", "Padding, fillers aside", "Target", "Filler rows a sample"], static)}

Packing Multi30k into rows of 256 fills {filled[0]:.1%} of the slots with the source alone (target 99%), and
{filled[1]:.1%} with source and target together.

COCO on 8 ranks. Imbalance is the cost of a step's costliest rank over the mean, for which the target is at most 1.05:

{table(["Budget", "Mean batch size", "Padding", "Imbalance"], map(rank_row, (4_000_000, 10_000_000, 32_000_000)))}
"""


if __name__ == "__main__":
    main(run)
