"""The sizes that a reader's images can have, from a few reads that leave the dataset as it was."""

from __future__ import annotations

import copy
from contextlib import suppress
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np

from anybatch._core import Tree, preserved_random_state

if TYPE_CHECKING:
    from ppdet.data.reader import BatchCompose
    from ppdet.data.source.dataset import DetDataset


def largest_images(dataset: DetDataset, compose: BatchCompose) -> set[tuple[int, int]]:
    """What the reader makes of the extreme images, each alone.

    Whether it resizes to one size, keeps the aspect ratio or does not resize, no other comes out larger.
    """
    sizes = set()
    with preserved_random_state():
        for index in set(_extremes(dataset)):
            # The loader will come to a broken sample, and name it.
            with suppress(Exception):
                height, width = compose([_read(dataset, index)])["image"].shape[-2:]
                sizes.add((height, width))
    return sizes


def images_vary(dataset: DetDataset, compose: BatchCompose) -> bool:
    """Whether the extreme images, read twice for the sake of random resizes, differ in size as one batch."""
    before_targets = takewhile(lambda step: not makes_targets(step), compose.transforms_cls)
    with preserved_random_state(), suppress(Exception):
        samples = [_read(dataset, index) for index in 2 * _extremes(dataset)]
        for transform in before_targets:
            samples = transform(samples)
        return len({sample["image"].shape for sample in samples}) > 1
    return False


def makes_targets(transform: object) -> bool:
    return type(transform).__name__.startswith("Gt2")


def _extremes(dataset: DetDataset) -> list[int]:
    """The highest, the widest and the two most oblong images."""
    records = getattr(dataset, "roidbs", None) or ()
    if not records:
        return []
    stored = np.array([(record.get("h", 1), record.get("w", 1)) for record in records], float)
    heights, widths = np.maximum(stored, 1).T
    return [int(np.argmax(measure)) for measure in (heights, widths, heights / widths, widths / heights)]


def _read(dataset: DetDataset, index: int) -> Tree:
    """A read counts the dataset's steps, so a copy is read."""
    return copy.copy(dataset)[index]
