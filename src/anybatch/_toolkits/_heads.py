"""The form in which each of PaddleDetection's models takes boxes whose number varies from image to image.

`anybatch run` gives a batch that form, and the doctor names it as the change to a config.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from enum import Enum
from importlib import import_module
from typing import Any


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
# RT-DETR's transformer is given the mask too, and ignores it.
_READ_PAD_MASK = {"DETRTransformer", "DeformableTransformer", "DINOTransformer", "GroupDINOTransformer"}
_GROUND_TRUTH = re.compile("gt_|is_crowd|difficult")


def is_ground_truth(key: str) -> bool:
    """The keys that `collate_batch: false` leaves as lists."""
    return bool(_GROUND_TRUTH.search(key))


def class_names(architecture: Mapping[str, Any]) -> list[str]:
    """The class of each part in an architecture's section of a config, followed by its base classes."""
    registry = import_module("ppdet.core.workspace").global_config
    names = []
    for part in architecture.values():
        name = part.get("name") if isinstance(part, Mapping) else part
        if isinstance(name, str):
            kind = getattr(getattr(registry.get(name), "pymodule", None), name, None)
            names += [name, *(base.__name__ for base in getattr(kind, "__mro__", ()))]
    return names


def form_for(classes: list[str]) -> Form | None:
    """The form for a model that has one of the heads above, or a subclass."""
    return next((_FORM_OF_HEAD[name] for name in classes if name in _FORM_OF_HEAD), None)


def reads_pad_mask(classes: list[str]) -> bool:
    """Whether a model takes boxes as fractions of the part of a padded image that `pad_mask` marks."""
    return not _READ_PAD_MASK.isdisjoint(classes)
