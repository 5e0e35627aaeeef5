"""Padding ground truth with PaddleDetection's own transforms, for the model of the loaded config."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import numpy as np

from anybatch._toolkits._heads import Form, class_names

Sample = dict[str, Any]


def configured_architecture() -> str | None:
    architecture: str | None = import_module("ppdet.core.workspace").global_config.get("architecture")
    return architecture


def configured_parts() -> list[str]:
    """The classes of the loaded config's model."""
    config = import_module("ppdet.core.workspace").global_config
    return class_names(config.get(configured_architecture(), {}))


def pad_ground_truth(samples: list[Sample], form: Form, least_rows: int) -> list[Sample]:
    """Pad with the toolkit's own transform, to the most boxes in a sample or to `least_rows`."""
    transform = getattr(import_module("ppdet.data.transform"), form.value)
    rows = max(least_rows, *(len(sample["gt_bbox"]) for sample in samples))
    if form is Form.ZERO_BOXES:
        return [transform(max(rows, 1))(sample) for sample in samples]

    # These transforms write every field that they know, and so need `gt_class`.
    lacks_classes = "gt_class" not in samples[0]
    if lacks_classes:
        for sample in samples:
            sample["gt_class"] = np.zeros((len(sample["gt_bbox"]), 1), "int32")
    # They pad to the longest sample, so one is added that has as many rows as are wanted.
    longest = {"gt_bbox": np.zeros((rows, 4), "float32"), "gt_class": np.zeros((rows, 1), "int32")}
    padded: list[Sample] = transform()([*samples, longest])[:-1]
    if lacks_classes:
        for sample in padded:
            del sample["gt_class"]
    return padded
