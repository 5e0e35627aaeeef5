"""How well `fit_budget` predicts peak memory, and what `accumulate` costs over a plain loop."""

import time

import numpy as np
import torch

import anybatch as ab
from anybatch.torch import accumulate, fit_budget
from benchmarks._harness import interleave, main, shape_table, table
from benchmarks._training import BoxHead, Cnn, Transformer, allocator_peak, training_step

MIB = 2**20


class Samples:
    def __init__(self, count: int, make) -> None:
        self.count, self.make = count, make

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict:
        return self.make(index)


def workloads(scale: int) -> dict:
    """Real sizes, shrunk so that a CPU can train on them."""
    rng, coco = np.random.default_rng(0), shape_table("coco_val2017")
    rows = rng.integers(0, 5000, 2000 * scale)
    sizes, counts = np.c_[coco["height"], coco["width"]][rows] // 8, coco["objects"][rows]
    lengths = rng.choice(shape_table("librispeech")["samples"], 2000 * scale) // 2560
    images = Samples(
        len(rows), lambda at: {"image": torch.ones(3, *sizes[at]), "boxes": torch.ones(counts[at], 4)}
    )
    clips = Samples(len(lengths), lambda at: {"frames": torch.ones(lengths[at], 8)})
    packing = ab.Collate({"boxes": ab.Pack()})
    return {
        "CNN, COCO sizes": (
            Cnn(),
            images,
            sizes,
            {"collate_fn": packing},
            lambda b: len(b) * sizes[b].max(0).prod(),
        ),
        "Transformer, LibriSpeech lengths": (
            Transformer(),
            clips,
            lengths,
            {"collate_fn": ab.collate},
            lambda b: len(b) * lengths[b].max() ** 2,
        ),
        "Box head, COCO counts": (
            BoxHead(),
            images,
            sizes,
            {"collate_fn": packing, "watch": {"boxes": counts}},
            lambda b: counts[b].sum(),
        ),
    }


def prediction(name: str, model, dataset, sizes, options: dict, suspect, limit: int) -> list:
    optimizer = torch.optim.AdamW(model.parameters())
    start = time.perf_counter()
    budget = fit_budget(
        training_step(model, optimizer), dataset, sizes, model=model, max_bytes=limit, **options
    )
    seconds = time.perf_counter() - start
    sampler, batches, worst = ab.BatchSampler(sizes, budget=budget), [], []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        batches += list(sampler)
        worst += sampler.worst_batches()
    worst += sorted(batches, key=suspect)[-6:]
    peak = max(
        allocator_peak(model, optimizer, options["collate_fn"]([dataset[at] for at in b])) for b in worst
    )
    figures = f"{budget.peak / MIB:.1f}", f"{peak / MIB:.1f}", f"{budget.peak / peak - 1:+.1%}"
    return [name, limit // MIB, f"{budget:,}", len(budget.trials), *figures, f"{seconds:.1f}"]


def overhead(name: str, model, batches: list) -> list:
    def plain() -> None:
        model.zero_grad()
        for batch in batches:
            (model(batch) / len(batches)).backward()

    def ours() -> None:
        model.zero_grad()
        accumulate(model, batches, lambda batch: (model(batch), 1))

    seconds = interleave({"plain": plain, "ours": ours}, rounds=11)
    return [
        name,
        *(f"{1e3 * seconds[key]:.0f}" for key in seconds),
        f"{seconds['ours'] / seconds['plain']:.2f}",
    ]


def run(scale: int) -> str:
    torch.set_num_threads(1)
    predictions = [
        prediction(name, *workload, limit * MIB)
        for name, workload in workloads(scale).items()
        for limit in (24, 64)
    ]
    overheads = [
        overhead("CNN", Cnn(), [{"image": torch.randn(rows, 3, 60, 80)} for rows in (4, 8, 2, 6)]),
        overhead(
            "Transformer", Transformer(128, 4), [{"frames": torch.randn(n, 512 // n, 8)} for n in (4, 8, 2)]
        ),
    ]
    header = ["Model", "Limit (MiB)", "Budget", "Trial steps", "Predicted", "Measured", "Error", "Seconds"]
    return f"""## Memory

`fit_budget` on the CPU, with AdamW and 10% headroom. The measured peak is the highest that PyTorch's
profiler saw in the allocator, over the worst batches of three epochs at the budget found. It includes the
scratch space of kernels, which the prediction cannot see on a CPU.

{table(header, predictions)}

One optimiser step of several micro-batches, when memory does not run out:

{table(["Model", "Plain loop (ms)", "`accumulate` (ms)", "Ratio"], overheads)}"""


if __name__ == "__main__":
    main(run)
