"""The form in which each of PaddleDetection's models takes boxes whose number varies from image to image."""

from __future__ import annotations

import re
from collections.abc import Mapping
from enum import Enum
from importlib import import_module
from typing import Any

import numpy as np

Sample = dict[str, Any]


class Form(Enum):
    """Each value is what the model's own reader has in its config."""

    MASKED = "PadGT"
    MASKED_ROTATED = "PadRGT"
    ZERO_BOXES = "PadBox"
    LISTS = "collate_batch: false"


# From the configs that PaddleDetection ships. Other heads read targets that a `Gt2...` transform makes.
_HEADS = {
    Form.MASKED: ("PPYOLOEHead", "PPYOLOEInsHead", "PicoHeadV2", "TOODHead"),
    Form.MASKED_ROTATED: ("FCOSRHead", "PPYOLOERHead", "S2ANetHead"),
    Form.ZERO_BOXES: ("FaceHead", "SSDHead", "YOLOv3Head"),
    Form.LISTS: (
        "DETRHead",
        "DINOHead",
        "DeformableDETRHead",
        "EmbeddingRPNHead",
        "MaskDINOHead",
        "PicoHead",
        "RPNHead",
        "RetinaHead",
        "SparseRCNNHead",
        "YOLOFHead",
        "YOLOXHead",
    ),
}
_FORM_OF_HEAD = {head: form for form, heads in _HEADS.items() for head in heads}
_GROUND_TRUTH = re.compile("gt_|is_crowd|difficult")


def is_ground_truth(key: str) -> bool:
    """The keys that `collate_batch: false` leaves as lists."""
    return bool(_GROUND_TRUTH.search(key))


def configured_architecture() -> str | None:
    architecture: str | None = import_module("ppdet.core.workspace").global_config.get("architecture")
    return architecture


def configured_parts() -> list[str]:
    """The class of each part of the loaded config's model, followed by its base classes."""
    config = import_module("ppdet.core.workspace").global_config
    names = []
    for part in config.get(configured_architecture(), {}).values():
        name = part.get("name") if isinstance(part, Mapping) else part
        module = getattr(config.get(name), "pymodule", None) if isinstance(name, str) else None
        if module is not None:
            names += [kind.__name__ for kind in getattr(getattr(module, str(name)), "__mro__", ())]
    return names


def form_for(parts: list[str]) -> Form | None:
    """The form for a model that has one of the heads above, or a subclass."""
    return next((_FORM_OF_HEAD[name] for name in parts if name in _FORM_OF_HEAD), None)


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
