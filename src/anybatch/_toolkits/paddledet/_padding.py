"""Padding ground truth with PaddleDetection's own transforms, and calibration images to one size."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

from anybatch._core import BatchError
from anybatch._toolkits._heads import BoxFormat, class_names

DetSample: TypeAlias = dict[str, Any]


def configured_architecture() -> str | None:
    architecture: str | None = import_module("ppdet.core.workspace").global_config.get("architecture")
    return architecture


def configured_parts() -> list[str]:
    """The classes of the loaded config's model."""
    config = import_module("ppdet.core.workspace").global_config
    return class_names(config.get(configured_architecture(), {}))


def pad_ground_truth(samples: list[DetSample], box_format: BoxFormat, least_rows: int) -> list[DetSample]:
    """Pad with the toolkit's own transform, to the most boxes in a sample or to `least_rows`."""
    transform = getattr(import_module("ppdet.data.transform"), box_format.value)
    rows = max(least_rows, *(len(sample["gt_bbox"]) for sample in samples))
    if box_format is BoxFormat.ZERO_BOXES:
        return [transform(max(rows, 1))(sample) for sample in samples]

    # These transforms write every field that they know, and so need `gt_class`.
    lacks_classes = "gt_class" not in samples[0]
    if lacks_classes:
        for sample in samples:
            sample["gt_class"] = np.zeros((len(sample["gt_bbox"]), 1), "int32")
    # They pad to the longest sample, so one is added that has as many rows as are wanted.
    longest = {"gt_bbox": np.zeros((rows, 4), "float32"), "gt_class": np.zeros((rows, 1), "int32")}
    padded: list[DetSample] = transform()([*samples, longest])[:-1]
    if lacks_classes:
        for sample in padded:
            del sample["gt_class"]
    return padded


@dataclass(frozen=True)
class FixedShapes:
    """The one shape of all the batches that quantisation calibrates on."""

    image_size: tuple[int, int] | None
    """None if the reader gives all images one size."""
    boxes: int

    def pad_images(self, samples: list[DetSample], indices: Sequence[Hashable]) -> None:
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
