"""The time and memory that planning takes, against one sort of the same table."""

import tracemalloc
from functools import partial

import numpy as np

import anybatch as ab
from benchmarks._harness import interleave, main, table
from benchmarks._plan_tables import BATCH, coco, imagenet

LIMITS = {
    f"{BATCH} samples": {"batch_size": BATCH},
    "budget": {"budget": 25_000_000},
    "budget, 1,024 ranks": {"budget": 25_000_000, "rank": 0, "world_size": 1024},
    "8 static shapes": {"batch_size": BATCH, "max_shapes": 8, "multiple_of": 32},
    # Unrounded, or COCO would have fewer sizes than shapes and nothing to search for.
    "256 static shapes": {"batch_size": BATCH, "max_shapes": 256},
}


def first_batch(sizes, options):
    return next(iter(ab.BatchSampler(sizes, **options)))


def peak_bytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def rows(name, real, count, limits, rounds, goal):
    sizes = real[np.random.default_rng(0).integers(len(real), size=count)]
    work = {limit: partial(first_batch, sizes, LIMITS[limit]) for limit in limits}
    times = interleave(work | {"sort": partial(np.lexsort, sizes.T)}, rounds=rounds, warmup=0)
    for limit, call in work.items():
        figures = f"{times[limit]:.2f}", f"{times[limit] / times['sort']:.1f}", goal
        yield [name, f"{count:,}", limit, *figures, f"{peak_bytes(call) / count:.0f}"]


def run(scale: int = 1) -> str:
    found = [
        *rows("COCO", coco(), 1_000_000 * scale, LIMITS, 3, 10),
        *rows("ImageNet", imagenet(), 1_000_000 * scale, LIMITS, 3, 10),
        *rows("ImageNet", imagenet(), 10_000_000, ["budget, 1,024 ranks"], 1, 15),
    ]
    header = [
        "Sizes",
        "Samples",
        "Limit",
        "Seconds",
        "Times one `np.lexsort`",
        "Target",
        "Peak bytes a sample",
    ]
    return f"""## Planning time

From a table of heights and widths, drawn from the real ones, to the first batch. Every rank plans the whole epoch, so
one process shows what each of 1,024 would do. The target for memory, at ten million samples, is 100 bytes a sample.

{table(header, found)}
"""


if __name__ == "__main__":
    main(run)
