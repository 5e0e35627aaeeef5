"""The format in which each of PaddleDetection's models takes boxes, whose number varies from image to image.

`anybatch run` gives a batch that format, and the doctor names it as the change to a config.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from enum import Enum
from importlib import import_module


class BoxFormat(Enum):
    """Each value is what the model's own reader has in its config."""

    MASKED = "PadGT"
    MASKED_ROTATED = "PadRGT"
    ZERO_BOXES = "PadBox"
    LISTS = "collate_batch: false"


# From the configs that PaddleDetection ships. Other heads read targets that a `Gt2...` transform makes.
_HEADS = {
    BoxFormat.MASKED: ("PPYOLOEHead", "PPYOLOEInsHead", "PicoHeadV2", "TOODHead"),
    BoxFormat.MASKED_ROTATED: ("FCOSRHead", "PPYOLOERHead", "S2ANetHead"),
    BoxFormat.ZERO_BOXES: ("FaceHead", "SSDHead", "YOLOv3Head"),
    BoxFormat.LISTS: (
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
# RT-DETR's transformer is given the mask too, and ignores it.
_READ_PAD_MASK = {"DETRTransformer", "DeformableTransformer", "DINOTransformer", "GroupDINOTransformer"}
_GROUND_TRUTH = re.compile("gt_|is_crowd|difficult")


def is_ground_truth(key: str) -> bool:
    """The keys that `collate_batch: false` leaves as lists."""
    return bool(_GROUND_TRUTH.search(key))


def class_names(architecture: Mapping[str, object]) -> list[str]:
    """The class of each part in an architecture's section of a config, followed by its base classes."""
    registry = import_module("ppdet.core.workspace").global_config
    names = []
    for part in architecture.values():
        name = part.get("name") if isinstance(part, Mapping) else part
        if isinstance(name, str):
            module = getattr(registry.get(name), "pymodule", None)
            bases = getattr(getattr(module, name, None), "__mro__", ())
            names += [name, *(base.__name__ for base in bases)]
    return names


def box_format_for(classes: list[str]) -> BoxFormat | None:
    """The format for a model with these classes, if one of them is a head that we know."""
    for name in classes:
        for box_format, heads in _HEADS.items():
            if name in heads:
                return box_format
    return None


def reads_pad_mask(classes: list[str]) -> bool:
    """Whether a model takes boxes as fractions of the part of a padded image that `pad_mask` marks."""
    return not _READ_PAD_MASK.isdisjoint(classes)
