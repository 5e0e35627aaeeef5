"""The tables of real sizes that the planner's benchmarks share, and the simplest ways to batch them."""

import numpy as np

from anybatch.geometry import Resize
from benchmarks._harness import shape_table

BATCH = 16


def columns(name: str, *headers: str) -> np.ndarray:
    rows = shape_table(name)
    return np.stack([rows[header] for header in headers], axis=1)


def coco(short: int = 600, long: int = 1024) -> np.ndarray:
    return Resize(short=short, long=long).output_size(columns("coco_val2017", "height", "width"))


def imagenet() -> np.ndarray:
    return columns("imagenet_val", "height", "width")


def chunks(order) -> list:
    return [order[start : start + BATCH] for start in range(0, len(order), BATCH)]


def random_batches(count: int, epoch: int) -> list:
    return chunks(np.random.default_rng(epoch).permutation(count))


def aspect_groups(shapes: np.ndarray, epoch: int) -> list:
    """The rule of torchvision's detection recipe: eight groups, split at ratios from 1/2 to 2."""
    rng = np.random.default_rng(epoch)
    group = np.digitize(shapes[:, 1] / shapes[:, 0], 2 ** np.linspace(-1, 1, 7))
    batches = [batch for one in range(8) for batch in chunks(rng.permutation(np.flatnonzero(group == one)))]
    return [batches[at] for at in rng.permutation(len(batches))]
