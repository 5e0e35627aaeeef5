"""One shape for all the batches that quantisation calibrates on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anybatch._core import BatchError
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
