"""One shape for all the batches that quantisation calibrates on."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anybatch._errors import BatchError
from anybatch._random import preserved_random_state
from anybatch._toolkits.paddledet._ground_truth import Sample


@dataclass(frozen=True)
class FixedShapes:
    image_size: tuple[int, int] | None
    """None if the reader gives all images one size."""
    boxes: int

    def pad_images(self, samples: list[Sample], indices: Sequence[Any]) -> None:
        if self.image_size is None:
            return
        most_height, most_width = self.image_size
        for index, sample in zip(indices, samples):
            channels, height, width = sample["image"].shape
            if height > most_height or width > most_width:
                raise BatchError(
                    f"Cannot batch dataset index {index}: its image is {height} x {width}, and calibration "
                    f"batches are {most_height} x {most_width}. Give a size that holds every image:\n"
                    f"  anybatch run --calibration-size {max(height, most_height)} {max(width, most_width)} ..."
                )
            canvas = np.zeros((channels, most_height, most_width), sample["image"].dtype)
            canvas[:, :height, :width] = sample["image"]
            sample["image"] = canvas


def extreme_image_sizes(dataset: Any, compose: Any) -> set[tuple[int, int]]:
    """What the reader makes of the highest, the widest and the two most oblong images, each alone.

    Whether it resizes to one size, keeps the aspect ratio or does not resize, no other comes out larger.
    """
    records = getattr(dataset, "roidbs", None) or ()
    stored = np.array([(record.get("h", 1), record.get("w", 1)) for record in records], float).reshape(-1, 2)
    if not len(stored):
        return set()
    heights, widths = np.maximum(stored, 1).T
    extremes = {int(np.argmax(measure)) for measure in (heights, widths, heights / widths, widths / heights)}
    sizes = set()
    with preserved_random_state():
        for index in sorted(extremes):
            try:
                # A read counts the dataset's steps, so a copy is read.
                height, width = compose([copy.copy(dataset)[index]])["image"].shape[-2:]
            except Exception:
                # The loader will come to this sample, and name it.
                continue
            sizes.add((height, width))
    return sizes
