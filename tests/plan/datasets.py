"""Datasets whose samples tell their own index. They live here so that spawned workers can import them."""

import os
import random
import time

import numpy as np


class Pictures:
    """An image, a label map of its size, and a few boxes."""

    def __init__(self, count=96, seed=0):
        rng = np.random.default_rng(seed)
        self.shapes = np.where(rng.random((count, 1)) < 0.5, (24, 64), (64, 24)) + rng.integers(
            0, 8, (count, 2)
        )
        self.reads = []

    def __len__(self):
        return len(self.shapes)

    def size(self, index):
        return self.shapes[index]

    def __getitem__(self, index):
        self.reads.append(index)
        height, width = self.size(index)
        return {
            "image": np.ones((3, height, width), np.float32),
            "label": np.ones((height, width), np.uint8),
            "boxes": np.ones((index % 5, 4), np.float32),
            "index": int(index),
        }


class RandomlyResized(Pictures):
    def size(self, index):
        return (random.randint(16, 80),) * 2


class Slow(Pictures):
    """Slow enough to be worth a parallel scan. Every reading process leaves its id in `folder`."""

    def __init__(self, folder):
        super().__init__(count=110)
        self.folder = folder

    def size(self, index):
        (self.folder / str(os.getpid())).touch()
        time.sleep(0.02)
        return self.shapes[index]


def sentences(count=200, longest=30):
    rng = np.random.default_rng(0)
    return [{"ids": [index + 1] * int(rng.integers(1, longest))} for index in range(count)]
