"""Samples with real COCO sizes, and the collators that people write for them."""

import numpy as np
import torch

from benchmarks._harness import shape_table


def coco_rows(count: int, seed: int = 0) -> list:
    """Height, width and object count of images drawn at random from COCO val2017."""
    table = shape_table("coco_val2017")
    rows = np.random.default_rng(seed).choice(len(table["height"]), count, replace=False)
    return [tuple(int(table[name][row]) for name in ("height", "width", "objects")) for row in rows]


def image(height: int, width: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.full((3, height, width), 7, dtype=dtype)


def target(objects: int) -> dict:
    """Five small tensors, as torchvision's detection recipe has them."""
    return {
        "boxes": torch.rand(objects, 4),
        "labels": torch.ones(objects, dtype=torch.int64),
        "area": torch.rand(objects),
        "iscrowd": torch.zeros(objects, dtype=torch.int64),
        "image_id": torch.tensor([1]),
    }


def zeros_then_copy(tensors: list) -> torch.Tensor:
    out = tensors[0].new_zeros(len(tensors), *map(max, zip(*(tensor.shape for tensor in tensors))))
    for row, tensor in zip(out, tensors):
        row[tuple(map(slice, tensor.shape))].copy_(tensor)
    return out


def as_tuples(samples: list) -> tuple:
    return tuple(zip(*samples))


def hand_padded(samples: list) -> tuple:
    images, targets = zip(*samples)
    return zeros_then_copy(images), {key: zeros_then_copy([t[key] for t in targets]) for key in targets[0]}
